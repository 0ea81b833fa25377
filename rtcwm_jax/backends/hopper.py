"""`backend="hopper"`: our warp-specialised kernels on TMA and wgmma, for the H100 and the H200."""

from pallas_kernels.hopper.tiling import CallSizes
from pallas_kernels.operands import Gradients, Outputs, Residuals
from rtcwm_jax.backends.interface import Call, Tangents
from rtcwm_jax.backends.mosaic_gpu import MosaicGpu
from rtcwm_jax.devices import HOPPER


def _sizes(call: Call) -> CallSizes:
    _, q_rows, heads, dim = call.q.shape
    keys, _, masks = zip(*call.segments, strict=True)
    kv_rows, mask_per_head = sum(k.shape[1] for k in keys), any(mask.shape[1] > 1 for mask in masks)
    has_soft_cap = call.options.soft_cap is not None
    return CallSizes(
        q_rows, kv_rows, heads, keys[0].shape[2], dim, mask_per_head, masks[-1]._blocks, has_soft_cap
    )


class Hopper(MosaicGpu):
    name = "hopper"
    gpus = "an H100 or H200 (compute capability 9)"
    generations = range(HOPPER, HOPPER + 1)
    has_tangent = True

    def forward(self, call: Call) -> Residuals:
        from pallas_kernels.hopper.forward import forward

        with self._compiling(call):
            return forward(
                call.operands(),
                call.tile_maps,
                _sizes(call),
                for_backward=call.options.keeps_rounding_error,
            )

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        from pallas_kernels.hopper.backward import backward

        with self._compiling(call):
            return backward(
                call.operands(),
                call.tile_maps,
                _sizes(call),
                residuals,
                cotangents,
                reproducible=call.options.reproducible,
            )

    def tangent(self, call: Call, tangents: Tangents) -> tuple[Outputs, Outputs]:
        from pallas_kernels.hopper.tangent import tangent

        with self._compiling(call):
            return tangent(call.operands(), call.tile_maps, _sizes(call), *tangents)
