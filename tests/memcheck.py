"""Runs the Hopper kernels on the named cases and nothing else, for a memory checker."""

import sys

import numpy as np

from tests import cases
from tests.oracle import both_passes, exact

if __name__ == "__main__":
    for name in sys.argv[1:]:
        case = getattr(cases, name)()
        wanted = exact(*case.inputs, case.allowed, case.options.get("scale"))
        for reproducible in (False, True):
            options = case.options | {"backend": "hopper", "reproducible": reproducible}
            for got, want in zip(both_passes(*case.inputs, case.mask, **options), wanted, strict=False):
                assert np.linalg.norm(np.asarray(got, np.float64) - want) < 0.01 * np.linalg.norm(want)
            print(name, options, "ran", flush=True)
