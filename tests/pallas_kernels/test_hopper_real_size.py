"""The real span on an H100: 56 heads x 128, sampled against a float64 reference."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.reference.visibility import full_visibility, span_visibility
from tests.helpers.attention import REAL_SPAN, both_passes
from tests.helpers.real_size import assert_right, largest_differences, random_arrays

pytestmark = [
    pytest.mark.accelerator("hopper"),
    # They share one process, so that they do not need the memory all at once.
    pytest.mark.xdist_group("large"),
]


def test_200_calls_neither_hang_nor_drift():
    inputs, mask = random_arrays((1, 36215, 56, 128)), rj.df_mask(*REAL_SPAN)
    assert rj.backend_for(*inputs[:3], mask) == "hopper"
    first = both_passes(*inputs, mask)
    assert_right(first, inputs, span_visibility(*REAL_SPAN))
    out, dq, dk, dv = np.max(
        [largest_differences(first, both_passes(*inputs, mask)) for _ in range(200)], axis=0
    )
    assert out == dk == dv == 0
    # Only dq's order of summation varies.
    assert dq <= float(jnp.finfo(jnp.bfloat16).eps * abs(first[1]).max())


def test_reproducible_gradients_are_the_same_bits_100_times():
    inputs, mask = random_arrays((1, 36215, 56, 128)), rj.df_mask(*REAL_SPAN)
    first = both_passes(*inputs, mask, reproducible=True)
    assert_right(first, inputs, span_visibility(*REAL_SPAN))
    assert not np.any(
        [largest_differences(first, both_passes(*inputs, mask, reproducible=True)) for _ in range(100)]
    )


def test_one_compilation_serves_short_and_long_captions_in_a_batch():
    capacity = 49920

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(inputs, heads):
        mask = rj.df_mask(heads, *REAL_SPAN[1:], capacity=capacity)
        padding = (jnp.arange(capacity) >= heads[:, None] + 32560)[..., None, None]
        return both_passes(*(jnp.where(padding, jnp.nan, x) for x in inputs), mask)

    inputs = random_arrays((2, capacity, 56, 128))
    for heads in [(1, 17308), (3655, 1)]:
        visible = [span_visibility(head, *REAL_SPAN[1:], capacity=capacity) for head in heads]
        assert_right(run(inputs, np.array(heads)), inputs, lambda sample, _, visible=visible: visible[sample])


@pytest.mark.parametrize(("q_rows", "kv_rows"), [(128, 36000), (36000, 128)])
def test_offsets_past_2_to_the_31(q_rows, kv_rows):
    (q,), (k,) = (random_arrays((10, rows, 48, 128), 1) for rows in (q_rows, kv_rows))
    last = jax.jit(lambda q, k: [x[9:] for x in both_passes(q, k, k, q)])(q, k)
    assert_right(last, (q[9:], k[9:], k[9:], q[9:]), full_visibility(q_rows, kv_rows))


def test_a_boolean_mask_of_more_than_2_to_the_31_pairs():
    q, k, v = random_arrays((2, 36000, 1, 128), 3)
    allowed = jax.jit(lambda: jnp.broadcast_to(jnp.tri(36000, dtype=bool), (2, 1, 36000, 36000)))()
    chex.assert_trees_all_equal(rj.attention(q, k, v, allowed), rj.attention(q, k, v, is_causal=True))
