"""The backends by name, and the order in which `auto` tries them on each kind of device."""

from collections.abc import Container
from typing import NamedTuple

from rtcwm_jax.backends.ampere import Ampere
from rtcwm_jax.backends.hopper import Hopper
from rtcwm_jax.backends.interface import Backend, Call
from rtcwm_jax.backends.prefix import Prefix
from rtcwm_jax.backends.splash import Splash
from rtcwm_jax.backends.xla import XLA
from rtcwm_jax.devices import AMPERE, HOPPER, SMALL_BLACKWELL

BACKENDS: dict[str, Backend] = {x.name: x for x in (Hopper(), Splash(), Ampere(), Prefix(), XLA)}


class Rank(NamedTuple):
    """A backend, with the platform and the generations of NVIDIA GPU on which `auto` tries it."""

    name: str
    platform: str
    generations: Container[int] = range(100)


RANKED = (
    Rank("hopper", "cuda", [HOPPER]),
    Rank("splash", "tpu"),
    Rank("ampere", "cuda", [AMPERE, SMALL_BLACKWELL]),  # cuDNN has no better instructions there.
    Rank("prefix", "cuda", range(AMPERE, 100)),
    Rank("ampere", "cuda", set(range(HOPPER + 1, 100)) - {SMALL_BLACKWELL}),
)


def named(name: str, call: Call) -> Backend:
    """Returns the backend of this name, and raises unless it takes the call."""
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"backend must be one of {['auto', *BACKENDS]}, got {name!r}")
    backend = BACKENDS[name]
    backend.refuse(backend.refusal(call))
    return backend


def fastest(call: Call, platform: str) -> tuple[Backend, list[str]]:
    """Returns the backend that `auto` takes on `platform`, and why it passed over each faster one."""
    generation, _ = call.options.gpu or (HOPPER, 0)  # Mosaic GPU assumes the same when nothing tells it.
    refusals: list[str] = []
    for rank in RANKED:
        if rank.platform == platform and generation in rank.generations:
            backend = BACKENDS[rank.name]
            reason = backend.refusal(call) or backend.auto_refusal(call)
            if not reason:
                return backend, refusals
            refusals.append(f"{rank.name!r} cannot take this call: {reason}")
    return XLA, refusals
