"""GQA packing, for queries too few to fill a tile: heads that share K, V and the mask become one head."""

import dataclasses

import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.tables import TileMap


def pack(x: Float[Array, "batch rows heads dim"], count: int) -> Float[Array, "batch packed_rows fewer dim"]:
    """Makes each row `count` rows, one for each of `count` neighbouring heads."""
    batch, rows, heads, dim = x.shape
    x = x.reshape(batch, rows, heads // count, count, dim).swapaxes(2, 3)
    return x.reshape(batch, rows * count, heads // count, dim)


def unpack(
    x: Float[Array, "batch packed_rows fewer *dim"], count: int
) -> Float[Array, "batch rows heads *dim"]:
    batch, rows, heads, *dim = x.shape
    x = x.reshape(batch, rows // count, count, heads, *dim).swapaxes(2, 3)
    return x.reshape(batch, rows // count, heads * count, *dim)


def pack_tiles(tiles: TileMap, count: int, block_q: int) -> TileMap:
    """Turns a table with tiles of `block_q // count` queries into that of the packed rows."""
    if count == 1:
        return tiles
    rows = np.minimum(np.arange(block_q) // count, tiles.block_q - 1)
    return dataclasses.replace(tiles, partial_masks=tiles.partial_masks[:, :, rows])
