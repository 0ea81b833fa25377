"""`quantize=True` and `budget=` on the Hopper kernel: on a GPU, in the interpreter, and compiled."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from tests.helpers import gpu_compiler, gpu_interpreter
from tests.helpers.stream_cases import STREAM_CASES, StreamCase, relative_error

on_hopper = pytest.mark.accelerator("hopper")


def marked(marks):
    return lambda test: functools.reduce(lambda test, mark: mark(test), marks, test)


def wan_step(quantize):
    sizes = {"frame_rows": 1560, "window": 21, "quantize": quantize}
    cache = jax.eval_shape(lambda: rj.RollingCache.create(1, 12, 128, jnp.bfloat16, **sizes))
    return cache, *[jax.ShapeDtypeStruct((1, 4680, 12, 128), jnp.bfloat16)] * 3


def assert_no_copy(arguments, budget, **compiler_options):
    """A step's temporaries are smaller than the cache's keys in 16 bits, and a push has next to none."""
    attend = jax.jit(lambda cache, *qkv: cache.attend(*qkv, budget=budget)).lower(*arguments)
    attend = attend.compile(compiler_options)
    push = jax.jit(lambda cache, _, *kv: cache.push(*kv), donate_argnums=0).lower(*arguments).compile()
    assert attend.as_text().count('custom_call_target="mosaic_gpu') == 1
    assert attend.memory_analysis().temp_size_in_bytes < 64e6
    assert push.memory_analysis().temp_size_in_bytes < 16e6


@on_hopper
@pytest.mark.parametrize("name", STREAM_CASES)
def test_the_kernel_agrees_with_xla(name):
    STREAM_CASES[name].check("hopper")


@on_hopper
def test_an_offset_in_the_values_survives_30000_keys():
    case = StreamCase(1560, 22, 1, 21, batch=1, change=lambda q, k, v: (q, k, v + 3))
    arguments = case.arguments()
    out, wanted = (case.step(backend)(*arguments)[0] for backend in ("hopper", "xla"))
    assert relative_error(out, wanted) < 0.005


@on_hopper
@pytest.mark.parametrize("options", [{}, {"budget": 0.25}])
def test_200_repeats_give_the_same_bits(options):
    case = StreamCase(1560, 24, 3, 21, heads=6, kv_heads=6, options=options)
    arguments, step = case.arguments(), case.step("hopper")
    first = step(*arguments)
    assert all(all(map(jnp.array_equal, step(*arguments), first)) for _ in range(200))


@on_hopper
def test_a_kv_cache_with_padded_static_rows_and_a_gradient_of_the_queries():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 700, 2, 128)).astype(jnp.bfloat16)
    k[1, 30:100] = v[1, 30:100] = np.nan

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(backend, q, k, v):
        static, proxy, video, own = zip(*(jnp.split(x, [100, 160, 430], 1) for x in (k, v)), strict=True)
        sizes = {"proxy_chunk_rows": 30, "static_rows": np.array([100, 30]), "geometry": rj.Geometry(90, 3)}
        cache = rj.KVCache.create(*static, **sizes, quantize=True).push_proxy(*proxy).push_video(*video)

        def attend(q):
            return cache.attend(q, *own, backend=backend)

        return attend(q), jax.vjp(attend, q)[1](q)[0]

    for got, wanted in zip(*(both_passes(x, q[:, :270], k, v) for x in ("hopper", "xla")), strict=True):
        assert relative_error(got, wanted) < 0.04


@on_hopper
@pytest.mark.parametrize(("quantize", "budget"), [(True, None), (True, 0.25), (False, 0.25)])
def test_no_copy_of_the_cache_on_a_gpu(quantize, budget):
    assert_no_copy(wan_step(quantize), budget)


@marked(gpu_compiler.marks)
def test_no_copy_of_the_cache_is_compiled_for_an_h100():
    arguments = gpu_compiler.placed_on(gpu_compiler.described_gpu(90), wan_step(True))
    # On a real card the blocks' scores go to cuBLAS, whose workspace counts too.
    assert_no_copy(arguments, 0.25, xla_gpu_enable_triton_gemm=False, xla_gpu_autotune_level=0)


@marked(gpu_interpreter.marks)
@pytest.mark.parametrize("name", ["8_bit_budget", "8_bit_own_v_scales"])
def test_the_interpreted_kernel_agrees_with_xla(name):
    case = dataclasses.replace(STREAM_CASES[name], frame_rows=150, batch=1, heads=2)
    arguments = case.arguments()
    with gpu_interpreter.interpreted(detect_races=False):
        case.check("hopper", arguments)
