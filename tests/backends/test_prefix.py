"""What is particular to `backend="prefix"`: lengths that only the device knows, and what it refuses."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from pallas_kernels.private_jax import cudnn_attention
from rtcwm_jax import devices
from rtcwm_jax.backends import prefix
from rtcwm_jax.backends.prefix import unmasked
from rtcwm_jax.reference.dense import exact
from tests.helpers.attention import (
    assert_accurate,
    both_passes,
    dense_causal,
    dense_runs,
    dense_span,
    random_inputs,
)
from tests.helpers.devices import mesh_of, shaped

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


def far_below_zero(q_rows, kv_rows, dim):
    """Returns inputs whose logits are all near -120, so that exp(-LSE) overflows float32."""
    q, k, v, dout = random_inputs(q_rows, kv_rows, dim=dim)
    q[..., 0], k[..., 0] = 32, -120 * dim**0.5 / 32
    return q, k, v, dout


def keys_by_half_tiles(q_rows, kv_rows):
    """Returns masks, with their dense forms, whose calls have `kv_rows` keys or a buffer of that many."""
    keys = np.arange(kv_rows)
    return {
        "none": (None, True),
        "causal": (rj.masks.causal(q_rows, kv_rows=kv_rows), dense_causal(q_rows, kv_rows)),
        "static": (rj.run_mask([q_rows], [[True, False]], kv_lengths=[64, kv_rows - 64]), keys < 64),
        "traced": (rj.run_mask([q_rows], [[True]], kv_lengths=[64], kv_capacity=kv_rows), keys < 64),
        "filled": (rj.run_mask([q_rows], [[True]], kv_lengths=[kv_rows], kv_capacity=kv_rows), True),
    }


HALF_TILES = [
    ("none", 64, 64, 64),
    ("none", 704, 704, 128),
    ("none", 1, 192, 64),
    ("none", 1, 128, 64),
    ("none", 100, 200, 128),
    ("causal", 192, 192, 128),
    ("causal", 64, 192, 64),
    ("static", 100, 256, 128),
    ("traced", 100, 256, 128),
    ("filled", 100, 192, 128),
]


@pytest.mark.accelerator("ampere")
@pytest.mark.parametrize(("name", "q_rows", "kv_rows", "dim"), HALF_TILES)
def test_cudnn_has_finite_gradients_under_a_very_negative_lse(name, q_rows, kv_rows, dim):
    inputs, (mask, allowed) = far_below_zero(q_rows, kv_rows, dim), keys_by_half_tiles(q_rows, kv_rows)[name]
    program = both_passes.lower(*inputs, mask, backend="prefix")
    assert "fmhaSoftmaxBackward" in program.as_text()
    # The keys' offset magnifies the rounding of dq's first channel, so that one need only be finite.
    for got, want in zip(program.compile()(*inputs, mask), exact(*inputs, allowed)[:4], strict=True):
        got = np.asarray(got, np.float64)
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got[..., 1:], want[..., 1:], atol=0.03 * np.abs(want[..., 1:]).max())


@pytest.mark.parametrize(("name", "q_rows", "kv_rows", "dim"), HALF_TILES)
def test_cudnns_backward_never_gets_half_a_tile_of_keys(monkeypatch, name, q_rows, kv_rows, dim):
    def recorded(qkv, lengths, for_backward, scale, is_causal):
        if for_backward:
            calls.append((qkv[1].shape[1], lengths is not None, is_causal))
        return cudnn_attention(qkv, lengths, for_backward, scale, is_causal)

    calls, (mask, _) = [], keys_by_half_tiles(q_rows, kv_rows)[name]
    monkeypatch.setattr(unmasked, "cudnn_attention", recorded)
    q, k = (shaped("NVIDIA B200").update(shape=(1, rows, 3, dim)) for rows in (q_rows, kv_rows))
    both_passes.trace(q, k, k, q, mask, backend="prefix").lower(lowering_platforms=("cuda",))
    ((keys, has_lengths, is_causal),) = calls
    assert is_causal or keys % 128 != 64
    assert has_lengths == (name in ("traced", "filled") or keys != (64 if name == "static" else kv_rows))


@pytest.mark.accelerator("ampere")
@pytest.mark.parametrize("backend", ["auto", "prefix"])
def test_a_batch_past_cudnns_limit_runs(backend):
    inputs = random_inputs(2, batch=2**16, heads=1, dim=136)  # Our own kernels take no head dim this large.
    results = both_passes(*inputs, backend=backend)
    assert_accurate([x[-8:] for x in results], *(x[-8:] for x in inputs))


@pytest.mark.parametrize(
    ("shape", "version", "takes"),
    [
        ((2**16 - 1, 8, 1, 16), 91501, True),
        ((2**16, 8, 1, 16), 91900, False),
        ((1, 8, 2**16, 16), 91900, False),
        ((1, 8, 1, 16), 91500, False),
        ((1, 8, 1, 16), None, False),
    ],
)
def test_auto_passes_over_a_cudnn_that_cannot_serve(monkeypatch, shape, version, takes):
    monkeypatch.setattr(devices, "gpu_generation", lambda: 10)
    monkeypatch.setattr(prefix, "cudnn_version", lambda: version)
    x = shaped("NVIDIA B200").update(shape=shape)
    assert (rj.backend_for(x, x, x) == "prefix") == takes


@pytest.mark.filterwarnings("ignore:attention is using the slow")
@pytest.mark.parametrize("split_by", ["vmap", "devices"])
def test_a_batch_that_is_past_the_limit_only_as_a_whole_does_not_reach_cudnn(split_by):
    """A mapped axis joins the batch after `auto` has chosen, and a shard no longer has the scale's value."""
    mesh = jax.sharding.AbstractMesh((2,), ("x",), abstract_device=mesh_of("NVIDIA H200").abstract_device)
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    if split_by == "vmap":
        x, attend = shaped("NVIDIA H200").update(shape=(256, 256, 2, 1, 136)), jax.vmap(rj.attention)
    else:
        x = jax.ShapeDtypeStruct((2**16, 2, 1, 136), jnp.bfloat16, sharding=sharding)
        attend = functools.partial(rj.attention, sharding=sharding)
    assert "fmha" not in jax.jit(attend).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()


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
