"""A plain call on a CPU: a program of its own, which reads a large NumPy image where it lies.

JAX copies a NumPy array on one thread unless its address is a multiple of 64, and on 16 cores that copy would
be a third of the call. So the program gets an aligned view of all but 64 bytes, and a copy of both ends.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, UInt8, UInt32

from rtcwm_jax.images import resize
from rtcwm_jax.images.exact_blend import blend, contracted_blend

ALIGNMENT = 64
_MIN_BYTES_IN_PLACE = 2**20  # a smaller image is copied sooner than its ends are mended

_compile = partial(
    jax.jit,
    static_argnames=("layout", "bands"),
    compiler_options={"xla_cpu_prefer_vector_width": 512},  # 14% faster with AVX-512, 5% slower without
)
_from_whole = _compile(partial(resize.patches, blend=contracted_blend))


def patches(buffer: resize.Bytes, layout: resize.Layout, bands: range) -> Float32[Array, "windows 576 608"]:
    if not isinstance(buffer, np.ndarray):
        return _from_whole([buffer], layout, bands)
    is_large = buffer.size >= _MIN_BYTES_IN_PLACE
    result = _in_place(buffer, layout, bands) if is_large else _from_whole([buffer], layout, bands)
    return result.block_until_ready()  # the caller may decode the next frame into the same memory


def _in_place(buffer: resize.Bytes, layout: resize.Layout, bands: range) -> Float32[Array, "windows 576 608"]:
    flat = np.ravel(buffer)
    skipped = -flat.ctypes.data % ALIGNMENT
    ends = np.concatenate([flat[:ALIGNMENT], flat[-ALIGNMENT:]])
    # `skipped` is traced and the view's length is fixed, so one compilation serves every address.
    return _from_aligned(flat[skipped : skipped - ALIGNMENT], np.uint32(skipped), ends, layout, bands)


@_compile
def _from_aligned(
    middle: UInt8[Array, " bytes"],
    skipped: UInt32[Array, ""],
    ends: UInt8[Array, " 128"],
    layout: resize.Layout,
    bands: range,
) -> Float32[Array, "windows 576 608"]:
    last_end = middle.size  # the offset at which the last 64 bytes start

    def read_middle(offset: UInt32[Array, "..."]) -> UInt8[Array, "..."]:
        return middle.at[offset - skipped].get(mode="clip")

    def read_anywhere(offset: UInt32[Array, "..."]) -> UInt8[Array, "..."]:
        in_ends = jnp.where(offset < ALIGNMENT, offset, offset - (last_end - ALIGNMENT))
        is_middle = (offset >= ALIGNMENT) & (offset < last_end)
        return jnp.where(is_middle, read_middle(offset), ends.at[in_ends].get(mode="clip"))

    top, left = resize.corners(bands)
    rows = resize.patch_rows(read_middle, layout, top, left, contracted_blend)
    lowest, highest = resize.bytes_reached(layout, top, left)
    at_an_end = (lowest < ALIGNMENT) | (highest >= last_end)
    top, left = (np.broadcast_to(corner, at_an_end.shape)[at_an_end] for corner in (top, left))
    mended = resize.patch_rows(read_anywhere, layout, top, left, blend)
    return resize.in_windows(rows.at[np.flatnonzero(at_an_end)].set(mended))
