"""Which checks an attention case gets, and which checks are refused or too slow to run unasked."""

import itertools
from fnmatch import fnmatchcase

import jax
import numpy as np

from parity import replay, wan_layer
from parity.fixture_format import Case
from parity.replay import Check, shape_of
from rtcwm_jax.backends.registry import BACKENDS

LARGE_ROWS = 2048  # Above this, interpreting splash is slow.

# A check costs its compilation, which the small spans share when they have a capacity.
_QUICK_ANYWHERE = (
    "span/?_from_*-xla-*-capacity",
    "span/?_from_*-splash-float32-capacity",
    "span/6_from_0_opening-xla-float32",
    "span/6_from_0_opening-prefix-float32",
    "block_sparse/*-xla-float32",
    "block_sparse/ragged_*-xla-bfloat16",
    "block_sparse/ragged_*-splash-float32",
    "prefill/*-xla-float32",
    "prefill/mask_*-xla-bfloat16",
    "prefill/mask_4d_all_true-splash-bfloat16",
)
_QUICK_ON = {
    "cpu": ("span/real_size_dim_16-xla-float32",),
    "gpu": (
        "*-hopper-*",
        "*-prefix-bfloat16",
        "span/?_from_*-prefix-bfloat16-capacity",
        "span/?_from_*-ampere-*-capacity",
        "block_sparse/ragged_*-ampere-*",
        "prefill/mask_*-ampere-*",
    ),
    "tpu": ("*-splash-*",),
}


def _dtypes(case: Case) -> list[str]:
    """Returns float32, and the first 16-bit dtype that holds the inputs exactly."""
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


def refusal(check: Check | wan_layer.LayerCheck) -> str | None:
    """Returns why the backend cannot run this check here, if it cannot."""
    return wan_layer.refusal(check) if isinstance(check, wan_layer.LayerCheck) else replay.refusal(check)


def is_slow(check: Check | wan_layer.LayerCheck, committed: bool) -> bool:
    """A user's own dump is slow only if it is large and would be interpreted."""
    if isinstance(check, wan_layer.LayerCheck):
        return committed and not check.is_quick
    platform = jax.default_backend()
    if committed:
        return not any(fnmatchcase(str(check), quick) for quick in _QUICK_ANYWHERE + _QUICK_ON[platform])
    return check.backend == "splash" and platform != "tpu" and shape_of(check.case, "k")[1] > LARGE_ROWS
