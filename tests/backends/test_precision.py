"""float32 at the default precision, and small float16 cotangents, on the GPU kernels or their stand-in."""

import functools
import re

import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.backends import registry
from rtcwm_jax.reference.dense import exact
from tests.helpers import cases, gpu_compiler, gpu_interpreter, hard_cases
from tests.helpers.attention import assert_accurate, both_passes, dense_causal, dense_runs, random_inputs
from tests.helpers.tf32 import DenseKernels, assert_as_accurate_as_tf32, assert_within_bound, tf32_baseline

ROWS, REAL = 96, 90
SIZES = {"batch": 2, "heads": 4, "kv_heads": 2, "dim": 16}
INPUTS = random_inputs(ROWS, dtype=np.float32, **SIZES)
MASK = rj.run_mask([60, REAL - 60], np.tri(2, dtype=bool), capacity=ROWS)
ALLOWED = dense_runs([60, REAL - 60], [60, REAL - 60], np.tri(2), ROWS, ROWS)
NO_DLSE = np.zeros(INPUTS[0].shape[:3], np.float32)
DENSE = DenseKernels()


@pytest.fixture(
    params=[
        pytest.param("dense", marks=pytest.mark.skipif(jax.default_backend() != "cpu", reason="a stand-in")),
        *(pytest.param(name, marks=pytest.mark.accelerator(name)) for name in ("hopper", "ampere")),
    ]
)
def kernels(request, monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, "dense", DENSE)
    return request.param


@functools.partial(jax.jit, static_argnames="backend")
def passes(q, k, v, dout, dlse=NO_DLSE, scale=0.25, *, backend):
    """Returns what `exact` does. Most tests share this one program."""
    options = {"scale": scale, "return_lse": True, "precision": "default", "backend": backend}
    (out, lse), pull_back = jax.vjp(functools.partial(rj.attention, mask=MASK, **options), q, k, v)
    return out, *pull_back((dout, dlse)), lse


def run(backend, *inputs, dlse=NO_DLSE, scale=0.25):
    return [np.asarray(x) for x in passes(*inputs, dlse, np.float32(scale), backend=backend)]


def is_from_float16(gradient):
    """The kernels' dk and dv have 11 bits, and `xla`'s have 24."""
    return not (np.asarray(gradient).view(np.uint32) & 0x1FFF).any()


def check(backend, *inputs, scale=0.25):
    """Checks the bound, and returns whether the kernels made the gradients."""
    results = run(backend, *inputs, scale=scale)
    assert_as_accurate_as_tf32(results, *inputs, ALLOWED, scale)
    return is_from_float16(results[3])


def times(factors, inputs=INPUTS):
    return [(x * factor).astype(np.float32) for x, factor in zip(inputs, factors, strict=True)]


@pytest.mark.parametrize(
    ("factors", "scale"),
    [
        ((1, 1, 1, 1), 0.25),
        ((1e20, 1e-20, 1, 1), 0.25),
        ((1e-20, 1e20, 1e-10, 1), -0.25),
        ((1e-20, 1e-20, 1e20, 1), 0.25),
        ((1e-3, 1e-2, 1, 1), 0.25),
        ((1e10, 1e10, 1, 1), 1e-20),
        ((8, 8, 1, 1), 0.25),
        ((1, 1, 1e20, 1e-20), 0.25),
        ((1, 1, 1e-20, 1e20), 0.25),
        ((1, 1, 1e-20, 1e-7), 0.25),
        ((1, 1, 1e36, 1e-30), 0.25),
        ((0, 1, 1, 1), 0.25),
        ((1, 0, 1, 1), 0.25),
        ((1, 1, 0, 1e-20), 0.25),
        ((1, 1, 1, 0), 0.25),
    ],
    ids=str,
)
def test_inputs_of_any_size_run_on_the_kernels(kernels, factors, scale):
    assert check(kernels, *times(factors), scale=scale)


def test_padding_and_other_heads_and_samples_change_no_bit(kernels):
    def factor(heads, size):
        x = np.full((2, ROWS, heads, 1), size)
        x[0, :, : heads // 2] = 1
        x[:, REAL:] = np.resize([np.nan, np.inf, 1e37], (ROWS - REAL, 1, 1))
        return x

    before = run(kernels, *INPUTS)
    after = run(kernels, *times(map(factor, (4, 2, 2, 4), (1e-12, 1e13, 1e15, 1e-20))))
    for index in (0, 2, 3, 4):  # The order of dq's additions varies on a GPU.
        heads = before[index].shape[2] // 2
        np.testing.assert_array_equal(after[index][0, :, :heads], before[index][0, :, :heads])
    assert_within_bound("dq", after[1][0, :, :2], before[1][0, :, :2], before[1][0, :, :2])


@pytest.mark.parametrize("size", [30, 1e3, 1e5, 1e9, 1e18])
@pytest.mark.parametrize("which", ["q", "k", "v", "qkv", "offset"])
def test_far_larger_later_tokens_leave_earlier_ones_accurate(kernels, which, size):
    """The loss is on the earlier tokens alone, so that they also have the largest gradients."""
    q, k, v, dout = (x.copy() for x in INPUTS)
    dout[:, 60:] = 0
    earlier = [x[:, :60].copy() for x in (q, k, v, dout)]
    for name, x in zip("qkv", (q, k, v), strict=True):
        x[:, 60:] *= size if name in which else 1
    k[:, 60:] += size if which == "offset" else 0
    assert_as_accurate_as_tf32([x[:, :60] for x in run(kernels, q, k, v, dout)], *earlier, scale=0.25)


@pytest.mark.parametrize(("size", "fits"), [(1e-3, True), (1e-6, False), (1e-12, False)])
def test_a_small_channel_of_v_may_have_a_large_cotangent(kernels, size, fits):
    channel = np.where(np.arange(16) == 0, size, 1)
    inputs = times((1, 1, channel, 1 / channel))
    assert check(kernels, *inputs) == fits
    out, wanted = run(kernels, *inputs)[0][..., 0], exact(*inputs, ALLOWED, 0.25)[0][..., 0]
    np.testing.assert_allclose(out, wanted, rtol=0, atol=2**-8 * abs(wanted).max())


def test_queries_that_see_no_key_change_no_bit(kernels):
    mask = rj.masks.causal(ROWS) & (np.arange(ROWS) >= 20)[None, None, None]
    before, after = (
        both_passes(*times((factor, 1, 1, 1)), mask, backend=kernels, precision="default")
        for factor in (1, np.where(np.arange(ROWS) < 20, 1e9, 1)[:, None, None])
    )
    for index in (0, 2, 3):
        np.testing.assert_array_equal(after[index], before[index])
    assert is_from_float16(after[3])


def test_keys_with_a_large_offset_keep_their_bits_and_the_true_lse(kernels):
    q, k, v, dout = INPUTS
    inputs, dlse = (q, k + 100 * k[:, :1], v, dout), dout[..., 0]
    *results, lse = run(kernels, *inputs, dlse=dlse)
    *wanted, true_lse = exact(*inputs, ALLOWED, 0.25, dlse)
    assert is_from_float16(results[3])
    np.testing.assert_allclose(lse, true_lse, rtol=0, atol=2**-8)
    for got, want in zip(
        [*results, run(kernels, *inputs)[1]], [*wanted, exact(*inputs, ALLOWED, 0.25)[1]], strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=0, atol=2**-9 * abs(want).max())


@pytest.mark.parametrize(("of_out", "of_lse"), [(0, 1e-20), (1e-20, 1e20), (1, 1e4)])
def test_the_lse_may_have_the_larger_cotangent(kernels, of_out, of_lse):
    inputs, dlse = times((1, 1, 1, of_out)), INPUTS[3][..., 0] * np.float32(of_lse)
    for got, want in zip(
        run(kernels, *inputs, dlse=dlse)[:4], exact(*inputs, ALLOWED, 0.25, dlse), strict=False
    ):
        np.testing.assert_allclose(got, want, rtol=0, atol=2**-9 * abs(want).max())


def test_logits_too_large_for_the_kernels_run_on_xla(kernels):
    q, k, v, dout = INPUTS
    assert not check(kernels, 1e4 * q, 1e4 * k, v, dout)
    # The offset alone makes these large, and the LSE then has no bits left for the sum.
    inputs = q, np.broadcast_to(1e5 * k[:, :1], k.shape), v, dout
    dv = exact(*inputs, ALLOWED, 0.25)[3]
    np.testing.assert_allclose(run(kernels, *inputs)[3], dv, rtol=0, atol=2**-9 * abs(dv).max())


@pytest.mark.slow
def test_gradients_that_overflow_float16_run_on_xla(kernels):
    q, k, v, dout = random_inputs(20_000, 2, heads=1, dim=16, dtype=np.float32)
    inputs = 0 * q + 4 * k[:, :1], k, v, np.full_like(dout, 0.99)
    assert_as_accurate_as_tf32(both_passes(*inputs, backend=kernels, precision="default"), *inputs)


@pytest.mark.slow
def test_one_query_on_many_keys(kernels):
    inputs = random_inputs(1, 2**17, heads=1, dim=16, dtype=np.float32)
    results = both_passes(*inputs, backend=kernels, precision="default")
    # XLA makes no matmul of a single query, so on a GPU `jax.nn` would not show what TF32 costs.
    with jax.default_device(jax.devices("cpu")[0]):
        assert_as_accurate_as_tf32(results, *inputs, simulated=True)
    assert is_from_float16(results[3])


def test_a_caches_stale_rows_change_no_bit(kernels):
    q, k, v, _ = random_inputs(8, 32, dtype=np.float32, **SIZES)

    @jax.jit
    def step(k, v):
        cache = rj.RollingCache.create(2, 2, 16, q.dtype, frame_rows=8, window=3).push(k[:, :24], v[:, :24])
        return cache.attend(q, k[:, 24:], v[:, 24:], precision="default", backend=kernels)

    out, stale = step(k + 9, v), np.where(np.arange(32) < 8, np.float32(1e30), 1)[None, :, None, None]
    assert_as_accurate_as_tf32([out], q, k[:, 8:] + 9, v[:, 8:], q)
    np.testing.assert_array_equal(step((k + 9) * stale, v * stale), out)


@functools.partial(jax.jit, static_argnames="backend")
def tangents(point, direction, backend):
    options = {"mask": MASK, "return_lse": True, "precision": "default", "backend": backend}
    return jax.jvp(functools.partial(rj.attention, **options), point, direction)


@jax.jit
def usual_tangent(point, direction):
    return jax.jvp(functools.partial(tf32_baseline, allowed=ALLOWED[None, None]), point, direction)


@pytest.mark.parametrize(
    ("factors", "direction_factors"),
    [
        ((1, 1, 1), (1, 1, 1)),
        ((1e20, 1e-20, 1e-10), (1e10, 1e-30, 1e-20)),
        ((1e-9, 1e-9, 1e20), (1, 1, 0)),
        ((1, 1, 1), (1e-20, 0, 0)),
        ((1, 1, 1), (0, 0, 1e20)),
        ((1, 1, 1), (1e-10, 1e-10, 1e10)),
    ],
    ids=str,
)
def test_tangents_of_any_size(kernels, factors, direction_factors):
    point = times(factors, (INPUTS[0], INPUTS[1] + 9 * INPUTS[1][:, :1], INPUTS[2]))
    direction = times(direction_factors, random_inputs(ROWS, dtype=np.float32, seed=1, **SIZES)[:3])
    (out, lse), (dout, dlse) = tangents(point, direction, kernels)
    with jax.default_device(jax.devices("cpu")[0]):
        (true_out, true_lse), (true_dout, true_dlse) = jax.device_get(tangents(point, direction, "xla"))
    usual = usual_tangent(point, direction)
    assert_within_bound("out", out, true_out, usual[0])
    assert_within_bound("tangent", dout, true_dout, usual[1])
    np.testing.assert_allclose(lse, true_lse, rtol=0, atol=2**-5)
    np.testing.assert_allclose(dlse, true_dlse, rtol=0, atol=2**-7 * abs(true_dlse).max())


def check_in_float32(case, backend):
    """Runs a 16-bit case with noise in float32's other bits."""
    rng = np.random.default_rng(0)
    inputs = times(
        [1 + 2**-8 * rng.standard_normal(x.shape) for x in case.inputs],
        [x.astype(float) for x in case.inputs],
    )
    results = both_passes(*inputs, case.mask, backend=backend, precision="default", **case.options)
    assert_as_accurate_as_tf32(results, *inputs, case.allowed, case.options.get("scale"))
    return is_from_float16(results[3])


ON_A_CPU = [cases.peaked_rows, cases.offset_channels, cases.selection_128x64]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(make, marks=() if make in ON_A_CPU else pytest.mark.accelerator)
        for make in cases.CASES + hard_cases.LONG_KV + hard_cases.ODD_SHAPES
    ],
)
def test_each_kind_of_call(kernels, make):
    assert check_in_float32(make(), kernels) or make in hard_cases.LONG_KV


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "cap"), [(3, 5.0), (10, 30.0)])
def test_a_soft_cap_with_offsets_in_keys_and_values(kernels, offset, cap):
    q, k, v, dout = random_inputs(256, dtype=np.float32)
    inputs = q, k + offset * k[:, :1], v + offset * v[:, :1], dout
    options = {"mask": rj.run_mask([250], [[True]], capacity=256), "soft_cap": cap, "precision": "default"}
    results = both_passes(*inputs, **options, backend=kernels)
    assert_as_accurate_as_tf32(results, *inputs, dense_runs([250], [250], [[1]], 256, 256), soft_cap=cap)
    assert is_from_float16(results[3])

    def tangent(backend, precision):
        attend = functools.partial(rj.attention, **options | {"precision": precision}, backend=backend)
        return jax.jit(lambda *point: jax.jvp(attend, point, (dout, q, dout)))(*inputs[:3])

    # A backend with no tangent kernel passes the work to `xla`, which has TF32's own error.
    oracle = tangent("xla", "highest" if registry.BACKENDS[kernels].has_tangent else "default")
    for got, want in zip(tangent(kernels, "default"), oracle, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=2**-7 * abs(want).max())


@pytest.mark.parametrize(("of_v", "of_dout"), [(1, 2**-14), (1, 1e-6), (2e3, 1e-3)])
def test_small_float16_cotangents(kernels, of_v, of_dout):
    q, k, v, dout = random_inputs(256, dtype=np.float32)
    inputs = [x.astype(np.float16) for x in (q / 8, 8 * k, of_v * v, of_dout * dout)]
    assert_accurate(both_passes(*inputs, backend=kernels), *inputs)


def test_small_float16_cotangents_keep_their_bits_past_a_sink(kernels):
    q, k, v, dout = random_inputs(256, dim=16, dtype=np.float32)
    inputs, sinks = [x.astype(np.float16) for x in (q, k, 2e3 * v, 2e-7 * dout)], np.float32([8, 9])
    wanted = exact(*inputs, sinks=sinks)
    for backend in (kernels, "xla"):
        for got, want in zip(both_passes(*inputs, sinks=sinks, backend=backend), wanted, strict=False):
            assert got.dtype == np.float16
            np.testing.assert_allclose(got, want, rtol=0, atol=2**-9 * abs(want).max() + 2**-24)


@pytest.mark.gpu_interpreter
@gpu_interpreter.marks[1]
@gpu_interpreter.marks[2]
@pytest.mark.parametrize("backend", ["hopper", "ampere"])
def test_the_interpreted_kernels(backend):
    inputs = times((1e12, 1e-12, 1e-9, 1e-20), random_inputs(130, heads=1, dtype=np.float32))
    with gpu_interpreter.interpreted(detect_races=False):
        results = both_passes(*inputs, backend=backend, is_causal=True)
    assert_as_accurate_as_tf32(results, *inputs, dense_causal(130, 130))
    assert is_from_float16(results[3])


@gpu_compiler.marks[0]
@gpu_compiler.marks[1]
@gpu_compiler.marks[2]
def test_an_h100_narrows_q_once_for_both_passes_over_a_cache():
    def both(q, k, v):
        cache = rj.RollingCache.create(1, 2, 128, q.dtype, frame_rows=200, window=3)
        out, pull_back = jax.vjp(cache.attend, q, k, v)
        return out, pull_back(out)

    x = jax.ShapeDtypeStruct((1, 200, 2, 128), np.float32)
    compiled = (
        jax.jit(both).lower(*gpu_compiler.placed_on(gpu_compiler.described_gpu(90), (x, x, x))).compile()
    )
    calls = re.findall(r'custom-call\((%[\w.-]+),.*custom_call_target="mosaic_gpu', compiled.as_text())
    assert len(calls) == 4 and calls[0] == calls[1] == calls[2], "both passes read one float16 q"


@gpu_compiler.marks[0]
@gpu_compiler.marks[1]
@gpu_compiler.marks[2]
def test_constant_tables_in_the_fallback_leave_the_kernels_whole():
    case = cases.selection_or_rule_in_a_span()
    arguments = *(x.astype(np.float32) for x in case.inputs), case.mask
    lowered = both_passes.lower(*gpu_compiler.placed_on(gpu_compiler.described_gpu(90), arguments))
    assert lowered.as_text("hlo").count("API_VERSION_TYPED_FFI") == 3


@pytest.mark.accelerator
@pytest.mark.skipif(jax.default_backend() != "tpu", reason="needs a TPU")
@pytest.mark.parametrize("make", ON_A_CPU)
def test_a_tpu_is_as_accurate_as_its_default_matmuls(make):
    check_in_float32(make(), "splash")
