"""The float32 sum to which every block of keys adds its share of dq.

A step's dq is two transposed pieces, one from each warpgroup. The sum holds them in the order of the
threads' registers, so that adding one takes no shuffling. A last kernel puts them in place and rounds them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.launch import run_blocks
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.tiles import SLAB, tile_type
from pallas_kernels.hopper import memory
from pallas_kernels.hopper.matmul import Product
from pallas_kernels.hopper.order import Index
from pallas_kernels.operands import Queries
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles

PIECES = 2
Sum = Float32[Array, "batch heads q_tiles 2 64 piece_queries"]
_STRIDE = 128 * 16  # bytes that a warpgroup moves at once: four registers from each thread


def piece_queries(block_q: int, dim: int) -> int:
    """The pieces are the two slabs of channels or, if there is one, the two halves of the queries."""
    return block_q * dim // (PIECES * SLAB)


def piece_place(piece: Index, block_q: int, dim: int) -> tuple[Index | int, Index | int]:
    """A piece's slab of channels, and which `piece_queries` of the tile it has."""
    return (piece, 0) if dim == PIECES * SLAB else (0, piece)


def zeros(q: Queries, block_q: int) -> Sum:
    batch, rows, heads, dim = q.shape
    shape = batch, heads, count_tiles(rows, block_q), PIECES, SLAB, piece_queries(block_q, dim)
    return jnp.zeros(shape, jnp.float32)


def _places(first_operand: int, count: int) -> list[tuple[str, str]]:
    """Where a thread's `count` registers go, four at a time, once `_locate` has run."""
    return [(f"[own + {i // 4 * _STRIDE}]", ptx.operands(first_operand + i, 4)) for i in range(0, count, 4)]


def _locate(piece: str, thread: str) -> list[str]:
    return [".reg .b64 own", f"mad.wide.u32 own, {thread}, 16, {piece}"]


def add(target: Ref, piece: Product, real: Bool[Array, ""]) -> None:
    """Straight from registers: staged in shared memory for TMA, both passes take 8% longer."""
    if interpreting():  # it runs one block at a time

        @pl.when(real)
        def _() -> None:
            target[...] += piece

        return
    lines = [*_locate("$0", "$1"), ".reg .pred real", "setp.ne.s32 real, $2, 0", "@!real bra.uni done"]
    for place, four in _places(3, piece.shape[1] // 2):
        lines.append(f"red.relaxed.gpu.global.add.v4.f32 {place}, {four}")
    lines.append("done: mov.b64 own, 0")  # a label needs an instruction

    def emit(target: Any, real: Any, piece: Any) -> None:
        ptx.assemble(lines, [ptx.address(target), ptx.thread(), real.registers.item(), *ptx.registers(piece)])

    ptx.inlined(emit, target, real.astype(jnp.int32), piece)


def _read(source: Ref) -> Product:
    if interpreting():
        return source[...]
    count = source.shape[1] // 2
    lines = _locate(f"${count}", f"${count + 1}") + [
        f"ld.global.nc.L1::no_allocate.v4.f32 {four}, {place}" for place, four in _places(0, count)
    ]
    return ptx.inlined(
        lambda source: ptx.as_tile(ptx.assemble(lines, [ptx.address(source), ptx.thread()], "f" * count)),
        source,
        returns=jax.ShapeDtypeStruct(source.shape, jnp.float32),
    )


def _round(block_q: int, inputs: tuple[Ref, Ref], dq: Ref, scratch: Ref) -> None:
    total, scale = inputs
    _, heads, tiles, _, _, queries = total.shape
    piece, block = lax.axis_index("warpgroup"), lax.axis_index("block")
    sample, tile, head = (
        lax.div(block, heads * tiles),
        lax.rem(lax.div(block, heads), tiles),
        lax.rem(block, heads),
    )
    slab, half = piece_place(piece, block_q, dq.shape[3])
    via = scratch.at[piece]
    memory.write_transposed(via, _read(total.at[sample, head, tile, piece]) * scale[sample])
    plgpu.commit_smem()
    rows = pl.ds(tile * block_q + half * queries, queries)
    plgpu.copy_smem_to_gmem(via.at[0], dq.at[sample, rows, head, pl.ds(slab * SLAB, SLAB)])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def rounded(total: Sum, scale: Float32[Array, " batch"], like: Queries, block_q: int) -> Queries:
    batch, heads, tiles, _, _, queries = total.shape
    (dq,) = run_blocks(
        "attention_round_dq",
        functools.partial(_round, block_q),
        blocks=batch * heads * tiles,
        warpgroups=PIECES,
        inputs=(jax.new_ref(total), scale),  # from jax 0.12 on, inlined code counts as writing what it reads
        outputs=(jax.ShapeDtypeStruct(like.shape, like.dtype),),
        scratch=tile_type(PIECES, rows=queries, columns=SLAB, dtype=like.dtype),
    )
    return dq
