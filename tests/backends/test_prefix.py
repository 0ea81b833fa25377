"""What is particular to `backend="prefix"`: lengths that only the device knows, and what it refuses."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.backends import prefix
from rtcwm_jax.backends.prefix import unmasked
from tests.helpers.attention import (
    assert_accurate,
    both_passes,
    dense_causal,
    dense_runs,
    dense_span,
    random_inputs,
)
from tests.helpers.devices import shaped

# Three video chunks fit, so the last cannot see the first.
PAIRS, CAPACITY = rj.Geometry(frame_rows=9, chunk_frames=2, span_chunks=2), 71


def with_nan_past(rows, *arrays):
    return [
        jnp.where(jnp.arange(x.shape[1])[:, None, None] < rows[:, None, None, None], x, jnp.nan)
        for x in arrays
    ]


class Careless(unmasked.InXla):
    """Puts NaN in every row of the results and gradients that cuDNN need not write."""

    def forward(self):
        out, lse = super().forward()
        return *with_nan_past(self.lengths.queries, out), lse

    def backward(self, residuals, dout):
        dq, dk, dv = super().backward(residuals, dout)
        return *with_nan_past(self.lengths.queries, dq), *with_nan_past(self.lengths.keys, dk, dv)


@jax.jit
@chex.assert_max_traces(n=1)
def span_in_capacity(inputs, samples):
    *lengths, first_chunk, sees_first = samples.T
    options = {"first_chunk": first_chunk, "static_sees_first": sees_first}
    mask = rj.df_mask(*lengths, **options, geometry=PAIRS, capacity=CAPACITY)
    rows = lengths[0] + lengths[1] + lengths[2] + lengths[3] * PAIRS.chunk_rows
    return both_passes(*with_nan_past(rows, *inputs), mask, backend="prefix")


def test_one_compilation_serves_every_span_in_a_capacity(monkeypatch):
    monkeypatch.setattr(prefix, "InXla", Careless)
    inputs = random_inputs(CAPACITY, batch=2, kv_heads=1)
    for samples in [
        [(7, 6, 4, 3, 0, 1), (20, 8, 3, 2, 0, 0)],
        [(5, 10, 0, 3, 1, 1), (1, 0, 2, 2, 9, 1)],
        [(71, 0, 0, 0, 0, 1), (0, 70, 0, 0, 0, 0)],
        [(0, 0, 0, 1, 0, 0), (0, 0, 0, 0, 0, 1)],
    ]:
        allowed = np.stack([dense_span(*sample, PAIRS, CAPACITY) for sample in samples])[:, None]
        results = span_in_capacity(inputs, np.int32(samples))
        assert_accurate(results, *inputs, allowed)
        assert not any(np.asarray(x)[~allowed.any(3)[:, 0]].any() for x in results)

    # The second sample is too long.
    results = span_in_capacity(inputs, np.int32([samples[0], (60, 6, 4, 3, 0, 1)]))
    assert all(jnp.isnan(x[1]).all() for x in results)
    assert_accurate([x[:1] for x in results], *(x[:1] for x in inputs), allowed[:1])


def test_a_few_traced_runs_with_fully_masked_rows_in_each_size_of_buffer(monkeypatch):
    monkeypatch.setattr(prefix, "_MIN_CAPACITY", 2)  # This gives buffers of 2, 8 and 32 queries.
    inputs = random_inputs(32, 31, batch=2, dim=20)
    kv_lengths, allows = [[3, 0, 9], [10, 11, 10]], [[[0, 1, 0], [1, 0, 1]], [[0, 1, 1], [1, 0, 0]]]
    for q_lengths in ([[5, 12], [32, 0]], [[1, 2], [2, 1]], [[0, 3], [8, 0]], [[0, 9], [1, 1]]):
        mask = rj.run_mask(q_lengths, allows, kv_lengths=kv_lengths, capacity=32, kv_capacity=31)
        samples = zip(q_lengths, kv_lengths, allows, strict=True)
        allowed = np.stack([dense_runs(*sample, 32, 31) for sample in samples])[:, None]
        assert_accurate(both_passes(*inputs, mask, backend="prefix"), *inputs, allowed)


def test_static_runs_with_fully_masked_rows_and_wide_heads():
    lengths, allows = [7, 0, 1, 12, 4], np.tri(5, k=-1, dtype=bool)
    inputs = random_inputs(24, dim=200)
    results = both_passes(*inputs, rj.run_mask(lengths, allows), backend="prefix")
    assert_accurate(results, *inputs, dense_runs(lengths, lengths, allows))


@pytest.mark.parametrize(
    "mask",
    [
        rj.masks.block_causal(3, [1, 3, 3, 3], window=5, sink=1),
        rj.masks.teacher_forcing(3, [2, 3]),
        rj.masks.documents([11, 0, 1, 18]),
        rj.masks.causal(30),
    ],
    ids=["block_causal", "teacher_forcing", "documents", "causal"],
)
def test_masks_of_chunks_and_documents(mask):
    q, k, v, dout = random_inputs(30)
    assert_accurate(
        (rj.attention(q, k, v, mask, backend="prefix"),), q, k, v, dout, np.asarray(mask.to_dense())
    )


@pytest.mark.parametrize("q_rows", [1, 10])
def test_causal_aligns_the_last_query_with_the_last_key(q_rows):
    inputs = random_inputs(q_rows, 33)
    assert_accurate(both_passes(*inputs, is_causal=True, backend="prefix"), *inputs, dense_causal(q_rows, 33))


@pytest.mark.parametrize("is_causal", [False, True])
def test_it_splits_queries_to_bound_memory(monkeypatch, is_causal):
    monkeypatch.setattr(unmasked, "_MAX_SCORES", 2**14)
    inputs = random_inputs(999, 1001, heads=1, dim=8, dtype=np.float32)
    inputs = jax.device_put(inputs, jax.devices("cpu")[0])  # A GPU adds 32 MiB of workspace.
    compiled = both_passes.lower(*inputs, backend="prefix", is_causal=is_causal).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1001 * 999 * 4 // 2
    assert_accurate(compiled(*inputs), *jax.device_get(inputs), dense_causal(999, 1001) | (not is_causal))


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (None, {"return_lse": True}, "return_lse"),
        (rj.df_mask(200, 0, 0, 0), {"is_causal": True}, "is_causal together with a mask"),
        (rj.run_mask([200], [[False]]), {}, "allows no pair"),
        (np.ones((1, 1, 200, 200), bool), {}, "only masks of runs"),
        (rj.run_mask([2] * 100, np.eye(100, dtype=bool)), {}, "more than 64 calls"),
        (rj.run_mask([2] * 9, np.eye(9, dtype=bool), capacity=200), {}, "more than 8 copies"),
        (rj.df_mask(1, 0, 0, 1, geometry=PAIRS, capacity=200), {}, "more than 8 copies"),
        (rj.df_mask(1, 0, 0, 1, geometry=rj.Geometry(1, 5, 40), capacity=200), {}, "more than 64 calls"),
    ],
)
def test_it_says_why_it_refuses(mask, options, message):
    x = shaped(rows=200)
    with pytest.raises(NotImplementedError, match=message):
        rj.backend_for(x, x, x, mask, backend="prefix", **options)


@pytest.mark.parametrize(
    ("mask", "options", "kind", "calls"),
    [
        (rj.df_mask(25, 6, 4, 2, geometry=PAIRS), {}, "NO_MASK", 4),
        (rj.df_mask(7, 6, 4, 2, geometry=PAIRS, capacity=CAPACITY), {}, "PADDING", 6),
        (None, {"is_causal": True}, "CAUSAL", 1),
    ],
)
def test_on_a_b200_auto_lowers_to_cudnn(mask, options, kind, calls):
    x = shaped("NVIDIA B200", CAPACITY)
    text = both_passes.trace(x, x, x, x, mask, **options).lower(lowering_platforms=("cuda",)).as_text()
    found = re.findall(r"fmhaSoftmax(Backward)?\b.*?mask_type\\22: \\22(\w+)", text)
    assert set(found) == {("", kind), ("Backward", kind)} and len(found) <= 2 * calls


def test_forward_mode_is_handed_over():
    q, k, v, dq = random_inputs(20, dtype=np.float32)

    def tangent(backend):
        return jax.jit(lambda: jax.jvp(lambda q: rj.attention(q, k, v, backend=backend), (q,), (dq,)))()

    chex.assert_trees_all_close(tangent("prefix"), tangent("xla"), atol=1e-5)


def test_it_refuses_a_traced_scale():
    q, k, v, _ = random_inputs(8)
    with pytest.raises(NotImplementedError, match="scale that is not traced"):
        jax.jit(lambda scale: rj.attention(q, k, v, scale=scale, backend="prefix"))(0.5)


@pytest.mark.parametrize(("kind", "backend"), [("NVIDIA H200", "prefix"), ("NVIDIA B200", "xla")])
def test_auto_gives_wide_heads_to_cudnn_where_it_has_them(kind, backend):
    x = shaped(kind).update(shape=(2, 8, 4, 256))
    assert rj.backend_for(x, x, x) == backend


def test_one_frame_over_the_cache_of_one_sample_does_not_abort_the_compiler():
    @jax.jit
    def step(cache, x):
        return cache.attend(x, x, x, backend="prefix")

    cache = rj.RollingCache.create(1, 1, 4, jnp.float32, frame_rows=6, window=9, sink=3)
    np.testing.assert_allclose(step(cache, np.full((1, 6, 1, 4), 3, np.float32)), 3, rtol=1e-6)


def test_a_scale_too_small_for_float32_gives_the_mean_of_the_values():
    q, k, v, _ = random_inputs(6, dim=8, dtype=np.float32)
    out = rj.attention(q, k, v, rj.run_mask([6], [[True]], capacity=6), scale=1e-50, backend="prefix")
    np.testing.assert_allclose(out, np.broadcast_to(v.mean(1, keepdims=True), v.shape), atol=1e-6)


def test_it_takes_a_whole_span_of_any_number_of_chunks():
    mask = rj.DenseDF(40, 80, 0, 40, geometry=rj.Geometry(1, 2, 40))
    x = shaped(rows=200)
    assert rj.backend_for(x, x, x, mask, backend="prefix") == "prefix"
