"""Attention over 8 CPU devices: `sharding=`, sharded arguments, and the caller's own `shard_map`."""

import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rtcwm_jax as rj
from benchmarks.tpu_compiler import collectives
from pallas_kernels.private_jax import check_varying_axes
from rtcwm_jax.devices import HOPPER, gpu_generation
from rtcwm_jax.reference.dense import exact
from tests.helpers.attention import assert_accurate, both_passes, dense_span, random_inputs

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SMALL = rj.Geometry(frame_rows=2, chunk_frames=2, span_chunks=3)
ROWS = 32
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def on(*spec, types=AUTO):
    types = types if isinstance(types, tuple) else (types,) * 3
    return NamedSharding(jax.make_mesh((2, 2, 2), tuple("abc"), types, devices=jax.devices("cpu")), P(*spec))


def inputs_of(heads=4, kv_heads=None, batch=2, rows=ROWS, seed=0):
    return random_inputs(
        rows, batch=batch, heads=heads, kv_heads=kv_heads, dim=8, dtype=np.float32, seed=seed
    )


def spans(batch=2):
    """Returns a mask with a different caption for each sample, and its dense form."""
    head_rows = np.arange(batch) + 3
    dense = [dense_span(head, 6, 1, 3, geometry=SMALL, capacity=ROWS) for head in head_rows]
    return rj.df_mask(head_rows, 6, 1, 3, geometry=SMALL, capacity=ROWS), np.stack(dense)[:, None]


def run(function, *arguments, **options):
    """Returns the results, and how many collectives of each kind made them."""
    compiled = function.lower(*arguments, **options).compile()
    return compiled(*arguments), Counter(name for name, _ in collectives(compiled))


def assert_split(results, sharding):
    assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in results)


@pytest.mark.parametrize(
    ("spec", "types", "name"),
    [
        pytest.param([tuple("abc")], AUTO, "xla", id="data"),
        pytest.param([None, None, tuple("abc")], EXPLICIT, "xla", id="heads"),
        pytest.param([None, tuple("abc")], AUTO, "xla", id="rows"),
        pytest.param(["a", "c", "b"], (EXPLICIT, AUTO, EXPLICIT), "splash", id="mixed"),
        pytest.param(["c", None, "a"], AUTO, "prefix", id="spare-axis"),
        slow([None, ("c", "a")], EXPLICIT, "prefix", id="rows-prefix"),
        slow(["a", None, ("b", "c")], AUTO, "splash", id="heads-splash"),
        slow(["a", "b", "c"], EXPLICIT, "auto", id="mixed-auto"),
    ],
)
def test_results_are_one_devices_and_only_ulysses_communicates(spec, types, name):
    sharding, inputs = on(*spec, types=types), inputs_of(heads=16, kv_heads=8, batch=8)
    mask, allowed = (None, True) if name == "prefix" else spans(8)
    results, found = run(
        both_passes, *jax.device_put(inputs, sharding), mask, backend=name, sharding=sharding
    )
    assert_accurate(results, *inputs, allowed)
    assert_split(results, sharding)
    assert set(found) == ({"all-to-all"} if spec[1:2] not in ([], [None]) else set())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "spec"),
    [
        slow(6, 6, [None, ("a", "c"), "b"], id="padded"),
        pytest.param(12, 2, [None, ("a", "c"), "b"], id="repeated-and-padded"),
        slow(1, 1, [None, tuple("abc")], id="one-head"),
    ],
)
def test_heads_that_do_not_divide_keep_their_own_masks(heads, kv_heads, spec):
    sharding, inputs = on(*spec, types=EXPLICIT), inputs_of(heads, kv_heads)
    mask = rj.BlockSelection(np.random.default_rng(0).random((2, heads, 2, 2)) < 0.6, 16, 16, ROWS, ROWS)
    placed = jax.device_put(inputs, sharding)
    compiled = both_passes.lower(*placed, mask, backend="xla", sharding=sharding).compile()
    assert_accurate(compiled(*placed, mask), *inputs, np.asarray(mask.to_dense()))
    # XLA may pass pieces of the padded mask around, but nothing larger.
    assert {name for name, size in collectives(compiled) if size > mask.keep.size} == {"all-to-all"}


@pytest.mark.parametrize("types", [EXPLICIT, slow(AUTO)])
def test_rows_that_do_not_divide_are_padded_where_no_mask_sees_it(types):
    inputs = random_inputs(13, 18, batch=2, heads=4, dim=8, dtype=np.float32)
    mask, sharding = rj.masks.causal(13, kv_rows=18), on("a", ("b", "c"), types=types)
    results = both_passes(*inputs, mask, backend="xla", sharding=sharding)
    assert_accurate(results, *inputs, np.asarray(mask.to_dense()))


@pytest.mark.slow
def test_a_rule_for_each_head_and_documents_for_each_sample_are_split_with_them():
    sharding, inputs = on("a", "c", "b", types=EXPLICIT), inputs_of(heads=6)
    mask = rj.masks.from_function(lambda b, h, q, kv: abs(q - kv) <= 2 * h + b, ROWS, batch=2, heads=6)
    mask |= ~rj.masks.documents([[9, 20], [30, 2]], capacity=ROWS)
    results = both_passes(*jax.device_put(inputs, sharding), mask, backend="xla", sharding=sharding)
    assert_accurate(results, *inputs, np.asarray(mask.to_dense()))


@pytest.mark.slow
def test_a_selection_within_split_documents_is_one_devices():
    def select(q, k, lengths):
        within = rj.masks.documents(lengths, capacity=ROWS) & rj.masks.causal(ROWS)
        return (rj.select_blocks(q, k, block_q=4, block_kv=4, within=within) & within).to_dense()

    sharding, (q, k, *_), lengths = (
        on("a", "c", "b", types=EXPLICIT),
        inputs_of(),
        np.array([[9, 20], [30, 2]]),
    )
    placed = *jax.device_put((q, k), sharding), jax.device_put(lengths, sharding.update(spec=P("a")))
    np.testing.assert_array_equal(jax.jit(select)(*placed), jax.jit(select)(q, k, lengths))


def test_segment_ids_may_be_split_by_rows_like_their_tokens():
    ids = np.arange(8) // np.array([[3], [4]])
    dense = jax.jit(lambda ids: rj.masks.documents(segment_ids=ids).to_dense()[:, 0])
    placed = jax.device_put(ids, on("a", "b", types=EXPLICIT))
    np.testing.assert_array_equal(dense(placed), ids[:, :, None] == ids[:, None])


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 1), slow(3, 3)])
def test_a_head_split_takes_arguments_that_are_not_split_and_a_whole_cotangent(heads, kv_heads):
    inputs = inputs_of(heads, kv_heads)
    assert_accurate(both_passes(*inputs, backend="xla", sharding=on(None, None, ("a", "b"))), *inputs)


def test_explicit_axes_work_beside_an_operation_with_custom_partitioning_such_as_cudnn():
    sharding, inputs = on("a", "b", "c", types=EXPLICIT), inputs_of()
    negative = custom_partitioning(lambda x: -x)
    negative.def_partition(partition=None, sharding_rule="... -> ...")
    whole = jax.shard_map(negative, mesh=sharding.mesh, out_specs=sharding.spec)

    @jax.jit
    def attend(q, k, v):
        return rj.attention(whole(-q), k, v, backend="xla", sharding=sharding)

    assert_accurate([attend(*jax.device_put(inputs[:3], sharding))], *inputs)


@pytest.mark.parametrize(
    ("spec", "options"),
    [(["b"], {}), slow([None, "b"], {}), slow([None, None, "b"], {"sinks": np.float32([0, 1, 2, 3])})],
)
def test_vmap_may_split_its_own_axis(spec, options):
    inputs, (mask, allowed) = [inputs_of(seed=seed) for seed in range(2)], spans()
    attend = functools.partial(both_passes, mask=mask, sharding=on(*spec), **options)

    def forward_inside(q, k, v, dout):
        forward = functools.partial(rj.attention, mask=mask, sharding=on(*spec), **options)
        out, pull_back = jax.vjp(jax.vmap(forward, spmd_axis_name="a"), q, k, v)
        return out, *pull_back(dout)

    for mapped in (jax.vmap(attend, spmd_axis_name="a"), forward_inside):
        results = jax.jit(mapped)(*map(np.stack, zip(*inputs, strict=True)))
        for index, own in enumerate(inputs):
            assert_accurate([np.asarray(x)[index] for x in results], *own, allowed, **options)


def test_a_masks_arguments_may_be_split_on_explicit_axes_or_not():
    lengths = jax.device_put(np.array([[3, 4], [5, 0]]), on("a", types=EXPLICIT))

    def dense(lengths):
        span = rj.df_mask(lengths[:, 0], 6, [1, 2], 3, geometry=SMALL, capacity=ROWS)
        return span.to_dense(), rj.run_mask(lengths, np.tri(2, dtype=bool), capacity=ROWS).to_dense()

    with jax.set_mesh(lengths.sharding.mesh):
        got = jax.jit(dense)(lengths)
    np.testing.assert_array_equal(got, dense(np.asarray(lengths)))


def test_the_lse_and_a_traced_scale_are_differentiable_under_checkpoint():
    (q, k, v, dout), (mask, allowed) = inputs_of(), spans()
    dlse = np.where(allowed.any(-1).mT, dout[..., 0], 0)

    @jax.jit
    def gradients(q, k, v, scale):
        options = {"backend": "xla", "return_lse": True, "sharding": on("a", "b", "c")}
        attend = jax.checkpoint(lambda *qkv, scale: rj.attention(*qkv, mask, scale=scale, **options))
        return jax.vjp(lambda q, k, v, scale: attend(q, k, v, scale=scale), q, k, v, scale)[1]((dout, dlse))

    wanted = exact(q, k, v, dout, allowed, -0.3, dlse)[1:4]
    for got, want in zip(gradients(q, k, v, -0.3), (*wanted, (wanted[0] * q).sum() / -0.3), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("name", ["xla", slow("splash")])
def test_a_cache_stays_split_by_heads_while_the_chunks_rows_are_exchanged(name):
    static, proxy, video, (q, *own) = (
        inputs_of(rows=rows, seed=i)[:3] for i, rows in enumerate((7, 6, 4, 4))
    )
    cache = rj.KVCache.create(*static[1:], proxy_chunk_rows=3, static_rows=np.array([7, 2]), geometry=SMALL)
    cache = cache.push_proxy(*proxy[1:]).push_video(*video[1:])
    cache = jax.tree.map(
        lambda x: jax.device_put(x, on("a", None, ("b", "c")) if x.ndim == 4 else on()), cache
    )
    sharding = on("a", "c", "b")
    step = jax.jit(functools.partial(rj.KVCache.attend, backend=name, sharding=sharding))
    out, found = run(step, cache, *jax.device_put((q, *own), sharding))

    k, v = (np.concatenate(parts, 1) for parts in zip(static[1:], proxy[1:], video[1:], own, strict=True))
    hidden = (np.arange(21) >= np.array([[7], [2]])) & (np.arange(21) < 7)
    assert_accurate((out,), q, k, v, q, ~hidden[:, None, None])
    assert found == {"all-to-all": 4}  # There is one each for q, k, v and the output.


@pytest.mark.parametrize("name", ["xla", "splash", "prefix", slow("auto")])
def test_inside_the_callers_shard_map_with_keys_that_every_device_shares(name):
    inputs, (mask, allowed) = inputs_of(kv_heads=1), (None, True) if name == "prefix" else spans()
    queries, keys = P("a", None, "b"), P("a")
    each = jax.shard_map(
        lambda q, k, v, mask: rj.attention(q, k, v, mask, backend=name),
        mesh=on().mesh,
        in_specs=(queries, keys, keys, jax.tree.map(lambda x: P("a") if len(x) > 1 else P(), mask)),
        out_specs=queries,
    )

    @jax.jit
    def passes(q, k, v, dout):
        out, pull_back = jax.vjp(lambda *qkv: each(*qkv, mask), q, k, v)
        return out, *pull_back(dout)

    assert_accurate(passes(*inputs), *inputs, allowed)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the Hopper kernels need jax 0.11.2")
@pytest.mark.skipif(gpu_generation() not in (None, HOPPER), reason="this machine's GPU is not a Hopper")
@pytest.mark.parametrize("name", ["hopper", slow("auto")])
def test_the_hopper_kernels_lower_on_a_mesh(name):
    x = jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.bfloat16, sharding=on("a", "b", "c"))
    traced = both_passes.trace(x, x, x, x, backend=name, sharding=x.sharding)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") >= 2


@pytest.mark.accelerator
def test_ulysses_over_this_machines_accelerators(backend):
    devices = jax.device_count()
    sharding = NamedSharding(jax.make_mesh((devices,), ("rows",)), P(None, "rows"))
    inputs = random_inputs(192 * devices, heads=4)
    assert_accurate(
        both_passes(*jax.device_put(inputs, sharding), backend=backend, sharding=sharding), *inputs
    )


def test_a_split_of_batch_and_heads_is_kept_without_being_asked_for():
    inputs, sharding = inputs_of(), on("a", None, "b", types=EXPLICIT)
    results, found = run(both_passes, *jax.device_put(inputs, sharding), backend="xla")
    assert_accurate(results, *inputs)
    assert_split(results, sharding)
    assert not found

    sharding = on("a", None, "b")
    out = rj.attention(*jax.device_put(inputs[:3], sharding), backend="xla")
    assert_accurate((out,), *inputs)
    assert_split([out], sharding)


def _attend(q, k=None, mask=None):
    k = q if k is None else k
    return rj.attention(q, k, k, mask, backend="xla")


@pytest.mark.parametrize(
    "call",
    [
        lambda q: _attend(jax.device_put(q, on(None, "a"))),
        lambda q: _attend(q, jax.device_put(q, on(None, None, None, "a"))),
        lambda q: _attend(jax.device_put(q, on("a")), jax.device_put(q, on("b"))),
        lambda q: _attend(jax.device_put(q, on("a")), jax.device_put(q, on(None, None, "a"))),
        lambda q: _attend(q, mask=jax.device_put(np.ones((1, 1, ROWS, ROWS), bool), on(None, None, "a"))),
        lambda q: jax.jit(_attend)(jax.device_put(q, on(None, "a", types=EXPLICIT))),
        lambda q: jax.jit(_attend)(jax.device_put(q, on("a"))),
        lambda q: jax.jit(_attend, out_shardings=on("a"))(q),
        lambda q: jax.jit(
            jax.shard_map(_attend, mesh=on().mesh, axis_names={"a"}, in_specs=P("a"), out_specs=P("a"))
        )(q),
        lambda q: jax.vmap(_attend)(jax.device_put(q[:, None], on("a", types=EXPLICIT))),
    ],
    ids=[
        "rows",
        "dim",
        "two-ways",
        "one-axis-twice",
        "mask-rows",
        "explicit-rows",
        "auto-in-jit",
        "late",
        "partly-manual",
        "vmap",
    ],
)
def test_a_call_that_would_gather_raises_and_names_sharding(call):
    with pytest.raises(ValueError, match="sharding=NamedSharding"):
        call(inputs_of()[0])


@pytest.mark.parametrize(
    ("sharding", "error", "message"),
    [
        (lambda: P("a"), TypeError, "sharding must be a NamedSharding"),
        (lambda: on(None, None, None, "a"), ValueError, r"P\(batch, rows, heads\)"),
        (lambda: on(P.UNCONSTRAINED), ValueError, r"P\(batch, rows, heads\)"),
        (lambda: on(("a", "b")), ValueError, "batch 4 ways.*got 2"),
    ],
)
def test_a_sharding_that_does_not_fit_says_what_would(sharding, error, message):
    q, k, v, _ = random_inputs(36, 33, batch=2)
    with pytest.raises(error, match=message):
        rj.attention(q, k, v, sharding=sharding())


def test_the_private_switch_still_turns_off_the_record_of_what_varies():
    def varies(x):
        with check_varying_axes(False):
            assert not jax.typeof(x + x).manual_axis_type.varying
        assert jax.typeof(x + x).manual_axis_type.varying == {"a"}
        return x

    jax.eval_shape(jax.shard_map(varies, mesh=on().mesh, in_specs=P("a"), out_specs=P("a")), np.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize(("types", "name"), [(AUTO, "auto"), (EXPLICIT, "xla")])
def test_grad_of_a_stopped_jvp_under_scan_and_checkpoint(types, name):
    (mask, allowed), sharding = spans(), on("a", "b", "c", types=types)
    inputs, direction = inputs_of()[:3], inputs_of(seed=1)[:3]

    def loss(arrays, direction):
        @jax.checkpoint
        def layer(q, _, k, v):
            return rj.attention(q, k, v, mask, sharding=sharding, backend=name), None

        def network(q, k, v):
            return jax.lax.scan(functools.partial(layer, k=k, v=v), q, length=1)[0]

        out, tangent = jax.jvp(network, arrays, direction)
        return (out * jax.lax.stop_gradient(tangent)).sum(), tangent

    with jax.set_mesh(sharding.mesh):
        gradients, tangent = jax.jit(jax.grad(loss, has_aux=True))(
            *jax.device_put((inputs, direction), sharding)
        )
    above, below = (
        exact(
            *(x + step * dx.astype(float) for x, dx in zip(inputs, direction, strict=True)), tangent, allowed
        )
        for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(tangent, (above[0] - below[0]) / 2e-6, atol=1e-4)
    np.testing.assert_allclose(gradients, above[1:4], atol=2e-4)


@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_no_keys_give_zeros_on_many_devices(types):
    sharding = on("a", "b", types=types)
    q, k, v, dout = inputs_of(heads=3)
    with jax.set_mesh(sharding.mesh):
        results = both_passes(*jax.device_put((q, k[:, :0], v[:, :0], dout), sharding), sharding=sharding)
    np.testing.assert_array_equal(results[:2], np.zeros((2, *q.shape)))


def test_a_span_with_no_room_for_video_gives_the_shard_map_no_empty_argument():
    """XLA's partitioner crashes on one, but only in larger programs such as a sharded H3's `new_prompt`."""
    q = inputs_of(rows=3)[0]

    @jax.jit
    def attend(q, rows):
        return rj.attention(q, q, q, rj.df_mask(rows, 0, 0, 0, geometry=SMALL, capacity=3), sharding=on("a"))

    maps = [line for line in attend.lower(q, 3).as_text().splitlines() if "sdy.manual_computation" in line]
    assert maps and not any("tensor<0x" in line for line in maps)
    np.testing.assert_allclose(attend(q, 3), exact(q, q, q, None)[0], atol=1e-5)
