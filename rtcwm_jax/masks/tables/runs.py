"""Builds tables from runs of consecutive rows, without evaluating the mask for every pair.

Along each axis, neighbouring tiles that lie inside one run are interchangeable, and count as one *kind* of
tile. So r runs make at most 2r + 1 kinds, however long they are. Whether a tile is full, partial or empty,
and its partial mask, are computed once for each pair of a query kind and a key kind.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Int32, UInt32

from pallas_kernels import bits
from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles
from rtcwm_jax.checks import broadcast_size
from rtcwm_jax.masks.tables.layout import (
    KeysByRun,
    Layout,
    RealLengths,
    RunStructure,
    TileFlags,
    built_once,
    each_sample,
)
from rtcwm_jax.masks.tables.partial_masks import check_size, deduplicate
from rtcwm_jax.masks.tables.scans import compact, is_quick, rank, run_ends, running

Lengths = Int32[AnyArray, " runs"]
Allows = Bool[AnyArray, "q_runs kv_runs"]
ByKinds = Bool[AnyArray, "q_kinds kv_kinds"]
Words = UInt32[AnyArray, "runs_or_kinds words"]
SamplePartialMasks = UInt32[AnyArray, "partial block_q words"]


def _max_kinds(runs: int, rows: int, block: int) -> int:
    return min(count_tiles(rows, block), 2 * runs + 1)


def _run_of_row(lengths: Int32[AnyArray, "batch runs"], rows: int) -> Int32[AnyArray, "batch rows"]:
    """Returns the index of each row's run. The padding counts as one more run."""
    row = namespace(lengths).arange(rows, dtype=np.int32)
    return each_sample(lambda each: rank(running("sum", each), row), lengths)


class _Axis(NamedTuple):
    """One sample's queries or keys, cut into tiles. The last run is the padding."""

    lengths: Lengths
    kind_of_tile: Int32[AnyArray, " tiles"]
    run_of_row: Int32[AnyArray, "kinds block"]

    @classmethod
    def cut(cls, lengths: Lengths, rows: int, block: int) -> "_Axis":
        xp = namespace(lengths)
        ends = running("sum", lengths)
        starts = np.arange(count_tiles(rows, block), dtype=np.int32) * block
        first, last = rank(ends, starts), rank(ends, np.minimum(starts + block, rows) - 1)
        kind_of_tile = running("sum", xp.pad(first[:-1] != last[1:], (1, 0)))
        kinds = kind_of_tile[-1] + 1 if xp is np else _max_kinds(len(lengths) - 1, rows, block)
        example = rank(kind_of_tile, np.arange(kinds, dtype=np.int32) - 1)
        example_rows = example[:, None] * block + np.arange(block, dtype=np.int32)
        return cls(lengths, kind_of_tile, rank(ends, xp.minimum(example_rows, rows - 1)))

    def in_kind(self, flags: Bool[AnyArray, "runs other"]) -> tuple[Bool[AnyArray, "kinds other"], ...]:
        """Says for each kind of tile whether any of its runs is flagged, and whether all are."""
        if isinstance(flags, np.ndarray):
            overlapped = [flags[np.unique(runs)] for runs in self.run_of_row]
            return tuple(np.stack([reduce(x, 0) for x in overlapped]) for reduce in (np.any, np.all))
        first, last = self.run_of_row[:, 0], self.run_of_row[:, -1]
        # A count may wrap round, as long as it cannot do so within one tile.
        narrow = np.min_scalar_type(min(self.run_of_row.shape[1], len(flags)))

        def count(flags: AnyArray) -> AnyArray:
            total = jnp.cumsum(flags, 0, dtype=narrow)
            return total[last] - total[first] + flags[first]

        has_rows = (self.lengths > 0)[:, None]
        flagged = count(flags & has_rows)
        return flagged > 0, flagged == count(has_rows)

    def union(self, words: Words) -> Words:
        """Returns the bitwise OR of each kind's runs, from two stretches whose length is a power of two."""
        first, end = self.run_of_row[:, 0], self.run_of_row[:, -1] + 1

        def double(step: AnyArray, state: tuple[Words, Words]) -> tuple[Words, Words]:
            (stretches, found), length = state, 1 << step
            found = jnp.where(
                (end - first >= length)[:, None], stretches[first] | stretches[end - length], found
            )
            return stretches | jnp.roll(stretches, -length, 0), found

        words = jnp.where((self.lengths > 0)[:, None], words, 0)
        return lax.fori_loop(0, len(words).bit_length(), double, (words, words[first]))[1]


def _full_and_partial(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[ByKinds, ByKinds]:
    """Flags the pairs of kinds whose tiles are full, and those whose tiles are partial."""
    if isinstance(allows, np.ndarray) or is_quick(allows.size):
        some, full = (keys.in_kind(flags.T)[which].T for which, flags in enumerate(queries.in_kind(allows)))
        return full, some & ~full

    def in_any_pair(words: Words) -> ByKinds:  # Counts would take 8 bytes for each pair of runs.
        by_key_kind = keys.union(bits.transpose(queries.union(words), len(keys.lengths)))
        return bits.unpack(bits.transpose(by_key_kind, len(queries.run_of_row)), len(keys.run_of_row))

    words = bits.pack(allows)
    hides = in_any_pair(~words)
    return ~hides, hides & in_any_pair(words)


def _on_grid(queries: _Axis, keys: _Axis, by_kind: AnyArray) -> AnyArray:
    """Expands [q kinds, kv kinds] to [1 head, q tiles, kv tiles]."""
    return by_kind[queries.kind_of_tile][None, :, keys.kind_of_tile]


def _static_masks(
    queries: _Axis, keys: _Axis, allows: Allows, partial: ByKinds
) -> tuple[Any, SamplePartialMasks]:
    """Builds a mask for each partial pair of kinds, in NumPy. Returns each pair's index, and the masks."""
    partial_masks = []
    for run_of_row, wanted in zip(queries.run_of_row, partial, strict=True):
        runs, row = np.unique(run_of_row, return_inverse=True)
        partial_masks.append(bits.pack(allows[runs][:, keys.run_of_row[wanted]])[row].swapaxes(0, 1))
    return np.cumsum(partial, dtype=np.int32).reshape(partial.shape) - 1, np.concatenate(partial_masks)


def _masks_for_all_pairs(
    queries: _Axis, keys: _Axis, allows: Allows, partial: ByKinds
) -> tuple[Any, SamplePartialMasks]:
    """Builds a mask for every pair of kinds, in a few long gathers, since short ones are slow on a TPU."""
    seen_by_run = bits.pack(allows[:, keys.run_of_row])
    by_row = seen_by_run.reshape(len(allows), -1)[queries.run_of_row]
    by_kinds = by_row.reshape(*by_row.shape[:2], *seen_by_run.shape[1:]).swapaxes(1, 2)
    indices = np.arange(partial.size, dtype=np.int32).reshape(partial.shape)
    return indices, by_kinds.reshape(-1, *by_kinds.shape[2:])


def _masks_for_partial_pairs(
    queries: _Axis, keys: _Axis, allows: Allows, partial: ByKinds, max_masks: int
) -> tuple[Any, SamplePartialMasks]:
    """Builds masks only for the partial pairs of kinds, of which there are at most `max_masks`."""
    indices, pairs = compact(partial, max_masks)
    q_kind, kv_kind = jnp.divmod(pairs, partial.shape[1])
    seen_by_run = bits.transpose(bits.pack(allows.T)[keys.run_of_row], len(allows))
    return indices, seen_by_run[kv_kind[:, None], queries.run_of_row[q_kind]]


@dataclasses.dataclass(frozen=True)
class Runs(Layout):
    """Runs of queries and of keys, and which sees which.

    NumPy arrays must describe one valid sample, and make the layout static. JAX arrays may hold anything.
    """

    q_lengths: Int32[AnyArray, "batch q_runs"]
    kv_lengths: Int32[AnyArray, "batch kv_runs"]
    allows: Bool[AnyArray, "batch q_runs kv_runs"]
    q_rows: int
    kv_rows: int
    max_partial_masks: int | None = None  # It bounds the partial pairs of kinds, whatever the lengths.

    @property
    def static(self) -> bool:
        return isinstance(self.allows, np.ndarray)

    def valid(self) -> Bool[AnyArray, " batch"]:
        return run_ends(self.q_lengths, self.q_rows)[1] & run_ends(self.kv_lengths, self.kv_rows)[1]

    def _sanitized(self) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Returns the lengths and `allows`, broadcast to one batch size.

        An invalid sample becomes one unmasked run, so that NaN reaches all its results.
        """
        if self.static:
            return self.q_lengths, self.kv_lengths, self.allows
        valid = self.valid()
        batch = broadcast_size(valid.shape[0], self.allows.shape[0])
        valid = jnp.broadcast_to(valid, (batch,))[:, None]
        q_lengths, kv_lengths = (
            jnp.where(valid, lengths, np.int32(rows) * (np.arange(lengths.shape[1]) == 0)[None])
            for lengths, rows in ((self.q_lengths, self.q_rows), (self.kv_lengths, self.kv_rows))
        )
        return q_lengths, kv_lengths, self.allows | ~valid[..., None]

    def real_rows(self) -> RealLengths:
        if self.static:
            return None
        q_lengths, kv_lengths, _ = self._sanitized()
        return q_lengths.sum(1, dtype=jnp.int32), kv_lengths.sum(1, dtype=jnp.int32)

    def runs(self) -> RunStructure:
        lengths = (self.q_lengths[0], self.kv_lengths[0]) if self.static else None
        return RunStructure(self.q_lengths.shape[1], lengths, self._keys_by_run)

    def _keys_by_run(self) -> KeysByRun:
        q_lengths, kv_lengths, allows = self._sanitized()
        run_of_key = _run_of_row(kv_lengths, self.kv_rows)[:, None]
        run_of_query = _run_of_row(q_lengths, self.q_rows)
        return run_of_query, jnp.take_along_axis(allows, run_of_key, 2, mode="fill", fill_value=False)

    def _each_sample(self, function: Callable[[Lengths, Lengths, Allows], Any]) -> Any:
        """Maps `function` over the samples, each with a last run of padding that nothing sees."""
        xp = namespace(self.allows)

        def padded(q_lengths: Lengths, kv_lengths: Lengths, allows: Allows) -> Any:
            return function(
                xp.append(q_lengths, self.q_rows - q_lengths.sum(dtype=xp.int32)),
                xp.append(kv_lengths, self.kv_rows - kv_lengths.sum(dtype=xp.int32)),
                xp.pad(allows, (0, 1)),
            )

        return each_sample(padded, *self._sanitized())

    def _each_grid(self, block_q: int, block_kv: int, function: Callable[[_Axis, _Axis, Allows], Any]) -> Any:
        return self._each_sample(
            lambda q_lengths, kv_lengths, allows: function(
                _Axis.cut(q_lengths, self.q_rows, block_q),
                _Axis.cut(kv_lengths, self.kv_rows, block_kv),
                allows,
            )
        )

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[AnyArray, "batch 1 queries keys"]:
        def look_up(q_lengths: Lengths, kv_lengths: Lengths, allows: Allows) -> AnyArray:
            return allows[:, rank(kv_lengths.cumsum(), keys)][None, rank(q_lengths.cumsum(), queries)]

        return self._each_sample(look_up)

    def tiles(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        def states(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[AnyArray, ...]:
            return tuple(_on_grid(queries, keys, flags) for flags in _full_and_partial(queries, keys, allows))

        return self._each_grid(block_q, block_kv, states)

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        """Counts one row or column of the tile grid for the end of each run."""
        _, q_runs, kv_runs = self.allows.shape
        return q_runs * count_tiles(self.kv_rows, block_kv) + kv_runs * count_tiles(self.q_rows, block_q)

    @built_once
    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        xp, batch = namespace(self.allows), max(map(len, (self.q_lengths, self.kv_lengths, self.allows)))

        def one_table(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[AnyArray, SamplePartialMasks]:
            full, partial = _full_and_partial(queries, keys, allows)
            max_masks = (
                int(partial.sum())
                if self.static
                else min(self.max_partial_masks or partial.size, partial.size)
            )
            cause = (
                f"{max_masks:,} tiles of its runs may all differ; use masks.documents, or a concrete `allows`"
            )
            check_size(batch * max_masks, block_q, block_kv, cause)
            if self.static:
                indices, partial_masks = _static_masks(queries, keys, allows, partial)
            elif max_masks < partial.size:
                indices, partial_masks = _masks_for_partial_pairs(queries, keys, allows, partial, max_masks)
            else:
                indices, partial_masks = _masks_for_all_pairs(queries, keys, allows, partial)
            mask_index = xp.where(partial, FIRST_PARTIAL + indices, xp.where(full, FULL, EMPTY)).astype(
                xp.int32
            )
            return _on_grid(queries, keys, mask_index), partial_masks

        mask_index, partial_masks = self._each_grid(block_q, block_kv, one_table)
        if self.static:
            return deduplicate(TileMap.of(mask_index, partial_masks, block_kv))
        # Without the barrier, XLA would recompute the mask index in each use, and take seconds longer to
        # compile.
        return TileMap.of(lax.optimization_barrier(mask_index), partial_masks, block_kv)
