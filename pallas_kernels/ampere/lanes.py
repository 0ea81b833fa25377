"""Each thread's own addresses, and the PTX that uses them."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.smem import SLAB

PerThread = mgpu.FragmentedArray  # an integer that differs between threads, with Python's arithmetic

WARP, WARPGROUP = 32, 128  # threads
ROW_BYTES, CHUNK_BYTES = 2 * SLAB, 16


def _per_thread(value: ir.Value) -> PerThread:
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def thread() -> PerThread:
    """The thread's number in its block."""
    return _per_thread(mgpu.thread_idx())


def wide(x: PerThread) -> PerThread:
    return x.astype(ir.IntegerType.get_signless(64), is_signed=False)


def address(ref: ir.Value) -> PerThread:
    return _per_thread(ptx.address(ref))


def swizzled(tile: ir.Value, row: PerThread, chunk: PerThread | int) -> PerThread:
    """The address of the `chunk`th 16 bytes of a tile's row."""
    start = address(tile) + (chunk // 8 * tile.type.shape[1] + row) * ROW_BYTES
    return start + (chunk ^ row) % 8 * CHUNK_BYTES


def run(lines: Iterable[str], inputs: Sequence[PerThread | ir.Value] = (), updates: Any = None) -> Any:
    """Runs PTX in which `$n` names the float32 registers of the tile `updates`, and then the `inputs`."""
    values = [x.registers.item() if isinstance(x, PerThread) else x for x in inputs]
    before = [] if updates is None else ptx.registers(updates)
    after = ptx.assemble(list(lines), values, "f" * len(before), before)
    return None if updates is None else ptx.as_accumulator(after, updates.shape[0])
