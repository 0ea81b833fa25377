"""The Hopper kernels at the real size, compiled for an H100 on any machine."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from tests.helpers.attention import REAL_SPAN, both_passes
from tests.helpers.gpu_compiler import described_gpu, marks, placed_on

pytestmark = marks

# Registers are tuned for the pinned JAX. A later one may spill a few scalars (0.12.1 spills one), but no
# accumulator, which is 128 bytes a thread or more.
SPILLED_BYTES = 0 if jax.__version__ == "0.11.2" else 32


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


@pytest.fixture
def compile_cleanly(monkeypatch, capfd):
    """Compiles a call with `backend="auto"`, and checks its kernels and what ptxas said of them."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    h100 = described_gpu(90)

    def run(function, *arguments, kernels, spilled_bytes=SPILLED_BYTES):
        placed = placed_on(h100, arguments)
        compiled = jax.jit(function).lower(*placed).compile()
        assert compiled.as_text().count('custom_call_target="mosaic_gpu') == kernels
        said = "".join(capfd.readouterr())
        spills = [int(count) for count in re.findall(r"stack frame, (\d+) bytes spill stores", said)]
        assert len(spills) == kernels and max(spills) <= spilled_bytes, said
        assert "serialized" not in said and "wait is injected" not in said, said
        return compiled.memory_analysis().temp_size_in_bytes / 2**30

    return run


@pytest.mark.parametrize(("capacity", "dim"), [(None, 128), (36224, 128), (36224, 64)])
def test_the_real_span_needs_no_padded_copy(compile_cleanly, capacity, dim):
    x = shaped(1, capacity or 36215, 56, dim)
    assert (
        compile_cleanly(both_passes, x, x, x, x, rj.df_mask(*REAL_SPAN, capacity=capacity), kernels=3) < 1.6
    )


def test_reproducible_selection_at_head_dim_64(compile_cleanly):
    q, kv = shaped(1, 32760, 12, 64), shaped(1, 32760, 4, 64)
    mask = rj.BlockSelection(np.ones((1, 12, 256, 512), bool), 128, 64, 32760, 32760)
    assert (
        compile_cleanly(functools.partial(both_passes, reproducible=True), q, kv, kv, q, mask, kernels=3)
        < 0.2
    )


def test_masked_prefill_at_head_dim_64(compile_cleanly):
    q, kv = shaped(4, 4096, 32, 64), shaped(4, 4096, 8, 64)
    mask = jax.ShapeDtypeStruct((4, 1, 4096, 4096), bool)
    # Grouped heads with per-sample tables need a few more scalars than the backward has registers for.
    assert compile_cleanly(both_passes, q, kv, kv, q, mask, kernels=3, spilled_bytes=32) < 0.3


@pytest.mark.parametrize(("batch", "sums_gib"), [(1, 1), (2, 0)])
def test_gqa_head_sets_take_a_gib_at_most(compile_cleanly, batch, sums_gib):
    q, kv = shaped(batch, 32768, 32, 128), shaped(batch, 32768, 4, 128)
    causal = functools.partial(both_passes, is_causal=True)
    taken = compile_cleanly(causal, q, kv, kv, q, None, kernels=3, spilled_bytes=32)
    assert sums_gib < taken < sums_gib + 0.8 * batch


def test_a_traced_mask_chooses_its_head_sets_without_copying_dq(compile_cleanly):
    def attend(q, kv, ids):
        return both_passes(q, kv, kv, q, rj.masks.documents(segment_ids=ids), is_causal=True)

    q, kv, ids = shaped(1, 16384, 32, 128), shaped(1, 16384, 4, 128), np.zeros((1, 16384), np.int32)
    assert 0.75 < compile_cleanly(attend, q, kv, ids, kernels=4, spilled_bytes=32) < 1.1


@pytest.mark.parametrize(("q_rows", "kv_rows"), [(16000, 77), (512, 512)])
def test_few_keys(compile_cleanly, q_rows, kv_rows):
    q, kv = shaped(2, q_rows, 16, 128), shaped(2, kv_rows, 16, 128)
    assert compile_cleanly(rj.attention, q, kv, kv, kernels=1) < 0.01


def test_a_streaming_step_reads_the_cache_in_place(compile_cleanly):
    static, chunk = shaped(1, 3995, 56, 128), shaped(1, 5040, 56, 128)
    cache = jax.eval_shape(functools.partial(rj.KVCache.create, proxy_chunk_rows=330), static, static)
    assert compile_cleanly(rj.KVCache.attend, cache, chunk, chunk, chunk, kernels=1) < 0.2


def test_a_scanned_step_of_distillation_runs_each_kernel_once(compile_cleanly):
    def network(x, weights):
        return jax.lax.scan(lambda x, w: (x + rj.attention(x @ w, x, x), None), x, weights)[0]

    def loss(weights, x):
        out, slope = jax.jvp(functools.partial(network, weights=weights), (x,), (x,))
        return (out * jax.lax.stop_gradient(slope)).sum()

    # The kernels are the forward, the tangent, the backward and the rounding of dq.
    compile_cleanly(jax.grad(loss), shaped(4, 128, 128), shaped(1, 8192, 8, 128), kernels=4, spilled_bytes=64)


def test_a_boolean_mask_made_in_the_same_program_is_never_stored(compile_cleanly):
    def attend(x, ids):
        return rj.attention(x, x, x, (ids[:, None] == ids)[None, None])

    rows = 16384
    taken = compile_cleanly(attend, shaped(1, rows, 2, 128), np.zeros(rows, np.int32), kernels=1)
    assert taken < rows**2 / 2**30 / 2
