"""Asynchronous tensor-core matmuls (wgmma), issued in inline PTX on tiles of [slabs, rows, 64 columns].

Pallas's own `wgmma` wants shared memory in a layout that TMA can only produce from sequence lengths that are
a multiple of 8, which would cost a padded copy of q, k, v and the output. TMA fills our layout from any
array, and the descriptors get its strides. A Pallas `wgmma` for each slab would be 2% to 3% slower. Inline
PTX also allows a contraction of length 80, and a first matmul that needs no zeroed accumulator.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxtyping import Array, Float

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import ACCUMULATOR, Accumulator, Ref
from pallas_kernels.gpu.smem import SLAB
from pallas_kernels.hopper.tiling import WGMMA_M
from pallas_kernels.operands import Index
from pallas_kernels.private_jax import interpreting

_WGMMA_K = 16  # One instruction contracts this many elements.
# A descriptor's upper word: groups of 8 rows lie 1024 bytes apart, and are swizzled by 128 bytes.
_UPPER_WORD = 1024 >> 4 | 1 << 30


def zeros(columns: int) -> Accumulator:
    return plgpu.layout_cast(jnp.zeros((WGMMA_M, columns), jnp.float32), ACCUMULATOR)


def row_slice(index: Index | int, rows: int = WGMMA_M) -> Any:
    """Returns the slice of the `index`th `rows` rows of a tile, such as those of one warpgroup."""
    first = index * rows
    return pl.ds(first if isinstance(first, int) else pl.multiple_of(first, rows), rows)


def load_operand(tile: Ref) -> Float[Array, "64 columns"]:
    """Loads a tile into registers, from where it can be the `a` of many matmuls."""
    return jnp.concatenate(
        [plgpu.load(tile.at[slab], layout=ACCUMULATOR) for slab in range(tile.shape[0])], axis=1
    )


class _SmemOperand(NamedTuple):
    """An operand in shared memory. The matmul contracts either its rows or its columns."""

    slabs: ir.Value
    k_along_rows: bool

    @property
    def instructions(self) -> int:
        slabs, rows, _ = self.slabs.type.shape
        return (rows if self.k_along_rows else slabs * SLAB) // _WGMMA_K

    def descriptor(self, name: str, instruction: int) -> list[str]:
        """Returns PTX that sets the descriptor `name` from `{name}_start`, which counts in 16 bytes."""
        slab_bytes = ptx.slab_bytes(self.slabs)
        slab, column = divmod(instruction * _WGMMA_K, SLAB)
        offset = 2 * SLAB * _WGMMA_K * instruction if self.k_along_rows else slab * slab_bytes + 2 * column
        return [
            f"add.s32 lower, {name}_start, {offset >> 4 | slab_bytes >> 4 << 16}",
            f"mov.b64 {name}, {{lower, {_UPPER_WORD}}}",
        ]


def _emit(a: Any, b: ir.Value, acc: Any = None, *, columns: int, transpose_a: bool, transpose_b: bool) -> Any:
    a_in_registers, count, kind = isinstance(a, mgpu.FragmentedArray), columns // 2, b.type.element_type
    right = _SmemOperand(b, k_along_rows=not transpose_b)
    lines = [".reg .b32 lower, a_start, b_start", ".reg .b64 a, b", f"shr.u32 b_start, ${count}, 4"]
    lines += [] if a_in_registers else [f"shr.u32 a_start, ${count + 1}, 4"]
    lines += ["wgmma.fence.sync.aligned"]
    for index in range(right.instructions):
        lines += right.descriptor("b", index) + (
            [] if a_in_registers else _SmemOperand(a, transpose_a).descriptor("a", index)
        )
        left, left_flag = (
            (ptx.operands(count + 1 + 4 * index, 4), "") if a_in_registers else ("a", f"{transpose_a:d}, ")
        )
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{columns}k{_WGMMA_K}.f32.{kind}.{kind}"
            f" {ptx.operands(0, count)},"
            f" {left}, b, {index > 0 or acc is not None:d}, 1, 1, {left_flag}{right.k_along_rows:d}"
        )
    lines += ["wgmma.commit_group.sync.aligned"]
    inputs = [ptx.address(b), *(ptx.registers(a) if a_in_registers else [ptx.address(a)])]
    return ptx.as_accumulator(
        ptx.assemble(lines, inputs, "f" * count, () if acc is None else ptx.registers(acc))
    )


def _read(slabs: Ref, transposed: bool) -> Array:
    matrix = jnp.concatenate(list(slabs[...]), axis=1)
    plgpu.commit_smem()  # Unlike wgmma's, this read must be ordered before TMA refills the tile.
    return matrix.T if transposed else matrix


def issue(
    a: Array | Ref,
    b: Ref,
    acc: Accumulator | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Accumulator:
    """Starts a @ b + acc. The result may be passed to another `issue`, but not read before `wait`."""
    if interpreting():  # Plain reads also show more to the interpreter's race detector.
        a = a if ptx.in_registers(a) else _read(a, transpose_a)
        product = jnp.dot(a, _read(b, transpose_b), preferred_element_type=jnp.float32)
        return product if acc is None else acc + product
    columns = b.shape[1] if transpose_b else b.shape[0] * SLAB
    return ptx.inlined(
        functools.partial(_emit, columns=columns, transpose_a=transpose_a, transpose_b=transpose_b),
        *((a, b) if acc is None else (a, b, acc)),
        returns=jax.ShapeDtypeStruct((WGMMA_M, columns), jnp.float32),
    )


def materialize(values: Any) -> Any:
    """Makes the compiler compute `values` here, and not sink them to their first use."""
    return lax.optimization_barrier(values)


def wait(results: Any, in_flight: int = 0) -> Any:
    """Waits for `results`, and leaves the `in_flight` matmuls that were issued after them running."""
    plgpu.wgmma_wait(in_flight)
    return materialize(results)
