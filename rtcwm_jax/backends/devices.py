"""What the machine has, and what only the platform being lowered for can decide."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

HOPPER = 9


@functools.cache
def gpu_generation() -> int | None:
    """The major compute capability of this machine's NVIDIA GPUs, if it has any."""
    try:
        return int(float(jax.local_devices(backend="cuda")[0].compute_capability))
    except RuntimeError:
        return None


def kind_traced_for() -> str:
    """The kind of device in the current mesh, or else of the default one, such as "TPU v6 lite"."""
    return (jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]).device_kind


def platform_of(array: Any, sharding: Any = None) -> str:
    """The platform that `sharding` or else `array` is on; the default one if neither says."""
    placed = sharding or (None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None))
    if placed is None or isinstance(getattr(placed, "mesh", None), jax.sharding.AbstractMesh):
        device = jax.devices()[0]
    else:
        device = next(iter(placed.device_set))
    return "cuda" if device.platform == "gpu" else device.platform


_when_lowered_p = Primitive("rtcwm_when_lowered")
_when_lowered_p.def_abstract_eval(lambda x, *, action: x)
batching.defvectorized(_when_lowered_p)


def _lower(_: Any, x: Any, *, action: Callable[[], None]) -> list[Any]:
    action()
    return [x]


mlir.register_lowering(_when_lowered_p, _lower)


def when_lowered(x: Array, action: Callable[[], None]) -> Array:
    """`x`, which takes no gradient. Calls `action` if this branch of a `platform_dependent` is compiled."""
    return _when_lowered_p.bind(x, action=action)
