"""Calls with long KV sequences or odd shapes, at which a kernel's shortcuts and splits could go wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import rtcwm_jax as rj
from rtcwm_jax.reference.tolerance import baseline, max_error, tolerance
from tests.helpers.attention import assert_accurate, dense_causal, dense_runs, random_inputs
from tests.helpers.cases import AttentionCase

KEYS = 1300  # That is ten KV blocks of 128 and a ragged one.


def _with_logits(added, allowed=True, dtype=jnp.bfloat16, value_size=1.0):
    """Returns random inputs in which each key adds its own amount to the logits of two rows in three."""
    q, k, v, dout = random_inputs(70, KEYS, heads=1, dtype=np.float32)
    # The size is in the queries, since keys with a large common offset are outside the accuracy bound.
    q[..., 0], k[0, :, 0, 0] = np.where(np.arange(70) % 3, 8 * 256, 0)[:, None], added / 256
    inputs = tuple(x.astype(dtype) for x in (q, k, v * value_size, dout))
    return AttentionCase(inputs, None if allowed is True else allowed[None, None], allowed, {})


def logits_that_climb():
    return _with_logits(np.arange(KEYS) // 128 * 40)


def logits_that_fall():
    return _with_logits(np.arange(KEYS) // 128 * -40)


def logits_that_fall_in_float16():
    return _with_logits(np.arange(KEYS) // 128 * -40, dtype=jnp.float16)


def ends_far_below_the_rest():
    return _with_logits(np.where(abs(np.arange(KEYS) - 400) < 200, 0, -300))


def max_jumps_near_the_end_of_float32():
    """The weights of the first keys are about 2^127 times the others'."""
    return _with_logits(np.where(np.arange(KEYS) < 2, 89.5, 0))


def large_values_after_the_max_jumps():
    """Under the frozen row maximum the row sums stay finite, but the weighted values do not."""
    return _with_logits(np.where(np.arange(KEYS) < 128, 50, 0), value_size=2.0**60)


def masked_ends():
    allowed = np.ones((70, KEYS), bool)
    allowed[::2, :256] = allowed[1::4, 1000:] = allowed[5] = False
    return _with_logits(np.full(KEYS, -200), allowed)


def one_key_dominates_a_long_kv():
    _, k, v, dout = random_inputs(70, KEYS, heads=1, dtype=np.float32)
    inputs = 1.5 * k[:, : 70 * 18 : 18], 1.5 * k, v, dout
    return AttentionCase(tuple(x.astype(jnp.bfloat16) for x in inputs), None, True, {})


def max_jumps_in_some_heads():
    """Hopper's forward recomputes the first two heads and the last, while other work tiles wait."""
    q, k, v, dout = random_inputs(70, 500, heads=5, dtype=np.float32)
    q[..., 0], k[..., 0] = 8 * 256, np.outer(np.arange(500) < 100, [1, 1, 0, 0, 1])
    return AttentionCase(tuple(x.astype(jnp.bfloat16) for x in (q, k, v, dout)), None, True, {})


def few_queries_with_few_real_keys():
    """Split-KV is planned for the capacity, so most splits are empty."""
    lengths = [0, 130, 2100]
    mask = rj.run_mask([3], [[True]], kv_lengths=np.array(lengths)[:, None], kv_capacity=2100)
    allowed = np.stack([dense_runs([3], [length], [[True]], kv_rows=2100) for length in lengths])
    return AttentionCase(random_inputs(3, 2100, batch=3, kv_heads=1, dim=128), mask, allowed[:, None], {})


def few_causal_queries_in_grouped_heads():
    inputs = random_inputs(17, 300, heads=14, kv_heads=2)
    return AttentionCase(inputs, None, dense_causal(17, 300), {"is_causal": True})


def short_rows_in_many_heads_of_one_kv_head():
    inputs = random_inputs(130, heads=16, kv_heads=1, dim=128)
    return AttentionCase(inputs, None, dense_causal(130, 130), {"is_causal": True})


def few_keys():
    return AttentionCase(random_inputs(2100, 270, heads=1, dim=128), None, True, {})


def captions(capacity=77):
    """There are few keys, and each sample has its own number of them."""
    lengths, rows = [capacity, capacity // 3], 4 * capacity + 5
    mask = rj.run_mask([rows], [[True]], kv_lengths=np.array(lengths)[:, None], kv_capacity=capacity)
    allowed = np.stack([dense_runs([rows], [length], [[True]], kv_rows=capacity) for length in lengths])
    return AttentionCase(random_inputs(rows, capacity, batch=2, heads=1, dim=128), mask, allowed[:, None], {})


def causal_rows_in_heads_that_overfill_l2():
    """Hopper's backward takes each kv head's query heads in two sets."""
    inputs = random_inputs(700, heads=72, kv_heads=2, dim=72)
    return AttentionCase(inputs, None, dense_causal(700, 700), {"is_causal": True})


def long_causal_rows():
    inputs = random_inputs(2100, kv_heads=1, dim=128)
    return AttentionCase(inputs, None, dense_causal(2100, 2100), {"is_causal": True})


def long_causal_documents_at_head_dim_64():
    lengths = np.array([[700, 390], [1, 520]])
    allowed = np.stack([dense_runs(each, each, np.eye(2, dtype=bool), 1100, 1100) for each in lengths])
    inputs, mask = (
        random_inputs(1100, batch=2, heads=4, kv_heads=1),
        rj.masks.documents(lengths, capacity=1100),
    )
    return AttentionCase(inputs, mask, allowed[:, None] & dense_causal(1100, 1100), {"is_causal": True})


def short_documents_in_many_heads():
    """Their blocks go by rows, in two groups of heads, and the first document is not short after all."""
    lengths = [1100, 0, 1, 130, 250]
    allowed = dense_runs(lengths, lengths, np.eye(5, dtype=bool), 1500, 1500) & dense_causal(1500, 1500)
    mask = rj.masks.documents(lengths, capacity=1500)
    return AttentionCase(random_inputs(1500, heads=18, dim=128), mask, allowed, {"is_causal": True})


def more_work_tiles_than_sms():
    """Most KV blocks are padding, which no query visits."""
    lengths = np.array([[70, 200], [3, 0], [500, 130]])
    allowed = np.stack([dense_runs(each, each, np.eye(2, dtype=bool), 1100, 1100) for each in lengths])
    inputs = random_inputs(1100, batch=3, heads=6, dim=128)
    return AttentionCase(inputs, rj.masks.documents(lengths, capacity=1100), allowed[:, None], {})


LONG_KV = [
    logits_that_climb,
    logits_that_fall,
    logits_that_fall_in_float16,
    ends_far_below_the_rest,
    max_jumps_near_the_end_of_float32,
    large_values_after_the_max_jumps,
    masked_ends,
    one_key_dominates_a_long_kv,
]
ODD_SHAPES = [
    few_queries_with_few_real_keys,
    few_causal_queries_in_grouped_heads,
    short_rows_in_many_heads_of_one_kv_head,
    few_keys,
    long_causal_rows,
    long_causal_documents_at_head_dim_64,
    short_documents_in_many_heads,
]


def with_more_queries(case):
    """Repeats the queries of a `LONG_KV` case four times, which gives hopper's forward a third warpgroup."""
    q, k, v, dout = case.inputs
    q, dout = (np.tile(x, (1, 4, 1, 1)) for x in (q, dout))
    if case.mask is None:
        return AttentionCase((q, k, v, dout), None, True, {})
    allowed = np.tile(case.allowed, (4, 1))
    return AttentionCase((q, k, v, dout), allowed[None, None], allowed, {})


def check_forward(case, backend):
    """A forward pass that saves no residuals may be another kernel than the one under `grad`."""
    out = rj.attention(*case.inputs[:3], case.mask, backend=backend, **case.options)
    assert_accurate([out], *case.inputs, case.allowed, backend=backend)


def check_tangent(case, backend):
    """Holds the tangent to the gradients' tolerance: twice the error of `jax.nn` in the same dtype."""
    q, k, v, dq = case.inputs
    point, direction = (q, k, v), (dq, v[:, ::-1], np.roll(v, 1, axis=3))
    allowed = np.broadcast_to(case.allowed, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))

    def tangent(function, dtype):
        arguments = jax.tree.map(lambda x: x.astype(dtype), (point, direction))
        return np.asarray(jax.jit(functools.partial(jax.jvp, function))(*arguments)[1], np.float64)

    dense = functools.partial(baseline, allowed=allowed)
    with jax.default_matmul_precision("highest"):
        wanted = tangent(dense, np.float32)
    got = tangent(functools.partial(rj.attention, mask=case.mask, backend=backend, **case.options), q.dtype)
    bound = tolerance(q.dtype, abs(wanted).max(), max_error(tangent(dense, q.dtype), wanted))
    assert max_error(got, wanted) <= bound < np.inf
