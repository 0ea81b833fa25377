"""Inputs and dense masks for the oracle, and the accuracy contract that every backend is held to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import rtcwm_jax as rj
from benchmarks.oracle import NAMES, exact, span_visibility

# Head 37, six proxy chunks of 10, audio 5, six video chunks of 50: 402 rows.
TOY = rj.Geometry(frame_rows=10, chunk_frames=5)
TOY_SPAN = (37, 60, 5, 6)
REAL_SPAN = (3655, 1980, 340, 6)


def random_inputs(
    q_rows, kv_rows=None, *, batch=1, heads=2, kv_heads=None, dim=64, dtype=jnp.bfloat16, seed=0
):
    """NumPy q, k, v and a cotangent."""
    rng = np.random.default_rng(seed)
    q_shape, kv_shape = (batch, q_rows, heads, dim), (batch, kv_rows or q_rows, kv_heads or heads, dim)
    return tuple(rng.standard_normal(shape).astype(dtype) for shape in (q_shape, kv_shape, kv_shape, q_shape))


def dense_runs(q_lengths, kv_lengths, allows, q_rows=None, kv_rows=None):
    """One sample's run mask, pair by pair."""
    dense = np.repeat(np.repeat(np.asarray(allows, bool), q_lengths, 0), kv_lengths, 1)
    rows = (q_rows or dense.shape[0], kv_rows or dense.shape[1])
    return np.pad(dense, [(0, wanted - given) for wanted, given in zip(rows, dense.shape, strict=True)])


def dense_span(head, duv, audio, n_chunks, first_chunk=0, sees_first=True, geometry=TOY, capacity=None):
    """One sample's span mask."""
    options = {"first_chunk": first_chunk, "static_sees_first": sees_first, "geometry": geometry}
    seen = span_visibility(head, duv, audio, n_chunks, capacity=capacity, **options)
    return seen.sees(np.arange(len(seen.query_group)))


def dense_causal(q_rows, kv_rows, diagonal=None):
    return np.tri(q_rows, kv_rows, kv_rows - q_rows if diagonal is None else diagonal, dtype=bool)


@jax.numpy_dtype_promotion("standard")  # which jax.nn needs for 16 bits
@jax.numpy_rank_promotion("allow")
@functools.partial(jax.jit, static_argnames=("scale", "scale_q"))
def _baseline(q, k, v, dout, allowed, scale, scale_q):
    scale = q.shape[3] ** -0.5 if scale is None else scale
    before, scale = (scale, 1.0) if scale_q else (1.0, scale)

    def attend(q, k, v):
        q = (q.astype(jnp.float32) * before).astype(q.dtype)
        if q.dtype == jnp.float16:  # jax.nn asks for a matmul that CPUs lack; this is its arithmetic
            k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
            scores *= scale
            out = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=allowed).astype(q.dtype), v)
        else:
            out = jax.nn.dot_product_attention(q, k, v, mask=allowed, scale=scale, implementation="xla")
        return jnp.where(allowed.any(-1).mT[..., None], out, 0)  # jax.nn averages V for a row with no key

    out, pull_back = jax.vjp(attend, q, k, v)
    return out, *pull_back(dout)


def one_ulp(x, dtype):
    """The spacing of `dtype` at the largest value of `x`."""
    return float(jnp.finfo(dtype).eps) * 2 ** np.floor(np.log2(np.abs(x).max()))


def tolerances(wanted, q, k, v, dout, allowed=True, scale=None, backend=None):
    """The largest errors allowed in (out, dq, dk, dv), given their exact values.

    Twice that of `jax.nn.dot_product_attention` plus one ulp of the largest value, or for float32 1e-5 of
    it. Splash needs q scaled beforehand, so its baseline gets the same. Where softmax is constant, dq and
    dk are sums that cancel to exactly zero and have no largest value to go by: there the bound is
    float32's, for terms of size one.
    """
    cancels = [np.abs(x).max() < 1e-12 for x in wanted[:4]]
    if q.dtype == np.float32:
        return [1e-5 * (1 if zero else np.abs(x).max()) for x, zero in zip(wanted, cancels, strict=False)]
    pairs = np.broadcast_to(allowed, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    theirs = _baseline(q, k, v, dout, pairs, scale, backend == "splash")
    return [
        1e-5 if zero else 2 * np.abs(np.asarray(got, np.float64) - want).max() + one_ulp(want, q.dtype)
        for got, want, zero in zip(theirs, wanted, cancels, strict=False)
    ]


def assert_accurate(results, q, k, v, dout, allowed=True, scale=None, backend=None):
    """Holds `results`, which are (out,) or (out, dq, dk, dv), to the contract."""
    wanted = exact(q, k, v, dout, allowed, scale)
    bounds = tolerances(wanted, q, k, v, dout, allowed, scale, backend)
    for got, name, want, tolerance in zip(results, NAMES, wanted, bounds, strict=False):
        assert (got.shape, got.dtype) == (want.shape, q.dtype), name
        error = np.abs(np.asarray(got, np.float64) - want).max()
        assert error <= tolerance, f"{name} is off by {error:.3g}; the contract allows {tolerance:.3g}"


@functools.partial(jax.jit, static_argnames=("backend", "scale", "is_causal", "reproducible", "sharding"))
def both_passes(q, k, v, dout, mask=None, **options):
    """(out, dq, dk, dv) through the public call."""
    out, pull_back = jax.vjp(lambda *qkv: rj.attention(*qkv, mask, **options), q, k, v)
    return out, *pull_back(dout)
