"""Storing an accumulator to a swizzled tile in shared memory with stmatrix.

Pallas's own stores keep each thread's addresses in registers from the kernel's start, and they spill.
"""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.smem import SLAB
from pallas_kernels.hopper.tiling import WGMMA_M
from pallas_kernels.private_jax import interpreting

_STMATRIX = "stmatrix.sync.aligned.m8n8.x4.shared"


def _emit(tile: Ref, values: Array, row: list[str], chunk: str, stores: Callable[[int], list[str]]) -> None:
    """Each stmatrix stores four 8 x 8 matrices, and each thread gives the address of one of their rows.

    The PTX in `row` and `chunk` sets the row and the 16-byte chunk of a thread's first address. The
    instructions that `stores(slab_bytes)` returns find that address in the register `own`.
    """
    lines = [
        ".reg .b32 thread, warp, low, bit3, bit4, row, chunk, own, at",
        "mov.u32 thread, %tid.x",
        "bfe.u32 warp, thread, 5, 2",
        "and.b32 low, thread, 7",
        "bfe.u32 bit3, thread, 3, 1",
        "bfe.u32 bit4, thread, 4, 1",
        *row,
        chunk,
        "xor.b32 chunk, chunk, low",  # This is the swizzle.
        "mad.lo.s32 own, row, 128, $0",
        "mad.lo.s32 own, chunk, 16, own",
    ]

    def emit(tile: Any, values: Any) -> None:
        ptx.assemble(lines + stores(ptx.slab_bytes(tile)), [ptx.address(tile), *ptx.registers(values)])

    ptx.inlined(emit, tile, values.astype(tile.dtype))


def store(tile: Ref, values: Float[Array, "64 columns"]) -> None:
    """Rounds `values` into a [slabs, 64, 64] tile. Others may read it after a proxy fence and a barrier."""
    if interpreting():
        tile[...] = values.astype(tile.dtype).reshape(WGMMA_M, -1, SLAB).swapaxes(0, 1)
        return

    def stores(slab_bytes: int) -> list[str]:
        return [
            f"xor.b32 at, own, {i % 4 * 32}; "
            f"{_STMATRIX}.b16 [at + {i // 4 * slab_bytes}], {ptx.operands(1 + 4 * i, 4)}"
            for i in range(values.shape[1] // 16)
        ]

    row = ["mad.lo.s32 row, bit3, 8, low", "mad.lo.s32 row, warp, 16, row"]
    _emit(tile, values, row, "mov.b32 chunk, bit4", stores)


def store_transposed(tile: Ref, values: Float[Array, "64 rows"]) -> None:
    """Does the same for the transpose of `values` and a [1, rows, 64] tile."""
    if interpreting():
        tile[0] = values.astype(tile.dtype).T
        return

    def stores(_: int) -> list[str]:
        steps = range(values.shape[1] // 16)
        return [f"{_STMATRIX}.trans.b16 [own + {2048 * i}], {ptx.operands(1 + 4 * i, 4)}" for i in steps]

    _emit(tile, values, ["mad.lo.s32 row, bit4, 8, low"], "mad.lo.s32 chunk, warp, 2, bit3", stores)
