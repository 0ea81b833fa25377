"""`patchify`: checks an image, and gets its bytes to the device."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float32, UInt8

from rtcwm_jax.images import resize
from rtcwm_jax.images.resize import BANDS, Bytes, PixelLayout

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 2**31 - 1  # Bytes are addressed in 32 bits.
# Most of a call is JAX's copy of the image into pinned memory, which takes one thread for each array. On an
# H100, 1080p takes 1.5 ms whole, 1.0 in 3 to 6 pieces, and 1.6 in 16.
_PIECE_BYTES, _MAX_PIECES = 2**20, 5
# PIL warns when a palette loses its transparency, and undoes a premultiplied alpha only into these modes.
_CONVERT_TO = {"P": "RGBA", "RGBa": "RGBA", "La": "LA"}

Image = UInt8[Array | np.ndarray, "height width channels"]


def patchify(rgb: "Image | PIL.Image.Image", band: int | None = None) -> Float32[Array, "windows 576 608"]:
    """Resizes an image to 1008 x 1008, scales it to [-1, 1] and cuts it into 14 x 14 patches.

    Resizing is bilinear, without antialiasing.

    Args:
        rgb: uint8 `[height, width, 3 or 4]`, on the host or a device, with any strides. Alpha is ignored.
            A PIL image of any 8-bit mode is converted to RGB.
        band: 0, 1 or 2 for that row of three windows alone; a Python integer, static under `jit`.

    Returns:
        float32 `[9, 576, 608]`, or `[3, 576, 608]` for a band: windows, then the patches of a window, both
        row by row. A patch's columns are (channel, y, x), then 20 zeros.
    """
    rgb = _as_array(rgb)
    _check_image(rgb)
    if band is not None and not (isinstance(band, int | np.integer) and 0 <= band < BANDS):
        raise ValueError(f"band must be None or a static integer from 0 to {BANDS - 1}, got {band!r}")
    bands = range(BANDS) if band is None else range(band, band + 1)
    buffer, layout = _buffer(rgb)
    uploads = isinstance(buffer, np.ndarray) and jax.default_backend() != "cpu"
    patches = resize.patches(_pieces(buffer) if uploads else [buffer], layout, bands)
    if isinstance(buffer, np.ndarray) and not isinstance(patches, jax.core.Tracer):
        patches.block_until_ready()  # The caller may decode the next frame into the same memory.
    return patches


def _as_array(image: Any) -> Image:
    """Converts to an array, with a PIL image in RGB. NumPy alone would keep CMYK, HSV or palette indices."""
    if isinstance(image, jax.Array):
        return image
    mode = getattr(image, "mode", None)
    if not isinstance(mode, str) or not hasattr(image, "convert") or mode in ("RGB", "RGBA"):
        return np.asarray(image)
    if mode == "F" or mode.startswith("I"):
        raise TypeError(
            f"rgb is a PIL image of mode {mode!r}, whose range is not known. Scale it to uint8 yourself, "
            "since convert('RGB') clips at 255. For 16 bits, pass "
            "Image.fromarray((np.asarray(image) >> 8).astype('uint8'))"
        )
    return np.asarray(image.convert(_CONVERT_TO.get(mode, "RGB")).convert("RGB"))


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
            return (
                "For a grey image, pass np.stack([grey] * 3, axis=-1), where grey is [height, width]. "
                "If it came from PIL, pass the image itself: it may have a palette, and is then converted"
            )
        case (3 | 4, _, _):
            return "For a channel-first image, pass rgb.transpose(1, 2, 0)"
        case (_, _, _, _):
            return "For a batch of channel-last images, use jax.vmap(patchify)"
    return "Convert the image to RGB"


def _buffer(rgb: Image) -> tuple[Bytes, PixelLayout]:
    """Returns the bytes to upload. A strided host view keeps its gaps, which is cheaper than packing it."""
    height, width, channels = rgb.shape
    if isinstance(rgb, np.ndarray) and not rgb.flags.c_contiguous:
        reaches = [(size - 1) * stride for size, stride in zip(rgb.shape, rgb.strides, strict=True)]
        extent = sum(map(abs, reaches)) + 1
        if extent <= min(2 * rgb.size, MAX_BYTES):
            lowest_first = np.flip(rgb, tuple(axis for axis, reach in enumerate(reaches) if reach < 0))
            flat = np.lib.stride_tricks.as_strided(lowest_first, (extent,), (1,), writeable=False)
            return flat, PixelLayout(height, width, -sum(min(reach, 0) for reach in reaches), rgb.strides)
    return rgb, PixelLayout(height, width, 0, (width * channels, channels, 1))


def _pieces(buffer: Bytes) -> list[Bytes]:
    return list(np.array_split(np.ravel(buffer), min(1 + buffer.size // _PIECE_BYTES, _MAX_PIECES)))
