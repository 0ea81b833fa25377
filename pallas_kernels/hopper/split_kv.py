"""Combining the splits of a query block whose keys were split over several CTAs, as in Flash-Decoding.

There is no second kernel. Each split leaves its accumulators in a workspace in global memory, and the one
that finishes last combines them all. It adds them in split order, so the result is bitwise the same whichever
finishes last.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import ACCUMULATOR, PER_ROW, Accumulator, Ref
from pallas_kernels.hopper import fragments
from pallas_kernels.hopper.q_stationary import Consumer
from pallas_kernels.hopper.scheduler import TileScheduler
from pallas_kernels.hopper.softmax import Softmax, scale_rows
from pallas_kernels.hopper.tiling import WGMMA_M, QStationaryTiling
from pallas_kernels.operands import Index

_Partial = tuple[Softmax, Accumulator]  # These are the softmax and O over some of the keys.


def workspace_types(
    scheduler: TileScheduler, tiling: QStationaryTiling, dim: int
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Describes the arrays for each split's row max, row sum and O. There are none if nothing is split."""
    per_row = scheduler.num_split_blocks, tiling.consumers, scheduler.splits, WGMMA_M
    shapes = (per_row, (*per_row, 8), (*per_row, dim)) if scheduler.num_split_blocks else ()
    return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


def _add(first: _Partial, second: _Partial) -> _Partial:
    softmax, rescale = first[0].with_max(second[0].row_max)
    other, other_rescale = second[0].with_max(softmax.row_max)
    o = scale_rows(first[1], rescale) + scale_rows(second[1], other_rescale)
    return softmax._replace(row_sum=softmax.row_sum + other.row_sum), o


def combine(
    consumer: Consumer, rows: int, softmax: Softmax, o: Accumulator, *refs: Ref
) -> tuple[Bool[Array, ""], Softmax, Accumulator]:
    """Returns whether this warpgroup now has its rows' softmax and O over all the keys, and then those two.

    `rows` is q's length. `refs` are the workspace's arrays, and the counters of the finished splits.
    """
    *workspace, finished = refs
    work = consumer.work
    splits = ptx.uniform(work.nonempty_splits)

    def arrays_of(split: Index | int) -> list[Ref]:
        return [array.at[work.workspace_index, consumer.warpgroup, split] for array in workspace]

    def load(split: Index | int) -> _Partial:
        row_max, row_sum, o = arrays_of(split)
        softmax = Softmax(
            plgpu.load(row_max, layout=PER_ROW, optimized=False),
            plgpu.load(row_sum, layout=ACCUMULATOR, optimized=False),
        )
        return softmax, fragments.load(o, from_earlier_kernel=False, rows=rows)

    def add_all() -> _Partial:
        # The loop starts from split 0's values. Starting from zeros costs the mainloop uniform registers.
        so_far = load(0)
        done: Array | int = 1
        if rows <= WGMMA_M:  # Few queries have many splits, so two are read at once, to halve the waiting.
            pairs = lax.div(splits - 1, 2)
            so_far = lax.fori_loop(
                0, pairs, lambda i, x: functools.reduce(_add, [load(2 * i + 1), load(2 * i + 2)], x), so_far
            )
            done += 2 * pairs
        return lax.fori_loop(done, splits, lambda split, x: _add(x, load(split)), so_far)

    def store_and_combine() -> tuple[Bool[Array, ""], Softmax, Accumulator]:
        row_max, row_sum, stored_o = arrays_of(work.split)
        row_max[...], row_sum[...] = softmax
        fragments.store(stored_o, o, rows)
        counter = work.workspace_index * workspace[0].shape[1] + consumer.warpgroup
        is_last = ptx.atomic_increment(finished, counter, consumer.broadcast, acq_rel=True) == splits - 1
        combined = lax.cond(is_last, add_all, lambda: (softmax, o))
        return is_last, combined[0], combined[1]

    return lax.cond(splits > 1, store_and_combine, lambda: (jnp.bool(True), softmax, o))
