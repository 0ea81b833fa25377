"""The Ampere kernels at the real size, compiled for each chip on any machine."""

import functools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from tests.helpers.attention import REAL_SPAN, both_passes
from tests.helpers.gpu_compiler import SHARED_KIB, described_gpu, marks, placed_on

pytestmark = marks

CHIPS = {
    80: "NVIDIA A100-SXM4-80GB",
    86: "NVIDIA A10G",
    89: "NVIDIA L4",
    100: "NVIDIA B200",
    120: "NVIDIA GeForce RTX 5090",
}
# Scalars and addresses may spill. An accumulator, which is 128 bytes a thread or more, may not.
SPILLED_BYTES = 120


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def real_span():
    x = shaped(1, 36224, 56, 128)
    return (
        functools.partial(both_passes, backend="ampere"),
        x,
        x,
        x,
        x,
        rj.df_mask(*REAL_SPAN, capacity=36224),
    )


def reproducible_selection():
    q, kv = (shaped(1, 32760, heads, 128, dtype=jnp.float16) for heads in (12, 4))
    mask = rj.BlockSelection(np.ones((1, 12, 256, 512), bool), 128, 64, 32760, 32760)
    return functools.partial(both_passes, reproducible=True), q, kv, kv, q, mask


def streaming_step():
    static, chunk = shaped(1, 3995, 56, 128), shaped(1, 5040, 56, 128)
    cache = jax.eval_shape(functools.partial(rj.KVCache.create, proxy_chunk_rows=330), static, static)
    return rj.KVCache.attend, cache, chunk, chunk, chunk


def lower(sm, make):
    """Compiling checks shared memory only against a GPU that the host has."""
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    function, *arguments = make()
    with artificial_shared_memory_limit(SHARED_KIB[sm] * 1024):
        return jax.jit(function).lower(*placed_on(described_gpu(sm, CHIPS[sm]), arguments))


def compile_here(sm, make):
    # Mosaic GPU learns of an Ampere or Ada from us, and of a Blackwell only as the default device.
    with jax.default_device(described_gpu(sm, CHIPS[sm]) if sm >= 100 else None):
        lowered = lower(sm, make)
    compiled = lowered.compile()
    kernels = compiled.as_text().count('custom_call_target="mosaic_gpu')
    return kernels, compiled.memory_analysis().temp_size_in_bytes / 2**30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "make", "kernels", "gib"),
    [*((sm, real_span, 2, 1.6) for sm in CHIPS), (80, streaming_step, 1, 0.05)],
)
def test_the_real_size_compiles_within_each_chips_limits(monkeypatch, capfd, sm, make, kernels, gib):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        found, temporaries = process.submit(compile_here, sm, make).result()
    said = "".join(capfd.readouterr())
    assert found == len(re.findall(rf"entry function 'mma_attention\w+' for 'sm_{sm}a?'", said)) == kernels, (
        said
    )
    spills = [int(count) for count in re.findall(r"stack frame, (\d+) bytes spill stores", said)]
    assert max(spills) <= SPILLED_BYTES, said
    # On an RTX 50, a TMA load would become a call into the driver.
    assert ("cp.async.bulk" in said) == ("fence.proxy.async.shared::cta" in said) == (sm == 100)
    assert "barrier.sync 0" in said and "bar.arrive" not in said
    assert temporaries < gib  # No array is padded or joined in a copy.


def test_the_reproducible_passes_fit_the_smallest_shared_memory():
    assert lower(89, reproducible_selection).as_text().count("@mosaic_gpu") == 3


def test_an_a100s_backward_would_not_fit_there(monkeypatch):
    monkeypatch.setitem(SHARED_KIB, 80, SHARED_KIB[89])
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        lower(80, real_span)


def test_a_mesh_of_older_gpus_must_hold_the_default_device():
    device = described_gpu(89, CHIPS[89])
    x = placed_on(device, shaped(1, 128, 1, 64))
    with jax.set_mesh(x.sharding.mesh):
        traced = jax.jit(rj.attention).trace(x, x, x)
        with pytest.raises(NotImplementedError, match=r"Compile under `jax\.default_device`"):
            traced.lower()
        with jax.default_device(device):
            assert "@mosaic_gpu" in traced.lower().as_text()


@pytest.mark.parametrize(("sm", "name"), [(120, CHIPS[120]), (90, "NVIDIA H100 PCIe")])
def test_a_newer_gpu_beside_an_older_default_one(sm, name):
    x = placed_on(described_gpu(sm, name), shaped(1, 128, 1, 64))
    with jax.default_device(described_gpu(86, CHIPS[86])):
        assert "@mosaic_gpu" in jax.jit(rj.attention).lower(x, x, x).as_text()
