"""Which backend runs a call. A new one is a module with `Backend`'s two functions, and a line in `RANKED`."""

import functools
import warnings
from collections.abc import Callable, Container
from typing import NamedTuple, Protocol

from jax import lax

from pallas_kernels.operands import Outputs
from rtcwm_jax import devices
from rtcwm_jax.backends import ampere, hopper, prefix, splash, xla
from rtcwm_jax.backends.interface import Call, with_options
from rtcwm_jax.devices import AMPERE, HOPPER, SMALL_BLACKWELL, Target


class Backend(Protocol):
    def refusal(self, call: Call) -> str | None:
        """Why it cannot take the call on the GPU that `call.options.gpu` names, if it cannot."""

    def attend(self, call: Call) -> Outputs:
        """Runs a prepared call, differentiably."""


class Rank(NamedTuple):
    """A backend, and where `auto` tries it."""

    name: str
    backend: Backend
    platform: str
    generations: Container[int] = range(100)  # of NVIDIA GPU
    slow: Callable[[Call], str | None] = lambda call: None  # why `auto` passes over a call that it takes


RANKED = (
    Rank("hopper", hopper, "cuda", [HOPPER]),
    Rank("splash", splash, "tpu"),
    Rank("ampere", ampere, "cuda", [AMPERE, SMALL_BLACKWELL]),  # cuDNN has no better instructions there
    Rank("prefix", prefix, "cuda", range(AMPERE, 100), slow=prefix.cudnn_refusal),
    Rank("ampere", ampere, "cuda", set(range(HOPPER + 1, 100)) - {SMALL_BLACKWELL}),
)
BACKENDS: dict[str, Backend] = {**{rank.name: rank.backend for rank in RANKED}, "xla": xla}
_ACCELERATORS = ("cuda", "rocm", "tpu")


def aimed(call: Call, target: Target) -> Call:
    """The call, knowing which GPU it is for."""
    return with_options(call, gpu=devices.capability_for(target))


def check_backend(backend: str, call: Call) -> None:
    """Raises unless `backend` is "auto" or takes the call."""
    if backend == "auto":
        return
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be one of {['auto', *BACKENDS]}, got {backend!r}")
    if reason := BACKENDS[backend].refusal(call):
        raise NotImplementedError(f"backend {backend!r} cannot take this call: {reason}")


def _search(call: Call, platform: str) -> tuple[str, list[str]]:
    """The fastest backend that takes the call on `platform`, and why each faster one does not."""
    generation, _ = call.options.gpu or (HOPPER, 0)  # as Mosaic GPU assumes when nothing tells it
    refusals: list[str] = []
    for rank in RANKED:
        if rank.platform == platform and generation in rank.generations:
            reason = rank.backend.refusal(call) or rank.slow(call)
            if not reason:
                return rank.name, refusals
            refusals.append(f"{rank.name!r} cannot take this call: {reason}")
    return "xla", refusals


def automatic(call: Call, platform: str) -> str:
    return _search(call, platform)[0]


def name_on(call: Call, backend: str, platform: str) -> str:
    """What a checked `backend` comes to on `platform`."""
    if family := {"hopper": hopper, "ampere": ampere}.get(backend):
        family.check_platform(platform)
    return automatic(call, platform) if backend == "auto" else backend


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _raise(error: Exception) -> None:
    raise error


def _xla_and(action: Callable[[], None], call: Call) -> Outputs:
    return xla.attend(call._replace(scale=devices.when_lowered(call.scale, action)))


def _branch(platform: str, call: Call) -> Outputs:
    try:
        name, refusals = _search(call, platform)
        if name != "xla":
            return BACKENDS[name].attend(with_options(call, platform=platform))
    except ImportError as error:
        # Every platform's branch is traced. A JAX name that has moved must stop only the one that needs it.
        return _xla_and(functools.partial(_raise, error), call)
    why = "; ".join(refusals) or "the faster ones need a TPU, or an NVIDIA GPU from Ampere on"
    message = (
        f"attention is using the slow 'xla' backend on {platform}, since {why}. "
        "Pass backend='xla' to accept that."
    )
    return _xla_and(functools.partial(_warn_once, message), call)


def run(call: Call, backend: str) -> Outputs:
    """Runs a prepared call on one device. "auto" is settled by the platform being lowered for."""
    if backend != "auto":
        check_backend(backend, call)
        return BACKENDS[backend].attend(call)
    branches = {platform: functools.partial(_branch, platform) for platform in _ACCELERATORS}
    return lax.platform_dependent(call, default=xla.attend, **branches)
