"""Where the arrays around attention lie on a mesh. On Explicit axes JAX moves nothing unless told to."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from pallas_kernels.operands import Keys
from rtcwm_jax.sharding.find_split import Split, count_ways


def explicit_sharding(x: Array) -> NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def placed_as(x: Array, like: Array) -> Array:
    sharding = explicit_sharding(like)
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def with_whole_rows(x: Array) -> Array:
    """`x`, not split along its second axis."""
    if (sharding := explicit_sharding(x)) is None:
        return x
    batch, _, *rest = sharding.spec
    return jax.sharding.reshard(x, sharding.update(spec=P(batch, None, *rest)))


def placed_alike(arrays: Iterable[Array]) -> list[Array]:
    """The arrays with whole rows, each split as the most finely split of them is."""
    arrays = [with_whole_rows(x) for x in arrays]
    model = max(arrays, key=lambda x: sum(axes is not None for axes in jax.typeof(x).sharding.spec))
    return [placed_as(x, model) for x in arrays]


def vary_alike(tree: Any) -> Any:
    """Marks every array as varying wherever any does. The gradient of a shared one is then summed."""

    def axes_of(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: lax.pcast(leaf, tuple(sorted(axes - axes_of(leaf))), to="varying"), tree)


def as_cache(x: Keys, sharding: NamedSharding | None) -> Keys:
    """`x` where `attention(sharding=...)` reads a cache: by heads, over the axes that split heads or rows."""
    if sharding is None:
        return x
    context = jax.sharding.get_abstract_mesh()
    mesh: Any = context if context.manual_axes else sharding.mesh
    split = Split.of(sharding.spec)
    heads = split.heads + split.rows
    wanted = split.batch, (), () if x.shape[2] % count_ways(sharding, heads) else heads
    for kind, place in (
        (mesh.explicit_axes, jax.sharding.reshard),
        (mesh.auto_axes, lax.with_sharding_constraint),
    ):
        if kind:
            x = place(x, NamedSharding(mesh, P(*(tuple(a for a in axes if a in kind) for axes in wanted))))
    return x
