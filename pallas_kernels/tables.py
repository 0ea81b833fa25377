"""The block-sparse table format, which is all that a kernel knows of a mask.

The score matrix is cut into tiles of block_q x block_kv, and a `TileMap` describes them with two arrays:

    partial_masks   tile-sized masks with one bit for each (query, key) pair, packed as in `bits.py`
    mask_index      for each tile, the index of its mask in `partial_masks`

The first two entries of `partial_masks` are always the empty tile and the full tile. So a kernel skips a tile
whose index is `EMPTY`, computes one whose index is `FULL` without a mask, and applies the mask from
`FIRST_PARTIAL` on. Many tiles can share an entry, which keeps `partial_masks` small for long sequences. Tiles
that are not empty are called active, and `TileLists` lists them for each block.

Axes named `batch` and `heads` may have length 1, and then broadcast.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int32, UInt32

from pallas_kernels import bits
from pallas_kernels.bits import AnyArray, namespace

EMPTY, FULL, FIRST_PARTIAL = 0, 1, 2

MaskIndex = Int32[AnyArray, "batch heads q_tiles kv_tiles"]
PartialMasks = UInt32[AnyArray, "batch masks block_q words"]


def count_tiles(rows: int, block: int) -> int:
    return -(-rows // block)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileMap:
    """A mask's table. Pairs outside the arrays are arbitrary, until `limit_keys` masks the keys there."""

    mask_index: MaskIndex
    partial_masks: PartialMasks
    block_kv: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        mask_index: MaskIndex,
        partial: UInt32[AnyArray, "batch partial block_q words"],
        block_kv: int,
    ) -> "TileMap":
        """Builds a table by putting the empty and the full tile in front of the `partial` masks."""
        fixed = bits.pack(np.repeat([[False], [True]], block_kv, axis=1))[:, None]
        fixed = np.broadcast_to(fixed, (1, FIRST_PARTIAL, *partial.shape[2:]))
        return cls(mask_index.astype(np.int32), concatenate([fixed, partial], axis=1), block_kv)

    @classmethod
    def of_bits(
        cls, tiles: UInt32[AnyArray, "batch heads q_tiles kv_tiles block_q words"], block_kv: int
    ) -> "TileMap":
        """Builds a table in which every tile has its own entry in `partial_masks`."""
        partial_masks = tiles.reshape(tiles.shape[0], -1, *tiles.shape[-2:])
        return cls.of(index_tiles(tiles, block_kv, FIRST_PARTIAL), partial_masks, block_kv)

    @property
    def block_q(self) -> int:
        return self.partial_masks.shape[2]

    def transposed(self) -> "TileMap":
        """Returns the table of the transposed mask, whose rows are the keys."""
        return TileMap(
            self.mask_index.swapaxes(2, 3), bits.transpose(self.partial_masks, self.block_kv), self.block_q
        )


def concatenate(arrays: Sequence[AnyArray], axis: int) -> AnyArray:
    """Concatenates along `axis`, broadcasting the axes before it."""
    xp = namespace(*arrays)
    lead = np.broadcast_shapes(*(array.shape[:axis] for array in arrays))
    # XLA fails on a whole program in which it folds a concatenation with an empty constant.
    arrays = [array for array in arrays if array.shape[axis]] or arrays[:1]
    return xp.concatenate([xp.broadcast_to(array, lead + array.shape[axis:]) for array in arrays], axis)


def index_tiles(
    tiles: UInt32[AnyArray, "batch *grid block_q words"], block_kv: int, first: int
) -> Int32[AnyArray, "batch *grid"]:
    """Returns the mask index of tiles that are stored in order from `partial_masks[first]` on.

    A tile whose bits are all 0 or all 1 gets `EMPTY` or `FULL` instead.
    """
    xp = namespace(tiles)
    grid = tiles.shape[1:-2]
    stored_at = first + xp.arange(np.prod(grid), dtype=xp.int32).reshape(grid)
    full = (tiles == bits.pack(np.ones(block_kv, bool))).all((-2, -1))
    return xp.where(full, FULL, xp.where((tiles != 0).any((-2, -1)), stored_at, EMPTY))


def limit_keys(tiles: TileMap, kv_rows: int, diagonal: Int32[AnyArray, " batch"] | None = None) -> TileMap:
    """Masks the keys from `kv_rows` on and, given a causal `diagonal`, each key j > query i + diagonal."""
    block_q, block_kv = tiles.block_q, tiles.block_kv
    if diagonal is None and kv_rows % block_kv == 0:
        return tiles
    xp = namespace(tiles.mask_index, diagonal)
    q_tiles, kv_tiles = tiles.mask_index.shape[2:]
    if diagonal is None:
        limit, crossed = xp.full((1, 1, q_tiles, block_q), kv_rows, xp.int32), 1
    else:
        query = xp.arange(q_tiles * block_q, dtype=xp.int32).reshape(q_tiles, block_q)
        limit = xp.clip(query + 1 + diagonal[:, None, None, None], 0, kv_rows)
        crossed = count_tiles(block_q, block_kv) + 1

    # In each query block, only the few tiles that the limit crosses need a new partial mask.
    first = limit[..., :1] // block_kv
    column = first + xp.arange(crossed, dtype=xp.int32)
    old_index = xp.take_along_axis(tiles.mask_index, xp.minimum(column, kv_tiles - 1), axis=3)
    old = tiles.partial_masks[np.arange(len(tiles.partial_masks))[:, None, None, None], old_index]
    new = old & bits.leading_ones(limit[..., None, :] - column[..., None] * block_kv, old.shape[-1])
    new_index = index_tiles(new, block_kv, first=tiles.partial_masks.shape[1])

    past = xp.arange(kv_tiles, dtype=xp.int32) - first
    mask_index = xp.where(past < 0, tiles.mask_index, EMPTY)
    for index in range(crossed):
        mask_index = xp.where(past == index, new_index[..., index, None], mask_index)
    partial_masks = concatenate([tiles.partial_masks, new.reshape(len(new), -1, *new.shape[-2:])], axis=1)
    return TileMap(mask_index.astype(xp.int32), partial_masks, block_kv)


def join_keys(maps: Sequence[TileMap]) -> TileMap:
    """Concatenates the tables of several key arrays, each of which starts on a new tile."""
    if len(maps) == 1:
        return maps[0]
    mask_index, shift = [], 0
    for tiles in maps:
        mask_index.append(tiles.mask_index + (tiles.mask_index >= FIRST_PARTIAL) * np.int32(shift))
        shift += tiles.partial_masks.shape[1] - FIRST_PARTIAL
    partial_masks = concatenate([tiles.partial_masks[:, FIRST_PARTIAL:] for tiles in maps], axis=1)
    return TileMap.of(concatenate(mask_index, axis=3), partial_masks, maps[0].block_kv)


class TileLists(NamedTuple):
    """Each query block's list of active tiles: the full tiles in order, and then the partial ones.

    `full` and `active` are counts. Entries past `active` repeat the first tile with the mask index `EMPTY`,
    so a kernel may round its count up.
    """

    full: Int32[AnyArray, "batch heads blocks"]
    active: Int32[AnyArray, "batch heads blocks"]
    tiles: Int32[AnyArray, "batch heads blocks entries"]
    mask_index: Int32[AnyArray, "batch heads blocks entries"]
    partial_masks: UInt32[AnyArray, "batch masks block words"]


def list_tiles(tiles: TileMap, multiple: int = 1) -> TileLists:
    """Lists each query block's active tiles, and pads the lists to a multiple of `multiple` entries."""
    xp = namespace(tiles.mask_index)
    mask_index, entries = tiles.mask_index, tiles.mask_index.shape[3]
    rank = (mask_index != FULL).astype(xp.int32) + (mask_index == EMPTY)
    order = xp.sort(rank * entries + xp.arange(entries, dtype=xp.int32), axis=3) % entries
    ordered = xp.take_along_axis(mask_index, order, axis=3)
    order, ordered = (xp.pad(x, [(0, 0)] * 3 + [(0, -entries % multiple)]) for x in (order, ordered))
    return TileLists(
        full=(mask_index == FULL).sum(3, dtype=xp.int32),
        active=(mask_index != EMPTY).sum(3, dtype=xp.int32),
        tiles=xp.where(ordered == EMPTY, order[..., :1], order),
        mask_index=ordered,
        partial_masks=tiles.partial_masks,
    )
