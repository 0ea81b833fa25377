"""The dk and dv kernel: a CTA keeps one block of K and V in shared memory, and streams Q and dO past it.

Its two warpgroups do different matmuls for the same keys. One computes S, P and dV, and the other dP, dS and
dK. Each warp then holds 32 keys, where splitting the keys would give it 16. So the CTA reads a third less
from shared memory, whose bandwidth limits this pass. S and dP are computed transposed, so that P and dS feed
the dV and dK matmuls straight from registers.

P passes between the warpgroups through a tile of shared memory, where dS then replaces it for the fifth
matmul, dQ. The warpgroups share that matmul, and add it atomically to a float32 accumulator in global memory.
It runs one step late, before the other work in one warpgroup and after it in the other, so that one's
elementwise work overlaps the other's matmuls.

At head dim 128, each thread has 128 registers of dV or dK, and 64 of S or dP.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.ampere import mma
from pallas_kernels.ampere.copies import Copies, CopySource
from pallas_kernels.ampere.launch import Chip, CtaCoord, TileCursor, launch
from pallas_kernels.gpu.logits import LogitRule
from pallas_kernels.gpu.ptx import PER_COLUMN, Accumulator, Ref
from pallas_kernels.gpu.smem import SLAB, smem_tiles
from pallas_kernels.gpu.tile_lists import KernelTables
from pallas_kernels.operands import Index, Keys

BLOCK_Q = 64  # This makes P one slab wide, and S as large as the registers allow.


class MmaTiling(NamedTuple):
    block_kv: int
    stages: int  # Q, dO and dS each have this many buffers.


def choose_tiling(chip: Chip, sparse_blocks: tuple[int, int] | None) -> MmaTiling:
    """Chooses the tiling. `sparse_blocks` is the (queries, keys) in a block of a block-sparse mask."""
    if not chip.large_smem:
        # This takes 73 KiB at head dim 128. A second stage or more keys would pass the limit of 99.
        return MmaTiling(64, stages=1)
    # 128 keys take 161 KiB and halve the atomic adds, but under smaller sparse blocks most such tiles would
    # be active.
    return MmaTiling(64 if sparse_blocks and sparse_blocks[1] % 128 else 128, stages=2)


def log2_gain(dtype: Any) -> int:
    """Returns the exponent of the power of two by which P, and so every accumulator, is scaled up.

    P passes between the warpgroups as float16, since a second rounding to bfloat16 would double dq's worst
    errors. The gain keeps a P as small as 4e-9 in float16's normal range. With float16 inputs, dS lacks the
    range for a gain.
    """
    return 14 if dtype == jnp.bfloat16 else 0


class MmaBackwardInputs(NamedTuple):
    q: CopySource
    dout: CopySource
    # Each query block has 64 values of -LSE (in base 2, plus the gain) for S, and then 64 of -delta for dP.
    stats: Float32[Array, "batch heads q_tiles 128"]
    k: CopySource
    v: CopySource
    scale: Float32[Array, " batch"]
    tables: KernelTables


class _Stage(NamedTuple):
    q: Ref
    dout: Ref
    stats: Ref
    ds: Ref  # It is [1, keys, queries], and holds P until dS replaces it.


class _DkvSmem(NamedTuple):
    k: Ref
    v: Ref
    stages: _Stage  # Each of its refs has a leading axis over the stages.


class _DkvCta:
    def __init__(
        self,
        soft_cap: float | None,
        dq_accum: Ref | None,
        coord: CtaCoord,
        copies: Copies,
        inputs: MmaBackwardInputs,
        smem: _DkvSmem,
        streamed_barrier: Ref,
    ) -> None:
        self.dq_accum, self.copies, self.inputs = dq_accum, copies, inputs
        self.smem, self.streamed_barrier = smem, streamed_barrier
        self.sample, self.kv_head, self.block = coord
        self.scale = inputs.scale[self.sample]
        self.logits = LogitRule(self.scale, soft_cap)
        self.stages, _, self.keys, _ = smem.stages.ds.shape
        self.fetch_q, self.fetch_dout = copies.reader(inputs.q), copies.reader(inputs.dout)

    def stage(self, step: Index | int) -> _Stage:
        return _Stage(*(ref.at[step & (self.stages - 1)] for ref in self.smem.stages))

    def fetch(self, head: Index, step: Index | int, tile: Index) -> None:
        stage = self.stage(step)
        self.fetch_q(head, tile, stage.q, self.streamed_barrier)
        self.fetch_dout(head, tile, stage.dout, self.streamed_barrier)
        self.copies.fetch_floats(
            self.inputs.stats.at[self.sample, head, tile], stage.stats, self.streamed_barrier
        )

    def broadcast_columns(self, per_query: Ref) -> Accumulator:
        return lax.broadcast_in_dim(plgpu.load(per_query, layout=PER_COLUMN), (self.keys, BLOCK_Q), [1])

    def add_dv(self, cursor: TileCursor, step: Index, dv: Accumulator) -> Accumulator:
        stage = self.stage(step)
        scores = mma.matmul(mma.zeros(self.keys, BLOCK_Q), self.smem.k, stage.q, transpose_b=True)
        logits = self.logits(scores, functools.partial(cursor.apply_mask, step))
        p = logits.weights(self.broadcast_columns(stage.stats.at[:BLOCK_Q]))
        mma.write_tile(stage.ds, logits.times_slope(p), jnp.float16)
        self.copies.signal_p_written()
        return mma.matmul(dv, p.astype(stage.q.dtype), stage.dout)

    def add_dk(self, cursor: TileCursor, step: Index, dk: Accumulator) -> Accumulator:
        stage = self.stage(step)
        minus_delta = self.broadcast_columns(stage.stats.at[BLOCK_Q:])
        dp = mma.matmul(minus_delta, self.smem.v, stage.dout, transpose_b=True)
        self.copies.wait_for_p()
        ds = mma.times_tile(dp, stage.ds).astype(stage.q.dtype)
        if self.dq_accum is not None:
            mma.write_tile(stage.ds, ds)
        return mma.matmul(dk, ds, stage.q)

    def add_dq(self, head: Index, step: Index, tile: Index) -> None:
        if (accumulator := self.dq_accum) is not None:
            mma.atomic_add_matmul(accumulator.at[self.sample, head, tile], self.stage(step).ds, self.smem.k)

    def mainloop(
        self, add: Callable[[TileCursor, Index, Accumulator], Accumulator], dq_first: bool
    ) -> Accumulator:
        """Returns this warpgroup's dV or dK, summed over the query heads that share this kv head."""
        copies, q_heads = self.copies, self.inputs.q.array.shape[2] // self.inputs.k.array.shape[2]

        def one_head(index: Index, acc: Accumulator) -> Accumulator:
            head = self.kv_head * q_heads + index
            cursor = TileCursor(self.inputs.tables, CtaCoord(self.sample, head, self.block))

            def step(index: Index, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                previous_tile, tile, next_tile, acc = carry
                tile_after_next = cursor.tile(index + 2)  # It is read early, so that no copy waits for it.

                def fetch_next() -> None:
                    pl.when(index + 1 < cursor.steps)(lambda: self.fetch(head, index + 1, next_tile))

                def add_previous_dq() -> None:
                    pl.when(index > 0)(lambda: self.add_dq(head, index - 1, previous_tile))

                copies.wait(self.streamed_barrier)
                if self.stages == 1:  # With one stage, only the dQ matmul can overlap the copy.
                    acc = add(cursor, index, acc)
                    copies.sync()
                    fetch_next()
                    self.add_dq(head, index, tile)
                else:
                    fetch_next()
                    if dq_first:
                        add_previous_dq()
                    acc = add(cursor, index, acc)
                    if not dq_first:
                        add_previous_dq()
                return tile, next_tile, tile_after_next, acc

            first = cursor.tile(0)
            self.fetch(head, 0, first)
            previous_tile, *_, acc = lax.fori_loop(0, cursor.steps, step, (first, first, cursor.tile(1), acc))
            copies.sync()
            if self.stages > 1:
                self.add_dq(head, cursor.steps - 1, previous_tile)
            return acc

        acc = lax.fori_loop(0, q_heads, one_head, mma.zeros(self.keys, self.inputs.k.array.shape[3]))
        copies.sync()  # dK and dV are about to be staged in the tiles of K and V.
        return acc


def _kernel(
    soft_cap: float | None,
    dq_accum: Ref | None,
    coord: CtaCoord,
    copies: Copies,
    inputs: MmaBackwardInputs,
    outputs: list[Ref],
    smem: _DkvSmem,
    barriers: list[Ref],
) -> None:
    (resident_barrier, streamed_barrier), inverse_gain = barriers, 2.0 ** -log2_gain(smem.k.dtype)
    cta = _DkvCta(soft_cap, dq_accum, coord, copies, inputs, smem, streamed_barrier)
    warpgroup = lax.axis_index("warpgroup")
    copies.reader(inputs.k)(cta.kv_head, cta.block, smem.k, resident_barrier)
    copies.reader(inputs.v)(cta.kv_head, cta.block, smem.v, resident_barrier)
    copies.wait(resident_barrier)

    @pl.when(warpgroup == 0)
    def _dv() -> None:
        mma.write_tile(smem.v, cta.mainloop(cta.add_dv, dq_first=False) * inverse_gain)

    @pl.when(warpgroup == 1)
    def _dk() -> None:
        mma.write_tile(smem.k, cta.mainloop(cta.add_dk, dq_first=True) * (cta.scale * inverse_gain))

    for tile, array in zip((smem.k, smem.v), outputs, strict=True):
        copies.store_tile(tile, array, cta.kv_head, cta.block)


def dk_and_dv(
    inputs: MmaBackwardInputs, dq_accum: Ref | None, chip: Chip, tiling: MmaTiling, soft_cap: float | None
) -> tuple[Keys, ...]:
    """Returns dk and dv, and adds dq * gain / scale to `dq_accum` if there is one.

    `dq_accum` is a float32 [batch, heads, query blocks, 64, dim], in the order that `mma.unpermute` reads.
    """
    k = inputs.k.array
    batch, _, kv_heads, dim = k.shape
    resident = smem_tiles(rows=tiling.block_kv, columns=dim, dtype=k.dtype)
    streamed = smem_tiles(tiling.stages, rows=BLOCK_Q, columns=dim, dtype=k.dtype)
    stats = plgpu.SMEM((tiling.stages, 2 * BLOCK_Q), jnp.float32)
    ds = smem_tiles(tiling.stages, rows=tiling.block_kv, columns=BLOCK_Q, dtype=k.dtype)
    return launch(
        "mma_attention_backward_kv" if dq_accum is None else "mma_attention_backward",
        functools.partial(_kernel, soft_cap, dq_accum),
        chip,
        warpgroups=2,
        batch=batch,
        heads=kv_heads,
        inputs=inputs,
        outputs=(jax.ShapeDtypeStruct(k.shape, k.dtype),) * 2,
        smem=_DkvSmem(resident, resident, _Stage(streamed, streamed, stats, ds)),
        arrivals=(2 * dim // SLAB, 2 * dim // SLAB + 1),
    )
