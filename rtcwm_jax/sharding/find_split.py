"""Finds how a call is sharded: from `sharding=`, or else from its arguments' own shardings.

XLA cannot partition a kernel or a loop over tiles, and would all-gather their operands. So a call whose
sharding is unknown is refused.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from pallas_kernels.private_jax import devices_to_partition
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.checks import is_traced

Axes = tuple[str, ...]
_FORM = "NamedSharding(mesh, P(batch, rows, heads))"
_AUTO_AXES_REASON = (
    "attention is being compiled for several devices, and cannot see how Auto mesh axes split its arguments"
)


class MeshAxes(NamedTuple):
    """The mesh axes over which each axis of an array is sharded."""

    batch: Axes
    rows: Axes
    heads: Axes
    dim: Axes

    @classmethod
    def of(cls, spec: P) -> "MeshAxes":
        entries = [*spec, *[None] * (4 - len(spec))]
        return cls(*(entry if isinstance(entry, tuple) else (entry,) if entry else () for entry in entries))


def count_shards(sharding: NamedSharding, axes: Axes) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in axes)


def _spans_devices(mesh: Any, axes: Axes) -> bool:
    return any(mesh.shape[axis] > 1 for axis in axes)


def mesh_in_use(sharding: NamedSharding) -> Any:
    """Returns the sharding's mesh, with the axis types that a `shard_map` or `auto_axes` has given it."""
    context, own = jax.sharding.get_abstract_mesh(), sharding.mesh
    retyped = context.axis_names == own.axis_names and context.axis_types != own.axis_types
    return context if context.manual_axes or retyped else own


def check_form(sharding: Any) -> None:
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"sharding must be a {_FORM}, got {type(sharding).__name__}")
    spec = sharding.spec
    if spec.reduced or spec.unreduced or len(spec) > 4 or P.UNCONSTRAINED in spec or MeshAxes.of(spec).dim:
        raise ValueError(f"sharding must be a {_FORM}, each a mesh axis, a tuple of them or None, got {spec}")


def check_sharding(sharding: Any, call: Call) -> None:
    check_form(sharding)
    split = MeshAxes.of(sharding.spec)
    if taken := set(sum(split, ())) & set(jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(
            f"sharding must not name axes that a shard_map around it has split, got {sorted(taken)}"
        )
    batch, ways = call.q.shape[0], count_shards(sharding, split.batch)
    if batch % ways != 0:
        raise ValueError(
            f"sharding splits the batch {ways} ways, so it must be a multiple of {ways}, got {batch}; "
            "split the rows or the heads, or pad the batch"
        )


def _ask_for_sharding(reason: str) -> NoReturn:
    raise ValueError(
        f"{reason}. Pass sharding={_FORM} to say how to split the work, "
        "with None for an axis that every device should have whole"
    )


def _argument_shardings(call: Call) -> Iterator[tuple[Any, MeshAxes]]:
    """Yields the mesh and axes of each argument that is on a mesh. A sharded head dim counts as rows."""
    arrays = jax.tree.leaves(call.arrays())
    masks = jax.tree.leaves([segment.mask for segment in call.segments])
    for index, x in enumerate(arrays + masks):
        sharding = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            continue
        if is_traced(x) and _spans_devices(sharding.mesh, sharding.mesh.auto_axes):
            _ask_for_sharding(_AUTO_AXES_REASON)
        batch, second, third, last = MeshAxes.of(sharding.spec)
        if index < len(arrays):
            yield sharding.mesh, MeshAxes(batch, second + last, third, ())
        else:
            yield sharding.mesh, MeshAxes(batch, third + last, second if x.ndim == 4 else (), ())


def sharding_of(call: Call) -> NamedSharding | None:
    """Returns the arguments' own sharding of batch and heads, or None if there is nothing to shard."""
    shardings = list(_argument_shardings(call))
    meshes = [*(mesh for mesh, _ in shardings), jax.sharding.get_abstract_mesh()]
    mesh = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), meshes[0])
    if not mesh.explicit_axes and not _spans_devices(mesh, mesh.auto_axes):
        return None
    if not shardings and is_traced(call) and _spans_devices(mesh, mesh.auto_axes):
        _ask_for_sharding(_AUTO_AXES_REASON)
    batch, rows, heads = ({split[i] for _, split in shardings if split[i]} for i in range(3))
    if _spans_devices(mesh, sum(rows, ())):
        _ask_for_sharding("attention's arguments are split along their rows or their head dim")
    if len(batch) > 1 or len(heads) > 1 or set(sum(batch, ())) & set(sum(heads, ())):
        _ask_for_sharding(f"attention's arguments are split in different ways: {batch=}, {heads=}")
    # Here the rows can only be on mesh axes of size 1, which the output's type keeps.
    q_rows = shardings[0][1].rows if shardings else ()
    return NamedSharding(mesh, P(next(iter(batch), ()), q_rows, next(iter(heads), ())))


# This is the identity. Its lowering and batching rules make the two checks that must wait until after
# tracing.
_guard_p = Primitive("rtcwm_no_gather")
_guard_p.def_impl(lambda x, *, has_split: x)
_guard_p.def_abstract_eval(lambda x, *, has_split: x)
ad.deflinear2(_guard_p, lambda cotangent, x, *, has_split: [cotangent])


def _lower_guard(context: Any, x: Any, *, has_split: bool) -> list[Any]:
    if devices_to_partition(context) > 1 and not has_split:
        _ask_for_sharding(_AUTO_AXES_REASON)
    return [x]


def _batch_guard(_: Any, arrays: Any, mapped_axes: Any, *, has_split: bool) -> tuple[Array, int | None]:
    (x,), (axis,) = arrays, mapped_axes
    if axis is not None and (mesh_axes := jax.typeof(x).sharding.spec[axis]):
        raise ValueError(
            f"vmap over an axis that is split on the Explicit mesh axes {mesh_axes!r} would gather the "
            f"arguments. Make it part of their batch, where sharding={_FORM} can split it, or use shard_map"
        )
    return _guard_p.bind(x, has_split=has_split), axis


mlir.register_lowering(_guard_p, _lower_guard)
batching.fancy_primitive_batchers[_guard_p] = _batch_guard


def refuse_gathers(call: Call, sharding: NamedSharding | None) -> Call:
    """Returns the same call, but it raises if a later `vmap` or compilation would all-gather its arrays."""
    return jax.tree.map(lambda x: _guard_p.bind(x, has_split=sharding is not None), call)
