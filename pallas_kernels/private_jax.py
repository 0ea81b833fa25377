"""Every private JAX name that the library uses.

A private module is imported when it is needed, so that one that moves breaks its backend and not
`import rtcwm_jax`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir, partial_eval
from jaxtyping import Array


def interpreting() -> bool:
    """Says whether `plgpu.force_gpu_interpret_mode` is on."""
    from jax._src.config import pallas_tpu_interpret_mode_context_manager as mode

    return mode.value is not None


class SplashInternals(NamedTuple):
    mask_info: Any
    forward: Any
    dq: Any
    dkv: Any


def splash_internals() -> SplashInternals:
    """Returns `MaskInfo` and the three kernels behind JAX's splash attention."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernels
    from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

    return SplashInternals(
        MaskInfo,
        kernels._splash_attention_forward,
        kernels._splash_attention_bwd_dq,
        kernels._splash_attention_bwd_dkv,
    )


def check_varying_axes(enabled: bool) -> AbstractContextManager[None]:
    """Switches `shard_map`'s tracking of varying manual axes (`check_vma`) on or off, from inside it."""
    from jax._src.config import _check_vma

    return _check_vma(enabled)


def cudnn_version() -> int | None:
    """Returns the version of this host's cuDNN, such as 91501 for 9.15.1, or None if it has none."""
    from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

    try:
        return check_cudnn_version()
    except RuntimeError:
        return None


def cudnn_attention(
    qkv: Sequence[Array],
    lengths: Sequence[Array] | None,
    for_backward: Sequence[Array],
    scale: float,
    is_causal: bool,
) -> list[Array]:
    """Returns cuDNN's (out, lse), or its (dq, dk, dv) if `for_backward` is (lse, out, dout).

    `lse` is [batch, heads, rows], and `lengths` counts the real queries and keys. `jax.nn` offers neither
    separate passes nor a float32 LSE.
    """
    from jax._src.cudnn.fused_attention_stablehlo import (
        AttentionLayout,
        MaskType,
        _dot_product_attention_bwd_p,
        _dot_product_attention_fwd_impl,
        _dot_product_attention_fwd_p,
    )

    unused = jnp.zeros(0, qkv[0].dtype)  # This stands in for a bias, and for packed and paged layouts.
    operands = *qkv, unused, *(lengths or [unused] * 2), *[unused] * 4, *for_backward
    settings = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": MaskType.CAUSAL if is_causal else MaskType.PADDING if lengths else MaskType.NO_MASK,
        "layout": AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    }
    if "score_mod" in inspect.signature(_dot_product_attention_fwd_impl).parameters:  # jax 0.12 added it.
        settings |= {"score_mod_name": None, "score_mod_jaxpr": None}
    if for_backward:
        return _dot_product_attention_bwd_p.bind(*operands, **settings)
    return _dot_product_attention_fwd_p.bind(*operands, **settings, is_training=True)


def exporting(context: Any) -> bool:
    """Says whether the lowering rule that got `context` is running for `jax.export`."""
    return context.module_context.lowering_parameters.for_export


def lower_for_one_platform(function: Callable[..., Any], context: Any, *operands: Any) -> Any:
    """Does what `mlir.lower_fun` does, but reuses nothing that an export has lowered for another platform.

    JAX caches a lowered `jit` function without its platform, and a GPU's `cumsum` aborts a CPU's compiler.
    """
    own = context
    if len(context.module_context.platforms) > 1:
        own = context.replace(module_context=context.module_context.replace(cached_primitive_lowerings={}))
    results = mlir.lower_fun(function)(own, *operands)
    context.tokens_out = own.tokens_out
    return results


def devices_to_partition(context: Any) -> int:
    """Counts the devices over which XLA may split the operation that is being lowered in `context`."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # It is inside a `shard_map`.
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def prefer_known_operand(primitive: Primitive) -> None:
    """Makes partial evaluation pick the first of a primitive's two equal operands if the second is unknown.

    There is one rule for `jax.grad`, and one for `jax.checkpoint` under it.
    """

    def rule(trace: Any, first: Any, second: Any) -> Any:
        if first.is_known() and not second.is_known():
            return first
        return trace.default_process_primitive(primitive, (first, second), {})

    def remat_rule(_: Any, unknown: Any, instantiated: Any, equation: Any) -> Any:
        used = (0, 0) if unknown[1] else (0, 1)
        equation = equation.replace(invars=[equation.invars[i] for i in used])
        residuals = [x for i, x in zip(used, equation.invars, strict=True) if not instantiated[i]]
        return None if unknown[0] else equation, equation, [unknown[0]], [True], residuals

    partial_eval.custom_partial_eval_rules[primitive] = rule
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = remat_rule


def wgmma_fragment(registers: np.ndarray) -> Any:
    """Wraps MLIR values as a Mosaic GPU array in the layout of a wgmma accumulator."""
    from jax.experimental.mosaic import gpu as mgpu

    is_signed = isinstance(registers.flat[0].type.element_type, mlir.ir.IntegerType) or None
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=is_signed)


def external_effects(effects: Any) -> frozenset[Any]:
    """Returns a program's effects, without that of the mutable arrays which it creates internally."""
    from jax._src.core import internal_mutable_array_effect

    return frozenset(effects) - {internal_mutable_array_effect}


def at_top_level() -> bool:
    """Says whether no `jit`, `grad` or other transformation surrounds the caller."""
    from jax._src.core import trace_state_clean

    return trace_state_clean()
