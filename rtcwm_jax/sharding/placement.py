"""Shards the arrays around attention, since on Explicit mesh axes JAX reshards nothing unless told to."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from pallas_kernels.operands import Keys
from rtcwm_jax.sharding.find_split import Axes, MeshAxes, count_shards, mesh_in_use


def explicit_sharding(x: Array) -> NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def sharded_like(x: Array, like: Array) -> Array:
    sharding = explicit_sharding(like)
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def with_unsharded_rows(x: Array) -> Array:
    """Returns `x` with its second axis, the rows, unsharded."""
    if (sharding := explicit_sharding(x)) is None:
        return x
    batch, _, *rest = sharding.spec
    return jax.sharding.reshard(x, sharding.update(spec=P(batch, None, *rest)))


def sharded_alike(arrays: Iterable[Array]) -> list[Array]:
    """Returns the arrays with unsharded rows, each sharded like the one with the most sharded axes."""
    arrays = [with_unsharded_rows(x) for x in arrays]
    finest = max(arrays, key=lambda x: sum(axes is not None for axes in jax.typeof(x).sharding.spec))
    return [sharded_like(x, finest) for x in arrays]


def vary_alike(tree: Any) -> Any:
    """Marks every array as varying over the manual axes where any does, so a shared one's gradient sums."""

    def axes_of(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: lax.pcast(leaf, tuple(sorted(axes - axes_of(leaf))), to="varying"), tree)


def sharded_over(x: Array, mesh: Any, wanted: Iterable[Axes]) -> Array:
    """Shards each axis of `x` over its mesh axes in `wanted`, whether those are Explicit or Auto."""
    for axes_of_type, apply_sharding in (
        (mesh.explicit_axes, jax.sharding.reshard),
        (mesh.auto_axes, lax.with_sharding_constraint),
    ):
        if axes_of_type:
            x = apply_sharding(
                x, NamedSharding(mesh, P(*(tuple(a for a in axes if a in axes_of_type) for axes in wanted)))
            )
    return x


def cache_axes(x: Keys, sharding: NamedSharding) -> tuple[Axes, Axes, Axes]:
    """Returns how `attention` reads a cache: by heads, over the mesh axes of both heads and rows."""
    split = MeshAxes.of(sharding.spec)
    heads = split.heads + split.rows
    return split.batch, (), () if x.shape[2] % count_shards(sharding, heads) else heads


def sharded_as_cache(x: Keys, sharding: NamedSharding | None) -> Keys:
    return x if sharding is None else sharded_over(x, mesh_in_use(sharding), cache_axes(x, sharding))
