"""Tensor-core matmuls by `ldmatrix` and `mma.sync`, on tiles that are stored as [slabs, rows, 64 columns].

A matmul belongs to one warpgroup, and each of its warps holds 16 of every 64 rows.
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

_FRAGMENT = 16  # One ldmatrix reads a fragment of 16 x 16.
_WARPGROUP_ROWS = 64  # A warpgroup's four warps cover this many rows at once.
_WARPS_ACROSS = 4  # `atomic_add_matmul` spreads its columns over this many warps.


def zeros(rows: int, columns: int) -> Accumulator:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), ACCUMULATOR)


def _first_row_of_warp() -> PerThread:
    return lanes.thread() % WARPGROUP // WARP * _FRAGMENT


class _LdmatrixOperand(NamedTuple):
    """A matmul operand in shared memory. Its outer axis is M or N, and its inner axis is K."""

    tile: ir.Value
    is_left: bool
    outer_is_columns: bool

    def address(self, outer: PerThread | int = 0) -> PerThread:
        """Returns this lane's address in the first fragment, such that its quarters load in mma's order."""
        lane = lanes.thread() % WARP
        fast, slow = lane // 8 % 2, lane // 16
        down, across = (fast, slow) if self.is_left != self.outer_is_columns else (slow, fast)
        row, column = (0, outer) if self.outer_is_columns else (outer, 0)
        return lanes.swizzled(self.tile, lane % 8 + down * 8 + row, across + column // 8)

    def load(self, registers: list[str], address: str, outer: int, inner: int) -> str:
        row, column = (inner, outer) if self.outer_is_columns else (outer, inner)
        offset = (column // SLAB * self.tile.type.shape[1] + row) * ROW_BYTES
        return (
            f"xor.b32 at, {address}, {column % SLAB * 2};"  # The xor moves along a swizzled row.
            f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * self.outer_is_columns}.shared.b16 "
            f"{_list(registers)}, [at+{offset}]"
        )


def _list(registers: list[str]) -> str:
    return "{" + ",".join(registers) + "}"


def _names(prefix: str, first: int, count: int = 4) -> list[str]:
    return [f"{prefix}{first + i}" for i in range(count)]


def _mma_instructions(
    dtype: Any,
    shape: tuple[int, int, int],
    acc_prefix: str,
    left: Callable[[int, int], tuple[str, list[str]]],
    right: Callable[[list[str], int, int], str],
) -> Iterator[str]:
    """Yields one warp's PTX for a matmul. `shape` is (M in fragments, N, K)."""
    fragments, columns, depth = shape
    name = "bf16" if dtype == jnp.bfloat16 else "f16"
    yield f".reg .b32 at, a<{4 * fragments}>, b<4>"
    for inner in range(0, depth, _FRAGMENT):
        loads, lefts = zip(*(left(fragment, inner) for fragment in range(fragments)), strict=True)
        yield from filter(None, loads)
        for column in range(0, columns, _FRAGMENT):
            yield right(_names("b", 0), column, inner)
            for fragment, half in itertools.product(range(fragments), range(2)):
                acc = _list(_names(acc_prefix, (fragment * columns + column + 8 * half) // 2))
                operands = acc, _list(lefts[fragment]), _list(_names("b", 2 * half, 2)), acc
                yield f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {','.join(operands)}"


def _left_from(
    operand: _LdmatrixOperand, address: str, spacing: int
) -> Callable[[int, int], tuple[str, list[str]]]:
    def left(fragment: int, inner: int) -> tuple[str, list[str]]:
        registers = _names("a", 4 * fragment)
        return operand.load(registers, address, fragment * spacing, inner), registers

    return left


def _read(tile: Ref) -> Array:
    return jnp.concatenate(list(tile[...]), axis=1)


def matmul(
    acc: Accumulator, a: Float[Array, "rows depth"] | Ref, b: Ref, *, transpose_b: bool = False
) -> Accumulator:
    """Returns acc + a @ b, or with `transpose_b` acc + a @ b.T."""
    (rows, columns), dtype, a_is_tile = acc.shape, b.dtype, not ptx.in_registers(a)
    depth = b.shape[0] * SLAB if transpose_b else b.shape[1]
    if interpreting():  # The interpreter cannot run PTX.
        a = _read(a) if a_is_tile else a
        return acc + jnp.dot(a, _read(b).T if transpose_b else _read(b), preferred_element_type=jnp.float32)

    def emit(acc: Any, a: Any, b: ir.Value) -> Any:
        right = _LdmatrixOperand(b, is_left=False, outer_is_columns=not transpose_b)
        first = rows * columns // WARPGROUP
        inputs: Sequence[PerThread | ir.Value]
        if a_is_tile:
            tile = _LdmatrixOperand(a, is_left=True, outer_is_columns=False)
            inputs = [tile.address(_first_row_of_warp())]
            left = _left_from(tile, f"${first + 1}", _WARPGROUP_ROWS)
        else:
            inputs = ptx.registers(a)

            def left(fragment: int, inner: int) -> tuple[str, list[str]]:
                return "", _names("$", first + 1 + (fragment * depth + inner) // 4)

        shape = rows // _WARPGROUP_ROWS, columns, depth
        lines = _mma_instructions(
            dtype, shape, "$", left, lambda into, *at: right.load(into, f"${first}", *at)
        )
        return lanes.run(lines, [right.address(), *inputs], updates=acc)

    return ptx.inlined(emit, acc, a, b, returns=acc)


def write_tile(tile: Ref, values: Float[Array, "rows columns"], dtype: Any = None) -> None:
    """Rounds registers to `dtype`, by default the tile's, and stores their bits in the tile."""
    values, (rows, columns) = values.astype(dtype or tile.dtype), values.shape
    if interpreting():
        values = lax.bitcast_convert_type(values, tile.dtype)
        for slab in range(tile.shape[0]):
            tile[slab] = values[:, slab * SLAB : (slab + 1) * SLAB]
        return

    def emit(tile: ir.Value, values: Any) -> None:
        lane = lanes.thread() % WARP
        address = lanes.swizzled(tile, _first_row_of_warp() + lane // 4, 0) + lane % 4 * 4
        positions = itertools.product(range(0, rows, _WARPGROUP_ROWS), range(0, columns, 8), (0, 8))
        lines = [
            f"xor.b32 at, $0, {column % SLAB * 2};"
            f"st.shared.b32 [at+{(column // SLAB * tile.type.shape[1] + row_group + row) * ROW_BYTES}], ${n}"
            for n, (row_group, column, row) in enumerate(positions, 1)
        ]
        lanes.run([".reg .b32 at", *lines], [address, *ptx.registers(values)])

    ptx.inlined(emit, tile, values)


def times_tile(values: Accumulator, tile: Ref) -> Accumulator:
    """Multiplies elementwise by `tile`, whose bits are read as float16 whatever its dtype."""
    if interpreting():
        return values * lax.bitcast_convert_type(_read(tile), jnp.float16)
    rows, columns = values.shape

    def emit(values: Any, tile: ir.Value) -> Any:
        operand = _LdmatrixOperand(tile, is_left=True, outer_is_columns=False)
        lines = [".reg .b32 at, a<4>; .reg .b16 low, high; .reg .f32 x, y"]
        for n, (row_group, column) in enumerate(
            itertools.product(range(0, rows, _WARPGROUP_ROWS), range(0, columns, _FRAGMENT))
        ):
            lines.append(operand.load(_names("a", 0), f"${rows * columns // WARPGROUP}", row_group, column))
            for pair in range(4):
                left, right = _names("$", 8 * n + 2 * pair, 2)
                lines.append(f"mov.b32 {{low, high}}, a{pair}; cvt.f32.f16 x, low; cvt.f32.f16 y, high")
                lines.append(f"mul.f32 {left}, {left}, x; mul.f32 {right}, {right}, y")
        return lanes.run(lines, [operand.address(_first_row_of_warp())], updates=values)

    return ptx.inlined(emit, values, tile, returns=values)


def atomic_add_matmul(accumulator: Ref, a: Ref, b: Ref) -> None:
    """Atomically adds a.T @ b to a float32 [64, columns] in global memory, for `unpermute` to read.

    Two warpgroups share the matmul. Their warps form a 2 x 4 grid, which loads the operands least often. They
    add their results in register order, so that each instruction covers one cache line.
    """
    if interpreting():  # The interpreter runs one CTA at a time, so it needs no atomics.
        product = jnp.dot(_read(a).T, _read(b), preferred_element_type=jnp.float32)
        rows = _WARPGROUP_ROWS // 2
        first = lax.axis_index("warpgroup") * rows
        accumulator[pl.ds(first, rows)] += jnp.where(first == 0, product[:rows], product[rows:])
        return
    dtype, depth, columns = a.dtype, a.shape[1], accumulator.shape[1] // _WARPS_ACROSS

    def emit(accumulator: ir.Value, a: ir.Value, b: ir.Value) -> None:
        warp, lane = lanes.thread() // WARP, lanes.thread() % WARP
        left, right = (_LdmatrixOperand(x, is_left=x is a, outer_is_columns=True) for x in (a, b))
        lines = [f".reg .f32 sum<{columns}>", *(f"mov.f32 sum{n}, 0f00000000" for n in range(columns))]
        lines += _mma_instructions(
            dtype,
            (2, columns, depth),
            "sum",
            _left_from(left, "$0", _FRAGMENT),
            lambda into, *at: right.load(into, "$1", *at),
        )
        lines += (f"red.global.add.f32 [$2+{n * WARP * 4}], sum{n}" for n in range(columns))
        target = lanes.address(accumulator) + lanes.to_uint64((warp * columns * WARP + lane) * 4)
        lanes.run(lines, [left.address(warp % 2 * 2 * _FRAGMENT), right.address(warp // 2 * columns), target])

    ptx.inlined(emit, accumulator, a, b)


def unpermute(accumulator: Float32[Array, "*rest 64 columns"]) -> Float32[Array, "*rest 64 columns"]:
    """Converts what `atomic_add_matmul` wrote from register order to row-major order."""
    if interpreting():
        return accumulator
    # The axes are the warp's column (C) and row (R), the fragment (s), the group of 8 columns (e), the
    # register's row (j) and column (i), and the lane's row (r) and column (c).
    written = accumulator.reshape(
        -1, _WARPS_ACROSS, 2, 2, accumulator.shape[-1] // (8 * _WARPS_ACROSS), 2, 2, 8, 4
    )
    return jnp.einsum("nCRsejirc->nRsjrCeci", written).reshape(accumulator.shape)
