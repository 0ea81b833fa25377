"""How far a result may be from the float64 reference.

`tolerance` is the rule. It needs the error of a dense baseline, so checks at the real size, which sample
a few heads or rows, use `BFLOAT16_TOLERANCE` instead.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT32_TOLERANCE = 1e-5
# This bounds the relative L2 error. bfloat16 lands near 3e-3, and one wrong row in 256 gives about 6e-2.
BFLOAT16_TOLERANCE = 1e-2


def tolerance(dtype: Any, largest: float, baseline_error: float = 0.0) -> float:
    """Returns the largest absolute error allowed in an array whose largest true magnitude is `largest`.

    16 bits may be off by twice the baseline's error in that dtype, plus one ulp of the largest value.
    Wider dtypes may be off by 1e-5 of the largest value, and need no baseline.
    """
    if jnp.dtype(dtype).itemsize > 2:
        return FLOAT32_TOLERANCE * largest
    return 2 * baseline_error + one_ulp(largest, dtype)


def one_ulp(x: Any, dtype: Any) -> float:
    """Returns the spacing of `dtype` at the largest magnitude in `x`."""
    largest = float(np.abs(x).max())
    return float(jnp.finfo(dtype).eps) * 2.0 ** (int(np.frexp(largest)[1]) - 1) if largest else 0.0


def max_error(got: Any, wanted: Any) -> float:
    """Returns the largest absolute difference, which is infinite if either array holds a NaN."""
    error = float(np.abs(np.asarray(got, np.float64) - wanted).max())
    return np.inf if np.isnan(error) else error


def baseline_errors(
    wanted: Any,
    q: Any,
    k: Any,
    v: Any,
    dout: Any,
    allowed: Any,
    scale: float | None,
    backend: str | None,
    **softmax: Any,
) -> list[float]:
    """Returns the baseline's errors in (out, dq, dk, dv), or in out alone if `dout` is None.

    `wanted` is what `exact` gives for these inputs. Splash needs q scaled beforehand, so its baseline gets
    the same.
    """
    pairs = np.broadcast_to(allowed, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    results = _baseline_passes(q, k, v, dout, pairs, scale, backend == "splash", **softmax)
    return [max_error(got, want) for got, want in zip(results, wanted, strict=False)]


def baseline(
    q: Any,
    k: Any,
    v: Any,
    allowed: Any,
    scale: float | None = None,
    prescale: bool = False,
    soft_cap: float | None = None,
    sinks: Any = None,
) -> Any:
    """Runs `jax.nn.dot_product_attention` on XLA in the inputs' dtype. A row that sees no key gives zeros."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if prescale:
        q, scale = (q.astype(jnp.float32) * scale).astype(q.dtype), 1.0
    # jax.nn has no cap or sinks, and CPUs lack its float16 matmul, so this repeats its arithmetic.
    if q.dtype == jnp.float16 or soft_cap or sinks is not None:
        k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) * scale
        scores = soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores
        scores = jnp.where(allowed, scores, jnp.finfo(jnp.float32).min)
        if sinks is not None:
            column = jnp.broadcast_to(sinks[None, :, None, None], (*scores.shape[:3], 1))
            scores = jnp.concatenate([scores, column.astype(jnp.float32)], 3)
        out = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores)[..., : k.shape[1]].astype(q.dtype), v)
    else:
        out = jax.nn.dot_product_attention(q, k, v, mask=allowed, scale=scale, implementation="xla")
    return jnp.where(allowed.any(-1).mT[..., None], out, 0)  # jax.nn averages V for a row with no key.


@jax.numpy_dtype_promotion("standard")  # jax.nn needs this for 16 bits.
@jax.numpy_rank_promotion("allow")
@functools.partial(jax.jit, static_argnames=("scale", "prescale", "soft_cap"))
def _baseline_passes(
    q: Any, k: Any, v: Any, dout: Any, allowed: Any, scale: float | None, prescale: bool, **softmax: Any
) -> tuple[Any, ...]:
    out, pull_back = jax.vjp(lambda q, k, v: baseline(q, k, v, allowed, scale, prescale, **softmax), q, k, v)
    return (out,) if dout is None else (out, *pull_back(dout))
