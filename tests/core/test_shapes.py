"""Values with their own head dim, empty arrays, and a scale that changes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.reference.dense import exact
from tests.helpers import kinds
from tests.helpers.attention import both_passes, random_inputs


@pytest.mark.parametrize("value_dim", [8, pytest.param(40, marks=pytest.mark.slow)])
def test_values_of_their_own_head_dim_through_a_cache(value_dim):
    q, k, _, _ = random_inputs(12, 30, kv_heads=1, dim=24, dtype=np.float32)
    _, _, v, dout = random_inputs(12, 30, kv_heads=1, dim=value_dim, dtype=np.float32, seed=1)

    def attend(q, k, v):
        cache = rj.RollingCache.create(1, 1, 24, q.dtype, frame_rows=6, window=5, value_dim=value_dim)
        return cache.push(k[:, :18], v[:, :18]).attend(q, k[:, 18:], v[:, 18:])

    @jax.jit
    def run(*arrays):
        out, pull_back = jax.vjp(attend, *arrays)
        return out, *pull_back(dout)

    for got, wanted in zip(run(q, k, v), exact(q, k, v, dout), strict=False):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def test_a_backend_is_judged_by_the_wider_head_dim():
    q, v = (jax.ShapeDtypeStruct((1, 8, 1, dim), jnp.bfloat16) for dim in (64, 640))
    with pytest.raises(NotImplementedError, match="head dims up to 512, got 640"):
        rj.backend_for(q, q, v, backend="splash")


@pytest.mark.parametrize(("batch", "q_rows", "kv_rows"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_no_pairs_give_zeros_and_no_gradient(backend, batch, q_rows, kv_rows):
    q, k = (np.ones((batch, rows, 2, 8), jnp.bfloat16) for rows in (q_rows, kv_rows))
    v, dout = k[..., :4], q[..., :4]
    for got, like in zip(both_passes(q, k, v, dout, backend=backend), (dout, q, k, v), strict=True):
        np.testing.assert_array_equal(got, np.zeros_like(like), strict=True)


def test_no_keys_give_an_lse_of_minus_infinity():
    q = np.ones((1, 3, 2, 8), np.float32)
    _, lse = rj.attention(q, q[:, :0], q[:, :0], np.ones((1, 1, 3, 0), bool), return_lse=True)
    np.testing.assert_array_equal(lse, np.full((1, 3, 2), -np.inf, np.float32), strict=True)


def test_a_cache_is_read_without_new_keys():
    q, k, v, dout = random_inputs(3, 4, dim=8, dtype=np.float32)

    @jax.jit
    def attend(q, k, v):
        cache = rj.RollingCache.create(1, 2, 8, q.dtype, frame_rows=2, window=3).push(k, v)
        return cache.attend(q, k[:, :0], v[:, :0], is_causal=True)

    np.testing.assert_allclose(attend(q, k, v), exact(q, k, v, dout)[0], atol=1e-5)


def test_vmap_over_nothing(backend):
    x = np.ones((0, 1, 9, 2, 8), jnp.bfloat16)
    results = jax.vmap(functools.partial(both_passes, backend=backend))(x, x, x, x)
    assert [(y.shape, y.dtype) for y in results] == [(x.shape, x.dtype)] * 4


def test_every_call_takes_an_empty_batch():
    results = jax.eval_shape(kinds.every_call, np.ones((0, 72, 2, 16), np.float32), np.ones(0, np.int32))
    assert {y.shape[0] for y in results.values()} == {0}


@pytest.mark.parametrize("as_scale", [float, jnp.float32])
def test_a_new_scale_compiles_nothing(as_scale, caplog):
    q, k, v, dout = random_inputs(11, dim=8, dtype=np.float32)
    scales = [as_scale(value) for value in (0.11, -0.4, 0.22, 0.0, -0.3)]
    for scale in scales[: 1 if jax.default_backend() == "cpu" else 2]:  # A GPU has a program for each sign.
        rj.attention(q, k, v, scale=scale, backend="xla")
    with jax.log_compiles(True):
        outs = [rj.attention(q, k, v, scale=scale, backend="xla") for scale in scales]
    assert not [message for message in caplog.messages if message.startswith("Compiling")]
    np.testing.assert_allclose(outs, [exact(q, k, v, dout, scale=float(x))[0] for x in scales], atol=1e-5)
