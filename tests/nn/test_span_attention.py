"""`SpanAttention`: against torch, trained against dense attention, and streamed against its own span."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from jax.extend.core import subjaxprs
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import parity
import rtcwm_jax as rj
from rtcwm_jax.core.primitive import attention_p
from rtcwm_jax.reference.tolerance import FLOAT32_TOLERANCE
from tests.helpers.paths import RELEASE_0_1, TORCH_FILES

GEOMETRY = rj.Geometry(frame_rows=4, chunk_frames=2)
GRIDS = {"grid": (2, 2), "proxy_grid": (1, 1), "geometry": GEOMETRY}
FEATURES, CHUNKS, WINDOW = 16, 20, GEOMETRY.span_chunks
CAPTIONS = np.array([9, 2])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal((*shape, FEATURES), np.float32)


HEAD, AUDIO, PROXY, VIDEO = normal(0, 2, 9), normal(1, 2, 3), normal(2, CHUNKS, 2, 2), normal(3, CHUNKS, 2, 8)


def window(first, count, proxies=WINDOW, head_rows=CAPTIONS, **options):
    duv, video = (np.concatenate(x[first : first + n], 1) for x, n in ((PROXY, proxies), (VIDEO, count)))
    return rj.pack_span(HEAD, duv, AUDIO, video, head_rows=head_rows, **GRIDS, **options)


def new_layer(seed=0, **options):
    return rj.nn.SpanAttention(FEATURES, 2, 64, **{"backend": "xla", **options}, rngs=nnx.Rngs(seed))


@pytest.fixture(autouse=True)
def full_precision_projections():
    with jax.default_matmul_precision("highest"):
        yield


def assert_close(got, want, share=FLOAT32_TOLERANCE):
    """Allows an error of `share` times the largest value, by default float32's tolerance."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=share * np.abs(b).max(), equal_nan=False)


@pytest.fixture(scope="module")
def torch_record():
    record = parity.load(TORCH_FILES / "layer.pt")
    assert record["version"] == 1
    return record


def torch_shaped(record):
    options = {"rope_dims": 12, "rope_frequencies": record["frequencies"], "backend": "xla"}
    return nnx.eval_shape(lambda: rj.nn.SpanAttention(24, 3, 16, **options, rngs=nnx.Rngs(0)))


def test_output_and_gradients_match_the_torch_layer_whose_weights_it_loads(torch_record):
    layer, wanted = torch_shaped(torch_record), torch_shaped(torch_record)
    layer.load_torch(torch_record["state_dict"], prefix="attn.")
    wanted.load_torch(torch_record["gradients"])
    x, allowed, positions = torch_record["inputs"]

    def loss(layer, x):
        y = layer(x, allowed, positions)
        return (y * torch_record["dy"]).sum(), y

    (weights, dx), y = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(layer, x)
    assert_close((y, dx, weights), (torch_record["y"], torch_record["dx"], nnx.state(wanted)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"out_proj.bias": np.zeros(24)}, ValueError, r"no place for: \['out_proj.bias'\]"),
        ({"k_norm.weight": None}, ValueError, r"lacks \['k_norm.weight'\]"),
        ({"out_proj.weight": np.zeros((48, 24))}, ValueError, r"out_proj.weight must have shape \(24, 48\)"),
        ({"out_proj.weight": np.zeros((24, 48), np.int8)}, TypeError, "must hold floats"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(torch_record, change, error, message):
    layer = torch_shaped(torch_record)
    state = {
        key: value for key, value in {**torch_record["gradients"], **change}.items() if value is not None
    }
    with pytest.raises(error, match=message):
        layer.load_torch(state)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(nnx.state(layer)))


def test_a_checkpoint_of_release_0_1_opens_whole_and_gives_that_release_s_output():
    stored = serialization.msgpack_restore((RELEASE_0_1 / "span_attention.msgpack").read_bytes())
    graph, state = nnx.split(nnx.eval_shape(lambda: rj.nn.SpanAttention(24, 2, 16, rngs=nnx.Rngs(0))))
    chex.assert_trees_all_equal_shapes_and_dtypes(nnx.to_pure_dict(state), stored["state"])
    nnx.replace_by_pure_dict(state, stored["state"])

    @jax.jit
    def run(state):
        span = rj.pack_span(**stored["parts"], **GRIDS)
        return span.positions, nnx.merge(graph, state)(span.x, span.mask, span.positions)

    positions, y = run(state)
    np.testing.assert_array_equal(positions, stored["positions"])
    assert_close(y, stored["y"])


def test_the_released_model_s_parameters_have_the_shapes_of_version_1():
    layer = nnx.eval_shape(lambda: rj.nn.SpanAttention(5376, 56, 128, rngs=nnx.Rngs(0)))
    shapes = jax.tree.map(lambda x: x.shape, nnx.to_pure_dict(nnx.state(layer)))
    assert layer.CHECKPOINT_VERSION == 1
    assert shapes == {
        "qkv": {"kernel": (5376, 3, 56, 128)},
        "q_gain": (128,),
        "k_gain": (128,),
        "out": {"kernel": (56, 128, 5376)},
    }
    # Stored weights mean something only with the rotation that they were trained under.
    np.testing.assert_allclose(layer.rope.frequencies, [10_000.0 ** (-np.arange(16) / 16)] * 3)


def test_training_over_ten_caption_lengths_compiles_once_and_follows_dense_attention(monkeypatch):
    def train(captions):
        @nnx.jit
        @chex.assert_max_traces(n=1)
        def step(layer, head_rows):
            span = window(0, 3, head_rows=head_rows, capacity=64)

            def loss(layer):
                return jnp.square(span.unpack(layer(span.x, span.mask, span.positions) - span.x).video).mean()

            value, gradients = nnx.value_and_grad(loss)(layer)
            nnx.update(layer, jax.tree.map(lambda w, g: w - g, nnx.state(layer), gradients))
            return value

        chex.clear_trace_counter()
        layer = new_layer()
        return np.array([step(layer, rows) for rows in captions])

    captions = [np.array([rows, 9 - rows]) for rows in range(10)]
    ours = train(captions)
    monkeypatch.setattr(
        "rtcwm_jax.nn.layer.attention",
        lambda q, k, v, mask, **_: jax.nn.dot_product_attention(q, k, v, mask=mask.to_dense()),
    )
    assert_close(ours, train(captions))
    assert ours[-1] < 0.8 * ours[0]


def test_nan_in_padding_rows_positions_and_cotangents_reaches_nothing():
    span = jax.jit(lambda: window(0, 1))()
    graph, weights = nnx.split(new_layer())

    @jax.jit
    def both_passes(fill):
        real = span.pack(*(np.ones(x.shape[:2], bool) for x in span.unpack(span.x)))[..., None]
        x, positions = (jnp.where(real, array, fill) for array in (span.x, span.positions))
        y, pull_back = jax.vjp(lambda w, x: nnx.merge(graph, w)(x, span.mask, positions), weights, x)
        return y, pull_back(x)

    clean = both_passes(0.0)
    chex.assert_tree_all_finite(clean)
    chex.assert_trees_all_equal(both_passes(np.nan), clean)
    assert not np.asarray(clean[0])[1, -7:].any()


def stream(layer, cache, span, proxies, videos):
    """Returns the outputs of these proxy and video chunks, by one scan."""

    def advance(cache, chunk):
        proxy_out, pair = layer.step(chunk[0], cache, span.chunk_positions(rj.DUV), role=rj.DUV)
        cache = cache.push_proxy(*pair)
        video_out, pair = layer.step(chunk[1], cache, span.chunk_positions())
        return cache.push_video(*pair), (proxy_out, video_out)

    return jax.lax.scan(advance, cache, (proxies, videos))[1]


@nnx.jit
def last_chunks(layer, first_chunks):
    """Returns the last proxy and video chunk of each full window that starts at one of `first_chunks`."""

    def run(first):
        duv, video = (
            jnp.concatenate(jax.lax.dynamic_slice_in_dim(x, first, WINDOW), 1) for x in (PROXY, VIDEO)
        )
        span = rj.pack_span(
            HEAD, duv, AUDIO, video, head_rows=CAPTIONS, static_sees_first=first == 0, **GRIDS
        )
        parts = span.unpack(layer(span.x, span.mask, span.positions))
        return parts.duv.reshape(2, WINDOW, 2, -1), parts.video.reshape(2, WINDOW, 8, -1)

    def by_chunk(x):  # This takes the first window's chunks after 0, then each later window's last.
        return jnp.concatenate([x[0, :, 1:].swapaxes(0, 1), x[1:, :, -1]])

    return tuple(map(by_chunk, jax.lax.map(run, first_chunks)))


@nnx.jit
def streamed(layer, skipped=0):
    """Streams chunks 1 to 19, as if `skipped` chunks had gone by after chunk 0."""
    span = window(0, 1, proxies=1)
    _, cache = layer.prefill(span.x, span.mask, span.positions)
    later = {
        name: dataclasses.replace(ring, pushed=ring.pushed + skipped)
        for name, ring in (("_proxy", cache._proxy), ("_video", cache._video))
    }
    return stream(layer, dataclasses.replace(cache, **later), span, PROXY[1:], VIDEO[1:])


@pytest.fixture(scope="module")
def windows():
    with jax.default_matmul_precision("highest"):
        return last_chunks(new_layer(), np.arange(CHUNKS - WINDOW + 1))


def test_each_streamed_chunk_is_the_last_of_its_window(windows):
    assert_close(streamed(new_layer(), 0), windows)


@pytest.mark.parametrize("skipped", [10_000, 2**31 - 30])
def test_a_window_gives_the_same_output_however_late_it_comes(windows, skipped):
    full = slice(WINDOW - 1, None)  # These windows hold nothing from before the jump.
    assert_close([x[full] for x in streamed(new_layer(), skipped)], [x[full] for x in windows])


@pytest.mark.slow
def test_streaming_in_bfloat16_is_as_accurate_as_the_span(table_backend, windows):
    layer, plain = new_layer(dtype=jnp.bfloat16, backend=table_backend), new_layer(dtype=jnp.bfloat16)
    spans = last_chunks(plain, np.arange(CHUNKS - WINDOW + 1))
    for skipped, chunks in ((0, slice(None)), (10_000, slice(WINDOW - 1, None))):
        for got, baseline, want in zip(streamed(layer, skipped), spans, windows, strict=True):
            assert got.dtype == jnp.bfloat16
            error, allowed = (np.abs(np.float32(x) - want)[chunks].max() for x in (got, baseline))
            assert error <= 2 * allowed


@pytest.mark.parametrize(("kind", "picture"), [("frames", None), ("h3", None), ("h3", (1, 1))])
def test_a_step_refuses_the_positions_of_any_later_chunk(kind, picture):
    geometry = rj.Geometry(1, 5, 3, kind)
    grids = {"grid": (1, 1), "proxy_grid": (1, 1), "picture_grid": picture, "geometry": geometry}
    x, keys = normal(0, 1, 15), np.zeros((1, 1, 2, 64), np.float32)
    span = jax.jit(lambda: rj.pack_span(x, x, None, x, **grids))()
    cache = rj.KVCache.create(keys, keys, proxy_chunk_rows=5, geometry=geometry)
    parts = jax.device_get(span.unpack(span.positions))
    for role, positions in ((rj.DUV, parts.duv), (rj.VIDEO, parts.video)):
        first, *later = np.split(positions, 3, 1)

        def step(positions, role=role, **options):
            return jax.eval_shape(
                lambda c: new_layer(**options).step(x[:, :5], c, positions, role=role), cache
            )

        for own in later:
            with pytest.raises(ValueError, match="must start at the time of chunk 0"):
                step(own)
    step(first + 7)
    step(later[0], chunk_time=5 if kind == "frames" else 85 / 3)


def test_traced_positions_of_a_later_chunk_give_nan_for_their_sample():
    @nnx.jit
    def run(layer, shift):
        span = window(0, 1)
        cache = layer.prefill(span.x, span.mask, span.positions)[1]
        return layer.step(PROXY[1], cache, span.chunk_positions(rj.DUV) + shift, role=rj.DUV)[0]

    y = np.asarray(run(new_layer(), np.float32([[[2, 0, 0]], [[0, 0, 0]]])))
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


def test_prefill_asks_which_positions_a_plain_df_mask_has():
    def prefill(options, **named):
        mask = rj.df_mask(3, 0, 0, 1, geometry=rj.Geometry(1, **named))
        arrays = normal(0, 1, 8), mask, np.zeros((1, 8, 3), np.float32)
        return jax.eval_shape(rj.nn.SpanAttention.prefill, new_layer(**options), *arrays)

    with pytest.raises(ValueError, match="either kind of positions"):
        prefill({})
    prefill({}, positions="frames")
    prefill({"chunk_time": 2})


def stacked_layers():
    return nnx.vmap(new_layer)(jax.random.split(jax.random.key(0)))


def through_stack(layers, span, remat=lambda f: f):
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @remat
    def block(x, layer):
        return x + layer(x, span.mask, span.positions)

    return block(span.x, layers)


@pytest.mark.parametrize(
    ("head_rows", "prefilled"), [(CAPTIONS, 1), pytest.param(None, 3, marks=pytest.mark.slow)]
)
def test_a_scanned_stack_streams_what_it_trains_on_up_to_chunk_5(head_rows, prefilled):
    @nnx.jit
    def both_ways(layers):
        whole, start = (window(0, n, proxies=n, head_rows=head_rows) for n in (WINDOW, prefilled))

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
        def block(inputs, layer):
            y, cache = layer.prefill(inputs[0], start.mask, start.positions)
            return jax.tree.map(jnp.add, inputs, (y, *stream(layer, cache, start, *inputs[1:]))), cache

        (first, _, rest), caches = block((start.x, PROXY[prefilled:WINDOW], VIDEO[prefilled:WINDOW]), layers)
        video = jnp.concatenate([start.unpack(first).video, *rest], 1)
        return video, whole.unpack(through_stack(layers, whole)).video, caches.chunk

    got, want, chunks = both_ways(stacked_layers())
    assert_close(got, want)
    assert chunks.tolist() == [prefilled] * 2


def test_saving_the_named_residual_spares_remat_a_second_attention():
    graph, weights = nnx.split(nnx.eval_shape(stacked_layers))

    def forward_passes(jaxpr):
        calls = (x.params["tree"].unflatten(x.invars) for x in jaxpr.eqns if x.primitive is attention_p)
        return sum(call.order == 0 for call in calls) + sum(map(forward_passes, subjaxprs(jaxpr)))

    def attention_passes(policy):
        def loss(weights):
            remat = functools.partial(nnx.remat, policy=policy)
            return through_stack(nnx.merge(graph, weights, copy=True), window(0, 1), remat).sum()

        # This counts every platform's branch.
        return forward_passes(jax.make_jaxpr(jax.grad(loss))(weights).jaxpr)

    saved = attention_passes(jax.checkpoint_policies.save_only_these_names("rtcwm_attention"))
    assert attention_passes(None) == 2 * saved > 0


@pytest.mark.slow
def test_prefill_takes_a_model_with_nothing_but_video():
    @nnx.jit
    def both_ways(layer):
        one, two = (
            rj.pack_span(None, None, None, x, grid=(2, 2), geometry=GEOMETRY)
            for x in (VIDEO[0], np.concatenate(VIDEO[:2], 1))
        )
        _, cache = layer.prefill(one.x, one.mask, one.positions)
        return layer.step(VIDEO[1], cache, one.chunk_positions())[0], layer(two.x, two.mask, two.positions)[
            :, 8:
        ]

    assert_close(*both_ways(new_layer()))


@nnx.jit
def train_and_stream(layer, head, head_rows, proxies, videos):
    span = rj.pack_span(head, proxies[0], None, videos[0], head_rows=head_rows, capacity=32, **GRIDS)
    gradients = nnx.grad(
        lambda layer: jnp.square(span.unpack(layer(span.x, span.mask, span.positions)).video).sum()
    )(layer)
    cache = layer.prefill(span.x, span.mask, span.positions)[1]
    return (gradients, stream(layer, cache, span, proxies[1:], videos[1:])), cache


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [
        (AxisType.Explicit, P("data", None, "model")),
        (AxisType.Explicit, P("data", "model")),
        (AxisType.Auto, P("data", "model")),
    ],
    ids=["heads", "rows", "rows on Auto axes"],
)
def test_four_devices_train_and_stream_as_one_does_with_the_cache_split_by_heads(axis_type, spec):
    inputs = (HEAD, CAPTIONS, PROXY[:8], VIDEO[:8])
    wanted, _ = train_and_stream(new_layer(), *inputs)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        layer = new_layer(sharding=NamedSharding(mesh, spec))
        for kernel, split in ((layer.qkv.kernel, P(None, None, "model")), (layer.out.kernel, P("model"))):
            kernel.set_value(jax.device_put(kernel[...], split if len(spec) == 3 else P()))
        by_chunk = P(None, *spec[:2])
        got, cache = train_and_stream(
            layer, *jax.device_put(inputs, (P("data"), P("data"), by_chunk, by_chunk))
        )
    assert_close(*jax.device_get((got, wanted)))
    assert {x.sharding.shard_shape(x.shape)[::2] for x in jax.tree.leaves(cache) if x.ndim == 4} == {(1, 1)}


X, POSITIONS = normal(0, 2, 56), np.zeros((1, 56, 3), np.float32)


def span_mask(*sizes, **options):
    return rj.df_mask(*sizes, geometry=GEOMETRY, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer: layer(X[0], None, POSITIONS), ValueError, r"x must be \[batch, rows, 16\]"),
        (
            lambda layer: layer(X, None, POSITIONS[..., :2]),
            ValueError,
            r"positions must be \[2 or 1, 56, 3\]",
        ),
        (
            lambda layer: layer(X, None, POSITIONS.astype(jnp.bfloat16)),
            TypeError,
            "positions must be float32",
        ),
        (lambda layer: layer(X.tolist(), None, POSITIONS), TypeError, "x must be an array, got list"),
        (lambda layer: layer(X, None, POSITIONS.tolist()), TypeError, "positions must be an array, got list"),
        (lambda layer: layer(X, span_mask(1, 0, 0, 1, capacity=9), POSITIONS), ValueError, "with 9 rows"),
        (
            lambda layer: layer.prefill(X, span_mask(1, 0, 0, 1, capacity=56), POSITIONS),
            TypeError,
            "pack_span",
        ),
        (
            lambda layer: layer.prefill(X, span_mask(0, 0, 0, 7), POSITIONS),
            ValueError,
            "at most 6 video chunks",
        ),
        (
            lambda layer: layer.prefill(X, span_mask(8, 0, 0, 6, first_chunk=1), POSITIONS),
            ValueError,
            "must be 0",
        ),
        (lambda layer: layer.step(X, None, POSITIONS), TypeError, "cache must be a KVCache"),
        (lambda _: new_layer(rope_dims=32), ValueError, "rope_dims must be a multiple of 6"),
        (lambda _: new_layer(rope_dims=66), ValueError, "rope_dims must be between 0 and 64"),
        (lambda _: new_layer(rope_frequencies=[1.0]), ValueError, "8 finite numbers"),
        (lambda _: new_layer(chunk_time=np.inf), ValueError, "chunk_time must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(new_layer())
