"""`select_blocks`: choosing the tiles of block-sparse attention from q and k."""

import functools
import math
import numbers
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.bits import AnyArray
from pallas_kernels.operands import Keys, Queries, pad_rows
from pallas_kernels.tables import count_tiles
from rtcwm_jax import checks
from rtcwm_jax.checks import check_array, check_keys
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.block_selection import BlockSelection, checked_mask
from rtcwm_jax.masks.tables.explicit_axes import on_any_mesh, split_of


def _bounds(rows: int, block: int) -> tuple[Int32[np.ndarray, " tiles"], Int32[np.ndarray, " tiles"]]:
    starts = np.arange(0, rows, block, dtype=np.int32)
    return starts, np.minimum(starts + block, rows)


def _tile_means(
    x: Float[Array, "batch rows heads dim"], block: int, real: Bool[AnyArray, "#batch rows"]
) -> Float32[Array, "batch tiles heads dim"]:
    """Returns the mean of each tile's rows, leaving out the padding."""
    block, real = min(block, x.shape[1]), real[:, :, None, None]

    def sums(x: Array) -> Array:
        return pad_rows(x, block).reshape(len(x), -1, block, *x.shape[2:]).sum(2, dtype=jnp.float32)

    return sums(jnp.where(real, x, 0)) / jnp.maximum(sums(real.astype(np.float32)), 1)


def _keep(
    q: Queries, k: Keys, pins: Bool[Array, "..."], within: Mask, budget: float, block_q: int, block_kv: int
) -> Bool[Array, "batch heads q_tiles kv_tiles"]:
    layout = layout_of(within)
    q_rows, kv_rows = layout.real_rows() or np.array(within.shape[2:], np.int32)[:, None]
    real_q, real_kv = (
        rows[:, None] > np.arange(x.shape[1], dtype=np.int32) for x, rows in ((q, q_rows), (k, kv_rows))
    )
    if (finite := within._finite_keys()) is not None:
        real_kv = real_kv & finite
    keys = jnp.repeat(_tile_means(k, block_kv, real_kv), q.shape[2] // k.shape[2], axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", _tile_means(q, block_q, real_q), keys, precision="highest")

    q_rows, kv_rows = (jnp.asarray(rows)[:, None, None, None] for rows in (q_rows, kv_rows))
    q_starts, q_ends = (
        jnp.minimum(x[:, None], q_rows) + kv_rows - q_rows for x in _bounds(q.shape[1], block_q)
    )
    kv_starts, kv_ends = _bounds(k.shape[1], block_kv)
    full, partial = layout.tiles(block_q, block_kv)
    touched = jnp.broadcast_to(True if layout.static and full.all() else full | partial, scores.shape)
    always = touched & (((q_starts < kv_ends) & (kv_starts < q_ends)) | pins)
    others = touched & ~always

    # As a fraction, 0.3 of 10 candidates is 3; in floating point it could round up to 4.
    share = Fraction(budget).limit_denominator(10**6) or Fraction(budget)
    quota = jnp.array([math.ceil(share * candidates) for candidates in range(len(kv_starts) + 1)], jnp.int32)
    rank = jnp.argsort(jnp.lexsort((-scores, ~others), axis=-1), axis=-1)
    return always | (rank < quota[others.sum(-1, keepdims=True)])


@functools.partial(jax.jit, static_argnames=("budget", "block_q", "block_kv"))
def _compiled_keep(q: Queries, *arguments: Any, **sizes: Any) -> Bool[Array, "batch heads q_tiles kv_tiles"]:
    return on_any_mesh(functools.partial(_keep, **sizes), split_of(q, 0), split_of(q, 2), q, *arguments)


@checks.usual_modes()
def select_blocks(
    q: Queries,
    k: Keys,
    *,
    budget: float = 0.3,
    block_q: int = 128,
    block_kv: int = 64,
    pins: Any = None,
    within: Any = None,
) -> BlockSelection:
    """Keeps, for each query tile and head, the key tiles whose mean best matches its own.

    Tiles on the diagonal (aligned so that the last query meets the last key) and pinned tiles are always
    kept. Of the others, the `ceil(budget * their number)` with the highest dot product of tile means are
    kept, and ties go to the earlier tile. No gradient flows through the choice.

    Args:
        q: [batch, q rows, heads, dim].
        k: [batch, kv rows, kv heads, dim].
        budget: from 0 to 1.
        block_q, block_kv: the rows in a tile.
        pins: broadcasts to [batch, heads, q tiles, kv tiles]; nonzero keeps a tile. Boolean if traced.
        within: a mask to choose inside. Only the tiles that it touches are kept or counted, and its padding
            has no say in a mean. Attend with `selection & within`.
    """
    check_array("q", q)
    check_keys(q, k)
    block_q, block_kv = checks.static_int("block_q", block_q, 1), checks.static_int("block_kv", block_kv, 1)
    if not isinstance(budget, numbers.Real) or not 0 <= float(budget) <= 1:
        raise ValueError(f"budget must be a Python number from 0 to 1, got {budget!r}")
    q_rows, kv_rows = (
        checks.static_int(f"the rows of {name}", x.shape[1], 1) for name, x in (("q", q), ("k", k))
    )
    grid = (q.shape[0], q.shape[2], count_tiles(q_rows, block_q), count_tiles(kv_rows, block_kv))
    pins = checks.flags("pins", False if pins is None else pins)
    if pins.ndim > 4 or any(
        given not in (1, size) for given, size in zip(pins.shape[::-1], grid[::-1], strict=False)
    ):
        raise ValueError(
            f"pins must broadcast to [batch, heads, q tiles, kv tiles] = {grid}, got {pins.shape}"
        )
    within = checked_mask("within", within, q.shape[:3], k.shape[1])
    choose = functools.partial(_compiled_keep, budget=float(budget), block_q=block_q, block_kv=block_kv)
    if jax.export.is_symbolic_dim(grid[0]):
        choose = functools.partial(checks.sample_by_sample, choose)
    arrays = lax.stop_gradient(q), lax.stop_gradient(k), pins.astype(bool)
    keep = jnp.zeros(grid, bool) if grid[0] == 0 else choose(*arrays, within)
    return BlockSelection(keep, block_q, block_kv, q_rows, kv_rows)
