"""Checks of sizes and lengths, with errors that name the argument, what was expected and what came."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int32

from pallas_kernels.bits import AnyArray
from pallas_kernels.operands import Keys, Queries

# Tile tables grow with the square of the rows, and take about 1.5 GiB at this limit.
MAX_ROWS = 2**20
# A run mask's `allows` grows with the square of the runs.
MAX_RUNS = 2**14
_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


@contextlib.contextmanager
def usual_modes() -> Iterator[None]:
    """Suspends the caller's strict promotion modes and `disable_jit`, which are meant for their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        yield


def is_traced(value: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def require_array(name: str, value: Any) -> None:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")


def check_array(name: str, x: Any) -> None:
    require_array(name, x)
    if len(x.shape) != 4 or 0 in x.shape[2:]:
        raise ValueError(
            f"{name} must be [batch, rows, heads, dim] with heads and dim above 0, got shape {x.shape}"
        )
    if any(map(jax.export.is_symbolic_dim, x.shape[1:])):
        raise ValueError(
            f"only the batch of {name} may be symbolic, got shape {x.shape}; give the mask a capacity"
        )
    if not isinstance(x.dtype, np.dtype) or jax.dtypes.canonicalize_dtype(x.dtype) not in _DTYPES:
        raise TypeError(f"{name} must be a JAX or NumPy array of bfloat16, float16 or float32, got {x.dtype}")
    static_int(f"the rows of {name}", x.shape[1])


def check_keys(q: Queries, k: Keys, name: str = "k", own_dim: bool = False) -> None:
    check_array(name, k)
    if jax.dtypes.canonicalize_dtype(k.dtype) != jax.dtypes.canonicalize_dtype(q.dtype):
        raise TypeError(f"{name} must have q's dtype {q.dtype}, got {k.dtype}")
    if k.shape[0] != q.shape[0] or not (own_dim or k.shape[3] == q.shape[3]):
        shared = "batch" if own_dim else "batch and head dim"
        raise ValueError(f"{name} must have the {shared} of q {q.shape}, got shape {k.shape}")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"q's heads must be a multiple of {name}'s, got {q.shape[2]} and {k.shape[2]}")


def as_array(name: str, value: Any) -> AnyArray:
    """Converts `value` to an array: a NumPy one if it is concrete, so that it can be checked at once."""
    try:
        return jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a number or a rectangular array of numbers: {error}") from error


def flags(name: str, value: Any, traced_numbers: bool = False) -> AnyArray:
    """Returns an array in which nonzero means True. An additive mask would be inverted, so it is refused.

    Traced numbers cannot be checked here: a caller that takes them must give NaN for invalid ones.
    """
    array = value if isinstance(value, jax.Array) else as_array(name, value)
    if array.dtype == bool:
        return array
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"{name} must hold booleans or real numbers, got {array.dtype}")
    remedy = "for an additive mask pass `mask == 0`"
    with jax.ensure_compile_time_eval():  # A concrete array is checked on its device, even inside `jit`.
        if not is_traced(array) and not (array >= 0).all():
            raise ValueError(f"{name} must not be negative or NaN; {remedy}")
    if is_traced(array) and not traced_numbers:
        raise TypeError(f"{name} must be boolean when traced, got {array.dtype}; {remedy}, else `mask != 0`")
    return array


def finite(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def static_bool(name: str, value: Any) -> bool:
    if is_traced(value):
        raise TypeError(f"{name} must be a Python bool, got a traced value; make it a static argument of jit")
    if not isinstance(value, int | np.bool_):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def static_int(name: str, value: Any, lowest: int = 0, highest: int = MAX_ROWS, remedy: str = "") -> int:
    """Returns `value` as a Python int within bounds. `remedy` ends the error for a traced or array value."""
    if is_traced(value) or np.ndim(value) > 0:
        came = "a traced value" if is_traced(value) else f"an array of shape {np.shape(value)}"
        raise ValueError(f"{name} must be one concrete integer, got {came}{remedy}")
    number = np.asarray(value).item()
    if not isinstance(number, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not lowest <= int(number) <= highest:
        raise ValueError(f"{name} must be between {lowest} and {highest}, got {number}")
    return int(number)


def int_leaf(name: str, value: Any, rank: int, highest: int = MAX_ROWS) -> Int32[AnyArray, "batch *rest"]:
    """Returns counts as int32 with a batch axis. They come with `rank` axes, or one more if per sample."""
    array = as_array(name, value)
    if array.ndim not in (rank, rank + 1) or 0 in array.shape[array.ndim - rank :]:
        shapes = "a scalar or [batch]" if rank == 0 else "[runs] or [batch, runs], and not empty"
        raise ValueError(f"{name} must be {shapes}, got shape {array.shape}")
    if array.dtype.kind not in "iub" and array.size != 0:
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if not is_traced(array):
        for extreme in (array.min(initial=0), array.max(initial=0)):
            static_int(name, extreme, highest=highest)
    elif array.dtype.itemsize > 4:
        array = array.clip(-1, np.iinfo(np.int32).max)  # A large value must not wrap round to a valid one.
    return array.astype(np.int32) if array.ndim > rank else array.astype(np.int32)[None]


def common_batch(**leaves: AnyArray) -> int:
    sizes = {name: leaf.shape[0] for name, leaf in leaves.items() if leaf.shape[0] != 1}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"per-sample arguments must have the same batch size, got {sizes}")
    return broadcast_size(*sizes.values())


def broadcast_size(*sizes: int) -> int:
    """Returns the size to which `sizes`, each 1 or the same, broadcast. It may be 0, or symbolic."""
    return next((size for size in sizes if size != 1), 1)


def with_batch(leaf: AnyArray, batch: int) -> AnyArray:
    if leaf.shape[0] == batch:
        return leaf
    return (
        jnp.broadcast_to(leaf, (batch, *leaf.shape[1:]))
        if jax.export.is_symbolic_dim(batch)
        else leaf.repeat(batch, axis=0)
    )


def sample_by_sample(function: Callable[..., Any], *arguments: Any) -> Any:
    """Loops `function` over a symbolic batch, since tables and kernels need a concrete batch size."""
    leaves, tree = jax.tree.flatten(arguments)

    def one(own: dict[int, AnyArray]) -> Any:
        sample = jax.tree.unflatten(tree, [own[i][None] if i in own else x for i, x in enumerate(leaves)])
        return jax.tree.map(lambda x: x[0], function(*sample))

    return jax.lax.map(
        one, {i: x for i, x in enumerate(leaves) if x.ndim and jax.export.is_symbolic_dim(x.shape[0])}
    )


def with_common_batch(**leaves: AnyArray) -> list[AnyArray]:
    """Broadcasts the leaves to one batch size, so that `vmap`, `scan` and `shard_map` can slice a mask."""
    batch = common_batch(**leaves)
    return [with_batch(leaf, batch) for leaf in leaves.values()]


def refuse_known(wrong: Bool[AnyArray, " batch"], message: str, value: AnyArray) -> None:
    """Raises if `wrong` is concrete and true of any sample. A traced invalid sample gives NaN later."""
    if not is_traced(wrong) and np.any(wrong):
        raise ValueError(f"{message}, got {np.broadcast_to(value, wrong.shape)[np.argmax(wrong)]}")
