"""Which checks an attention case gets, and which of them are too slow to run unasked."""

import itertools

import jax
import numpy as np

from parity.fixture_format import Case
from parity.replay import Check, shape_of
from rtcwm_jax.backends.choice import BACKENDS

LARGE_ROWS = 2048
_CHEAP_DIM = 16
_KERNELS = {("hopper", "gpu"), ("prefix", "gpu"), ("splash", "tpu")}
_ON_EVERY_BACKEND = {
    "span/6_from_0_opening",
    "block_sparse/ragged_grouped_128x64",
    "prefill/mask_4d_all_true",
}
_STATIC_IN_FLOAT32 = {"span/3_from_2_continuing", "span/9_from_0_continuing"}


def _dtypes(case: Case) -> list[str]:
    """float32, and the first 16-bit dtype that holds the inputs exactly."""
    stored = [x for name in ("q", "k", "v", "dout") if isinstance(x := case.fields[name], np.ndarray)]
    with np.errstate(over="ignore"):
        for dtype in ("bfloat16", "float16"):
            if all(np.array_equal(array.astype(dtype).astype(array.dtype), array) for array in stored):
                return ["float32", dtype]
    return ["float32"]


def checks(cases: list[Case]) -> list[Check]:
    """Checks that share a compilation are neighbours, so they mostly land on one xdist worker."""
    every = [
        Check(case, backend, dtype, padded)
        for case in cases
        for dtype, backend, padded in itertools.product(_dtypes(case), BACKENDS, (False, True))
        if case.kind == "span" or not padded
    ]
    return sorted(every, key=lambda check: (check.backend, check.dtype, check.padded))


def is_slow(check: Check, committed: bool) -> bool:
    """A kernel on its own hardware runs everything. A user's dump is slow only if large and interpreted."""
    case, platform, is_16_bit = check.case, jax.default_backend(), check.dtype != "float32"
    if (check.backend, platform) in _KERNELS and (is_16_bit or check.backend == "splash"):
        return False
    _, rows, _, dim = shape_of(case, "k")
    is_large, is_interpreted = rows > LARGE_ROWS, check.backend == "splash"
    if not committed:
        return is_large and is_interpreted
    if is_large:
        return is_interpreted or check.padded or dim > _CHEAP_DIM or is_16_bit == (platform == "cpu")
    # What is left costs its compilation, which spans with a capacity share.
    if check.padded or case.name in _ON_EVERY_BACKEND:
        return False
    if is_interpreted or case.kind == "prefill":
        return is_interpreted
    return is_16_bit or (case.kind == "span" and case.name not in _STATIC_IN_FLOAT32)
