"""One call over many devices. Each attends to whole rows for its own samples and heads.

A split of the rows is traded for a finer split of the heads by an all-to-all, and traded back after. So
every device has the same mask and the same work, however uneven the mask is along the rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from pallas_kernels.operands import Outputs
from rtcwm_jax.backends import devices
from rtcwm_jax.call import Call, Segment, repeat_kv_heads

Axes = tuple[str, ...]
_FORM = "NamedSharding(mesh, P(batch, rows, heads))"
_UNSEEN = (
    "attention is being compiled for several devices, and cannot see how Auto mesh axes split its arguments"
)


class _Split(NamedTuple):
    """The mesh axes that split each axis of an array."""

    batch: Axes
    rows: Axes
    heads: Axes
    dim: Axes

    @classmethod
    def of(cls, spec: P) -> "_Split":
        entries = [*spec, *[None] * (4 - len(spec))]
        return cls(*(entry if isinstance(entry, tuple) else (entry,) if entry else () for entry in entries))


def _count(sharding: NamedSharding, axes: Axes) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in axes)


def check_sharding(sharding: Any, call: Call) -> None:
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"sharding must be a {_FORM}, got {type(sharding).__name__}")
    spec = sharding.spec
    if spec.reduced or spec.unreduced or len(spec) > 4 or P.UNCONSTRAINED in spec or _Split.of(spec).dim:
        raise ValueError(f"sharding must be a {_FORM}, each a mesh axis, a tuple of them or None, got {spec}")
    split = _Split.of(spec)
    if taken := set(sum(split, ())) & set(jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(
            f"sharding must not name axes that a shard_map around it has split, got {sorted(taken)}"
        )
    batch, ways = call.q.shape[0], _count(sharding, split.batch)
    if batch % ways:
        raise ValueError(
            f"sharding splits the batch {ways} ways, so it must be a multiple of {ways}, got {batch}; "
            "split the rows or the heads, or pad the batch"
        )
    ways = _count(sharding, split.rows)
    for name, capacity, x in (("q", "capacity", call.q), ("k", "kv_capacity", call.segments[-1].k)):
        if (rows := x.shape[1]) % ways:
            raise ValueError(
                f"sharding splits the rows {ways} ways, so {name} needs a multiple of {ways}, got {rows}; "
                f"pad the arrays and give the mask {capacity}={rows + -rows % ways}, or split the heads"
            )


def _ask_for_sharding(reason: str) -> None:
    raise ValueError(
        f"{reason}. Pass sharding={_FORM} to say how to split the work, "
        "with None for an axis that every device should have whole"
    )


def sharding_of(call: Call) -> NamedSharding | None:
    """The split of batch and heads that the arguments already have, where it can be seen."""
    mesh: Any = jax.sharding.get_abstract_mesh()
    splits = []
    arrays = [(call.q, False), *((x, False) for segment in call.segments for x in segment[:2])]
    for x, is_mask in arrays + [(leaf, True) for *_, mask in call.segments for leaf in jax.tree.leaves(mask)]:
        traced = isinstance(x, jax.core.Tracer)
        placed = jax.typeof(x).sharding if traced else getattr(x, "sharding", None)
        if traced and any(placed.mesh.shape[axis] > 1 for axis in placed.mesh.auto_axes):  # type: ignore[union-attr]
            _ask_for_sharding(_UNSEEN)
        if isinstance(placed, NamedSharding) and not placed.mesh.empty:
            mesh = mesh if isinstance(mesh, jax.sharding.Mesh) else placed.mesh
            batch, rows, heads, dim = _Split.of(placed.spec)
            splits.append(
                _Split(batch, heads + dim, rows, ()) if is_mask else _Split(batch, rows + dim, heads, ())
            )
    free = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    if not mesh.explicit_axes and all(mesh.shape[axis] == 1 for axis in free):
        return None
    if mesh.auto_axes and not splits:
        return None
    batch, rows, heads, _ = ({split[i] for split in splits if split[i]} for i in range(4))
    if any(mesh.shape[axis] > 1 for axes in rows for axis in axes):
        _ask_for_sharding("attention's arguments are split along their rows or their head dim")
    if len(batch) > 1 or len(heads) > 1 or set(sum(batch, ())) & set(sum(heads, ())):
        _ask_for_sharding(f"attention's arguments are split in different ways: {batch=}, {heads=}")
    own_rows = splits[0].rows if splits else ()
    return NamedSharding(mesh, P(next(iter(batch), ()), own_rows, next(iter(heads), ())))


def on_one_device(attend: Callable[[Call], Outputs], call: Call) -> Outputs:
    """XLA cannot split a kernel or a loop over tiles: it would gather their operands on every device."""
    q = devices.when_partitioned(call.q, functools.partial(_ask_for_sharding, _UNSEEN))
    return attend(call._replace(q=q))


class _Heads(NamedTuple):
    """How heads are made to divide among the devices."""

    repeats: int  # of each kv head
    kv_heads: int  # after repeating
    padded: int  # kv heads after padding
    blocks: int  # each is padded at its own end, so that no head leaves the devices that hold it

    @classmethod
    def fit(cls, call: Call, head_ways: int, ways: int) -> "_Heads":
        """The fewest query heads on each device, and then the fewest repeats."""
        kv_heads = call.segments[0].k.shape[2]
        group = call.q.shape[2] // kv_heads
        divisors = (times for times in range(1, group + 1) if group % times == 0)
        repeats = min(divisors, key=lambda times: -(-kv_heads * times // ways) * (group // times))
        kv_heads *= repeats
        return cls(repeats, kv_heads, kv_heads + -kv_heads % ways, math.gcd(kv_heads, head_ways))

    def _resized(self, x: Array, axis: int, before: int, after: int) -> Array:
        if before == after:
            return x
        by_block = x.reshape(*x.shape[:axis], self.blocks, -1, *x.shape[axis + 1 :])
        extra = x.shape[axis] // before * (after - before) // self.blocks
        widths = [(0, extra if i == axis + 1 else 0, 0) for i in range(by_block.ndim)]
        return lax.collapse(lax.pad(by_block, jnp.zeros((), x.dtype), widths), axis, axis + 2)

    def pad(self, call: Call) -> Call:
        grow = functools.partial(self._resized, before=self.kv_heads, after=self.padded)
        if self.repeats > 1:
            call = repeat_kv_heads(call, self.repeats)
        segments = tuple(
            Segment(grow(k, 2), grow(v, 2), jax.tree.map(lambda x: grow(x, 1) if _per_head(x) else x, mask))
            for k, v, mask in call.segments
        )
        return call._replace(q=grow(call.q, 2), segments=segments)

    def unpad(self, x: Array) -> Array:
        return self._resized(x, 2, self.padded, self.kv_heads)


def _per_head(mask_leaf: Array) -> bool:
    return mask_leaf.ndim == 4 and mask_leaf.shape[1] > 1


def _specs(call: Call, split: _Split) -> Call:
    """Where each argument lies on entry. Earlier segments are a cache, which stays split by heads."""
    by_rows, all_heads = P(*split[:3]), split.heads + split.rows
    by_heads = P(split.batch, None, all_heads)

    def of_mask(leaf: Array) -> P:
        batch = split.batch if len(leaf) == len(call.q) else None
        return P(batch, all_heads) if _per_head(leaf) else P(batch)

    arrays: list[Any] = [by_heads] * (len(call.segments) - 1) + [by_rows]
    segments = (
        Segment(spec, spec, jax.tree.map(of_mask, segment.mask))
        for spec, segment in zip(arrays, call.segments, strict=True)
    )
    return Call._make((by_rows, tuple(segments), P(), call.options))


def _exchanged(attend: Callable[[Call], Outputs], row_axes: Axes, call: Call) -> Outputs:
    def exchange(x: Array, split_axis: int = 2, concat_axis: int = 1) -> Array:
        return lax.all_to_all(x, row_axes, split_axis, concat_axis, tiled=True) if row_axes else x

    *cache, (k, v, mask) = call.segments
    own = Segment(exchange(k), exchange(v), mask)
    outputs = attend(call._replace(q=exchange(call.q), segments=(*cache, own)))
    return Outputs(*(exchange(x, 1, 2) for x in outputs))


def on_many_devices(attend: Callable[[Call], Outputs], call: Call, sharding: NamedSharding) -> Outputs:
    """Runs `attend` on each device's share of a checked call."""
    context = jax.sharding.get_abstract_mesh()
    given: Any = context if context.manual_axes else sharding.mesh
    free = tuple(axis for axis in given.axis_names if axis not in given.manual_axes)
    # With every axis Auto, XLA moves each argument to where `_specs` wants it, from wherever it is.
    mesh = given.update(
        axis_types=tuple(AxisType.Auto if t == AxisType.Explicit else t for t in given.axis_types)
    )
    split = _Split.of(sharding.spec)
    head_ways = _count(sharding, split.heads)
    heads = _Heads.fit(call, head_ways, head_ways * _count(sharding, split.rows))
    result = split._replace(heads=() if call.q.shape[2] % head_ways else split.heads)[:3]

    def run(call: Call) -> Outputs:
        call = heads.pad(call)
        specs = _specs(call, split)
        each = functools.partial(_exchanged, attend, split.rows)
        outputs = jax.shard_map(each, mesh=mesh, in_specs=(specs,), out_specs=specs.q)(call)
        return lax.with_sharding_constraint(
            Outputs(*map(heads.unpad, outputs)), NamedSharding(mesh, P(*result))
        )

    typed = P(*(tuple(axis for axis in axes if axis in given.explicit_axes) for axes in result))
    return jax.sharding.auto_axes(run, axes=free, out_sharding=NamedSharding(given.abstract_mesh, typed))(
        call
    )
