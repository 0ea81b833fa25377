"""A uint8 image to the resized, normalised rows of a patch embedding, in one pass on the device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int, UInt8

from rtcwm_jax import exact_blend
from rtcwm_jax.backends.devices import platform_of

SIDE = 1008  # pixels, after resizing
PATCH = 14  # pixels along a patch
WINDOW = 24  # patches along a window
BANDS = SIDE // (PATCH * WINDOW)  # rows of windows, and windows in a row
USED_COLUMNS = 3 * PATCH * PATCH
COLUMNS = 608
MAX_BYTES = 2**31 - 1  # bytes are addressed in 32 bits
# Most of a call is JAX's copy of the image into pinned memory, which takes one thread for each array. On an
# H100, 1080p takes 1.5 ms whole, 1.0 in 3 to 6 pieces, and 1.6 in 16.
_PIECE_BYTES, _MAX_PIECES = 2**20, 5

Image = UInt8[Array | np.ndarray, "height width channels"]
Bytes = UInt8[Array | np.ndarray, "..."]


class _Layout(NamedTuple):
    """Where byte (y, x, channel) lies in a flat buffer: `origin + strides . (y, x, channel)`."""

    height: int
    width: int
    origin: int
    strides: tuple[int, ...]


def patchify(rgb: Image, band: int | None = None) -> Float32[Array, "windows 576 608"]:
    """Resize an image to 1008 x 1008, scale it to [-1, 1] and cut it into 14 x 14 patches.

    Resizing is bilinear, without antialiasing.

    Args:
        rgb: uint8 `[height, width, 3 or 4]`, on the host or a device, with any strides. Alpha is ignored.
        band: 0, 1 or 2 for that row of three windows alone; a Python integer, static under `jit`.

    Returns:
        float32 `[9, 576, 608]`, or `[3, 576, 608]` for a band: windows, then the patches of a window, both
        row by row. A patch's columns are (channel, y, x), then 20 zeros.
    """
    if not isinstance(rgb, jax.Array):
        rgb = np.asarray(rgb)
    _check_image(rgb)
    if band is not None and not (isinstance(band, int | np.integer) and 0 <= band < BANDS):
        raise ValueError(f"band must be None or a static integer from 0 to {BANDS - 1}, got {band!r}")
    bands = range(BANDS) if band is None else range(band, band + 1)
    buffer, layout = _buffer(rgb)
    platform = _platform_of_plain_call(rgb)
    if platform == "cpu":
        return _patches_alone_on_cpu([buffer], layout, bands)
    uploads = platform is not None and isinstance(rgb, np.ndarray)
    return _patches_anywhere(_pieces(buffer) if uploads else [buffer], layout, bands)


def _platform_of_plain_call(rgb: Image) -> str | None:
    """None if `_patches` will not be compiled as a program of its own."""
    probe = jax.device_put(np.empty(0, np.uint8))  # traced within a caller's `jit`, even if `rgb` is not
    if jax.config.jax_disable_jit or any(isinstance(x, jax.core.Tracer) for x in (rgb, probe)):
        return None
    return platform_of(rgb if isinstance(rgb, jax.Array) and rgb.committed else probe)


def _check_image(rgb: Image) -> None:
    if rgb.dtype != np.uint8:
        raise TypeError(
            f"rgb must be uint8, got {rgb.dtype}. Pass the decoded bytes, before any scaling; "
            "for floats in [0, 1], pass (rgb * 255).round().astype('uint8')"
        )
    if rgb.ndim != 3 or rgb.shape[2] not in (3, 4):
        raise ValueError(f"rgb must be [height, width, 3 or 4], got {rgb.shape}. {_shape_advice(rgb.shape)}")
    if rgb.size == 0 or rgb.size > MAX_BYTES:
        raise ValueError(f"rgb must have at least one pixel and less than 2 GiB, got shape {rgb.shape}")


def _shape_advice(shape: tuple[int, ...]) -> str:
    match shape:
        case (_, _) | (_, _, 1) | (1, _, _):
            return "For a grey image, pass np.stack([grey] * 3, axis=-1), where grey is [height, width]"
        case (3 | 4, _, _):
            return "For a channel-first image, pass rgb.transpose(1, 2, 0)"
        case (_, _, _, _):
            return "For a batch of channel-last images, use jax.vmap(patchify)"
    return "Convert the image to RGB"


def _buffer(rgb: Image) -> tuple[Bytes, _Layout]:
    """The bytes to upload. A host view goes with its gaps, which costs less than packing it on the host."""
    height, width, channels = rgb.shape
    if isinstance(rgb, np.ndarray) and not rgb.flags.c_contiguous:
        reaches = [(size - 1) * stride for size, stride in zip(rgb.shape, rgb.strides, strict=True)]
        extent = sum(map(abs, reaches)) + 1
        if extent <= min(2 * rgb.size, MAX_BYTES):
            lowest_first = np.flip(rgb, tuple(axis for axis, reach in enumerate(reaches) if reach < 0))
            flat = np.lib.stride_tricks.as_strided(lowest_first, (extent,), (1,), writeable=False)
            return flat, _Layout(height, width, -sum(min(reach, 0) for reach in reaches), rgb.strides)
    return rgb, _Layout(height, width, 0, (width * channels, channels, 1))


def _pieces(buffer: Bytes) -> list[Bytes]:
    return list(np.array_split(np.ravel(buffer), min(1 + buffer.size // _PIECE_BYTES, _MAX_PIECES)))


class _Tap(NamedTuple):
    """One of the two neighbours that an output position takes along an axis."""

    pixel: Int[np.ndarray, "..."]
    weight: Float32[np.ndarray, "..."]


def _taps(size: int, positions: Int[np.ndarray, "..."]) -> tuple[_Tap, _Tap]:
    """Both neighbours on an axis of `size` pixels, rounded as in torch's CPU kernel."""
    step = np.float64(np.float32(size) / np.float32(SIDE))
    # Exact in float64, so the cast rounds once, like the kernel's fused multiply-add.
    source = ((positions + 0.5) * step - 0.5).astype(np.float32).clip(min=0)
    before = source.astype(np.int64)
    fraction = source - np.floor(source)
    return _Tap(before, 1 - fraction), _Tap(np.minimum(before + 1, size - 1), fraction)


def _unit_scale(byte: UInt8[Array, "..."]) -> Float32[Array, "..."]:
    """The correctly rounded `byte / 255`, which XLA would turn into an inexact multiplication.

    In binary the quotient is the byte repeated for ever: two exact products hold six repeats.
    """
    three_repeats = byte.astype(jnp.float32) * (0x010101 * 2.0**-24)
    return three_repeats + three_repeats * 2.0**-24


def _patches(
    pieces: list[Bytes], layout: _Layout, bands: range, blend: Callable[..., exact_blend.Values]
) -> Float32[Array, "windows 576 608"]:
    buffer = jnp.concatenate(pieces, axis=None)
    if len(pieces) > 1:  # joined once, not again for each byte that is read
        buffer = jax.lax.optimization_barrier(buffer)
    # Each output reads its own four bytes, so there is no transposition and no intermediate array.
    # The axes are [band, window in the band, patch row, patch column, column].
    column = np.arange(COLUMNS)
    channel, y_in_patch, x_in_patch = np.unravel_index(column % USED_COLUMNS, (3, PATCH, PATCH))
    corners = np.arange(0, SIDE, PATCH).reshape(BANDS, WINDOW)
    above, below = _taps(layout.height, corners[bands, None, :, None, None] + y_in_patch)
    left, right = _taps(layout.width, corners[None, :, None, :, None] + x_in_patch)
    y_stride, x_stride, channel_stride = layout.strides

    def pixels(y: _Tap, x: _Tap) -> Float32[Array, "..."]:
        # Offsets along a reversed axis wrap around in uint32; their sum is right all the same.
        line = (layout.origin + y.pixel * y_stride).astype(np.uint32)
        in_line = (x.pixel * x_stride + channel * channel_stride).astype(np.uint32)
        return _unit_scale(buffer.at[jnp.add(line, in_line)].get(mode="promise_in_bounds"))

    def weight(tap: _Tap) -> Float32[Array, "..."]:
        return jnp.asarray(tap.weight)

    top, bottom = (
        blend(pixels(y, left), weight(left), pixels(y, right), weight(right)) for y in (above, below)
    )
    resized = blend(top, weight(above), bottom, weight(below))
    used = (column < USED_COLUMNS).reshape(1, 1, 1, 1, COLUMNS)
    rows = jnp.where(used, (resized - 0.5) * 2, 0).reshape(-1, COLUMNS)
    # A CPU's threads share out the first axis, and nine windows divide badly.
    return jax.lax.optimization_barrier(rows).reshape(-1, WINDOW * WINDOW, COLUMNS)


_patches_anywhere = jax.jit(partial(_patches, blend=exact_blend.blend), static_argnums=(1, 2))
_patches_alone_on_cpu = jax.jit(
    partial(_patches, blend=exact_blend.contracted_blend),
    static_argnums=(1, 2),
    compiler_options={"xla_cpu_prefer_vector_width": 512},  # 14% faster with AVX-512, 5% slower without
)
