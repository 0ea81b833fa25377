"""The tables as the kernels read them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.bits import WORD, namespace
from pallas_kernels.gpu.ptx import PER_ROW, TILE, Ref
from pallas_kernels.gpu.rows import along_rows
from pallas_kernels.operands import Index
from pallas_kernels.tables import TileLists, TileMap, list_tiles

# A warpgroup's part of a step's patterns: for each 32 columns, a word for each row.
Words = list[Int32[Array, " rows"]]


def _shared(table: Any, *indices: Index) -> tuple[Any, ...]:
    """Indices into a table's leading axes, of which those of length 1 are shared."""
    return tuple(index if size > 1 else 0 for index, size in zip(indices, table.shape, strict=False))


class Schedule(NamedTuple):
    lists: TileLists  # with patterns as int32 [batch, slots, words, rows], so that a word's rows adjoin
    longest_first: Int32[Array, "batch rows"]

    @classmethod
    def of(cls, tiles: TileMap, tiles_per_step: int = 1) -> "Schedule":
        lists = list_tiles(tiles, tiles_per_step)
        xp = namespace(lists.live)
        longest_first = xp.argsort(-lists.live.sum(1), axis=1, stable=True).astype(xp.int32)
        lists = lists._replace(patterns=lists.patterns.swapaxes(2, 3).view(xp.int32))
        return jax.tree.map(jnp.asarray, cls(lists, longest_first))

    def row(self, sample: Index, rank: Index) -> Index:
        """The row of tiles with the `rank`th longest list."""
        return self.longest_first[*_shared(self.longest_first, sample), rank]


class Visits:
    """One row of a schedule inside a kernel, taken `per_step` tiles at a time."""

    def __init__(self, schedule: Schedule, sample: Index, head: Index, row: Index, per_step: int = 1) -> None:
        self._lists, self._sample, self._per_step = schedule.lists, sample, per_step
        self._row = (*_shared(self._lists.live, sample, head), row)

    def steps(self) -> Index:
        return lax.div(self._lists.live[self._row] + (self._per_step - 1), self._per_step)

    def full_steps(self) -> Index:
        """The first steps, which hide nothing."""
        return lax.div(self._lists.full[self._row], self._per_step)

    def tile(self, step: Index, place: int = 0) -> Index:
        return self._lists.tiles[*self._row, step * self._per_step + place]

    def pattern(self, step: Index, place: int = 0) -> Ref:
        slot = self._lists.slots[*self._row, step * self._per_step + place]
        return self._lists.patterns.at[*_shared(self._lists.patterns, self._sample), slot]


def read_words(pattern: Ref, rows: Any = slice(None)) -> Words:
    """Some `rows` of a [words, rows] pattern."""
    own = (pattern.at[index, rows] for index in range(pattern.shape[0]))
    return [plgpu.load(word, layout=PER_ROW, optimized=False) for word in own]


def hide(scores: Float32[Array, "rows columns"], words: Words) -> Float32[Array, "rows columns"]:
    # Only these bits of a column number differ between threads. Shifting by them first leaves each
    # register a constant to test, and no table of 32 masks to keep alive through the main loop.
    by_thread = 0b110
    allowed = []
    for index, word in enumerate(words):
        width = min(WORD, scores.shape[1] - index * WORD)
        column = plgpu.broadcasted_iota(jnp.int32, (len(scores), width), 1, layout=TILE)
        shifted = along_rows(word, width) >> (column & by_thread)
        allowed.append(shifted & (1 << (column & (WORD - 1 - by_thread))))
    return jnp.where(jnp.concatenate(allowed, axis=1) != 0, scores, -jnp.inf)
