"""The hard cases on an H100, with the tile scheduler set up to reach each path of the Hopper kernels."""

import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.reference.visibility import full_visibility
from tests.helpers import cases, hard_cases
from tests.helpers.attention import both_passes
from tests.helpers.real_size import assert_right, random_arrays

pytestmark = pytest.mark.accelerator("hopper")


@pytest.mark.parametrize(("more_queries", "sms"), [(False, 1), (True, 1), (True, None)])
def test_long_kv_unsplit_and_in_three_warpgroups(more_queries, sms, hopper_with):
    """One SM takes all the keys. More use split-KV, in splits too short to freeze the max under `grad`."""
    backend = hopper_with(sms=sms)
    for make in hard_cases.LONG_KV:
        case = hard_cases.with_more_queries(make()) if more_queries else make()
        hard_cases.check_forward(case, backend)
        case.check(backend)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        hard_cases.more_work_tiles_than_sms,
        hard_cases.few_keys,
        hard_cases.max_jumps_in_some_heads,
        cases.selection_64x64,
        cases.span,
    ],
)
def test_persistent_ctas_take_many_work_tiles(make, reproducible, hopper_with):
    backend = hopper_with(sms=2)
    hard_cases.check_forward(make(), backend)
    make().check(backend, reproducible=reproducible)


@pytest.mark.parametrize("keys", [20, 77, 170, 300])
def test_each_length_of_step_for_few_keys(keys):
    hard_cases.check_forward(hard_cases.captions(keys), "hopper")
    hard_cases.captions(keys).check("hopper")


@pytest.mark.parametrize(("reproducible", "sms"), [(False, 2), (False, None), (True, None)])
def test_gqa_head_sets_unsplit_and_split(reproducible, sms, hopper_with):
    backend = hopper_with(sms=sms)
    hard_cases.causal_rows_in_heads_that_overfill_l2().check(backend, reproducible=reproducible)


@pytest.mark.parametrize("documents", [1, 16])
def test_a_traced_mask_is_right_with_and_without_head_sets(documents):
    ids = np.arange(4096, dtype=np.int32)[None] * documents // 4096
    q, k, v, dout = random_arrays((1, 4096, 8, 128))
    inputs = q, k[:, :, :1], v[:, :, :1], dout

    @jax.jit
    def run(inputs, ids):
        return both_passes(*inputs, rj.masks.documents(segment_ids=ids), is_causal=True, backend="hopper")

    def rule(query, key):
        return (key <= query) & (key * documents // 4096 == query * documents // 4096)

    assert_right(run(inputs, ids), inputs, full_visibility(4096, 4096, rule))


@pytest.mark.parametrize("make", [hard_cases.logits_that_fall, hard_cases.few_queries_with_few_real_keys])
def test_split_kv_and_a_recompute_give_the_same_bits_200_times(make):
    case = make()
    first, *others = (rj.attention(*case.inputs[:3], case.mask, backend="hopper") for _ in range(200))
    assert all(np.array_equal(first, other) for other in others)
