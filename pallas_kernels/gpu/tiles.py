"""Tiles in shared memory, which are kept as [slabs, rows, 64 columns]."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.gpu.ptx import SWIZZLED

SLAB = 64  # 16-bit columns in one 128-byte swizzle


def tile_type(*leading: int, rows: int, columns: int, dtype: Any) -> Any:
    """Shared memory for [*leading] tiles."""
    return plgpu.SMEM((*leading, columns // SLAB, rows, SLAB), dtype, transforms=SWIZZLED)


def clean_edge(
    array: Float[Array, "batch rows heads dim"], real_rows: Int32[Array, " batch"], block: int
) -> Float[Array, "batch block heads dim"]:
    """For TMA, which cannot leave rows out.

    Padding may hold NaN, which a weight of zero does not stop. Only one tile of each sample can have both
    real rows and padding, so a cleaned copy of that *edge* tile stands in for it, and for any after it.
    """
    real_in_edge = lax.rem(real_rows, np.int32(block))[:, None]
    rows = real_rows[:, None] - real_in_edge + jnp.arange(block, dtype=jnp.int32)[None]
    edge = jnp.take_along_axis(array, rows[..., None, None], axis=1, mode="clip")
    return jnp.where((jnp.arange(block, dtype=jnp.int32)[None] < real_in_edge)[..., None, None], edge, 0)
