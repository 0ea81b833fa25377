"""`backend="hopper"`: our warp-specialised kernels on TMA and wgmma, for the H100 and the H200."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.hopper.tiling import CallSizes, KvStationaryTiling, backward_tiling
from pallas_kernels.operands import Gradients, Operands, Outputs, PerQuery, Residuals, Scales
from rtcwm_jax.backends import eight_bit
from rtcwm_jax.backends.interface import Call, Tangents
from rtcwm_jax.backends.mosaic_gpu import MosaicGpu
from rtcwm_jax.devices import HOPPER, hopper_sms


def _by_row(scales: Array) -> PerQuery:
    """XLA would carry the kernel's transposition back into each step that makes these, a launch for each."""
    return lax.optimization_barrier(scales.ravel()).reshape(scales.shape[:3])


def _in_8_bits(call: Call) -> tuple[Operands, PerQuery]:
    """Returns the operands of a call on an 8-bit cache, and what the keys' center adds to the LSE."""
    operands, calibration = call.operands(), call.calibration
    assert calibration
    own_k, own_v = eight_bit.quantize(operands.k[-1], operands.v[-1], calibration)
    keys: list[Any] = [*operands.k[:-1], own_k]
    values: list[Any] = [*operands.v[:-1], own_v]
    q, group = call.q.astype(jnp.float32), call.q.shape[2] // own_k.shape[2]
    center, spread = (x.repeat(group, 2) for x in (calibration.center, calibration.spread))
    q_codes, q_scales = eight_bit.as_int8(q * spread)
    k, v = (tuple(x.codes for x in arrays) for arrays in (keys, values))
    k_scales, v_scales = (tuple(_by_row(x.scales) for x in arrays) for arrays in (keys, values))
    scales = Scales(_by_row(q_scales), k_scales, v_scales, calibration.level[:, 0, :, 0], call.q.dtype)
    shift = (q * center).sum(3) * call.scale[:, None, None]
    return operands._replace(q=q_codes, k=k, v=v, quant_scales=scales), shift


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
            is_8_bit=call.calibration is not None,
            documents=min(mask._documents for mask in masks),
        )

    def reads_8_bits(self, call: Call) -> bool:
        return call.q.shape[3] == 128 and call.q.dtype.itemsize == 2 and call.options.soft_cap is None

    def forward(self, call: Call) -> Residuals:
        from pallas_kernels.hopper.forward import forward

        with self._compiling(call):
            if call.calibration:
                operands, shift = _in_8_bits(call)
                out, lse, _ = forward(operands, call.tile_maps, self._sizes(call), for_backward=False)
                return Residuals(out, lse + shift)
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
