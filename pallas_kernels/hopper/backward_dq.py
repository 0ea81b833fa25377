"""dq in a kernel of its own, with three matmuls a step. It needs no atomics, so it is reproducible."""

import functools

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.logits import LogitRule
from pallas_kernels.gpu.ptx import PER_ROW, Accumulator, Ref
from pallas_kernels.gpu.row_stats import broadcast_rows
from pallas_kernels.hopper import q_stationary, wgmma
from pallas_kernels.hopper.q_stationary import Consumer, Sources, unstack
from pallas_kernels.hopper.tiling import QStationaryTiling
from pallas_kernels.hopper.tma import TmaSource
from pallas_kernels.operands import Index, Operands, Queries, TileSource
from pallas_kernels.tables import join_keys


def _consume(soft_cap: float | None, consumer: Consumer, stats: tuple[Ref, Ref], dq_out: Ref) -> None:
    q, dout = unstack(consumer.q, 2)
    keys, rule = consumer.k.buffers.shape[2], LogitRule(consumer.scale(), soft_cap)
    minus_lse, minus_delta = (plgpu.load(consumer.rows_of(x), layout=PER_ROW, optimized=False) for x in stats)
    consumer.release_previous_q()

    def step(masked: bool, count: Index, dq: Accumulator) -> Accumulator:
        k = consumer.k.consumer_wait(count)
        scores = wgmma.issue(q, k, transpose_b=True)
        dp = wgmma.issue(dout, consumer.v.consumer_wait(count), transpose_b=True)
        masking = consumer.masking(count) if masked else None
        logits = rule(wgmma.wait(scores, in_flight=1), masking)
        p = wgmma.materialize(logits.times_slope(logits.weights(broadcast_rows(minus_lse, keys))))
        ptx.end_basic_block()
        dp = wgmma.wait(dp) + broadcast_rows(minus_delta, keys)
        consumer.v.consumer_release(count)
        dq = wgmma.wait(wgmma.issue((p * dp).astype(k.dtype), k, dq))
        consumer.k.consumer_release(count)
        return dq

    dq = consumer.mainloop(step, wgmma.zeros(dq_out.shape[3]))
    consumer.store(dq * consumer.scale(), dq_out, staging=q)


def dq(
    operands: Operands,
    make_tile_maps: TileSource,
    tiling: QStationaryTiling,
    sms: int,
    dout: Queries,
    stats: list[Float32[Array, "batch heads padded_rows"]],
) -> Queries:
    """Computes dq, given the -LSE and -delta from `backward_stats`."""
    q = operands.q
    k, v = (TmaSource.of(arrays, operands.kv_rows, tiling.block_kv) for arrays in (operands.k, operands.v))
    sources = Sources(
        tuple(TmaSource.of([x], [operands.q_rows], tiling.block_q) for x in (q, dout)), (k,), (v,)
    )
    (gradient,) = q_stationary.launch(
        "attention_backward_q",
        functools.partial(_consume, operands.soft_cap),
        sources,
        operands.scale,
        join_keys(make_tile_maps(tiling.block_q, tiling.block_kv)),
        tiling,
        q_stationary.scheduler_for(operands, tiling, sms),
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype),),
        extra=(stats,),
    )
    return gradient
