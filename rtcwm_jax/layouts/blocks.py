"""A grid of kept blocks to tables. A boolean mask is the case of 1 x 1 blocks."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from pallas_kernels import bits
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles
from rtcwm_jax.layouts.base import Layout, TileFlags, tile_rows

# A tile made of this many uniform cells has at most 256 patterns, so the bank lists them all.
MAX_CELLS = 8


def _sample(keep: Array, axis: int, block: int, rows: int, tile: int, stride: int) -> Array:
    """Splits `axis` into [tiles, tile // stride]: what `keep` says at every `stride`-th row of each tile."""
    index = tile_rows(rows, tile, stride) // block
    if block == stride:  # padding is cheaper than a gather
        widths = [(0, index.size - keep.shape[axis]) if i == axis else (0, 0) for i in range(keep.ndim)]
        return jnp.pad(keep, widths, mode="edge").reshape(
            *keep.shape[:axis], *index.shape, *keep.shape[axis + 1 :]
        )
    return jnp.take(keep, index, axis=axis, mode="clip")


@dataclasses.dataclass(frozen=True)
class Blocks(Layout):
    keep: Bool[Array, "batch heads q_blocks kv_blocks"]
    block_q: int
    block_kv: int
    q_rows: int
    kv_rows: int

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[Array, "batch heads queries keys"]:
        return self.keep[:, :, queries // self.block_q][..., keys // self.block_kv]

    def tiles(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        def anywhere(flags: Array) -> Array:
            for axis, block, rows, tile in (
                (3, self.block_kv, self.kv_rows, block_kv),
                (2, self.block_q, self.q_rows, block_q),
            ):
                flags = _sample(flags, axis, block, rows, tile, math.gcd(block, tile)).any(axis + 1)
            return flags

        some_hidden = anywhere(~self.keep)
        return ~some_hidden, some_hidden & anywhere(self.keep)

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        cell_q, cell_kv = math.gcd(self.block_q, block_q), math.gcd(self.block_kv, block_kv)
        if (block_q // cell_q) * (block_kv // cell_kv) <= MAX_CELLS:
            return self._from_cells(block_q, block_kv, cell_q, cell_kv)
        return self._from_pairs(block_q, block_kv)

    def _from_cells(self, block_q: int, block_kv: int, cell_q: int, cell_kv: int) -> TileMap:
        """A tile's kept cells, read as a binary number, name its pattern."""
        kept = _sample(self.keep, 3, self.block_kv, self.kv_rows, block_kv, cell_kv)
        kept = _sample(kept, 2, self.block_q, self.q_rows, block_q, cell_q)
        down, across = block_q // cell_q, block_kv // cell_kv
        weights = 1 << np.arange(down * across, dtype=np.int32).reshape(down, across)
        code = (kept * weights[:, None, :]).sum((3, 5), dtype=jnp.int32)

        every_cell = int(weights.sum())
        slots = jnp.where(code == every_cell, FULL, jnp.where(code == 0, EMPTY, FIRST_PARTIAL - 1 + code))
        cells = (np.arange(1, every_cell)[:, None, None] & weights) != 0
        patterns = bits.pack(cells.repeat(cell_kv, axis=2)).repeat(cell_q, axis=1)
        return TileMap.of(slots, jnp.asarray(patterns[None]), block_kv)

    def _from_pairs(self, block_q: int, block_kv: int) -> TileMap:
        """One bit for each pair, except along an axis that is a single block: its tiles are all alike."""
        grid = count_tiles(self.q_rows, block_q), count_tiles(self.kv_rows, block_kv)
        q_rows = self.q_rows if self.keep.shape[2] > 1 else 1
        kv_rows = self.kv_rows if self.keep.shape[3] > 1 else 1
        words = bits.pack(_sample(self.keep, 3, self.block_kv, kv_rows, block_kv, 1))
        tiles = TileMap.of_bits(_sample(words, 2, self.block_q, q_rows, block_q, 1).swapaxes(3, 4), block_kv)
        return dataclasses.replace(tiles, slots=jnp.broadcast_to(tiles.slots, tiles.slots.shape[:2] + grid))
