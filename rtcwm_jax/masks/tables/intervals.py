"""Builds tables where each query sees one interval of keys: windows, documents, chunks, and their `&`.

Only a tile that an interval's edge passes through can be partial. If the edges never decrease from query to
query, they form two staircases, each of which crosses an antidiagonal of the tile grid once. So traced
intervals need at most 2 (q tiles + kv tiles) partial masks, however many documents there are.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt32

from pallas_kernels import bits
from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles, index_tiles
from rtcwm_jax.masks.tables.layout import (
    Diagonal,
    Layout,
    RealLengths,
    RunStructure,
    built_once,
    each_sample,
    lengths_fit,
    prevent_folding,
    rank,
)
from rtcwm_jax.masks.tables.partial_masks import deduplicate

# These are each query's first key and the one after its last. They may lie outside the array.
Edges = tuple[Int32[AnyArray, "batch q_rows"], Int32[AnyArray, "batch q_rows"]]


def _interval_masks(first: AnyArray, end: AnyArray, block_kv: int) -> UInt32[AnyArray, "*rest block_q words"]:
    """Builds partial masks from edges that are relative to their tile's first key."""
    words = count_tiles(block_kv, bits.WORD)
    return bits.leading_ones(end.clip(max=block_kv), words) & ~bits.leading_ones(first, words)


def _crossed_and_full(
    low: AnyArray, high: AnyArray, kv_tiles: int, block_kv: int
) -> tuple[AnyArray, AnyArray]:
    """Flags the tiles that each edge crosses, and the full tiles, from each query block's extreme edges."""
    starts = np.arange(kv_tiles, dtype=np.int32) * block_kv
    low, high = low[..., None], high[..., None]
    return (low < starts + block_kv) & (high > starts), (high[0] <= starts) & (low[1] >= starts + block_kv)


def _static_map(edges: Int32[np.ndarray, "2 q_tiles block_q"], kv_tiles: int, block_kv: int) -> TileMap:
    crossed, full = _crossed_and_full(edges.min(2), edges.max(2), kv_tiles, block_kv)
    q_tile, kv_tile = np.nonzero(crossed.any(0))
    mask_index = np.where(full, np.int32(FULL), np.int32(EMPTY))
    mask_index[q_tile, kv_tile] = FIRST_PARTIAL + np.arange(len(q_tile))
    first, end = edges[:, q_tile] - kv_tile[:, None].astype(np.int32) * block_kv
    return deduplicate(
        TileMap.of(mask_index[None, None], _interval_masks(first, end, block_kv)[None], block_kv)
    )


def _traced_map(
    edges: Int32[Array, "2 q_tiles block_q"], kv_tiles: int, block_kv: int
) -> tuple[Int32[Array, "1 q_tiles kv_tiles"], UInt32[Array, "partial block_q words"]]:
    """Builds one sample's mask index, with a partial mask for each edge on each antidiagonal."""
    low, high = edges[..., 0], edges[..., -1]
    q_tile = jnp.arange(edges.shape[1], dtype=jnp.int32)
    antidiagonals = jnp.arange(len(q_tile) + kv_tiles - 1, dtype=jnp.int32)
    crossing_q_tile = jnp.maximum(jax.vmap(rank, (0, None))(q_tile + low // block_kv, antidiagonals) - 1, 0)
    first, end = edges[:, crossing_q_tile] - (antidiagonals - crossing_q_tile)[..., None] * block_kv
    partial_masks = _interval_masks(first, end, block_kv)

    antidiagonal = q_tile[:, None] + jnp.arange(kv_tiles, dtype=jnp.int32)
    edge_index = index_tiles(partial_masks[None], block_kv, FIRST_PARTIAL)[0][:, antidiagonal]
    crossed, full = _crossed_and_full(low, high, kv_tiles, block_kv)
    mask_index = jnp.where(
        crossed[0], edge_index[0], jnp.where(crossed[1], edge_index[1], jnp.where(full, FULL, EMPTY))
    )
    return mask_index[None], partial_masks.reshape(-1, *partial_masks.shape[2:])


@dataclasses.dataclass(frozen=True)
class Intervals(Layout):
    """One interval of keys for each query.

    Edges that are traced, or that `overlap` combines with traced ones, must not decrease from query to query.
    """

    edges: Callable[[], Edges]  # It is lazy, since some callers ask only about the padding.
    q_rows: int
    kv_rows: int
    is_static: bool = True
    real: RealLengths = None
    is_valid: Bool[AnyArray, " batch"] | None = None
    # A ragged last tile repeats the last key, as in every layout's `tile_map`. `exact_map` turns that off.
    repeats_last_key: bool = True
    run_structure: RunStructure | None = None

    def runs(self) -> RunStructure | None:
        return self.run_structure

    @property
    def static(self) -> bool:
        return self.is_static

    def real_rows(self) -> RealLengths:
        return self.real

    def valid(self) -> Bool[AnyArray, " batch"]:
        return super().valid() if self.is_valid is None else self.is_valid

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[AnyArray, "batch 1 queries keys"]:
        first, end = (edge[:, None, queries, None] for edge in self.edges())
        return (first <= keys) & (end > keys)

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        return 2 * (count_tiles(self.q_rows, block_q) + count_tiles(self.kv_rows, block_kv))

    @built_once
    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        xp, kv_tiles = np if self.static else jnp, count_tiles(self.kv_rows, block_kv)
        edges = xp.stack(xp.broadcast_arrays(*self.edges()), axis=1)
        last = kv_tiles * block_kv if self.repeats_last_key else self.kv_rows
        edges = xp.where(edges >= self.kv_rows, last, xp.maximum(edges, 0)).astype(xp.int32)
        edges = xp.pad(edges, [(0, 0), (0, 0), (0, -self.q_rows % block_q)], mode="edge")
        edges = edges.reshape(len(edges), 2, -1, block_q)
        if self.static:
            return _static_map(edges[0], kv_tiles, block_kv)
        mask_index, partial_masks = jax.vmap(lambda edges: _traced_map(edges, kv_tiles, block_kv))(edges)
        return TileMap.of(mask_index, partial_masks, block_kv)

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        if self.static:
            return super().exact_map(block_q, block_kv, kv_rows, diagonal)

        def edges() -> Edges:
            first, end = self.edges()
            if diagonal is not None:
                end = jnp.minimum(end, jnp.arange(1, self.q_rows + 1, dtype=jnp.int32) + diagonal[:, None])
            return first, end

        return dataclasses.replace(self, edges=edges, repeats_last_key=False).tile_map(block_q, block_kv)


def overlap(layouts: Sequence[Intervals]) -> Intervals:
    """Returns the intersection. The caller keeps track of padding and invalid samples."""
    static = all(layout.static for layout in layouts)
    xp = np if static else jnp

    def edges() -> Edges:
        firsts, ends = zip(*(layout.edges() for layout in layouts), strict=True)
        return functools.reduce(xp.maximum, firsts), functools.reduce(xp.minimum, ends)

    return Intervals(edges, layouts[0].q_rows, layouts[0].kv_rows, static)


def run_intervals(
    q_lengths: Int32[AnyArray, "batch q_runs"],
    kv_lengths: Int32[AnyArray, "batch kv_runs"],
    first_run: Int32[AnyArray, "batch q_runs"],
    end_run: Int32[AnyArray, "batch q_runs"],
    q_rows: int,
    kv_rows: int,
) -> Intervals:
    """Returns the layout in which each run of queries sees the runs of keys from `first_run` to `end_run`.

    `end_run` is exclusive, and any padding comes after the last run.
    """
    xp = namespace(q_lengths)
    valid = lengths_fit(q_lengths, q_rows) & lengths_fit(kv_lengths, kv_rows)

    def one_sample(q_lengths: AnyArray, kv_lengths: AnyArray, *runs: AnyArray) -> tuple[AnyArray, ...]:
        run = rank(q_lengths.cumsum(), xp.arange(q_rows, dtype=xp.int32))
        starts = xp.pad(kv_lengths.cumsum(dtype=xp.int32), (1, 0))
        return tuple(xp.pad(starts[edge], (0, 1), constant_values=kv_rows)[run] for edge in runs)

    def edges() -> Edges:
        first, end = each_sample(one_sample, prevent_folding(q_lengths), kv_lengths, first_run, end_run)
        # An invalid sample is left unmasked, so that NaN reaches all its results.
        return xp.where(valid[:, None], first, 0), xp.where(valid[:, None], end, kv_rows)

    if xp is np:
        runs = RunStructure(q_lengths.shape[1], (q_lengths[0], kv_lengths[0]))
        return Intervals(edges, q_rows, kv_rows, run_structure=runs)
    real_q, real_kv = (
        jnp.where(valid, lengths.sum(1, dtype=jnp.int32), rows)
        for lengths, rows in ((q_lengths, q_rows), (kv_lengths, kv_rows))
    )
    return Intervals(edges, q_rows, kv_rows, False, (real_q, real_kv), valid)
