"""`&`, `|` and `~` on tables. Only a tile that is partial in both operands needs a new partial mask."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int32

from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import (
    EMPTY,
    FIRST_PARTIAL,
    FULL,
    MaskIndex,
    PartialMasks,
    TileMap,
    concatenate,
    index_tiles,
)
from rtcwm_jax.masks.tables.layout import Layout, RunStructure, built_once, each_sample, prevent_folding
from rtcwm_jax.masks.tables.partial_masks import check_size, deduplicate, distinct
from rtcwm_jax.masks.tables.scans import compact

Sign = Literal["&", "|"]

OPERATORS: dict[Sign, Callable[[Any, Any], Any]] = {"&": operator.and_, "|": operator.or_}
# A tile with this mask index decides the result, whatever the other operand's tile is.
_DECISIVE = {"&": EMPTY, "|": FULL}


def _with_hidden_range(tiles: TileMap) -> TileMap:
    """Keeps XLA from narrowing traced indices, since ptxas 13.0 miscompiles `max(x, 1) == 1` in 16 bits."""
    return dataclasses.replace(tiles, mask_index=prevent_folding(tiles.mask_index))


def _new_masks(
    sign: Sign, a: TileMap, b: TileMap, both_partial: AnyArray, max_masks: int
) -> tuple[MaskIndex, PartialMasks]:
    """Combines the masks of the tiles that are partial in both tables, at most `max_masks` in a sample.

    Returns each such tile's index in the new masks, and the new masks.
    """
    combine, xp = OPERATORS[sign], namespace(both_partial)
    left, right = xp.broadcast_arrays(a.mask_index, b.mask_index)
    if xp is np:
        indices = np.zeros(both_partial.shape, np.int32)
        pairs, indices[both_partial] = distinct(np.stack([left[both_partial], right[both_partial]], axis=1))
        return indices, combine(a.partial_masks[:, pairs[:, 0]], b.partial_masks[:, pairs[:, 1]])

    a_masks, b_masks = (jnp.asarray(tiles.partial_masks) for tiles in (a, b))
    counts = [masks.shape[1] - FIRST_PARTIAL for masks in (a_masks, b_masks)]
    cause = "two of its operands may be partial in the same tiles; use blocks that are multiples of 64 rows"
    check_size(len(both_partial) * min(max_masks, math.prod(counts)), a.block_q, a.block_kv, cause)
    if math.prod(counts) <= max_masks:  # It takes no more to combine every mask of a with every mask of b.
        partial_masks = combine(a_masks[:, FIRST_PARTIAL:, None], b_masks[:, None, FIRST_PARTIAL:])
        indices = (left - FIRST_PARTIAL) * counts[1] + right - FIRST_PARTIAL
        return indices, partial_masks.reshape(len(partial_masks), -1, *partial_masks.shape[3:])

    def one_for_each_tile(
        both_partial: Any, left: Any, right: Any, a_masks: Any, b_masks: Any
    ) -> tuple[Any, Any]:
        indices, tiles = compact(both_partial, max_masks)
        return indices, combine(a_masks[left.reshape(-1)[tiles]], b_masks[right.reshape(-1)[tiles]])

    return each_sample(one_for_each_tile, both_partial, left, right, a_masks, b_masks)


def _join(sign: Sign, a: TileMap, b: TileMap, max_both_partial: int) -> TileMap:
    """Combines two tables. At most `max_both_partial` tiles of a sample and head are partial in both."""
    a, b = _with_hidden_range(a), _with_hidden_range(b)
    xp, decisive = namespace(a.mask_index, b.mask_index), _DECISIVE[sign]
    left, right = xp.asarray(a.mask_index), xp.asarray(b.mask_index)
    shift = a.partial_masks.shape[1] - FIRST_PARTIAL
    shifted = namespace(b.mask_index).where(b.mask_index > FULL, b.mask_index + shift, b.mask_index)
    mask_index = xp.where(
        (left == decisive) | (right == decisive), decisive, xp.where(left > FULL, left, shifted)
    )
    mask_arrays = [a.partial_masks, b.partial_masks[:, FIRST_PARTIAL:]]

    both_partial = (left > FULL) & (right > FULL)
    _, heads, q_tiles, kv_tiles = both_partial.shape
    max_masks = heads * min(max_both_partial, q_tiles * kv_tiles)
    if (
        both_partial.any()
        if xp is np
        else max_masks and min(a.partial_masks.shape[1], b.partial_masks.shape[1]) > FIRST_PARTIAL
    ):
        indices, partial_masks = _new_masks(sign, a, b, both_partial, max_masks)
        new_index = index_tiles(partial_masks, a.block_kv, first=sum(masks.shape[1] for masks in mask_arrays))
        mask_index = xp.where(
            both_partial,
            each_sample(lambda new_index, indices: new_index[indices], new_index, indices),
            mask_index,
        )
        mask_arrays.append(partial_masks)
    tiles = TileMap(mask_index.astype(xp.int32), concatenate(mask_arrays, axis=1), a.block_kv)
    return deduplicate(tiles) if xp is np else tiles


@dataclasses.dataclass(frozen=True)
class Joined(Layout):
    """The intersection or the union of layouts. The caller keeps track of padding and invalid samples."""

    sign: Sign
    parts: Sequence[Layout]
    run_structure: RunStructure | None = None

    def runs(self) -> RunStructure | None:
        return self.run_structure

    @property
    def static(self) -> bool:
        return all(part.static for part in self.parts)

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[AnyArray, "batch heads queries keys"]:
        return functools.reduce(OPERATORS[self.sign], (part.allowed(queries, keys) for part in self.parts))

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        return sum(part.max_partial_tiles(block_q, block_kv) for part in self.parts)

    @built_once
    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        # Static parts go first, so that they are combined in NumPy.
        first, *others = sorted(self.parts, key=lambda part: not part.static)
        tiles, bound = first.tile_map(block_q, block_kv), first.max_partial_tiles(block_q, block_kv)
        for part in others:
            part_bound = part.max_partial_tiles(block_q, block_kv)
            tiles = _join(self.sign, tiles, part.tile_map(block_q, block_kv), min(bound, part_bound))
            bound += part_bound
        return tiles


@dataclasses.dataclass(frozen=True)
class Inverted(Layout):
    """The complement of a layout. It allows the padding too."""

    part: Layout

    @property
    def static(self) -> bool:
        return self.part.static

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[AnyArray, "batch heads queries keys"]:
        return ~self.part.allowed(queries, keys)

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        return self.part.max_partial_tiles(block_q, block_kv)

    @built_once
    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        tiles = _with_hidden_range(self.part.tile_map(block_q, block_kv))
        mask_index = namespace(tiles.mask_index).where(
            tiles.mask_index > FULL, tiles.mask_index, EMPTY + FULL - tiles.mask_index
        )
        return TileMap.of(
            mask_index, tiles.partial_masks[:, FIRST_PARTIAL:] ^ tiles.partial_masks[:, FULL, None], block_kv
        )
