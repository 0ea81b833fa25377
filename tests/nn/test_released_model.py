"""The released model's positions, and its `kv_reuse` sampler, against dense versions of both."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import rtcwm_jax as rj
from tests.helpers import dense_models as dense
from tests.helpers.attention import dense_span

FEATURES, CHUNKS, PROXY_ROWS, CHUNK_ROWS = 16, 12, 5, 10
GEOMETRY = rj.Geometry(frame_rows=2, positions="h3")
GRIDS = {"grid": (1, 2), "proxy_grid": (1, 1), "geometry": GEOMETRY}
PICTURE, HEAD_ROWS = (2, 2), np.array([11, 6])
HEAD, AUDIO, PROXY, VIDEO = (
    np.random.default_rng(rows).standard_normal((2, rows, FEATURES), np.float32)
    for rows in (11, 4, CHUNKS * PROXY_ROWS, CHUNKS * CHUNK_ROWS)
)
STACK = [dense.H3(FEATURES, 2, 16, seed) for seed in range(2)]


def chunks(x, first, count):
    rows = x.shape[-2] // CHUNKS
    return x[..., first * rows : (first + count) * rows, :]


def test_the_real_sizes_give_the_released_model_s_positions():
    @jax.jit
    def positions():
        parts = (np.zeros((1, rows, 0)) for rows in (300 + 1008, 1980, 340, 10080))
        grids = {"grid": (24, 42), "picture_grid": (24, 42), "proxy_grid": (6, 11)}
        span = rj.pack_span(*parts, **grids, geometry=rj.Geometry(positions="h3"))
        return span.unpack(span.positions)

    head, proxy, audio, video = (np.asarray(part)[0] for part in positions())
    got = np.array([head[300], proxy[66 + 5 * 11 + 10], audio[172], video[7 * 1008 + 23 * 42 + 41]])
    wanted = [
        (300, 3.9051, -5.166),
        (302.6667, 23.8779, 33.7252),
        (473, 0, 36.1581),
        (507.6667, 27.087, 36.1581),
    ]
    np.testing.assert_allclose(got + np.array([300, 0, 0]), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("picture", "audio"), [(PICTURE, AUDIO), (None, None)], ids=["all parts", "text"])
def test_captions_of_any_length_get_their_positions_from_one_compilation(picture, audio):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def positions(head_rows):
        parts = HEAD, chunks(PROXY, 0, 3), audio, chunks(VIDEO, 0, 2)
        span = rj.pack_span(*parts, head_rows=head_rows, picture_grid=picture, **GRIDS)
        return span.unpack(span.positions), span.chunk_positions(rj.DUV), span.chunk_positions()

    for head_rows in ([11, 6], [4, 9]):
        parts, *first_chunks = jax.device_get(positions(np.array(head_rows)))
        for sample, rows in enumerate(head_rows):
            text = rows - 4 * bool(picture)
            head, proxy, audio_positions, video = dense.h3_positions(
                text, picture, (1, 1), 2 * bool(picture), (1, 2), 10
            )
            got = (
                parts.head[sample, :rows],
                *(part[sample] for part in parts[1:]),
                *(x[0] for x in first_chunks),
            )
            for ours, theirs in zip(
                got, (head, proxy[:15], audio_positions, video, proxy[:5], video[:10]), strict=True
            ):
                np.testing.assert_allclose(ours, theirs - [text, 0, 0], rtol=1e-7, atol=1e-12)


def the_original_s_sampler(sample):
    """Returns each chunk's output. Windows share their positions, and history is rotated back when read."""
    head_rows = HEAD_ROWS[sample]
    *conditions, video = dense.h3_positions(head_rows - 4, PICTURE, (1, 1), 2, (1, 2), 30)
    video, in_proxy = video.reshape(6, CHUNK_ROWS, 3), np.arange(6 * PROXY_ROWS) + head_rows

    def run(x, positions, pasts=((), ()), allowed=True):
        pairs = []
        for layer, past in zip(STACK, pasts, strict=True):
            y, pair = layer(x, positions, past, allowed)
            x, pairs = x + y, [*pairs, np.array(pair)]
        return x, np.array(pairs)  # The pairs are [layer, k or v, rows, heads, dim].

    def run_window(first, n_chunks):
        x = (
            HEAD[sample, :head_rows],
            chunks(PROXY[sample], first, 6),
            AUDIO[sample],
            chunks(VIDEO[sample], 0, n_chunks),
        )
        allowed = dense_span(head_rows, 30, 4, n_chunks, sees_first=first == 0, geometry=GEOMETRY)
        return run(np.concatenate(x), np.concatenate([*conditions, *video[:n_chunks]]), allowed=allowed)

    y, stored = run_window(0, 1)
    outputs, held, history = [y[-CHUNK_ROWS:]], stored[:, :, :-CHUNK_ROWS], [stored[:, :, -CHUNK_ROWS:]]
    for chunk in range(1, CHUNKS):
        first = max(chunk - 5, 0)
        if first:
            held = run_window(first, 0)[1]
        past = [np.delete(held, in_proxy[(chunk - first + 1) * PROXY_ROWS :], 2)]
        for earlier in range(first, chunk):
            back = [[-(first - max(earlier - 5, 0)) * 85 / 3, 0, 0]]
            past.append(np.stack([STACK[0].rotate(history[earlier][:, 0], back), history[earlier][:, 1]], 1))
        y, pairs = run(chunks(VIDEO[sample], chunk, 1), video[chunk - first], zip(*past, strict=True))
        outputs, history = [*outputs, y], [*history, pairs]
    return np.concatenate(outputs)


def new_layer(model=STACK[0], **options):
    layer = nnx.eval_shape(
        lambda: rj.nn.SpanAttention(FEATURES, 2, 16, backend="xla", **options, rngs=nnx.Rngs(0))
    )
    layer.load_torch(model.weights)
    return layer


def pack(proxy, video=None, **options):
    options = {
        "head_rows": HEAD_ROWS,
        "picture_grid": PICTURE,
        "static_sees_first": video is not None,
    } | options
    return rj.pack_span(HEAD, proxy, AUDIO, video, **GRIDS, **options)


@jax.jit
def prefill(layer, x, span):
    y, cache = layer.prefill(x, span.mask, span.positions)
    return x + y, cache


@jax.jit
def refresh(layer, x, span, cache):
    y, cache = layer.refresh(x, span.mask, span.positions, cache)
    return x + y, cache


@jax.jit(static_argnums=4)
def step(layer, x, span, cache, role):
    y, kv = layer.step(x, cache, span.chunk_positions(role), role=role)
    return x + y, cache.push_proxy(*kv) if role == rj.DUV else cache.push_video(*kv)


@pytest.fixture(scope="module")
def start():
    return jax.jit(pack)(chunks(PROXY, 0, 6), chunks(VIDEO, 0, 1))


def test_a_stack_with_refresh_is_the_original_s_sampler_for_twelve_chunks(start):
    layers, caches = [new_layer(model) for model in STACK], [None, None]

    def through(function, x, span, *arguments):
        for index, layer in enumerate(layers):
            held = () if caches[index] is None else (caches[index],)
            x, caches[index] = function(layer, x, span, *held, *arguments)
        return x

    with jax.default_matmul_precision("highest"):
        outputs = [jax.jit(rj.PackedSpan.unpack)(start, through(prefill, start.x, start)).video]
        for chunk in range(1, CHUNKS):
            if chunk < 6:
                through(step, chunks(PROXY, chunk, 1), start, rj.DUV)
            else:
                conditions = jax.jit(pack)(chunks(PROXY, chunk - 5, 6))
                through(refresh, conditions.x, conditions)
            outputs.append(through(step, chunks(VIDEO, chunk, 1), start, rj.VIDEO))
    dense.assert_close(np.concatenate(outputs, 1), [the_original_s_sampler(sample) for sample in range(2)])


def cache_at(chunk):
    static, video = np.zeros((2, 15, 2, 16), np.float32), np.zeros((2, chunk * CHUNK_ROWS, 2, 16), np.float32)
    return rj.KVCache.create(static, static, proxy_chunk_rows=PROXY_ROWS, geometry=GEOMETRY).push_video(
        video, video
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("proxies", "options", "message"),
    [
        (2, {}, "the proxy must have the 3 chunks of the next window, got 2"),
        (2, {"head_rows": None}, "the proxy must have the 3 chunks"),
        (6, {"static_sees_first": True}, "static_sees_first=False"),
    ],
)
def test_conditions_that_are_not_the_window_s_raise_or_when_traced_give_nan(start, proxies, options, message):
    layer, span, cache = new_layer(), pack(chunks(PROXY, 0, proxies), **options), cache_at(2)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: layer.refresh(x, span.mask, span.positions, cache), span.x)
    cache = refresh(layer, span.x, span, cache)[1]
    assert np.isnan(step(layer, chunks(VIDEO, 2, 1), start, cache, rj.VIDEO)[0]).all()


def refreshed(span, layer=None):
    return (layer or new_layer()).refresh(span.x, span.mask, span.positions, cache_at(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rj.Geometry(positions="H3"), "positions must be 'frames' or 'h3'"),
        (lambda: rj.Geometry(chunk_frames=3, positions="h3"), "a multiple of 5, got 3"),
        (lambda: pack(PROXY[:, :5], head_rows=[3, 6]), "the picture's 4 rows, got 3"),
        (
            lambda: rj.pack_span(None, None, AUDIO[:, :3], None, grid=(1, 2), geometry=GEOMETRY),
            "two channels",
        ),
        (lambda: rj.pack_span(HEAD, None, None, None, grid=(24, 42), picture_grid=PICTURE), "positions='h3'"),
        (lambda: refreshed(pack(PROXY[:, :30], VIDEO[:, :10])), "the conditions alone, got 10 rows of video"),
        (lambda: refreshed(pack(PROXY[:, :30]), new_layer(chunk_time=5)), "chunk_time=5.0 conflicts"),
        (
            lambda: refreshed(
                rj.pack_span(HEAD, None, None, None, grid=(24, 42), geometry=rj.Geometry(positions="frames"))
            ),
            "the cache's Geometry",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_a_traced_head_too_short_for_its_picture_spoils_that_sample():
    pairs = jax.jit(lambda rows: pack(PROXY[:, :5], head_rows=rows).mask.to_dense().any((1, 2, 3)))
    assert pairs(np.array([4, 3])).tolist() == [True, False]
