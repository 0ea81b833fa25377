"""Puts the backward passes together, with the row sums before them and the rounding of dq after."""

import jax
import jax.numpy as jnp

from pallas_kernels.hopper import backward_kv, backward_q
from pallas_kernels.hopper.backward_kv import BLOCK_KV
from pallas_kernels.hopper.memory import Source
from pallas_kernels.hopper.schedule import Schedule
from pallas_kernels.operands import Gradients, Operands, Outputs, TileSource, pad_rows, softmax_terms

_LARGEST_BLOCK_Q = 128


def schedules(tiles: TileSource, dim: int) -> list[Schedule]:
    """For each key array, the queries that each of its tiles meets."""
    return [Schedule.of(by_query.transposed()) for by_query in tiles(backward_kv.block_q(dim), BLOCK_KV)]


def backward(
    operands: Operands,
    tiles: TileSource,
    outputs: Outputs,
    cotangents: Outputs,
    *,
    reproducible: bool,
    selective: bool,
) -> Gradients:
    q, scale = operands.q, operands.scale
    batch, rows, heads, dim = q.shape
    lse, delta = softmax_terms(outputs, cotangents)
    offsets = (
        pad_rows(-lse / scale[:, None, None], _LARGEST_BLOCK_Q, -jnp.inf).swapaxes(1, 2),
        pad_rows(-delta, _LARGEST_BLOCK_Q).swapaxes(1, 2),
    )
    queries, dout = (Source.of(x, operands.q_rows, backward_kv.block_q(dim)) for x in (q, cotangents.out))
    dq_sum = (
        None
        if reproducible
        else jax.new_ref(jnp.zeros((batch, heads, offsets[0].shape[2], dim), jnp.float32))
    )

    gradients = []
    for k, v, real, schedule in zip(
        operands.k, operands.v, operands.kv_rows, schedules(tiles, dim), strict=True
    ):
        keys, values = Source.of(k, real, BLOCK_KV), Source.of(v, real, BLOCK_KV)
        inputs = backward_kv.Inputs(queries, dout, offsets, keys, values, scale, schedule)
        gradients.append(backward_kv.key_gradients(inputs, dq_sum))
    if dq_sum is None:
        dq = backward_q.query_gradient(operands, tiles, selective, cotangents.out, offsets)
    else:
        dq = (jax.freeze(dq_sum)[:, :, :rows] * scale[:, None, None, None]).astype(q.dtype).swapaxes(1, 2)
    return Gradients(dq, *zip(*gradients, strict=True))
