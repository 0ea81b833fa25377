"""The Ampere kernels in JAX's GPU interpreter, which checks their values, barriers and races on a CPU.

It runs the form that copies by TMA, with stand-ins for the inlined PTX. `cp.async` needs a GPU.
"""

import pytest

from rtcwm_jax.backends import ampere, registry
from tests.helpers import cases
from tests.helpers.attention import assert_accurate, both_passes, random_inputs
from tests.helpers.gpu_interpreter import check_several_key_arrays, interpreted, marks

pytestmark = marks


@pytest.mark.parametrize(
    ("gpu", "make", "reproducible"),
    [
        ((8, 0), cases.span, True),
        ((8, 0), cases.two_captions_causal, False),
        ((8, 9), cases.causal_with_fully_masked_rows, True),
        ((8, 9), cases.no_mask_in_float16, False),
    ],
)
def test_each_tiling_is_right(monkeypatch, gpu, make, reproducible):
    name = "ampere_sm{}{}".format(*gpu)
    monkeypatch.setitem(registry.BACKENDS, name, ampere.Ampere(as_gpu=gpu))
    with interpreted(detect_races=reproducible):  # Otherwise CTAs add to one dq, which looks like a race.
        make().check(name, reproducible=reproducible)


@pytest.mark.parametrize("gpu", [(8, 0), (8, 9)])
def test_the_fused_backward_is_free_of_races_within_a_cta(monkeypatch, gpu):
    name = "ampere_sm{}{}".format(*gpu)
    monkeypatch.setitem(registry.BACKENDS, name, ampere.Ampere(as_gpu=gpu))
    inputs = random_inputs(200, 60, heads=2, kv_heads=1)
    with interpreted(detect_races=True):
        assert_accurate(both_passes(*inputs, backend=name), *inputs)


def test_several_key_arrays_with_nan_padding():
    check_several_key_arrays("ampere")
