"""Takes an 8-bit cache's `Calibration` from the first rows of a stream.

Every row has a scale of its own too, so a calibration that stops fitting costs accuracy or time, and does not
clip.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.bits import AnyArray
from pallas_kernels.operands import Keys
from rtcwm_jax.backends.eight_bit import Calibration, blank, row_sizes
from rtcwm_jax.checks import usual_modes
from rtcwm_jax.sharding.placement import explicit_sharding

# The mean of fewer rows than this is trusted only if it stands out by more.
_FEW_ROWS = 64
# Every step calibrates, in case a sample is empty, so it reads about this many of a frame's rows.
_ENOUGH_ROWS = 256
# Only a channel of this many times the usual size is shrunk. In a video's first frame, channels that RoPE has
# not yet turned differ by up to 14 times, and shrinking those doubles the error of later frames.
_OUTLIER = 16
# The keys shed this power of an outlier's size. The queries take it on, and with more their error dominates.
_SHED = 2 / 3
_SAFE_TO_SQUARE = 2.0**40  # So is its inverse, with room for a sum in float32.
_USUAL_VALUE = 32  # A row of values may then grow 14 times, or shrink 128 times, before it needs a scale.


def uncalibrated(k: Keys) -> Calibration:
    """Returns the calibration of an empty cache, sharded like `k`."""
    like = Calibration(k[:, :1], k[:, :1], k[:, :1, :, :1])
    return jax.tree.map(lambda x, fill: jnp.full_like(x, fill, jnp.float32), like, blank(like))


def _moments(x: Float32[Array, "*shape"], axis: int) -> tuple[Array, Array, Array]:
    """Returns the count, the mean and the variance of the finite entries. A GPU takes one kernel for them."""
    is_finite = jnp.isfinite(x)
    x = jnp.where(is_finite, x, 0)
    terms, zeros = (is_finite.astype(np.float32), x, x**2), (np.float32(0),) * 3
    sums = lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), [axis])
    count, total, squares = (jnp.expand_dims(each, axis) for each in sums)
    mean = total / jnp.maximum(count, 1)
    return count, mean, jnp.maximum(squares / jnp.maximum(count, 1) - mean**2, 0)


def _factor_for_squares(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Returns a power of two that brings the square of a number like x well into float32's range."""
    step, is_tiny = np.float32(_SAFE_TO_SQUARE**2), (abs(x) < 1 / _SAFE_TO_SQUARE) & (x != 0)
    return jnp.where(abs(x) > _SAFE_TO_SQUARE, 1 / step, jnp.where(is_tiny, step, 1))


def _calibration_of(k: Keys, v: Keys, real: Bool[AnyArray, "#batch #rows 1 1"]) -> Calibration:
    """Typical sizes are geometric means. Zeros have no finite logarithm, and so do not count in them."""
    # Measuring from the first row keeps a large offset from swamping the variance.
    origin = k[:, :1].astype(np.float32)
    factor = _factor_for_squares(origin)
    rows, mean, variance = _moments(jnp.where(real, (k - origin) * factor, np.nan), 1)
    mean += origin * factor
    stands_out = mean**2 > variance * jnp.maximum(1, _FEW_ROWS / jnp.maximum(rows, 1))
    center = jnp.where(stands_out & (rows > 0), mean / factor, 0)
    log_deviation = jnp.log(jnp.sqrt(variance) / factor)
    ratio = jnp.exp(log_deviation - _moments(log_deviation, 3)[1])
    spread = jnp.where((ratio > _OUTLIER) & jnp.isfinite(ratio), ratio**_SHED, 1)
    value_rows, size, _ = _moments(jnp.log(jnp.where(real, row_sizes(v), 0).astype(np.float32)), 1)
    level = jnp.exp(size) / _USUAL_VALUE
    return Calibration(center, spread, jnp.where((value_rows > 0) & (level > 0), level, 1))


@usual_modes()
@functools.partial(jax.jit, static_argnames="frame_rows")
def calibrate(
    old: Calibration,
    where: Bool[Array, " *batch"],
    k: Keys,
    v: Keys,
    *,
    frame_rows: int | None = None,
    real_rows: Int32[Array, " batch"] | None = None,
) -> Calibration:
    """Calibrates the samples in `where` anew, from their first frame or else from their `real_rows`."""

    def run(old: Calibration, where: Array, k: Keys, v: Keys, real_rows: Array | None) -> Calibration:
        if real_rows is None:
            step = max((frame_rows or 0) // _ENOUGH_ROWS, 1)
            k, v = (lax.slice_in_dim(x, 0, frame_rows, step, 1) for x in (k, v))
        real = np.ones((1, 1), bool) if real_rows is None else np.arange(k.shape[1]) < real_rows[:, None]
        new = _calibration_of(k, v, real[..., None, None])
        return jax.tree.map(functools.partial(jnp.where, where.reshape(-1, 1, 1, 1)), new, old)

    if sharding := explicit_sharding(old.center):  # A slice of rows that are split needs Auto axes.
        run = jax.sharding.auto_axes(run, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
    return run(old, where, *lax.stop_gradient((k, v)), real_rows)
