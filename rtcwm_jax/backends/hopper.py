"""`backend="hopper"`: our Mosaic GPU kernels. They load on first use, since older JAX cannot import them."""

import functools

from pallas_kernels.hopper.tiling import Sizes
from pallas_kernels.operands import Gradients, Kept, Outputs
from rtcwm_jax.backends import tabled
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.backends.mosaic_gpu import Family
from rtcwm_jax.devices import HOPPER


def _sizes(call: Call) -> Sizes:
    _, q_rows, heads, dim = call.q.shape
    keys, _, masks = zip(*call.segments, strict=True)
    kv_rows, mask_per_head = sum(k.shape[1] for k in keys), any(mask.shape[1] > 1 for mask in masks)
    return Sizes(q_rows, kv_rows, heads, keys[0].shape[2], dim, mask_per_head, masks[-1]._blocks)


def _forward(call: Call) -> Kept:
    from pallas_kernels.hopper.forward import forward

    return forward(
        tabled.operands(call),
        functools.partial(tabled.tile_maps, call),
        _sizes(call),
        keep_remainder=call.options.keeps_remainder,
    )


def _backward(call: Call, kept: Kept, cotangents: Outputs) -> Gradients:
    from pallas_kernels.hopper.backward import backward

    return backward(
        tabled.operands(call),
        functools.partial(tabled.tile_maps, call),
        _sizes(call),
        kept,
        cotangents,
        reproducible=call.options.reproducible,
    )


def _tangent(call: Call, direction: Gradients) -> tuple[Outputs, Outputs]:
    from pallas_kernels.hopper.tangent import tangent

    return tangent(tabled.operands(call), functools.partial(tabled.tile_maps, call), _sizes(call), *direction)


_FAMILY = Family(
    "hopper",
    "an H100 or H200 (compute capability 9)",
    range(HOPPER, HOPPER + 1),
    _forward,
    _backward,
    _tangent,
)
refusal, attend, check_platform = _FAMILY.refusal, _FAMILY.attend, _FAMILY.check_platform
