"""What every attention over tables is given, and the row arithmetic they share."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tables import TileMap

Index = Int32[Array, ""]
Queries = Float[Array, "batch q_rows heads dim"]
Keys = Float[Array, "batch kv_rows kv_heads dim"]
PerQuery = Float32[Array, "batch q_rows heads"]
# How many of an array's rows are real; None if all are. The rest may hold anything, NaN included.
RealRows = Int32[Array, " #batch"] | None
# (block_q, block_kv) -> one map for each key array.
TileSource = Callable[[int, int], tuple[TileMap, ...]]

# Below this, rounding an LSE to float32 changes the weights that it gives by at most 2**-10 of their size.
_LARGEST_LSE = 2**15


class Operands(NamedTuple):
    """Queries, and one or more arrays of keys that share a softmax, such as a cache and a new chunk."""

    q: Queries
    k: tuple[Keys, ...]
    v: tuple[Keys, ...]
    scale: Float32[Array, " batch"]  # positive, or NaN to spoil a sample
    q_rows: RealRows
    kv_rows: tuple[RealRows, ...]


class Outputs(NamedTuple):
    """A forward pass's results, or their cotangents."""

    out: Queries
    lse: PerQuery  # natural log; -inf where a row sees no key


class Residuals(NamedTuple):
    """What a forward pass leaves for the backward."""

    out: Queries
    lse: PerQuery
    # What rounding to 16 bits took from `out`. A row that attends mostly to one key has ds = p * (dp - delta)
    # with dp and delta nearly equal, and a delta from the rounded `out` alone puts dq off by several percent.
    rounding_error: Queries | None = None


class Gradients(NamedTuple):
    dq: Queries
    dk: tuple[Keys, ...]
    dv: tuple[Keys, ...]


def zero_padding(x: Float[Array, "batch rows heads dim"], rows: RealRows) -> Array:
    if rows is None:
        return x
    return jnp.where((jnp.arange(x.shape[1]) < rows[:, None])[:, :, None, None], x, 0)


def pad_rows(x: Float[Array, "batch rows *rest"], block: int, fill: float = 0) -> Array:
    """Pads to a whole number of tiles."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % block)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)


def join_rows(arrays: tuple[Keys, ...], rows: tuple[RealRows, ...], block: int) -> Keys:
    """One finite array of whole tiles, in the order of `tables.join_keys`."""
    return jnp.concatenate(
        [pad_rows(zero_padding(*pair), block) for pair in zip(arrays, rows, strict=True)], 1
    )


def split_rows(joined: Keys, like: tuple[Keys, ...], block: int) -> tuple[Keys, ...]:
    """Undoes `join_rows`."""
    pieces, start = [], 0
    for array in like:
        rows = array.shape[1]
        pieces.append(joined[:, start : start + rows].astype(array.dtype))
        start += rows + -rows % block
    return tuple(pieces)


def trusted(lse: PerQuery) -> PerQuery:
    """NaN where the logits are so large that a backward pass could not rebuild the weights from `lse`."""
    return jnp.where(abs(lse) < _LARGEST_LSE, lse, jnp.nan)


def lse_and_delta(outputs: Residuals, cotangents: Outputs) -> tuple[PerQuery, PerQuery]:
    """(lse, delta), for which p = exp(s - lse) and ds = p * (dp - delta).

    A row that saw no key gets lse = +inf and delta = 0, which silences it whatever finite cotangents it has.
    """
    out = outputs.out.astype(jnp.float32)
    if outputs.rounding_error is not None:
        out += outputs.rounding_error
    delta = (out * cotangents.out.astype(jnp.float32)).sum(-1) - cotangents.lse
    blind = outputs.lse == -jnp.inf
    return jnp.where(blind, jnp.inf, trusted(outputs.lse)), jnp.where(blind, 0, delta)
