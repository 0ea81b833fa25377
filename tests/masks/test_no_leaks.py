"""Redrawing what a query may not see leaves its output as it was."""

import jax
import numpy as np
import pytest
from flax import nnx

import rtcwm_jax as rj
from tests.helpers import expressions
from tests.helpers.expressions import BATCH, HEADS, ROWS, STATIC, TRACED, dense_frames

DIM = 8


def assert_no_leak(function, shape, sees, rows, seed):
    """`function` maps tokens [batch, rows, heads, *rest] to results of the same first three axes.

    `sees` broadcasts to [batch, heads, rows, rows]. A query's own token is never redrawn.
    """
    rng = np.random.default_rng(seed)
    tokens = rng.standard_normal(shape, np.float32)
    before, changed = np.asarray(function(tokens)), False
    for row in rows:
        seen = (sees[:, :, row] | (np.arange(shape[1]) == row)).swapaxes(1, 2)
        seen = np.expand_dims(seen, tuple(range(3, len(shape))))
        after = np.asarray(function(np.where(seen, tokens, 9 * rng.standard_normal(shape, np.float32))))
        np.testing.assert_allclose(
            after[:, row], before[:, row], atol=1e-5, equal_nan=False, err_msg=f"row {row}"
        )
        changed |= not np.allclose(after, before, atol=1e-5)
    assert changed, "the mask hides nothing"


def random_mask(seed):
    """Returns a mask that has a past and a future, or documents, under an expression of other kinds."""
    rng = np.random.default_rng(seed)
    kinds = [rng.choice(STATIC)] + [TRACED[seed % len(TRACED)]] * (seed > 0)
    other = expressions.expression(rng, kinds)
    ordered = [expressions.frames, expressions.documents][seed % 2](rng)
    return (
        ordered & (other | expressions.window(rng)) if seed % 3 else ordered | other & expressions.runs(rng)
    )


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (6, 8, 9))])
def test_under_a_mask_and_under_a_selection_within_it(seed):
    spelled = random_mask(seed)

    @jax.jit
    def attend(tokens):
        q, k, v = tokens.transpose(3, 0, 1, 2, 4)
        selection = rj.select_blocks(q, k, budget=0.3, block_q=8, block_kv=4, within=spelled.mask)
        return jax.numpy.stack(
            [rj.attention(q, k, v, x, backend="xla") for x in (spelled.mask, selection)], 3
        )

    assert_no_leak(attend, (BATCH, ROWS, HEADS, 3, DIM), spelled.dense, range(seed % 3, ROWS, 3), seed)


@pytest.mark.parametrize("kind", ["wan", pytest.param("span", marks=pytest.mark.slow)])
def test_through_a_layer(kind):
    options = {"backend": "xla", "rngs": nnx.Rngs(0)}
    layer = (
        rj.nn.WanAttention(32, 2, **options) if kind == "wan" else rj.nn.SpanAttention(32, 2, 16, **options)
    )
    rng, positions = np.random.default_rng(0), rj.nn.frame_positions(20, (3, 3))
    spelled = expressions.frames(rng) & expressions.padded_documents(rng)
    run = jax.jit(lambda tokens: layer(tokens[:, :, 0], spelled.mask, positions)[:, :, None])
    assert_no_leak(run, (BATCH, ROWS, 1, 32), spelled.dense, range(0, ROWS, 5), 0)


def streamed(cache, step, chunks):
    """Scans `step(cache, q, k, v) -> (cache, out)` over [batch, chunks, rows, heads, 3, dim]."""
    out = jax.lax.scan(lambda cache, x: step(cache, *x), cache, chunks.transpose(1, 4, 0, 2, 3, 5))[1]
    return jax.lax.collapse(out.swapaxes(0, 1), 1, 3)


@pytest.mark.parametrize(("window", "sink"), [(5, 1), pytest.param(4, 0, marks=pytest.mark.slow)])
def test_through_a_rolling_cache(window, sink):
    def step(cache, q, k, v):
        return cache.push(k, v), cache.attend(q, k, v, is_causal=True, backend="xla")

    cache = rj.RollingCache.create(BATCH, HEADS, DIM, np.float32, frame_rows=3, window=window, sink=sink)
    run = jax.jit(lambda tokens: streamed(cache, step, tokens.reshape(BATCH, 6, 6, HEADS, 3, DIM)))
    sees = dense_frames(3, [2] * 6, window, sink) & np.tri(36, dtype=bool)
    assert_no_leak(run, (BATCH, 36, HEADS, 3, DIM), sees[None, None], range(36), 0)


def test_through_a_kv_cache():
    """The tokens are 6 static rows, some of them padding, and then five video chunks of 6 rows."""
    static_rows, geometry = np.array([2, 5]), rj.Geometry(frame_rows=3, chunk_frames=2, span_chunks=2)

    def step(cache, q, k, v):
        return cache.push_video(k, v), cache.attend(q, k, v, backend="xla")

    @jax.jit
    def run(tokens):
        _, k, v = tokens[:, :6].transpose(3, 0, 1, 2, 4)
        cache = rj.KVCache.create(k, v, proxy_chunk_rows=0, static_rows=static_rows, geometry=geometry)
        video = streamed(cache, step, tokens[:, 6:].reshape(BATCH, 5, 6, HEADS, 3, DIM))
        return jax.numpy.pad(video, [(0, 0), (6, 0), (0, 0), (0, 0)])

    row = np.arange(36)
    sees = np.where(row < 6, row < static_rows[:, None, None, None], dense_frames(6, [1] * 6, 2))
    assert_no_leak(run, (BATCH, 36, HEADS, 3, DIM), sees, range(6, 36), 0)
