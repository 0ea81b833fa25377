"""Runs one call over many devices, each of which attends over the whole sequence for its samples and heads.

Sequence parallelism is as in Ulysses: an all-to-all trades the sharding of the rows for a finer sharding of
the heads, and another trades it back. So every device has the same mask and the same work, however uneven the
mask is along the sequence.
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
from rtcwm_jax.sharding.find_split import Axes, MeshAxes, count_shards, mesh_in_use


class _HeadPadding(NamedTuple):
    """How kv heads are repeated and padded so that they divide evenly among the devices.

    Attributes:
        repeats: the copies of each kv head.
        kv_heads: the kv heads after repeating.
        padded: the kv heads after padding too.
        blocks: the heads form this many groups, each padded at its own end so that no head changes device.
    """

    repeats: int
    kv_heads: int
    padded: int
    blocks: int

    @classmethod
    def fit(cls, call: Call, head_shards: int, shards: int) -> "_HeadPadding":
        """Chooses the fewest query heads on each device, and among equals the fewest repeats."""
        kv_heads = call.segments[0].k.shape[2]
        group = call.q.shape[2] // kv_heads
        divisors = (times for times in range(1, group + 1) if group % times == 0)
        repeats = min(divisors, key=lambda times: -(-kv_heads * times // shards) * (group // times))
        kv_heads *= repeats
        return cls(repeats, kv_heads, kv_heads + -kv_heads % shards, math.gcd(kv_heads, head_shards))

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
            Segment(k, v, jax.tree.map(lambda x: grow(x, 1) if _per_head(x) else x, mask))
            for k, v, mask in call.segments
        )
        return call._replace(q=grow(call.q, 2), segments=segments).map_kv(lambda x: grow(x, 2))

    def unpad(self, x: Array) -> Array:
        return self._resized(x, 2, self.padded, self.kv_heads)


def _per_head(mask_leaf: Array) -> bool:
    return mask_leaf.ndim == 4 and mask_leaf.shape[1] > 1


def _in_specs(call: Call, split: MeshAxes) -> Call:
    """Returns the `in_specs` of a call. Earlier segments are a cache, which stays sharded by heads."""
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
    return Call._make((by_rows, tuple(segments), P(), call.options, call.calibration and by_heads))


def _with_rows(x: Array, rows: int) -> Array:
    """Pads `x` with zeros to `rows`."""
    if rows == x.shape[1]:
        return x
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, (rows - x.shape[1]) * (i == 1), 0) for i in range(x.ndim)])


def _map_own_arrays(function: Callable[[Array, Array], Array], call: Call, like: Call) -> Call:
    """Maps q and the last segment's k and v, each together with its counterpart in `like`."""
    (*cache, (k, v, mask)), kv = call.segments, like.segments[-1].k
    return call._replace(
        q=function(call.q, like.q), segments=(*cache, Segment(function(k, kv), function(v, kv), mask))
    )


def _attend_with_all_to_all(
    attend: Callable[[Call], Outputs], row_axes: Axes, unpadded: Call, call: Call
) -> Outputs:
    """The rows are padded only while they are split, so masks and kernels never see that padding."""
    if not row_axes:
        return attend(call)

    def whole_rows(x: Array, like: Array) -> Array:
        return lax.all_to_all(x, row_axes, 2, 1, tiled=True)[:, : like.shape[1]]

    outputs = attend(_map_own_arrays(whole_rows, call, unpadded))
    rows = call.q.shape[1] * lax.axis_size(row_axes)
    return Outputs(*(lax.all_to_all(_with_rows(x, rows), row_axes, 1, 2, tiled=True) for x in outputs))


def sharded_attention(attend: Callable[[Call], Outputs], call: Call, sharding: NamedSharding) -> Outputs:
    """Runs `attend` on each device's shard of a checked call."""
    context = jax.sharding.get_abstract_mesh()
    given: Any = mesh_in_use(sharding)
    free = tuple(axis for axis in given.axis_names if axis not in given.manual_axes)
    if not free:
        return attend(call)
    # On Auto axes, XLA reshards each argument to its spec from whatever sharding it has.
    types = (AxisType.Auto if axis in free else AxisType.Manual for axis in given.axis_names)
    mesh = given.abstract_mesh.update(axis_types=tuple(types))
    if not context.manual_axes:
        # This identity ties the program to the mesh's devices. A program that calls cuDNN may name them under
        # only one set of axis types.
        call = call._replace(
            scale=jax.shard_map(lambda x: x, mesh=given, in_specs=P(), out_specs=P())(call.scale)
        )
    split = MeshAxes.of(sharding.spec)
    head_shards, row_shards = count_shards(sharding, split.heads), count_shards(sharding, split.rows)
    heads = _HeadPadding.fit(call, head_shards, head_shards * row_shards)
    rows = call.q.shape[1]
    out_axes = split.batch, split.rows, () if call.q.shape[2] % head_shards else split.heads

    def run(call: Call) -> Outputs:
        padded = _map_own_arrays(
            lambda x, _: _with_rows(x, x.shape[1] + -x.shape[1] % row_shards), call, call
        )
        padded = heads.pad(padded)
        specs = _in_specs(padded, split)
        per_device = functools.partial(_attend_with_all_to_all, attend, split.rows, call)
        # The `jit` keeps constants inside. As an argument of a `shard_map`, an empty one crashes XLA.
        outputs = jax.shard_map(jax.jit(per_device), mesh=mesh, in_specs=(specs,), out_specs=specs.q)(padded)
        outputs = Outputs(*(heads.unpad(x)[:, :rows] for x in outputs))
        return lax.with_sharding_constraint(outputs, NamedSharding(mesh, P(*out_axes)))

    # An Explicit axis must divide what it splits.
    typed = out_axes[0], () if rows % row_shards else out_axes[1], out_axes[2]
    explicit_spec = P(*(tuple(axis for axis in axes if axis in given.explicit_axes) for axes in typed))
    out_sharding = NamedSharding(given.abstract_mesh, explicit_spec)
    return jax.sharding.auto_axes(run, axes=free, out_sharding=out_sharding)(call)
