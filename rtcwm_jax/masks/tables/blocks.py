"""Builds tables from a grid of kept blocks, of any size. A boolean array is the case of 1 x 1 blocks."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from pallas_kernels import bits
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles
from rtcwm_jax.masks.tables.layout import Layout, TileFlags, prevent_folding, tile_rows
from rtcwm_jax.masks.tables.partial_masks import check_size

# A tile that overlaps this many blocks has at most 256 possible masks, so a table can list them all.
MAX_CELLS = 8
# Partial masks up to this size are constants of the program, which saves the kernel that would build them.
_CONSTANT_WORDS = 2**15


def _split_into_tiles(keep: Array, axis: int, block: int, rows: int, tile: int, stride: int) -> Array:
    """Splits `axis` into [tiles, tile // stride], with `keep`'s value at every `stride`th row of a tile."""
    index = tile_rows(rows, tile, stride) // block
    if block == stride:  # Padding is cheaper than a gather.
        widths = [(0, index.size - keep.shape[axis]) if i == axis else (0, 0) for i in range(keep.ndim)]
        return jnp.pad(keep, widths, mode="edge").reshape(
            *keep.shape[:axis], *index.shape, *keep.shape[axis + 1 :]
        )
    return jnp.take(keep, index, axis=axis, mode="clip")


class _Cuts(NamedTuple):
    """How the mask's blocks divide the tiles along one axis.

    A cell is the part of a tile that lies in one block, and a cut is one way to divide a tile into cells.
    Many tiles have the same cut.
    """

    cut: Int32[np.ndarray, " tiles"]
    cell_of_row: Int32[np.ndarray, "cuts tile"]
    block_of_cell: Int32[np.ndarray, "tiles cells"]  # A tile with fewer cells repeats its last.

    @classmethod
    def of(cls, rows: int, block: int, tile: int) -> "_Cuts":
        blocks = tile_rows(rows, tile) // block
        first, last = blocks[:, :1], blocks[:, -1:]
        cell_of_row, cut = np.unique(blocks - first, axis=0, return_inverse=True)
        block_of_cell = np.minimum(first + np.arange(cell_of_row.max() + 1, dtype=np.int32), last)
        return cls(cut.reshape(-1).astype(np.int32), cell_of_row, block_of_cell)

    @property
    def cells(self) -> int:
        return self.block_of_cell.shape[1]


@dataclasses.dataclass(frozen=True)
class Blocks(Layout):
    keep: Bool[Array, "batch heads q_blocks kv_blocks"]
    block_q: int
    block_kv: int
    q_rows: int
    kv_rows: int
    is_valid: Bool[bits.AnyArray, " batch"]

    def valid(self) -> Bool[bits.AnyArray, " batch"]:
        return self.is_valid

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
                if flags.shape[axis] > 1:
                    stride = math.gcd(block, tile)
                    flags = _split_into_tiles(flags, axis, block, rows, tile, stride).any(axis + 1)
            grid = count_tiles(self.q_rows, block_q), count_tiles(self.kv_rows, block_kv)
            return jnp.broadcast_to(flags, (*flags.shape[:2], *grid))

        some_masked = anywhere(~self.keep)
        return ~some_masked, some_masked & anywhere(self.keep)

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        """Counts the tiles that overlap several blocks, since a tile inside one block is never partial."""
        axes = (self.q_rows, block_q, self.block_q), (self.kv_rows, block_kv, self.block_kv)
        ends = [tile_rows(rows, tile)[:, [0, -1]] // block for rows, tile, block in axes]
        return math.prod(map(len, ends)) - math.prod(int((x[:, 0] == x[:, 1]).sum()) for x in ends)

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        queries = _Cuts.of(self.q_rows, self.block_q, block_q)
        keys = _Cuts.of(self.kv_rows, self.block_kv, block_kv)
        cells = queries.cells * keys.cells
        # Each cut multiplies the number of possible masks, which must stay below one for every tile.
        cuts, tiles = len(queries.cell_of_row) * len(keys.cell_of_row), len(queries.cut) * len(keys.cut)
        if cells <= MAX_CELLS and (cuts <= 4 or cuts * 2**cells < tiles * math.prod(self.keep.shape[:2])):
            return self._from_cells(queries, keys)
        return self._from_pairs(block_q, block_kv)

    def _from_cells(self, queries: _Cuts, keys: _Cuts) -> TileMap:
        """Lists every possible mask, and indexes them by a tile's cut and the bit code of its kept cells."""
        kept = self.keep[:, :, queries.block_of_cell][..., keys.block_of_cell]
        weights = 1 << np.arange(queries.cells * keys.cells, dtype=np.int32).reshape(queries.cells, -1)
        code = jnp.where(kept, weights[:, None, :], 0).sum((3, 5), dtype=jnp.int32)
        every_cell = int(weights.sum())
        cut = jnp.asarray(queries.cut[:, None]) * len(keys.cell_of_row) + keys.cut
        partial_index = FIRST_PARTIAL + cut * (every_cell - 1) + code - 1
        mask_index = jnp.where(code == every_cell, FULL, jnp.where(code == 0, EMPTY, partial_index))

        cells = (np.arange(1, every_cell)[:, None, None] & weights) != 0
        by_cell = bits.pack(cells[:, :, keys.cell_of_row])
        if by_cell.size // queries.cells * queries.cell_of_row.size > _CONSTANT_WORDS:
            by_cell = prevent_folding(jnp.asarray(by_cell))
        # The axes become [q cut, kv cut, code, row, word].
        partial_masks = jnp.asarray(by_cell[:, queries.cell_of_row].transpose(1, 3, 0, 2, 4))
        return TileMap.of(mask_index, lax.collapse(partial_masks, 0, 3)[None], keys.cell_of_row.shape[1])

    def _from_pairs(self, block_q: int, block_kv: int) -> TileMap:
        """Stores a mask for every tile, except that tiles share one along an axis that is a single block."""
        grid = count_tiles(self.q_rows, block_q), count_tiles(self.kv_rows, block_kv)
        q_rows = self.q_rows if self.keep.shape[2] > 1 else 1
        kv_rows = self.kv_rows if self.keep.shape[3] > 1 else 1
        mask_count = (
            math.prod(self.keep.shape[:2]) * count_tiles(q_rows, block_q) * count_tiles(kv_rows, block_kv)
        )
        cause = (
            f"blocks of {self.block_q} x {self.block_kv} need a bit for every pair; use multiples of 64 rows"
        )
        check_size(mask_count, block_q, block_kv, cause)
        words = bits.pack(_split_into_tiles(self.keep, 3, self.block_kv, kv_rows, block_kv, 1))
        tiles = TileMap.of_bits(
            _split_into_tiles(words, 2, self.block_q, q_rows, block_q, 1).swapaxes(3, 4), block_kv
        )
        return dataclasses.replace(
            tiles, mask_index=jnp.broadcast_to(tiles.mask_index, tiles.mask_index.shape[:2] + grid)
        )
