"""Finds out which device a call is being compiled for."""

import contextlib
import dataclasses
import functools
import importlib.util
import re
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

ACCELERATORS = ("cuda", "rocm", "oneapi", "tpu")

Capability = tuple[int, int]  # This is NVIDIA's compute capability, as (major, minor).
AMPERE, HOPPER = 8, 9  # Ada, as in an L4 or RTX 40, is also of generation 8.
SMALL_BLACKWELL = 12  # The RTX 50 series and the like lack a B200's tensor core instructions.

# A traced array's mesh has only its devices' name. That is all there is to go by when compiling for a
# GPU that this host does not have. The first match counts.
_CAPABILITIES = {
    r"RTX 50[5-9]0|RTX PRO|GB10": (12, 0),
    r"G?B[123]00": (10, 0),
    r"G?H[128]00|H20": (9, 0),
    r"L4|L[24]0S?|RTX 40[5-9]0|Ada": (8, 9),
    r"A10G?|A16|A2|A40|RTX 30[5-9]0|RTX A\d+": (8, 6),
    r"A[18]00|A30": (8, 0),
    r"T4|V100S?|RTX 20[6-8]0": (7, 0),
}


class Target(NamedTuple):
    platform: str  # This is the lowering platform: "cpu", or one of `ACCELERATORS`.
    capability: Capability | None = None  # Only an NVIDIA GPU has one, and it may be unknown.


def _gpus() -> list[Any]:
    try:
        return list(jax.local_devices(backend="gpu"))
    except RuntimeError:
        return []


def _describe(device: Any) -> Target:
    """Returns the platform and compute capability of a device, which may be a mesh's abstract one."""
    if device.platform not in ("gpu", "cuda", "rocm"):
        return Target(device.platform)
    kind = device.device_kind
    known = (device, get_default_device(), *_gpus())
    same_kind = next((x for x in known if x.device_kind == kind and hasattr(x, "compute_capability")), None)
    capability = str(same_kind.compute_capability) if same_kind else ""
    if "Intel" in kind:
        return Target("oneapi")
    if capability.startswith("gfx") or re.search("AMD|Radeon|Instinct", kind):
        return Target("rocm")
    if numbers := re.fullmatch(r"(\d+)\.(\d+)", capability):
        return Target("cuda", (int(numbers[1]), int(numbers[2])))
    by_name = (value for names, value in _CAPABILITIES.items() if re.search(rf"\b({names})\b", kind))
    return Target("cuda", next(by_name, None))


def _device_of(array: Any, sharding: Any) -> Any:
    if isinstance(array, jax.core.Tracer):
        array = jax.typeof(array)
    is_committed = getattr(array, "committed", True)  # An uncommitted array follows the default device.
    for placed in (sharding, getattr(array, "sharding", None) if is_committed else None):
        mesh = getattr(placed, "mesh", None)
        if isinstance(mesh, jax.sharding.AbstractMesh):
            if mesh.abstract_device:
                return mesh.abstract_device
        elif placed is not None:
            return min(placed.device_set, key=lambda device: device.id)
    return jax.sharding.get_abstract_mesh().abstract_device or get_default_device()


def target_of(array: Any, sharding: Any = None) -> Target:
    """Describes the first device found in `sharding`, `array`, the current mesh or JAX's default."""
    return _describe(_device_of(array, sharding))


def platform_of(array: Any, sharding: Any = None) -> str:
    return target_of(array, sharding).platform


def capability_for(target: Target) -> Capability | None:
    """Returns the capability to assume when lowering for CUDA: that of `target`, or else this host's."""
    return target.capability or next(filter(None, (_describe(gpu).capability for gpu in _gpus())), None)


@functools.cache
def gpu_generation() -> int | None:
    """Returns the major compute capability of this machine's NVIDIA GPUs, if it has any."""
    capability = capability_for(Target("cpu"))
    return capability[0] if capability else None


def load_gpu_runtime() -> None:
    """Imports Mosaic GPU where JAX has CUDA. A stored export traces nothing, but its kernels call into it."""
    if any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        importlib.import_module("jax.experimental.mosaic.gpu")


def hopper_sms() -> int:
    """Counts the SMs of the Hopper GPU in the current mesh, or else on this host, or else of an H100 SXM."""
    known = jax.sharding.get_abstract_mesh().abstract_device, get_default_device(), *_gpus()
    hoppers = (x for x in known if x and (_describe(x).capability or (0, 0))[0] == HOPPER)
    return next(filter(None, (getattr(x, "core_count", None) or x.num_cores for x in hoppers)), 132)


@dataclasses.dataclass(frozen=True)
class _AbstractGpu(jax.sharding.AbstractDevice):
    compute_capability: str


def lowering_for(gpu: Capability | None) -> contextlib.AbstractContextManager[None]:
    """Tells Mosaic GPU which GPU a kernel is for, where that one or JAX's default device has no TMA.

    Otherwise it generates code for the default device, or else for Hopper, whose instructions abort the
    process when they are compiled for an older GPU.
    """
    mesh, default = jax.sharding.get_abstract_mesh(), get_default_device()
    assumed = _describe(default).capability
    if not gpu or (gpu[0] >= HOPPER and not (mesh.empty and assumed and assumed[0] < HOPPER)):
        return contextlib.nullcontext()
    if mesh.empty:
        if assumed == gpu and not mesh.abstract_device:
            return contextlib.nullcontext()
        device = _AbstractGpu(f"sm_{gpu[0]}{gpu[1]}", None, "gpu", f"{gpu[0]}.{gpu[1]}")
        return jax.sharding.use_abstract_mesh(mesh.update(abstract_device=device))
    # A mesh is part of its arrays' types, so it cannot be changed.
    if (kind := kind_traced_for()) != default.device_kind and target_of(None).capability == gpu:
        raise NotImplementedError(
            f"JAX writes a mesh's GPU kernels for its default device, which is {default.device_kind} and not "
            f"{kind}. Compile under `jax.default_device` of one of the mesh's devices."
        )
    return contextlib.nullcontext()


def kind_traced_for() -> str:
    """Returns the `device_kind` of the current mesh, or else of the default device, such as "TPU v6 lite"."""
    return (jax.sharding.get_abstract_mesh().abstract_device or get_default_device()).device_kind
