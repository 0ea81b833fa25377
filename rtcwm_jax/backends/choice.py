"""Which backend runs a call."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType

from jax import lax

from pallas_kernels.operands import Outputs
from rtcwm_jax.backends import devices, hopper, prefix, splash, xla
from rtcwm_jax.backends.call import Call

BACKENDS: dict[str, ModuleType] = {"hopper": hopper, "splash": splash, "prefix": prefix, "xla": xla}
_FASTEST = {"cuda": "hopper", "tpu": "splash"}


def check_backend(backend: str, call: Call) -> None:
    """Raises unless `backend` is "auto" or takes the call."""
    if backend == "auto":
        return
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be one of {['auto', *BACKENDS]}, got {backend!r}")
    if reason := BACKENDS[backend].refusal(call):
        raise NotImplementedError(f"backend {backend!r} cannot take this call: {reason}")


def automatic(call: Call, platform: str) -> str:
    """The fastest backend that takes the call on `platform`."""
    if platform in _FASTEST and not BACKENDS[_FASTEST[platform]].refusal(call):
        return _FASTEST[platform]
    if platform == "cuda" and not prefix.refusal(call) and prefix.runs_on_cudnn(call):
        return "prefix"
    return "xla"


def name_on(call: Call, backend: str, platform: str) -> str:
    """What a checked `backend` comes to on `platform`."""
    if backend == "hopper":
        hopper.check_platform(platform)
    return automatic(call, platform) if backend == "auto" else backend


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _branch(call: Call, platform: str) -> Callable[[Call], Outputs]:
    name, fastest = automatic(call, platform), _FASTEST[platform]
    if name != "xla":
        return BACKENDS[name].attend
    message = (
        f"attention is using the slow 'xla' backend on {platform}, since {fastest!r} cannot take this call: "
        f"{BACKENDS[fastest].refusal(call)}. Pass backend='xla' to accept that."
    )
    warn = functools.partial(_warn_once, message)
    return lambda call: xla.attend(call._replace(scale=devices.when_lowered(call.scale, warn)))


def run(call: Call, backend: str) -> Outputs:
    """Runs a prepared call on one device. "auto" is settled by the platform being lowered for."""
    if backend != "auto":
        check_backend(backend, call)
        return BACKENDS[backend].attend(call)
    branches = {platform: _branch(call, platform) for platform in _FASTEST}
    return lax.platform_dependent(call, default=xla.attend, **branches)
