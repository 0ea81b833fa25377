"""Tiles in shared memory, which are kept as [slabs, rows, 64 columns]."""

from typing import Any

import jax.numpy as jnp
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
    rows = (real_rows // block * block)[:, None] + jnp.arange(block)[None]
    edge = array.at[jnp.arange(len(array))[:, None], rows].get(mode="clip")
    return jnp.where((rows < real_rows[:, None])[..., None, None], edge, 0)
