"""Forward mode: the output and its tangent in one pass of six products.

With weights p and the scores' tangent t, the log-sum-exp's tangent is the mean of t under p, and the
output's is the mean of t * v + v's tangent, less the output times that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.rows import LOG2_E
from pallas_kernels.gpu.schedule import hide
from pallas_kernels.hopper import key_stream, matmul
from pallas_kernels.hopper.key_stream import Streams, Warpgroup, side_by_side
from pallas_kernels.hopper.matmul import Product, scale_rows
from pallas_kernels.hopper.memory import Source
from pallas_kernels.hopper.order import Index
from pallas_kernels.hopper.softmax import Softmax
from pallas_kernels.hopper.tiling import Sizes, tangent_tiling
from pallas_kernels.operands import Keys, Operands, Outputs, Queries, TileSource
from pallas_kernels.tables import join_keys


class _Sums(NamedTuple):
    softmax: Softmax
    weighted: Product
    tangent_totals: Float32[Array, "64 8"]
    tangent_weighted: Product


def _sweep(own: Warpgroup, out: Ref, lse: Ref, out_tangent: Ref, lse_tangent: Ref) -> None:
    q, dq = side_by_side(own.resident, 2)
    scale = own.scale()
    own.release_last_job()

    def step(masked: bool, turn: Index, sums: _Sums) -> _Sums:
        swapped_keys = own.k.take(turn)
        scores = matmul.start(q, side_by_side(swapped_keys, 2)[1], flip_b=True)
        moves = matmul.start(own.resident, swapped_keys, flip_b=True)  # q . dk + dq . k
        words = own.words(turn) if masked else None
        scores = matmul.finish(scores, later=1)
        scores = scores if words is None else hide(scores, words)
        softmax, p, decay = matmul.settle(sums.softmax.absorb(scores, scale * LOG2_E))
        weighted, totals, tangent = matmul.settle([scale_rows(x, decay) for x in sums[1:]])
        v, dv = side_by_side(own.v.take(turn), 2)
        moved = matmul.settle((p * (matmul.finish(moves) * scale)).astype(q.dtype))
        own.k.release(turn)
        p = p.astype(q.dtype)
        weighted = matmul.start(p, v, weighted)
        tangent = matmul.start(moved, v, matmul.start(p, dv, tangent))
        # Summed as rounded, so that on a peaked row the two large terms cancel.
        totals += matmul.fold(moved.astype(jnp.float32))
        weighted, tangent = matmul.finish((weighted, tangent))
        own.v.release(turn)
        return _Sums(softmax, weighted, totals, tangent)

    blank = matmul.zeros(out.shape[3])
    sums = own.masked_then_full(step, _Sums(Softmax.empty(), blank, matmul.zeros(8), blank))
    factor, own.own_rows(lse)[...] = sums.softmax.conclude()
    own.own_rows(lse_tangent)[...] = shift = sums.tangent_totals.sum(1) * factor
    mean = scale_rows(sums.weighted, factor)
    own.store(mean, out, via=q)
    own.store(scale_rows(sums.tangent_weighted, factor) - scale_rows(mean, shift), out_tangent, via=dq)


def tangent(
    operands: Operands,
    tiles: TileSource,
    sizes: Sizes,
    dq: Queries,
    dk: tuple[Keys, ...],
    dv: tuple[Keys, ...],
) -> tuple[Outputs, Outputs]:
    """The results, and their tangents."""
    q, tiling = operands.q, tangent_tiling(sizes)
    order = key_stream.order_of(operands, tiling)
    streams = Streams(
        tuple(Source.of([x], [operands.q_rows], tiling.block_q) for x in (q, dq)),
        tuple(Source.of(arrays, operands.kv_rows, tiling.block_kv) for arrays in (dk, operands.k)),
        tuple(Source.of(arrays, operands.kv_rows, tiling.block_kv) for arrays in (operands.v, dv)),
    )
    per_query = jax.ShapeDtypeStruct((order.batch, order.heads, order.rows * tiling.block_q), jnp.float32)
    out, lse, out_tangent, lse_tangent = key_stream.run(
        "attention_tangent",
        _sweep,
        streams,
        operands.scale,
        join_keys(tiles(tiling.block_q, tiling.block_kv)),
        tiling,
        order,
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype), per_query) * 2,
    )
    lse, lse_tangent = (x.swapaxes(1, 2)[:, : q.shape[1]] for x in (lse, lse_tangent))
    return Outputs(out, lse), Outputs(out_tangent, lse_tangent)
