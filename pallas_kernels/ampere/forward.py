"""The forward pass: S = Q K^T, online softmax in base 2, and O += P V with P passed in registers.

A CTA is one warpgroup. At head dim 128, each thread has 128 registers of O and up to 64 of S. Shared memory
holds 32 KiB of Q and up to 16 KiB each of K and V, so that two CTAs fit on an SM.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.ampere import lanes, mma, q_stationary
from pallas_kernels.ampere.lanes import WARPGROUP
from pallas_kernels.ampere.launch import Chip
from pallas_kernels.ampere.q_stationary import QStationaryCta
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Accumulator, Ref
from pallas_kernels.gpu.row_stats import INITIAL_MAX, PerRow, broadcast_rows, finalize_rows, full_rows
from pallas_kernels.operands import Index, Operands, Residuals, TileSource
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles

_OnlineState = tuple[PerRow, PerRow, Accumulator]  # These are the running max (scaled), the row sum and O.

BLOCK_Q = 128  # With 32 rows for each warp, one ldmatrix of K or V feeds four mma instructions.
_ONE = "0f3F800000"  # This is 1.0 in PTX.


def _block_kv(chip: Chip) -> int:
    # 64 is all that the registers hold, and 6% faster than 32 on an H200. But only with 32 do two CTAs fit in
    # 100 KiB, so that one's softmax overlaps the other's matmuls.
    return 64 if chip.large_smem else 32


def _rescale(o: Accumulator, rescale: PerRow) -> Accumulator:
    """Rescales O. A warp skips this if none of its rows has a new max, as is usual in a long KV sequence."""
    rows, columns = o.shape
    if interpreting():
        return o * broadcast_rows(rescale, columns)

    def emit(o: Any, rescale: Any) -> Any:
        factors = ptx.registers(rescale)
        first = rows * columns // WARPGROUP
        lines = [".reg .pred same", f"setp.eq.f32 same, ${first}, {_ONE}"]
        lines += [f"setp.eq.and.f32 same, ${first + n}, {_ONE}, same" for n in range(1, len(factors))]
        lines += ["vote.sync.all.pred same, same, 0xffffffff", "@same bra.uni done"]
        lines += [
            f"mul.f32 ${n}, ${n}, ${first + n // (columns // 2) * 2 + n // 2 % 2}" for n in range(first)
        ]
        return lanes.run([*lines, "done: mov.f32 $0, $0"], factors, updates=o)

    return ptx.inlined(emit, o, rescale, returns=o)


def _attend(cta: QStationaryCta, lse: Ref, out: Ref, rounding_error: Ref | None = None) -> None:
    (q,), keys, dim = cta.resident, cta.k.shape[1], out.shape[3]

    def scores() -> Accumulator:
        return mma.matmul(mma.zeros(BLOCK_Q, keys), q, cta.k, transpose_b=True)

    def online_step(step: Index, scores: Accumulator, carry: _OnlineState) -> _OnlineState:
        old_max, row_sum, o = carry
        logits = cta.logits(step, scores)
        row_max = jnp.maximum(old_max, logits.row_max())
        rescale = jnp.exp2(old_max - row_max)
        o = _rescale(o, rescale)
        p = logits.weights(broadcast_rows(-row_max, keys))
        row_sum = row_sum * rescale + p.sum(1)
        return row_max, row_sum, mma.matmul(o, p.astype(q.dtype), cta.v)

    start = full_rows(BLOCK_Q, INITIAL_MAX), full_rows(BLOCK_Q, 0), mma.zeros(BLOCK_Q, dim)
    row_max, row_sum, o = cta.mainloop(scores, online_step, start)
    inverse_sum, lse[cta.sample, cta.head, pl.ds(cta.block * BLOCK_Q, BLOCK_Q)] = finalize_rows(
        row_max, row_sum
    )
    o = o * broadcast_rows(inverse_sum, dim)
    cta.store(o, out)
    if rounding_error is not None:
        cta.store(o - o.astype(out.dtype).astype(jnp.float32), rounding_error)


def forward(operands: Operands, tiles: TileSource, chip: Chip, *, keep_rounding_error: bool) -> Residuals:
    q = operands.q
    batch, rows, heads, _ = q.shape
    lse_type = jax.ShapeDtypeStruct((batch, heads, count_tiles(rows, BLOCK_Q) * BLOCK_Q), jnp.float32)
    lse, out, *rounding_error = q_stationary.run(
        "mma_attention_forward",
        _attend,
        operands,
        tiles,
        chip,
        block_q=BLOCK_Q,
        block_kv=_block_kv(chip),
        resident=(q,),
        outputs=(lse_type, *[jax.ShapeDtypeStruct(q.shape, q.dtype)] * (1 + keep_rounding_error)),
    )
    return Residuals(out, lse.swapaxes(1, 2)[:, :rows], *rounding_error)
