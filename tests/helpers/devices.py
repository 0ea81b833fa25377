"""Which GPUs run which kernels, and arrays on GPUs that this machine does not have."""

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from rtcwm_jax import devices

# A GPU that has TMA also runs the instructions of an A100, as "ampere_sm80".
GPU_KERNELS = {
    "hopper": [devices.HOPPER],
    "ampere": range(devices.AMPERE, 100),
    "ampere_sm80": range(devices.HOPPER, devices.SMALL_BLACKWELL),
}


def mesh_of(kind):
    return AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, None, "gpu"))


def shaped(kind=None, rows=8, dtype=jnp.bfloat16):
    sharding = kind and NamedSharding(mesh_of(kind), jax.P())
    return jax.ShapeDtypeStruct((2, rows, 4, 16), dtype, sharding=sharding)
