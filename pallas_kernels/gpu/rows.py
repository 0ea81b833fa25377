"""Softmax's terms for each row, which the kernels keep in base 2."""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Shaped

from pallas_kernels.gpu.ptx import PER_ROW
from pallas_kernels.operands import PerQuery, pad_rows

PerRow = Float32[Array, " rows"]

LOG2_E = math.log2(math.e)
NO_KEY_YET = float(jnp.finfo(jnp.float32).min)  # finite, so that such a row does not make inf - inf
# The top weight is 1 but for the offset's rounding. With logits of 1e8 or more that can make it vanish.
_SMALLEST_TOTAL = 2.0**-8


def per_row(rows: int, value: float) -> PerRow:
    return plgpu.layout_cast(jnp.full(rows, value, jnp.float32), PER_ROW)


def along_rows(values: Shaped[Array, " rows"], columns: int) -> Shaped[Array, "rows columns"]:
    """One value for each row, repeated along it."""
    return lax.broadcast_in_dim(values, (len(values), columns), [0])


def normalise(offset: PerRow, total: PerRow) -> tuple[PerRow, PerRow]:
    """The factor that turns weighted sums into means, and the natural log-sum-exp."""
    total = jnp.where((total < _SMALLEST_TOTAL) & (offset > NO_KEY_YET), jnp.nan, total)
    return 1 / jnp.where(total == 0, 1.0, total), offset * (1 / LOG2_E) + jnp.log(total)


def row_terms(lse: PerQuery, delta: PerQuery, block: int) -> list[Float32[Array, "batch heads padded_rows"]]:
    """What each query adds to its scaled scores, in base 2, and to its dP."""
    return [pad_rows(x, block, fill).swapaxes(1, 2) for x, fill in ((-lse * LOG2_E, -jnp.inf), (-delta, 0))]
