"""The forward pass: online softmax in base 2, with P passed to the second product in registers.

A block is one warpgroup. Per thread, at head dim 128: 128 registers of output and up to 64 of scores.
Shared memory: 32 KiB of Q and up to 16 each of K and V, so that two blocks share a multiprocessor.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.ampere import key_stream, lanes, matmul
from pallas_kernels.ampere.key_stream import Block
from pallas_kernels.ampere.lanes import WARPGROUP
from pallas_kernels.ampere.launch import Chip
from pallas_kernels.ampere.matmul import Product
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.rows import LOG2_E, NO_KEY_YET, PerRow, along_rows, normalise, per_row
from pallas_kernels.operands import Index, Kept, Operands, TileSource
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles

_Carry = tuple[PerRow, PerRow, Product]  # the largest scaled score so far, the weights' sum, the values'

BLOCK_Q = 128  # 32 for each warp, so that what one ldmatrix reads of K or V feeds four products
_ONE = "0f3F800000"  # as PTX spells it


def _block_kv(chip: Chip) -> int:
    # 64 is all that the registers hold, and 6% faster than 32 on an H200. But only with 32 do two blocks
    # fit in 100 KiB, so that one's softmax hides under the other's products.
    return 64 if chip.roomy else 32


def _shrink(weighted: Product, decay: PerRow) -> Product:
    """Scales each row. A warp skips that if none of its rows has a new peak, as is usual in long rows."""
    rows, columns = weighted.shape
    if interpreting():
        return weighted * along_rows(decay, columns)

    def lowered(weighted: Any, decay: Any) -> Any:
        factors = ptx.registers(decay)
        first = rows * columns // WARPGROUP
        lines = [".reg .pred same", f"setp.eq.f32 same, ${first}, {_ONE}"]
        lines += [f"setp.eq.and.f32 same, ${first + n}, {_ONE}, same" for n in range(1, len(factors))]
        lines += ["vote.sync.all.pred same, same, 0xffffffff", "@same bra.uni done"]
        lines += [
            f"mul.f32 ${n}, ${n}, ${first + n // (columns // 2) * 2 + n // 2 % 2}" for n in range(first)
        ]
        return lanes.run([*lines, "done: mov.f32 $0, $0"], factors, updates=weighted)

    return ptx.inlined(lowered, weighted, decay, returns=weighted)


def _attend(block: Block, lse: Ref, out: Ref, remainder: Ref | None = None) -> None:
    (q,), keys, dim, scale = block.resident, block.k.shape[1], out.shape[3], block.scale * LOG2_E

    def scores() -> Product:
        return matmul.add_product(matmul.zeros(BLOCK_Q, keys), q, block.k, flip_b=True)

    def absorb(step: Index, scores: Product, carry: _Carry) -> _Carry:
        old_peak, total, weighted = carry
        scores = block.route.masked(step, scores)
        peak = jnp.maximum(old_peak, scores.max(1) * scale)
        decay = jnp.exp2(old_peak - peak)
        weighted = _shrink(weighted, decay)
        p = jnp.exp2(scores * scale - along_rows(peak, keys))
        total = total * decay + p.sum(1)
        return peak, total, matmul.add_product(weighted, p.astype(q.dtype), block.v)

    start = per_row(BLOCK_Q, NO_KEY_YET), per_row(BLOCK_Q, 0), matmul.zeros(BLOCK_Q, dim)
    peak, total, weighted = block.sweep(scores, absorb, start)
    factor, lse[block.sample, block.head, pl.ds(block.row * BLOCK_Q, BLOCK_Q)] = normalise(peak, total)
    mean = weighted * along_rows(factor, dim)
    block.store(mean, out)
    if remainder is not None:
        block.store(mean - mean.astype(out.dtype).astype(jnp.float32), remainder)


def forward(operands: Operands, tiles: TileSource, chip: Chip, *, keep_remainder: bool) -> Kept:
    q = operands.q
    batch, rows, heads, _ = q.shape
    lse_type = jax.ShapeDtypeStruct((batch, heads, count_tiles(rows, BLOCK_Q) * BLOCK_Q), jnp.float32)
    lse, out, *remainder = key_stream.run(
        "mma_attention_forward",
        _attend,
        operands,
        tiles,
        chip,
        block_q=BLOCK_Q,
        block_kv=_block_kv(chip),
        resident=(q,),
        outputs=(lse_type, *[jax.ShapeDtypeStruct(q.shape, q.dtype)] * (1 + keep_remainder)),
    )
    return Kept(out, lse.swapaxes(1, 2)[:, :rows], *remainder)
