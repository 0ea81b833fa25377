"""Puts the backward passes together, with the row sums before them and the rounding of dq after."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.hopper import backward_kv, backward_q
from pallas_kernels.hopper.backward_kv import BLOCK_KV
from pallas_kernels.hopper.memory import Source
from pallas_kernels.hopper.schedule import LOG2_E, Schedule
from pallas_kernels.operands import (
    Gradients,
    Kept,
    Operands,
    Outputs,
    PerQuery,
    TileSource,
    pad_rows,
    softmax_terms,
)

_LARGEST_BLOCK_Q = 128


def schedules(tiles: TileSource, dim: int) -> list[Schedule]:
    """For each key array, the queries that each of its tiles meets."""
    return [Schedule.of(by_query.transposed()) for by_query in tiles(backward_kv.block_q(dim), BLOCK_KV)]


def _by_head(x: PerQuery, fill: float) -> Float32[Array, "batch heads padded_rows"]:
    # Fused into this transposition, the sum behind delta takes 2.7 ms on the real span instead of 0.4.
    return pad_rows(lax.optimization_barrier(x), _LARGEST_BLOCK_Q, fill).swapaxes(1, 2)


def backward(
    operands: Operands,
    tiles: TileSource,
    kept: Kept,
    cotangents: Outputs,
    *,
    reproducible: bool,
    selective: bool,
) -> Gradients:
    q, scale = operands.q, operands.scale
    _, rows, _, dim = q.shape
    lse, delta = softmax_terms(kept, cotangents)
    terms = backward_kv.RowTerms(_by_head(-lse * LOG2_E, -jnp.inf), _by_head(-delta, 0))
    queries, dout = (Source.of(x, operands.q_rows, backward_kv.block_q(dim)) for x in (q, cotangents.out))
    dq_sum = None if reproducible else jax.new_ref(jnp.zeros((*terms.minus_lse.shape, dim), jnp.float32))

    gradients = []
    for k, v, real, schedule in zip(
        operands.k, operands.v, operands.kv_rows, schedules(tiles, dim), strict=True
    ):
        keys, values = Source.of(k, real, BLOCK_KV), Source.of(v, real, BLOCK_KV)
        inputs = backward_kv.Inputs(queries, dout, terms, keys, values, scale, schedule)
        gradients.append(backward_kv.key_gradients(inputs, dq_sum))
    if dq_sum is None:
        dq = backward_q.query_gradient(operands, tiles, selective, cotangents.out, terms)
    else:
        dq = (jax.freeze(dq_sum)[:, :, :rows] * scale[:, None, None, None]).astype(q.dtype).swapaxes(1, 2)
    return Gradients(dq, *zip(*gradients, strict=True))
