"""Moving tiles between global and shared memory with TMA.

TMA reads zeros past an array's end and drops writes there, so ragged lengths need no padding.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.hopper.matmul import SLAB, SWIZZLED, Ref
from pallas_kernels.operands import RealRows
from pallas_kernels.tables import count_tiles

Index = Int32[Array, ""]

SLOTS = 2  # tiles in a ring; a third gains nothing in either pass, even where it fits


def tile_type(*leading: int, rows: int, columns: int, dtype: Any) -> Any:
    """Shared memory for [*leading] tiles."""
    return plgpu.SMEM((*leading, columns // SLAB, rows, SLAB), dtype, transforms=SWIZZLED)


def _in_array(array: Ref, sample: Index, head: Index, row: Index | int, tile: Ref, slab: int) -> Ref:
    return array.at[sample, pl.ds(row, tile.shape[1]), head, pl.ds(slab * SLAB, SLAB)]


class Source(NamedTuple):
    """An array that is read in tiles.

    Padding may hold NaN, which a weight of zero does not stop. Only one tile of each sample can have both
    real rows and padding, so a cleaned copy of that *edge* tile stands in for it, and for any after it.
    """

    array: Float[Array, "batch rows heads dim"]
    edge: Float[Array, "batch block heads dim"] | None = None
    edge_tile: Int32[Array, " batch"] | None = None

    @classmethod
    def of(cls, array: Float[Array, "batch rows heads dim"], real_rows: RealRows, block: int) -> "Source":
        if real_rows is None:
            return cls(array)
        real_rows = jnp.broadcast_to(real_rows, array.shape[:1])
        rows = (real_rows // block * block)[:, None] + jnp.arange(block)
        edge = array.at[jnp.arange(len(array))[:, None], rows].get(mode="clip")
        return cls(
            array, jnp.where((rows < real_rows[:, None])[..., None, None], edge, 0), real_rows // block
        )

    def load(self, sample: Index, head: Index, tile: Index, into: Ref, barrier: Ref) -> None:
        """Starts copying a tile. The barrier gets one arrival for each slab."""

        def copy(array: Ref, row: Index | int) -> None:
            for slab in range(into.shape[0]):
                plgpu.copy_gmem_to_smem(
                    _in_array(array, sample, head, row, into, slab), into.at[slab], barrier
                )

        whole = functools.partial(copy, self.array, tile * into.shape[1])
        if self.edge_tile is None:
            whole()
        else:
            lax.cond(tile < self.edge_tile[sample], whole, functools.partial(copy, self.edge, 0))


def load_joined(
    sources: Sequence[Source], sample: Index, head: Index, tile: Index, into: Ref, barrier: Ref
) -> None:
    """`Source.load`, with the tiles numbered through all the `sources` as in `tables.join_keys`."""
    first, *others = sources
    if not others:
        return first.load(sample, head, tile, into, barrier)
    tiles = count_tiles(first.array.shape[1], into.shape[1])
    return lax.cond(
        tile < tiles,
        lambda: first.load(sample, head, tile, into, barrier),
        lambda: load_joined(others, sample, head, tile - tiles, into, barrier),
    )


def write_tile(tile: Ref, values: Float[Array, "64 columns"]) -> None:
    """Registers to shared memory. Others may read it after `plgpu.commit_smem`."""
    values = values.astype(tile.dtype)
    for slab in range(tile.shape[0]):
        tile[slab] = values[:, slab * SLAB : (slab + 1) * SLAB]


def store(
    values: Float[Array, "64 dim"], via: Ref, array: Ref, sample: Index, head: Index, row: Index
) -> None:
    """Registers to global memory, through a tile that is no longer needed."""
    write_tile(via, values)
    plgpu.commit_smem()
    for slab in range(via.shape[0]):
        plgpu.copy_smem_to_gmem(via.at[slab], _in_array(array, sample, head, row, via, slab))


def slot(step: Index) -> Index:
    return step & (SLOTS - 1)


class Ring(NamedTuple):
    """Tiles that pass from the loader to the compute warpgroups, a step at a time."""

    tiles: Ref  # [SLOTS, slabs, rows, 64]
    filled: Ref
    freed: Ref

    @classmethod
    def type(cls, rows: int, like: Array, *, copies: int, readers: int) -> "Ring":
        return cls(
            tile_type(SLOTS, rows=rows, columns=like.shape[3], dtype=like.dtype),
            *(plgpu.Barrier(num_arrivals=count, num_barriers=SLOTS) for count in (copies, readers)),
        )

    def claim(self, step: Index) -> tuple[Ref, Ref]:
        """For the loader: waits for the slot's last readers, and gives its tile and the copies' barrier."""
        pl.when(step >= SLOTS)(lambda: plgpu.barrier_wait(self.freed.at[slot(step)]))
        return self.tiles.at[slot(step)], self.filled.at[slot(step)]

    def take(self, step: Index) -> Ref:
        """Waits for the step's copies, and gives their tile."""
        plgpu.barrier_wait(self.filled.at[slot(step)])
        return self.tiles.at[slot(step)]

    def release(self, step: Index) -> None:
        plgpu.barrier_arrive(self.freed.at[slot(step)])
