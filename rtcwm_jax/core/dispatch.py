"""Sends a call to a backend.

A traced program does not know its platform yet, so `auto` traces a branch for each one. Only the branch that
is compiled may warn or raise.
"""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_kernels.operands import Outputs
from pallas_kernels.private_jax import external_effects
from rtcwm_jax.backends import registry
from rtcwm_jax.backends.interface import Backend, Call
from rtcwm_jax.backends.xla import XLA
from rtcwm_jax.core.derivatives import differentiable_attention
from rtcwm_jax.core.quantized import in_8_bits, widened
from rtcwm_jax.core.shapes import Attend
from rtcwm_jax.devices import ACCELERATORS

# This is the identity, and calls its `action` when it is lowered.
_when_lowered_p = Primitive("rtcwm_when_lowered")
_when_lowered_p.def_abstract_eval(lambda x, *, action: x)
batching.defvectorized(_when_lowered_p)


def _lower(_: Any, x: Any, *, action: Callable[[], None]) -> list[Any]:
    action()
    return [x]


mlir.register_lowering(_when_lowered_p, _lower)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _raise(error: Exception) -> None:
    raise error


def _run_on(backend: Backend, call: Call) -> Outputs:
    if call.calibration and backend.reads_8_bits(call):
        return in_8_bits(functools.partial(_run_passes, backend), call)
    return _run_passes(backend, widened(call))


def _run_passes(backend: Backend, call: Call) -> Outputs:
    dim, call = call.q.shape[3], call if call.calibration else backend.adapt(call)
    if backend.is_interpreted():
        forward = jax.make_jaxpr(backend.passes_for(call).forward)(call)
        call = call.with_options(effects=external_effects(forward.effects))
    out, lse = differentiable_attention(backend, call)
    return Outputs(out[..., :dim], lse)


def _fall_back(call: Call, when_lowered: Callable[[], None]) -> Outputs:
    return _run_on(XLA, call._replace(scale=_when_lowered_p.bind(call.scale, action=when_lowered)))


def _branch(platform: str, call: Call) -> Outputs:
    try:
        backend, refusals = registry.fastest(call, platform)
        if backend is not XLA:
            return _run_on(backend, call.with_options(platform=platform))
    except ImportError as error:  # A JAX name that has moved must stop only the platform that needs it.
        return _fall_back(call, functools.partial(_raise, error))
    why = "; ".join(refusals) or "the faster ones need a TPU, or an NVIDIA GPU from Ampere on"
    message = (
        f"attention is using the slow 'xla' backend on {platform}, since {why}. "
        "Pass backend='xla' to accept that."
    )
    return _fall_back(call, functools.partial(_warn_once, message))


def dispatch(call: Call, backend: str, around: Callable[[Attend, Call], Outputs] = operator.call) -> Outputs:
    """Runs a call on the backend of this name, through `around`, which gets what runs a prepared call."""
    if backend != "auto":
        return around(lambda call: _run_on(registry.named(backend, call), call), call)
    runs = {"default": functools.partial(_run_on, XLA)}
    runs |= {platform: functools.partial(_branch, platform) for platform in ACCELERATORS}
    return lax.platform_dependent(
        call, **{name: functools.partial(around, run) for name, run in runs.items()}
    )
