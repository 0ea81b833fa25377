"""`backend="hopper"`: our warp-specialised kernels on TMA and wgmma, for the H100 and the H200."""

from collections.abc import Callable

from pallas_kernels.hopper.tiling import CallSizes, KvStationaryTiling, backward_tiling
from pallas_kernels.operands import Gradients, Outputs, Residuals
from rtcwm_jax.backends.interface import Call, Tangents
from rtcwm_jax.backends.mosaic_gpu import MosaicGpu
from rtcwm_jax.devices import HOPPER, hopper_sms


class Hopper(MosaicGpu):
    """The wgmma backend. Its arguments let a test reach a path that its sizes or its JAX would not.

    Args:
        sms: schedules the work as if the card had this many.
        backward_tiling: replaces the rule of that name.
    """

    name = "hopper"
    gpus = "an H100 or H200 (compute capability 9)"
    generations = range(HOPPER, HOPPER + 1)
    has_tangent = True

    def __init__(
        self,
        sms: int | None = None,
        backward_tiling: Callable[[CallSizes, bool], KvStationaryTiling] = backward_tiling,
    ) -> None:
        self._sms, self._backward_tiling = sms, backward_tiling

    def _sizes(self, call: Call) -> CallSizes:
        _, q_rows, heads, dim = call.q.shape
        keys, _, masks = zip(*call.segments, strict=True)
        return CallSizes(
            q_rows,
            kv_rows=sum(k.shape[1] for k in keys),
            heads=heads,
            kv_heads=keys[0].shape[2],
            dim=dim,
            mask_per_head=any(mask.shape[1] > 1 for mask in masks),
            mask_block_shape=masks[-1]._blocks,
            sms=self._sms or hopper_sms(),
            has_soft_cap=call.options.soft_cap is not None,
        )

    def forward(self, call: Call) -> Residuals:
        from pallas_kernels.hopper.forward import forward

        with self._compiling(call):
            return forward(
                call.operands(),
                call.tile_maps,
                self._sizes(call),
                for_backward=call.options.keeps_rounding_error,
            )

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        from pallas_kernels.hopper.backward import backward

        with self._compiling(call):
            sizes = self._sizes(call)
            tiling = self._backward_tiling(sizes, call.options.reproducible)
            return backward(call.operands(), call.tile_maps, sizes, tiling, residuals, cotangents)

    def tangent(self, call: Call, tangents: Tangents) -> tuple[Outputs, Outputs]:
        from pallas_kernels.hopper.tangent import tangent

        with self._compiling(call):
            return tangent(call.operands(), call.tile_maps, self._sizes(call), *tangents)
