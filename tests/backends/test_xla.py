"""The wide steps that `backend="xla"` takes on a GPU, run here on any device."""

import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from pallas_kernels.xla import walk
from rtcwm_jax.backends import xla
from tests.helpers import cases
from tests.helpers.attention import assert_accurate, both_passes, random_inputs


@pytest.fixture
def passes_as_on_a_gpu(monkeypatch):
    """Returns `both_passes` with small tiles, wide steps and its own cache of compiled programs."""
    monkeypatch.setattr(xla, "_GPUS", ("cpu", "cuda", "rocm", "tpu"))
    monkeypatch.setattr(xla, "_GPU_BLOCK", 64)
    return jax.jit(
        lambda *arguments, **options: both_passes(*arguments, backend="xla", **options),
        static_argnames=("scale", "is_causal"),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [cases.two_captions_causal, cases.boolean_per_head_causal, cases.selection_50x7]
)
def test_wide_steps_are_accurate(passes_as_on_a_gpu, make):
    case = make()
    results = passes_as_on_a_gpu(*case.inputs, case.mask, **case.options)
    assert_accurate(results, *case.inputs, case.allowed, case.options.get("scale"))


def test_wide_steps_take_a_large_batch_in_parts(passes_as_on_a_gpu, monkeypatch):
    # Three samples fit, so a step takes two of the four.
    monkeypatch.setattr(walk, "_WIDE_SCORES", 3 * 2 * 16 * 16 * 2)
    inputs = random_inputs(32, 100, batch=4, heads=4, kv_heads=2, dim=8, dtype=np.float32)
    mask = rj.BlockSelection(np.random.default_rng(0).random((4, 4, 2, 7)) < 0.5, 16, 16, 32, 100)
    assert_accurate(passes_as_on_a_gpu(*inputs, mask), *inputs, np.asarray(mask.to_dense()))
