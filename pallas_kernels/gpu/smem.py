"""The layout of tiles in shared memory.

A tile is [slabs, rows, 64]. A slab is 64 columns of 16 bits, which is the width of the 128-byte swizzle and
so of one TMA box. Head dim 128 has two slabs. In 8 bits a slab has 128 columns.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.gpu.ptx import SWIZZLED

SLAB_BYTES = 128
SLAB = SLAB_BYTES // 2


def slab_columns(dtype: Any) -> int:
    return SLAB_BYTES // jnp.dtype(dtype).itemsize


def smem_tiles(*leading: int, rows: int, columns: int, dtype: Any) -> Any:
    """Describes shared memory for an array of [*leading] tiles."""
    width = slab_columns(dtype)
    return plgpu.SMEM((*leading, columns // width, rows, width), dtype, transforms=SWIZZLED)


def zeroed_tail_tile(
    array: Float[Array, "batch rows heads dim"], real_rows: Int32[Array, " batch"], block: int
) -> Float[Array, "batch block heads dim"]:
    """Copies the tile in which each sample's real rows end, with zeros in place of its padding.

    Padding may hold NaN, which a P of zero does not stop, and TMA cannot leave rows out. So kernels load this
    copy in place of that tile, and of any after it.
    """
    real_in_tail = lax.rem(real_rows, np.int32(block))[:, None]
    rows = real_rows[:, None] - real_in_tail + jnp.arange(block, dtype=jnp.int32)[None]
    tail = jnp.take_along_axis(array, rows[..., None, None], axis=1, mode="clip")
    return jnp.where((jnp.arange(block, dtype=jnp.int32)[None] < real_in_tail)[..., None, None], tail, 0)
