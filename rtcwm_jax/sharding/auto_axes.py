"""Runs a whole model's call with XLA choosing the shardings inside it, on Auto and Explicit axes alike.

Explicit axes have no rule for rows that the devices do not divide, and need every projection's output spelled
out. So a call switches them to Auto, and gives its results their shardings as it switches back.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from rtcwm_jax.sharding.find_split import MeshAxes, count_shards, mesh_in_use
from rtcwm_jax.sharding.placement import cache_axes, sharded_over


def sharded_by_rows(x: Array, sharding: NamedSharding | None) -> Array:
    """Shards [batch, rows, features] as `sharding` splits the batch and the rows. The axes must be Auto."""
    if sharding is None:
        return x
    return lax.with_sharding_constraint(
        x, NamedSharding(mesh_in_use(sharding), P(*MeshAxes.of(sharding.spec)[:2]))
    )


def _result_axes(x: Array, sharding: NamedSharding) -> tuple[Any, ...]:
    """Keys and values are split as a cache is, and all else by its batch."""
    batch = MeshAxes.of(sharding.spec).batch
    if x.ndim == 0 or x.shape[0] % count_shards(sharding, batch):
        return ()
    return cache_axes(x, sharding) if x.ndim == 4 else (batch,)


def with_auto_axes(
    function: Callable[..., Any], sharding: NamedSharding | None, arguments: tuple[Any, ...], placed: bool
) -> Any:
    """Returns `function(*arguments)`, sharded as activations and caches are if `placed`, else replicated."""
    if sharding is None:
        if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(arguments)):
            raise ValueError(
                "the model's weights or arguments are split over devices. Build it with "
                "sharding=NamedSharding(mesh, P(batch, rows, heads)) to say how to split the work"
            )
        return function(*arguments)
    mesh = mesh_in_use(sharding)
    if mesh.explicit_axes:
        auto = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(auto):
            results = function(*jax.sharding.reshard(arguments, P()))
    else:
        results = function(*arguments)
    return jax.tree.map(lambda x: sharded_over(x, mesh, _result_axes(x, sharding) if placed else ()), results)
