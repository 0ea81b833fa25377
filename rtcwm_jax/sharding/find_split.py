"""How a call is to be split over devices: `sharding=`, or the split that its arguments already have.

XLA cannot split a kernel or a loop over tiles, and would gather their operands on every device. So a call
whose split is unknown is refused.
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
_UNSEEN = (
    "attention is being compiled for several devices, and cannot see how Auto mesh axes split its arguments"
)


class Split(NamedTuple):
    """The mesh axes that split each axis of an array."""

    batch: Axes
    rows: Axes
    heads: Axes
    dim: Axes

    @classmethod
    def of(cls, spec: P) -> "Split":
        entries = [*spec, *[None] * (4 - len(spec))]
        return cls(*(entry if isinstance(entry, tuple) else (entry,) if entry else () for entry in entries))


def count_ways(sharding: NamedSharding, axes: Axes) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in axes)


def _spreads(mesh: Any, axes: Axes) -> bool:
    return any(mesh.shape[axis] > 1 for axis in axes)


def check_sharding(sharding: Any, call: Call) -> None:
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"sharding must be a {_FORM}, got {type(sharding).__name__}")
    spec = sharding.spec
    if spec.reduced or spec.unreduced or len(spec) > 4 or P.UNCONSTRAINED in spec or Split.of(spec).dim:
        raise ValueError(f"sharding must be a {_FORM}, each a mesh axis, a tuple of them or None, got {spec}")
    split = Split.of(spec)
    if taken := set(sum(split, ())) & set(jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(
            f"sharding must not name axes that a shard_map around it has split, got {sorted(taken)}"
        )
    batch, ways = call.q.shape[0], count_ways(sharding, split.batch)
    if batch % ways != 0:
        raise ValueError(
            f"sharding splits the batch {ways} ways, so it must be a multiple of {ways}, got {batch}; "
            "split the rows or the heads, or pad the batch"
        )
    ways = count_ways(sharding, split.rows)
    for name, capacity, x in (("q", "capacity", call.q), ("k", "kv_capacity", call.segments[-1].k)):
        if (rows := x.shape[1]) % ways:
            raise ValueError(
                f"sharding splits the rows {ways} ways, so {name} needs a multiple of {ways}, got {rows}; "
                f"pad the arrays and give the mask {capacity}={rows + -rows % ways}, or split the heads"
            )


def _ask_for_sharding(reason: str) -> NoReturn:
    raise ValueError(
        f"{reason}. Pass sharding={_FORM} to say how to split the work, "
        "with None for an axis that every device should have whole"
    )


def _placements(call: Call) -> Iterator[tuple[Any, Split]]:
    """The mesh and the split of each argument that is on a mesh. The head dim counts as rows."""
    arrays = [call.q, *(x for k, v, _ in call.segments for x in (k, v))]
    masks = jax.tree.leaves([segment.mask for segment in call.segments])
    for index, x in enumerate(arrays + masks):
        placed = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
        if not isinstance(placed, NamedSharding) or placed.mesh.empty:
            continue
        if is_traced(x) and _spreads(placed.mesh, placed.mesh.auto_axes):
            _ask_for_sharding(_UNSEEN)
        batch, second, third, last = Split.of(placed.spec)
        if index < len(arrays):
            yield placed.mesh, Split(batch, second + last, third, ())
        else:
            yield placed.mesh, Split(batch, third + last, second if x.ndim == 4 else (), ())


def sharding_of(call: Call) -> NamedSharding | None:
    """The split of batch and heads that the arguments already have. None if there is nothing to split."""
    placements = list(_placements(call))
    meshes = [*(mesh for mesh, _ in placements), jax.sharding.get_abstract_mesh()]
    mesh = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), meshes[0])
    if not mesh.explicit_axes and not _spreads(mesh, mesh.auto_axes):
        return None
    if not placements and is_traced(call) and _spreads(mesh, mesh.auto_axes):
        _ask_for_sharding(_UNSEEN)
    batch, rows, heads = ({split[i] for _, split in placements if split[i]} for i in range(3))
    if _spreads(mesh, sum(rows, ())):
        _ask_for_sharding("attention's arguments are split along their rows or their head dim")
    if len(batch) > 1 or len(heads) > 1 or set(sum(batch, ())) & set(sum(heads, ())):
        _ask_for_sharding(f"attention's arguments are split in different ways: {batch=}, {heads=}")
    # Rows can only be on axes of one device here. The output keeps that type.
    q_rows = placements[0][1].rows if placements else ()
    return NamedSharding(mesh, P(next(iter(batch), ()), q_rows, next(iter(heads), ())))


# The identity, with the two checks that must wait until after tracing.
_guard_p = Primitive("rtcwm_no_gather")
_guard_p.def_impl(lambda x, *, has_split: x)
_guard_p.def_abstract_eval(lambda x, *, has_split: x)
ad.deflinear2(_guard_p, lambda cotangent, x, *, has_split: [cotangent])


def _lower_guard(context: Any, x: Any, *, has_split: bool) -> list[Any]:
    if devices_to_partition(context) > 1 and not has_split:
        _ask_for_sharding(_UNSEEN)
    return [x]


def _map_guard(_: Any, arrays: Any, mapped_axes: Any, *, has_split: bool) -> tuple[Array, int | None]:
    (x,), (axis,) = arrays, mapped_axes
    if axis is not None and (mesh_axes := jax.typeof(x).sharding.spec[axis]):
        raise ValueError(
            f"vmap over an axis that is split on the Explicit mesh axes {mesh_axes!r} would gather the "
            f"arguments. Make it part of their batch, where sharding={_FORM} can split it, or use shard_map"
        )
    return _guard_p.bind(x, has_split=has_split), axis


mlir.register_lowering(_guard_p, _lower_guard)
batching.fancy_primitive_batchers[_guard_p] = _map_guard


def refuse_gathers(call: Call, sharding: NamedSharding | None) -> Call:
    """The same call, which raises if it is later mapped or compiled in a way that would gather it."""
    return jax.tree.map(lambda x: _guard_p.bind(x, has_split=sharding is not None), call)
