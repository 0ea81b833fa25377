"""Float32 accumulators in global memory, laid out as the threads' register fragments and not as a matrix.

A warp's accesses are then coalesced 16-byte vectors, with no shuffles. Only `load` can read such a tile back.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Accumulator, Ref
from pallas_kernels.hopper.tiling import WGMMA_M
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles

_STRIDE = 128 * 16  # A warpgroup moves this many bytes at once, four registers from each thread.


def _vectors(first_operand: int, count: int) -> list[tuple[str, str]]:
    """Pairs each four of a thread's `count` registers with their address, which `_locate` sets up."""
    return [(f"[own + {i // 4 * _STRIDE}]", ptx.operands(first_operand + i, 4)) for i in range(0, count, 4)]


def _locate(tile: str, thread: str) -> list[str]:
    return [".reg .b64 own", f"mad.wide.u32 own, {thread}, 16, {tile}"]


def _in_warps_with(rows: int, thread: str, lines: list[str]) -> list[str]:
    """Runs `lines` only in the warps that hold any of the first `rows` rows, which is 16 for each."""
    if rows >= WGMMA_M:
        return lines
    threads = 32 * count_tiles(rows, 16)
    return [".reg .pred real", f"setp.lt.u32 real, {thread}, {threads}", *(f"@real {line}" for line in lines)]


def store(target: Ref, values: Accumulator, rows: int = WGMMA_M) -> None:
    """Stores at least the first `rows` rows."""
    if interpreting():
        target[...] = values
        return
    stores = [f"st.global.v4.f32 {address}, {four}" for address, four in _vectors(2, values.shape[1] // 2)]
    lines = _locate("$0", "$1") + _in_warps_with(rows, "$1", stores)

    def emit(target: Any, values: Any) -> None:
        ptx.assemble(lines, [ptx.address(target), ptx.thread(), *ptx.registers(values)])

    ptx.inlined(emit, target, values)


def atomic_add(target: Ref, values: Accumulator, enabled: Bool[Array, ""]) -> None:
    """Adds with `red`. A TMA reduction staged in shared memory makes forward plus backward 8% slower."""
    if interpreting():  # The interpreter runs one CTA at a time.

        @pl.when(enabled)
        def _() -> None:
            target[...] += values

        return
    lines = [*_locate("$0", "$1"), ".reg .pred real", "setp.ne.s32 real, $2, 0", "@!real bra.uni done"]
    for address, four in _vectors(3, values.shape[1] // 2):
        lines.append(f"red.relaxed.gpu.global.add.v4.f32 {address}, {four}")
    lines.append("done: mov.b64 own, 0")  # A label needs an instruction.

    def emit(target: Any, enabled: Any, values: Any) -> None:
        ptx.assemble(
            lines, [ptx.address(target), ptx.thread(), enabled.registers.item(), *ptx.registers(values)]
        )

    ptx.inlined(emit, target, enabled.astype(jnp.int32), values)


def load(source: Ref, *, from_earlier_kernel: bool, rows: int = WGMMA_M) -> Accumulator:
    """Loads at least the first `rows` rows. Those that it leaves out are zeros."""
    if interpreting():
        return source[...]
    count = source.shape[1] // 2
    instruction = "ld.global.nc.L1::no_allocate" if from_earlier_kernel else "ld.relaxed.gpu.global"
    loads = [f"{instruction}.v4.f32 {four}, {address}" for address, four in _vectors(0, count)]
    zeros = [f"mov.b32 ${index}, 0" for index in range(count)] if rows < WGMMA_M else []
    lines = _locate(f"${count}", f"${count + 1}") + zeros + _in_warps_with(rows, f"${count + 1}", loads)
    return ptx.inlined(
        lambda source: ptx.as_accumulator(
            ptx.assemble(lines, [ptx.address(source), ptx.thread()], "f" * count)
        ),
        source,
        returns=jax.ShapeDtypeStruct(source.shape, jnp.float32),
    )
