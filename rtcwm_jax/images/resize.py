"""Resizes an image straight into patch rows. Each value gathers four bytes, with no transpose or copy."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int, UInt8

from rtcwm_jax.images.exact_blend import Values, blend

SIDE = 1008  # An image has this many pixels a side after resizing.
PATCH = 14  # A patch has this many pixels a side.
WINDOW = 24  # A window has this many patches a side.
BANDS = SIDE // (PATCH * WINDOW)  # An image has this many windows a side, and a band is a row of them.
USED_COLUMNS = 3 * PATCH * PATCH
COLUMNS = 608

Bytes = UInt8[Array | np.ndarray, "..."]
PixelIndices = Int[np.ndarray, "..."]


class PixelLayout(NamedTuple):
    """Where byte (y, x, channel) lies in a flat buffer: `origin + strides . (y, x, channel)`."""

    height: int
    width: int
    origin: int
    strides: tuple[int, ...]


class _Tap(NamedTuple):
    """One of the two neighbours that an output position takes along an axis."""

    pixel: PixelIndices
    weight: Float32[np.ndarray, "..."]


def _taps(size: int, positions: PixelIndices) -> tuple[_Tap, _Tap]:
    """Returns both neighbours on an axis of `size` pixels, rounded as in torch's CPU kernel."""
    step = np.float64(np.float32(size) / np.float32(SIDE))
    # This is exact in float64, so the cast rounds once, like the kernel's fused multiply-add.
    source = ((positions + 0.5) * step - 0.5).astype(np.float32).clip(min=0)
    before = source.astype(np.int64)
    fraction = source - np.floor(source)
    return _Tap(before, 1 - fraction), _Tap(np.minimum(before + 1, size - 1), fraction)


def _unit_scale(byte: UInt8[Array, "..."]) -> Float32[Array, "..."]:
    """Returns the correctly rounded `byte / 255`, which XLA would turn into an inexact multiplication.

    In binary the quotient is the byte repeated for ever: two exact products hold six repeats.
    """
    three_repeats = byte.astype(jnp.float32) * (0x010101 * 2.0**-24)
    return three_repeats + three_repeats * 2.0**-24


def _corners(bands: range) -> tuple[PixelIndices, PixelIndices]:
    """Returns each patch's first y and x, on the axes [band, window in the band, patch row, patch column]."""
    starts = np.arange(0, SIDE, PATCH).reshape(BANDS, WINDOW)
    return starts[bands, None, :, None], starts[None, :, None, :]


@partial(jax.jit, static_argnames=("layout", "bands"))
def patches(pieces: list[Bytes], layout: PixelLayout, bands: range) -> Float32[Array, "windows 576 608"]:
    """Returns the resized, normalised patches of these bands. `pieces` hold the image's bytes, in order."""
    buffer = jnp.concatenate(pieces, axis=None)
    if len(pieces) > 1:  # The barrier makes XLA concatenate once, and not again for each byte that is read.
        buffer = jax.lax.optimization_barrier(buffer)
    top, left = _corners(bands)
    column = np.arange(COLUMNS)
    channel, y_in_patch, x_in_patch = np.unravel_index(column % USED_COLUMNS, (3, PATCH, PATCH))
    above, below = _taps(layout.height, top[..., None] + y_in_patch)
    before, after = _taps(layout.width, left[..., None] + x_in_patch)
    y_stride, x_stride, channel_stride = layout.strides

    def pixels(y: _Tap, x: _Tap) -> Values:
        # Offsets along a reversed axis wrap around in uint32; their sum is right all the same.
        line = (layout.origin + y.pixel * y_stride).astype(np.uint32)
        in_line = (x.pixel * x_stride + channel * channel_stride).astype(np.uint32)
        return _unit_scale(buffer.at[jnp.add(line, in_line)].get(mode="promise_in_bounds"))

    def weight(tap: _Tap) -> Values:
        return jnp.asarray(tap.weight)

    upper, lower = (
        blend(pixels(y, before), weight(before), pixels(y, after), weight(after)) for y in (above, below)
    )
    resized = blend(upper, weight(above), lower, weight(below))
    used = np.expand_dims(column < USED_COLUMNS, tuple(range(top.ndim)))
    # A CPU's threads share out the first axis, and nine windows divide badly.
    rows = jax.lax.optimization_barrier(jnp.where(used, (resized - 0.5) * 2, 0).reshape(-1, COLUMNS))
    return rows.reshape(-1, WINDOW * WINDOW, COLUMNS)
