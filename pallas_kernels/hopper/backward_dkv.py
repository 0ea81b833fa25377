"""The backward's mainloop: a CTA keeps a block of K and V and loops over query tiles, as in FlashAttention-3.

Each of two consumer warpgroups has 64 keys. S and dP are computed transposed, so P and dS feed dV and dK
straight from registers. The fifth matmul, dQ, needs both warpgroups' dS. It runs one step late, so that
neither waits for the other and one's softmax hides under the other's matmuls, which is 8% faster.

With blocks of 64 keys, both warpgroups have the same keys and half of the queries, and dQ has its own kernel.

With P = exp(S - LSE) and dS = P * (dP - delta), this is one warpgroup's step t, from left to right:

    waits for     q(t)  dout(t)     ds_handoff(t-1)
    tensor cores  S ... dP .........              dV .......... dQ(t-1) ......... dK ..........
    threads             P             dS            writes dS(t)                  adds dQ(t-1)
    signals                                                     frees dout(t)     ds_handoff(t)  frees q(t)

    barrier      completed by       means
    work_ready   the producer       the work tile's index is in shared memory (see `kv_stationary.py`)
    kv_full      TMA                so are K and V
    q.full       TMA                so are the step's Q, LSE, delta and partial mask
    dout.full    TMA                so is the step's dO
    q.empty      both consumers     dK has read Q, and a proxy fence follows the threads' own reads
    dout.empty   both consumers     dV has read dO
    ds_handoff   both consumers     dS(t) is written, and dQ(t-1) has read the stage that dS(t+1) takes
    exchanged    both consumers     with halved queries: a partial sum is handed over, and K and V are idle
    kv_empty     both consumers     K, V and the work tile's index may be overwritten
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.bits import WORD
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.logits import LogitRule, Masking
from pallas_kernels.gpu.ptx import PER_COLUMN, Accumulator, Ref
from pallas_kernels.gpu.smem import SLAB
from pallas_kernels.gpu.tile_lists import TileList, apply_mask, load_mask_words
from pallas_kernels.hopper import dq_accumulator, fragments, kv_stationary, stmatrix, wgmma
from pallas_kernels.hopper.kv_stationary import BackwardInputs, KvWorkTile
from pallas_kernels.hopper.scheduler import TileScheduler, gqa_head_sets
from pallas_kernels.hopper.tiling import WGMMA_M, CallSizes, KvStationaryTiling
from pallas_kernels.hopper.tma import TmaSource
from pallas_kernels.hopper.wgmma import row_slice
from pallas_kernels.operands import Index, Keys
from pallas_kernels.tables import TileMap, count_tiles

_SPLIT_COST = 8  # A split's float32 dK and dV go to memory and back, which takes as long as this many steps.
_MINUS_LSE, _MINUS_DELTA = 0, 1  # These are the two rows of a step's stats.


class _DkvState(NamedTuple):
    pipeline_count: Index  # It counts the steps of all work tiles so far.
    previous_head: Index
    previous_q_tile: Index  # It is negative before a work tile's first step.
    dk: Accumulator
    dv: Accumulator


class _DkvConsumer:
    """One consumer warpgroup at one work tile."""

    def __init__(
        self,
        warpgroup: Index,
        work: KvWorkTile,
        tiling: KvStationaryTiling,
        soft_cap: float | None,
        dq_accum: Ref | None,
    ) -> None:
        self.warpgroup, self.work, self.tiling, self.dq_accum = warpgroup, work, tiling, dq_accum
        self.smem = work.smem
        self.logits = LogitRule(work.inputs.scale[work.sample], soft_cap, uniform=ptx.uniform)
        self.key_half: Index | int = 0 if tiling.halves_queries else warpgroup
        self.query_half: Index | int = warpgroup if tiling.halves_queries else 0
        self.queries = tiling.block_q // (1 + tiling.halves_queries)
        self.k, self.v = (tile.at[:, row_slice(self.key_half)] for tile in (self.smem.k, self.smem.v))

    def _stat(self, count: Index, which: int) -> Accumulator:
        """Loads -LSE or -delta for the step's queries, which are the columns of the transposed scores."""
        stat = self.smem.stats.at[self.smem.q.stage(count), which, row_slice(self.query_half, self.queries)]
        return lax.broadcast_in_dim(plgpu.load(stat, layout=PER_COLUMN), (WGMMA_M, self.queries), [1])

    def _issue_dq(self, count: Index) -> Accumulator:
        """Starts this warpgroup's half of the previous step's dQ, from the other of dS's two stages.

        In a work tile's first step the result is garbage, which `_accumulate_dq` drops.
        """
        assert self.smem.dq
        sizes = self.tiling.block_q, self.k.shape[0] * SLAB
        slab, query_half = dq_accumulator.half_position(self.warpgroup, sizes[1])
        queries = row_slice(query_half, dq_accumulator.queries_per_half(*sizes))
        ds = self.smem.dq.ds.at[self.smem.q.stage(count + 1), :, queries]
        return wgmma.issue(self.smem.k.at[pl.ds(slab, 1)], ds, transpose_a=True, transpose_b=True)

    def _accumulate_dq(self, state: _DkvState, dq: Accumulator) -> None:
        assert self.dq_accum is not None
        target = self.dq_accum.at[
            self.work.sample, state.previous_head, state.previous_q_tile, self.warpgroup
        ]
        fragments.atomic_add(target, dq, enabled=state.previous_q_tile >= 0)

    def step(
        self, tile_list: TileList, unmasked_steps: Index, head: Index, entry: Index, state: _DkvState
    ) -> _DkvState:
        smem, count, queries = self.smem, state.pipeline_count, row_slice(self.query_half, self.queries)
        q = smem.q.consumer_wait(count).at[:, queries]
        # dP's accumulator starts at -delta. It is loaded first, or ptxas would wait for the running wgmma.
        dp = wgmma.materialize(self._stat(count, _MINUS_DELTA))
        scores = wgmma.issue(self.k, q, transpose_b=True)
        dout = smem.dout.consumer_wait(count).at[:, queries]
        dp = wgmma.issue(self.v, dout, dp, transpose_b=True)

        def weights(scores: Accumulator, masking: Masking | None = None) -> tuple[Array, Accumulator | None]:
            """Returns (P, None), or with a soft cap (P rounded for dV, P times the cap's slope for dS)."""
            logits = self.logits(scores, masking)
            p = logits.weights(self._stat(count, _MINUS_LSE))
            return wgmma.materialize(
                (p, None) if logits.tanh is None else (p.astype(q.dtype), logits.times_slope(p))
            )

        def masked(scores: Accumulator) -> tuple[Array, Accumulator | None]:
            words = row_slice(self.query_half, count_tiles(self.queries, WORD))
            partial_mask = smem.partial_masks.at[smem.q.stage(count), words]
            own = load_mask_words(partial_mask, row_slice(self.key_half))
            return weights(scores, functools.partial(apply_mask, words=own))

        # The exponential is in both branches, or ptxas would move the wait for dP above it.
        p, sloped = lax.cond(entry < unmasked_steps, weights, masked, wgmma.wait(scores, in_flight=1))
        if smem.dq:
            plgpu.barrier_wait(smem.dq.ds_handoff)
        ds = wgmma.materialize(((p if sloped is None else sloped) * wgmma.wait(dp)).astype(q.dtype))
        dv = wgmma.issue(p.astype(q.dtype), dout, state.dv)
        q_tile = tile_list.tile(entry)
        if smem.dq is None:
            dk = wgmma.issue(ds, q, state.dk)
            ptx.fence_proxy_async()  # The threads have read the stats and the mask, which TMA will overwrite.
            dv = wgmma.wait(dv, in_flight=1)
            smem.dout.consumer_release(count)
        else:
            # Storing dS before the other matmuls start rounds it now, so that it does not spill.
            stmatrix.store_transposed(smem.dq.ds.at[smem.q.stage(count), pl.ds(self.warpgroup, 1)], ds)
            dq = self._issue_dq(count)
            dk = wgmma.issue(ds, q, state.dk)
            ptx.fence_proxy_async()
            dv = wgmma.wait(dv, in_flight=2)
            smem.dout.consumer_release(count)
            dq = wgmma.wait(dq, in_flight=1)
            plgpu.barrier_arrive(smem.dq.ds_handoff)
            self._accumulate_dq(state, dq)
        dk = wgmma.wait(dk)
        smem.q.consumer_release(count)
        return _DkvState(count + 1, head, ptx.uniform(q_tile), dk, dv)

    def run(self, count: Index, dk_out: Ref, dv_out: Ref) -> Index:
        """Runs the mainloop and the epilogue, and returns the pipeline's new count."""
        smem = self.smem
        if smem.dq:
            plgpu.barrier_arrive(smem.dq.ds_handoff)  # This stands for the step before the first.
        plgpu.barrier_wait(smem.kv_full)
        zero, zeros = jnp.int32(0), wgmma.zeros(dk_out.shape[-1])
        state = self.work.for_each_step(self.step, _DkvState(count, zero, zero - 1, zeros, zeros))
        if smem.staging is None:
            self._epilogue_for_halved_queries(state, dk_out, dv_out)
        else:
            self._epilogue(state, smem.staging.at[:, row_slice(self.warpgroup)], dk_out, dv_out)
        return state.pipeline_count

    def _epilogue(self, state: _DkvState, staging: Ref, dk_out: Ref, dv_out: Ref) -> None:
        if self.smem.dq:
            plgpu.barrier_wait(self.smem.dq.ds_handoff)
            dq = wgmma.wait(self._issue_dq(state.pipeline_count))
        self.work = self.work.release_kv()
        if self.smem.dq:
            self._accumulate_dq(state, dq)
        for values, array in ((state.dv, dv_out), (self._scaled(state.dk), dk_out)):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self._store(values, staging, array)

    def _epilogue_for_halved_queries(self, state: _DkvState, dk_out: Ref, dv_out: Ref) -> None:
        """Adds the two warpgroups' partial sums. The first completes dK, and the second dV."""
        assert self.smem.exchange
        (partial_sum, exchanged), dk = self.smem.exchange, self._scaled(state.dk)

        def sync() -> None:
            plgpu.barrier_arrive(exchanged)
            plgpu.barrier_wait(exchanged)

        def first() -> None:
            sync()
            total = wgmma.materialize(dk + partial_sum[...])
            partial_sum[...] = state.dv
            sync()
            self._store(total, self.k, dk_out)

        def second() -> None:
            partial_sum[...] = dk
            sync()
            sync()
            self._store(state.dv + partial_sum[...], self.v, dv_out)

        lax.cond(self.warpgroup == 0, first, second)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.work.release_kv()

    def _scaled(self, dk: Accumulator) -> Accumulator:
        return dk * self.work.inputs.scale[self.work.sample]

    def _store(self, values: Accumulator, staging: Ref, array: Ref) -> None:
        work = self.work
        row = work.kv_block * self.tiling.block_kv + self.key_half * WGMMA_M
        if array.dtype == jnp.float32:  # It is a partial sum, which `dk_and_dv` adds to the others.
            array[work.coord.split, work.sample, pl.ds(row, WGMMA_M), work.coord.head] = values
        else:
            TmaSource.store(values, staging, array, work.sample, work.kv_head, row)


def dk_and_dv(
    inputs: BackwardInputs,
    tile_map: TileMap,
    tiling: KvStationaryTiling,
    sizes: CallSizes,
    soft_cap: float | None,
    dq_accum: Ref | None,
) -> tuple[Keys, ...]:
    """Computes (dk, dv) for one key array, and adds dq / scale to `dq_accum` if there is one.

    `tile_map` is transposed, so that it lists the query tiles of each key block.
    """
    (q,), (k,) = inputs.q.arrays, inputs.k.arrays
    batch, rows, kv_heads, dim = k.shape
    group_size = q.shape[2] // kv_heads
    query_bytes = (2 + 2 + 4) * dim  # A step moves Q and dO in 16 bits, and dQ in 32.
    dkv_bytes = (4 + 4) * k.size  # Partial sums of dK and dV are float32.

    def consume(warpgroup: Index, work: KvWorkTile, count: Index, *outputs: Ref) -> Index:
        return _DkvConsumer(warpgroup, work, tiling, soft_cap, dq_accum).run(count, *outputs)

    def launch(head_sets: int) -> tuple[Keys, ...]:
        heads_per_set, blocks = group_size // head_sets, tile_map.mask_index.shape[2]
        streamed_bytes = heads_per_set * q.shape[1] * query_bytes
        scheduler = TileScheduler.of(sizes.sms, batch, kv_heads * head_sets, blocks, streamed_bytes)
        scheduler = scheduler.by_rows() if sizes.has_short_documents else scheduler.with_balanced_tail()
        scheduler = scheduler.with_splits_if_few(heads_per_set * inputs.stats.shape[2], _SPLIT_COST)
        name = "attention_backward" if tiling.fuses_dq else "attention_backward_kv"
        run = functools.partial(kv_stationary.launch, name, consume, inputs, tiling, scheduler)
        if head_sets == scheduler.splits == 1:
            return tuple(run((jax.ShapeDtypeStruct(k.shape, k.dtype),) * 2))
        shape = scheduler.splits, batch, blocks * tiling.block_kv, scheduler.heads, dim
        return tuple(
            x[:, :, :rows].reshape(-1, batch, rows, kv_heads, head_sets, dim).sum((0, 4)).astype(k.dtype)
            for x in run((jax.ShapeDtypeStruct(shape, jnp.float32),) * 2)
        )

    head_sets, pay = gqa_head_sets(group_size, tile_map, tiling.block_q * query_bytes, dkv_bytes)
    if isinstance(pay, jax.Array):
        return lax.cond(pay, lambda: launch(head_sets), lambda: launch(1))
    return launch(head_sets if pay else 1)
