"""Converts this library's tables to splash's `MaskInfo`.

Splash reads a partial mask as 32 bits for each pair, where our tables have one bit. So only a bounded number
of partial masks are unpacked at a time, and a mask that has more takes several kernel calls, or rounds.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, UInt32

from pallas_kernels import bits
from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.splash.kernels import MASKED, SKIP, UNMASKED, Steps
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, list_tiles

SampleMaskIndex = Int32[AnyArray, "heads blocks tiles"]
# Words come before rows, since a TPU pads an array's last axis to 128.
WordMajorMasks = UInt32[AnyArray, "masks words block_q"]
# These are [heads, rows, ...], where the rows are the queries, or for dkv the keys.
Results = tuple[Array, ...]


def _unpack(partial_masks: WordMajorMasks, by_key: bool) -> Bool[Array, "masks block_rows block_columns"]:
    # The barrier keeps XLA from folding a static mask's bits into a constant 32 times their size.
    words = lax.optimization_barrier(jnp.asarray(partial_masks))
    if not by_key:
        words = bits.transpose(words.swapaxes(1, 2)).swapaxes(1, 2)
    # Spreading a word's bits down the rows leaves each column in its vector lane.
    return lax.collapse(words[:, :, None] >> np.arange(bits.WORD, dtype=np.uint32)[:, None] & 1 == 1, 1, 3)


def _steps(mask_index: SampleMaskIndex, partial: WordMajorMasks, by_key: bool) -> Steps:
    """Orders each block's steps: the skipped ones first, then its full tiles, and then its partial tiles.

    While a kernel computes, it prefetches the tile and the partial mask of the next step, if their indices
    have changed. So a step that needs no tile or no mask has the index of the next one that is needed.
    """
    xp = namespace(mask_index)
    lists = list_tiles(TileMap(mask_index[None], partial[None], 0))
    full, active = lists.full[0, ..., None], lists.active[0, ..., None]
    width = max(int(active.max()), 1) if xp is np else mask_index.shape[2]
    entry = xp.arange(width, dtype=xp.int32) - (width - active)
    tile = xp.take_along_axis(lists.tiles[0], xp.maximum(entry, 0), axis=2)
    action = xp.where(entry < 0, SKIP, xp.where(entry < full, UNMASKED, MASKED))
    # Narrower tables would take less scalar memory, but the kernels spend instructions to widen them.
    table = functools.partial(jnp.asarray, dtype=jnp.int32)
    if len(partial) == 0:
        return Steps(table(tile), table(action), None, None)
    next_partial = xp.minimum(xp.maximum(entry, full), mask_index.shape[2] - 1)
    partial_mask = xp.maximum(
        xp.take_along_axis(lists.mask_index[0], next_partial, axis=2) - FIRST_PARTIAL, 0
    )
    return Steps(table(tile), table(action), table(partial_mask), _unpack(partial, by_key))


def in_rounds(
    kernel: Callable[[Steps], Results],
    mask_index: SampleMaskIndex,
    partial_masks: WordMajorMasks,
    by_key: bool,
    max_unpacked: int,
    zeros: Results,
) -> Results:
    """Runs `kernel` over all blocks, with at most `max_unpacked` partial masks unpacked at a time.

    They are key blocks if `by_key`, and otherwise query blocks. `max_unpacked` must be enough for any one
    block. `zeros` has the shapes of the results.
    """
    mask_index = mask_index.swapaxes(1, 2) if by_key else mask_index
    if len(partial_masks) - FIRST_PARTIAL <= max_unpacked:
        return kernel(_steps(mask_index, partial_masks[FIRST_PARTIAL:], by_key))
    mask_index, partial_masks = jnp.asarray(mask_index), jnp.asarray(partial_masks)
    blocks = mask_index.shape[1]
    block = jnp.arange(blocks, dtype=jnp.int32)[:, None]

    def one_round(state: tuple[Array, Results]) -> tuple[Array, Results]:
        """Runs the blocks from `start` on, as far as `max_unpacked` partial masks reach."""
        start, results = state
        used_by = jnp.where((block >= start) & (mask_index > FULL), block, blocks)
        first_use = jnp.full(len(partial_masks), blocks, jnp.int32).at[mask_index].min(used_by)
        by_first_use = jnp.argsort(first_use)
        end = first_use[by_first_use[max_unpacked]]
        in_round = (block >= start) & (block < end)

        unpacked_index = FIRST_PARTIAL + jnp.argsort(by_first_use).astype(jnp.int32)
        round_index = jnp.where(
            in_round, jnp.where(mask_index > FULL, unpacked_index[mask_index], mask_index), EMPTY
        )
        round_results = kernel(_steps(round_index, partial_masks[by_first_use[:max_unpacked]], by_key))

        def merge(new: Array, old: Array) -> Array:
            is_new = in_round.repeat(new.shape[1] // blocks).reshape(-1, *[1] * (new.ndim - 2))
            return jnp.where(is_new, new, old)

        return end, tuple(map(merge, round_results, results))

    return lax.while_loop(lambda state: state[0] < blocks, one_round, (jnp.int32(0), zeros))[1]
