"""`KVCache` against the last chunk of the span that ends at each chunk."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.masks.base import layout_of, tile_map
from rtcwm_jax.streaming.first_keys import FirstKeys
from tests.helpers.attention import TOY, assert_accurate, dense_span, random_inputs

CHUNKS, PROXY, STATIC_ROOM, WINDOW = 20, 10, 37, TOY.span_chunks
CAPTIONS, NEW_CAPTIONS, SWAP = (37, 5), (12, 1), 13
SMALL = rj.Geometry(frame_rows=2, chunk_frames=2, span_chunks=3)


def qkv(rows, seed):
    return random_inputs(rows, batch=2, heads=2, kv_heads=1, seed=seed)[:3]


def padded_with_nan(x, lengths):
    return np.where((np.arange(x.shape[1]) < np.array(lengths)[:, None])[..., None, None], x, np.nan).astype(
        x.dtype
    )


def static_pair(lengths, seed):
    return tuple(padded_with_nan(x, lengths) for x in qkv(max(lengths), seed)[1:])


def poisoned(cache):
    """Puts NaN in every ring buffer, as in reused memory."""
    ring_rows = (WINDOW * PROXY, (WINDOW - 1) * TOY.chunk_rows)
    return jax.tree.map(lambda x: x * np.nan if x.ndim == 4 and x.shape[1] in ring_rows else x, cache)


def toy_cache():
    pair = static_pair(CAPTIONS, 0)
    return poisoned(rj.KVCache.create(*pair, proxy_chunk_rows=PROXY, static_rows=CAPTIONS, geometry=TOY))


def window_of(chunk, static, captions, proxies, videos):
    """Returns (k, v, what the last proxy sees, what the last video sees) in the span ending at `chunk`."""
    first, count = max(chunk + 1 - WINDOW, 0), min(chunk + 1, WINDOW)
    capacity = STATIC_ROOM + WINDOW * (PROXY + TOY.chunk_rows)
    k, v = (np.zeros((2, capacity, 1, 64), jnp.bfloat16) for _ in "kv")
    by_proxy, by_video = [], []
    for sample, head in enumerate(captions):
        for index, array in enumerate((k, v)):
            parts = [static[index][:, :head]] + [x[index + 1] for x in proxies[first : first + WINDOW]]
            parts += [x[index + 1] for x in videos[first : chunk + 1]]
            rows = np.concatenate(parts, 1)[sample]
            array[sample, : len(rows)] = rows
        dense = dense_span(head, WINDOW * PROXY, 0, count, 0, chunk < WINDOW, capacity=capacity)
        by_proxy.append(dense[head + count * PROXY - 1])
        by_video.append(dense[len(rows) - 1])
    return k, v, *(np.array(x)[:, None, None] for x in (by_proxy, by_video))


def test_twenty_chunks_equal_their_windows_with_one_compilation_and_no_new_buffers(backend):
    @functools.partial(jax.jit, donate_argnums=0)
    @chex.assert_max_traces(n=1)
    def advance(cache, proxy, video):
        proxy_out = cache.attend(*proxy, role=rj.DUV, backend=backend)
        cache = cache.push_proxy(*proxy[1:])
        return cache.push_video(*video[1:]), proxy_out, cache.attend(*video, backend=backend)

    def ring_addresses(cache):
        return {x.unsafe_buffer_pointer() for x in jax.tree.leaves(cache) if x.ndim == 4 and x.shape[1] > 37}

    proxies = [qkv(PROXY, 100 + chunk) for chunk in range(CHUNKS)]
    videos = [qkv(TOY.chunk_rows, 200 + chunk) for chunk in range(CHUNKS)]
    cache, static, captions = toy_cache(), static_pair(CAPTIONS, 0), CAPTIONS
    addresses, outputs = ring_addresses(cache), []
    for chunk in range(CHUNKS):
        if chunk == SWAP:
            static, captions = static_pair(NEW_CAPTIONS, 1), NEW_CAPTIONS
            cache = cache.replace_static(*static, captions)
        assert cache.chunk == chunk
        cache, *outs = advance(cache, proxies[chunk], videos[chunk])
        assert ring_addresses(cache) == addresses
        outputs.append(outs)
        k, v, *allowed = window_of(chunk, static, captions, proxies, videos)
        for out, (q, _, _), sees in zip(outs, (proxies[chunk], videos[chunk]), allowed, strict=True):
            assert_accurate((out,), q, k, v, q, sees)

    # Chunk 2 is the first to differ in a stream whose later chunks changed, even with its proxy in the ring.
    cache = toy_cache()
    for chunk in range(3):
        proxy, video = ([x + x.dtype.type(100 * (chunk == 2)) for x in p[chunk]] for p in (proxies, videos))
        cache, *outs = advance(cache, tuple(proxy), tuple(video))
        assert all(map(np.array_equal, outs, outputs[chunk])) == (chunk < 2)


def test_gradients_reach_the_cache_and_skip_its_padding(backend):
    (_, *proxy), (_, *history) = qkv(3 * PROXY, 1), qkv(TOY.chunk_rows, 2)
    q, *own, dout = random_inputs(TOY.chunk_rows, batch=2, kv_heads=1, seed=3)
    pieces = (static_pair(CAPTIONS, 0), proxy, history, own)

    @jax.jit
    def both_passes(q, pieces):
        @jax.checkpoint  # A replay must not push again.
        def attend(q, pieces):
            static, proxy, history, own = pieces
            cache = rj.KVCache.create(*static, proxy_chunk_rows=PROXY, static_rows=CAPTIONS, geometry=TOY)
            cache = poisoned(cache).push_proxy(*proxy).push_video(*history)
            return cache.attend(q, *own, backend=backend)

        out, pull_back = jax.vjp(attend, q, pieces)
        dq, by_piece = pull_back(dout)
        return out, dq, *(jnp.concatenate(x, 1) for x in zip(*by_piece, strict=True))

    k, v = (np.concatenate(x, 1) for x in zip(*pieces, strict=True))
    allowed = ~np.isnan(k[:, None, None, :, 0, 0])
    # This proxy is pushed ahead of its video.
    allowed[..., STATIC_ROOM + 2 * PROXY : STATIC_ROOM + 3 * PROXY] = False
    k, v = (np.where(np.isnan(x), x.dtype.type(0), x) for x in (k, v))
    assert_accurate(both_passes(q, pieces), q, k, v, dout, allowed)


def numbered(numbers, rows):
    """Returns zero keys, and values that are one in the channel of their chunk's number."""
    v = np.eye(32, dtype=np.float32)[np.repeat(numbers, rows)][None, :, None]
    return np.zeros_like(v), v


def small_cache(geometry=SMALL, proxy_rows=1):
    return rj.KVCache.create(*numbered([31], 2), proxy_chunk_rows=proxy_rows, geometry=geometry)


@jax.jit
def seen_by_video(cache):
    k, v = numbered([30], 4)
    return cache.attend(k, k, v, backend="xla")[0, 0, 0]


def filled(proxies, videos, **options):
    """Video chunk c is number c, and proxy chunk c is number 15 + c."""
    cache = small_cache(**options)
    cache = cache.push_proxy(*numbered(15 + np.arange(proxies), 1)) if proxies else cache
    return cache.push_video(*numbered(np.arange(videos), 4)) if videos else cache


@pytest.mark.parametrize(
    ("proxies", "videos", "seen"),
    [(1, 0, [15]), (3, 0, [15]), (3, 1, [0, 15, 16]), (8, 7, [5, 6, 20, 21, 22])],
)
def test_a_chunk_sees_its_window_and_no_proxy_pushed_ahead(proxies, videos, seen):
    assert np.flatnonzero(seen_by_video(filled(proxies, videos))).tolist() == [*seen, 30, 31]


def test_a_window_of_one_chunk_without_a_proxy():
    cache = filled(0, 2, geometry=rj.Geometry(2, 2, 1), proxy_rows=0)
    assert (cache.chunk, np.flatnonzero(seen_by_video(cache)).tolist()) == (2, [30, 31])
    with pytest.raises(ValueError, match="no proxy"):
        cache.push_proxy(*numbered([0], 1))


def test_pushes_in_a_scan_equal_one_push_of_all_the_chunks():
    def push(cache, chunk):
        return cache.push_proxy(*chunk[0]).push_video(*chunk[1]), None

    chunks = [(numbered([15 + chunk], 1), numbered([chunk], 4)) for chunk in range(7)]
    scanned, _ = jax.lax.scan(push, small_cache(), jax.tree.map(lambda *x: np.stack(x), *chunks))
    chex.assert_trees_all_equal(scanned, filled(7, 7))


@pytest.mark.parametrize(
    ("proxies", "videos", "message"),
    [(0, 0, "call push_proxy first"), (7, 7, "needs 8 proxy chunks pushed, got 7"), (8, 1, "overwritten")],
)
def test_a_missing_proxy_raises_or_when_traced_gives_nan(proxies, videos, message):
    cache, (k, v) = filled(proxies, videos), numbered([30], 4)
    with pytest.raises(ValueError, match=message):
        cache.attend(k, k, v)
    assert np.isnan(seen_by_video(cache)).all()


def test_static_rows_shrink_in_the_same_shapes_grow_if_they_must_and_are_checked_when_traced():
    cache = filled(1, 0)
    shorter = cache.replace_static(*numbered([29], 1))
    chex.assert_trees_all_equal_shapes_and_dtypes(shorter, cache)
    assert np.flatnonzero(seen_by_video(shorter)).tolist() == [15, 29, 30]
    assert cache.replace_static(*numbered([29], 3)).static_k.shape[1] == 3
    too_many = jax.jit(lambda rows: cache.replace_static(*numbered([29], 1), rows))(2)
    assert np.isnan(seen_by_video(too_many)).all()


def test_donating_a_cache_spares_the_arrays_it_was_made_from():
    k = jnp.ones((1, 2, 1, 32), jnp.float32)
    cache = rj.KVCache.create(k, k, proxy_chunk_rows=2, geometry=SMALL)
    push = jax.jit(rj.KVCache.push_proxy, donate_argnums=0)
    cache = push(push(cache, k, k).replace_static(k, k), k, k)
    assert not k.is_deleted()
    assert (
        repr(cache) == "KVCache(chunk=0, proxy_chunk=2, static_rows=2; 3 chunks of 2 proxy and 4 video rows)"
    )


K, V = numbered([0], 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.push_video(K[:, :3], V[:, :3]), ValueError, "whole chunks of 4 rows, got 3"),
        (lambda c: c.push_video(K, V[:, :2]), ValueError, "v must have k's shape"),
        (lambda c: c.push_video(K[..., :8], V), ValueError, r"k must be \[1, rows, 1, 32\]"),
        (lambda c: c.push_proxy(K, V.astype(np.float16)), TypeError, "v must have the cache's dtype float32"),
        (lambda c: c.attend(K, K, V, role=rj.DUV), ValueError, "one proxy chunk of 1 rows, got 4"),
        (lambda c: c.attend(K, K, V, role=rj.STATIC), ValueError, "role must be"),
        (lambda c: c.replace_static(K, V, 5), ValueError, "static_rows must be between 0 and 4, got 5"),
        (lambda c: c.replace_static(K, V, [1, 2]), ValueError, r"\[batch\] = \[1\], got 2"),
        (lambda c: c.create(K[0], V[0], proxy_chunk_rows=1), ValueError, "static_k must be"),
        (lambda c: c.create(K, V, proxy_chunk_rows=-1), ValueError, "proxy_chunk_rows must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(small_cache())


def test_the_tables_of_a_partly_filled_array_are_those_of_the_run_mask():
    counts = np.array([0, 1, 39, 40, 41, 80, 99, 100, 101, -1], np.int32)

    @jax.jit
    def views(counts):
        general = rj.run_mask([5], [[True]], kv_lengths=counts[:, None], kv_capacity=100)
        for_each = []
        for mask in (FirstKeys(counts, 5, 100), general):
            tiles = tile_map(mask, 4, 40)
            partial_masks = jax.vmap(lambda partial_masks, mask_index: partial_masks[mask_index])(
                tiles.partial_masks, tiles.mask_index
            )
            layout = layout_of(mask)
            for_each.append(
                (partial_masks, mask.to_dense(), mask.tiles(4, 40), layout.real_rows(), layout.valid())
            )
        return for_each

    chex.assert_trees_all_equal(*views(counts))
