"""Compiling for an NVIDIA GPU that this machine does not have."""

import importlib.util
import shutil

import jax
import pytest
from jax.experimental import topologies

marks = [
    pytest.mark.gpu_compiler,
    pytest.mark.skipif(
        not (
            importlib.util.find_spec("jax_cuda13_plugin") and shutil.which("ptxas") and shutil.which("nvlink")
        ),
        reason="needs JAX's CUDA 13 plugin, ptxas and nvlink",
    ),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="on a GPU the other tests run these kernels"),
]

# These are an H100's sizes. XLA divides by several of them, so none can be left out.
_SIZES = """
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.7
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    block_dim_limit_x: 2147483647 registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 device_memory_size: 80000000000 memory_bandwidth: 3000000000000
"""
# One CTA may have this much, by the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def described_gpu(sm, name="gpu"):
    """Returns a device of compute capability `sm` / 10. One process can compile for only one such."""
    extension = "feature_extension: ACCELERATED_FEATURES" * (sm >= 100)
    config = f"""platform_name: "CUDA" device_description_str: "{name}" gpu_device_info {{
        cuda_compute_capability {{ major: {sm // 10} minor: {sm % 10} {extension} }}
        shared_memory_per_block_optin: {SHARED_KIB[sm] * 1024} {_SIZES}
    }}"""
    (device,) = topologies.get_topology_desc(name, "cuda", target_config=config, topology="1x1x1").devices
    return device


def placed_on(device, arguments):
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([device], "x"), jax.sharding.PartitionSpec())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
