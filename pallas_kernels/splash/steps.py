"""Our tables as splash's.

Splash reads a partial tile as a 32-bit word for every pair, where our bank has a bit. So only a bounded
number of patterns are unpacked at a time, and a mask that uses more takes several rounds of the kernel.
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

MaskIndex = Int32[AnyArray, "heads rows columns"]
# Words before rows: a TPU pads an array's last axis to 128.
PartialMasks = UInt32[AnyArray, "patterns words block_q"]
# Arrays of [heads, rows, ...], whose rows are those of the tables.
Results = tuple[Array, ...]


def _unpack(partial_masks: PartialMasks, by_key: bool) -> Bool[Array, "patterns block_rows block_columns"]:
    # The barrier keeps XLA from folding a static mask's bits into a constant 32 times their size.
    words = lax.optimization_barrier(jnp.asarray(partial_masks))
    if not by_key:
        words = bits.transpose(words.swapaxes(1, 2)).swapaxes(1, 2)
    # Spreading a word's bits down the rows leaves each column in its vector lane.
    return lax.collapse(words[:, :, None] >> np.arange(bits.WORD, dtype=np.uint32)[:, None] & 1 == 1, 1, 3)


def _steps(mask_index: MaskIndex, partial: PartialMasks, by_key: bool) -> Steps:
    """A row's idle steps come first, then its full tiles, then its partial ones.

    A kernel fetches what the next step names while it computes, and only if that has changed. So a step
    that needs no tile or no pattern names the next one that will be needed.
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
    mask_index: MaskIndex,
    partial_masks: PartialMasks,
    by_key: bool,
    max_unpacked: int,
    zeros: Results,
) -> Results:
    """Runs `kernel` over all rows of tiles, with at most `max_unpacked` patterns unpacked at a time.

    The rows are the keys if `by_key`. `max_unpacked` must be enough for any one row. `zeros` has the shapes
    of the results.
    """
    mask_index = mask_index.swapaxes(1, 2) if by_key else mask_index
    if len(partial_masks) - FIRST_PARTIAL <= max_unpacked:
        return kernel(_steps(mask_index, partial_masks[FIRST_PARTIAL:], by_key))
    mask_index, partial_masks = jnp.asarray(mask_index), jnp.asarray(partial_masks)
    rows = mask_index.shape[1]
    row = jnp.arange(rows, dtype=jnp.int32)[:, None]

    def one_round(state: tuple[Array, Results]) -> tuple[Array, Results]:
        """Takes as many rows from `start` as the bank has room for."""
        start, results = state
        needed_in = jnp.where((row >= start) & (mask_index > FULL), row, rows)
        first_needed = jnp.full(len(partial_masks), rows, jnp.int32).at[mask_index].min(needed_in)
        by_need = jnp.argsort(first_needed)
        end = first_needed[by_need[max_unpacked]]
        taken = (row >= start) & (row < end)

        unpacked_index = FIRST_PARTIAL + jnp.argsort(by_need).astype(jnp.int32)
        own_index = jnp.where(
            taken, jnp.where(mask_index > FULL, unpacked_index[mask_index], mask_index), EMPTY
        )
        fresh = kernel(_steps(own_index, partial_masks[by_need[:max_unpacked]], by_key))

        def merge(new: Array, old: Array) -> Array:
            is_new = taken.repeat(new.shape[1] // rows).reshape(-1, *[1] * (new.ndim - 2))
            return jnp.where(is_new, new, old)

        return end, tuple(map(merge, fresh, results))

    return lax.while_loop(lambda state: state[0] < rows, one_round, (jnp.int32(0), zeros))[1]
