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
from rtcwm_jax.backends.interface import Call, Segment
from rtcwm_jax.sharding.find_split import Axes, Split, count_ways


class _HeadPadding(NamedTuple):
    """How heads are made to divide among the devices."""

    repeats: int  # of each kv head
    kv_heads: int  # after repeating
    padded: int  # kv heads after padding
    blocks: int  # each is padded at its own end, so that no head leaves the devices that hold it

    @classmethod
    def fit(cls, call: Call, head_ways: int, ways: int) -> "_HeadPadding":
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
            call = call.with_repeated_kv_heads(self.repeats)
        segments = tuple(
            Segment(grow(k, 2), grow(v, 2), jax.tree.map(lambda x: grow(x, 1) if _per_head(x) else x, mask))
            for k, v, mask in call.segments
        )
        return call._replace(q=grow(call.q, 2), segments=segments)

    def unpad(self, x: Array) -> Array:
        return self._resized(x, 2, self.padded, self.kv_heads)


def _per_head(mask_leaf: Array) -> bool:
    return mask_leaf.ndim == 4 and mask_leaf.shape[1] > 1


def _specs(call: Call, split: Split) -> Call:
    """Where each argument lies on entry. Earlier segments are a cache, which stays split by heads."""
    by_rows, all_heads = P(*split[:3]), split.heads + split.rows
    by_heads = P(split.batch, None, all_heads)

    def of_mask(leaf: Array) -> P:
        batch = split.batch if leaf.shape[0] == call.q.shape[0] else None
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
    if not free:
        return attend(call)
    # On Auto axes, XLA moves each argument to where `_specs` wants it, from wherever it is.
    types = (AxisType.Auto if axis in free else AxisType.Manual for axis in given.axis_names)
    mesh = given.abstract_mesh.update(axis_types=tuple(types))
    if not context.manual_axes:
        # This names the devices. A program with cuDNN in it may name them under one set of axis types only.
        call = call._replace(
            scale=jax.shard_map(lambda x: x, mesh=given, in_specs=P(), out_specs=P())(call.scale)
        )
    split = Split.of(sharding.spec)
    head_ways = count_ways(sharding, split.heads)
    heads = _HeadPadding.fit(call, head_ways, head_ways * count_ways(sharding, split.rows))
    result = split[:2] if call.q.shape[2] % head_ways else split[:3]

    def run(call: Call) -> Outputs:
        call = heads.pad(call)
        specs, each = _specs(call, split), functools.partial(_exchanged, attend, split.rows)
        outputs = jax.shard_map(each, mesh=mesh, in_specs=(specs,), out_specs=specs.q)(call)
        outputs = Outputs(*map(heads.unpad, outputs))
        return lax.with_sharding_constraint(outputs, NamedSharding(mesh, P(*result)))

    typed = P(*(tuple(axis for axis in axes if axis in given.explicit_axes) for axes in result))
    return jax.sharding.auto_axes(run, axes=free, out_sharding=NamedSharding(given.abstract_mesh, typed))(
        call
    )
