"""How far an attention result is from the recorded one, and how far it may be.

float32 may be off by 1e-5 of the largest value. A 16-bit dtype may be off by twice the error that
`jax.nn.dot_product_attention` makes in that dtype, plus one ulp of the largest value. That error is taken
against float64 under the same mask, never against the recording: a wrong mask cannot widen its own tolerance.
"""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from parity.fixture_format import GRADIENTS, Case
from parity.replay import Arrays, Check, inputs, rows_first, shape_of, visible, with_gradients

FLOAT32_TOLERANCE = 1e-5
MAX_SCORES = 2**28  # the baseline is dense


def _rows(case: Case) -> np.ndarray:
    """The query rows that the recorded `out` holds."""
    batch, length, heads, _ = shape_of(case, "q")
    rows = np.arange(length) if case["rows"] is None else case["rows"]
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or not ((rows >= 0) & (rows < length)).all():
        raise ValueError(f"{case.name}: rows must be a vector of integers below {length}, got {rows}")
    if (scores := batch * heads * rows.size * shape_of(case, "k")[1]) > MAX_SCORES:
        raise ValueError(
            f"{case.name}: {scores} scores are more than {MAX_SCORES}; record some `rows` of out"
        )
    return rows


def _in_float64(mask: np.ndarray, scale: float, *arrays: np.ndarray) -> Arrays:
    q, k, v, *dout = (array.astype(np.float64).swapaxes(1, 2) for array in arrays)
    sharing = q.shape[1] // k.shape[1]
    k, v = k.repeat(sharing, 1), v.repeat(sharing, 1)
    scores = np.where(mask, q @ k.mT * scale, -1e300)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights *= mask / weights.sum(-1, keepdims=True)
    results = {"out": weights @ v}
    for cotangent in dout:
        pull = scale * weights * (cotangent @ v.mT - (cotangent * results["out"]).sum(-1, keepdims=True))
        results["dq"] = pull @ k
        for name, per_head in (("dk", pull.mT @ q), ("dv", weights.mT @ cotangent)):
            results[name] = per_head.reshape(len(q), -1, sharing, *k.shape[2:]).sum(2)
    return {name: array.swapaxes(1, 2) for name, array in results.items()}


@partial(jax.jit, static_argnums=(1, 2))
def _baseline(mask: Any, scale: float, scales_q_first: bool, *arrays: Any) -> dict[str, Any]:
    def attend(q: Any, k: Any, v: Any) -> Any:
        if scales_q_first:
            q = (q.astype(jnp.float32) * scale).astype(q.dtype)
        out = jax.nn.dot_product_attention(
            q, k, v, mask=mask, scale=1.0 if scales_q_first else scale, implementation="xla"
        )
        return jnp.where(mask.any(-1, keepdims=True).swapaxes(1, 2), out, 0)

    return with_gradients(attend, *arrays)


@cache
def _baseline_errors(case: Case, dtype: str, scales_q_first: bool) -> dict[str, float]:
    rows = _rows(case)
    q, *others = (rows_first(case, array) for array in inputs(case, dtype))
    arrays, mask = (q[:, rows], *others), visible(case, rows)
    scale = q.shape[-1] ** -0.5 if case.fields.get("scale") is None else case["scale"]
    exact, rough = _in_float64(mask, scale, *arrays), _baseline(mask, scale, scales_q_first, *arrays)
    return {name: float(np.abs(np.asarray(rough[name], np.float64) - exact[name]).max()) for name in exact}


def _tolerance(check: Check, name: str, largest: float) -> float:
    if check.dtype in ("float32", "float64"):
        return FLOAT32_TOLERANCE * largest
    ulp = float(jnp.finfo(check.dtype).eps) * 2.0 ** (np.frexp(largest)[1] - 1)
    return 2 * _baseline_errors(check.case, check.dtype, check.backend == "splash")[name] + ulp


def errors(check: Check, results: Arrays) -> dict[str, tuple[float, float]]:
    """The largest error of each recorded result and its tolerance, both relative to the largest value."""
    case, rows, found = check.case, _rows(check.case), {}
    for name in ("out", *GRADIENTS):
        if (recorded := case[name]) is None:
            continue
        expected, got = (rows_first(case, array).astype(np.float64) for array in (recorded, results[name]))
        if name == "out":
            got = got[:, rows]
        if got.shape != expected.shape:
            raise ValueError(
                f"{case.name}: {name} must be {rows_first(case, got).shape}, got {recorded.shape}"
            )
        if name == "out" and np.isnan(expected).any():
            # A row with no key is NaN in torch's softmax, and zero here.
            expected = np.where(visible(case, rows).any(-1, keepdims=True).swapaxes(1, 2), expected, 0)
        if not np.isfinite(expected).all():
            raise ValueError(f"{case.name}: the recorded {name} is not finite")
        largest = float(np.abs(expected).max()) or 1.0
        tolerance = _tolerance(check, name, largest)
        if recorded.itemsize == 2:  # then the recording has an error of its own
            tolerance += _tolerance(Check(case, "", recorded.dtype.name), name, largest)
        error = np.nan_to_num(np.abs(got - expected), nan=np.inf, posinf=np.inf).max()
        found[name] = float(error / largest), float(tolerance / largest)
    return found
