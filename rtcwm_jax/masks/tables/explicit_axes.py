"""Working out tiles from arrays that are split along Explicit mesh axes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def split_of(x: Any, axis: int) -> Any:
    """The Explicit mesh axes that split this axis of `x`, or None."""
    return jax.typeof(x).sharding.spec[axis]


def on_any_mesh(function: Callable[..., Any], batch: Any, heads: Any, *arguments: Any) -> Any:
    """`function(*arguments)`, whose results are [batch, heads, ...], split as given.

    On Explicit axes each gather and sort would have to say how it is split, so XLA is left to choose.
    """
    for leaf in jax.tree.leaves(arguments):
        if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            sharding = NamedSharding(mesh, PartitionSpec(batch, heads))
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(
                *arguments
            )
    return function(*arguments)
