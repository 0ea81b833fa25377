"""What holds for both caches and both layers: storing, exporting, pictures, and JAX's modes."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rtcwm_jax as rj
from rtcwm_jax.streaming.checksum import checksum
from rtcwm_jax.streaming.timeline import TimelineRow
from tests.helpers import dense_models as dense

GEOMETRY = rj.Geometry(frame_rows=2, chunk_frames=1, span_chunks=3)
Q, K, V = np.random.default_rng(0).standard_normal((3, 2, 16, 1, 8), np.float32)
V = V[..., :4]  # Values have a head dim of their own.


def rolling(k=K, v=V, window=3):
    cache = rj.RollingCache.create(
        k.shape[0], 1, 8, k.dtype, frame_rows=2, window=window, sink=1, value_dim=4
    )
    return cache.push(k[:, :14], v[:, :14])


def chunked(k=K, v=V, window=3):
    cache = rj.KVCache.create(k[:, :2], v[:, :2], proxy_chunk_rows=0, geometry=rj.Geometry(2, 1, window - 1))
    return cache.push_video(k[:, 2:14], v[:, 2:14])


def attend(cache, q=Q, k=K, v=V):
    return cache.attend(q[:, 14:], k[:, 14:], v[:, 14:], backend="xla")


SEEN = [0, 1, 12, 13, 14, 15]  # Either cache sees these frames.
WANTED = np.array([dense.attend(q[14:], k[SEEN], v[SEEN]) for q, k, v in zip(Q, K, V, strict=True)])
both_caches = pytest.mark.parametrize("make", [rolling, chunked])


@both_caches
def test_a_stored_stream_resumes_with_the_same_bits(make):
    cache = jax.jit(make)(K.astype(jnp.bfloat16), V.astype(jnp.bfloat16))
    resumed = serialization.from_bytes(
        {"layers": [jax.eval_shape(lambda: cache)]}, serialization.to_bytes({"layers": [cache]})
    )
    chex.assert_trees_all_equal(resumed["layers"][0], cache, strict=True)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(resumed))


@both_caches
def test_a_resumed_stream_is_placed_as_its_abstract_target_is(make):
    cache, place = jax.jit(make)(), jax.device_put(0, jax.devices("cpu")[1]).sharding
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), cache)
    resumed = serialization.from_bytes(target, serialization.to_bytes(cache))
    assert {leaf.sharding for leaf in jax.tree.leaves(resumed)} == {place}


def test_version_2_of_the_stored_format():
    def stored(make):
        state = serialization.to_state_dict(jax.eval_shape(make))
        assert state.pop("checksums").keys() == state["arrays"].keys()
        state["arrays"] = {name: x.shape[1:2] for name, x in state["arrays"].items()}
        return jax.tree.map(lambda x: x.tobytes() if isinstance(x, np.ndarray) else x, state)

    assert stored(rolling) == {
        "version": 2,
        "kind": b"RollingCache",
        "sizes": {"frame_rows": 2, "window": 3, "sink": 1},
        "arrays": {"sink_k": (2,), "sink_v": (2,), "k": (4,), "v": (4,), "frames": ()},
    }
    assert stored(chunked) == {
        "version": 2,
        "kind": b"KVCache",
        "sizes": {
            "frame_rows": 2,
            "chunk_frames": 1,
            "span_chunks": 2,
            "positions": b"frames",
            "proxy_chunk_rows": 0,
        },
        "arrays": dict.fromkeys(("static_k", "static_v", "video_k", "video_v"), (2,))
        | dict.fromkeys(("static_rows", "proxy_chunk", "chunk"), ()),
    }
    # Frame f lies at place f % 2.
    np.testing.assert_array_equal(
        serialization.to_state_dict(jax.jit(rolling)())["arrays"]["k"], K[:, [12, 13, 10, 11]]
    )


@both_caches
def test_bytes_of_another_size_kind_or_version_are_refused_with_both(make):
    state = serialization.to_state_dict(jax.jit(make)())
    other, count = (chunked, "frames") if make is rolling else (rolling, "chunk")
    for target, change, message in [
        (lambda: make(window=4), {}, r"(window=3|span_chunks=2), .*, against (window=4|span_chunks=3)"),
        (lambda: make(K[:1], V[:1]), {}, r"float32\[2, 2, 1, 8\].*against .*float32\[1, 2, 1, 8\]"),
        (lambda: make(K.astype("f2"), V.astype("f2")), {}, "float32.*against .*float16"),
        (make, {"version": 3}, "has version 3, and this release reads 1 to 2"),
        (make, {"version": 1}, "damaged: it must have the keys"),
        (make, {"checksums": {}}, "does not match its checksum"),
        (make, {"version": "1"}, "has version '1', and this release reads 1"),
        (make, {"sizes": 3}, "damaged: its sizes must be a dict, got int"),
        (make, {"arrays": state["arrays"] | {count: 3}}, f"{count}=int, against {count}=int32"),
        (make, {"arrays": state["arrays"] | {count: -state["arrays"][count]}}, "must not be negative"),
        (other, {}, r"the target is a \w+Cache, but what is stored is a \w+Cache"),
    ]:
        with pytest.raises(ValueError, match=message):
            serialization.from_bytes(jax.eval_shape(target), serialization.msgpack_serialize(state | change))
    with pytest.raises(ValueError, match="must have the keys"):
        serialization.from_state_dict(jax.eval_shape(make), {"kernel": 0})


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16, jnp.float16, jnp.float32])
def test_the_checksum_is_that_of_version_2_for_any_bits(dtype):
    """These include NaNs and subnormals, whose bits arithmetic on a device might not keep."""
    bits = np.random.default_rng(0).integers(2**32, size=(2, 3, 500)).astype(f"u{jnp.dtype(dtype).itemsize}")
    total = 0
    for place, word in enumerate(bits.ravel().tolist(), 1):
        word = (word + place * 0x9E3779B1) % 2**32
        for multiplier in (0x85EBCA6B, 0xC2B2AE35, 1):
            word = (word ^ word >> 16) * multiplier % 2**32
        total += word
    assert int(checksum(bits.view(dtype))) == total % 2**32


@both_caches
def test_no_flipped_bit_in_the_stored_bytes_gives_another_cache(make):
    cache = jax.jit(make)()
    stored, rng = serialization.to_bytes(cache), np.random.default_rng(0)
    for place in range(len(stored)):
        damaged = bytearray(stored)
        damaged[place] ^= 1 << rng.integers(8)
        try:
            state = serialization.msgpack_restore(damaged)
        except Exception:  # Flax itself cannot parse these.
            continue
        with contextlib.suppress(ValueError):
            chex.assert_trees_all_equal(serialization.from_state_dict(cache, state), cache, strict=True)


@pytest.mark.parametrize("abstract", [False, True])
def test_orbax_stores_the_state_dict_of_caches_with_no_sink_and_no_proxy(tmp_path, abstract):
    import orbax.checkpoint as ocp  # It is slow to import.

    def make(k, v):
        no_sink = rj.RollingCache.create(2, 1, 8, k.dtype, frame_rows=2, window=3, value_dim=4)
        return {"rolling": no_sink.push(k, v), "chunked": chunked(k, v)}

    caches = jax.jit(make)(K, V)
    target = jax.eval_shape(make, K, V) if abstract else jax.tree.map(jnp.zeros_like, caches)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "caches", serialization.to_state_dict(caches))
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "caches", serialization.to_state_dict(target))
    chex.assert_trees_all_equal(serialization.from_state_dict(target, state), caches, strict=True)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_cache_waits_resets_and_resumes_as_a_whole_one(axes):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axes, axes), devices=jax.devices("cpu")[:4])
    k, first = np.tile(K, (1, 1, 2, 1)), np.array([True, False])

    def make(sharding=None):
        cache = rj.RollingCache.create(2, 2, 8, k.dtype, frame_rows=2, window=3, sink=1, sharding=sharding)
        return cache.push(k, k).reset(first).push(-k, -k, where=first)

    whole = jax.jit(make)()
    with jax.set_mesh(mesh):
        split = jax.jit(lambda: make(NamedSharding(mesh, P("data", "model"))))()
    assert serialization.to_bytes(split) == serialization.to_bytes(whole)
    resumed = serialization.from_bytes(split, serialization.to_bytes(whole))
    assert resumed.sink_k.sharding == split.sink_k.sharding and not split.sink_k.is_fully_replicated


@pytest.mark.slow
@both_caches
def test_a_serialized_export_takes_and_returns_a_cache_of_any_batch(make):
    def advance(cache, q, k, v):
        return attend(cache, q, k, v), make(k, v)

    (batch,) = export.symbolic_shape("batch")
    q, k, v = (jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in (Q, K, V))
    data = export.export(jax.jit(advance))(jax.eval_shape(make, k, v), q, k, v).serialize()
    cache = jax.jit(make)()
    assert f"rtcwm_jax.{type(cache).__name__}".encode() in data and b"rtcwm_jax.Ring" in data
    out, again = export.deserialize(data).call(cache, Q, K, V)
    dense.assert_close(out, WANTED)
    chex.assert_trees_all_equal(again, cache)


@both_caches
def test_an_empty_batch_gives_an_empty_result(make):
    assert jax.jit(lambda *x: attend(make(*x[1:]), *x))(Q[:0], K[:0], V[:0]).shape == (0, 2, 1, 4)


def test_a_cache_draws_what_it_holds_and_what_its_next_step_sees():
    cache = jax.jit(lambda: rolling(window=5).reset(np.array([False, True])))()
    assert cache._timeline()[:3] == [
        TimelineRow("sample 0 of 2, a step of 1", [0, 3, 4, 5, 6], [0, 4, 5, 6], [7]),
        TimelineRow("sample 0 of 2, a step of 3", [0, 3, 4, 5, 6], [0, 6], [7, 8, 9]),
        TimelineRow("sample 1 of 2, a step of 1", [], [], [0]),
    ]
    assert repr(cache) in cache._repr_html_() and "image/png" in cache._repr_html_()
    assert jax.eval_shape(rolling)._repr_html_() is None

    @jax.jit
    def with_proxy():
        cache = rj.KVCache.create(K, V, proxy_chunk_rows=1, geometry=GEOMETRY)
        return cache.push_proxy(K[:, :3], V[:, :3]).push_video(K[:, :2], V[:, :2])

    assert with_proxy()._timeline() == [
        TimelineRow("proxy", [0, 1, 2], [0, 1], []),
        TimelineRow("video", [0], [0], [1]),
    ]
    assert "image/png" in with_proxy()._repr_html_()


X = np.random.default_rng(1).standard_normal((2, 40, 16), np.float32)


def span_stream(layer, x):
    sizes = {
        "grid": (1, 2),
        "proxy_grid": (1, 1),
        "picture_grid": (1, 2),
        "geometry": rj.Geometry(2, 5, 2, "h3"),
    }
    head, proxy, audio, video, later = x[:, :6].astype(jnp.bfloat16), *jnp.split(x[:, 6:], [10, 14, 24], 1)
    first = rj.pack_span(head, proxy, audio, video, head_rows=np.array([6, 3]), **sizes)
    y, cache = layer.prefill(first.x, first.mask, first.positions)
    window = rj.pack_span(head, proxy, audio, None, static_sees_first=False, **sizes)
    cache = layer.refresh(window.x, window.mask, window.positions, cache)[1]
    proxied, _ = layer.step(proxy[:, :5], cache, first.chunk_positions(rj.DUV), role=rj.DUV)
    return first.pack(*first.unpack(y)), proxied, layer.step(later, cache, first.chunk_positions())[0]


def wan_stream(layer, x):
    positions = rj.nn.frame_positions(10, (1, 2))
    cache = rj.RollingCache.create(2, 2, 8, jnp.float32, frame_rows=2, window=13, sink=1)
    y, kv = layer.step(x[:, :20].astype(jnp.bfloat16), cache, positions)
    cache = cache.push(*kv).reset(np.array([False, True]))
    cache = cache.replace_sink(layer.rope(cache.sink_k, positions[:, :2], start=cache.frames), cache.sink_v)
    return y, layer.step(x[:, 20:], cache, positions, sees=lambda q, k: k <= q)[0]


def adapted(stream):
    sizes = (rj.nn.WanAttention, 16, 2) if stream is wan_stream else (rj.nn.SpanAttention, 16, 2, 8)
    layer = sizes[0](*sizes[1:], backend="xla", rngs=nnx.Rngs(0))
    layer.add_lora(rank=2, rngs=nnx.Rngs(0))
    return layer


@contextlib.contextmanager
def strictest():
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("stream", [span_stream, wan_stream])
def test_a_stream_and_its_tangent_under_x64_and_strict_promotion(stream):
    tangent, step = np.random.default_rng(2).standard_normal(X.shape, np.float32), np.float32(1e-2)
    tangent[:, :20] *= stream is span_stream  # What is rounded to bfloat16 has no finite differences.
    tangent[:, :6] = 0
    with jax.default_matmul_precision("highest"):
        with strictest():
            layer = adapted(stream)
            got, slopes = jax.jit(lambda layer: jax.jvp(lambda x: stream(layer, x), (X,), (tangent,)))(layer)
            jax.eval_shape(jax.grad(lambda layer: stream(layer, X)[-1].sum()), layer)
            nnx.eval_shape(lambda layer: layer.merge_lora(), nnx.clone(layer))
        before, wanted, after = (jax.jit(stream)(layer, X + move * step * tangent) for move in (-1, 0, 1))
    chex.assert_trees_all_equal_dtypes(got, slopes, wanted)
    jax.tree.map(dense.assert_close, got, wanted)
    jax.tree.map(lambda x, a, b: dense.assert_close(x, (b - a) / (2 * step), 2e-3), slopes, before, after)
