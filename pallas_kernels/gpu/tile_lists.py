"""The mask as a GPU kernel reads it: each block's list of tiles, and applying a partial tile's bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.bits import WORD, AnyArray, namespace
from pallas_kernels.gpu.ptx import ACCUMULATOR, PER_ROW, Ref
from pallas_kernels.gpu.row_stats import broadcast_rows
from pallas_kernels.operands import Index
from pallas_kernels.tables import TileLists, TileMap, list_tiles

# These are a warpgroup's bits of a step's partial masks. For each 32 columns, every row has a word.
MaskWords = list[Int32[Array, " rows"]]


def _broadcast_index(table: Any, *indices: Index) -> tuple[Any, ...]:
    """Returns indices into a table's leading axes, of which those of length 1 are shared."""
    return tuple(index if size > 1 else 0 for index, size in zip(indices, table.shape, strict=False))


def _as_operand(table: Int32[AnyArray, "*shape"]) -> Int32[Array, "*longer"]:
    """Adds an entry to a constant whose entries are equal, which XLA would fill by a kernel in every call."""
    if isinstance(table, np.ndarray) and table.size > 1 and table.min() == table.max():
        table = np.concatenate([table, ~table[..., :1]], axis=-1)
    return jnp.asarray(table)


class KernelTables(NamedTuple):
    """The tile lists, and the order in which to take the blocks.

    Partial masks are int32 [batch, masks, words, rows] here, so that a warp's loads of one word coalesce.
    """

    lists: TileLists
    order: Int32[AnyArray, "batch blocks"]

    @classmethod
    def of(cls, tiles: TileMap, tiles_per_step: int = 1, direction: int | None = None) -> "KernelTables":
        """The blocks go by their rows in a `direction` of 1 or -1, or else the longest lists go first."""
        lists = list_tiles(tiles, tiles_per_step)
        xp = namespace(lists.active)
        if direction:
            order = np.arange(lists.active.shape[2], dtype=np.int32)[None, ::direction]
        else:
            order = xp.argsort(-lists.active.sum(1), axis=1, stable=True).astype(xp.int32)
        # This conversion keeps the bits. XLA scrambles a constant when it folds a transpose and a bitcast.
        lists = lists._replace(partial_masks=lists.partial_masks.swapaxes(2, 3).astype(xp.int32))
        return jax.tree.map(_as_operand, cls(lists, order))

    def block_by_rank(self, sample: Index, rank: Index) -> Index:
        return self.order[*_broadcast_index(self.order, sample), rank]


class TileList:
    """One block's list inside a kernel: its full tiles and then its partial ones, `tiles_per_step` a step."""

    def __init__(
        self, tables: KernelTables, sample: Index, head: Index, block: Index, tiles_per_step: int = 1
    ) -> None:
        self._lists, self._sample, self._tiles_per_step = tables.lists, sample, tiles_per_step
        self._block = (*_broadcast_index(self._lists.active, sample, head), block)

    def steps(self) -> Index:
        return lax.div(self._lists.active[self._block] + (self._tiles_per_step - 1), self._tiles_per_step)

    def unmasked_steps(self) -> Index:
        """Counts the first steps, which need no mask."""
        return lax.div(self._lists.full[self._block], self._tiles_per_step)

    def tile(self, step: Index, index: int = 0) -> Index:
        return self._lists.tiles[*self._block, step * self._tiles_per_step + index]

    def partial_mask(self, step: Index, index: int = 0) -> Ref:
        mask_index = self._lists.mask_index[*self._block, step * self._tiles_per_step + index]
        return self._lists.partial_masks.at[
            *_broadcast_index(self._lists.partial_masks, self._sample), mask_index
        ]


def load_mask_words(partial_mask: Ref, rows: Any = slice(None)) -> MaskWords:
    """Loads some `rows` of a partial mask, which is [words, rows]."""
    own = (partial_mask.at[index, rows] for index in range(partial_mask.shape[0]))
    return [plgpu.load(word, layout=PER_ROW, optimized=False) for word in own]


def apply_mask(scores: Float32[Array, "rows columns"], words: MaskWords) -> Float32[Array, "rows columns"]:
    """Sets the scores whose bits are 0 to -inf."""
    # Only these bits of a column number differ between threads. Shifting by them first leaves each
    # register a constant to test, and no table of 32 masks to keep alive through the mainloop.
    by_thread = 0b110
    allowed = []
    for index, word in enumerate(words):
        width = min(WORD, scores.shape[1] - index * WORD)
        column = plgpu.broadcasted_iota(jnp.int32, (len(scores), width), 1, layout=ACCUMULATOR)
        shifted = broadcast_rows(word, width) >> (column & by_thread)
        allowed.append(shifted & (1 << (column & (WORD - 1 - by_thread))))
    return jnp.where(jnp.concatenate(allowed, axis=1) != 0, scores, -jnp.inf)
