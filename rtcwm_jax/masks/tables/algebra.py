"""`&`, `|` and `~` on tables. Only a tile that is partial in both operands needs a new pattern."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int32, UInt32

from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, concatenate, index_tiles
from rtcwm_jax.masks.tables.layout import Layout, RunStructure, built_once, each_sample
from rtcwm_jax.masks.tables.partial_masks import check_size, compact, distinct, tidy

Sign = Literal["&", "|"]
MaskIndex = Int32[AnyArray, "batch heads q_tiles kv_tiles"]
PartialMasks = UInt32[AnyArray, "batch slots block_q words"]

_OPERATORS: dict[Sign, Callable[[Any, Any], Any]] = {"&": operator.and_, "|": operator.or_}
# The state of a tile that decides the result whatever the other operand's is.
_DECISIVE = {"&": EMPTY, "|": FULL}


def _new_masks(
    sign: Sign, a: TileMap, b: TileMap, mixed: AnyArray, room: int
) -> tuple[MaskIndex, PartialMasks]:
    """Patterns for the `mixed` tiles, of which a sample has at most `room`, and each one's place in them."""
    combine, xp = _OPERATORS[sign], namespace(mixed)
    left, right = xp.broadcast_arrays(a.mask_index, b.mask_index)
    if xp is np:
        places = np.zeros(mixed.shape, np.int32)
        pairs, places[mixed] = distinct(np.stack([left[mixed], right[mixed]], axis=1))
        return places, combine(a.partial_masks[:, pairs[:, 0]], b.partial_masks[:, pairs[:, 1]])

    ours, theirs = (jnp.asarray(tiles.partial_masks) for tiles in (a, b))
    counts = [partial_masks.shape[1] - FIRST_PARTIAL for partial_masks in (ours, theirs)]
    cause = "two of its operands may be partial in the same tiles; use blocks that are multiples of 64 rows"
    check_size(len(mixed) * min(room, math.prod(counts)), a.block_q, a.block_kv, cause)
    if math.prod(counts) <= room:  # one for every pair of patterns
        partial_masks = combine(ours[:, FIRST_PARTIAL:, None], theirs[:, None, FIRST_PARTIAL:])
        places = (left - FIRST_PARTIAL) * counts[1] + right - FIRST_PARTIAL
        return places, partial_masks.reshape(len(partial_masks), -1, *partial_masks.shape[3:])

    def one_for_each_tile(mixed: Any, left: Any, right: Any, ours: Any, theirs: Any) -> tuple[Any, Any]:
        places, tiles = compact(mixed, room)
        return places, combine(ours[left.reshape(-1)[tiles]], theirs[right.reshape(-1)[tiles]])

    return each_sample(one_for_each_tile, mixed, left, right, ours, theirs)


def _join(sign: Sign, a: TileMap, b: TileMap, most_mixed: int) -> TileMap:
    """`most_mixed` bounds the tiles of one sample and head that are partial in both."""
    xp, decisive = namespace(a.mask_index, b.mask_index), _DECISIVE[sign]
    left, right = xp.asarray(a.mask_index), xp.asarray(b.mask_index)
    shift = a.partial_masks.shape[1] - FIRST_PARTIAL
    shifted = namespace(b.mask_index).where(b.mask_index > FULL, b.mask_index + shift, b.mask_index)
    mask_index = xp.where(
        (left == decisive) | (right == decisive), decisive, xp.where(left > FULL, left, shifted)
    )
    mask_arrays = [a.partial_masks, b.partial_masks[:, FIRST_PARTIAL:]]

    mixed = (left > FULL) & (right > FULL)
    _, heads, q_tiles, kv_tiles = mixed.shape
    room = heads * min(most_mixed, q_tiles * kv_tiles)
    if (
        mixed.any()
        if xp is np
        else room and min(a.partial_masks.shape[1], b.partial_masks.shape[1]) > FIRST_PARTIAL
    ):
        places, partial_masks = _new_masks(sign, a, b, mixed, room)
        own = index_tiles(
            partial_masks, a.block_kv, first=sum(partial_masks.shape[1] for partial_masks in mask_arrays)
        )
        mask_index = xp.where(mixed, each_sample(lambda own, places: own[places], own, places), mask_index)
        mask_arrays.append(partial_masks)
    tiles = TileMap(mask_index.astype(xp.int32), concatenate(mask_arrays, axis=1), a.block_kv)
    return tidy(tiles) if xp is np else tiles


@dataclasses.dataclass(frozen=True)
class Joined(Layout):
    """The pairs that all parts allow, or that any does. Padding and validity stay with the caller."""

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
        return functools.reduce(_OPERATORS[self.sign], (part.allowed(queries, keys) for part in self.parts))

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        return sum(part.max_partial_tiles(block_q, block_kv) for part in self.parts)

    @built_once
    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        first, *others = sorted(self.parts, key=lambda part: not part.static)  # stay in NumPy for longest
        tiles, most = first.tile_map(block_q, block_kv), first.max_partial_tiles(block_q, block_kv)
        for part in others:
            its_most = part.max_partial_tiles(block_q, block_kv)
            tiles = _join(self.sign, tiles, part.tile_map(block_q, block_kv), min(most, its_most))
            most += its_most
        return tiles


@dataclasses.dataclass(frozen=True)
class Inverted(Layout):
    """The pairs that `part` hides, padding included."""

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
        tiles = self.part.tile_map(block_q, block_kv)
        mask_index = namespace(tiles.mask_index).where(
            tiles.mask_index > FULL, tiles.mask_index, EMPTY + FULL - tiles.mask_index
        )
        return TileMap.of(
            mask_index, tiles.partial_masks[:, FIRST_PARTIAL:] ^ tiles.partial_masks[:, FULL, None], block_kv
        )
