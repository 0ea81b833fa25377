"""Asynchronous tensor-core products (wgmma) on tiles that are stored as slabs.

Pallas's own `wgmma` wants shared memory in an order that TMA can only produce from arrays whose rows
are a multiple of 8, which would cost a padded copy of q, k, v and the output. A tile is kept instead as
[slabs, rows, 64 columns], which TMA fills from any array, and wgmma is given that order's strides.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import nvvm
from jaxtyping import Array, Float32

from pallas_kernels.private_jax import interpreting

Ref = Any

GROUP_ROWS = 64  # rows of a product that one warpgroup holds
SLAB = 64  # 16-bit columns in one 128-byte swizzle
SWIZZLED = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]
# How a warpgroup's registers hold a product, one value for each of its rows, and one for each column.
TILE, PER_ROW, PER_COLUMN = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)

Product = Float32[Array, "64 columns"]


def zeros(columns: int) -> Product:
    return plgpu.layout_cast(jnp.zeros((GROUP_ROWS, columns), jnp.float32), TILE)


def along_rows(values: Array, columns: int) -> Array:
    """One value for each row, repeated along it."""
    return lax.broadcast_in_dim(values, (GROUP_ROWS, columns), [0])


def _as_atoms(slabs: Any, transposed: bool) -> Any:
    """[slabs, rows, 64] as the grid of 8 x 64 atoms that wgmma walks."""
    atoms = mgpu.memref_unfold(slabs, 1, (None, 8))
    return mgpu.memref_transpose(atoms, (0, 1, 3, 2) if transposed else (1, 0, 2, 3))


def _issue(_: Any, acc: Any, a: Any, b: Any, *, flip_a: bool, flip_b: bool) -> Any:
    a = a if isinstance(a, mgpu.FragmentedArray) else _as_atoms(a, flip_a)
    result = mgpu.wgmma(mgpu.WGMMAAccumulator.from_registers(acc), a, _as_atoms(b, flip_b))
    nvvm.wgmma_commit_group_sync_aligned()
    return result.value


def _read(slabs: Ref, transposed: bool) -> Array:
    matrix = jnp.concatenate(list(slabs[...]), axis=1)
    plgpu.commit_smem()  # unlike wgmma's, this read must be ordered before TMA refills the tile
    return matrix.T if transposed else matrix


def start(acc: Product, a: Array | Ref, b: Ref, *, flip_a: bool = False, flip_b: bool = False) -> Product:
    """Starts acc + a @ b. The result may be passed to another `start`, but not read before `finish`."""
    in_registers = isinstance(jax.typeof(getattr(a, "ref", a)), jax.core.ShapedArray)
    if interpreting():  # it cannot run inlined code, and plain reads show more to its race detector
        a = a if in_registers else _read(a, flip_a)
        return acc + jnp.dot(a, _read(b, flip_b), preferred_element_type=jnp.float32)
    slabs = plgpu.RefType(SWIZZLED)
    inline = plgpu.inline_mgpu(
        arg_types=(TILE, TILE if in_registers else slabs, slabs),
        return_type=plgpu.ShapeDtypeStruct(acc.shape, jnp.float32, layout=TILE),
    )
    return inline(functools.partial(_issue, flip_a=flip_a, flip_b=flip_b))(acc, a, b)


def ready(acc: Product) -> Product:
    """Fills `acc` now. ptxas waits for a running product before it reads memory into an accumulator."""
    return lax.optimization_barrier(acc)


def finish(products: Any, later: int = 0) -> Any:
    """Waits for `products`, leaving the `later` ones that were started after them to run on."""
    plgpu.wgmma_wait(later)
    return lax.optimization_barrier(products)
