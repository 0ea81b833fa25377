"""Keys and values in 8 bits: what they stand for, and how they are rounded and widened.

A key is int8 and a value is e4m3, each with a float32 scale for its row and head:

    k = codes * scale * spread + center
    v = codes * scale * level

The codes are always finite, so a kernel may multiply them by a weight of zero. A row whose key or value is
not finite has codes of zero and NaN as its key's scale, which gives NaN exactly where it is seen.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Float32, Shaped

from pallas_kernels.operands import Keys
from rtcwm_jax.checks import usual_modes

RowScales = Float32[Array, "batch rows heads 1"]

_MAX_INT8, _MAX_E4M3 = 127, 448
# A row of values that is smaller than this would lose bits to e4m3's subnormals.
_SMALLEST_ROW = 1 / 4
_SMALLEST_V_SCALE = 2.0**-60  # A kernel adds up many weights, each over its scale.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class EightBit:
    """Keys or values as they are stored. `shape` and `dtype` are those of the array that they stand for."""

    codes: Shaped[Array, "batch rows heads dim"]
    scales: RowScales
    dtype_name: str = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.dtype_name)


class Calibration(NamedTuple):
    """What all the rows of a sample and kv head share.

    Attributes:
        center: it moves all of a query's logits alike, so the keys need not spend bits on it.
        spread: it moves part of an outlying channel's size from the keys to the queries.
        level: it brings the values into the middle of e4m3's range.
    """

    center: Float32[Array, "batch 1 kv_heads dim"]
    spread: Float32[Array, "batch 1 kv_heads dim"]
    level: Float32[Array, "batch 1 kv_heads 1"]


Stored = Any  # It is `Keys` or `EightBit`.


def blank(stored: Stored | Calibration) -> Any:
    """Returns the number that each leaf holds where nothing has been written."""
    if isinstance(stored, Calibration):
        return Calibration._make((0, 1, 1))
    return dataclasses.replace(stored, codes=0, scales=1) if isinstance(stored, EightBit) else 0  # type: ignore[arg-type]


def row_sizes(x: Float[Array, "batch rows heads dim"]) -> RowScales:
    """Returns each row's largest magnitude. NaN counts as infinite, since a CPU's reduction may drop it."""
    return jnp.where(jnp.isnan(x), jnp.inf, abs(x)).max(3, keepdims=True)


def _divided(
    x: Float[Array, "batch rows heads dim"], by: RowScales
) -> Float32[Array, "batch rows heads dim"]:
    """Gives zeros in the rows where `by` is NaN."""
    quotient = lax.stop_gradient(x.astype(jnp.float32) / by)
    return jnp.where(jnp.isnan(quotient), 0, quotient)


def as_int8(x: Float32[Array, "batch rows heads dim"], is_valid: Any = True) -> tuple[Array, RowScales]:
    """Returns the codes and the scales. A row that is not finite or not valid gets zeros and NaN."""
    scales = row_sizes(x) / _MAX_INT8
    scales = jnp.where(jnp.isfinite(scales) & is_valid, jnp.where(scales > 0, scales, 1), jnp.nan)
    return _divided(x, scales).round().astype(jnp.int8), scales


@usual_modes()
@jax.jit
def quantize_keys(k: Keys, calibration: Calibration, is_valid: Any = True) -> EightBit:
    centered = (k.astype(jnp.float32) - calibration.center) / calibration.spread
    return EightBit(*as_int8(centered, is_valid), k.dtype.name)


@usual_modes()
@jax.jit
def quantize(k: Keys, v: Keys, calibration: Calibration) -> tuple[EightBit, EightBit]:
    """Only the scales have a tangent, by which `refuse_gradient` knows that one was lost."""
    largest = row_sizes(v).astype(jnp.float32) / calibration.level
    is_finite = jnp.isfinite(largest)
    is_outlier = is_finite & ((largest > _MAX_E4M3) | (largest > 0) & (largest < _SMALLEST_ROW))
    scales = jnp.where(is_outlier, jnp.maximum(largest / _MAX_E4M3, _SMALLEST_V_SCALE), 1)
    codes = _divided(v, jnp.where(is_finite, scales * calibration.level, jnp.nan))
    codes = codes.clip(-_MAX_E4M3, _MAX_E4M3).astype(jnp.float8_e4m3fn)
    return quantize_keys(k, calibration, is_finite), EightBit(codes, scales, v.dtype.name)


@usual_modes()
@jax.jit
def widen(x: EightBit, calibration: Calibration) -> Keys:
    is_keys = x.codes.dtype == jnp.int8
    # Without the barrier, XLA skips the rounding of values that the same program has just quantised.
    wide = (x.codes if is_keys else lax.optimization_barrier(x.codes)).astype(jnp.float32) * x.scales
    wide = wide * calibration.spread + calibration.center if is_keys else wide * calibration.level
    largest = float(jnp.finfo(x.dtype).max)
    return wide.clip(-largest, largest).astype(x.dtype)


@jax.custom_jvp
def rounded(k: Keys, v: Keys, calibration: Calibration) -> tuple[Keys, Keys]:
    """Returns k and v as a cache would give them back. Their tangents pass straight through."""
    keys, values = quantize(k, v, calibration)
    return widen(keys, calibration), widen(values, calibration)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[:2]))


@jax.custom_jvp
def refuse_gradient(held: Any) -> Any:
    """Returns the pytree `held`, and raises if it is being differentiated."""
    return held


def _refuse_tangents(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents)):
        raise TypeError(
            "a cache with quantize=True has no gradient with respect to what it holds; "
            "push jax.lax.stop_gradient(kv), or make the cache with quantize=False"
        )
    return refuse_gradient(*primals), tangents[0]


refuse_gradient.defjvp(_refuse_tangents, symbolic_zeros=True)
