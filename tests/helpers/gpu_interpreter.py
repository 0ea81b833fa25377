"""Running GPU kernels in JAX's GPU interpreter, on a CPU."""

import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.core.attention import attend_segments
from tests.helpers.attention import assert_accurate, random_inputs

marks = [
    pytest.mark.gpu_interpreter,
    pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs the interpreter of jax 0.12.1"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter is for a CPU"),
]


def interpreted(detect_races):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=detect_races))


def check_several_key_arrays(backend):
    q, k, v, dout = inputs = random_inputs(70, 370, heads=1, dim=128)
    written = (np.arange(370) < 150) | ((np.arange(370) >= 300) & (np.arange(370) < 350))
    masks = [
        rj.run_mask([70], [[True]], kv_lengths=[n], kv_capacity=rows) for n, rows in ((150, 300), (50, 70))
    ]

    def attend(q, k, v):
        segments = (k[:, :300], v[:, :300], masks[0]), (k[:, 300:], v[:, 300:], masks[1])
        return attend_segments(q, segments, backend=backend)

    with interpreted(detect_races=False):
        out, pull_back = jax.vjp(
            attend, q, *(np.where(written[:, None, None], x, x * np.nan).astype(x.dtype) for x in (k, v))
        )
        assert_accurate((out, *pull_back(dout)), *inputs, written)
