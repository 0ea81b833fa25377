"""`budget=` against `select_blocks` over a whole video, and against the rule in NumPy."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.reference.dense import exact
from tests.helpers import dense_models as dense
from tests.helpers.attention import assert_accurate, random_inputs


def empty(k, frame_rows, window, sink):
    batch, _, heads, dim = k.shape
    return rj.RollingCache.create(batch, heads, dim, k.dtype, frame_rows=frame_rows, window=window, sink=sink)


def streamed(cache, arrays, step_rows, **options):
    def step(cache, qkv):
        return cache.push(*qkv[1:]), cache.attend(*qkv, **options)

    steps = [x.reshape(len(x), -1, step_rows, *x.shape[2:]).swapaxes(0, 1) for x in arrays]
    return jax.lax.scan(step, cache, steps)[1].swapaxes(0, 1).reshape(arrays[0].shape)


def by_the_rule(q, arrays, budget):
    """Returns the pairs that one sample keeps. Each array is its keys, and which of them are seen."""
    blocks, start = [], 0
    for k, seen in arrays:
        rows = start + np.flatnonzero(seen)
        blocks += np.split(rows, np.flatnonzero(np.diff((rows - start) // 64)) + 1) if len(rows) else []
        own_start, start = start, start + len(k)
    k = np.concatenate([k for k, _ in arrays]).astype(np.float64)
    k = k.repeat(q.shape[1] // k.shape[1], 1)
    allowed = np.zeros((q.shape[1], len(q), len(k)), bool)
    for head, tile in np.ndindex(q.shape[1], -(-len(q) // 128)):
        queries = np.arange(len(q))[128 * tile :][:128]
        mean = q[queries, head].astype(np.float64).mean(0)
        others = [rows for rows in blocks if not np.isin(rows, own_start + queries).any()]
        others.sort(key=lambda rows: -k[rows, head].mean(0) @ mean)
        allowed[head, queries[:, None], np.concatenate(blocks)] = True
        for rows in others[math.ceil(budget * len(others)) :]:
            allowed[head, queries[:, None], rows] = False
    return allowed


@pytest.mark.parametrize(
    "kind", ["chunks", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sees", "causal"))]
)
def test_a_stream_equals_the_whole_video_under_select_blocks_after_the_ring_wraps(kind):
    rows, window, sink, frames, new = 64, 9, 2, 20, 4
    q, k, v, _ = random_inputs(frames * rows, batch=2, kv_heads=1, dim=8, dtype=np.float32)
    q[1, :, 1] = 0  # All its scores tie.
    chunk = 1 if kind == "sees" else new
    mask = rj.masks.block_causal(rows, [chunk] * (frames // chunk), window=window, sink=sink)
    mask = mask & rj.masks.causal(frames * rows) if kind == "causal" else mask

    def sees(q_frame, k_frame):
        return (k_frame <= q_frame) & ((k_frame < sink) | (k_frame > q_frame - (window - sink)))

    options = {"sees": sees if kind == "sees" else None, "is_causal": kind == "causal", "backend": "xla"}
    run = jax.jit(lambda *x: streamed(empty(k, rows, window, sink), x, new * rows, budget=0.3, **options))
    allowed = np.asarray(rj.select_blocks(q, k, budget=0.3, within=mask).to_dense())
    assert allowed.mean() < 0.85 * np.mean(mask.to_dense())
    dense.assert_close(run(q, k, v), exact(q, k, v, None, allowed)[0])


def test_both_passes_with_frames_that_cut_blocks_and_samples_of_different_ages(table_backend):
    rows, window, sink, pushed, new = 78, 7, 1, 9, 2
    q, k, v, dout = random_inputs(new * rows, (pushed + new) * rows, batch=2, kv_heads=1)
    ages = np.array([pushed, 3])

    @jax.jit
    def both_passes(q, k, v):
        def attend(q, k, v):
            old, recent, own = zip(*(jnp.split(x, [6 * rows, pushed * rows], 1) for x in (k, v)), strict=True)
            cache = jax.tree.map(lambda x: x * np.nan if x.ndim == 4 else x, empty(k, rows, window, sink))
            cache = cache.push(*old, where=ages == pushed).push(*recent)
            return cache.attend(q, *own, budget=0.25, backend=table_backend)

        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(dout)

    allowed = np.zeros((2, 2, q.shape[1], k.shape[1]), bool)
    for sample, age in enumerate(ages):
        ring = [max(range(place, age, window - sink), default=-1) for place in range(window - sink)]
        seen = dense.frames_seen(age, age + new, window, sink)
        arrays = [
            ([0], [True]),
            (ring, [f >= sink and f in seen for f in ring]),
            ([age, age + 1], [True] * 2),
        ]
        where = [np.add.outer((np.array(f) + pushed - age) * rows, range(rows)).ravel() for f, _ in arrays]
        flags = [np.repeat(x, rows) for _, x in arrays]
        kept = by_the_rule(q[sample], [(k[sample, i], x) for i, x in zip(where, flags, strict=True)], 0.25)
        where, flags = np.concatenate(where), np.concatenate(flags)
        allowed[sample][..., where[flags]] = kept[..., flags]
    assert_accurate(both_passes(q, k, v), q, k, v, dout, allowed, backend=table_backend)


@pytest.mark.parametrize("role", [rj.VIDEO, pytest.param(rj.DUV, marks=pytest.mark.slow)])
def test_a_kv_cache_ranks_all_its_arrays_together_and_names_their_frames(role):
    geometry, static_rows = rj.Geometry(frame_rows=70, chunk_frames=2, span_chunks=3), np.array([150, 20, -1])
    q, k, v, _ = random_inputs(140, 1150, batch=3, kv_heads=1, dim=8, dtype=np.float32)
    static, proxy, video, own = np.split(np.arange(1150), [150, 450, 1010])
    q, own = (q, own) if role == rj.VIDEO else (q[:, :60], own[:60])
    k[1, 20:150] = np.nan

    @jax.jit
    def attend(q, k, v, static_rows):
        def pair(rows):
            return k[:, rows], v[:, rows]

        cache = rj.KVCache.create(
            *pair(static), proxy_chunk_rows=60, static_rows=static_rows, geometry=geometry
        )
        cache = cache.push_proxy(*pair(proxy)).push_video(*pair(video))
        step, given = functools.partial(cache.attend, q, *pair(own), role=role, backend="xla"), []
        nothing = step(budget=lambda scores, key_frames: given.append(key_frames) or False)
        return step(budget=0.4), nothing, given[0]

    out, nothing, key_frames = map(np.asarray, attend(q, k, v, static_rows))
    proxy = proxy.reshape(5, 60)[[3, 4, 2]].ravel()
    for sample in (0, 1):
        arrays = [(static, static < static_rows[sample]), (proxy, (role == rj.VIDEO) | (proxy >= 330))]
        arrays += [(video[280:], video[280:] > 0)] * (role == rj.VIDEO) + [(own, own > 0)]
        kept = by_the_rule(q[sample], [(k[sample, rows], seen) for rows, seen in arrays], 0.4)
        rows = np.concatenate([rows for rows, _ in arrays])
        wanted = dense.attend(q[sample], np.nan_to_num(k[sample, rows]), v[sample, rows], kept)
        dense.assert_close(out[sample], wanted)
    assert np.isnan(out[2]).all() and np.isnan(nothing[2]).all() and not nothing[:2].any()
    frames = [8, 9, 5, 4, 5, 6, 7, 7, 8, 9, 9] if role == rj.VIDEO else [8, 9, -1, 11]
    assert key_frames[0].tolist() == [-1] * 3 + frames


def light_forcing(scores, key_frames, *, keep_frames=3, sink=1, near=1, new=2, sparsity=0.7):
    """Keeps the best blocks of the best frames. Frames must be whole blocks."""
    frame, seen = key_frames[:, None, None], scores > -jnp.inf
    first_new = frame.max(3, keepdims=True) + 1 - new
    same = frame[..., None] == frame[..., None, :]
    by_frame = jnp.where(same, scores[..., None, :], 0).sum(4)
    middle = seen & (frame >= sink) & (frame < first_new - near)
    better = (middle[..., None, :] & (by_frame[..., None, :] > by_frame[..., None])).sum(4) // same.sum(4)
    scores = jnp.where(middle & (better >= keep_frames - sink - near), -jnp.inf, scores)
    rank = jnp.argsort(jnp.argsort(-scores, axis=3), axis=3)
    return (first_new == 0) | (rank < ((1 - sparsity) * seen.sum(3, keepdims=True)).astype(int))


def test_light_forcings_rule_as_a_function():
    rows, window, new, frames = 128, 8, 2, 12
    q, k, v, _ = random_inputs(frames * rows, dim=8, dtype=np.float32)
    options = {"budget": light_forcing, "backend": "xla"}
    out = jax.jit(lambda *x: streamed(empty(k, rows, window, 1), x, new * rows, **options))(q, k, v)

    scores = np.einsum(
        "qhd,kfhd->hqkf", q.reshape(-1, rows, 2, 8).mean(1), k.reshape(-1, 2, 64, 2, 8).mean(2)
    )
    keep = np.zeros(scores.shape, bool)
    for head, frame in np.ndindex(2, frames):
        first, own = frame - frame % new, scores[head, frame]
        seen = dense.frames_seen(first, first + new, window, 1)
        dropped = sorted(seen[1 : -new - 1], key=lambda f: -own[f].mean())[1:]
        blocks = sorted(((f, i) for f in seen if f not in dropped for i in (0, 1)), key=lambda x: -own[x])
        for block in blocks[: int(0.3 * 2 * len(seen))] if first else blocks:
            keep[head, frame][block] = True
    allowed = keep.reshape(2, frames, -1).repeat(rows, 1).repeat(64, 2)
    dense.assert_close(out, exact(q, k, v, None, allowed)[0])


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0.3, lambda scores, _: scores >= scores.max(3, keepdims=True)])
def test_a_later_frame_of_the_step_has_no_say_in_an_earlier_ones_choice(budget):
    rows = 90
    q, k, v, _ = random_inputs(3 * rows, 12 * rows, dim=8, dtype=np.float32)
    cache = jax.jit(lambda k, v: empty(k, rows, 9, 0).push(k, v))(k[:, : 9 * rows], v[:, : 9 * rows])
    attend = jax.jit(
        lambda *x, budget: cache.attend(*x, sees=lambda q, k: k <= q, budget=budget, backend="xla"),
        static_argnames="budget",
    )
    step = np.stack([q, k[:, 9 * rows :], v[:, 9 * rows :]])
    out = np.asarray(attend(*step, budget=budget))
    assert np.abs(out - attend(*step, budget=None))[:, :rows].max() > 0.05
    for first in (rows, 2 * rows):
        changed = np.where(np.arange(3 * rows)[:, None, None] < first, step, 50 - 9 * step)
        np.testing.assert_array_equal(attend(*changed, budget=budget)[:, :first], out[:, :first])


def test_a_frame_that_all_queries_alike_may_not_see_has_no_say():
    rows = 64
    q, k, v, _ = random_inputs(2 * rows, 10 * rows, heads=1, dim=8, dtype=np.float32)

    @jax.jit
    def attend(q):
        held, own = zip(*(np.split(x, [8 * rows], 1) for x in (k, v)), strict=True)
        cache = empty(k, rows, 12, 0).push(*held)
        return cache.attend(q, *own, sees=lambda _, frame: frame < 9, budget=0.25, backend="xla")

    within = np.broadcast_to(np.arange(10 * rows) < 9 * rows, (1, 1, 2 * rows, 10 * rows))
    allowed = np.asarray(rj.select_blocks(q, k, budget=0.25, within=within).to_dense())
    assert allowed.mean() < 0.5
    dense.assert_close(attend(q), exact(q, k, v, None, allowed)[0])
    changed = np.where(np.arange(2 * rows)[:, None, None] < rows, q, 50 - 9 * q)
    np.testing.assert_array_equal(attend(changed)[:, :rows], attend(q)[:, :rows])


@pytest.mark.parametrize("shape", [(2, -1), (2, 1, -1)])
def test_a_choice_whose_first_axis_may_be_the_batch_is_refused(shape):
    q = random_inputs(256, batch=2)[0]

    def attend(budget):
        return jax.eval_shape(lambda: empty(q, 256, 2, 0).attend(q, q, q, budget=budget))

    with pytest.raises(ValueError, match="may be the batch or not"):
        attend(lambda _, frames: frames.reshape(shape) > 0)
    assert attend(lambda _, frames: frames[0] > 0).shape == q.shape


@pytest.mark.parametrize(
    ("budget", "error", "message"),
    [
        (False, ValueError, "from 0 to 1, got False"),
        (1.5, ValueError, "from 0 to 1, got 1.5; it may also be a function"),
        (lambda scores, frames: scores, TypeError, "budget must return booleans, got float32"),
        (lambda scores, frames: np.ones(3, bool), ValueError, r"key blocks\] = \(1, 2, 1, 2\), got \(3,\)"),
    ],
)
def test_a_bad_budget_is_named(budget, error, message):
    q = random_inputs(8)[0]
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: empty(q, 8, 2, 0).attend(q, q, q, budget=budget))
