"""`backend="hopper"`: our Mosaic GPU kernels. They load on first use, since older JAX cannot import them."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.hopper.tiling import Sizes
from pallas_kernels.operands import Gradients, Kept, Outputs
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles
from rtcwm_jax.backends import devices, tabled
from rtcwm_jax.backends.call import Call

_OLDEST_JAX = (0, 11, 2)
_DIMS = (64, 128)  # others are padded to the next
_MAX_TABLE_ENTRIES = 2**31 - 1
_FINEST_TILE = 64


def refusal(call: Call) -> str | None:
    _, rows, _, dim = call.q.shape
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs jax 0.11.2 or later, and so Python 3.12; this is jax {jax.__version__}"
    if (gpu := call.options.gpu) and gpu[0] != devices.HOPPER:
        return f"it needs an H100 or H200 (compute capability 9), and this GPU's is {gpu[0]}"
    if call.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 or float16, got {call.q.dtype}"
    if dim > _DIMS[-1]:
        return f"it takes head dims up to {_DIMS[-1]}, got {dim}"
    tables = math.prod(map(max, zip(*(segment.mask.shape[:2] for segment in call.segments), strict=True)))
    kv_tiles = sum(count_tiles(segment.k.shape[1], _FINEST_TILE) for segment in call.segments)
    entries = tables * count_tiles(rows, 2 * _FINEST_TILE) * kv_tiles
    if entries > _MAX_TABLE_ENTRIES:
        return f"its tables hold up to {_MAX_TABLE_ENTRIES} tiles, and this mask has {entries}"
    return None


def _refuse(reason: str | None) -> None:
    if reason:
        raise NotImplementedError(f"backend 'hopper' cannot take this call: {reason}")


_refuse_platform = functools.partial(_refuse, "it runs only on an H100 or H200 GPU")


def check_platform(platform: str) -> None:
    if platform != "cuda" and not interpreting():
        _refuse_platform()


def _sizes(call: Call) -> Sizes:
    batch, q_rows, heads, dim = call.q.shape
    keys, _, masks = zip(*call.segments, strict=True)
    kv_rows, mask_per_head = sum(k.shape[1] for k in keys), any(mask.shape[1] > 1 for mask in masks)
    return Sizes(batch, q_rows, kv_rows, heads, keys[0].shape[2], dim, mask_per_head, masks[-1]._blocks)


def _forward(call: Call) -> Kept:
    from pallas_kernels.hopper.forward import forward

    _refuse(refusal(call))  # `vmap` may have grown the batch since the call was checked
    return forward(
        tabled.operands(call),
        functools.partial(tabled.tile_maps, call),
        _sizes(call),
        keep_remainder=call.options.keeps_remainder,
    )


def _backward(call: Call, kept: Kept, cotangents: Outputs) -> Gradients:
    from pallas_kernels.hopper.backward import backward

    _refuse(refusal(call))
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

    _refuse(refusal(call))
    return tangent(tabled.operands(call), functools.partial(tabled.tile_maps, call), _sizes(call), *direction)


# The interpreter's callbacks are effects, which must be seen while tracing.
_compiled = tabled.differentiable(_forward, _backward, lazy=True, needs_remainder=True, tangent=_tangent)
_interpreted = tabled.differentiable(_forward, _backward, needs_remainder=True, tangent=_tangent)


def attend(call: Call) -> Outputs:
    dim = call.q.shape[3]

    def widen(x: Any) -> Any:
        return jnp.pad(x, [(0, 0)] * 3 + [(0, next(size for size in _DIMS if size >= dim) - dim)])

    scale = call.scale
    if not interpreting() and call.options.platform != "cuda":
        elsewhere = functools.partial(devices.when_lowered, action=_refuse_platform)
        scale = lax.platform_dependent(scale, cuda=lambda scale: scale, default=elsewhere)
    segments = tuple(segment._replace(k=widen(segment.k), v=widen(segment.v)) for segment in call.segments)
    passes = _interpreted if interpreting() else _compiled
    out, lse = passes(Call(widen(call.q), segments, scale, call.options))
    return Outputs(out[..., :dim], lse)
