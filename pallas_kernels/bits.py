"""Boolean matrices packed into 32-bit words. Column c is bit c % 32 of word c // 32.

These functions take NumPy arrays (static masks, at trace time) and JAX arrays alike, as do those of
`tables.py`.
"""

import functools
import operator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

WORD = 32

AnyArray = Any  # It is a NumPy array or a JAX array.


def namespace(*arrays: object) -> ModuleType:
    """Returns `jax.numpy` if any argument is a JAX array, and otherwise NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def pack(flags: Bool[AnyArray, "*rest columns"]) -> UInt32[AnyArray, "*rest words"]:
    xp = namespace(flags)
    flags = xp.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % WORD)])
    octets = xp.packbits(flags.reshape(-1), bitorder="little")
    return octets.view(xp.uint32).reshape(*flags.shape[:-1], flags.shape[-1] // WORD)


def unpack(words: UInt32[AnyArray, "*rest words"], columns: int) -> Bool[AnyArray, "*rest columns"]:
    flags = (words[..., None] >> np.arange(WORD, dtype=np.uint32)) & 1
    return flags.reshape(*words.shape[:-1], words.shape[-1] * WORD)[..., :columns] == 1


def union(
    words: UInt32[AnyArray, "*rest words"], axis: int | tuple[int, ...]
) -> UInt32[AnyArray, "... words"]:
    """Returns the bitwise OR along `axis`. JAX unpacks for it, since XLA has no bitwise all-reduce."""
    if isinstance(words, np.ndarray):
        return np.bitwise_or.reduce(words, axis)
    return pack(unpack(words, WORD * words.shape[-1]).any(axis))


def leading_ones(count: Int[AnyArray, "*rest"], words: int) -> UInt32[AnyArray, "*rest words"]:
    """Returns packed rows whose first `count` bits are set."""
    xp = namespace(count)
    in_word = count[..., None] - WORD * np.arange(words, dtype=np.int32)
    some = (np.uint32(1) << xp.clip(in_word, 0, WORD - 1).astype(xp.uint32)) - np.uint32(1)
    return xp.where(in_word >= WORD, ~np.uint32(0), some)


def _transpose_by_bit(words: UInt32[Array, "*rest rows words"]) -> UInt32[Array, "*rest columns row_words"]:
    """Gathers each bit on its own. That is one kernel on a GPU, where swapping quarters is six."""
    *rest, rows, width = words.shape
    by_word = jnp.pad(words.swapaxes(-1, -2), [(0, 0)] * (words.ndim - 1) + [(0, -rows % WORD)])
    # The barrier keeps XLA from computing `words` again for each bit.
    squares = lax.optimization_barrier(by_word).reshape(*rest, width, -1, WORD).swapaxes(-2, -3)
    column = jnp.arange(WORD, dtype=np.uint32)
    by_row = ((squares[..., row, None] >> column & 1) << row for row in range(WORD))
    return lax.collapse(functools.reduce(operator.or_, by_row), -2).swapaxes(-1, -2)


def transpose(
    words: UInt32[AnyArray, "*rest rows words"], columns: int | None = None
) -> UInt32[AnyArray, "*rest columns row_words"]:
    """Transposes bit matrices of any size without unpacking them. `columns` defaults to all the bits."""
    if isinstance(words, jax.Array):
        return _transpose_by_bit(words)[..., :columns, :]
    words = np.pad(words, [(0, 0)] * (words.ndim - 2) + [(0, -words.shape[-2] % WORD), (0, 0)])
    *rest, rows, width = words.shape
    # Each 32 x 32 square swaps its off-diagonal quarters, then theirs, down to single bits.
    for side, left in ((16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        halves = words.reshape(*rest, rows // (2 * side), 2, side, width)
        upper, lower = halves[..., 0, :, :], halves[..., 1, :, :]
        difference = ((upper >> side) ^ lower) & np.uint32(left)
        words = np.stack([upper ^ (difference << side), lower ^ difference], axis=-3)
    squares = words.reshape(*rest, rows // WORD, WORD, width)
    return np.swapaxes(squares, -1, -3).reshape(*rest, width * WORD, rows // WORD)[..., :columns, :]
