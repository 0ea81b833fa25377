"""Puts the backward passes together, with the row sums before them and the rounding of dq after."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.ampere import backward_kv, key_stream, matmul
from pallas_kernels.ampere.backward_kv import BLOCK_Q
from pallas_kernels.ampere.key_stream import Block
from pallas_kernels.ampere.launch import Chip
from pallas_kernels.ampere.matmul import Product
from pallas_kernels.ampere.memory import Source
from pallas_kernels.gpu.ptx import PER_ROW, Ref
from pallas_kernels.gpu.rows import LOG2_E, along_rows, row_terms
from pallas_kernels.gpu.schedule import Schedule
from pallas_kernels.operands import (
    Gradients,
    Index,
    Kept,
    Operands,
    Outputs,
    TileSource,
    softmax_terms,
)

_DQ_KEYS = 64  # in the dq pass. With Q and dO that is 64 KiB, which every chip has


def _query_gradient(block: Block, minus_lse: Ref, minus_delta: Ref, dq_out: Ref) -> None:
    """dq in a pass of its own: three products for each tile, and no atomic sums."""
    (q, dout), keys = block.resident, block.k.shape[1]
    rows = q.shape[1]
    own = block.sample, block.head, pl.ds(block.row * rows, rows)
    minus_lse, minus_delta = (
        plgpu.load(x.at[own], layout=PER_ROW, optimized=False) for x in (minus_lse, minus_delta)
    )

    def dp() -> Product:
        return matmul.add_product(along_rows(minus_delta, keys), dout, block.v, flip_b=True)

    def add(step: Index, dp: Product, dq: Product) -> Product:
        scores = matmul.add_product(matmul.zeros(rows, keys), q, block.k, flip_b=True)
        p = jnp.exp2(block.route.masked(step, scores) * (block.scale * LOG2_E) + along_rows(minus_lse, keys))
        return matmul.add_product(dq, (p * dp).astype(q.dtype), block.k)

    block.store(block.sweep(dp, add, matmul.zeros(rows, dq_out.shape[3]), v_first=True) * block.scale, dq_out)


def backward(
    operands: Operands,
    tiles: TileSource,
    chip: Chip,
    kept: Kept,
    cotangents: Outputs,
    *,
    reproducible: bool,
    blocks: tuple[int, int] | None,
) -> Gradients:
    q, scale = operands.q, operands.scale
    batch, rows, heads, dim = q.shape
    tiling = backward_kv.choose_tiling(chip, blocks)
    # XLA's sum behind delta is slow if it is fused into a transposition.
    lse, delta = lax.optimization_barrier(softmax_terms(kept, cotangents))
    minus_lse, minus_delta = row_terms(lse, delta, BLOCK_Q)
    gain = backward_kv.log2_gain(q.dtype)
    terms = jnp.concatenate(
        [x.reshape(batch, heads, -1, BLOCK_Q) for x in (minus_lse + gain, minus_delta)], axis=3
    )
    queries, dout = (Source.of(x, operands.q_rows, BLOCK_Q, chip.tma) for x in (q, cotangents.out))
    dq_sum = None if reproducible else jax.new_ref(jnp.zeros((*terms.shape[:3], BLOCK_Q, dim), jnp.float32))

    gradients = []
    for k, v, real, by_query in zip(
        operands.k, operands.v, operands.kv_rows, tiles(BLOCK_Q, tiling.block_kv), strict=True
    ):
        keys, values = (Source.of(x, real, tiling.block_kv, chip.tma) for x in (k, v))
        inputs = backward_kv.Inputs(
            queries, dout, terms, keys, values, scale, Schedule.of(by_query.transposed())
        )
        gradients.append(backward_kv.key_gradients(inputs, dq_sum, chip, tiling))
    if dq_sum is None:
        (dq,) = key_stream.run(
            "mma_attention_backward_q",
            _query_gradient,
            operands,
            tiles,
            chip,
            block_q=BLOCK_Q,
            block_kv=_DQ_KEYS,
            resident=(q, cotangents.out),
            outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype),),
            extra=(minus_lse, minus_delta),
        )
    else:
        dq = matmul.read_sum(jax.freeze(dq_sum)).reshape(batch, heads, -1, dim)
        dq = (dq[:, :, :rows] * (scale * 2.0**-gain)[:, None, None, None]).astype(q.dtype).swapaxes(1, 2)
    return Gradients(dq, *zip(*gradients, strict=True))
