"""The Hopper kernels in JAX's GPU interpreter, which checks their values, barriers and races on a CPU.

It cannot run inlined PTX, for which the kernels have stand-ins: wgmma, stmatrix and the atomic sums.
"""

import pytest

from pallas_kernels.hopper import scheduler
from pallas_kernels.hopper.tiling import KvStationaryTiling
from pallas_kernels.private_jax import interpreting
from tests.helpers import cases, hard_cases
from tests.helpers.attention import dense_causal, random_inputs
from tests.helpers.gpu_interpreter import check_several_key_arrays, interpreted, marks

pytestmark = marks


def test_the_interpreter_is_noticed():
    assert not interpreting()
    with interpreted(detect_races=False):
        assert interpreting()


@pytest.mark.parametrize("make", [cases.span, cases.selection_64x64, cases.peaked_rows])
def test_separate_passes_are_right_and_free_of_races(make):
    with interpreted(detect_races=True):
        make().check("hopper", reproducible=True)


@pytest.mark.parametrize(
    "make",
    [
        cases.two_captions_causal,
        cases.selection_128x64,
        cases.no_mask_in_float16,
        cases.documents_in_a_window,
        cases.causal_with_fully_masked_rows,
    ],
)
def test_the_fused_backward_is_right(make):
    with interpreted(detect_races=False):  # CTAs add to one dq, which looks like a race.
        make().check("hopper")


def test_the_fused_backward_is_free_of_races_within_a_cta():
    inputs = random_inputs(500, 128, kv_heads=1, dim=128)
    with interpreted(detect_races=True):
        cases.AttentionCase(inputs, None, True, {}).check("hopper")


@pytest.mark.parametrize("more_queries", [False, True])
def test_a_recompute_and_a_split_kv_merge_are_right_and_free_of_races(more_queries):
    case = hard_cases.logits_that_fall()
    with interpreted(detect_races=True):
        hard_cases.check_forward(hard_cases.with_more_queries(case) if more_queries else case, "hopper")


def test_a_recompute_loses_no_later_work_tile():
    with interpreted(detect_races=True):
        hard_cases.check_forward(hard_cases.max_jumps_in_some_heads(), "hopper")


@pytest.mark.parametrize(
    "make", [hard_cases.few_queries_with_few_real_keys, hard_cases.few_causal_queries_in_grouped_heads]
)
def test_few_queries(make):
    with interpreted(detect_races=False):
        hard_cases.check_forward(make(), "hopper")


@pytest.mark.parametrize(
    "make", [hard_cases.one_key_dominates_a_long_kv, hard_cases.max_jumps_near_the_end_of_float32]
)
def test_the_frozen_max_catches_up_with_a_dominant_key(make, hopper_with):
    with interpreted(detect_races=False):
        make().check(hopper_with(sms=1))  # With one SM there is no split-KV.


def test_backward_steps_of_80_queries(hopper_with):
    """The rule takes them only for long sequences, and only on a JAX whose interpreter cannot run them."""
    backend = hopper_with(backward_tiling=lambda *_: KvStationaryTiling(128, 80, fuses_dq=True))
    inputs = random_inputs(250, heads=1, dim=128)
    with interpreted(detect_races=False):
        cases.AttentionCase(inputs, None, dense_causal(250, 250), {"is_causal": True}).check(backend)


def test_steps_as_short_as_few_keys():
    with interpreted(detect_races=False):
        hard_cases.check_forward(hard_cases.captions(), "hopper")


def test_gqa_head_sets_add_up(monkeypatch):
    monkeypatch.setattr(scheduler, "_L2_BUDGET", 600_000)  # Two heads fit in this.
    inputs = random_inputs(130, heads=8, kv_heads=2, dim=128)
    with interpreted(detect_races=False):
        cases.AttentionCase(inputs, None, dense_causal(130, 130), {"is_causal": True}).check("hopper")


def test_the_tangent_pass_is_right_and_free_of_races():
    with interpreted(detect_races=True):
        hard_cases.check_tangent(cases.offset_channels(), "hopper")


def test_several_key_arrays_with_nan_padding():
    check_several_key_arrays("hopper")
