"""Real sizes through the TPU compiler, which runs on a CPU. It checks legality and memory, not values."""

import importlib.util
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from benchmarks.jax_programs import with_backward
from benchmarks.sizes import REAL
from benchmarks.tpu_compiler import GENERATIONS, KERNELS, collectives, compile_on, compile_span, tpu_mesh

pytestmark = [
    pytest.mark.tpu_compiler,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu, from the `tpu` extra"),
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="libtpu loads in one process at a time"),
]
MOST_TEMPORARIES = 3e9


def generations(*quick):
    """Parametrizes over every TPU generation. Those not named are slow."""
    params = [
        pytest.param(topology, id=name, marks=() if name in quick else pytest.mark.slow)
        for name, topology in GENERATIONS.items()
    ]
    return pytest.mark.parametrize("topology", params)


def assert_fits(compiled, kernels=KERNELS):
    calls = [line for line in compiled.as_text().splitlines() if " custom-call(" in line]
    for kernel in kernels:
        assert any(f"%splash_mha_{kernel}_" in line and '"tpu_custom_call"' in line for line in calls), kernel
    assert compiled.memory_analysis().temp_size_in_bytes <= MOST_TEMPORARIES


def compile_passes(topology, attend, mask, rows, heads, kv_heads=None, batch=1, dim=128, dtype=jnp.bfloat16):
    q, k = (jax.ShapeDtypeStruct((batch, rows, count, dim), dtype) for count in (heads, kv_heads or heads))
    return compile_on(tpu_mesh(topology), with_backward(attend), q, k, k, q, mask)


@generations("v5e", "v5p", "v6e")
def test_the_real_span_on_one_chip(topology):
    assert_fits(compile_span(tpu_mesh(topology)))


@generations("v5e")
def test_the_real_span_on_two_by_two_chips(topology):
    compiled = compile_span(tpu_mesh(topology, (1, 2, 2)))
    assert_fits(compiled)
    assert {name for name, _ in collectives(compiled)} == {"all-to-all"}


@generations("v5e")
def test_the_benchmarks_block_selection(topology):
    rows, heads = REAL.self_forcing_blocks * REAL.self_forcing_block_rows, REAL.self_forcing_heads
    mask = rj.BlockSelection(np.ones((1, heads, -(-rows // 128), -(-rows // 64)), bool), 128, 64, rows, rows)
    assert_fits(compile_passes(topology, rj.attention, mask, rows, heads))


@generations("v5p")
def test_the_benchmarks_prefill(topology):
    rows, heads = REAL.prefill_rows, (REAL.prefill_heads, REAL.prefill_kv_heads)
    mask = jax.ShapeDtypeStruct((4, 1, rows, rows), bool)
    assert_fits(compile_passes(topology, rj.compat.attn_prefill, mask, rows, *heads, batch=4))


@pytest.mark.slow
def test_a_streaming_step():
    def step(static, proxy, chunk):
        cache = rj.KVCache.create(static, static, proxy_chunk_rows=330).push_proxy(proxy, proxy)
        return cache.attend(chunk, chunk, chunk)

    arrays = (jax.ShapeDtypeStruct((1, rows, REAL.heads, 128), jnp.bfloat16) for rows in (3995, 330, 5040))
    assert_fits(compile_on(tpu_mesh(GENERATIONS["v5e"]), step, *arrays), ["fwd"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "dim", "dtype"),
    [
        (1, 8, "bfloat16"),
        (2100, 80, "float16"),
        (2100, 128, "bfloat16"),
        (2100, 256, "float32"),
        (2100, 256, "bfloat16"),
        (2100, 512, "bfloat16"),
        (2100, 512, "float32"),
    ],
)
def test_other_dims_and_dtypes_fit_the_smallest_vector_memory(rows, dim, dtype):
    def attend(q, k, v, _):
        return rj.attention(q, k, v, is_causal=True)

    assert_fits(compile_passes("v4:2x2x1", attend, None, rows, 2, dim=dim, dtype=jnp.dtype(dtype)))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "block", "heads", "kv_heads"), [(32768, 64, 2, 1), (4000, 128, 64, 64)])
def test_one_large_table_or_many_narrow_ones_fit_the_scalar_memory(rows, block, heads, kv_heads):
    tiles = -(-rows // block)
    mask = rj.BlockSelection(np.ones((1, heads, tiles, tiles), bool), block, block, rows, rows)
    assert_fits(compile_passes(GENERATIONS["v5e"], rj.attention, mask, rows, heads, kv_heads))
