"""`RollingCache` against dense attention over the frames that its rule names."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import rtcwm_jax as rj
from tests.helpers import dense_models as dense
from tests.helpers.attention import assert_accurate, random_inputs

ROWS = 3


def frames(count, seed=0):
    """Returns q, k and v as [3, batch, frames, rows, heads, dim]."""
    return np.random.default_rng(seed).standard_normal((3, 2, count, ROWS, 2, 8), np.float32)


def flat(x):
    return x.reshape(*x.shape[:-4], -1, *x.shape[-2:])


def poisoned(cache):
    """Puts NaN wherever nothing is written, as in reused memory."""
    return jax.tree.map(lambda x: x * np.nan if x.ndim == 4 else x, cache)


def empty(window=5, sink=2):
    return rj.RollingCache.create(2, 2, 8, jnp.float32, frame_rows=ROWS, window=window, sink=sink)


@pytest.mark.parametrize(
    ("window", "sink", "new"),
    [(5, 2, 2), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(7, 0, 3), (2, 1, 1), (3, 1, 4)])],
)
def test_streams_of_different_ages_share_one_compilation_and_their_buffers(window, sink, new):
    @functools.partial(jax.jit, donate_argnums=0)
    @chex.assert_max_traces(n=1)
    def advance(cache, restart, q, k, v):
        cache = cache.reset(restart)
        return cache.push(k, v), cache.attend(q, k, v, backend="xla")

    def addresses(cache):
        return {x.unsafe_buffer_pointer() for x in jax.tree.leaves(cache) if x.ndim == 4 and x.size}

    stream, cache, born = frames(100 * new), poisoned(empty(window, sink)), np.zeros(2, int)
    stream[2, 1, 6 * new] = np.nan  # The stream that ends here leaves NaN behind.
    buffers = addresses(cache)
    for step in range(100):
        restart = np.array([step == 50, step in (1, 7)])
        born[restart] = first = step * new
        cache, out = advance(cache, restart, *flat(stream[:, :, first : first + new]))
        assert cache.frames.tolist() == (first + new - born).tolist() and addresses(cache) == buffers
        for sample, age in enumerate(first - born):
            q, k, v = stream[:, sample, born[sample] :]
            seen = dense.frames_seen(age, age + new, window, sink)
            if (step, sample) != (6, 1):
                dense.assert_close(
                    out[sample], dense.attend(*map(flat, (q[age : age + new], k[seen], v[seen])))
                )


@pytest.mark.parametrize("rule", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["default", "sees"])
def test_both_passes_on_every_backend_with_frames_that_cut_tiles(backend, rule):
    rows, window, sink, pushed, new = 70, 6, 1, 8, 2
    q, k, v, dout = random_inputs(new * rows, (pushed + new) * rows, batch=2, kv_heads=1)
    ages = np.array([pushed, 2])  # Sample 1 starts anew at frame 6.

    def sees(q_frame, k_frame):
        return (k_frame <= q_frame) & ((q_frame + k_frame) % 3 != 1) | (q_frame == k_frame)

    @jax.jit
    def both_passes(q, k, v):
        def attend(q, k, v):
            cache = rj.RollingCache.create(2, 1, 64, q.dtype, frame_rows=rows, window=window, sink=sink)
            old, recent, own = zip(*(jnp.split(x, [6 * rows, pushed * rows], 1) for x in (k, v)), strict=True)
            cache = poisoned(cache).push(*old).reset(ages < pushed).push(*recent)
            return cache.attend(q, *own, sees=sees if rule else None, backend=backend)

        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(dout)

    allowed = np.zeros((2, 1, new, pushed + new), bool)
    for sample, query in np.ndindex(2, new):
        age = ages[sample]
        held = [*dense.frames_seen(age, age, window, sink), *range(age, age + new)]
        ruled = [frame for frame in held if sees(age + query, frame)]
        seen = ruled if rule else dense.frames_seen(age, age + new, window, sink)
        allowed[sample, 0, query, np.array(seen) + pushed - age] = True
    allowed = allowed.repeat(rows, 2).repeat(rows, 3)
    assert_accurate(both_passes(q, k, v), q, k, v, dout, allowed, backend=backend)


def test_pushes_under_scan_and_vmap_equal_one_push_of_all_the_frames():
    _, k, v = frames(9)

    @jax.jit
    @jax.vmap
    def both_ways(k, v):
        each = k.swapaxes(0, 1), v.swapaxes(0, 1)
        scanned, _ = jax.lax.scan(lambda cache, pair: (cache.push(*pair), None), empty(), each)
        return scanned, empty().push(flat(k), flat(v))

    scanned, at_once = both_ways(np.stack([k, v]), np.stack([v, k]))
    chex.assert_trees_all_equal(scanned, at_once)
    np.testing.assert_array_equal(scanned.sink_k, flat(np.stack([k, v])[:, :, :2]))
    assert scanned.reset(np.array([True, False])).frames.tolist() == [[0, 9], [0, 9]]


def test_a_reset_erases_its_samples_from_the_arrays_and_the_stored_bytes():
    _, k, v = flat(frames(4))
    reset = jax.jit(lambda k, v: empty().push(k, v).reset(np.array([False, True])))
    cache, other = reset(k, v), reset(*(np.stack([x[0], x[1] * np.nan]) for x in (k, v)))
    assert serialization.to_bytes(cache) == serialization.to_bytes(other)
    assert not any(np.asarray(x)[1].any() for x in jax.tree.leaves(cache))
    np.testing.assert_array_equal(cache.sink_k[0], k[0, : 2 * ROWS])


@pytest.mark.parametrize(("window", "sink", "new"), [(5, 2, 1), (3, 1, 4)])
def test_a_waiting_sample_stays_as_it_was_while_the_others_go_on_in_place(window, sink, new):
    push = jax.jit(lambda cache, k, v, where: cache.push(k, v, where=where), donate_argnums=0)
    push_all = jax.jit(rj.RollingCache.push)
    turns = np.random.default_rng(0).random((12, 2)) < 0.6
    cache, alone = empty(window, sink), [empty(window, sink)] * 2
    for step, where in enumerate(turns):
        k, v = np.where(where[:, None, None, None], flat(frames(new, step))[1:], np.nan)
        address, cache = cache._recent.k.unsafe_buffer_pointer(), push(cache, k, v, where)
        assert cache._recent.k.unsafe_buffer_pointer() == address
        alone = [push_all(own, k, v) if goes else own for own, goes in zip(alone, where, strict=True)]
        for sample, own in enumerate(alone):
            for got, wanted in zip(*map(jax.tree.leaves, (cache, own)), strict=True):
                np.testing.assert_array_equal(np.asarray(got)[sample], np.asarray(wanted)[sample])
    assert cache.frames.tolist() == (new * turns.sum(0)).tolist()


def test_a_waiting_sample_gives_its_frames_no_gradient():
    def total(k):
        cache = empty().push(k, k, where=np.array([True, False]))
        return cache.sink_k.sum() + cache._recent.k.sum()

    assert jax.jit(jax.grad(total))(flat(frames(1)[0])).mean((1, 2, 3)).tolist() == [2, 0]


@pytest.mark.optimised
def test_resetting_and_waiting_make_no_copy_of_a_donated_cache():
    def advance(cache, k, restart, where):
        return cache.reset(restart).push(k, k, where=where)

    cache, where = jax.eval_shape(lambda: empty(window=500, sink=100)), np.ones(2, bool)
    program = jax.jit(advance, donate_argnums=0).lower(cache, flat(frames(1)[0]), where, where).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * cache.sink_k.size


def test_donating_a_cache_spares_the_sink_it_was_given():
    k = jnp.ones((2, 2 * ROWS, 2, 8), jnp.float32)
    cache = jax.jit(rj.RollingCache.push, donate_argnums=0)(empty().replace_sink(k, k), k, k)
    assert not k.is_deleted()
    assert repr(cache) == "RollingCache(frames=[2, 2]; window=5, sink=2, frame_rows=3)"


K = flat(frames(1)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: empty(window=-1), ValueError, "window must be between 1 and"),
        (lambda c: empty(window=None), TypeError, "window must be an integer"),
        (lambda c: empty(sink=5), ValueError, "sink=5 leaves nothing of window=5"),
        (lambda c: c.create(1, 1, 8, jnp.int8, frame_rows=1, window=1), TypeError, "dtype must be bfloat16"),
        (lambda c: c.push(K[:, :2], K[:, :2]), ValueError, "whole frames of 3 rows, got 2"),
        (lambda c: c.push(K[:1], K[:1]), ValueError, r"k must be \[2, rows, 2, 8\]"),
        (lambda c: c.attend(K, K, K.astype(np.float16)), TypeError, "v must have the cache's dtype"),
        (lambda c: c.attend(K, K, K, sees=True), TypeError, "sees must be a function"),
        (lambda c: c.attend(K, K, K, sees=lambda q, k: k), TypeError, "sees must return booleans"),
        (lambda c: c.attend(K, K, K, sees=lambda q, k: np.ones(2, bool)), ValueError, r"\(2, 1, 6\)"),
        (lambda c: c.attend(K[:, :1], K, K, sees=lambda q, k: True), ValueError, "q must have k's 3 rows"),
        (lambda c: c.reset([0, 1]), TypeError, "where must hold a boolean"),
        (lambda c: c.push(K, K, where=[0, 1]), TypeError, "where must hold a boolean"),
        (lambda c: c.reset([True] * 3), ValueError, r"where must be \[batch\] = \[2\]"),
        (lambda c: c.replace_sink(K, K), ValueError, "the sink's 2 frames of 3 rows, got 3"),
        (lambda c: empty(sink=0).replace_sink(K, K), ValueError, "no sink"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, jax.eval_shape(empty))
