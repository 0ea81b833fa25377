"""Softmax's statistics for each row: the max, the sum, the LSE and delta. Kernels keep them in base 2."""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Shaped

from pallas_kernels.gpu.ptx import PER_ROW
from pallas_kernels.operands import PerQuery, pad_rows

PerRow = Float32[Array, " rows"]

LOG2_E = math.log2(math.e)
INITIAL_MAX = float(jnp.finfo(jnp.float32).min)  # With -inf, a fully masked row would make inf - inf.
# A row with any key sums to about 1 or more. At logits of 1e8 the max's rounding can break that,
# and such a row gets NaN.
_MIN_ROW_SUM = 2.0**-8


def full_rows(rows: int, value: float) -> PerRow:
    return plgpu.layout_cast(jnp.full(rows, value, jnp.float32), PER_ROW)


def broadcast_rows(values: Shaped[Array, " rows"], columns: int) -> Shaped[Array, "rows columns"]:
    """Repeats each row's value along that row."""
    return lax.broadcast_in_dim(values, (len(values), columns), [0])


def finalize_rows(row_max: PerRow, row_sum: PerRow, checks_sum: bool = True) -> tuple[PerRow, PerRow]:
    """Returns 1 / row sum, by which O is normalised, and the natural log-sum-exp."""
    if checks_sum:
        row_sum = jnp.where((row_sum < _MIN_ROW_SUM) & (row_max > INITIAL_MAX), jnp.nan, row_sum)
    return 1 / jnp.where(row_sum == 0, 1.0, row_sum), row_max * (1 / LOG2_E) + jnp.log(row_sum)


def backward_stats(
    lse: PerQuery, delta: PerQuery, block: int
) -> list[Float32[Array, "batch heads padded_rows"]]:
    """Returns -LSE in base 2 and -delta, which the backward adds to S and to dP, padded to whole tiles."""
    return [pad_rows(x, block, fill).swapaxes(1, 2) for x, fill in ((-lse * LOG2_E, -jnp.inf), (-delta, 0))]
