"""Asynchronous tensor-core products (wgmma) on tiles that are stored as slabs.

Pallas's own `wgmma` wants shared memory in an order that TMA can only produce from arrays whose rows
are a multiple of 8, which would cost a padded copy of q, k, v and the output. A tile is kept instead as
[slabs, rows, 64 columns], which TMA fills from any array, and wgmma is given that order's strides.
Products of one slab each, which Pallas could do, are 2% to 3% slower. Issuing them ourselves also
allows a depth of 80, and a product that needs no zeroed accumulator.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxtyping import Array, Float32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import TILE, Ref
from pallas_kernels.gpu.rows import along_rows
from pallas_kernels.gpu.tiles import SLAB
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS
from pallas_kernels.private_jax import interpreting

_DEPTH = 16  # of one instruction
# A descriptor's upper word: groups of 8 rows lie 1024 bytes apart, and are swizzled by 128 bytes.
_UPPER_WORD = 1024 >> 4 | 1 << 30

Product = Float32[Array, "64 columns"]
PerRow = Float32[Array, " 64"]


def zeros(columns: int) -> Product:
    return plgpu.layout_cast(jnp.zeros((WARPGROUP_ROWS, columns), jnp.float32), TILE)


def scale_rows(values: Product, factors: PerRow) -> Product:
    return values * along_rows(factors, values.shape[1])


def fold(values: Product) -> Float32[Array, "64 8"]:
    """Sums along rows as far as each thread can alone."""

    def add_up(values: Any) -> Any:
        return functools.reduce(operator.add, (values[:, i : i + 8] for i in range(0, values.shape[1], 8)))

    if interpreting():
        return add_up(values)
    # Inlined, since Pallas's search for the layouts of this many slices takes seconds.
    return ptx.inlined(add_up, values, returns=jax.ShapeDtypeStruct((WARPGROUP_ROWS, 8), jnp.float32))


class _Stored(NamedTuple):
    """An operand in shared memory, as wgmma walks it."""

    slabs: ir.Value
    sums_over_rows: bool

    @property
    def instructions(self) -> int:
        slabs, rows, _ = self.slabs.type.shape
        return (rows if self.sums_over_rows else slabs * SLAB) // _DEPTH

    def describe(self, name: str, instruction: int) -> list[str]:
        """Sets the descriptor `name` from `{name}_start`. Its lower word counts in 16 bytes."""
        slab_bytes = ptx.slab_bytes(self.slabs)
        slab, column = divmod(instruction * _DEPTH, SLAB)
        offset = 2 * SLAB * _DEPTH * instruction if self.sums_over_rows else slab * slab_bytes + 2 * column
        return [
            f"add.s32 lower, {name}_start, {offset >> 4 | slab_bytes >> 4 << 16}",
            f"mov.b64 {name}, {{lower, {_UPPER_WORD}}}",
        ]


def _issue(a: Any, b: ir.Value, acc: Any = None, *, columns: int, flip_a: bool, flip_b: bool) -> Any:
    held, count, kind = isinstance(a, mgpu.FragmentedArray), columns // 2, b.type.element_type
    right = _Stored(b, sums_over_rows=not flip_b)
    lines = [".reg .b32 lower, a_start, b_start", ".reg .b64 a, b", f"shr.u32 b_start, ${count}, 4"]
    lines += [] if held else [f"shr.u32 a_start, ${count + 1}, 4"]
    lines += ["wgmma.fence.sync.aligned"]
    for index in range(right.instructions):
        lines += right.describe("b", index) + ([] if held else _Stored(a, flip_a).describe("a", index))
        left, left_flag = (ptx.operands(count + 1 + 4 * index, 4), "") if held else ("a", f"{flip_a:d}, ")
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{columns}k{_DEPTH}.f32.{kind}.{kind} {ptx.operands(0, count)},"
            f" {left}, b, {index > 0 or acc is not None:d}, 1, 1, {left_flag}{right.sums_over_rows:d}"
        )
    lines += ["wgmma.commit_group.sync.aligned"]
    inputs = [ptx.address(b), *(ptx.registers(a) if held else [ptx.address(a)])]
    return ptx.as_tile(ptx.assemble(lines, inputs, "f" * count, () if acc is None else ptx.registers(acc)))


def _read(slabs: Ref, transposed: bool) -> Array:
    matrix = jnp.concatenate(list(slabs[...]), axis=1)
    plgpu.commit_smem()  # unlike wgmma's, this read must be ordered before TMA refills the tile
    return matrix.T if transposed else matrix


def start(
    a: Array | Ref, b: Ref, acc: Product | None = None, *, flip_a: bool = False, flip_b: bool = False
) -> Product:
    """Starts a @ b + acc. The result may be passed to another `start`, but not read before `finish`."""
    if interpreting():  # plain reads also show more to its race detector
        a = a if ptx.in_registers(a) else _read(a, flip_a)
        product = jnp.dot(a, _read(b, flip_b), preferred_element_type=jnp.float32)
        return product if acc is None else acc + product
    columns = b.shape[1] if flip_b else b.shape[0] * SLAB
    return ptx.inlined(
        functools.partial(_issue, columns=columns, flip_a=flip_a, flip_b=flip_b),
        *((a, b) if acc is None else (a, b, acc)),
        returns=jax.ShapeDtypeStruct((WARPGROUP_ROWS, columns), jnp.float32),
    )


def settle(values: Any) -> Any:
    """Computes `values` here, where the compiler would leave them for later."""
    return lax.optimization_barrier(values)


def finish(products: Any, later: int = 0) -> Any:
    """Waits for `products`, leaving the `later` ones that were started after them to run on."""
    plgpu.wgmma_wait(later)
    return settle(products)
