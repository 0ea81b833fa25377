"""Runs of rows to tables, without looking at single pairs.

Along each axis, neighbouring tiles that lie inside one run are of one *kind*, so r runs make at most
2r + 1 kinds of tile however long they are. States and patterns are worked out for pairs of kinds.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int32

from pallas_kernels import bits
from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles
from rtcwm_jax.layouts.base import Layout, TileFlags

Lengths = Int32[AnyArray, " runs"]
Allows = Bool[AnyArray, "q_runs kv_runs"]


def _rank(ascending: Int32[AnyArray, " items"], values: AnyArray) -> AnyArray:
    """How many of `ascending` are at most each value."""
    if isinstance(ascending, np.ndarray):
        return np.searchsorted(ascending, values, side="right")
    return jnp.searchsorted(ascending, values, side="right", method="scan_unrolled")


class _Axis(NamedTuple):
    """One sample's queries or keys, cut into tiles. The last run is the padding."""

    lengths: Lengths
    kind_of_tile: Int32[AnyArray, " tiles"]
    run_of_row: Int32[AnyArray, "kinds block"]

    @classmethod
    def cut(cls, lengths: Lengths, rows: int, block: int) -> "_Axis":
        xp = namespace(lengths)
        ends = xp.cumsum(lengths)
        starts = np.arange(count_tiles(rows, block), dtype=np.int32) * block
        first, last = _rank(ends, starts), _rank(ends, np.minimum(starts + block, rows) - 1)
        kind_of_tile = xp.cumsum(xp.pad(first[:-1] != last[1:], (1, 0)), dtype=xp.int32)
        kinds = kind_of_tile[-1] + 1 if xp is np else min(len(starts), 2 * len(lengths) - 1)
        example = _rank(kind_of_tile, np.arange(kinds, dtype=np.int32) - 1)
        example_rows = example[:, None] * block + np.arange(block, dtype=np.int32)
        return cls(lengths, kind_of_tile, _rank(ends, xp.minimum(example_rows, rows - 1)))

    def any_in_kind(self, flags: Bool[AnyArray, "runs other"]) -> Bool[AnyArray, "kinds other"]:
        """For each kind of tile, whether any of the runs that it touches is flagged."""
        xp = namespace(flags)
        so_far = xp.cumsum(xp.pad(flags & (self.lengths > 0)[:, None], [(1, 0), (0, 0)]), 0, dtype=xp.int32)
        return so_far[self.run_of_row[:, -1] + 1] > so_far[self.run_of_row[:, 0]]


def _states(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[Bool[AnyArray, "q_kinds kv_kinds"], ...]:
    """(full, partial)"""
    some_seen, some_hidden = (keys.any_in_kind(queries.any_in_kind(flags).T).T for flags in (allows, ~allows))
    return ~some_hidden, some_seen & some_hidden


def _on_grid(queries: _Axis, keys: _Axis, by_kind: AnyArray) -> AnyArray:
    """[q kinds, kv kinds] -> [1 head, q tiles, kv tiles]"""
    return by_kind[queries.kind_of_tile][None, :, keys.kind_of_tile]


def _slots_and_patterns(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[AnyArray, AnyArray]:
    xp = namespace(allows)
    full, partial = _states(queries, keys, allows)
    # With traced lengths any pair of kinds may turn out partial, so each gets a slot.
    stored = partial if xp is np else np.ones(partial.shape, bool)
    own = (FIRST_PARTIAL - 1 + np.cumsum(stored, dtype=np.int32)).reshape(stored.shape)
    slots = xp.where(partial, own, xp.where(full, FULL, EMPTY)).astype(xp.int32)
    seen_by_run = bits.pack(allows[:, keys.run_of_row])
    if xp is np:
        q_kind, kv_kind = np.nonzero(stored)
        patterns = seen_by_run[queries.run_of_row[q_kind], kv_kind[:, None]]
    else:  # the same for all pairs, in a few long reads: a TPU gathers short ones slowly
        by_row = seen_by_run.reshape(len(allows), -1)[queries.run_of_row]
        by_kinds = by_row.reshape(*by_row.shape[:2], *seen_by_run.shape[1:]).swapaxes(1, 2)
        patterns = by_kinds.reshape(-1, *by_kinds.shape[2:])
    return _on_grid(queries, keys, slots), patterns


@dataclasses.dataclass(frozen=True)
class Runs(Layout):
    """NumPy arrays describe one static span that fills its rows; JAX arrays may leave padding."""

    q_lengths: Int32[AnyArray, "batch q_runs"]
    kv_lengths: Int32[AnyArray, "batch kv_runs"]
    allows: Bool[AnyArray, "batch q_runs kv_runs"]
    q_rows: int
    kv_rows: int

    @property
    def static(self) -> bool:
        return isinstance(self.allows, np.ndarray)

    def sound(self) -> Bool[AnyArray, " batch"]:
        def fits(lengths: AnyArray, rows: int) -> AnyArray:
            # Checking every partial sum catches an excess before it can wrap round.
            return ((lengths >= 0) & (lengths <= rows) & (lengths.cumsum(1) <= rows)).all(1)

        return fits(self.q_lengths, self.q_rows) & fits(self.kv_lengths, self.kv_rows)

    def _repaired(self) -> tuple[AnyArray, AnyArray, AnyArray]:
        """The runs with one batch size. An unsound sample is all visible, so that NaN reaches all of it."""
        xp, sound = namespace(self.allows), self.sound()
        (batch,) = np.broadcast_shapes(sound.shape, self.allows.shape[:1])
        sound = xp.broadcast_to(sound, (batch,))[:, None]
        q_lengths, kv_lengths = (
            xp.where(sound, lengths, np.int32(rows) * (np.arange(lengths.shape[1]) == 0))
            for lengths, rows in ((self.q_lengths, self.q_rows), (self.kv_lengths, self.kv_rows))
        )
        return q_lengths, kv_lengths, self.allows | ~sound[..., None]

    def real_rows(self) -> tuple[Int32[AnyArray, " batch"], Int32[AnyArray, " batch"]] | None:
        if self.static:
            return None
        q_lengths, kv_lengths, _ = self._repaired()
        return q_lengths.sum(1, dtype=jnp.int32), kv_lengths.sum(1, dtype=jnp.int32)

    def _each_sample(self, function: Callable[[Lengths, Lengths, Allows], Any]) -> Any:
        """Maps `function` over the samples, each with a last run of padding that nothing sees."""
        xp = namespace(self.allows)

        def padded(q_lengths: Lengths, kv_lengths: Lengths, allows: Allows) -> Any:
            return function(
                xp.append(q_lengths, self.q_rows - q_lengths.sum()),
                xp.append(kv_lengths, self.kv_rows - kv_lengths.sum()),
                xp.pad(allows, (0, 1)),
            )

        if self.static:
            return jax.tree.map(lambda x: x[None], padded(*(x[0] for x in self._repaired())))
        return jax.vmap(padded)(*self._repaired())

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
            return allows[:, _rank(kv_lengths.cumsum(), keys)][None, _rank(q_lengths.cumsum(), queries)]

        return self._each_sample(look_up)

    def tiles(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        def states(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[AnyArray, ...]:
            return tuple(_on_grid(queries, keys, flags) for flags in _states(queries, keys, allows))

        return self._each_grid(block_q, block_kv, states)

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        slots, patterns = self._each_grid(block_q, block_kv, _slots_and_patterns)
        return TileMap.of(slots, patterns, block_kv)
