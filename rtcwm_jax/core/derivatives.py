"""The primitive's JVP and transpose rules. Each of them gives the primitive again, for another `Derivative`.

A derivative is linear in its cotangents and in each direction, and symmetric in the directions. So `jax.grad`
transposes the tangent into the backward pass, and any higher derivative transposes to one of the same order.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from pallas_kernels.operands import Gradients, Outputs
from pallas_kernels.private_jax import register_partial_eval
from rtcwm_jax.backends.interface import Backend, Call, Tangents
from rtcwm_jax.core.primitive import Derivative, arrays_of, attention_p, bind, true_lse

RESIDUAL_NAME = "rtcwm_attention"

# A tangent pass computes the output on its way, as the forward pass does, and this primitive takes both
# copies. `jax.jvp` alone lowers it to the tangent pass's, which leaves the forward pass as dead code.
# `jax.grad` needs the output before any tangent exists, so partial evaluation takes the forward pass's.
_either_p = Primitive("rtcwm_either")
_either_p.def_impl(lambda alone, fused: fused)
_either_p.def_abstract_eval(lambda alone, fused: alone)
mlir.register_lowering(_either_p, lambda context, alone, fused: [fused])
ad.primitive_jvps[_either_p] = lambda values, tangents: (values[0], tangents[0])


def _map_either(_: Any, values: Sequence[Array], mapped: Sequence[int | None]) -> tuple[Array, int | None]:
    return _either_p.bind(*values) if mapped[0] == mapped[1] else values[0], mapped[0]


def _separate_either(trace: Any, alone: Any, fused: Any) -> Any:
    if alone.is_known() and not fused.is_known():
        return alone
    return trace.default_process_primitive(_either_p, (alone, fused), {})


def _separate_either_under_checkpoint(_: Any, unknown: Any, at_hand: Any, equation: Any) -> Any:
    used = (0, 0) if unknown[1] else (0, 1)
    equation = equation.replace(invars=[equation.invars[i] for i in used])
    residuals = [x for i, x in zip(used, equation.invars, strict=True) if not at_hand[i]]
    return None if unknown[0] else equation, equation, [unknown[0]], [True], residuals


batching.fancy_primitive_batchers[_either_p] = _map_either
register_partial_eval(_either_p, _separate_either, _separate_either_under_checkpoint)


def _without_zeros(values: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) else x for x in values]


def _no_tangents(values: Sequence[Array]) -> list[Any]:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values]


def _result_leaves(backend: Backend, derivative: Derivative) -> list[Array]:
    results = bind(backend, derivative if derivative.order == 1 else derivative._replace(residuals=None))
    return jax.tree.leaves(results if derivative.cotangents else results.tangent)


def _first_tangent(backend: Backend, call: Call, direction: Tangents) -> tuple[list[Array], list[Any]]:
    """Differentiates attention itself. Only the inputs and the `Residuals` stay for the backward pass."""
    keeps_rounding_error = backend.needs_rounding_error and call.q.dtype != jnp.float32
    residuals = bind(backend, Derivative(call.with_options(keeps_rounding_error=keeps_rounding_error)))
    residuals = jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), residuals)
    fused, tangents = bind(
        backend, Derivative(call.with_options(keeps_rounding_error=False), residuals, None, (direction,))
    )
    values = [*map(_either_p.bind, residuals[:2], fused)] if fused else [*residuals[:2]]
    rounding_error = [residuals.rounding_error] if call.options.keeps_rounding_error else []
    return values + rounding_error, [*tangents, *_no_tangents(rounding_error)]


def _replaced(directions: tuple[Tangents, ...], index: int, *new: Tangents) -> tuple[Tangents, ...]:
    return *directions[:index], *new, *directions[index + 1 :]


def _jvp(leaves: Sequence[Array], tangents: Sequence[Any], *, backend: Backend, tree: Any) -> Any:
    derivative, change = tree.unflatten(leaves), tree.unflatten(_without_zeros(tangents))
    direction = arrays_of(change.call)  # a traced scale's tangent is already in q's
    if derivative.order == 0 and jax.tree.leaves(direction):
        return _first_tangent(backend, derivative.call, direction)

    by_part = [
        (direction, derivative._replace(directions=(*derivative.directions, direction))),
        (change.cotangents, derivative._replace(cotangents=change.cotangents)),
        *(
            (part, derivative._replace(directions=_replaced(derivative.directions, index, part)))
            for index, part in enumerate(change.directions)
        ),
    ]
    terms = [_result_leaves(backend, term) for part, term in by_part if jax.tree.leaves(part)]
    sums = [functools.reduce(jnp.add, addends) for addends in zip(*terms, strict=True)]
    values = attention_p.bind(*leaves, backend=backend, tree=tree)
    return values, _no_tangents(values[: len(values) - len(sums)]) + sums


def _transpose_values(backend: Backend, tree: Any, leaves: Sequence[Any], cotangents: Outputs) -> list[Any]:
    """Attention itself is linear in v, and dv is the same whatever v holds."""
    is_open = [ad.is_undefined_primal(x) for x in leaves]
    places = arrays_of(tree.unflatten(range(len(leaves))).call).dv
    if cotangents.lse is not None or any(x and i not in places for i, x in enumerate(is_open)):
        raise TypeError("attention is linear only in v, so only its output can be transposed, and only in v")
    call = tree.unflatten(ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in leaves).call
    gradients = dict(
        zip(
            places,
            bind(backend, Derivative(call, bind(backend, Derivative(call)), cotangents)).dv,
            strict=True,
        )
    )
    return [gradients[i] if x else None for i, x in enumerate(is_open)]


def _transpose(cotangents: Sequence[Any], *leaves: Any, backend: Backend, tree: Any) -> list[Any]:
    def entries(part: Any) -> list[Any]:
        return jax.tree.leaves(part, is_leaf=lambda x: x is None or ad.is_undefined_primal(x))

    derivative, given = tree.unflatten(leaves), _without_zeros(cotangents)
    if all(x is None for x in given):
        return [None] * len(leaves)
    if derivative.order == 0:
        return _transpose_values(backend, tree, leaves, Outputs(*given[:2]))
    parts = (*derivative.directions, derivative.cotangents)
    (index,) = (i for i, part in enumerate(parts) if any(map(ad.is_undefined_primal, entries(part))))
    if derivative.cotangents is None:
        derivative = derivative._replace(
            cotangents=Outputs(*given[-2:]), directions=_replaced(derivative.directions, index)
        )
    else:
        direction: Gradients = jax.tree.unflatten(jax.tree.structure(arrays_of(derivative.call)), given)
        derivative = derivative._replace(
            cotangents=derivative.cotangents if index < len(derivative.directions) else None,
            directions=_replaced(derivative.directions, index, direction),
        )
    results = zip(entries(parts[index]), _result_leaves(backend, derivative), strict=True)
    wanted = (result for entry, result in results if ad.is_undefined_primal(entry))
    return [next(wanted) if ad.is_undefined_primal(x) else None for x in leaves]


ad.primitive_jvps[attention_p] = _jvp
ad.primitive_transposes[attention_p] = _transpose


def differentiable_attention(backend: Backend, call: Call) -> Outputs:
    """Runs `backend` so that JAX can differentiate it, in either mode and to any order."""
    out, lse, _ = bind(backend, Derivative(call))
    return Outputs(out, true_lse(call, lse))
