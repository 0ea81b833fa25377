"""Moving tiles between global and shared memory with TMA.

TMA reads zeros past an array's end and drops writes there, so a length need not be a multiple of a tile.
Rows inside the array but past `real_rows` are another matter: they may hold NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Accumulator, Ref
from pallas_kernels.gpu.smem import zeroed_tail_tile
from pallas_kernels.hopper import stmatrix
from pallas_kernels.operands import Index, RealRows
from pallas_kernels.tables import count_tiles


class TmaSource(NamedTuple):
    """Arrays that are loaded tile by tile as one sequence, such as a cache's keys and then the new ones.

    Attributes:
        arrays: their tiles are numbered through them all, as in `tables.join_keys`.
        real_rows: how many rows of each array come before its padding.
        tails: the `zeroed_tail_tile` of each array that has padding. They are joined in one array because
            with a dozen TMA descriptors ptxas stops using uniform registers in the mainloop, which costs 2%.
    """

    arrays: tuple[Float[Array, "batch rows heads dim"], ...]
    real_rows: tuple[RealRows, ...]
    tails: Float[Array, "batch tail_rows heads dim"] | None

    @classmethod
    def of(
        cls, arrays: Sequence[Array], real_rows: Sequence[RealRows] | None = None, tile_rows: int = 0
    ) -> "TmaSource":
        """Without `real_rows`, padding is loaded as it is."""
        batch = arrays[0].shape[:1]
        real = tuple(
            x if x is None else jnp.broadcast_to(x, batch) for x in real_rows or [None] * len(arrays)
        )
        tails = [
            zeroed_tail_tile(x, rows, tile_rows)
            for x, rows in zip(arrays, real, strict=True)
            if rows is not None
        ]
        return cls(tuple(arrays), real, jnp.concatenate(tails, axis=1) if tails else None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    def load(
        self,
        sample: Index,
        head: Index,
        tile: Index,
        into: Ref,
        full: Ref,
        wait_until_empty: Callable[[], None] | None = None,
        *,
        saves_registers: bool = False,
    ) -> None:
        """Starts loading a tile. The barrier `full` gets one arrival for each slab.

        `saves_registers` keeps the branch for a tail apart from the other, for the backward's producer, which
        has no register to spare. It would slow the forward down.
        """
        tile_rows = into.shape[1]

        def copy(array: Ref, row: Index | int) -> None:
            if wait_until_empty:
                wait_until_empty()
            for slab in range(into.shape[0]):
                plgpu.copy_gmem_to_smem(
                    self._gmem_slab(array, sample, head, row, into, slab), into.at[slab], full
                )
            if saves_registers and array is self.tails:
                ptx.prevent_branch_merge()

        def copy_from(index: int, tile: Index) -> None:
            array, real_rows = self.arrays[index], self.real_rows[index]
            in_place = functools.partial(copy, array, tile * tile_rows)
            if real_rows is None:
                return in_place()
            tail_row = tile_rows * sum(rows is not None for rows in self.real_rows[:index])
            return lax.cond(
                (tile + 1) * tile_rows <= real_rows[sample], in_place, lambda: copy(self.tails, tail_row)
            )

        def find_array(index: int, tile: Index) -> None:
            if index == len(self.arrays) - 1:
                return copy_from(index, tile)
            tiles = count_tiles(self.arrays[index].shape[1], tile_rows)
            return lax.cond(
                tile < tiles, lambda: copy_from(index, tile), lambda: find_array(index + 1, tile - tiles)
            )

        find_array(0, tile)

    def prefetch(self, sample: Index, head: Index, tile: Index, into: Ref) -> None:
        """Brings a tile of its only array into L2."""
        (array,) = self.arrays
        for slab in range(into.shape[0]):
            plgpu.async_prefetch(self._gmem_slab(array, sample, head, tile * into.shape[1], into, slab))

    @classmethod
    def store(
        cls, values: Accumulator, staging: Ref, array: Ref, sample: Index, head: Index, row: Index
    ) -> None:
        """Starts storing an accumulator to global memory, through `staging`. Reuse that only after a wait."""
        stmatrix.store(staging, values)
        plgpu.commit_smem()
        for slab in range(staging.shape[0]):
            plgpu.copy_smem_to_gmem(staging.at[slab], cls._gmem_slab(array, sample, head, row, staging, slab))

    @staticmethod
    def _gmem_slab(array: Ref, sample: Index, head: Index, row: Index | int, buffer: Ref, slab: int) -> Ref:
        _, rows, columns = buffer.shape
        return array.at[sample, pl.ds(row, rows), head, pl.ds(slab * columns, columns)]


class HeadsFirst(TmaSource):
    """One array of [batch, heads, rows, dim], whose padding is loaded as it is."""

    @property
    def shape(self) -> tuple[int, ...]:
        batch, heads, rows, dim = self.arrays[0].shape
        return batch, rows, heads, dim

    @staticmethod
    def _gmem_slab(array: Ref, sample: Index, head: Index, row: Index | int, buffer: Ref, slab: int) -> Ref:
        _, rows, columns = buffer.shape
        return array.at[sample, head, pl.ds(row, rows), pl.ds(slab * columns, columns)]
