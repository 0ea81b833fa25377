"""The steps of `select_blocks`' rule, for any caller that chooses tiles from q and k.

A query tile shares one choice, so only what all its rows may see can have a say in it. Its mean is over the
rows that all of them see, and it ranks only the key tiles that all of them see whole. It keeps every other
tile that it touches. A query that sees no key, and a key that no query sees, are padding and do not count.
"""

import math
import numbers
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from pallas_kernels import bits
from pallas_kernels.bits import WORD, AnyArray, namespace
from pallas_kernels.operands import pad_rows
from pallas_kernels.tables import EMPTY, TileMap, count_tiles
from rtcwm_jax.masks.tables.layout import TileFlags

Means = Float32[Array, "batch tiles heads dim"]
Scores = Float32[Array, "batch heads q_tiles kv_tiles"]


class Sight(NamedTuple):
    """What the real queries of each query tile see, as a bit for each row of a tile.

    Attributes:
        touched: the tiles with an allowed pair.
        queries, keys: the rows that are not padding.
        shared: the keys that all of the query tile's real rows see.
        sees_more: the queries that see other keys too.
    """

    touched: TileFlags
    queries: UInt32[AnyArray, "batch heads q_tiles q_words"]
    keys: UInt32[AnyArray, "batch kv_tiles kv_words"]
    shared: UInt32[AnyArray, "batch heads q_tiles kv_tiles kv_words"]
    sees_more: UInt32[AnyArray, "batch heads q_tiles q_words"]

    @classmethod
    def of(cls, tiles: TileMap, members: Bool[Array, "#batch #heads q_rows"] | None = None) -> "Sight":
        """Reads a table at the selection's block size. If it is right for only some queries, pass them."""
        xp = namespace(tiles.mask_index, tiles.partial_masks)
        masks, index = xp.asarray(tiles.partial_masks), xp.asarray(tiles.mask_index)
        sample = np.arange(len(masks))[:, None, None, None]

        # These are worked out once for each partial mask, so no step takes a bit for every pair.
        sees_any = (masks != 0).any(3, keepdims=True)
        common = ~bits.union(xp.where(sees_any, ~masks, 0), 2) & bits.union(masks, 2)
        sees_more = bits.pack((masks & ~common[:, :, None] != 0).any(3))[sample, index]
        seeing = bits.pack(sees_any[..., 0])[sample, index]
        if members is not None:
            members = jnp.pad(members, [(0, 0), (0, 0), (0, -members.shape[2] % tiles.block_q)])
            packed = bits.pack(members.reshape(*members.shape[:2], index.shape[2], 1, -1))
            seeing, sees_more = seeing & packed, sees_more & packed

        queries = bits.union(seeing, 3)
        by_all = (seeing == queries[:, :, :, None]).all(4, keepdims=True)
        return cls(
            index != EMPTY,
            queries,
            bits.union(bits.union(masks, 2)[sample, index], (1, 2)),
            xp.where(by_all, common[sample, index], 0),
            bits.union(xp.where(by_all, sees_more, seeing), 3),
        )

    def joined(self, other: "Sight") -> "Sight":
        """Adds another group of queries. A group with no row in a tile has no say in what that shares."""
        both = self, other
        mine, theirs = (jnp.where(x.queries.any(3)[..., None, None], x.shared, ~np.uint32(0)) for x in both)
        shared = mine & theirs
        mine, theirs = (
            jnp.where((x.shared != shared).any((3, 4))[..., None], x.queries, x.sees_more) for x in both
        )
        return Sight(
            self.touched | other.touched,
            self.queries | other.queries,
            self.keys | other.keys,
            shared,
            mine | theirs,
        )


class Eligible(NamedTuple):
    """What a mask lets a selection use. Batch and heads may be 1. A static mask gives NumPy arrays.

    Attributes:
        touched: the tiles with an allowed pair.
        ranked: those of them that may be dropped.
        queries, keys: the rows that count in their tile's mean.
    """

    touched: TileFlags
    ranked: TileFlags
    queries: Bool[AnyArray, "batch q_rows heads"]
    keys: Bool[AnyArray, "batch kv_rows 1"]

    @classmethod
    def of(
        cls,
        sight: Sight,
        blocks: tuple[int, int],
        rows: tuple[int, int],
        diagonal: Int32[AnyArray, " batch"],
        same_tokens: Bool[AnyArray, " batch"],
    ) -> "Eligible":
        """Query i's own key is i + `diagonal`. With `same_tokens`, that key is known to be its own token."""
        xp = namespace(*sight, diagonal, same_tokens)
        (block_q, block_kv), (q_rows, kv_rows), shared = blocks, rows, xp.asarray(sight.shared)
        batch, heads, q_tiles, _, words = shared.shape
        own = (
            xp.arange(q_tiles * block_q, dtype=np.int32).reshape(q_tiles, -1) + diagonal[:, None, None, None]
        )
        own_tile, column = xp.divmod(own.clip(0, kv_rows - 1), block_kv)
        word = xp.take_along_axis(
            shared.reshape(batch, heads, q_tiles, -1), own_tile * words + column // WORD, axis=3
        )
        is_seen = (word >> (column % WORD).astype(np.uint32) & 1 == 1) | (own < 0)
        # Among other tokens, a query that sees more than the rest of its tile may be a later one, or another
        # document's.
        is_seen = is_seen & (same_tokens[:, None, None, None] | ~bits.unpack(sight.sees_more, block_q))
        queries = is_seen & bits.unpack(sight.queries, block_q)

        whole = (shared == sight.keys[:, None, None]).all(4)
        return cls(
            sight.touched,
            sight.touched & whole & queries.any(3, keepdims=True),
            queries.reshape(batch, heads, -1)[..., :q_rows].swapaxes(1, 2),
            bits.unpack(sight.keys, block_kv).reshape(batch, -1, 1)[:, :kv_rows],
        )


def checked_budget(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 <= float(budget) <= 1:
        raise ValueError(f"budget must be a Python number from 0 to 1, got {budget!r}")
    return float(budget)


def block_sums(
    x: Float[Array, "batch rows heads dim"],
    block: int,
    counted: Bool[AnyArray, "#batch rows #heads"],
    scales: Float32[Array, "batch rows heads 1"] | None = None,
) -> Means:
    """Returns the sum of each tile's `counted` rows. The others may hold NaN.

    With `scales`, x holds finite codes, and each row is multiplied by its scale.
    """
    block, tiles = min(block, x.shape[1]), count_tiles(x.shape[1], block)
    rows = x.astype(np.float32)
    if scales is not None:
        rows *= lax.optimization_barrier(jnp.where(counted[..., None], scales, 0))
    elif not (isinstance(counted, np.ndarray) and counted.all()):
        rows = jnp.where(counted[..., None], rows, 0)
    # XLA's GPU kernel for a sum of 32 rows or more is made for thousands. Two short sums take half the time.
    runs = pad_rows(rows, block * tiles).reshape(len(x), tiles, -1, math.gcd(block, 16), *x.shape[2:])
    return lax.optimization_barrier(runs.sum(3)).sum(2)


def block_means(
    x: Float[Array, "batch rows heads dim"], block: int, counted: Bool[AnyArray, "#batch #rows #heads"]
) -> Means:
    """Returns the mean of each tile's `counted` rows, or 0 if it has none."""
    xp, (batch, _, heads), block = namespace(counted), counted.shape, min(block, x.shape[1])
    counted = xp.broadcast_to(counted, (batch, x.shape[1], heads))
    by_tile = xp.pad(counted, [(0, 0), (0, -x.shape[1] % block), (0, 0)]).reshape(batch, -1, block, heads, 1)
    return block_sums(x, block, counted) / xp.maximum(by_tile.sum(2, dtype=np.float32), 1)


def block_scores(queries: Means, keys: Means) -> Scores:
    keys = jnp.repeat(keys, queries.shape[2] // keys.shape[2], axis=2)
    return jnp.einsum("bqhd,bkhd->bhqk", queries, keys, precision="highest")


def on_diagonal(
    grid: tuple[int, ...], blocks: tuple[int, int], q_rows: AnyArray, diagonal: Int32[AnyArray, " batch"]
) -> TileFlags:
    """Flags the tiles of a `grid` that hold the own key of one of the first `q_rows` [batch] queries."""
    q_starts, kv_starts = (jnp.arange(n, dtype=np.int32) * x for n, x in zip(grid, blocks, strict=True))
    first, end = (
        (jnp.minimum(q_starts + step, q_rows[:, None]) + diagonal[:, None])[:, None, :, None]
        for step in (0, blocks[0])
    )
    return (first < kv_starts + blocks[1]) & (kv_starts < end)


def best_of(scores: Scores, candidates: TileFlags, budget: float, order: Array | None = None) -> TileFlags:
    """Flags the `ceil(budget * their number)` best of each row's candidates.

    Ties go to the earlier one, or to the one that is lower in `order`.
    """
    # As a fraction, 0.3 of 10 candidates is 3; in floating point it could round up to 4.
    share = Fraction(budget).limit_denominator(10**6) or Fraction(budget)
    lasts = jnp.array([math.ceil(share * count) - 1 for count in range(scores.shape[3] + 1)], jnp.int32)
    cost = jnp.where(candidates, jnp.nan_to_num(-scores, nan=np.finfo(np.float32).max), jnp.inf)
    # An order that depends on the costs is written by their kernel.
    tile = (
        lax.broadcasted_iota(np.int32, scores.shape, 3)
        if order is None
        else jnp.where(cost < jnp.inf, order, 0)
    )
    # The sort and the comparisons must read the same bits, so XLA may not compute them twice.
    cost, last = lax.optimization_barrier(cost), lasts[candidates.sum(3, keepdims=True)]
    last_cost, last_tile = (
        jnp.take_along_axis(x, last, axis=3, mode="clip")
        for x in lax.sort((cost, tile), num_keys=2, is_stable=False)
    )
    return candidates & (budget > 0) & ((cost < last_cost) | (cost == last_cost) & (tile <= last_tile))


def choose(scores: Scores, eligible: Eligible, forced: TileFlags, budget: float) -> TileFlags:
    """Keeps the touched tiles that are `forced` or cannot be ranked, and the best of the others."""
    candidates = eligible.ranked & ~forced
    return eligible.touched & ~candidates | best_of(scores, candidates, budget)
