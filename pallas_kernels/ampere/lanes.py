"""Per-thread address arithmetic, and inline PTX that takes such addresses."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.smem import SLAB

PerThread = mgpu.FragmentedArray  # It is an integer that differs between threads, with Python's operators.

WARP, WARPGROUP = 32, 128  # These count threads.
ROW_BYTES, CHUNK_BYTES = 2 * SLAB, 16


def _per_thread(value: ir.Value) -> PerThread:
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def thread() -> PerThread:
    """Returns the thread's index in its CTA."""
    return _per_thread(mgpu.thread_idx())


def to_uint64(x: PerThread) -> PerThread:
    return x.astype(ir.IntegerType.get_signless(64), is_signed=False)


def address(ref: ir.Value) -> PerThread:
    return _per_thread(ptx.address(ref))


def swizzled(tile: ir.Value, row: PerThread, chunk: PerThread | int) -> PerThread:
    """Returns the address of the `chunk`th 16 bytes of a row in a swizzled tile."""
    start = address(tile) + (chunk // 8 * tile.type.shape[1] + row) * ROW_BYTES
    return start + (chunk ^ row) % 8 * CHUNK_BYTES


def run(lines: Iterable[str], inputs: Sequence[PerThread | ir.Value] = (), updates: Any = None) -> Any:
    """Emits PTX in which `$n` numbers the registers of the accumulator `updates`, and then the `inputs`."""
    values = [x.registers.item() if isinstance(x, PerThread) else x for x in inputs]
    before = [] if updates is None else ptx.registers(updates)
    after = ptx.assemble(list(lines), values, "f" * len(before), before)
    return None if updates is None else ptx.as_accumulator(after, updates.shape[0])
