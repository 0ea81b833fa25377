"""The float32 buffer to which every key block atomically adds its share of dq: FlashAttention's `dq_accum`.

Each consumer warpgroup computes half of a step's transposed dQ, and adds it in the order of its registers
(see `fragments.py`). A postprocessing kernel scales the sums, rounds them and puts them in q's layout.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.gpu.launch import launch_kernel
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.smem import SLAB, smem_tiles
from pallas_kernels.hopper import fragments, stmatrix
from pallas_kernels.operands import Index, Queries
from pallas_kernels.tables import count_tiles

_HALVES = 2  # Each consumer warpgroup of the backward has one.
DqAccum = Float32[Array, "batch heads q_tiles 2 64 queries_per_half"]


def queries_per_half(block_q: int, dim: int) -> int:
    """At head dim 128 each half has 64 channels of all the queries. At 64 it has half of the queries."""
    return block_q * dim // (_HALVES * SLAB)


def half_position(half: Index, dim: int) -> tuple[Index | int, Index | int]:
    """Returns which 64 channels and which `queries_per_half` queries of a tile this half has."""
    return (half, 0) if dim == _HALVES * SLAB else (0, half)


def zeros(q: Queries, block_q: int) -> DqAccum:
    batch, rows, heads, dim = q.shape
    shape = batch, heads, count_tiles(rows, block_q), _HALVES, SLAB, queries_per_half(block_q, dim)
    return jnp.zeros(shape, jnp.float32)


def _postprocess_tile(block_q: int, inputs: tuple[Ref, Ref], dq: Ref, smem: Ref) -> None:
    dq_accum, scale = inputs
    batch, heads, q_tiles, _, _, queries = dq_accum.shape
    # It goes backwards, since the sums that were added to last are still in L2.
    half, cta = lax.axis_index("warpgroup"), batch * heads * q_tiles - 1 - lax.axis_index("cta")
    sample, head = lax.div(cta, heads * q_tiles), lax.rem(cta, heads)
    q_tile = lax.rem(lax.div(cta, heads), q_tiles)
    slab, query_half = half_position(half, dq.shape[3])
    staging = smem.at[half]
    summed = fragments.load(dq_accum.at[sample, head, q_tile, half], from_earlier_kernel=True)
    stmatrix.store_transposed(staging, summed * scale[sample])
    plgpu.commit_smem()
    rows = pl.ds(q_tile * block_q + query_half * queries, queries)
    plgpu.copy_smem_to_gmem(staging.at[0], dq.at[sample, rows, head, pl.ds(slab * SLAB, SLAB)])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def postprocess(dq_accum: DqAccum, scale: Float32[Array, " batch"], like: Queries, block_q: int) -> Queries:
    batch, heads, q_tiles, _, _, queries = dq_accum.shape
    # It is passed as a ref, because from jax 0.12 on inline PTX counts as writing its operands.
    (dq,) = launch_kernel(
        "attention_round_dq",
        functools.partial(_postprocess_tile, block_q),
        ctas=batch * heads * q_tiles,
        warpgroups=_HALVES,
        inputs=(jax.new_ref(dq_accum), scale),
        outputs=(jax.ShapeDtypeStruct(like.shape, like.dtype),),
        smem=smem_tiles(_HALVES, rows=queries, columns=SLAB, dtype=like.dtype),
    )
    return dq
