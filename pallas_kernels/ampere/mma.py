"""Tensor-core products by `ldmatrix` and `mma.sync`, on tiles that are stored as [slabs, rows, 64 columns].

A product belongs to one warpgroup, and each of its warps holds 16 of every 64 rows.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxtyping import Array, Float, Float32

from pallas_kernels.ampere import lanes
from pallas_kernels.ampere.lanes import ROW_BYTES, WARP, WARPGROUP, PerThread
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import ACCUMULATOR, Accumulator, Ref
from pallas_kernels.gpu.smem import SLAB
from pallas_kernels.private_jax import interpreting

_SIDE = 16  # of the square that one ldmatrix reads
_BAND = 64  # rows that a warpgroup's four warps cover at once
_WARPS_ACROSS = 4  # in `atomic_add_matmul`


def zeros(rows: int, columns: int) -> Accumulator:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), ACCUMULATOR)


def _warps_first_row() -> PerThread:
    return lanes.thread() % WARPGROUP // WARP * _SIDE


class _LdmatrixOperand(NamedTuple):
    """An operand in shared memory. Its `outer` axis is the one that the product keeps."""

    tile: ir.Value
    is_left: bool
    outer_is_columns: bool

    def address(self, outer: PerThread | int = 0) -> PerThread:
        """What this lane gives ldmatrix for the first square, so that its quarters come in mma's order."""
        lane = lanes.thread() % WARP
        fast, slow = lane // 8 % 2, lane // 16
        down, across = (fast, slow) if self.is_left != self.outer_is_columns else (slow, fast)
        row, column = (0, outer) if self.outer_is_columns else (outer, 0)
        return lanes.swizzled(self.tile, lane % 8 + down * 8 + row, across + column // 8)

    def load(self, registers: list[str], address: str, outer: int, inner: int) -> str:
        row, column = (inner, outer) if self.outer_is_columns else (outer, inner)
        offset = (column // SLAB * self.tile.type.shape[1] + row) * ROW_BYTES
        return (
            f"xor.b32 at, {address}, {column % SLAB * 2};"  # moving along a swizzled row
            f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * self.outer_is_columns}.shared.b16 "
            f"{_list(registers)}, [at+{offset}]"
        )


def _list(registers: list[str]) -> str:
    return "{" + ",".join(registers) + "}"


def _names(prefix: str, first: int, count: int = 4) -> list[str]:
    return [f"{prefix}{first + i}" for i in range(count)]


def _multiply(
    dtype: Any,
    shape: tuple[int, int, int],
    sums: str,
    left: Callable[[int, int], tuple[str, list[str]]],
    right: Callable[[list[str], int, int], str],
) -> Iterator[str]:
    """One warp's instructions. `shape` is (squares down, columns, depth)."""
    squares, columns, depth = shape
    name = "bf16" if dtype == jnp.bfloat16 else "f16"
    yield f".reg .b32 at, a<{4 * squares}>, b<4>"
    for inner in range(0, depth, _SIDE):
        loads, lefts = zip(*(left(square, inner) for square in range(squares)), strict=True)
        yield from filter(None, loads)
        for column in range(0, columns, _SIDE):
            yield right(_names("b", 0), column, inner)
            for square, half in itertools.product(range(squares), range(2)):
                total = _list(_names(sums, (square * columns + column + 8 * half) // 2))
                operands = total, _list(lefts[square]), _list(_names("b", 2 * half, 2)), total
                yield f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {','.join(operands)}"


def _left_from(
    squares: _LdmatrixOperand, address: str, spacing: int
) -> Callable[[int, int], tuple[str, list[str]]]:
    def left(square: int, inner: int) -> tuple[str, list[str]]:
        registers = _names("a", 4 * square)
        return squares.load(registers, address, square * spacing, inner), registers

    return left


def _read(tile: Ref) -> Array:
    matrix = jnp.concatenate(list(tile[...]), axis=1)
    plgpu.commit_smem()  # the interpreter asks for this before TMA refills the tile
    return matrix


def matmul(
    acc: Accumulator, a: Float[Array, "rows depth"] | Ref, b: Ref, *, transpose_b: bool = False
) -> Accumulator:
    """acc + a @ b, or with `transpose_b` acc + a @ b.T."""
    (rows, columns), dtype, a_is_tile = acc.shape, b.dtype, not ptx.in_registers(a)
    depth = b.shape[0] * SLAB if transpose_b else b.shape[1]
    if interpreting():  # it cannot run PTX
        a = _read(a) if a_is_tile else a
        return acc + jnp.dot(a, _read(b).T if transpose_b else _read(b), preferred_element_type=jnp.float32)

    def lowered(acc: Any, a: Any, b: ir.Value) -> Any:
        right, first = (
            _LdmatrixOperand(b, is_left=False, outer_is_columns=not transpose_b),
            rows * columns // WARPGROUP,
        )
        inputs: Sequence[PerThread | ir.Value]
        if a_is_tile:
            tile = _LdmatrixOperand(a, is_left=True, outer_is_columns=False)
            inputs, left = [tile.address(_warps_first_row())], _left_from(tile, f"${first + 1}", _BAND)
        else:
            inputs = ptx.registers(a)

            def left(square: int, inner: int) -> tuple[str, list[str]]:
                return "", _names("$", first + 1 + (square * depth + inner) // 4)

        shape = rows // _BAND, columns, depth
        lines = _multiply(dtype, shape, "$", left, lambda into, *at: right.load(into, f"${first}", *at))
        return lanes.run(lines, [right.address(), *inputs], updates=acc)

    return ptx.inlined(lowered, acc, a, b, returns=acc)


def write_tile(tile: Ref, values: Float[Array, "rows columns"], dtype: Any = None) -> None:
    """Rounds registers to `dtype`, which by default is the tile's, and writes their bits there."""
    values, (rows, columns) = values.astype(dtype or tile.dtype), values.shape
    if interpreting():
        values = lax.bitcast_convert_type(values, tile.dtype)
        for slab in range(tile.shape[0]):
            tile[slab] = values[:, slab * SLAB : (slab + 1) * SLAB]
        return

    def lowered(tile: ir.Value, values: Any) -> None:
        lane = lanes.thread() % WARP
        address = lanes.swizzled(tile, _warps_first_row() + lane // 4, 0) + lane % 4 * 4
        places = itertools.product(range(0, rows, _BAND), range(0, columns, 8), (0, 8))
        lines = [
            f"xor.b32 at, $0, {column % SLAB * 2};"
            f"st.shared.b32 [at+{(column // SLAB * tile.type.shape[1] + band + row) * ROW_BYTES}], ${n}"
            for n, (band, column, row) in enumerate(places, 1)
        ]
        lanes.run([".reg .b32 at", *lines], [address, *ptx.registers(values)])

    ptx.inlined(lowered, tile, values)


def times_tile(values: Accumulator, tile: Ref) -> Accumulator:
    """The elementwise product with the float16 bits that `tile` holds, whatever its type."""
    if interpreting():
        return values * lax.bitcast_convert_type(_read(tile), jnp.float16)
    rows, columns = values.shape

    def lowered(values: Any, tile: ir.Value) -> Any:
        squares = _LdmatrixOperand(tile, is_left=True, outer_is_columns=False)
        lines = [".reg .b32 at, a<4>; .reg .b16 low, high; .reg .f32 x, y"]
        for n, (band, column) in enumerate(
            itertools.product(range(0, rows, _BAND), range(0, columns, _SIDE))
        ):
            lines.append(squares.load(_names("a", 0), f"${rows * columns // WARPGROUP}", band, column))
            for pair in range(4):
                left, right = _names("$", 8 * n + 2 * pair, 2)
                lines.append(f"mov.b32 {{low, high}}, a{pair}; cvt.f32.f16 x, low; cvt.f32.f16 y, high")
                lines.append(f"mul.f32 {left}, {left}, x; mul.f32 {right}, {right}, y")
        return lanes.run(lines, [squares.address(_warps_first_row())], updates=values)

    return ptx.inlined(lowered, values, tile, returns=values)


def atomic_add_matmul(total: Ref, a: Ref, b: Ref) -> None:
    """Atomically adds a.T @ b to `total`, a float32 [64, columns] in global memory, for `unpermute` to read.

    Two warpgroups share it, with their warps standing two by four, which loads the operands least often.
    They add their registers as they hold them, so that each instruction covers one cache line.
    """
    if interpreting():  # it runs one block at a time

        @pl.when(lax.axis_index("warpgroup") == 0)
        def _() -> None:
            total[...] += jnp.dot(_read(a).T, _read(b), preferred_element_type=jnp.float32)

        return
    dtype, depth, columns = a.dtype, a.shape[1], total.shape[1] // _WARPS_ACROSS

    def lowered(total: ir.Value, a: ir.Value, b: ir.Value) -> None:
        warp, lane = lanes.thread() // WARP, lanes.thread() % WARP
        left, right = (_LdmatrixOperand(x, is_left=x is a, outer_is_columns=True) for x in (a, b))
        lines = [f".reg .f32 sum<{columns}>", *(f"mov.f32 sum{n}, 0f00000000" for n in range(columns))]
        lines += _multiply(
            dtype,
            (2, columns, depth),
            "sum",
            _left_from(left, "$0", _SIDE),
            lambda into, *at: right.load(into, "$1", *at),
        )
        lines += (f"red.global.add.f32 [$2+{n * WARP * 4}], sum{n}" for n in range(columns))
        target = lanes.address(total) + lanes.wide((warp * columns * WARP + lane) * 4)
        lanes.run(lines, [left.address(warp % 2 * 2 * _SIDE), right.address(warp // 2 * columns), target])

    ptx.inlined(lowered, total, a, b)


def unpermute(total: Float32[Array, "*rest 64 columns"]) -> Float32[Array, "*rest 64 columns"]:
    """Puts what `atomic_add_matmul` wrote in order."""
    if interpreting():
        return total
    # As written: the warp's column and row, its square, 8 columns, the register's row and column, the lane's.
    written = total.reshape(-1, _WARPS_ACROSS, 2, 2, total.shape[-1] // (8 * _WARPS_ACROSS), 2, 2, 8, 4)
    return jnp.einsum("nCRsejirc->nRsjrCeci", written).reshape(total.shape)
