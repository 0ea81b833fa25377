"""Builds tables where a query sees the keys of its own id, and an id may come back after others.

Along each axis, the tiles that hold a single id are interchangeable for that id, so the first stands for all.
Among the tiles that stand for themselves, those that are partial are few: at most 2 (q tiles + kv tiles)
where a stretch of equal ids meets itself, as for any intervals. An id in s stretches lies in at most 2 s + 1
such tiles on each axis, one of them full, which adds 4 s (s + 1). `Returns` bounds the sum of that.

Usually no id comes back. A `cond` could then skip most of this, but it would make a GPU's host wait.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt32

from pallas_kernels.bits import WORD, AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles, index_tiles
from rtcwm_jax.masks.tables.intervals import Intervals
from rtcwm_jax.masks.tables.layout import Diagonal, Layout, each_sample, prevent_folding, unmasked_if_invalid
from rtcwm_jax.masks.tables.partial_masks import check_size
from rtcwm_jax.masks.tables.scans import compact

Ids = Int32[AnyArray, "batch rows"]

# Up to this many rows a partial mask for every tile is cheap, and so there is no limit.
_FEW_ROWS = 2048
_LEAST_COST = 6  # This is s (s + 1) for an id that comes back once.


def opens_stretch(ids: AnyArray) -> Bool[AnyArray, "batch rows"]:
    return namespace(ids).pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)


def _traced_limit(rows: int) -> int | None:
    """Every call has room for what the limit allows, which is a few times the tables of intervals."""
    return None if rows <= _FEW_ROWS else min(max(rows // 128, 72), 1024)


class Returns(NamedTuple):
    """The ids that come back. An id in s > 1 stretches costs s (s + 1).

    Attributes:
        ids: all of them, filled up with any others.
        cost: the sum of each sample's costs, or anything above `limit` if it is more.
        limit: None for no limit. The other two then mean nothing.
    """

    ids: Int32[AnyArray, "batch ids"]
    cost: Int32[AnyArray, "batch 1"]
    limit: int | None

    @classmethod
    def of(cls, ids: Ids) -> "Returns":
        """Concrete ids get a higher limit if they need one."""
        limit = _traced_limit(ids.shape[1])
        if limit is None:
            return cls(ids[:, :1], ids[:, :1], None)
        if isinstance(ids, np.ndarray):
            return cls._of_concrete(ids, limit)
        return cls(*jax.vmap(functools.partial(_find_returns, limit=limit))(ids, opens_stretch(ids)), limit)

    @classmethod
    def _of_concrete(cls, ids: Int32[np.ndarray, "batch rows"], limit: int) -> "Returns":
        found = [
            np.unique(x[opens], return_counts=True) for x, opens in zip(ids, opens_stretch(ids), strict=True)
        ]
        costs = np.array([[(s * (s + 1))[s > 1].sum()] for _, s in found])
        while limit < costs.max():
            limit *= 2
        if 4 * limit >= count_tiles(ids.shape[1], 128) ** 2:
            return cls(ids[:, :1], ids[:, :1], None)
        returns = np.stack([np.resize(x[s > 1], limit // _LEAST_COST) for x, s in found])
        return cls(returns, costs.astype(np.int32), limit)


def _find_returns(
    ids: Int32[Array, " rows"], opens: Bool[Array, " rows"], limit: int
) -> tuple[Int32[Array, " ids"], Int32[Array, " 1"]]:
    """Lists an id once for each time that it comes back."""
    room, row = limit // _LEAST_COST, jnp.arange(1, len(ids), dtype=np.int32)
    ordered = jnp.sort(jnp.where(opens, ids, np.iinfo(np.int32).max), stable=False)
    again = (ordered[1:] == ordered[:-1]) & (row < opens.sum(dtype=np.int32))
    index, at = compact(again, room)
    returns, listed = ordered[at], jnp.arange(room, dtype=np.int32) <= index[-1]
    # With m = s - 1 entries, m * m pairs are equal, and m of them are an entry and itself.
    pairs = ((returns[:, None] == returns) & listed[:, None] & listed).sum(dtype=np.int32)
    firsts = (listed & jnp.pad(returns[1:] != returns[:-1], (1, 0), constant_values=True)).sum(dtype=np.int32)
    return returns, jnp.where(index[-1] < room, pairs + 3 * (index[-1] + 1) + 2 * firsts, limit + 1)[None]


def _packed(flags: Bool[Array, "*rest columns"]) -> UInt32[Array, "*rest words"]:
    """Packs by a sum that XLA fuses, where `bits.pack` could store a boolean for each pair."""
    flags = jnp.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % WORD)])
    by_word = flags.reshape(*flags.shape[:-1], -1, WORD).astype(np.uint32)
    return (by_word << jnp.arange(WORD, dtype=np.uint32)).sum(-1, dtype=np.uint32)


def _equal_bits(
    queries: Int32[Array, "*tiles block_q"], keys: Int32[Array, "*tiles block_kv"]
) -> UInt32[Array, "*tiles block_q words"]:
    return _packed(queries[..., None] == keys[..., None, :])


class _TiledIds(NamedTuple):
    """One sample's queries or keys, cut into tiles."""

    ids: Int32[Array, "tiles block"]
    holds: UInt32[Array, "tiles words"]  # It has a bit for each id that comes back.
    is_mixed: Bool[Array, " tiles"]
    stand_in: Int32[Array, " tiles"]

    @classmethod
    def of(cls, ids: Int32[Array, "tiles block"], returns: Int32[Array, " returns"]) -> "_TiledIds":
        tile, first = jnp.arange(len(ids), dtype=np.int32), ids[:, 0]
        is_mixed = (ids != first[:, None]).any(1)
        alike = ~(is_mixed[:, None] | is_mixed) & (first[:, None] == first)
        holds = _packed((ids[:, None] == returns[:, None]).any(2))
        return cls(ids, holds, is_mixed, jnp.where(alike, tile, tile[:, None]).min(1))


def _few_masks(
    q: _TiledIds, kv: _TiledIds, outer: Int32[Array, "q_tiles kv_tiles"], max_masks: int
) -> tuple[Int32[Array, "q_tiles kv_tiles"], Int32[Array, " masks"], Int32[Array, " masks"], Array]:
    """Numbers the tiles that need a mask, given the mask index of the `outer` intervals.

    Returns each tile's `EMPTY`, `FULL` or index, and for each mask its query tile, its key tile and the index
    of the outer mask to combine it with.
    """
    q_tile, kv_tile = (jnp.arange(len(x.ids), dtype=np.int32) for x in (q, kv))
    block_q, block_kv = q.ids.shape[1], kv.ids.shape[1]
    q_start, kv_start = q_tile[:, None] * block_q, kv_tile * block_kv
    touched = (
        (q_start < kv_start + block_kv) & (kv_start < q_start + block_q)
        | (q.ids[:, -1:] == kv.ids[:, 0])
        | (q.ids[:, :1] == kv.ids[:, -1])
        | (q.holds[:, None] & kv.holds != 0).any(2)
    )
    partial = touched & (q.is_mixed[:, None] | kv.is_mixed)
    # A tile that is partial in the outer intervals cannot share a mask, so it is numbered apart.
    shared = partial & (q.stand_in == q_tile)[:, None] & (kv.stand_in == kv_tile)
    index, at = compact(jnp.stack([shared, touched & (outer > FULL)]), max_masks)
    index = FIRST_PARTIAL + jnp.where(outer > FULL, index[1], index[0][q.stand_in[:, None], kv.stand_in])
    index = jnp.where(touched & (outer != EMPTY), jnp.where(partial | (outer > FULL), index, FULL), EMPTY)
    apart, q_tile, kv_tile = jnp.unravel_index(at, (2, *outer.shape))
    return index, q_tile, kv_tile, jnp.where(apart, outer[q_tile, kv_tile], FULL)


@dataclasses.dataclass(frozen=True)
class Segments(Layout):
    """Equal ids see each other, inside the `outer` intervals. The caller keeps track of their padding."""

    ids: Ids
    returns: Returns
    outer: Intervals

    def valid(self) -> Bool[AnyArray, " batch"]:
        _, cost, limit = self.returns
        return super().valid() if limit is None else cost[:, 0] <= limit

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[Array, "batch 1 queries keys"]:
        same = self.ids[:, queries, None] == self.ids[:, None, keys]
        return same[:, None] & self.outer.allowed(queries, keys)

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        """Adds a row and a column of the grid for each end of each stretch of the id that has the most."""
        if (limit := self.returns.limit) is None:
            return super()._max_traced_partial_tiles(block_q, block_kv)
        tiles = sum(count_tiles(self.ids.shape[1], block) for block in (block_q, block_kv))
        return 2 * (1 + int(limit**0.5)) * tiles + 4 * limit + self.outer.max_partial_tiles(block_q, block_kv)

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        return self._inside(self.outer.tile_map(block_q, block_kv))

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        return self._inside(self.outer.exact_map(block_q, block_kv, kv_rows, diagonal))

    def _inside(self, outer: TileMap) -> TileMap:
        batch, limit = len(self.ids), self.returns.limit
        grid, every_tile = outer.mask_index.shape[2:], outer.mask_index[0].size
        static = isinstance(outer.mask_index, np.ndarray)
        apart = int((outer.mask_index > FULL).sum()) if static else 2 * sum(grid)
        max_masks = every_tile if limit is None else min(2 * sum(grid) + 4 * limit + apart, every_tile)
        cause = "its segment_ids come back very often; give each stretch that need not see another its own id"
        check_size(batch * max_masks, outer.block_q, outer.block_kv, cause)
        tiles = self._by_comparing(outer, None if max_masks == every_tile else max_masks)
        return unmasked_if_invalid(tiles, self.valid())

    def _by_comparing(self, outer: TileMap, max_masks: int | None) -> TileMap:
        """Builds `max_masks` partial masks from the ids themselves, or with None one for every tile."""
        blocks = outer.block_q, outer.block_kv

        def one_sample(
            ids: Array, returns: Array, outer_index: Array, outer_masks: Array
        ) -> tuple[Array, Array]:
            q, kv = (jnp.pad(ids, (0, -len(ids) % block), "edge").reshape(-1, block) for block in blocks)
            if max_masks is None:
                masks = _equal_bits(q[:, None], kv[None]) & outer_masks[outer_index[0]]
                return index_tiles(masks[None], blocks[1], FIRST_PARTIAL), masks.reshape(-1, *masks.shape[2:])
            tiled = _TiledIds.of(q, returns), _TiledIds.of(kv, returns)
            index, q_tile, kv_tile, outer_mask = _few_masks(*tiled, outer_index[0], max_masks)
            masks = _equal_bits(q[q_tile], kv[kv_tile]) & outer_masks[outer_mask]
            # Two partial tiles may have no pair in common.
            is_empty = (index > FULL) & ~masks.any((1, 2))[index - FIRST_PARTIAL]
            return jnp.where(is_empty, EMPTY, index)[None], masks

        arrays = prevent_folding(self.ids), self.returns.ids, outer.mask_index, outer.partial_masks
        mask_index, masks = each_sample(one_sample, *arrays)
        return TileMap.of(mask_index, masks, outer.block_kv)
