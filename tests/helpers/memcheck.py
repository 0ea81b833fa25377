"""Runs one backend's GPU kernels on the named cases and nothing else, for a memory checker."""

import argparse

import numpy as np

from rtcwm_jax.backends import ampere, registry
from rtcwm_jax.reference.dense import exact
from rtcwm_jax.reference.tolerance import BFLOAT16_TOLERANCE
from tests.helpers import cases, hard_cases
from tests.helpers.attention import both_passes
from tests.helpers.stream_cases import STREAM_CASES

if __name__ == "__main__":
    registry.BACKENDS |= {
        "ampere_sm80": ampere.Ampere(as_gpu=(8, 0)),
        "ampere_sm86": ampere.Ampere(as_gpu=(8, 6)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="hopper", choices=registry.BACKENDS)
    parser.add_argument("cases", nargs="*", default=["two_captions_causal", "boolean_per_head_causal"])
    arguments = parser.parse_args()
    for name in arguments.cases:
        if name in STREAM_CASES:
            STREAM_CASES[name].check(arguments.backend)
            print(name, "ran", flush=True)
            continue
        case = (vars(cases) | vars(hard_cases))[name]()
        wanted = exact(*case.inputs, case.allowed, case.options.get("scale"))
        for reproducible in (False, True):
            options = case.options | {"backend": arguments.backend, "reproducible": reproducible}
            for got, want in zip(both_passes(*case.inputs, case.mask, **options), wanted, strict=False):
                error = np.linalg.norm(np.asarray(got, np.float64) - want)
                assert error < BFLOAT16_TOLERANCE * np.linalg.norm(want)
            print(name, options, "ran", flush=True)
