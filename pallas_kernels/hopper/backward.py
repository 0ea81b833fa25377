"""The backward pass as a whole: delta before the kernels, dk and dv for each key array, and then dq."""

import jax
import jax.numpy as jnp

from pallas_kernels.gpu.row_stats import backward_stats
from pallas_kernels.gpu.tile_lists import KernelTables
from pallas_kernels.hopper import backward_dkv, backward_dq, dq_accumulator
from pallas_kernels.hopper.kv_stationary import BackwardInputs
from pallas_kernels.hopper.tiling import CallSizes, KvStationaryTiling, dq_tiling
from pallas_kernels.hopper.tma import TmaSource
from pallas_kernels.operands import Gradients, Operands, Outputs, Residuals, TileSource, lse_and_delta


def backward(
    operands: Operands,
    make_tile_maps: TileSource,
    sizes: CallSizes,
    tiling: KvStationaryTiling,
    residuals: Residuals,
    cotangents: Outputs,
) -> Gradients:
    q, scale = operands.q, operands.scale
    lse, delta = lse_and_delta(residuals, cotangents)
    stats = [x.reshape(*x.shape[:2], -1, tiling.block_q) for x in backward_stats(lse, delta, tiling.block_q)]
    queries, dout = (TmaSource.of([x], [operands.q_rows], tiling.block_q) for x in (q, cotangents.out))
    dq_accum = jax.new_ref(dq_accumulator.zeros(q, tiling.block_q)) if tiling.fuses_dq else None

    gradients = []
    maps = make_tile_maps(tiling.block_q, tiling.block_kv)
    for k, v, real, by_query in zip(operands.k, operands.v, operands.kv_rows, maps, strict=True):
        keys, values = (TmaSource.of([x], [real], tiling.block_kv) for x in (k, v))
        by_key = by_query.transposed()
        tables = KernelTables.of(by_key, direction=1 if sizes.has_short_documents else None)
        inputs = BackwardInputs(queries, dout, jnp.stack(stats, 3), keys, values, scale, tables)
        gradients.append(backward_dkv.dk_and_dv(inputs, by_key, tiling, sizes, operands.soft_cap, dq_accum))
    if dq_accum is None:
        separate = dq_tiling(sizes)
        stats = backward_stats(lse, delta, separate.block_q)
        dq = backward_dq.dq(operands, make_tile_maps, separate, sizes.sms, cotangents.out, stats)
    else:
        dq = dq_accumulator.postprocess(jax.freeze(dq_accum), scale, q, tiling.block_q)
    return Gradients(dq, *zip(*gradients, strict=True))
