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
from pallas_kernels.gpu.smem import SLAB_BYTES
from pallas_kernels.hopper.tiling import WGMMA_M
from pallas_kernels.operands import Index
from pallas_kernels.private_jax import interpreting

_K_BYTES = 32  # One instruction contracts this many bytes of each row.
_PTX_TYPES = {
    "bfloat16": "f32.bf16.bf16",
    "float16": "f32.f16.f16",
    "int8": "s32.s8.s8",
    "float8_e4m3fn": "f32.e4m3.e4m3",
}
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
    if tile.dtype.itemsize == 2 or interpreting():
        slabs = [plgpu.load(tile.at[slab], layout=ACCUMULATOR) for slab in range(tile.shape[0])]
        return jnp.concatenate(slabs, axis=1)
    lines = [
        ".reg .b32 thread, row, chunk, own, at",
        "mov.u32 thread, %tid.x",
        "bfe.u32 row, thread, 5, 2",
        "and.b32 at, thread, 15",
        "mad.lo.s32 row, row, 16, at",
        "bfe.u32 chunk, thread, 4, 1",
        "and.b32 at, thread, 7",
        "xor.b32 chunk, chunk, at",  # This is the swizzle.
        "mad.lo.s32 own, row, 128, $16",
        "mad.lo.s32 own, chunk, 16, own",
    ]
    for i in range(SLAB_BYTES // _K_BYTES):
        load = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {ptx.operands(4 * i, 4)}, [at]"
        lines += [f"xor.b32 at, own, {_K_BYTES * i}", load]
    return ptx.inlined(
        lambda tile: ptx.as_words(ptx.assemble(lines, [ptx.address(tile)], "r" * 16)),
        tile,
        returns=_pairs_of_bytes(tile.shape[2]),
    )


def _pairs_of_bytes(columns: int) -> jax.ShapeDtypeStruct:
    """Describes an 8-bit operand in registers. Only `issue` can read it."""
    return jax.ShapeDtypeStruct((WGMMA_M, columns // 2), jnp.bfloat16)


def as_operand(values: Accumulator, dtype: Any) -> Array:
    """Rounds an accumulator to be the `a` of a matmul. In e4m3, `b` must come from `transpose_v`."""
    if dtype != jnp.float8_e4m3fn or interpreting():
        return values.astype(dtype)
    words = values.shape[1] // 8
    lines = [f".reg .b16 low<{words}>, high<{words}>"]
    for word in range(words):
        first = words + word // 2 * 8 + word % 2 * 2
        lines += [
            f"cvt.rn.satfinite.e4m3x2.f32 low{word}, ${first + 1}, ${first}",
            f"cvt.rn.satfinite.e4m3x2.f32 high{word}, ${first + 5}, ${first + 4}",
            f"mov.b32 ${word}, {{low{word}, high{word}}}",
        ]
    return ptx.inlined(
        lambda values: ptx.as_words(ptx.assemble(lines, ptx.registers(values), "r" * words)),
        values,
        returns=_pairs_of_bytes(values.shape[1]),
    )


class _SmemOperand(NamedTuple):
    """An operand in shared memory. The matmul contracts its columns or, in 16 bits only, its rows."""

    slabs: ir.Value
    k_along_rows: bool

    @property
    def instructions(self) -> int:
        slabs, rows, _ = self.slabs.type.shape
        return (2 * rows if self.k_along_rows else slabs * SLAB_BYTES) // _K_BYTES

    def descriptor(self, name: str, instruction: int) -> list[str]:
        """Returns PTX that sets the descriptor `name` from `{name}_start`, which counts in 16 bytes."""
        slab_bytes = ptx.slab_bytes(self.slabs)
        slab, byte = divmod(instruction * _K_BYTES, SLAB_BYTES)
        offset = instruction * _K_BYTES // 2 * SLAB_BYTES if self.k_along_rows else slab * slab_bytes + byte
        return [
            f"add.s32 lower, {name}_start, {offset >> 4 | slab_bytes >> 4 << 16}",
            f"mov.b64 {name}, {{lower, {_UPPER_WORD}}}",
        ]


def _emit(
    a: Any, b: ir.Value, acc: Any = None, *, columns: int, dtype: Any, transpose_a: bool, transpose_b: bool
) -> Any:
    a_in_registers, count, is_integer = isinstance(a, mgpu.FragmentedArray), columns // 2, dtype == jnp.int8
    right = _SmemOperand(b, k_along_rows=not transpose_b)
    # Only floats take a sign for each operand, and only 16-bit ones say which operands are transposed.
    flags = [] if is_integer else [1, 1]
    flags += [transpose_a, right.k_along_rows][a_in_registers:] if dtype.itemsize == 2 else []
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{_K_BYTES // dtype.itemsize}.{_PTX_TYPES[dtype.name]}"
    )
    lines = [".reg .b32 lower, a_start, b_start", ".reg .b64 a, b", f"shr.u32 b_start, ${count}, 4"]
    lines += [] if a_in_registers else [f"shr.u32 a_start, ${count + 1}, 4"]
    lines += ["wgmma.fence.sync.aligned"]
    for index in range(right.instructions):
        lines += right.descriptor("b", index) + (
            [] if a_in_registers else _SmemOperand(a, transpose_a).descriptor("a", index)
        )
        left = ptx.operands(count + 1 + 4 * index, 4) if a_in_registers else "a"
        options = ", ".join(f"{flag:d}" for flag in (index > 0 or acc is not None, *flags))
        lines.append(f"{instruction} {ptx.operands(0, count)}, {left}, b, {options}")
    lines += ["wgmma.commit_group.sync.aligned"]
    inputs = [ptx.address(b), *(ptx.registers(a) if a_in_registers else [ptx.address(a)])]
    return ptx.as_accumulator(
        ptx.assemble(lines, inputs, "fr"[is_integer] * count, () if acc is None else ptx.registers(acc))
    )


def _by_pallas(a: Any, b: Ref, sums: Any, transpose_a: bool, transpose_b: bool) -> Accumulator:
    """Stands in for `_emit` in the interpreter, with one of Pallas's wgmmas for each slab."""

    def product(left: Array | Ref, right: Ref) -> Accumulator:
        def run(acc: Ref) -> Accumulator:
            plgpu.wgmma(acc, left, right)
            return acc[...]

        return pl.run_scoped(run, plgpu.ACC((WGMMA_M, right.shape[1]), sums))

    slabs, _, width = b.shape
    if not transpose_b:
        return jnp.concatenate([product(a, b.at[slab]) for slab in range(slabs)], axis=1)
    if transpose_a:  # Its one slab has the rows that all of b's slabs contract.
        lefts = [a.at[0, row_slice(slab, width)].transpose((1, 0)) for slab in range(slabs)]
    else:
        lefts = jnp.split(a, slabs, axis=1) if ptx.in_registers(a) else [a.at[slab] for slab in range(slabs)]
    return functools.reduce(
        jnp.add, (product(x, b.at[slab].transpose((1, 0))) for slab, x in enumerate(lefts))
    )


def issue(
    a: Array | Ref,
    b: Ref,
    acc: Accumulator | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Accumulator:
    """Starts a @ b + acc. The result may be passed to another `issue`, but not read before `wait`."""
    sums = jnp.int32 if b.dtype == jnp.int8 else jnp.float32
    if interpreting():
        product = _by_pallas(a, b, sums, transpose_a, transpose_b)
        return product if acc is None else acc + product
    columns = b.shape[1] if transpose_b else b.shape[0] * b.shape[2]
    return ptx.inlined(
        functools.partial(
            _emit, columns=columns, dtype=b.dtype, transpose_a=transpose_a, transpose_b=transpose_b
        ),
        *((a, b) if acc is None else (a, b, acc)),
        returns=jax.ShapeDtypeStruct((WGMMA_M, columns), sums),
    )


def materialize(values: Any) -> Any:
    """Makes the compiler compute `values` here, and not sink them to their first use."""
    return lax.optimization_barrier(values)


def wait(results: Any, in_flight: int = 0) -> Any:
    """Waits for `results`, and leaves the `in_flight` matmuls that were issued after them running."""
    plgpu.wgmma_wait(in_flight)
    return materialize(results)
