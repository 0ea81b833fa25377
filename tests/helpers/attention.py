"""Random inputs, dense masks, and the accuracy check that every backend must pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import rtcwm_jax as rj
from rtcwm_jax.reference.dense import NAMES, exact
from rtcwm_jax.reference.tolerance import FLOAT32_TOLERANCE, baseline_errors, max_error, tolerance
from rtcwm_jax.reference.visibility import span_visibility

# The toy span has 402 rows: a head of 37, six proxy chunks of 10, audio of 5 and six video chunks of 50.
TOY = rj.Geometry(frame_rows=10, chunk_frames=5)
TOY_SPAN = (37, 60, 5, 6)
REAL_SPAN = (3655, 1980, 340, 6)


def random_inputs(
    q_rows, kv_rows=None, *, batch=1, heads=2, kv_heads=None, dim=64, dtype=jnp.bfloat16, seed=0
):
    """Returns NumPy q, k, v and a cotangent."""
    rng = np.random.default_rng(seed)
    q_shape, kv_shape = (batch, q_rows, heads, dim), (batch, kv_rows or q_rows, kv_heads or heads, dim)
    return tuple(rng.standard_normal(shape).astype(dtype) for shape in (q_shape, kv_shape, kv_shape, q_shape))


def dense_runs(q_lengths, kv_lengths, allows, q_rows=None, kv_rows=None):
    """Returns one sample's run mask, pair by pair."""
    dense = np.repeat(np.repeat(np.asarray(allows, bool), q_lengths, 0), kv_lengths, 1)
    rows = (q_rows or dense.shape[0], kv_rows or dense.shape[1])
    return np.pad(dense, [(0, wanted - given) for wanted, given in zip(rows, dense.shape, strict=True)])


def dense_span(head, duv, audio, n_chunks, first_chunk=0, sees_first=True, geometry=TOY, capacity=None):
    """Returns one sample's span mask."""
    options = {"first_chunk": first_chunk, "static_sees_first": sees_first, "geometry": geometry}
    seen = span_visibility(head, duv, audio, n_chunks, capacity=capacity, **options)
    return seen.sees(np.arange(len(seen.query_group)))


def dense_causal(q_rows, kv_rows, diagonal=None):
    return np.tri(q_rows, kv_rows, kv_rows - q_rows if diagonal is None else diagonal, dtype=bool)


def tolerances(wanted, q, k, v, dout, allowed=True, scale=None, backend=None, **softmax):
    """Returns the largest errors allowed in (out, dq, dk, dv), given their exact values.

    Where softmax is constant, dq and dk are sums that cancel to exactly zero and have no largest value to
    go by. There the bound is float32's, for terms of size one.
    """
    is_float32 = q.dtype == np.float32
    errors = (
        [0.0] * 4
        if is_float32
        else baseline_errors(wanted, q, k, v, dout, allowed, scale, backend, **softmax)
    )
    return [
        FLOAT32_TOLERANCE if (largest := np.abs(want).max()) < 1e-12 else tolerance(q.dtype, largest, error)
        for want, error in zip(wanted, errors, strict=False)
    ]


def assert_accurate(results, q, k, v, dout, allowed=True, scale=None, backend=None, **softmax):
    """Holds `results`, which are (out,) or (out, dq, dk, dv), to the contract."""
    wanted = exact(q, k, v, dout, allowed, scale, **softmax)
    bounds = tolerances(wanted, q, k, v, dout, allowed, scale, backend, **softmax)
    for got, name, want, bound in zip(results, NAMES, wanted, bounds, strict=False):
        assert (got.shape, got.dtype) == (want.shape, q.dtype), name
        error = max_error(got, want)
        assert error <= bound < np.inf, f"{name} is off by {error:.3g}; the contract allows {bound:.3g}"


@functools.partial(
    jax.jit,
    static_argnames=("backend", "scale", "is_causal", "reproducible", "sharding", "soft_cap", "precision"),
)
def both_passes(q, k, v, dout, mask=None, **options):
    """Computes (out, dq, dk, dv) through the public call."""
    out, pull_back = jax.vjp(lambda *qkv: rj.attention(*qkv, mask, **options), q, k, v)
    return out, *pull_back(dout)
