"""The loops of the XLA passes: an outer one over query blocks, and an inner one over their active key tiles.

The inner trip count is known only at run time, and a GPU synchronises with the host before each step of such
a loop. So a GPU takes wide steps, each of many key tiles for all kv heads. Other devices take narrow steps of
one tile.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from pallas_kernels import bits
from pallas_kernels.operands import Index, Operands, join_rows, pad_rows, zero_padding
from pallas_kernels.tables import EMPTY, TileMap, count_tiles, join_keys, list_tiles

# These are the indices of one step's key tiles, the keys in them, and the mask over those keys.
KeyTiles = Int[Array, "*samples_heads_tiles"]
StepKeys = Float[Array, "*samples kv_heads keys dim"]
Allowed = Bool[Array, "*samples_heads_group block_q keys"]

# A wide step of this many scores takes about 0.3 ms on an H200. With half as many, a span takes 15% longer.
_WIDE_SCORES = 2**26
# A dense query block takes at least this many wide steps, so that a sparse one can skip some.
_MIN_STEPS = 4


class Walk:
    """The operands, padded and head-major, with their tile lists and the size of a step."""

    def __init__(
        self, operands: Operands, maps: tuple[TileMap, ...], wide: bool, precision: lax.Precision
    ) -> None:
        tiles = join_keys(maps)
        self.block_q, self.block_kv = tiles.block_q, tiles.block_kv
        self.scale, self.soft_cap = operands.scale, operands.soft_cap
        self.wide, self.precision = wide, precision
        self.k, self.v = (
            join_rows(arrays, operands.kv_rows, self.block_kv).swapaxes(1, 2)
            for arrays in (operands.k, operands.v)
        )
        self.q = self.by_head(zero_padding(operands.q, operands.q_rows))
        batch, kv_heads, self.group = self.q.shape[:3]
        _, tables, q_tiles, kv_tiles = tiles.mask_index.shape
        # This many samples, kv heads and query heads of a GQA group are batched in each matmul.
        self.at_once = (1, kv_heads, self.group) if tables == 1 else (1, kv_heads if wide else 1, 1)
        self.tiles_at_once = 1
        if wide:
            max_tiles = max(_WIDE_SCORES // math.prod((*self.at_once, self.block_q, self.block_kv)), 1)
            self.tiles_at_once = min(max_tiles, count_tiles(kv_tiles, _MIN_STEPS))
            samples = max(
                n for n in range(1, min(max_tiles // self.tiles_at_once, batch) + 1) if batch % n == 0
            )
            self.at_once = (samples, *self.at_once[1:])
        lists = jax.tree.map(jnp.asarray, list_tiles(tiles, self.tiles_at_once))
        # Without the barrier, XLA would copy a static mask's lists into the loops of every layer.
        self.lists = lax.optimization_barrier(lists)
        self._grid = (*(n // each for n, each in zip(self.q.shape, self.at_once, strict=False)), q_tiles)

    def by_head(self, x: Float[Array, "batch rows heads *dim"], fill: float = 0) -> Array:
        """Pads and transposes to [batch, kv heads, GQA group, padded rows, *dim]. `by_row` undoes it."""
        x = pad_rows(x, self.block_q, fill).swapaxes(1, 2)
        return x.reshape(len(x), self.k.shape[1], -1, *x.shape[2:])

    def by_row(self, x: Float[Array, "batch kv_heads group padded *dim"], rows: int) -> Array:
        return x.reshape(len(x), -1, *x.shape[3:]).swapaxes(1, 2)[:, :rows]

    def each_query_tile(self, visit: Callable[["QueryTile", Any], Any], carry: Any) -> Any:
        query_tile = _Wide if self.wide else _Narrow

        def step(index: Index, carry: Any) -> Any:
            sample, kv_head, head_in_group, tile = jnp.unravel_index(index, self._grid)
            return visit(query_tile(self, sample * self.at_once[0], kv_head, head_in_group, tile), carry)

        return lax.fori_loop(0, math.prod(self._grid), step, carry)


@dataclasses.dataclass(frozen=True)
class QueryTile(abc.ABC):
    """One query block, for the `walk.at_once` samples and heads that start at these indices."""

    walk: Walk
    sample: Index
    kv_head: Index
    head_in_group: Index
    tile: Index

    def _start(self, ndim: int) -> list[Any]:
        return [self.sample, self.kv_head, self.head_in_group, self.tile * self.walk.block_q, 0][:ndim]

    def read(self, x: Array) -> Array:
        return lax.dynamic_slice(
            x, self._start(x.ndim), (*self.walk.at_once, self.walk.block_q, *x.shape[4:])
        )

    def write(self, x: Array, value: Array) -> Array:
        return lax.dynamic_update_slice(x, value.astype(x.dtype), self._start(x.ndim))

    def scaled(self, x: Float32[Array, "samples *rest"]) -> Array:
        scale = lax.dynamic_slice_in_dim(self.walk.scale, self.sample, len(x))
        return x * lax.expand_dims(scale, range(1, x.ndim))

    def matmul(self, subscripts: str, left: Array, right: Array) -> Array:
        """Multiplies in float32. `right` is an input, and HIGH loses nothing of one that has 16 bits."""
        precision = self.walk.precision if right.dtype == jnp.float32 else lax.Precision.HIGH
        return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)

    @abc.abstractmethod
    def read_keys(self, x: Array, tiles: KeyTiles) -> StepKeys: ...

    @abc.abstractmethod
    def add_to_keys(self, x: Array, tiles: KeyTiles, value: StepKeys) -> Array: ...

    @abc.abstractmethod
    def each_step(self, visit: Callable[[KeyTiles, Allowed, Any], Any], carry: Any) -> Any:
        """Folds `visit` over the active key tiles."""


class _Narrow(QueryTile):
    """Takes one key tile of one sample in each step."""

    def matmul(self, subscripts: str, left: Array, right: Array) -> Array:
        # With the batch axis "s" of length 1, XLA's CPU code would transpose the keys in every step.
        return super().matmul(subscripts.replace("s", ""), left[0], right[0])[None]

    def _key_start(self, tile: KeyTiles) -> list[Any]:
        return [self.sample, self.kv_head, tile * self.walk.block_kv, 0]

    def read_keys(self, x: Array, tiles: KeyTiles) -> StepKeys:
        size = (*self.walk.at_once[:2], self.walk.block_kv, x.shape[3])
        return lax.dynamic_slice(x, self._key_start(tiles), size)

    def add_to_keys(self, x: Array, tiles: KeyTiles, value: StepKeys) -> Array:
        return lax.dynamic_update_slice(x, self.read_keys(x, tiles) + value, self._key_start(tiles))

    def each_step(self, visit: Callable[[KeyTiles, Allowed, Any], Any], carry: Any) -> Any:
        lists = self.walk.lists
        block = (
            self.sample % len(lists.active),
            self.kv_head * self.walk.group + self.head_in_group,
            self.tile,
        )

        def step(entry: Index, carry: Any) -> Any:
            partial_mask = lists.partial_masks[
                self.sample % len(lists.partial_masks), lists.mask_index[*block, entry]
            ]
            return visit(lists.tiles[*block, entry], bits.unpack(partial_mask, self.walk.block_kv), carry)

        return lax.fori_loop(0, lists.active[block], step, carry)


class _Wide(QueryTile):
    """Takes many key tiles in each step. They are distinct, so adding to dk and dv is deterministic."""

    def _samples(self, of: Array) -> Int[Array, "#samples 1 1"]:
        samples = self.sample + jnp.arange(self.walk.at_once[0]) if len(of) > 1 else jnp.zeros(1, jnp.int32)
        return samples[:, None, None]

    def _at(self, x: Array, tiles: KeyTiles) -> Any:
        by_tile = x.reshape(*x.shape[:2], -1, self.walk.block_kv, x.shape[3])
        return by_tile.at[self._samples(x), jnp.arange(x.shape[1])[:, None], tiles]

    def read_keys(self, x: Array, tiles: KeyTiles) -> StepKeys:
        return lax.collapse(self._at(x, tiles).get(mode="fill", fill_value=0), 2, 4)

    def add_to_keys(self, x: Array, tiles: KeyTiles, value: StepKeys) -> Array:
        by_tile = value.reshape(*value.shape[:2], -1, self.walk.block_kv, x.shape[3])
        return self._at(x, tiles).add(by_tile, mode="drop", unique_indices=True).reshape(x.shape)

    def each_step(self, visit: Callable[[KeyTiles, Allowed, Any], Any], carry: Any) -> Any:
        walk, lists, width = self.walk, self.walk.lists, self.walk.tiles_at_once
        heads = self.head_in_group + jnp.arange(0, lists.active.shape[1], walk.group)
        block = (self._samples(lists.active)[..., 0], heads, self.tile)
        mask_index = lists.mask_index[block]
        past_the_end = walk.k.shape[2] // walk.block_kv + jnp.arange(mask_index.shape[2])
        tiles = jnp.where(mask_index == EMPTY, past_the_end, lists.tiles[block])

        def step(index: Index, carry: Any) -> Any:
            step_tiles, step_mask_index = (
                lax.dynamic_slice_in_dim(x, index * width, width, 2) for x in (tiles, mask_index)
            )
            partial_masks = lists.partial_masks[self._samples(lists.partial_masks), step_mask_index].swapaxes(
                2, 3
            )
            allowed = lax.collapse(bits.unpack(partial_masks, walk.block_kv), 3)[:, :, None]
            return visit(step_tiles, allowed, carry)

        return lax.fori_loop(0, (lists.active[block].max() + width - 1) // width, step, carry)
