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
from jax import lax
from jaxtyping import Array, Bool, Int32, UInt32

from pallas_kernels import bits
from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles
from rtcwm_jax.masks.tables.layout import (
    Diagonal,
    Layout,
    RealLengths,
    RunStructure,
    built_once,
    each_sample,
    prevent_folding,
    tile_rows,
    unmasked_if_invalid,
)
from rtcwm_jax.masks.tables.partial_masks import deduplicate
from rtcwm_jax.masks.tables.scans import is_quick, rank, run_ends, step_function

# These are each query's first key and the one after its last. They may lie outside the array.
Edges = tuple[Int32[AnyArray, "batch q_rows"], Int32[AnyArray, "batch q_rows"]]


def _interval_masks(first: AnyArray, end: AnyArray, block_kv: int) -> UInt32[AnyArray, "*rest block_q words"]:
    """Builds partial masks from edges that are relative to their tile's first key."""
    words = count_tiles(block_kv, bits.WORD)
    return bits.leading_ones(end.clip(max=block_kv), words) & ~bits.leading_ones(first, words)


def _static_map(edges: Int32[np.ndarray, "2 q_tiles block_q"], kv_tiles: int, block_kv: int) -> TileMap:
    starts = np.arange(kv_tiles, dtype=np.int32) * block_kv
    low, high = edges.min(2)[..., None], edges.max(2)[..., None]
    q_tile, kv_tile = np.nonzero(((low < starts + block_kv) & (high > starts)).any(0))
    mask_index = np.where(
        (high[0] <= starts) & (low[1] >= starts + block_kv), np.int32(FULL), np.int32(EMPTY)
    )
    mask_index[q_tile, kv_tile] = FIRST_PARTIAL + np.arange(len(q_tile))
    first, end = edges[:, q_tile] - kv_tile[:, None].astype(np.int32) * block_kv
    return deduplicate(
        TileMap.of(mask_index[None, None], _interval_masks(first, end, block_kv)[None], block_kv)
    )


def _traced_map(
    edges_at: Callable[[Array], tuple[Array, ...]],
    grid: tuple[int, int],
    block_q: int,
    block_kv: int,
    may_have_gaps: bool,
) -> tuple[Int32[Array, "1 q_tiles kv_tiles"], UInt32[Array, "masks block_q words"]]:
    """Builds one sample's table, with a partial mask for each edge on each antidiagonal.

    It takes three kernels on a GPU: a search, the masks and the index. XLA would add one for each array that
    is concatenated or broadcast, so each step computes from iotas of its whole shape, and the empty and the
    full mask are made with the others, as those of antidiagonal -1.
    """
    slots = sum(grid), 2

    def iotas(*shape: int) -> list[Array]:
        return [lax.broadcasted_iota(np.int32, shape, axis) for axis in range(len(shape))]

    def entered_at(is_end: Array, q_tile: Array) -> Array:
        """Returns the first antidiagonal in which an edge meets a query block."""
        first, end = edges_at(q_tile * block_q)
        return q_tile + lax.div(jnp.where(is_end, end, first), np.int32(block_kv))

    if is_quick(*slots, grid[0]):
        slot, is_end, q_tile = iotas(*slots, grid[0])
        top = jnp.where(entered_at(is_end, q_tile) < slot, q_tile * block_q, 0).max(2)
    else:
        entered = jax.vmap(rank, (0, None), 1)(entered_at(*iotas(2, grid[0])), iotas(slots[0])[0] - 1)
        top = jnp.maximum(entered - 1, 0) * block_q

    # The axes are in the order in which kernels read them, so XLA has nothing to transpose.
    slot, is_end, word, row = iotas(*slots, count_tiles(block_kv, bits.WORD), block_q)
    row += prevent_folding(top)[..., None, None]
    start = (slot - 1 - lax.div(row, np.int32(block_q))) * block_kv
    first, end = (
        bits.leading_ones(jnp.where(slot == 0, fixed, edge - start).clip(max=block_kv) - word * bits.WORD, 1)
        for edge, fixed in zip(edges_at(row), (0 * is_end, is_end * block_kv), strict=True)
    )
    masks = lax.collapse((end & ~first)[..., 0], 0, 2).swapaxes(1, 2)

    q_tile, kv_tile = iotas(grid[0], 1)[0], iotas(grid[1])[0]
    (low_first, low_end), (high_first, high_end) = (edges_at(q_tile * block_q + x) for x in (0, block_q - 1))
    start, stop = kv_tile * block_kv, (kv_tile + 1) * block_kv
    index = FIRST_PARTIAL + 2 * (q_tile + kv_tile) + (high_first <= start)
    touched = jnp.maximum(low_first, start) < jnp.minimum(high_end, stop)
    if may_have_gaps:
        touched &= masks.any((1, 2))[index]
    mask_index = jnp.where((high_first <= start) & (low_end >= stop), FULL, jnp.where(touched, index, EMPTY))
    return mask_index[None].astype(np.int32), masks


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
    run_structure: RunStructure | None = None
    # A query block may skip keys between the first and the last that it sees. It cannot if each real query
    # sees its own key. Only a traced table needs to know.
    may_have_gaps: bool = False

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

    def _clip(self, edge: AnyArray, last: int) -> AnyArray:
        """Brings edges inside the array. Those at its end move to `last`."""
        return namespace(edge).where(edge >= self.kv_rows, last, edge.clip(0)).astype(np.int32)

    @built_once
    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        kv_tiles = count_tiles(self.kv_rows, block_kv)
        if not self.static:
            return self._traced(block_q, block_kv, kv_tiles * block_kv, None)
        edges = np.stack(np.broadcast_arrays(*self.edges()))[:, 0, tile_rows(self.q_rows, block_q)]
        return _static_map(self._clip(edges, kv_tiles * block_kv), kv_tiles, block_kv)

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        if self.static:
            return super().exact_map(block_q, block_kv, kv_rows, diagonal)
        return self._traced(block_q, block_kv, kv_rows, diagonal)

    def _traced(self, block_q: int, block_kv: int, last: int, diagonal: Diagonal) -> TileMap:
        grid = count_tiles(self.q_rows, block_q), count_tiles(self.kv_rows, block_kv)

        def one_sample(first: Array, end: Array, diagonal: Array | None = None) -> tuple[Array, Array]:
            def edges_at(rows: Array) -> tuple[Array, ...]:
                first_at, end_at = (jnp.take(edge, rows, mode="clip") for edge in (first, end))
                if diagonal is not None:
                    end_at = jnp.minimum(end_at, rows + 1 + diagonal)
                return self._clip(first_at, last), self._clip(end_at, last)

            return _traced_map(edges_at, grid, block_q, block_kv, self.may_have_gaps)

        arrays = (*self.edges(), *(() if diagonal is None else (diagonal,)))
        mask_index, masks = each_sample(one_sample, *arrays)
        return unmasked_if_invalid(TileMap(mask_index, masks, block_kv), self.valid())


def overlap(layouts: Sequence[Intervals]) -> Intervals:
    """Returns the intersection. The caller keeps track of padding and invalid samples."""
    static = all(layout.static for layout in layouts)
    xp = np if static else jnp

    def edges() -> Edges:
        firsts, ends = zip(*(layout.edges() for layout in layouts), strict=True)
        return functools.reduce(xp.maximum, firsts), functools.reduce(xp.minimum, ends)

    may_have_gaps = any(layout.may_have_gaps for layout in layouts)
    return Intervals(edges, layouts[0].q_rows, layouts[0].kv_rows, static, may_have_gaps=may_have_gaps)


def run_intervals(
    q_lengths: Int32[AnyArray, "batch q_runs"],
    kv_lengths: Int32[AnyArray, "batch kv_runs"],
    q_rows: int,
    kv_rows: int,
    seen: tuple[Int32[AnyArray, "batch q_runs"], Int32[AnyArray, "batch q_runs"]] | None = None,
) -> Intervals:
    """Returns the layout in which each run of queries sees the runs of keys from `seen[0]` up to `seen[1]`.

    Without `seen`, queries and keys have the same runs, and each sees itself. Any padding comes last.
    """
    xp = namespace(q_lengths)
    q_ends, valid = kv_ends, kv_valid = run_ends(prevent_folding(q_lengths), q_rows)
    if seen:
        kv_ends, kv_valid = run_ends(kv_lengths, kv_rows)
        valid = valid & kv_valid
    real_q, real_kv = xp.where(valid, q_ends[:, -1], q_rows), xp.where(valid, kv_ends[:, -1], kv_rows)

    def one_sample(q_ends: AnyArray, kv_ends: AnyArray, *seen: AnyArray) -> tuple[AnyArray, ...]:
        q_starts, kv_starts = xp.pad(q_ends, (1, 0)), xp.pad(kv_ends, (1, 0))
        # The padding is one more run. Its interval is empty, and lies where the real keys end.
        return tuple(
            step_function(q_starts, xp.append(edge, kv_ends[-1]), q_rows)
            for edge in ([kv_starts[runs] for runs in seen] or (kv_starts[:-1], kv_ends))
        )

    def edges() -> Edges:
        return each_sample(one_sample, q_ends, kv_ends, *seen or ())

    if xp is np:
        runs = RunStructure(q_lengths.shape[1], (q_lengths[0], kv_lengths[0]))
        return Intervals(edges, q_rows, kv_rows, run_structure=runs)
    return Intervals(edges, q_rows, kv_rows, False, (real_q, real_kv), valid, may_have_gaps=bool(seen))
