"""The checksum of a stored array. It is part of the stored format, so it must never change."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Shaped, UInt32

_GOLDEN_RATIO = np.uint32(0x9E3779B1)
_MULTIPLIERS = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)  # These are MurmurHash3's.


@jax.jit
def checksum(x: Shaped[Array, "..."]) -> UInt32[Array, ""]:
    """Sums a hash of each element's bits and index.

    Unlike a CRC, a sum needs no order, so an array that is split over devices and hosts stays where it is.
    The hash is a bijection, so a change within one element always shows.
    """
    index = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(x.shape):
        along = [size if other == axis else 1 for other in range(x.ndim)]
        index = index * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, along, axis)
    bits = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
    hashed = bits.astype(jnp.uint32) + (index + 1) * _GOLDEN_RATIO
    for multiplier in _MULTIPLIERS:
        hashed = (hashed ^ hashed >> 16) * multiplier
    return (hashed ^ hashed >> 16).sum(dtype=jnp.uint32)
