"""Running totals, searches and compaction in few kernels.

On a GPU, XLA makes a kernel of each step of a cumulative sum or a binary search, and their launches take
longer than their work. At the sizes of tables, brute force in one or two reductions is quicker.
"""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, Shaped

from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import count_tiles
from rtcwm_jax.masks.tables.layout import prevent_folding

# A reduction over this many elements takes a GPU about as long as a launch.
_BRUTE_FORCE = 2**22
_ONE_LEVEL = 256


def is_quick(*shape: int) -> bool:
    """Says whether brute force over an array of this shape beats a search."""
    return math.prod(shape) <= _BRUTE_FORCE


def _in_rows(x: Shaped[Array, "*rest items"], fill: int) -> Shaped[Array, "*rest rows columns"]:
    """Pads and folds the last axis into a nearly square matrix."""
    *rest, items = x.shape
    columns = 1 << (items.bit_length() - 1) // 2
    padded = jnp.pad(x, [(0, 0)] * len(rest) + [(0, -items % columns)], constant_values=fill)
    return padded.reshape(*rest, count_tiles(items, columns), columns)


def running(kind: Literal["sum", "max"], x: Shaped[AnyArray, "*rest items"]) -> AnyArray:
    """Returns the running sum or maximum along the last axis, of numbers that are not negative."""
    name, items = {"sum": "add", "max": "maximum"}[kind], x.shape[-1]
    x = x.astype(np.int32) if x.dtype == bool else x
    if isinstance(x, np.ndarray):
        return getattr(np, name).accumulate(x, -1, x.dtype)
    # The steps of a long cumulative sum are so many that far more brute force pays.
    if not is_quick(items, math.isqrt(items) // 16):
        return getattr(lax, f"cum{kind}")(x, x.ndim - 1)

    def up_to(x: Array, offset: int) -> Array:
        before = jnp.tri(x.shape[-1], k=offset, dtype=bool)
        return getattr(jnp, kind)(jnp.where(before, x[..., None, :], 0), -1).astype(x.dtype)

    if items <= _ONE_LEVEL:
        return up_to(x, 0)
    in_row = up_to(_in_rows(x, 0), 0)
    return lax.collapse(getattr(jnp, name)(in_row, up_to(in_row[..., -1], -1)[..., None]), -2)[..., :items]


def run_ends(
    lengths: Int32[AnyArray, "batch runs"], rows: int
) -> tuple[Int32[AnyArray, "batch runs"], Bool[AnyArray, " batch"]]:
    """Returns the row after each run, and whether each sample's lengths fit in `rows`, as they must."""
    xp = namespace(lengths)
    lengths = xp.where(lengths < 0, rows + 1, xp.minimum(lengths, rows + 1))
    ends = running("sum", lengths)
    # The sum of very many lengths may wrap round, but not before it has passed `rows`.
    return ends, ends[:, -1] <= rows if lengths.shape[1] * (rows + 1) < 2**31 else (ends <= rows).all(1)


def step_function(
    starts: Int32[AnyArray, " steps"], heights: Int32[AnyArray, " steps"], rows: int
) -> Int32[AnyArray, " rows"]:
    """Returns for each row the height of the last step that starts by then, or 0. Neither may decrease."""
    xp = namespace(starts, heights)
    row = xp.arange(rows, dtype=np.int32)
    if xp is jnp and is_quick(len(starts), rows):
        return jnp.where(starts <= row[:, None], heights, 0).max(1)
    return xp.pad(heights, (1, 0))[rank(starts, row)]


def rank(ascending: Int32[AnyArray, " items"], values: AnyArray) -> AnyArray:
    """Counts, for each value, the entries of `ascending` that are no greater."""
    if isinstance(ascending, np.ndarray):
        return np.searchsorted(ascending, values, side="right")

    def count(entries: Array) -> Array:
        return (entries <= values[..., None]).sum(-1, dtype=np.int32)

    if is_quick(ascending.size, values.size):
        return count(ascending)
    if is_quick(math.isqrt(ascending.size), values.size):
        rows = _in_rows(ascending, np.iinfo(np.int32).max)
        row = count(rows[:-1, -1])
        return row * rows.shape[1] + count(rows.at[row].get(mode="promise_in_bounds"))
    return jnp.searchsorted(
        ascending, prevent_folding(jnp.asarray(values)), side="right", method="scan_unrolled"
    )


def compact(flags: Bool[Array, "*grid"], limit: int) -> tuple[Int32[Array, "*grid"], Int32[Array, " limit"]]:
    """Returns each set flag's index among the set flags, and the flat positions of the first `limit`."""
    count = running("sum", flags.reshape(-1))
    entries = jnp.minimum(rank(count, jnp.arange(limit, dtype=np.int32)), flags.size - 1)
    return count.reshape(flags.shape) - 1, entries
