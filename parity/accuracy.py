"""How far an attention result is from the recorded one, and how far it may be.

The rule is `rtcwm_jax.reference.tolerance`. The baseline's error is taken against float64 under the same
mask, never against the recording, so a wrong mask cannot widen its own tolerance.
"""

from functools import cache

import numpy as np

from parity.fixture_format import Case
from parity.replay import Arrays, Check, inputs, rows_first, shape_of, visible
from rtcwm_jax.reference.dense import NAMES, exact
from rtcwm_jax.reference.tolerance import baseline_errors, max_error, tolerance

MAX_SCORES = 2**28  # The baseline is dense.


def _rows(case: Case) -> np.ndarray:
    """Returns the query rows that the recorded `out` holds."""
    batch, length, heads, _ = shape_of(case, "q")
    rows = np.arange(length) if case["rows"] is None else case["rows"]
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or not ((rows >= 0) & (rows < length)).all():
        raise ValueError(f"{case.name}: rows must be a vector of integers below {length}, got {rows}")
    if (scores := batch * heads * rows.size * shape_of(case, "k")[1]) > MAX_SCORES:
        raise ValueError(
            f"{case.name}: {scores} scores are more than {MAX_SCORES}; record some `rows` of out"
        )
    return rows


@cache
def _baseline_errors(case: Case, dtype: str, backend: str | None) -> dict[str, float]:
    rows = _rows(case)
    q, k, v, *dout = (rows_first(case, array) for array in inputs(case, dtype))
    call = q[:, rows], k, v, dout[0] if dout else None, visible(case, rows), case.fields.get("scale")
    return dict(zip(NAMES, baseline_errors(exact(*call), *call, backend), strict=False))


def _tolerance(check: Check, name: str, largest: float) -> float:
    if check.dtype in ("float32", "float64"):
        return tolerance(check.dtype, largest)
    backend = "splash" if check.backend == "splash" else None  # The others share one cached baseline.
    return tolerance(check.dtype, largest, _baseline_errors(check.case, check.dtype, backend)[name])


def errors(check: Check, results: Arrays) -> dict[str, tuple[float, float]]:
    """Returns each recorded result's largest error and its tolerance, relative to the largest value."""
    case, rows, found = check.case, _rows(check.case), {}
    for name in NAMES:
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
        bound = _tolerance(check, name, largest)
        if recorded.itemsize == 2:  # The recording has an error of its own.
            bound += _tolerance(Check(case, "", recorded.dtype.name), name, largest)
        found[name] = max_error(got, expected) / largest, bound / largest
    return found
