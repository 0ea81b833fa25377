"""The inputs and outputs that all the kernels share, and functions to pad and join sequences."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tables import TileMap

Index = Int32[Array, ""]
Queries = Float[Array, "batch q_rows heads dim"]
Keys = Float[Array, "batch kv_rows kv_heads dim"]
PerQuery = Float32[Array, "batch q_rows heads"]
# This is each sample's sequence length before its padding, or None if there is no padding. Padding may hold
# anything, NaN included.
RealRows = Int32[Array, " #batch"] | None
# Given (block_q, block_kv), it builds the mask's table for each key array.
TileSource = Callable[[int, int], tuple[TileMap, ...]]

# Below this, rounding the LSE to float32 puts a relative error of at most 2**-10 into the recomputed P.
_LARGEST_LSE = 2**15


class Scales(NamedTuple):
    """The factors that turn 8-bit operands into the numbers they stand for. q and k are int8, and v is e4m3.

    Attributes:
        q, k: one for each row. NaN stands for a row that was not finite.
        v: one for each row, which is positive and finite. Kernels are fastest where all of a head's are 1.
        v_level: a further factor for all of a head's values.
        dtype: that of the output.
    """

    q: PerQuery
    k: tuple[Float32[Array, "batch kv_rows kv_heads"], ...]
    v: tuple[Float32[Array, "batch kv_rows kv_heads"], ...]
    v_level: Float32[Array, "batch kv_heads"]
    dtype: DTypeLike


class Operands(NamedTuple):
    """Queries, and one or more key arrays that share a softmax, such as a KV cache and a new chunk."""

    q: Queries
    k: tuple[Keys, ...]
    v: tuple[Keys, ...]
    scale: Float32[Array, " batch"]  # It is positive, or NaN to make a sample's results NaN.
    q_rows: RealRows  # These two count each sample's rows before its padding.
    kv_rows: tuple[RealRows, ...]
    soft_cap: float | None = None  # With a cap c, a scaled score s becomes c tanh(s / c), before the mask.
    quant_scales: Scales | None = None  # Only 8-bit operands have them, which only `hopper`'s forward takes.


class Outputs(NamedTuple):
    """A forward pass's results, or their cotangents."""

    out: Queries
    lse: PerQuery  # It is a natural log, and -inf for a fully masked row.


class Residuals(NamedTuple):
    """The results of a forward pass that the backward pass reads."""

    out: Queries
    lse: PerQuery
    # This is the error of rounding `out` to 16 bits. Where one key dominates a row, dP and delta nearly
    # cancel in dS = P * (dP - delta), and a delta from the rounded `out` alone puts dq off by several
    # percent.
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
    """Pads the sequence axis to a multiple of `block`."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % block)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)


def join_rows(arrays: tuple[Keys, ...], rows: tuple[RealRows, ...], block: int) -> Keys:
    """Concatenates key arrays as `tables.join_keys` does their tables, each zero-padded to whole tiles."""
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
    """Replaces the LSE by NaN where it is too large for a backward pass to recompute P from it."""
    return jnp.where(abs(lse) < _LARGEST_LSE, lse, jnp.nan)


def lse_and_delta(outputs: Residuals, cotangents: Outputs) -> tuple[PerQuery, PerQuery]:
    """Returns the LSE and delta for which P = exp(S - LSE) and dS = P * (dP - delta).

    A fully masked row gets an LSE of +inf and a delta of 0, so that it adds nothing to any gradient as long
    as its cotangents are finite.
    """
    out = outputs.out.astype(jnp.float32)
    if outputs.rounding_error is not None:
        out += outputs.rounding_error
    # The barrier stops XLA from fusing the sum with a transpose: 2.7 ms, not 0.4, at 36,215 x 56 on a GPU.
    delta = lax.optimization_barrier((out * cotangents.out.astype(jnp.float32)).sum(-1)) - cotangents.lse
    fully_masked = outputs.lse == -jnp.inf
    return jnp.where(fully_masked, jnp.inf, trusted(outputs.lse)), jnp.where(fully_masked, 0, delta)
