"""`quantize=True`: its accuracy, its meaning on every backend, and what it stores."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rtcwm_jax as rj
from benchmarks.tpu_compiler import collectives
from rtcwm_jax.reference.dense import exact
from tests.helpers import dense_models as dense
from tests.helpers.attention import assert_accurate, random_inputs
from tests.helpers.stream_cases import relative_error

ROWS, DIM = 64, 64
# e4m3 rounds a number by 2.7% on average, and the mean of random values is no more accurate than they are.
ERROR = 0.032
Q, K, V, _ = random_inputs(5 * ROWS, batch=2, dim=DIM, dtype=np.float32)
FIRST = np.array([True, False])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def empty(like=K, window=5, sink=1, rows=ROWS, **options):
    batch, _, heads, dim = like.shape
    sizes = {"frame_rows": rows, "window": window, "sink": sink, "quantize": True} | options
    return rj.RollingCache.create(batch, heads, dim, like.dtype, **sizes)


def rolling(k, v, **options):
    return empty(k, **options).push(k[:, :-ROWS], v[:, :-ROWS])


def chunked(k, v, static_rows=None, quantize=True):
    static, proxy, video, _ = zip(*(jnp.split(x, [32, 128, 256], 1) for x in (k, v)), strict=True)
    sizes = {"proxy_chunk_rows": 32, "static_rows": static_rows, "geometry": rj.Geometry(32, 2, 3)}
    return rj.KVCache.create(*static, **sizes, quantize=quantize).push_proxy(*proxy).push_video(*video)


def attend(cache, q, k, v, **options):
    return cache.attend(q[:, -ROWS:], k[:, -ROWS:], v[:, -ROWS:], **{"backend": "xla"} | options)


@functools.partial(jax.jit, static_argnums=0)
def last_frame(make, q, k, v):
    return attend(make(k, v), q, k, v)


def one(size, at, value):
    return np.where(np.arange(size) == at, value, 1).astype(np.float32)


both_caches = pytest.mark.parametrize("make", [rolling, chunked])
HARD = {
    "random": (Q, K, V),
    "key offset": (Q, K + 300 * K[0, 0], V),
    "one large channel of the keys": (Q / one(DIM, 3, 100), K * one(DIM, 3, 100), V),
    "one large channel of the values": (Q, K, V * one(DIM, 3, 100)),
    "one large row": (Q, K, V * one(5 * ROWS, 200, 1e4)[:, None, None]),
    "large": (Q / 1e15, K * 1e15, V * 1e25),
    "small": (Q * 1e15, K / 1e15, V / 1e25),
    "key offset too large to square": (Q / 1e20, 1e20 * (K + 300 * K[0, 0]), V),
    "large channel too small to square": (1e25 * Q / one(DIM, 3, 100), K * one(DIM, 3, 100) / 1e25, V),
    "zeros first": (Q, *(x * (np.arange(5 * ROWS) >= ROWS)[:, None, None] for x in (K, V / 1e4))),
    "unused channels": (Q, K * (np.arange(DIM) < 20), V),
}


@both_caches
@pytest.mark.parametrize("name", HARD)
def test_the_error_stays_that_of_the_format(make, name):
    q, k, v = (x.astype(np.float32) for x in HARD[name])
    assert relative_error(last_frame(make, q, k, v), exact(q[:, -ROWS:], k, v, None)[0]) < ERROR


@pytest.mark.optimised
def test_the_error_does_not_grow_over_1000_pushes_of_frames_that_drift():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1000, 1, 16, 1, 32), np.float32)
    v *= np.geomspace(1, 1e6, 1000, dtype=np.float32).reshape(-1, 1, 1, 1, 1)

    def step(cache, qkv):
        return cache.push(*qkv[1:]), cache.attend(*qkv, backend="xla")

    out = jax.jit(lambda *x: jax.lax.scan(step, empty(k[0], 3, 0, 16), x)[1])(q, k, v)
    windows = (np.concatenate([x[:-2, 0], x[1:-1, 0], x[2:, 0]], 1) for x in (k, v))
    errors = relative_error(out[2:, 0], exact(q[2:, 0], *windows, None)[0], (1, 2, 3))
    assert errors[:100].mean() < ERROR and errors[-100:].mean() < 1.05 * errors[:100].mean()


@both_caches
def test_zeros_give_zeros_and_a_row_that_is_not_finite_gives_nan_where_it_is_seen(make):
    assert not np.asarray(last_frame(make, Q, 0 * K, 0 * V)).any()
    k, v = K.copy(), V.copy()
    k[0, 100, 0, 5], v[1, 200, 1, 5] = np.inf, np.nan
    is_nan = np.isnan(last_frame(make, Q, k, v))
    np.testing.assert_array_equal(
        is_nan, np.broadcast_to(np.eye(2, dtype=bool)[:, None, :, None], is_nan.shape)
    )


@pytest.mark.parametrize("name", ["xla", slow("splash"), slow("prefix")])
def test_a_step_is_attention_over_the_arrays_that_the_cache_gives_back(name):
    """Sample 1 is empty, and the new keys and values get the gradient of their rounded selves."""
    q, k, v, dout = random_inputs(ROWS, 3 * ROWS, batch=2, kv_heads=1)

    @jax.jit
    def both_passes(q, k, v):
        cache = empty(k, 4, 3).push(k[:, :-ROWS], v[:, :-ROWS], where=FIRST)
        own = k[:, -ROWS:], v[:, -ROWS:]
        out, pull_back = jax.vjp(functools.partial(cache.attend, backend=name), q, *own)
        cache = cache.push(*own)
        return out, *pull_back(dout), cache.sink_k, cache.sink_v

    *results, k, v = jax.device_get(both_passes(q, k, v))
    k, v = (np.stack([x[0], np.roll(x[1], -ROWS, 0)]) for x in (k, v))
    allowed = FIRST[:, None, None, None] | (np.arange(3 * ROWS) >= 2 * ROWS)
    assert_accurate(results[:2], q, k, v, dout, allowed, backend=name)
    for got, wanted in zip(results[2:], exact(q, k, v, dout, allowed)[2:4], strict=True):
        assert relative_error(got, wanted[:, -ROWS:]) < 0.01


def test_nothing_stored_depends_on_a_later_frame_or_another_sample_and_a_reset_leaves_nothing():
    @jax.jit
    def run(k, v):
        cache = empty(sink=4)
        at_once, first = cache.push(k, v), cache.push(k[:, :ROWS], v[:, :ROWS])
        return at_once, first.push(k[:, ROWS:], v[:, ROWS:]), at_once.sink_k, at_once.reset(True), cache

    at_once, in_two, sink_k, erased, new = jax.device_get(run(K + 9, V))
    chex.assert_trees_all_equal(at_once, in_two)
    chex.assert_trees_all_equal(erased, new)
    assert isinstance(new, rj.RollingCache) and relative_error(sink_k - 9, K[:, : 4 * ROWS]) < 0.01
    stays = FIRST[:, None, None, None] & (np.arange(5 * ROWS) < ROWS)[:, None, None]
    other = run(np.where(stays, K + 9, 50 * K), np.where(stays, V, np.nan))[2]
    np.testing.assert_array_equal(other[0, :ROWS], sink_k[0, :ROWS])


def test_a_kv_cache_calibrates_on_its_real_static_rows_or_else_on_its_first_chunk():
    k, real = K + 300 * K[0, 0], np.array([20, 0])
    seen = (np.arange(5 * ROWS) < real[:, None]) | (np.arange(5 * ROWS) >= 32)

    @jax.jit
    def run(k, v):
        cache = chunked(k, v, real)
        placeholder = rj.KVCache.create(0 * K[:, :32], 0 * V[:, :32], proxy_chunk_rows=0, quantize=True)
        late = placeholder.replace_static(k[:, :32], v[:, :32], real)
        return attend(cache, Q, k, v), cache.static_k, late.static_k

    out, static_k, late = run(*(np.where(seen[..., None, None], x, np.nan) for x in (k, V)))
    assert relative_error(out, exact(Q[:, -ROWS:], k, V, None, seen[:, None, None])[0]) < ERROR
    np.testing.assert_allclose(static_k[0, :20], k[0, :20], atol=0.03)
    np.testing.assert_allclose(late[0], static_k[0], atol=1e-3)


@both_caches
def test_a_gradient_of_what_it_holds_raises(make):
    for loss in (lambda k: attend(make(k, V), Q, K, V).sum(), lambda v: attend(make(K, v), Q, K, V).sum()):
        with pytest.raises(TypeError, match="no gradient with respect to what it holds"):
            jax.eval_shape(jax.grad(jax.jit(loss)), K)
    with pytest.raises(TypeError, match="no gradient with respect to what it holds"):
        jax.eval_shape(jax.grad(lambda k: rolling(k, V).sink_k.sum()), K)
    jax.eval_shape(jax.grad(lambda k: attend(jax.lax.stop_gradient(make(k, V)), Q, k, V).sum()), K)


@both_caches
def test_it_is_stored_in_little_over_half_the_bytes_and_resumes_with_the_same_bits(make):
    k, v = (np.tile(x, 2).astype(jnp.bfloat16) for x in (K, V))
    cache = jax.jit(make)(k, v)
    stored = serialization.to_bytes(cache)
    chex.assert_trees_all_equal(
        serialization.from_bytes(jax.eval_shape(lambda: cache), stored), cache, strict=True
    )
    wide = jax.eval_shape(functools.partial(make, quantize=False), k, v)
    assert len(stored) < 0.54 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(wide))
    halves = jax.eval_shape(make, k.astype(np.float16), v.astype(np.float16))
    for target, message in (
        (wide, "what is stored is a Quantized"),
        (halves, "dtype=bfloat16, against dtype=f"),
    ):
        with pytest.raises(ValueError, match=message):
            serialization.from_bytes(target, stored)
    assert "quantize=True" in repr(cache)


def test_the_names_and_types_that_it_is_stored_under():
    def types(make):
        arrays = serialization.to_state_dict(jax.eval_shape(make, K, V))["arrays"]
        return {name: (x.dtype.name, *x.shape[1::2]) for name, x in arrays.items()}

    def pair(prefix, rows):
        scales = {f"{prefix}{x}_scales": ("float32", rows, 1) for x in "kv"}
        return {f"{prefix}k": ("int8", rows, DIM), f"{prefix}v": ("float8_e4m3fn", rows, DIM)} | scales

    shared = {"center": ("float32", 1, DIM), "spread": ("float32", 1, DIM), "level": ("float32", 1, 1)}
    assert types(rolling) == shared | pair("", 256) | pair("sink_", 64) | {"frames": ("int32",)}
    counts = dict.fromkeys(("static_rows", "proxy_chunk", "chunk"), ("int32",))
    assert types(chunked) == shared | pair("static_", 32) | pair("proxy_", 96) | pair("video_", 128) | counts


@pytest.mark.slow
@both_caches
def test_with_a_budget_and_under_vmap_it_chooses_as_a_wide_cache_does(make):
    k = K + 30 * K[0, 0] + 4 * K[:, ::64].repeat(64, 1)

    @jax.jit
    @jax.vmap
    def both(q, k, v):
        caches = make(k, v), make(k, v, quantize=False)
        return [attend(cache, q, k, v, budget=0.3, return_lse=True) for cache in caches], attend(
            caches[1], q, k, v
        )

    ((out, lse), (wanted, wanted_lse)), unchosen = both(*(x[:, None] for x in (Q / 4, k, V)))
    assert relative_error(out, wanted) < ERROR < relative_error(unchosen, wanted) / 3
    np.testing.assert_allclose(lse, wanted_lse, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("axes", "kv_heads"), [(AxisType.Explicit, 4), (AxisType.Auto, 1)])
def test_both_options_under_sharding_leave_the_cache_where_it_is(axes, kv_heads):
    mesh = jax.make_mesh((2, 2, 2), tuple("abc"), (axes,) * 3, devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, P("a", "b", "c"))
    q, k, v, _ = random_inputs(70, 70 * 31, batch=2, heads=4, kv_heads=kv_heads, dim=8, dtype=np.float32)

    def make(sharding):
        return empty(k, 30, 1, 70, sharding=sharding).push(k[:, 70:], v[:, 70:], where=FIRST)

    def step(sharding, cache, q, k, v):
        return cache.attend(q, k, v, budget=0.3, backend="xla", sharding=sharding), cache.push(k, v)

    own = q, k[:, :70], v[:, :70]
    wanted, pushed = jax.jit(lambda: step(None, make(None), *own))()
    with jax.set_mesh(mesh):
        cache = jax.jit(functools.partial(make, sharding))()
        own = jax.device_put(own, sharding if kv_heads > 1 else NamedSharding(mesh, P("a", "b")))
        program = jax.jit(functools.partial(step, sharding)).lower(cache, *own).compile()
        out, cache = program(cache, *own)
        sink_k = np.asarray(cache.sink_k)
    dense.assert_close(out, np.asarray(wanted), 2e-3)
    dense.assert_close(sink_k, np.asarray(pushed.sink_k), 1e-2)
    assert max(size for _, size in collectives(program)) < k.size // 2 or kv_heads == 1


@pytest.mark.slow
def test_a_kv_cache_takes_both_options_under_sharding_vmap_and_scan():
    mesh = jax.make_mesh((2, 2, 2), tuple("abc"), (AxisType.Auto,) * 3, devices=jax.devices("cpu"))

    def step(k, v, sharding=None):
        own = Q[:, -ROWS:], k[:, -ROWS:], v[:, -ROWS:]
        return chunked(k, v).attend(*own, budget=0.3, backend="xla", sharding=sharding)

    wanted, stacked = np.asarray(jax.jit(step)(K, V)), (np.stack([V, K]), np.stack([K, V]))
    for got in (
        jax.jit(functools.partial(step, sharding=NamedSharding(mesh, P("a", "b", "c"))))(K, V),
        jax.jit(jax.vmap(step))(*stacked)[1],
        jax.lax.map(lambda kv: step(*kv), stacked)[1],
    ):
        dense.assert_close(got, wanted, 2e-3)


@pytest.mark.slow
def test_span_attention_turns_its_8_bit_static_keys_without_drift():
    geometry, x = rj.Geometry(8, 2, 3), np.random.default_rng(0).standard_normal((3, 1, 16, 32), np.float32)
    layer = rj.nn.SpanAttention(32, 1, 32, backend="xla", rngs=nnx.Rngs(0))

    @functools.partial(jax.jit, static_argnums=0)
    def stream(quantize):
        span = rj.pack_span(x[0], None, None, x[1], grid=(2, 4), geometry=geometry)
        cache = layer.prefill(span.x, span.mask, span.positions, quantize=quantize)[1]

        def step(cache, _):
            y, kv = layer.step(x[2], cache, span.chunk_positions())
            return cache.push_video(*kv), y

        return jax.lax.scan(step, cache, length=100)[1]

    errors = relative_error(stream(True), stream(False), (1, 2, 3))
    assert errors.min() > 1e-3 and errors.max() < 1.5 * ERROR


@pytest.mark.slow
@both_caches
def test_both_options_lower_for_a_tpu(make):
    step = jax.jit(lambda q, k, v: attend(make(k, v), q, k, v, budget=0.3, backend="auto"))
    assert "tpu_custom_call" in step.trace(Q, K, V).lower(lowering_platforms=("tpu",)).as_text()
