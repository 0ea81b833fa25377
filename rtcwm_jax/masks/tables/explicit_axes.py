"""Support for building tables from arrays that are sharded over Explicit mesh axes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def split_of(x: Any, axis: int) -> Any:
    """Returns the Explicit mesh axes over which this axis of `x` is sharded, or None."""
    return jax.typeof(x).sharding.spec[axis]


def on_any_mesh(function: Callable[..., Any], batch: Any, heads: Any, *arguments: Any) -> Any:
    """Calls `function(*arguments)`, and shards its [batch, heads, ...] results over `batch` and `heads`.

    On Explicit axes each gather and sort would have to state its sharding, so the call makes them Auto.
    """
    for leaf in jax.tree.leaves(arguments):
        if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            sharding = NamedSharding(mesh, PartitionSpec(batch, heads))
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(
                *arguments
            )
    return function(*arguments)
