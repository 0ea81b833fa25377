"""dq in a pass of its own, for reproducible gradients: three products for each tile, and no atomic sums.

Per thread: 64 registers each of scores, dP and dq. Shared memory: 64 KiB of Q and dO, 128 KiB of K and V.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import key_stream, matmul
from pallas_kernels.hopper.backward_kv import RowTerms
from pallas_kernels.hopper.key_stream import Group, Tiling
from pallas_kernels.hopper.matmul import PER_ROW, Product, Ref, along_rows
from pallas_kernels.hopper.memory import Index
from pallas_kernels.hopper.schedule import LOG2_E
from pallas_kernels.operands import Operands, Queries, TileSource


def _sweep(group: Group, terms: RowTerms, dq_out: Ref) -> None:
    q, dout = group.resident
    keys, scale = group.k.tiles.shape[2], group.scale * LOG2_E
    minus_lse, minus_delta = (plgpu.load(group.own_rows(x), layout=PER_ROW, optimized=False) for x in terms)

    def step(index: Index, dq: Product) -> Product:
        k = group.k.take(index)
        scores = matmul.start(matmul.zeros(keys), q, k, flip_b=True)
        dp = matmul.start(along_rows(minus_delta, keys), dout, group.v.take(index), flip_b=True)
        scores = matmul.finish(scores, later=1)
        p = group.visits.masked(
            index, group.number, scores, lambda x: jnp.exp2(x * scale + along_rows(minus_lse, keys))
        )
        dp = matmul.finish(dp)
        group.v.release(index)
        dq = matmul.finish(matmul.start(dq, (p * dp).astype(k.dtype), k))
        group.k.release(index)
        return dq

    dq = lax.fori_loop(0, group.visits.steps, step, matmul.zeros(dq_out.shape[3]))
    group.store(dq * group.scale, dq_out)


def query_gradient(
    operands: Operands,
    tiles: TileSource,
    selective: bool,
    dout: Queries,
    terms: RowTerms,
) -> Queries:
    q = operands.q
    (dq,) = key_stream.run(
        "attention_backward_q",
        _sweep,
        operands,
        tiles,
        Tiling(groups=2, block_kv=64, per_step=2)
        if selective
        else Tiling(groups=2, block_kv=128, per_step=1),
        resident=(q, dout),
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype),),
        extra=(terms,),
    )
    return dq
