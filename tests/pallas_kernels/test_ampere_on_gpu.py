"""The Ampere kernels on a GPU, beyond the suite that every backend gets."""

import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.backends import ampere, registry
from rtcwm_jax.reference.visibility import full_visibility, span_visibility
from tests.helpers import cases
from tests.helpers.attention import REAL_SPAN, both_passes
from tests.helpers.real_size import assert_right, largest_differences, random_arrays

pytestmark = pytest.mark.accelerator("ampere")
# They share one process, so that they do not need the memory all at once.
large = pytest.mark.xdist_group("large")
needs_h100 = pytest.mark.accelerator("hopper")


@pytest.fixture
def named(monkeypatch):
    """Names a backend that runs another chip's kernels, or for None this one's."""

    def register(gpu):
        if gpu is None:
            return "ampere"
        name = "ampere_sm{}{}".format(*gpu)
        monkeypatch.setitem(registry.BACKENDS, name, ampere.Ampere(as_gpu=gpu))
        return name

    return register


@needs_h100
@pytest.mark.parametrize(
    ("gpu", "make", "reproducible"),
    [
        ((8, 6), cases.two_captions_causal, False),
        ((8, 6), cases.selection_64x64, True),
        ((12, 0), cases.boolean_per_head_causal, False),
    ],
)
def test_the_tiling_for_little_shared_memory(named, gpu, make, reproducible):
    make().check(named(gpu), reproducible=reproducible)


@pytest.mark.parametrize("gpu", [None, pytest.param((8, 0), marks=needs_h100)])
def test_200_calls_neither_hang_nor_drift(named, gpu):
    capacity, backend = 36300, named(gpu)
    mask = rj.df_mask(*REAL_SPAN, capacity=capacity)
    inputs = random_arrays((1, capacity, 4, 128))  # Four heads fill the card several times over.
    spoiled = [x.at[:, 36215:].set(jnp.nan) for x in inputs]
    first = both_passes(*spoiled, mask, backend=backend)
    assert_right(first, inputs, span_visibility(*REAL_SPAN, capacity=capacity))
    repeats = [largest_differences(first, both_passes(*spoiled, mask, backend=backend)) for _ in range(200)]
    out, dq, dk, dv = np.max(repeats, axis=0)
    assert out == dk == dv == 0
    # Only dq's order of summation varies.
    assert dq <= float(jnp.finfo(jnp.bfloat16).eps * abs(first[1]).max())


@large
@needs_h100
def test_cp_async_reaches_offsets_past_2_to_the_31(named):
    (q,), (k,) = (random_arrays((10, rows, 48, 128), 1) for rows in (128, 36000))
    results = both_passes(q, k, k, q, backend=named((8, 0)))
    assert_right([x[9:] for x in results], (q[9:], k[9:], k[9:], q[9:]), full_visibility(128, 36000))
