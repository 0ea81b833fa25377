"""Float32 tiles that lie in global memory in the order of the threads' registers.

A warp's accesses then adjoin, and need no shuffling. Only these functions can make sense of such a tile.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.hopper.matmul import Product
from pallas_kernels.private_jax import interpreting

_STRIDE = 128 * 16  # bytes that a warpgroup moves at once: four registers from each thread


def _places(first_operand: int, count: int) -> list[tuple[str, str]]:
    """Where a thread's `count` registers go, four at a time, once `_locate` has run."""
    return [(f"[own + {i // 4 * _STRIDE}]", ptx.operands(first_operand + i, 4)) for i in range(0, count, 4)]


def _locate(tile: str, thread: str) -> list[str]:
    return [".reg .b64 own", f"mad.wide.u32 own, {thread}, 16, {tile}"]


def write(target: Ref, values: Product) -> None:
    if interpreting():
        target[...] = values
        return
    lines = _locate("$0", "$1") + [
        f"st.global.v4.f32 {place}, {four}" for place, four in _places(2, values.shape[1] // 2)
    ]

    def emit(target: Any, values: Any) -> None:
        ptx.assemble(lines, [ptx.address(target), ptx.thread(), *ptx.registers(values)])

    ptx.inlined(emit, target, values)


def add(target: Ref, values: Product, real: Bool[Array, ""]) -> None:
    """Atomically, if `real`. Staged in shared memory for TMA, both passes take 8% longer."""
    if interpreting():  # it runs one block at a time

        @pl.when(real)
        def _() -> None:
            target[...] += values

        return
    lines = [*_locate("$0", "$1"), ".reg .pred real", "setp.ne.s32 real, $2, 0", "@!real bra.uni done"]
    for place, four in _places(3, values.shape[1] // 2):
        lines.append(f"red.relaxed.gpu.global.add.v4.f32 {place}, {four}")
    lines.append("done: mov.b64 own, 0")  # a label needs an instruction

    def emit(target: Any, real: Any, values: Any) -> None:
        ptx.assemble(
            lines, [ptx.address(target), ptx.thread(), real.registers.item(), *ptx.registers(values)]
        )

    ptx.inlined(emit, target, real.astype(jnp.int32), values)


def read(source: Ref, *, from_earlier_kernel: bool) -> Product:
    if interpreting():
        return source[...]
    count = source.shape[1] // 2
    load = "ld.global.nc.L1::no_allocate" if from_earlier_kernel else "ld.relaxed.gpu.global"
    lines = _locate(f"${count}", f"${count + 1}") + [
        f"{load}.v4.f32 {four}, {place}" for place, four in _places(0, count)
    ]
    return ptx.inlined(
        lambda source: ptx.as_tile(ptx.assemble(lines, [ptx.address(source), ptx.thread()], "f" * count)),
        source,
        returns=jax.ShapeDtypeStruct(source.shape, jnp.float32),
    )
