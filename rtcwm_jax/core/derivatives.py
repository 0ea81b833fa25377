"""The primitive's JVP and transpose rules. Each binds the primitive again, with another `Derivative`.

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
from pallas_kernels.private_jax import prefer_known_operand
from rtcwm_jax.backends.interface import Backend, Call, Tangents
from rtcwm_jax.core.primitive import Derivative, attention_p, bind, restore_infinite_lse

RESIDUAL_NAME = "rtcwm_attention"

# The forward pass and a fused tangent pass both compute the output, and this primitive picks one copy. Under
# `jax.jvp` it lowers to the tangent pass's, which makes the forward pass dead code. `jax.grad` needs the
# output before any tangent exists, so partial evaluation picks the forward pass's.
_either_p = Primitive("rtcwm_either")
_either_p.def_impl(lambda forward, fused: fused)
_either_p.def_abstract_eval(lambda forward, fused: forward)
mlir.register_lowering(_either_p, lambda context, forward, fused: [fused])
ad.primitive_jvps[_either_p] = lambda primals, tangents: (primals[0], tangents[0])


def _batch_either(_: Any, primals: Sequence[Array], dims: Sequence[int | None]) -> tuple[Array, int | None]:
    return _either_p.bind(*primals) if dims[0] == dims[1] else primals[0], dims[0]


batching.fancy_primitive_batchers[_either_p] = _batch_either
prefer_known_operand(_either_p)


def _zeros_to_none(values: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) else x for x in values]


def _zero_tangents(primals: Sequence[Array]) -> list[Any]:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in primals]


def _result_leaves(backend: Backend, derivative: Derivative) -> list[Array]:
    results = bind(backend, derivative if derivative.order == 1 else derivative._replace(residuals=None))
    return jax.tree.leaves(results if derivative.cotangents else results.tangent)


def _jvp_of_attention(backend: Backend, call: Call, direction: Tangents) -> tuple[list[Array], list[Any]]:
    """Applies the JVP rule at order 0. Only the inputs and `Residuals` are saved for the backward pass."""
    keeps_rounding_error = backend.needs_rounding_error and call.q.dtype != jnp.float32
    residuals = bind(backend, Derivative(call.with_options(keeps_rounding_error=keeps_rounding_error)))
    residuals = jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), residuals)
    fused, tangents = bind(
        backend, Derivative(call.with_options(keeps_rounding_error=False), residuals, None, (direction,))
    )
    primals = [*map(_either_p.bind, residuals[:2], fused)] if fused else [*residuals[:2]]
    rounding_error = [residuals.rounding_error] if call.options.keeps_rounding_error else []
    return primals + rounding_error, [*tangents, *_zero_tangents(rounding_error)]


def _spliced(directions: tuple[Tangents, ...], index: int, *new: Tangents) -> tuple[Tangents, ...]:
    """Replaces the direction at `index`, or removes it if there is no `new` one."""
    return *directions[:index], *new, *directions[index + 1 :]


def _jvp(leaves: Sequence[Array], tangents: Sequence[Any], *, backend: Backend, tree: Any) -> Any:
    derivative, tangent = tree.unflatten(leaves), tree.unflatten(_zeros_to_none(tangents))
    direction = tangent.call.arrays()  # A traced scale's tangent is already part of q's.
    if derivative.order == 0 and jax.tree.leaves(direction):
        return _jvp_of_attention(backend, derivative.call, direction)

    # The result's tangent is a sum, with one term for each argument that has a tangent.
    candidates = [
        (direction, derivative._replace(directions=(*derivative.directions, direction))),
        (tangent.cotangents, derivative._replace(cotangents=tangent.cotangents)),
        *(
            (part, derivative._replace(directions=_spliced(derivative.directions, index, part)))
            for index, part in enumerate(tangent.directions)
        ),
    ]
    terms = [_result_leaves(backend, term) for part, term in candidates if jax.tree.leaves(part)]
    sums = [functools.reduce(jnp.add, addends) for addends in zip(*terms, strict=True)]
    primals = attention_p.bind(*leaves, backend=backend, tree=tree)
    return primals, _zero_tangents(primals[: len(primals) - len(sums)]) + sums


def _transpose_in_v(backend: Backend, tree: Any, leaves: Sequence[Any], cotangents: Outputs) -> list[Any]:
    """Transposes attention itself, which is linear only in v. Zeros stand in for v, since dv ignores it."""
    is_linear = [ad.is_undefined_primal(x) for x in leaves]
    v_indices = tree.unflatten(range(len(leaves))).call.arrays().dv
    if cotangents.lse is not None or any(x and i not in v_indices for i, x in enumerate(is_linear)):
        raise TypeError("attention is linear only in v, so only its output can be transposed, and only in v")
    call = tree.unflatten(ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in leaves).call
    residuals = bind(backend, Derivative(call))
    dv = bind(backend, Derivative(call, residuals, cotangents)).dv
    gradients = dict(zip(v_indices, dv, strict=True))
    return [gradients[i] if x else None for i, x in enumerate(is_linear)]


def _transpose(cotangents: Sequence[Any], *leaves: Any, backend: Backend, tree: Any) -> list[Any]:
    """Swaps the linear argument, which is a direction or the cotangents, with the result's cotangent."""

    def entries(part: Any) -> list[Any]:
        return jax.tree.leaves(part, is_leaf=lambda x: x is None or ad.is_undefined_primal(x))

    derivative, given = tree.unflatten(leaves), _zeros_to_none(cotangents)
    if all(x is None for x in given):
        return [None] * len(leaves)
    if derivative.order == 0:
        return _transpose_in_v(backend, tree, leaves, Outputs(*given[:2]))
    parts = (*derivative.directions, derivative.cotangents)
    (index,) = (i for i, part in enumerate(parts) if any(map(ad.is_undefined_primal, entries(part))))
    if derivative.cotangents is None:
        derivative = derivative._replace(
            cotangents=Outputs(*given[-2:]), directions=_spliced(derivative.directions, index)
        )
    else:
        direction: Gradients = jax.tree.unflatten(jax.tree.structure(derivative.call.arrays()), given)
        derivative = derivative._replace(
            cotangents=derivative.cotangents if index < len(derivative.directions) else None,
            directions=_spliced(derivative.directions, index, direction),
        )
    results = zip(entries(parts[index]), _result_leaves(backend, derivative), strict=True)
    wanted = (result for entry, result in results if ad.is_undefined_primal(entry))
    return [next(wanted) if ad.is_undefined_primal(x) else None for x in leaves]


ad.primitive_jvps[attention_p] = _jvp
ad.primitive_transposes[attention_p] = _transpose


def differentiable_attention(backend: Backend, call: Call) -> Outputs:
    """Runs `backend` so that JAX can differentiate it, in either mode and to any order."""
    out, lse, _ = bind(backend, Derivative(call))
    return Outputs(out, restore_infinite_lse(call, lse))
