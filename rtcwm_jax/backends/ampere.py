"""`backend="ampere"`: our kernels on `mma.sync`, for every NVIDIA GPU from Ampere on."""

from typing import Any

from pallas_kernels.operands import Gradients, Outputs, Residuals
from pallas_kernels.private_jax import interpreting
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.backends.mosaic_gpu import MosaicGpu
from rtcwm_jax.devices import AMPERE, HOPPER, SMALL_BLACKWELL, Capability


def _chip(call: Call) -> Any:
    from pallas_kernels.ampere.launch import Chip

    gpu = call.options.gpu or (HOPPER, 0)  # Mosaic GPU assumes the same when nothing tells it.
    large_smem = gpu in ((8, 0), (8, 7)) or gpu[0] in (9, 10, 11)
    # On an RTX 50, JAX's TMA load becomes a call into the driver. The interpreter has no cp.async.
    tma = HOPPER <= gpu[0] < SMALL_BLACKWELL or interpreting()
    return Chip(tma=tma, large_smem=large_smem)


class Ampere(MosaicGpu):
    """The `mma.sync` backend. `as_gpu` selects an older GPU's kernels, so that a newer one can test them.

    After `BACKENDS["ampere_sm80"] = Ampere(as_gpu=(8, 0))`, that name runs an A100's instructions on an H100.
    """

    name = "ampere"
    gpus = "an NVIDIA GPU from Ampere on (compute capability 8 or more)"
    generations = range(AMPERE, 100)
    max_tiles = 2**30 - 1  # Its own tiles are half of 128 x 64.

    def __init__(self, as_gpu: Capability | None = None) -> None:
        self._as_gpu = as_gpu

    def adapt(self, call: Call) -> Call:
        return super().adapt(call).with_options(gpu=self._as_gpu or call.options.gpu)

    def forward(self, call: Call) -> Residuals:
        from pallas_kernels.ampere.forward import forward

        with self._compiling(call):
            return forward(
                call.operands(),
                call.tile_maps,
                _chip(call),
                keep_rounding_error=call.options.keeps_rounding_error,
            )

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        from pallas_kernels.ampere.backward import backward

        with self._compiling(call):
            return backward(
                call.operands(),
                call.tile_maps,
                _chip(call),
                residuals,
                cotangents,
                reproducible=call.options.reproducible,
                sparse_blocks=call.segments[-1].mask._blocks,
            )
