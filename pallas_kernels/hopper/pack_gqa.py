"""GQA packing, for queries too few to fill a tile: heads that share K, V and the mask become one head."""

import dataclasses

import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.tables import TileMap


def pack(
    x: Float[Array, "batch rows heads dim"], pack_size: int
) -> Float[Array, "batch packed_rows fewer dim"]:
    """Makes each row `pack_size` rows, one for each of `pack_size` neighbouring heads."""
    batch, rows, heads, dim = x.shape
    x = x.reshape(batch, rows, heads // pack_size, pack_size, dim).swapaxes(2, 3)
    return x.reshape(batch, rows * pack_size, heads // pack_size, dim)


def unpack(
    x: Float[Array, "batch packed_rows fewer *dim"], pack_size: int
) -> Float[Array, "batch rows heads *dim"]:
    batch, rows, heads, *dim = x.shape
    x = x.reshape(batch, rows // pack_size, pack_size, heads, *dim).swapaxes(2, 3)
    return x.reshape(batch, rows // pack_size, heads * pack_size, *dim)


def pack_tiles(tile_map: TileMap, pack_size: int, block_q: int) -> TileMap:
    """Turns a table with tiles of `block_q // pack_size` queries into that of the packed rows."""
    if pack_size == 1:
        return tile_map
    # The rows that are left over where `pack_size` does not divide `block_q` repeat the last query.
    rows = np.minimum(np.arange(block_q) // pack_size, tile_map.block_q - 1)
    return dataclasses.replace(tile_map, partial_masks=tile_map.partial_masks[:, :, rows])
