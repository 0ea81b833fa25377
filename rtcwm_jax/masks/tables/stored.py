"""Layouts that hold a stored table, and re-tile it for any other tile size."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from pallas_kernels.bits import WORD
from pallas_kernels.tables import FIRST_PARTIAL, FULL, TileMap
from rtcwm_jax.masks.tables.layout import Layout, built_once, prevent_folding, tile_rows
from rtcwm_jax.masks.tables.partial_masks import deduplicate, distinct


def _retile_queries(tiles: TileMap, rows: int, block: int) -> TileMap:
    """Returns the same mask with `block` queries in a tile.

    New tiles that take the same rows of the same old masks share one partial mask, which is built once.
    """
    old, row = tiles.block_q, tile_rows(rows, block)
    if block == old:
        return tiles
    first, last = row[:, :1] // old, row[:, -1:] // old
    cuts, cut = distinct(row - first * old)
    sources = np.moveaxis(
        tiles.mask_index[:, :, np.minimum(first + np.arange((last - first).max() + 1), last)], 3, 0
    )
    mask_index = sources.max(0)
    mixed = (mask_index > FULL) | (sources.min(0) != mask_index)
    recipes, indices = distinct(
        np.column_stack([np.broadcast_to(cut[:, None], mixed.shape)[mixed], *sources[:, mixed]])
    )
    mask_index[mixed] = FIRST_PARTIAL + indices
    source, row_in_source = np.divmod(cuts[recipes[:, 0]], old)
    partial_masks = tiles.partial_masks[:, np.take_along_axis(recipes[:, 1:], source, axis=1), row_in_source]
    return deduplicate(TileMap.of(mask_index, partial_masks, tiles.block_kv))


@dataclasses.dataclass(frozen=True)
class StoredTable(Layout):
    table: TileMap
    q_rows: int
    kv_rows: int

    @property
    def static(self) -> bool:
        return True

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[np.ndarray, "1 heads queries keys"]:
        q_tile, row = np.divmod(queries[:, None], self.table.block_q)
        kv_tile, column = np.divmod(keys, self.table.block_kv)
        words = self.table.partial_masks[0, self.table.mask_index[:, :, q_tile, kv_tile], row, column // WORD]
        return words >> (column % WORD).astype(np.uint32) & 1 == 1

    @built_once
    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        tiles = _retile_queries(self.table, self.q_rows, block_q)
        if block_kv == tiles.block_kv:
            return tiles
        return _retile_queries(tiles.transposed(), self.kv_rows, block_kv).transposed()


@dataclasses.dataclass(frozen=True)
class ChosenTable(Layout):
    """A layout in which each sample and head picks one head of a static layout."""

    options: Layout
    choice: Int32[Array, "batch heads"]

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[Array, "batch heads queries keys"]:
        return jnp.asarray(self.options.allowed(queries, keys)[0])[self.choice]

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        return self.options.max_partial_tiles(block_q, block_kv)

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        tiles = self.options.tile_map(block_q, block_kv)
        return TileMap(
            jnp.asarray(tiles.mask_index[0])[prevent_folding(self.choice)],
            jnp.asarray(tiles.partial_masks),
            block_kv,
        )
