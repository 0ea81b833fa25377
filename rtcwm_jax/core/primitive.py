"""Attention, or any derivative of it, as one JAX primitive whose body is traced only when it is lowered.

A `custom_vjp` would trace every backend's kernels at once, and would allow no forward mode. With a primitive,
a branch of `auto` for another platform costs nothing, a pass knows its platform, and none of JAX's modes or
transformations reaches a kernel. Kernels and loops can also run inside a `shard_map`, although they do not
track the mesh axes along which their values vary. `derivatives.py` has the JVP and transpose rules.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

from pallas_kernels.operands import Gradients, Outputs, PerQuery, Residuals
from pallas_kernels.private_jax import check_varying_axes, lower_for_one_platform
from rtcwm_jax.backends.interface import Backend, Call, Tangents
from rtcwm_jax.backends.xla import XLA
from rtcwm_jax.checks import usual_modes
from rtcwm_jax.devices import ACCELERATORS
from rtcwm_jax.masks.base import Mask

_LOWEST = np.finfo(np.float32).min


class Derivative(NamedTuple):
    """Which derivative of attention the primitive computes. Order 0 is attention itself.

    Attributes:
        residuals: the forward pass's results, which only a first derivative has. They are a function of
            `call`, and so are never differentiated.
        cotangents: if given, the gradients for these cotangents are differentiated, and not the outputs.
        directions: the tangents along which to differentiate, one after another. Here and in `cotangents`,
            None in place of an array stands for zeros.
    """

    call: Call
    residuals: Residuals | None = None
    cotangents: Outputs | None = None
    directions: tuple[Tangents, ...] = ()

    @property
    def order(self) -> int:
        return len(self.directions) + (self.cotangents is not None)


class JvpResult(NamedTuple):
    """The result of a derivative without cotangents. Only a backend's own tangent pass gives `primal`."""

    primal: Outputs | None
    tangent: Outputs


def restore_infinite_lse(call: Call, lse: PerQuery) -> PerQuery:
    """Restores the -inf that `Options.finite_lse` replaced with the lowest float32."""
    return jnp.where(lse == _LOWEST, -jnp.inf, lse) if call.options.finite_lse else lse


def _output_types(call: Call, q: Any) -> Outputs:
    by_row = q.sharding.update(spec=jax.P(*q.sharding.spec[:3]))
    # A sink takes a share of the output's cotangent, and float16 may have no bits left for the rest.
    is_widened = call.options.has_sinks and q.dtype == np.float16
    out = q.update(dtype=np.dtype(np.float32)) if is_widened else q
    return Outputs(out, q.update(shape=q.shape[:3], dtype=np.dtype(np.float32), sharding=by_row))


def _result_types(backend: Backend, derivative: Derivative) -> Residuals | JvpResult | Gradients:
    """Returns the abstract results of a `derivative` whose leaves are abstract values."""
    arrays = jax.tree.map(lambda x: x.update(weak_type=False), derivative.call.arrays())
    outputs = _output_types(derivative.call, arrays.dq)
    if derivative.order == 0:
        return Residuals(*outputs, arrays.dq if derivative.call.options.keeps_rounding_error else None)
    if derivative.cotangents is None:
        return JvpResult(outputs if backend.has_tangent and derivative.order == 1 else None, outputs)
    return arrays


def _zeros(like: Any) -> Array:
    return jnp.zeros(like.shape, like.dtype)


def _with_zeros(arrays: Any, like: Any) -> Any:
    return jax.tree.map(lambda template, x: _zeros(template) if x is None else x, like, arrays)


def _jvp_along(function: Callable[[Gradients], Any], direction: Tangents) -> Callable[[Gradients], Any]:
    return lambda arrays: jax.jvp(function, (arrays,), (direction,))[1]


def _by_forward_mode(derivative: Derivative) -> JvpResult | Gradients:
    """Differentiates `xla`'s passes in forward mode, so that memory is linear in the rows at any order."""
    call = derivative.call

    def outputs(arrays: Gradients) -> Outputs:
        return Outputs(*XLA.forward(call.with_arrays(arrays))[:2])

    def gradients(arrays: Gradients) -> Gradients:
        assert derivative.cotangents is not None
        return XLA.backward(call.with_arrays(arrays), XLA.forward(call), derivative.cotangents)

    function: Callable[[Gradients], Any] = outputs if derivative.cotangents is None else gradients
    result = functools.reduce(_jvp_along, derivative.directions, function)(call.arrays())
    return JvpResult(None, result) if derivative.cotangents is None else result


def _computed_once(call: Call, results: Any) -> Any:
    """Keeps XLA from running a GPU kernel twice where a `scan` both stacks and uses its output.

    The barrier is a no-op in the compiled program.
    """
    if call.options.platform != "cuda":
        return results
    return jax.tree.map(lambda x: lax.optimization_barrier(x) if x.ndim == 4 else x, results)


def _compute(backend: Backend, derivative: Derivative) -> Residuals | JvpResult | Gradients:
    call, passes = derivative.call, backend.passes_for(derivative.call)
    if derivative.order == 0:
        residuals = _computed_once(call, passes.forward(call))
        if call.options.finite_lse:
            return residuals._replace(lse=jnp.maximum(residuals.lse, _LOWEST))
        return residuals
    cotangents = derivative.cotangents and _with_zeros(
        derivative.cotangents, _output_types(call, jax.typeof(call.q))
    )
    directions = tuple(_with_zeros(direction, call.arrays()) for direction in derivative.directions)
    if derivative.residuals and cotangents:
        out, lse, rounding_error = derivative.residuals
        residuals = Residuals(out.astype(call.q.dtype), restore_infinite_lse(call, lse), rounding_error)
        # XLA would skip a cast to 16 bits that it fuses into delta, which then does not cancel against dP.
        cotangents = cotangents._replace(out=lax.optimization_barrier(cotangents.out))
        return passes.backward(call, residuals, cotangents)
    if derivative.order == 1 and backend.has_tangent:
        return JvpResult(*_computed_once(call, passes.tangent(call, *directions)))
    if backend is not XLA and call.options.platform in ACCELERATORS:
        what = "forward mode" if derivative.order == 1 else "second derivatives"
        message = (
            f"attention is using the slow 'xla' backend on {call.options.platform} for {what}, since the "
            "faster one has no kernel for that. Pass backend='xla' to accept that."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _by_forward_mode(derivative._replace(cotangents=cotangents, directions=directions))


attention_p = Primitive("rtcwm_attention")
attention_p.multiple_results = True


def bind(backend: Backend, derivative: Derivative) -> Any:
    """Binds the primitive. Returns `Residuals` at order 0, and otherwise `Gradients` or a `JvpResult`."""
    leaves, tree = jax.tree.flatten(derivative)
    results = jax.tree.structure(_result_types(backend, jax.tree.map(jax.typeof, derivative)))
    return jax.tree.unflatten(results, attention_p.bind(*leaves, backend=backend, tree=tree))


@attention_p.def_effectful_abstract_eval
def _abstract_eval(*types: Any, backend: Backend, tree: Any) -> tuple[list[Any], frozenset[Any]]:
    derivative = tree.unflatten(types)
    return jax.tree.leaves(_result_types(backend, derivative)), derivative.call.options.effects


@attention_p.def_impl
def _run_eagerly(*leaves: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(attention_p.bind, **parameters))(*leaves)


def _lower(platform: str, context: Any, *operands: Any, backend: Backend, tree: Any) -> Any:
    def compute(*leaves: Array) -> list[Array]:
        derivative = tree.unflatten(leaves)
        # An export lowers every branch of `auto` for each of its platforms, even one that never takes it.
        if derivative.call.q.size == 0 or derivative.call.options.platform not in (None, platform):
            return [_zeros(result) for result in context.avals_out]
        backend.refuse(backend.platform_refusal(platform))
        derivative = derivative._replace(call=derivative.call.with_options(platform=platform))
        results = jax.tree.leaves(_compute(backend, derivative))
        return [x.astype(like.dtype) for x, like in zip(results, context.avals_out, strict=True)]

    in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
    unchecked = check_varying_axes(False) if in_shard_map else contextlib.nullcontext()
    with usual_modes(), jax.enable_x64(False), unchecked:
        return lower_for_one_platform(compute, context, *operands)


mlir.register_lowering(attention_p, functools.partial(_lower, "cpu"))
for _platform in ACCELERATORS:
    mlir.register_lowering(attention_p, functools.partial(_lower, _platform), _platform)


def _batch(axis: Any, leaves: list[Array], dims: list[int | None], *, backend: Backend, tree: Any) -> Any:
    """Folds the `vmap` axis into the batch, so that kernels need no batching rule."""
    if all(dim is None for dim in dims):
        results = attention_p.bind(*leaves, backend=backend, tree=tree)
        return results, [None] * len(results)
    leaves = [
        x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(leaves, dims, strict=True)
    ]
    derivative, size = tree.unflatten(leaves), axis.size
    batch = derivative.call.q.shape[1]

    def fold(x: Array, may_broadcast: bool) -> Array:
        if may_broadcast and x.shape[:2] == (1, 1):
            return x[0]
        return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

    def fold_part(part: Any) -> Any:
        return jax.tree.map(functools.partial(fold, may_broadcast=isinstance(part, Mask)), part)

    if jax.export.is_symbolic_dim(size):  # Tables and kernels need a concrete batch size.
        stacked = [jnp.broadcast_to(x, (size, *x.shape[1:])) for x in leaves]
        results = lax.map(lambda sliced: attention_p.bind(*sliced, backend=backend, tree=tree), stacked)
    else:
        folded = bind(backend, jax.tree.map(fold_part, derivative, is_leaf=lambda x: isinstance(x, Mask)))
        results = [x.reshape(size, batch, *x.shape[1:]) for x in jax.tree.leaves(folded)]
    return results, [0] * len(results)


batching.fancy_primitive_batchers[attention_p] = _batch
