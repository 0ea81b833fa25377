"""`WanAttention` and `RollingCache` under the Wan family's samplers, against dense attention.

Agreement with Self-Forcing's own code is in parity/.
"""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rtcwm_jax as rj
from tests.helpers import dense_models as dense

FEATURES, HEADS, GRID, ROWS = 32, 2, (1, 2), 2
WAN = dense.Wan(FEATURES, HEADS, GRID)
VIDEO, OTHER = np.random.default_rng(1).standard_normal((2, 45, ROWS, FEATURES), np.float32)


@pytest.fixture(autouse=True)
def full_precision_projections():
    with jax.default_matmul_precision("highest"):
        yield


def new_layer(**options):
    layer = nnx.eval_shape(lambda: rj.nn.WanAttention(FEATURES, HEADS, **options, rngs=nnx.Rngs(0)))
    layer.load_torch({f"attn.{name}": weight for name, weight in WAN.weights.items()}, "attn.")
    return layer


LAYER = new_layer(backend="xla")


def empty(window, sink, batch=1, **options):
    return rj.RollingCache.create(
        batch, HEADS, 16, jnp.float32, frame_rows=ROWS, window=window, sink=sink, **options
    )


def rows(frames):
    return frames.reshape(-1, FEATURES)


def step(cache, frames, layer=LAYER, **options):
    return layer.step(rows(frames)[None], cache, rj.nn.frame_positions(len(frames), GRID), **options)


@jax.jit
def commit(cache, frames):
    y, kv = step(cache, frames)
    return y[0], cache.push(*kv)


def moved_sink(cache, frames):
    return LAYER.rope(cache.sink_k, jnp.zeros((1, cache.sink * ROWS, 3)), start=frames), cache.sink_v


@pytest.mark.parametrize("skipped", [0, 1_000_000, 2**31 - 50])
def test_a_window_with_a_sink_is_exact_however_late_it_comes(skipped):
    cache = commit(empty(12, 3), VIDEO[:3])[1]
    cache = dataclasses.replace(
        cache, _recent=dataclasses.replace(cache._recent, pushed=cache.frames + skipped)
    )
    for first in range(3, 21, 3):
        y, cache = commit(cache, VIDEO[first : first + 3])
        if first >= 9 or not skipped:  # The window holds nothing from before the jump.
            seen = np.array(dense.frames_seen(first, first + 3, 12, 3))
            times = seen + skipped * (seen >= 3)
            dense.assert_close(y, WAN(rows(VIDEO[first : first + 3]), times[-3:], rows(VIDEO[seen]), times))


def test_absolute_positions_need_start_0():
    cache = commit(empty(12, 3), VIDEO[:3])[1]
    x, positions = rows(VIDEO[3:6])[None], rj.nn.frame_positions(6, GRID)[:, 3 * ROWS :]
    with pytest.raises(ValueError, match=r"start=0 with absolute positions.*got 3"):
        LAYER.step(x, cache, positions)
    traced = jax.jit(lambda start: LAYER.step(x, cache, positions, start=start)[0][0])
    assert np.isnan(traced(3)).all()
    dense.assert_close(traced(0), commit(cache, VIDEO[3:6])[0])


@pytest.mark.parametrize("global_sink", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_longlive_runs_its_last_frames_again_for_a_new_prompt(global_sink):
    cache = empty(12, 3)
    for first in range(0, 18, 3):
        cache = commit(cache, VIDEO[first : first + 3])[1]
    # Frames 6 to 17 start a new stream. Only differences of time count, so the old sink moves back with them.
    fresh, first = cache.reset(np.array([True])), 9 if global_sink else 6
    if global_sink:
        fresh = fresh.push(*moved_sink(cache, 12 - cache.frames))
    again, cache = commit(fresh, OTHER[first:18])

    sink, sink_times = (VIDEO[:3], [0, 1, 2]) if global_sink else (OTHER[6:9], [6, 7, 8])

    def wanted(first, end, oldest):
        context = rows(np.concatenate([sink, OTHER[oldest:end]]))
        return WAN(rows(OTHER[first:end]), range(first, end), context, [*sink_times, *range(oldest, end)])

    dense.assert_close(again, wanted(first, 18, 9))
    for first in range(18, 33, 3):
        y, cache = commit(cache, OTHER[first : first + 3])
        dense.assert_close(y, wanted(first, first + 3, first - 6))


def test_rolling_forcing_denoises_five_chunks_beside_a_sink_that_follows_them():
    @jax.jit
    def advance(cache, noisy, clean):
        first = cache.frames[:, None, None]
        oldest = jnp.maximum(first - (18 - len(noisy)), 3)
        near = cache.replace_sink(*moved_sink(cache, oldest[:, 0, 0] - 3))
        y, _ = step(near, noisy, sees=lambda q, k: (k < 3) | (k >= oldest))
        committed, kv = step(cache, clean, sees=lambda q, k: k >= first + 3 - 21)
        return y[0], committed[0], cache.push(*kv)

    cache = empty(21, 3)
    for first in range(0, 30, 3):
        noisy, times = OTHER[first : first + 15], range(first, first + 15)
        y, committed, cache = advance(cache, noisy, VIDEO[first : first + 3])
        recent = min(first - 3, 18 - 15)
        past = [*range(3), *range(first - recent, first)] if first else []
        context = rows(np.concatenate([VIDEO[past], noisy]))
        dense.assert_close(y, WAN(rows(noisy), times, context, range(first - len(past), first + 15)))
        seen = dense.frames_seen(first, first + 3, 21, 0)
        dense.assert_close(committed, WAN(rows(VIDEO[seen[-3:]]), seen[-3:], rows(VIDEO[seen]), seen))


def test_magi_gives_each_of_four_noisy_chunks_its_own_range():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 10 * 6 * ROWS, 6, 8), np.float32)
    k, v, chunk_rows = k[:, :, :2], v[:, :, :2], 6 * ROWS
    ranges = np.array([2, 3, 4, 5], np.int32)  # The oldest is in its last quarter.

    @jax.jit
    def advance(cache, ranges, q, k, v):
        def sees(q_frame, k_frame):
            back = q_frame // 6 - k_frame // 6
            return (back >= 0) & (back < ranges[(q_frame - cache.frames[:, None, None]) // 6])

        return cache.attend(q, k, v, sees=sees, backend="xla"), cache.push(
            k[:, :chunk_rows], v[:, :chunk_rows]
        )

    cache = rj.RollingCache.create(1, 2, 8, jnp.float32, frame_rows=ROWS, window=24)
    for done in range(7):
        ranges = np.roll(ranges, done == 5)  # Then the oldest reaches back through the whole cache.
        out, cache = advance(
            cache, ranges, *(x[:, done * chunk_rows :][:, : 4 * chunk_rows] for x in (q, k, v))
        )
        for chunk, reach, got in zip(range(done, done + 4), ranges, np.split(out[0], 4), strict=True):
            seen = slice(max(chunk + 1 - reach, 0) * chunk_rows, (chunk + 1) * chunk_rows)
            dense.assert_close(got, dense.attend(q[0, seen][-chunk_rows:], k[0, seen], v[0, seen]))


@nnx.jit
def rollout_and_gradients(layer, cache, chunks):
    def loss(layer):
        def advance(cache, x):
            y, kv = layer.step(x, cache, rj.nn.frame_positions(2, GRID))
            return cache.push(*kv), y

        last, y = jax.lax.scan(advance, cache, chunks)
        return jnp.square(y).sum(), (y, last)

    gradients, (y, cache) = nnx.grad(loss, has_aux=True)(layer)
    return (y, gradients), cache


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [(AxisType.Explicit, P("data", None, "model")), (AxisType.Auto, P("data", "model"))],
    ids=["heads", "rows on Auto axes"],
)
def test_four_devices_roll_out_as_one_does_with_the_cache_split_by_heads(axis_type, spec):
    def adapted(**options):
        layer = new_layer(backend="xla", **options)
        layer.add_lora(rank=2, rngs=nnx.Rngs(0))
        return layer

    chunks = VIDEO[:16].reshape(4, 2, 2 * ROWS, FEATURES)
    wanted, _ = rollout_and_gradients(adapted(), empty(5, 1, batch=2), chunks)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        sharding = NamedSharding(mesh, spec)
        layer, cache = adapted(sharding=sharding), empty(5, 1, batch=2, sharding=sharding)
        for key in ("q", "k", "v", "out") if len(spec) == 3 else ():
            kernel = getattr(layer, key).kernel
            kernel.set_value(jax.device_put(kernel[...], P("model") if key == "out" else P(None, "model")))
        got, cache = rollout_and_gradients(
            layer, cache.reset(np.ones(2, bool)), jax.device_put(chunks, P(None, *spec[:2]))
        )
    jax.tree.map(dense.assert_close, *jax.device_get((got, wanted)))
    assert {x.sharding.shard_shape(x.shape)[::2] for x in jax.tree.leaves(cache) if x.ndim == 4} == {(1, 1)}


@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)
def test_a_step_takes_an_input_that_is_not_split_with_rows_that_the_devices_do_not_divide(axis_type):
    x, positions = VIDEO[:6].reshape(2, 3 * ROWS, FEATURES), rj.nn.frame_positions(3, GRID)
    mesh = jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        sharding = NamedSharding(mesh, P("data", "model"))
        layer, cache = new_layer(backend="xla", sharding=sharding), empty(5, 0, batch=2, sharding=sharding)
        got = jax.jit(rj.nn.WanAttention.step)(layer, x, cache, positions)[0]
    dense.assert_close(got, [WAN(own, range(3), own, range(3)) for own in x])


def test_project_and_output_around_attention_are_the_layer_and_start_moves_a_step():
    layer = new_layer(backend="xla")
    layer.add_lora(rank=2, rngs=nnx.Rngs(0))
    for change in layer.lora["default"].values():
        change.up.set_value(rows(OTHER[:1]))

    @jax.jit
    def both(layer, frames):
        q, k, v = layer.project(rows(frames)[None])
        q, k = (layer.rope(x, rj.nn.frame_positions(len(frames), GRID), start=1000) for x in (q, k))
        return (layer.output(rj.attention(q, k, v, backend="xla")), (k, v)), step(
            empty(4, 0), frames, layer, start=1000
        )

    jax.tree.map(dense.assert_close, *both(layer, VIDEO[:3]))


def test_kernel_init_reaches_every_projection_of_both_layers():
    options = {"kernel_init": nnx.initializers.constant(3), "rngs": nnx.Rngs(0)}
    wan, span = rj.nn.WanAttention(4, 1, **options), rj.nn.SpanAttention(4, 1, 4, **options)
    for projection in (wan.q, wan.k, wan.v, wan.out, span.qkv, span.out):
        assert (np.asarray(projection.kernel[...]) == 3).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rj.nn.WanAttention(30, 2, rngs=nnx.Rngs(0)), ValueError, "times an even head dim, got 30"),
        (lambda: step(None, VIDEO[:1]), TypeError, "cache must be a RollingCache"),
        (lambda: step(empty(3, 0, batch=2), VIDEO[:1]), ValueError, r"the cache's batch \(2,\)"),
        (lambda: LAYER.load_torch(WAN.weights | {"k_img.weight": 0}), ValueError, "k_img.weight"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_a_soft_cap_and_learned_sinks_reach_a_sequence_and_a_step(monkeypatch):
    sinks, frames = np.float32([1, -2]), VIDEO[:2]
    layer = rj.nn.WanAttention(FEATURES, HEADS, backend="xla", soft_cap=0.7, sinks=[0, 0], rngs=nnx.Rngs(0))
    layer.load_torch({**WAN.weights, "sinks": sinks})
    assert nnx.state(layer, nnx.Param)["sinks"].shape == (HEADS,)
    monkeypatch.setattr(dense, "exact", functools.partial(dense.exact, soft_cap=0.7, sinks=sinks))

    @nnx.jit
    def both(layer):
        whole = layer(rows(frames)[None], None, rj.nn.frame_positions(2, GRID))
        return whole[0], step(empty(3, 0), frames, layer)[0][0]

    for got in both(layer):
        dense.assert_close(got, WAN(rows(frames), range(2), rows(frames), range(2)))


def test_the_precision_reaches_the_projections_and_attention():
    def precisions(precision):
        layer = new_layer(backend="xla", precision=precision)
        traced = jax.jit(lambda x: step(empty(3, 0), x, layer)).trace(VIDEO[:1])
        return set(re.findall(r"precision = \[(\w+)", traced.lower(lowering_platforms=("cuda",)).as_text()))

    assert (precisions("high"), precisions(None)) == ({"HIGH"}, {"HIGHEST"})


def test_rows_that_vectors_hide_as_queries_and_as_keys_are_padding():
    x, real = VIDEO[:6].reshape(1, 12, FEATURES), (np.arange(12) < 9)[None, None, None]
    positions = rj.nn.frame_positions(6, GRID)

    @jax.jit
    def both_passes(x, mask):
        y, pull_back = jax.vjp(lambda layer: layer(x, mask, positions), LAYER)
        return jax.tree.leaves((y, pull_back(x)))

    got = both_passes(np.where(real.reshape(1, 12, 1), x, np.nan), rj.masks.causal(12) & real & real.mT)
    wanted = both_passes(x, rj.masks.causal(12) & rj.masks.documents([9], capacity=12))
    for pair in zip(got, wanted, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4, equal_nan=False)
