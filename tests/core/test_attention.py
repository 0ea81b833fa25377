"""One meaning on every backend: values, padding, empty rows and options."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcwm_jax as rj
from rtcwm_jax.devices import gpu_generation
from rtcwm_jax.reference.dense import exact
from rtcwm_jax.reference.tolerance import one_ulp
from tests.helpers import cases
from tests.helpers.attention import (
    TOY,
    TOY_SPAN,
    assert_accurate,
    both_passes,
    dense_causal,
    dense_runs,
    dense_span,
    random_inputs,
    tolerances,
)
from tests.helpers.devices import GPU_KERNELS


@pytest.mark.parametrize("make", cases.CASES)
def test_each_kind_of_call_is_accurate_or_refused(backend, make, request):
    case = make()
    if backend == "prefix" and gpu_generation() and make in (cases.peaked_rows, cases.offset_channels):
        case.check(backend, reproducible=True)  # This is the workaround.
        reason = "cuDNN's backward starts from the rounded output; see docs/backends.md"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    if backend == "prefix" and not case.has_prefix_form:
        with pytest.raises(NotImplementedError, match=r"prefix form|is_causal"):
            case.check(backend)
    elif backend in GPU_KERNELS and case.inputs[0].dtype == np.float32:
        with pytest.raises(NotImplementedError, match="precision asked for is 'highest'"):
            case.check(backend)
    else:
        case.check(backend)


@pytest.mark.parametrize(
    "make", [cases.no_mask_in_float16, cases.two_captions_causal, cases.selection_128x64]
)
def test_reproducible_gradients_repeat_bit_for_bit(table_backend, make):
    case = make()
    options = {"backend": table_backend, **case.options}
    # Only the GPU kernels have another path for it; the others reuse the compilation of the test above.
    options |= {"reproducible": True} if table_backend in GPU_KERNELS else {}
    first = both_passes(*case.inputs, case.mask, **options)
    assert_accurate(first, *case.inputs, case.allowed, options.get("scale"), table_backend)
    for _ in range(3):
        # This leaves NaN in memory that the next call may get.
        jnp.full((2**18,), jnp.nan).block_until_ready()
        chex.assert_trees_all_equal(first, both_passes(*case.inputs, case.mask, **options))


def poisoned(inputs, q_rows, kv_rows):
    """Puts NaN in each sample's padding."""
    spoiled = [x.copy() for x in inputs]
    for x, rows in zip(spoiled, (q_rows, kv_rows, kv_rows, q_rows), strict=True):
        for sample, real in enumerate(rows):
            x[sample, real:] = np.nan
    return spoiled


@pytest.mark.parametrize("is_causal", [False, True])
def test_random_runs_in_one_capacity_with_nan_padding(table_backend, is_causal):
    def lengths(*choices):
        return st.lists(st.lists(st.sampled_from(choices), min_size=3, max_size=3), min_size=2, max_size=2)

    @settings(derandomize=True, deadline=None, database=None, max_examples=12)
    @given(lengths(0, 1, 5, 63, 64, 87), lengths(0, 1, 9, 64, 127, 128), st.integers(0, 2**16))
    def check(q_lengths, kv_lengths, seed):
        allows = np.random.default_rng(seed).random((2, 3, 3)) < 0.7
        mask = rj.run_mask(q_lengths, allows, kv_lengths=kv_lengths, capacity=261, kv_capacity=384)
        q_rows, kv_rows = np.sum(q_lengths, 1), np.sum(kv_lengths, 1)
        allowed = np.stack(
            [dense_runs(*x, 261, 384) for x in zip(q_lengths, kv_lengths, allows, strict=True)]
        )
        if is_causal:
            allowed &= np.stack([dense_causal(261, 384, diagonal) for diagonal in kv_rows - q_rows])
        inputs = random_inputs(261, 384, batch=2, kv_heads=1, seed=seed)
        options = {"backend": table_backend, "is_causal": is_causal}
        results = both_passes(*poisoned(inputs, q_rows, kv_rows), mask, **options)
        assert_accurate(results, *inputs, allowed[:, None], backend=table_backend)
        out, dq, dk, dv = map(np.asarray, results)
        assert not any(x[~allowed.any(2)].any() for x in (out, dq))
        assert not any(x[~allowed.any(1)].any() for x in (dk, dv))

    check()


@functools.cache
def span_in_capacity(backend):
    """Returns a jitted call that may be traced only once, with the lengths as its arguments."""

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(inputs, lengths):
        head, duv, audio, n_chunks, first_chunk = lengths
        mask = rj.df_mask(head, duv, audio, n_chunks, first_chunk=first_chunk, geometry=TOY, capacity=500)
        return both_passes(*inputs, mask, backend=backend)

    return lambda inputs, *samples: run(inputs, np.array(samples, np.int32).T)


def test_one_compilation_serves_every_caption(table_backend):
    inputs = random_inputs(500, batch=2, heads=1)
    for heads, first_chunk in [((1, 37), 0), ((127, 128), 7), ((129, 135), 0)]:
        samples = [(head, 60, 5, 6, first_chunk) for head in heads]
        allowed = np.stack([dense_span(*sample, capacity=500) for sample in samples])[:, None]
        results = span_in_capacity(table_backend)(inputs, *samples)
        assert_accurate(results, *inputs, allowed, backend=table_backend)


@pytest.mark.parametrize(
    "invalid",
    [
        (136, 60, 5, 6, 0),
        (-1, 60, 5, 6, 0),
        (37, 61, 5, 6, 0),
        (37, 60, 5, -1, 0),
        (37, 60, 5, 2**31 - 1, 0),
        (37, 60, 5, 6, -1),
        (2**31 - 1, 60, 2**31 - 1, 0, 0),
    ],
)
def test_an_invalid_traced_layout_gives_nan_for_that_sample_alone(table_backend, invalid):
    inputs = random_inputs(500, batch=2, heads=1)
    results = span_in_capacity(table_backend)(inputs, (*TOY_SPAN, 0), invalid)
    assert all(jnp.isnan(x[1]).all() for x in results)
    allowed = dense_span(*TOY_SPAN, capacity=500)
    assert_accurate([x[:1] for x in results], *(x[:1] for x in inputs), allowed, backend=table_backend)


def test_the_future_changes_no_bit_of_the_past(backend):
    (q, k, v, dout), mask, *_ = cases.span()
    chunk_3 = np.zeros((1, 402, 1, 1), k.dtype)
    chunk_3[:, 67:77] = chunk_3[:, 252:302] = 100
    before, after = (
        np.asarray(both_passes(q, k + x, v + x, dout, mask, backend=backend)[0])
        for x in (0 * chunk_3, chunk_3)
    )
    past = np.r_[:67, 97:252]
    np.testing.assert_array_equal(before[:, past], after[:, past])
    assert (before[:, 252:302] != after[:, 252:302]).any()


@pytest.mark.parametrize("rows", [1, 127, 129, 192])
def test_any_length_averages_ones_to_one(backend, rows):
    q, k, v, _ = random_inputs(rows, heads=1)
    np.testing.assert_array_equal(rj.attention(q, k, np.ones_like(v), backend=backend), np.ones_like(v))


def test_one_row_has_its_gradients(backend):
    inputs = random_inputs(1)
    assert_accurate(both_passes(*inputs, backend=backend), *inputs, backend=backend)


def test_causal_aligns_the_last_query_with_the_last_key(table_backend):
    q, k, v, _ = random_inputs(1, 5, heads=1)
    v[:] = np.arange(5).reshape(1, 5, 1, 1)
    np.testing.assert_array_equal(rj.attention(q, 0 * k, v, is_causal=True, backend=table_backend), 2 + 0 * q)


def test_a_scale_of_zero_averages_the_visible_values(backend):
    inputs = random_inputs(20, dim=80)
    assert_accurate(both_passes(*inputs, backend=backend, scale=0.0), *inputs, scale=0.0, backend=backend)


def test_keys_hidden_by_a_padding_mask_may_hold_nan(table_backend):
    inputs = random_inputs(300, 20, batch=2, heads=4, kv_heads=1)
    seen = np.arange(20) < np.array([[7], [20]])
    seen[1, 3] = False
    q, k, v, dout = (x.copy() for x in inputs)
    k[~seen] = v[~seen] = np.nan
    results = both_passes(q, k, v, dout, seen[:, None, None], backend=table_backend)
    assert_accurate(results, *inputs, seen[:, None, None], backend=table_backend)


def test_an_all_true_mask_gives_the_bits_of_no_mask(table_backend):
    q, k, v, _ = random_inputs(140, 300, heads=4, kv_heads=1)
    unmasked = rj.attention(q, k, v, backend=table_backend)
    for shape in [(1, 1, 140, 300), (1, 1, 1, 300)]:
        np.testing.assert_array_equal(
            rj.attention(q, k, v, np.ones(shape, bool), backend=table_backend), unmasked
        )


def test_lse_merges_splits_into_the_whole_with_gradients(table_backend):
    q, k, v, dout = random_inputs(40, 256, batch=2)
    q[..., 0], k[..., 0] = 16, 20  # The logits are near 40.
    first_split = np.array([100, 0])  # The second sample's first split is empty.
    seen = (np.arange(256) < first_split[:, None])[:, None, None]
    dlse = np.random.default_rng(0).standard_normal(q.shape[:3]).astype(np.float32)

    @jax.jit
    def merged(q, k, v):
        attend = functools.partial(rj.attention, q, k, v, return_lse=True, backend=table_backend)
        outs, lses = jax.lax.map(attend, np.stack([seen, ~seen]))
        weights = jax.nn.softmax(lses, axis=0)[..., None]
        return ((outs.astype(jnp.float32) * weights).sum(0), jax.nn.logsumexp(lses, axis=0)), lses

    (out, lse), pull_back, lses = jax.vjp(merged, q, k, v, has_aux=True)
    assert lses.dtype == np.float32 and (lses[0, 1] == -np.inf).all()
    *wanted, wanted_lse = exact(q, k, v, dout, dlse=dlse)
    np.testing.assert_allclose(lse, wanted_lse, rtol=1e-5)
    results = out, *pull_back((dout.astype(np.float32), dlse))
    # jax.nn has no gradient of its LSE to compare with, so that term gets an ulp of its own.
    bounds = tolerances(exact(q, k, v, dout), q, k, v, dout)
    for got, want, bound in zip(results, wanted, bounds, strict=True):
        np.testing.assert_allclose(
            np.asarray(got, np.float64), want, atol=bound + one_ulp(want, q.dtype), rtol=0
        )
