"""The sizes of arrays as powers of two, for each sample and kv head, and scaling by such powers.

A size is the least integer e with |x| < 2**e. Integers cannot overflow where products of floats would, and
scaling by a power of two rounds nothing.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels import bits
from pallas_kernels.operands import RealRows
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.masks.tables.layout import TILE

Exponents = Int32[Array, "batch kv_heads"]
ByRow = Float[Array, "batch rows heads *dim"]
# These are the rows that count. The others may hold anything.
UsedRows = Bool[bits.AnyArray, "#batch rows #heads"]
_Arrays = TypeVar("_Arrays")

ZERO = -10_000  # This is the size of zero. A sum of a few sizes that has it stays below `ZERO // 2`.
NOT_FINITE = 129


def unfolded(arrays: _Arrays) -> _Arrays:
    """Keeps XLA from reducing constants, such as an empty cache, at compile time.

    That takes minutes, and scrambles the bits of one that was transposed.
    """
    return jax.tree.map(lax.optimization_barrier, arrays)


def size_of(x: Array) -> Int32[Array, "..."]:
    return _size_of_bits(_magnitude_bits(x))


def size_of_count(count: int) -> int:
    """Returns the least e with count <= 2**e."""
    return (count - 1).bit_length()


def _magnitude_bits(x: Array) -> Int32[Array, "..."]:
    """These integers are ordered as the magnitudes are, and NaN is the largest."""
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF


def _size_of_bits(magnitude: Int32[Array, "..."]) -> Int32[Array, "..."]:
    return jnp.where(magnitude == 0, ZERO, (magnitude >> 23) - 126)


def is_zero(size: Exponents) -> Bool[Array, "batch kv_heads"]:
    return size < ZERO // 2


class RowSizes(NamedTuple):
    """The sizes of a head's largest row, and of its smallest one that is not zero."""

    largest: Exponents
    smallest: Exponents

    @classmethod
    def of(cls, arrays: Sequence[ByRow], kv_heads: int, used: Sequence[UsedRows | bool] = ()) -> "RowSizes":
        by_row = []
        for x, counts in zip(arrays, used or [True] * len(arrays), strict=True):
            # The barrier keeps this one plain pass along the rows, which a GPU runs at its memory's speed.
            magnitudes = lax.optimization_barrier(_magnitude_bits(x).reshape(*x.shape[:3], -1).max(3))
            sizes = jnp.where(counts, _size_of_bits(magnitudes), ZERO)
            by_row.append(sizes.reshape(*x.shape[:2], kv_heads, -1))
        return cls(
            largest_of(*(x.max((1, 3)) for x in by_row)),
            smallest_of(*(jnp.where(x == ZERO, -ZERO, x).min((1, 3)) for x in by_row)),
        )


def channel_sizes(
    arrays: Sequence[ByRow], kv_heads: int, used: Sequence[UsedRows]
) -> Int32[Array, "batch kv_heads dim"]:
    by_head = (
        jnp.where(counts[..., None], _magnitude_bits(x), 0).max(1)
        for x, counts in zip(arrays, used, strict=True)
    )
    return _size_of_bits(largest_of(*(x.reshape(len(x), kv_heads, -1, x.shape[2]).max(2) for x in by_head)))


def largest_of(*values: Array | int) -> Array:
    return jnp.asarray(functools.reduce(jnp.maximum, values))


def smallest_of(*values: Array | int) -> Array:
    return jnp.asarray(functools.reduce(jnp.minimum, values))


def for_each_head(x: Array, like: ByRow) -> Array:
    """Lines [batch, kv heads, ...] up with an array of queries or keys."""
    x = x.repeat(like.shape[2] // x.shape[1], axis=1)[:, None]
    return lax.expand_dims(x, range(x.ndim, like.ndim))


def power_of_two(exponent: Array) -> Float32[Array, "..."]:
    return lax.bitcast_convert_type((exponent.clip(-126, 127) + 127) << 23, jnp.float32)


def shifted(x: ByRow, exponent: Exponents) -> Float32[Array, "batch rows heads *dim"]:
    """Returns x * 2**exponent. That power may be past float32's range, so it is applied in two halves."""
    first, second = (for_each_head(power_of_two(half), x) for half in (exponent // 2, (exponent + 1) // 2))
    return x.astype(jnp.float32) * first * second


def real_rows(x: ByRow, rows: RealRows) -> UsedRows:
    if rows is None:
        return np.ones((1, x.shape[1], 1), bool)
    return rows[:, None, None] > np.arange(x.shape[1], dtype=np.int32)[None, :, None]


def rows_in_use(call: Call) -> tuple[UsedRows, list[UsedRows]]:
    """Returns the queries that see some key, and each segment's keys that some query sees.

    That leaves out padding of any kind, and a cache's stale rows.
    """
    operands, seeing, seen = call.operands(), [], []
    for k, rows, tiles in zip(operands.k, operands.kv_rows, call.tile_maps(TILE, TILE), strict=True):
        xp = bits.namespace(tiles.mask_index, tiles.partial_masks)
        masks = xp.asarray(tiles.partial_masks)
        each_tile = np.arange(len(masks))[:, None, None, None], tiles.mask_index
        by_tile = xp.bitwise_or.reduce(masks, axis=2)[each_tile]
        batch, tables, _, kv_tiles, words = by_tile.shape
        by_kv_head = by_tile.reshape(batch, min(tables, k.shape[2]), -1, kv_tiles * words)
        flags = bits.unpack(xp.bitwise_or.reduce(by_kv_head, axis=2), k.shape[1])
        seen.append(flags.swapaxes(1, 2) & real_rows(k, rows))
        by_query = xp.bitwise_or.reduce(bits.pack((masks != 0).any(3))[each_tile], axis=3)
        seeing.append(bits.unpack(by_query.reshape(batch, tables, -1), call.q.shape[1]).swapaxes(1, 2))
    return functools.reduce(operator.or_, seeing) & real_rows(call.q, operands.q_rows), seen
