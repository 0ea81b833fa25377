"""Compares a mask's tables with its dense array."""

import jax
import numpy as np

from pallas_kernels import bits
from pallas_kernels.tables import EMPTY, FULL
from rtcwm_jax.masks.base import layout_of

TILES = [(16, 32), (8, 64), (80, 160), (64, 48), (192, 192), (32, 7), (128, 64)]


def as_tiles(dense, block_q, block_kv, **padding):
    """Reshapes [..., q, kv] to [..., q blocks, kv blocks, block_q, block_kv]."""
    dense = np.pad(
        dense, [(0, 0), (0, 0), (0, -dense.shape[2] % block_q), (0, -dense.shape[3] % block_kv)], **padding
    )
    return dense.reshape(*dense.shape[:2], -1, block_q, dense.shape[3] // block_kv, block_kv).swapaxes(3, 4)


def drawn(tiles):
    """Returns the pairs that a kernel would see, padding included."""
    mask_index, partial_masks = (
        np.asarray(tiles.mask_index),
        bits.unpack(np.asarray(tiles.partial_masks), tiles.block_kv),
    )
    pairs = partial_masks[
        np.arange(len(mask_index))[:, None, None, None] % len(partial_masks), mask_index
    ].swapaxes(3, 4)
    return pairs.reshape(*mask_index.shape[:2], mask_index.shape[2] * tiles.block_q, -1)


def _views(mask, tile):
    return mask.to_dense(), layout_of(mask).tile_map(*tile), mask.tiles(*tile)


compiled_views = jax.jit(_views, static_argnums=1)


def assert_exact(mask, dense, tile):
    views = compiled_views if jax.tree.leaves(mask) else _views
    pairs, table, (full, partial) = views(mask._examined(), tile)
    np.testing.assert_array_equal(pairs, dense, strict=True)
    np.testing.assert_array_equal(drawn(table)[..., : dense.shape[2], : dense.shape[3]], dense)
    inside = as_tiles(dense, *tile, mode="edge")
    for flags in (full, np.asarray(table.mask_index) == FULL):
        np.testing.assert_array_equal(flags, inside.all((4, 5)), strict=True)
    for flags in (np.asarray(full) | np.asarray(partial), np.asarray(table.mask_index) != EMPTY):
        np.testing.assert_array_equal(flags, inside.any((4, 5)), strict=True)
