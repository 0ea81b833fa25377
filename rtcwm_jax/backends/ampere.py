"""`backend="ampere"`: our Mosaic GPU kernels on `mma.sync`, for every NVIDIA GPU from Ampere on."""

import dataclasses
import functools
from typing import Any

from pallas_kernels.operands import Gradients, Kept, Outputs
from pallas_kernels.private_jax import interpreting
from rtcwm_jax.backends import tabled
from rtcwm_jax.backends.interface import Call, with_options
from rtcwm_jax.backends.mosaic_gpu import Family
from rtcwm_jax.devices import AMPERE, HOPPER, Capability


def _chip(call: Call) -> Any:
    from pallas_kernels.ampere.launch import Chip

    gpu = call.options.gpu or (HOPPER, 0)  # as Mosaic GPU assumes when nothing tells it
    roomy = gpu in ((8, 0), (8, 7)) or gpu[0] in (9, 10, 11)
    return Chip(tma=gpu[0] >= HOPPER or interpreting(), roomy=roomy)  # the interpreter has no cp.async


def _forward(call: Call) -> Kept:
    from pallas_kernels.ampere.forward import forward

    tiles = functools.partial(tabled.tile_maps, call)
    return forward(tabled.operands(call), tiles, _chip(call), keep_remainder=call.options.keeps_remainder)


def _backward(call: Call, kept: Kept, cotangents: Outputs) -> Gradients:
    from pallas_kernels.ampere.backward import backward

    return backward(
        tabled.operands(call),
        functools.partial(tabled.tile_maps, call),
        _chip(call),
        kept,
        cotangents,
        reproducible=call.options.reproducible,
        blocks=call.segments[-1].mask._blocks,
    )


_FAMILY = Family(
    "ampere",
    "an NVIDIA GPU from Ampere on (compute capability 8 or more)",
    range(AMPERE, 100),
    _forward,
    _backward,
    max_tiles=2**30 - 1,  # its own are half that size
)
refusal, attend, check_platform = _FAMILY.refusal, _FAMILY.attend, _FAMILY.check_platform


@dataclasses.dataclass(frozen=True)
class As:
    """A backend that runs the kernels which `gpu` would get, so that a later GPU can test and time them.

    After `registry.BACKENDS["ampere_sm80"] = As((8, 0))`, that name runs an A100's instructions on an H100.
    """

    gpu: Capability

    def refusal(self, call: Call) -> str | None:
        return refusal(call)

    def attend(self, call: Call) -> Outputs:
        return attend(with_options(call, gpu=self.gpu))
