"""Attention, or any derivative of it, as one sealed operation whose inside is traced only when compiled.

A branch of `auto` for another platform then costs nothing, a pass knows its platform, and none of JAX's
modes or transformations reaches a kernel. Kernels and loops can also run inside a `shard_map`, although
they keep no record of the mesh axes along which their values vary.
"""

import contextlib
import dataclasses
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

from pallas_kernels.operands import Gradients, Kept, Outputs, PerQuery
from pallas_kernels.private_jax import check_varying_axes, for_one_platform
from rtcwm_jax.backends.interface import Call, Segment, with_options
from rtcwm_jax.checks import usual_modes
from rtcwm_jax.masks.base import Mask

# Tangents of q, k and v.
Direction = Gradients
Forward = Callable[[Call], Kept]
Backward = Callable[[Call, Kept, Outputs], Gradients]
Tangent = Callable[[Call, Direction], tuple[Outputs, Outputs]]

_ACCELERATORS = ("cuda", "rocm", "tpu")
_LOWEST = np.finfo(np.float32).min


@dataclasses.dataclass(frozen=True, eq=False)
class Passes:
    """What a backend computes."""

    forward: Forward
    backward: Backward
    tangent: Tangent | None = None  # the results and their tangents in one pass
    # Passes that `jax.jvp` can see through, for every other derivative. None if these are such.
    plain: "Passes | None" = None
    needs_remainder: bool = False  # see `Kept`
    effects: frozenset[Any] = frozenset()


class Job(NamedTuple):
    """The derivative of attention along `directions`, or that of the gradients which `cotangents` give.

    With neither, it is attention itself. An array of either may be None, for zeros.
    """

    call: Call
    kept: Kept | None = None  # for a first derivative. It follows from `call`, so it has no derivative
    cotangents: Outputs | None = None
    directions: tuple[Direction, ...] = ()

    @property
    def order(self) -> int:
        return len(self.directions) + (self.cotangents is not None)


class Pushed(NamedTuple):
    """The result of a job without cotangents."""

    primal: Outputs | None  # from a backend's own tangent pass
    tangent: Outputs


def arrays_of(call: Call) -> Gradients:
    k, v, _ = zip(*call.segments, strict=True)
    return Gradients(call.q, k, v)


def _with_arrays(call: Call, arrays: Gradients) -> Call:
    masks = (segment.mask for segment in call.segments)
    return call._replace(q=arrays.dq, segments=tuple(map(Segment, arrays.dk, arrays.dv, masks)))


def true_lse(call: Call, lse: PerQuery) -> PerQuery:
    """Undoes `Options.finite_lse`."""
    return jnp.where(lse == _LOWEST, -jnp.inf, lse) if call.options.finite_lse else lse


def _output_types(q: Any) -> Outputs:
    by_row = q.sharding.update(spec=jax.P(*q.sharding.spec[:3]))
    return Outputs(q, q.update(shape=q.shape[:3], dtype=np.dtype(np.float32), sharding=by_row))


def _result_types(passes: Passes, job: Job) -> Kept | Pushed | Gradients:
    """`job` holds types."""
    arrays = jax.tree.map(lambda x: x.update(weak_type=False), arrays_of(job.call))
    outputs = _output_types(arrays.dq)
    if job.order == 0:
        return Kept(*outputs, outputs.out if job.call.options.keeps_remainder else None)
    if job.cotangents is None:
        return Pushed(outputs if passes.tangent and job.order == 1 else None, outputs)
    return arrays


def _zeros(like: Any) -> Array:
    return jnp.zeros(like.shape, like.dtype)


def _filled(arrays: Any, like: Any) -> Any:
    return jax.tree.map(lambda model, x: _zeros(model) if x is None else x, like, arrays)


def _along(function: Callable[[Gradients], Any], direction: Direction) -> Callable[[Gradients], Any]:
    return lambda arrays: jax.jvp(function, (arrays,), (direction,))[1]


def _by_forward_mode(plain: Passes, job: Job) -> Pushed | Gradients:
    """Forward mode keeps nothing, so every order takes memory linear in the rows."""
    call = job.call

    def outputs(arrays: Gradients) -> Outputs:
        return Outputs(*plain.forward(_with_arrays(call, arrays))[:2])

    def gradients(arrays: Gradients) -> Gradients:
        assert job.cotangents is not None
        return plain.backward(_with_arrays(call, arrays), plain.forward(call), job.cotangents)

    function: Callable[[Gradients], Any] = outputs if job.cotangents is None else gradients
    result = functools.reduce(_along, job.directions, function)(arrays_of(call))
    return Pushed(None, result) if job.cotangents is None else result


def _computed_once(call: Call, results: Any) -> Any:
    """Where a `scan` both stacks and uses a GPU kernel's output, XLA runs the kernel once for each.

    A barrier prevents that, and is no operation in the compiled program.
    """
    if call.options.platform != "cuda":
        return results
    return jax.tree.map(lambda x: lax.optimization_barrier(x) if x.ndim == 4 else x, results)


def _compute(passes: Passes, job: Job) -> Kept | Pushed | Gradients:
    call = job.call
    if job.order == 0:
        kept = _computed_once(call, passes.forward(call))
        return kept._replace(lse=jnp.maximum(kept.lse, _LOWEST)) if call.options.finite_lse else kept
    job = job._replace(
        cotangents=job.cotangents and _filled(job.cotangents, _output_types(jax.typeof(call.q))),
        directions=tuple(_filled(direction, arrays_of(call)) for direction in job.directions),
    )
    if job.kept and job.cotangents:
        return passes.backward(call, job.kept._replace(lse=true_lse(call, job.kept.lse)), job.cotangents)
    if job.order == 1 and passes.tangent:
        return Pushed(*_computed_once(call, passes.tangent(call, *job.directions)))
    if passes.plain and call.options.platform in _ACCELERATORS:
        what = "forward mode" if job.order == 1 else "second derivatives"
        message = (
            f"attention is using the slow 'xla' backend on {call.options.platform} for {what}, since the "
            "faster one has no kernel for that. Pass backend='xla' to accept that."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _by_forward_mode(passes.plain or passes, job)


sealed_p = Primitive("rtcwm_attention")
sealed_p.multiple_results = True


def run(passes: Passes, job: Job) -> Any:
    """A `Kept` for attention itself, `Gradients` for a job with cotangents, and `Pushed` for any other."""
    leaves, tree = jax.tree.flatten(job)
    results = jax.tree.structure(_result_types(passes, jax.tree.map(jax.typeof, job)))
    return jax.tree.unflatten(results, sealed_p.bind(*leaves, passes=passes, tree=tree))


@sealed_p.def_effectful_abstract_eval
def _types(*types: Any, passes: Passes, tree: Any) -> tuple[list[Any], frozenset[Any]]:
    return jax.tree.leaves(_result_types(passes, tree.unflatten(types))), passes.effects


@sealed_p.def_impl
def _run_eagerly(*leaves: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(sealed_p.bind, **parameters))(*leaves)


def _lower(platform: str, context: Any, *operands: Any, passes: Passes, tree: Any) -> Any:
    def compute(*leaves: Array) -> list[Array]:
        job = tree.unflatten(leaves)
        # An export lowers every branch of `auto` for each of its platforms, also those that never take it.
        if job.call.q.size == 0 or job.call.options.platform not in (None, platform):
            return [_zeros(result) for result in context.avals_out]
        return jax.tree.leaves(_compute(passes, job._replace(call=with_options(job.call, platform=platform))))

    in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
    unchecked = check_varying_axes(False) if in_shard_map else contextlib.nullcontext()
    with usual_modes(), jax.enable_x64(False), unchecked:
        own = for_one_platform(context)
        results = mlir.lower_fun(compute)(own, *operands)
    context.tokens_out = own.tokens_out
    return results


mlir.register_lowering(sealed_p, functools.partial(_lower, "cpu"))
for _platform in _ACCELERATORS:
    mlir.register_lowering(sealed_p, functools.partial(_lower, _platform), _platform)


def _fold(axis: Any, leaves: list[Array], mapped: list[int | None], *, passes: Passes, tree: Any) -> Any:
    """Makes `vmap` a larger batch, so that kernels need no rule for it."""
    if all(at is None for at in mapped):
        results = sealed_p.bind(*leaves, passes=passes, tree=tree)
        return results, [None] * len(results)
    leaves = [x[None] if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(leaves, mapped, strict=True)]
    job, size = tree.unflatten(leaves), axis.size
    batch = job.call.q.shape[1]

    def fold(x: Array, may_share: bool) -> Array:
        if may_share and x.shape[:2] == (1, 1):
            return x[0]
        return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

    def fold_part(part: Any) -> Any:
        return jax.tree.map(functools.partial(fold, may_share=isinstance(part, Mask)), part)

    if jax.export.is_symbolic_dim(size):  # tables and kernels need a batch that is known
        each = [jnp.broadcast_to(x, (size, *x.shape[1:])) for x in leaves]
        results = lax.map(lambda one: sealed_p.bind(*one, passes=passes, tree=tree), each)
    else:
        folded = run(passes, jax.tree.map(fold_part, job, is_leaf=lambda x: isinstance(x, Mask)))
        results = [x.reshape(size, batch, *x.shape[1:]) for x in jax.tree.leaves(folded)]
    return results, [0] * len(results)


batching.fancy_primitive_batchers[sealed_p] = _fold


def vary_alike(tree: Any) -> Any:
    """Marks every array as varying wherever any does. The gradient of a shared one is then summed."""

    def axes_of(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: lax.pcast(leaf, tuple(sorted(axes - axes_of(leaf))), to="varying"), tree)
