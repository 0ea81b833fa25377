"""What the table-driven backends share: a call's tables, its gradient rule and its `vmap` rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels.operands import Gradients, Kept, Operands, Outputs
from pallas_kernels.tables import TileMap, limit_keys
from rtcwm_jax.backends.call import Call, Segment
from rtcwm_jax.backends.sealed import run_sealed
from rtcwm_jax.masks.base import Mask, layout_of

RESIDUAL_NAME = "rtcwm_attention"

Forward = Callable[[Call], Kept]
Backward = Callable[[Call, Kept, Outputs], Gradients]


def tile_map(mask: Mask, block_q: int, block_kv: int, is_causal: bool = False) -> TileMap:
    """The mask's table, exact to the pair: keys past the array's end are hidden."""
    layout = layout_of(mask)
    diagonal = None
    if is_causal:
        q_rows, kv_rows = layout.real_rows() or np.array(mask.shape[2:], np.int32)[:, None]
        diagonal = kv_rows - q_rows
    return limit_keys(layout.tile_map(block_q, block_kv), mask.shape[3], diagonal)


def tile_maps(call: Call, block_q: int, block_kv: int) -> tuple[TileMap, ...]:
    *earlier, last = (segment.mask for segment in call.segments)
    return (
        *(tile_map(mask, block_q, block_kv) for mask in earlier),
        tile_map(last, block_q, block_kv, call.options.is_causal),
    )


def operands(call: Call) -> Operands:
    k, v, masks = zip(*call.segments, strict=True)
    q_rows, kv_rows = zip(*(layout_of(mask).real_rows() or (None, None) for mask in masks), strict=True)
    return Operands(call.q, k, v, call.scale, q_rows[-1], kv_rows)


def _folding_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` a larger batch of `function(call, *arrays)`, so that kernels need no rule for it."""
    folded = jax.custom_batching.custom_vmap(function)

    @folded.def_vmap
    def rule(size: int, mapped: list[Any], call: Call, *arrays: Any) -> tuple[Any, Any]:
        batch = call.q.shape[-4]

        def fold(x: Any, is_mapped: bool, may_share: bool = False) -> Any:
            if not is_mapped and may_share and len(x) == 1:
                return x
            rest = x.shape[1 + is_mapped :]
            return jnp.broadcast_to(x, (size, batch, *rest)).reshape(size * batch, *rest)

        def fold_part(part: Any, is_mapped: Any) -> Any:
            return jax.tree.map(functools.partial(fold, may_share=isinstance(part, Mask)), part, is_mapped)

        flat = jax.tree.map(fold_part, [call, *arrays], list(mapped), is_leaf=lambda x: isinstance(x, Mask))
        results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), folded(*flat))
        return results, jax.tree.map(lambda _: True, results)

    return folded


def _output_types(call: Call) -> Any:
    out, lse = jax.typeof(call.q), jax.typeof(call.q[..., 0].astype(jnp.float32))
    return Kept(out, lse, out if call.options.keeps_remainder else None)


def _gradient_types(call: Call) -> Any:
    k, v, _ = zip(*call.segments, strict=True)
    return jax.tree.map(jax.typeof, Gradients(call.q, k, v))


def _sealing(function: Callable[..., Any], types: Callable[[Call], Any], always: bool) -> Callable[..., Any]:
    function = jax.numpy_rank_promotion("allow")(function)  # a pass may be traced outside `attention`

    def run(call: Call, *arrays: Any) -> Any:
        if always or jax.sharding.get_abstract_mesh().manual_axes:
            return run_sealed(function, types(call), call, *arrays)
        return function(call, *arrays)

    return run


def differentiable(
    forward: Forward, backward: Backward, lazy: bool = False, needs_remainder: bool = False
) -> Callable[[Call], Outputs]:
    """Joins two passes into one function. Only the inputs and a `Kept` stay between them.

    The passes are traced only when they are compiled if `lazy`, and always so inside a `shard_map`.
    """
    forward = _folding_vmap(_sealing(forward, _output_types, lazy))
    backward = _folding_vmap(_sealing(backward, _gradient_types, lazy))

    @jax.custom_vjp
    def attend(call: Call) -> Outputs:
        return Outputs(*forward(call)[:2])

    def keep(call: Call) -> tuple[Outputs, tuple[Call, Kept]]:
        options = dataclasses.replace(
            call.options, keeps_remainder=needs_remainder and call.q.dtype != jnp.float32
        )
        kept = jax.tree.map(
            lambda x: checkpoint_name(x, RESIDUAL_NAME), forward(call._replace(options=options))
        )
        return Outputs(kept.out, kept.lse), (call, kept)

    def pull_back(residuals: tuple[Call, Kept], cotangents: Outputs) -> tuple[Any]:
        call, kept = residuals
        dq, dk, dv = backward(call, kept, cotangents)
        unused: Any = None
        segments = tuple(Segment(*pair, unused) for pair in zip(dk, dv, strict=True))
        return (Call(dq, segments, unused, call.options),)

    attend.defvjp(keep, pull_back)
    return attend
