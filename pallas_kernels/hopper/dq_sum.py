"""The float32 sum to which every block of keys adds its share of dq.

A step's dq is two transposed pieces, one from each warpgroup. The sum holds them in `register_order`.
A last kernel puts them in place and rounds them.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.gpu.launch import run_blocks
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.tiles import SLAB, tile_type
from pallas_kernels.hopper import memory, register_order
from pallas_kernels.hopper.order import Index
from pallas_kernels.operands import Queries
from pallas_kernels.tables import count_tiles

PIECES = 2
Sum = Float32[Array, "batch heads q_tiles 2 64 piece_queries"]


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
    summed = register_order.read(total.at[sample, head, tile, piece], from_earlier_kernel=True)
    memory.write_transposed(via, summed * scale[sample])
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
