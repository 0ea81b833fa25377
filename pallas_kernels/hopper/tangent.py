"""Forward-mode differentiation (JVP): the output and its tangent in one pass, with six matmuls a step.

Here dQ, dK, dV and dS are tangents, with dS = scale * (Q dK^T + dQ K^T). For a normalised P,

    dLSE = rowsum(P * dS)
    dO = (P * dS) V + P dV - dLSE * O
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.gpu.logits import LogitRule
from pallas_kernels.gpu.ptx import Accumulator, Ref
from pallas_kernels.hopper import q_stationary, wgmma
from pallas_kernels.hopper.q_stationary import Consumer, Sources, unstack
from pallas_kernels.hopper.softmax import Softmax, scale_rows, thread_row_sums
from pallas_kernels.hopper.tiling import CallSizes, tangent_tiling
from pallas_kernels.hopper.tma import TmaSource
from pallas_kernels.operands import Index, Keys, Operands, Outputs, Queries, TileSource
from pallas_kernels.tables import join_keys


class _TangentState(NamedTuple):
    softmax: Softmax
    o: Accumulator
    dlse: Float32[Array, "64 8"]
    do: Accumulator  # It lacks the last term, which the epilogue takes off.


def _consume(
    soft_cap: float | None, consumer: Consumer, out: Ref, lse: Ref, out_tangent: Ref, lse_tangent: Ref
) -> None:
    q, dq = unstack(consumer.q, 2)
    scale = consumer.scale()
    rule = LogitRule(scale, soft_cap)
    consumer.release_previous_q()

    def step(masked: bool, count: Index, state: _TangentState) -> _TangentState:
        dk_and_k = consumer.k.consumer_wait(count)
        scores = wgmma.issue(q, unstack(dk_and_k, 2)[1], transpose_b=True)
        ds = wgmma.issue(consumer.q, dk_and_k, transpose_b=True)  # [Q dQ] [dK K]^T has both terms.
        masking = consumer.masking(count) if masked else None
        logits = rule(wgmma.wait(scores, in_flight=1), masking)
        softmax, p, rescale = wgmma.materialize(state.softmax.online_step(logits))
        o, dlse, do = wgmma.materialize([scale_rows(x, rescale) for x in state[1:]])
        v, dv = unstack(consumer.v.consumer_wait(count), 2)
        p_ds = wgmma.materialize((logits.times_slope(p) * (wgmma.wait(ds) * scale)).astype(q.dtype))
        consumer.k.consumer_release(count)
        p = p.astype(q.dtype)
        o = wgmma.issue(p, v, o)
        do = wgmma.issue(p_ds, v, wgmma.issue(p, dv, do))
        # It is summed after rounding, so that on a peaked row the two large terms of dO cancel.
        dlse += thread_row_sums(p_ds.astype(jnp.float32))
        o, do = wgmma.wait((o, do))
        consumer.v.consumer_release(count)
        return _TangentState(softmax, o, dlse, do)

    zeros = wgmma.zeros(out.shape[3])
    state = consumer.mainloop(step, _TangentState(Softmax.empty(), zeros, wgmma.zeros(8), zeros))
    inverse_sum, consumer.rows_of(lse)[...] = state.softmax.finalize()
    consumer.rows_of(lse_tangent)[...] = dlse = state.dlse.sum(1) * inverse_sum
    o = scale_rows(state.o, inverse_sum)
    consumer.store(o, out, staging=q)
    consumer.store(scale_rows(state.do, inverse_sum) - scale_rows(o, dlse), out_tangent, staging=dq)


def tangent(
    operands: Operands,
    make_tile_maps: TileSource,
    sizes: CallSizes,
    dq: Queries,
    dk: tuple[Keys, ...],
    dv: tuple[Keys, ...],
) -> tuple[Outputs, Outputs]:
    """Returns the outputs, and their tangents."""
    q, tiling = operands.q, tangent_tiling(sizes)
    scheduler = q_stationary.scheduler_for(operands, tiling, sizes.sms)
    sources = Sources(  # dK comes before K, so that one matmul gives both terms of dS.
        tuple(TmaSource.of([x], [operands.q_rows], tiling.block_q) for x in (q, dq)),
        tuple(TmaSource.of(arrays, operands.kv_rows, tiling.block_kv) for arrays in (dk, operands.k)),
        tuple(TmaSource.of(arrays, operands.kv_rows, tiling.block_kv) for arrays in (operands.v, dv)),
    )
    padded_rows = scheduler.blocks * tiling.block_q
    per_query = jax.ShapeDtypeStruct((scheduler.batch, scheduler.heads, padded_rows), jnp.float32)
    out, lse, out_tangent, lse_tangent = q_stationary.launch(
        "attention_tangent",
        functools.partial(_consume, operands.soft_cap),
        sources,
        operands.scale,
        join_keys(make_tile_maps(tiling.block_q, tiling.block_kv)),
        tiling,
        scheduler,
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype), per_query) * 2,
    )
    lse, lse_tangent = (x.swapaxes(1, 2)[:, : q.shape[1]] for x in (lse, lse_tangent))
    return Outputs(out, lse), Outputs(out_tangent, lse_tangent)
