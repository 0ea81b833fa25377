"""Puts the backward passes together, with the row sums before them and the rounding of dq after."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.rows import row_terms
from pallas_kernels.gpu.schedule import Schedule
from pallas_kernels.hopper import backward_kv, backward_q, dq_sum, query_stream
from pallas_kernels.hopper.memory import Source
from pallas_kernels.hopper.tiling import Sizes, backward_tiling, dq_tiling
from pallas_kernels.operands import (
    Gradients,
    Kept,
    Operands,
    Outputs,
    TileSource,
    softmax_terms,
)


def backward(
    operands: Operands,
    tiles: TileSource,
    sizes: Sizes,
    kept: Kept,
    cotangents: Outputs,
    *,
    reproducible: bool,
) -> Gradients:
    q, scale, tiling = operands.q, operands.scale, backward_tiling(sizes, reproducible)
    # Fused into a transposition, the sum behind delta takes 2.7 ms on the real span instead of 0.4.
    lse, delta = lax.optimization_barrier(softmax_terms(kept, cotangents))
    by_tile = [x.reshape(*x.shape[:2], -1, tiling.block_q) for x in row_terms(lse, delta, tiling.block_q)]
    queries, dout = (Source.of([x], [operands.q_rows], tiling.block_q) for x in (q, cotangents.out))
    dq_total = jax.new_ref(dq_sum.zeros(q, tiling.block_q)) if tiling.adds_dq else None

    gradients = []
    maps = tiles(tiling.block_q, tiling.block_kv)
    for k, v, real, by_query in zip(operands.k, operands.v, operands.kv_rows, maps, strict=True):
        keys, values = (Source.of([x], [real], tiling.block_kv) for x in (k, v))
        by_key = by_query.transposed()
        schedule = Schedule.of(by_key)
        inputs = query_stream.Inputs(queries, dout, jnp.stack(by_tile, 3), keys, values, scale, schedule)
        gradients.append(backward_kv.key_gradients(inputs, by_key, tiling, dq_total))
    if dq_total is None:
        own = dq_tiling(sizes)
        terms = row_terms(lse, delta, own.block_q)
        dq = backward_q.query_gradient(operands, tiles, own, cotangents.out, terms)
    else:
        dq = dq_sum.rounded(jax.freeze(dq_total), scale, q, tiling.block_q)
    return Gradients(dq, *zip(*gradients, strict=True))
