"""How JAX differentiates a sealed job: each derivative and each transpose is another job.

A job is linear in its cotangents and in each direction, and symmetric in the directions. So `jax.grad` turns
the tangent into the backward pass, and the transpose of any higher derivative is one of the same order.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

from pallas_kernels.operands import Gradients, Outputs
from rtcwm_jax.backends.interface import Call, with_options
from rtcwm_jax.core.primitive import Direction, Job, Passes, arrays_of, run, sealed_p, true_lse

RESIDUAL_NAME = "rtcwm_attention"

# One value computed twice: by the forward pass, and by a tangent pass on its way. `jax.grad` must have it
# before any tangent exists, so whatever separates the two takes the first. `jax.jvp` alone compiles to the
# second, and the forward pass is then dead code.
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
partial_eval.custom_partial_eval_rules[_either_p] = _separate_either
partial_eval.partial_eval_jaxpr_custom_rules[_either_p] = _separate_either_under_checkpoint


def _without_zeros(values: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) else x for x in values]


def _no_tangents(values: Sequence[Array]) -> list[Any]:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values]


def _derivative(passes: Passes, job: Job) -> list[Array]:
    results = run(passes, job if job.order == 1 else job._replace(kept=None))
    return jax.tree.leaves(results if job.cotangents else results.tangent)


def _first_tangent(passes: Passes, call: Call, direction: Direction) -> tuple[list[Array], list[Any]]:
    """Only the inputs and a `Kept` stay for the backward pass."""
    keeps_remainder = passes.needs_remainder and call.q.dtype != jnp.float32
    kept = run(passes, Job(with_options(call, keeps_remainder=keeps_remainder)))
    kept = jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), kept)
    fused, tangents = run(passes, Job(with_options(call, keeps_remainder=False), kept, None, (direction,)))
    values = [*map(_either_p.bind, kept[:2], fused)] if fused else [*kept[:2]]
    remainder = [kept.remainder] if call.options.keeps_remainder else []
    return values + remainder, [*tangents, *_no_tangents(remainder)]


def _replaced(directions: tuple[Direction, ...], index: int, *new: Direction) -> tuple[Direction, ...]:
    return *directions[:index], *new, *directions[index + 1 :]


def _jvp(leaves: Sequence[Array], tangents: Sequence[Any], *, passes: Passes, tree: Any) -> Any:
    job, change = tree.unflatten(leaves), tree.unflatten(_without_zeros(tangents))
    direction = arrays_of(change.call)  # a traced scale's tangent is already in q's
    if job.order == 0 and jax.tree.leaves(direction):
        return _first_tangent(passes, job.call, direction)

    by_part = [
        (direction, job._replace(directions=(*job.directions, direction))),
        (change.cotangents, job._replace(cotangents=change.cotangents)),
        *(
            (part, job._replace(directions=_replaced(job.directions, index, part)))
            for index, part in enumerate(change.directions)
        ),
    ]
    terms = [_derivative(passes, term) for part, term in by_part if jax.tree.leaves(part)]
    sums = [functools.reduce(jnp.add, addends) for addends in zip(*terms, strict=True)]
    values = sealed_p.bind(*leaves, passes=passes, tree=tree)
    return values, _no_tangents(values[: len(values) - len(sums)]) + sums


def _transpose_values(passes: Passes, tree: Any, leaves: Sequence[Any], cotangents: Outputs) -> list[Any]:
    """Attention itself is linear in v, and dv is the same whatever v holds."""
    is_open = [ad.is_undefined_primal(x) for x in leaves]
    places = arrays_of(tree.unflatten(range(len(leaves))).call).dv
    if cotangents.lse is not None or any(x and i not in places for i, x in enumerate(is_open)):
        raise TypeError("attention is linear only in v, so only its output can be transposed, and only in v")
    call = tree.unflatten(ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in leaves).call
    gradients = dict(zip(places, run(passes, Job(call, run(passes, Job(call)), cotangents)).dv, strict=True))
    return [gradients[i] if x else None for i, x in enumerate(is_open)]


def _transpose(cotangents: Sequence[Any], *leaves: Any, passes: Passes, tree: Any) -> list[Any]:
    def entries(part: Any) -> list[Any]:
        return jax.tree.leaves(part, is_leaf=lambda x: x is None or ad.is_undefined_primal(x))

    job, given = tree.unflatten(leaves), _without_zeros(cotangents)
    if all(x is None for x in given):
        return [None] * len(leaves)
    if job.order == 0:
        return _transpose_values(passes, tree, leaves, Outputs(*given[:2]))
    parts = (*job.directions, job.cotangents)
    (index,) = (i for i, part in enumerate(parts) if any(map(ad.is_undefined_primal, entries(part))))
    if job.cotangents is None:
        job = job._replace(cotangents=Outputs(*given[-2:]), directions=_replaced(job.directions, index))
    else:
        direction: Gradients = jax.tree.unflatten(jax.tree.structure(arrays_of(job.call)), given)
        job = job._replace(
            cotangents=job.cotangents if index < len(job.directions) else None,
            directions=_replaced(job.directions, index, direction),
        )
    results = zip(entries(parts[index]), _derivative(passes, job), strict=True)
    wanted = (result for entry, result in results if ad.is_undefined_primal(entry))
    return [next(wanted) if ad.is_undefined_primal(x) else None for x in leaves]


ad.primitive_jvps[sealed_p] = _jvp
ad.primitive_transposes[sealed_p] = _transpose


def attend(passes: Passes, call: Call) -> Outputs:
    """Attention by `passes`, differentiable in either mode and to any order."""
    out, lse, _ = run(passes, Job(call))
    return Outputs(out, true_lse(call, lse))
