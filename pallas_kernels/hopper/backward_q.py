"""dq in a pass of its own: three products for each tile, and no atomic sums."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import PER_ROW, Ref
from pallas_kernels.gpu.rows import LOG2_E, along_rows
from pallas_kernels.gpu.schedule import hide
from pallas_kernels.hopper import key_stream, matmul
from pallas_kernels.hopper.key_stream import Streams, Warpgroup, side_by_side
from pallas_kernels.hopper.matmul import Product
from pallas_kernels.hopper.memory import Source
from pallas_kernels.hopper.order import Index
from pallas_kernels.hopper.tiling import QueryTiling
from pallas_kernels.operands import Operands, Queries, TileSource
from pallas_kernels.tables import join_keys


def _sweep(own: Warpgroup, terms: tuple[Ref, Ref], dq_out: Ref) -> None:
    q, dout = side_by_side(own.resident, 2)
    keys, scale = own.k.tiles.shape[2], own.scale() * LOG2_E
    minus_lse, minus_delta = (plgpu.load(own.own_rows(x), layout=PER_ROW, optimized=False) for x in terms)
    own.release_last_job()

    def step(masked: bool, turn: Index, dq: Product) -> Product:
        k = own.k.take(turn)
        scores = matmul.start(q, k, flip_b=True)
        dp = matmul.start(dout, own.v.take(turn), flip_b=True)
        words = own.words(turn) if masked else None
        scores = matmul.finish(scores, later=1)
        p = jnp.exp2((scores if words is None else hide(scores, words)) * scale + along_rows(minus_lse, keys))
        p = matmul.settle(p)
        ptx.end_block()
        dp = matmul.finish(dp) + along_rows(minus_delta, keys)
        own.v.release(turn)
        dq = matmul.finish(matmul.start((p * dp).astype(k.dtype), k, dq))
        own.k.release(turn)
        return dq

    dq = own.masked_then_full(step, matmul.zeros(dq_out.shape[3]))
    own.store(dq * own.scale(), dq_out, via=q)


def query_gradient(
    operands: Operands,
    tiles: TileSource,
    tiling: QueryTiling,
    dout: Queries,
    terms: list[Float32[Array, "batch heads padded_rows"]],
) -> Queries:
    """`terms` are what each query adds to its base-2 scores and to its dP, padded to whole tiles."""
    q = operands.q
    streams = Streams(
        tuple(Source.of([x], [operands.q_rows], tiling.block_q) for x in (q, dout)),
        *((Source.of(arrays, operands.kv_rows, tiling.block_kv),) for arrays in (operands.k, operands.v)),
    )
    (dq,) = key_stream.run(
        "attention_backward_q",
        _sweep,
        streams,
        operands.scale,
        join_keys(tiles(tiling.block_q, tiling.block_kv)),
        tiling,
        key_stream.order_of(operands, tiling),
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype),),
        extra=(terms,),
    )
    return dq
