"""Merging the parts of a row whose keys were split over blocks, as in Flash-Decoding.

Each part leaves its sums in global memory. The one that finishes last adds them all in the order of
their numbers, so the bits do not depend on which that is.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import PER_ROW, TILE, Ref
from pallas_kernels.hopper import matmul, register_order
from pallas_kernels.hopper.key_stream import Warpgroup
from pallas_kernels.hopper.matmul import Product
from pallas_kernels.hopper.order import Index, Order
from pallas_kernels.hopper.softmax import Softmax
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS, QueryTiling


def part_types(order: Order, tiling: QueryTiling, dim: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Room for each part's offsets, totals and weighted sums, if there are parts."""
    rows = order.split, tiling.warpgroups, order.parts, WARPGROUP_ROWS
    shapes = (rows, (*rows, 8), (*rows, dim)) if order.split else ()
    return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


def merge(
    own: Warpgroup, softmax: Softmax, weighted: Product, *refs: Ref
) -> tuple[Bool[Array, ""], Softmax, Product]:
    """Whether this warpgroup now has its rows' sums over all the keys, and those sums."""
    *stores, finished = refs
    job = own.job
    parts = ptx.uniform(job.parts)

    def read(part: Index | int) -> tuple[Softmax, Product]:
        offset, totals, weighted = (store.at[job.split_item, own.index, part] for store in stores)
        softmax = Softmax(
            plgpu.load(offset, layout=PER_ROW, optimized=False),
            plgpu.load(totals, layout=TILE, optimized=False),
        )
        return softmax, register_order.read(weighted, from_earlier_kernel=False)

    def add(part: Index, sums: tuple[Softmax, Product]) -> tuple[Softmax, Product]:
        other, weighted = read(part)
        softmax, decay = sums[0].raise_to(other.offset)
        other, factor = other.raise_to(softmax.offset)
        weighted = matmul.scale_rows(sums[1], decay) + matmul.scale_rows(weighted, factor)
        return softmax._replace(totals=softmax.totals + other.totals), weighted

    def share() -> tuple[Bool[Array, ""], Softmax, Product]:
        offset, totals, sums = (store.at[job.split_item, own.index, job.part] for store in stores)
        offset[...], totals[...] = softmax
        register_order.write(sums, weighted)
        counter = job.split_item * stores[0].shape[1] + own.index
        last = ptx.draw(finished, counter, own.cell, publish=True) == parts - 1
        # Not from zeros: they would take the uniform registers that the main loop needs.
        merged = lax.cond(last, lambda: lax.fori_loop(1, parts, add, read(0)), lambda: (softmax, weighted))
        return last, merged[0], merged[1]

    return lax.cond(parts > 1, share, lambda: (jnp.bool(True), softmax, weighted))
