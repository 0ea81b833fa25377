"""`attention` under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.reference.dense import exact
from tests.helpers.attention import TOY, assert_accurate, both_passes, dense_span, random_inputs


def test_vmap_over_queries_with_shared_keys(backend):
    q, k, v, dout = random_inputs(70, 33, batch=6)
    k, v = np.tile(k[:2], (3, 1, 1, 1)), np.tile(v[:2], (3, 1, 1, 1))
    mapped = jax.vmap(lambda q, dout: both_passes(q, k[:2], v[:2], dout, backend=backend))
    results = mapped(q.reshape(3, 2, *q.shape[1:]), dout.reshape(3, 2, *q.shape[1:]))
    assert_accurate([x.reshape(6, *x.shape[2:]) for x in results], q, k, v, dout, backend=backend)


def test_grad_of_vmap_over_the_samples_of_a_mask(table_backend):
    inputs = random_inputs(100, batch=2)
    heads = [3, 38]
    masks = rj.df_mask(heads, 12, 0, 1, geometry=TOY, capacity=100)

    def one(mask, q, k, v):
        return rj.attention(q[None], k[None], v[None], mask, backend=table_backend)[0]

    @jax.jit
    def run(q, k, v, dout):
        out, pull_back = jax.vjp(functools.partial(jax.vmap(one), masks), q, k, v)
        return out, *pull_back(dout)

    allowed = np.stack([dense_span(head, 12, 0, 1, capacity=100) for head in heads])[:, None]
    assert_accurate(run(*inputs), *inputs, allowed, backend=table_backend)


def test_scan_and_checkpoint_over_a_batch_of_selections(table_backend):
    inputs = random_inputs(256, batch=2)
    keep = np.random.default_rng(0).random((2, 2, 2, 4)) < 0.6
    selection = rj.BlockSelection(keep, 128, 64, 256, 256)

    @jax.checkpoint
    def one(_, sample):
        *qkv, selection = sample
        return None, rj.attention(*(x[None] for x in qkv), selection, backend=table_backend)[0]

    @jax.jit
    def run(q, k, v, dout):
        out, pull_back = jax.vjp(lambda *qkv: jax.lax.scan(one, None, (*qkv, selection))[1], q, k, v)
        return out, *pull_back(dout)

    assert_accurate(run(*inputs), *inputs, keep.repeat(128, 2).repeat(64, 3), backend=table_backend)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2])
def test_a_traced_scale_has_its_gradient(scale):
    q, k, v, dout = random_inputs(30, dtype=np.float32)
    above, below = (exact(q, k, v, dout, scale=scale + step)[0] for step in (1e-6, -1e-6))
    slope = (above - below) / 2e-6  # As the cotangent, it makes the gradient a sum of squares.
    np.testing.assert_allclose(
        scale_gradient(jnp.float32(scale), q, k, v, slope), (slope**2).sum(), rtol=1e-5
    )


@jax.jit
@jax.grad
def scale_gradient(scale, q, k, v, dout):
    return (rj.attention(q, k, v, scale=scale, backend="xla") * dout).sum()


def test_64_bit_mode_and_no_rank_promotion(table_backend):
    inputs = random_inputs(100)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        mask = rj.df_mask(30, 12, 0, 1, geometry=TOY, capacity=100)
        results = both_passes(*inputs, mask, backend=table_backend, is_causal=True)
    allowed = dense_span(30, 12, 0, 1, capacity=100) & np.tri(100, dtype=bool)
    assert_accurate(results, *inputs, allowed, backend=table_backend)
