"""The backward pass: computes delta, launches the dk and dv kernel, and then finishes dq.

By default that kernel also adds up dq with atomics. A reproducible backward has a separate kernel for dq.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.ampere import backward_dkv, mma, q_stationary
from pallas_kernels.ampere.backward_dkv import BLOCK_Q
from pallas_kernels.ampere.copies import CopySource
from pallas_kernels.ampere.launch import Chip
from pallas_kernels.ampere.q_stationary import QStationaryCta
from pallas_kernels.gpu.ptx import PER_ROW, Accumulator, Ref
from pallas_kernels.gpu.row_stats import backward_stats, broadcast_rows
from pallas_kernels.gpu.tile_lists import KernelTables
from pallas_kernels.operands import (
    Gradients,
    Index,
    Operands,
    Outputs,
    Residuals,
    TileSource,
    lse_and_delta,
)

# With Q and dO, tiles of this many keys take 64 KiB of shared memory, which every chip has.
_DQ_BLOCK_KV = 64


def _dq_kernel(cta: QStationaryCta, minus_lse: Ref, minus_delta: Ref, dq_out: Ref) -> None:
    """Computes dq for one query block, with three matmuls for each tile and no atomics."""
    (q, dout), keys = cta.resident, cta.k.shape[1]
    rows = q.shape[1]
    own_rows = cta.sample, cta.head, pl.ds(cta.block * rows, rows)
    minus_lse, minus_delta = (
        plgpu.load(x.at[own_rows], layout=PER_ROW, optimized=False) for x in (minus_lse, minus_delta)
    )

    def dp() -> Accumulator:
        return mma.matmul(broadcast_rows(minus_delta, keys), dout, cta.v, transpose_b=True)

    def add_dq(step: Index, dp: Accumulator, dq: Accumulator) -> Accumulator:
        logits = cta.logits(step, mma.matmul(mma.zeros(rows, keys), q, cta.k, transpose_b=True))
        p = logits.times_slope(logits.weights(broadcast_rows(minus_lse, keys)))
        return mma.matmul(dq, (p * dp).astype(q.dtype), cta.k)

    cta.store(cta.mainloop(dp, add_dq, mma.zeros(rows, dq_out.shape[3]), v_first=True) * cta.scale, dq_out)


def backward(
    operands: Operands,
    tiles: TileSource,
    chip: Chip,
    residuals: Residuals,
    cotangents: Outputs,
    *,
    reproducible: bool,
    sparse_blocks: tuple[int, int] | None,
) -> Gradients:
    q, scale = operands.q, operands.scale
    batch, rows, heads, dim = q.shape
    tiling = backward_dkv.choose_tiling(chip, sparse_blocks)
    lse, delta = lse_and_delta(residuals, cotangents)
    minus_lse, minus_delta = backward_stats(lse, delta, BLOCK_Q)
    gain = backward_dkv.log2_gain(q.dtype)
    stats = jnp.concatenate(
        [x.reshape(batch, heads, -1, BLOCK_Q) for x in (minus_lse + gain, minus_delta)], axis=3
    )
    queries, dout = (CopySource.of(x, operands.q_rows, BLOCK_Q, chip.tma) for x in (q, cotangents.out))
    dq_accum = None if reproducible else jax.new_ref(jnp.zeros((*stats.shape[:3], BLOCK_Q, dim), jnp.float32))

    gradients = []
    for k, v, real_rows, table in zip(
        operands.k, operands.v, operands.kv_rows, tiles(BLOCK_Q, tiling.block_kv), strict=True
    ):
        keys, values = (CopySource.of(x, real_rows, tiling.block_kv, chip.tma) for x in (k, v))
        inputs = backward_dkv.MmaBackwardInputs(
            queries, dout, stats, keys, values, scale, KernelTables.of(table.transposed())
        )
        gradients.append(backward_dkv.dk_and_dv(inputs, dq_accum, chip, tiling, operands.soft_cap))
    if dq_accum is None:
        (dq,) = q_stationary.run(
            "mma_attention_backward_q",
            _dq_kernel,
            operands,
            tiles,
            chip,
            block_q=BLOCK_Q,
            block_kv=_DQ_BLOCK_KV,
            resident=(q, cotangents.out),
            outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype),),
            extra=(minus_lse, minus_delta),
        )
    else:
        dq = mma.unpermute(jax.freeze(dq_accum)).reshape(batch, heads, -1, dim)
        dq = (dq[:, :, :rows] * (scale * 2.0**-gain)[:, None, None, None]).astype(q.dtype).swapaxes(1, 2)
    return Gradients(dq, *zip(*gradients, strict=True))
