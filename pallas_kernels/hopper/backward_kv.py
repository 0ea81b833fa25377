"""The backward pass: a block keeps a tile of keys, and queries stream past it, as in FlashAttention-3.

Each of two warpgroups has 64 keys. Scores and dP are computed transposed, so P and dS feed dv and dk
straight from registers. The fifth product, dq, needs both warpgroups' dS. It is taken one step late, so
that neither waits for the other, and one's arithmetic hides under the other's products: 8% faster. Where dq
has a pass of its own, the warpgroups may instead share 64 keys and split the queries.

One warpgroup's step t, from left to right:

    waits for     q(t)  dout(t)     ds_written(t-1)
    tensor cores  S ... dP .........              dv .......... dq(t-1) ......... dk ..........
    threads             P = exp(S)    dS = P * dP   writes dS(t)                  adds dq(t-1)
    signals                                                     frees dout(t)     ds_written(t)  frees q(t)

    barrier      completed by            means
    posted       the loader              the job's ticket is in place (see `query_stream.py`)
    kv_loaded    TMA                     so are K and V
    q.filled     TMA                     so are the step's queries, row terms and pattern
    dout.filled  TMA                     so is the step's dout
    q.freed      both warpgroups         dk has read the queries, and a fence follows the threads' reads
    dout.freed   both warpgroups         dv has read dout
    ds_written   both warpgroups         dS(t) is written, and dq(t-1) has read the stage that dS(t+1) takes
    met          both warpgroups         where they split the queries: a sum is handed over; K and V are idle
    kv_freed     both warpgroups         K, V and the ticket may be overwritten
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.bits import WORD
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import PER_COLUMN, Ref
from pallas_kernels.gpu.rows import LOG2_E
from pallas_kernels.gpu.schedule import Visits, hide, read_words
from pallas_kernels.gpu.tiles import SLAB
from pallas_kernels.hopper import dq_sum, matmul, memory, query_stream, register_order
from pallas_kernels.hopper.matmul import Product
from pallas_kernels.hopper.memory import own_rows
from pallas_kernels.hopper.order import Index, Order, head_groups
from pallas_kernels.hopper.query_stream import Inputs, Job
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS, KeyTiling
from pallas_kernels.operands import Keys
from pallas_kernels.tables import TileMap, count_tiles

_PART_COST = 8  # in steps: a part's float32 dk and dv go to memory and back


class _Carry(NamedTuple):
    turn: Index  # steps taken so far, over all the jobs
    last_head: Index
    last_tile: Index  # negative before a job's first step
    dk: Product
    dv: Product


class _Warpgroup:
    def __init__(self, index: Index, job: Job, tiling: KeyTiling, dq_total: Ref | None) -> None:
        self.index, self.job, self.tiling, self.dq_total = index, job, tiling, dq_total
        self.scratch, self.scale = job.scratch, ptx.uniform(job.inputs.scale[job.sample] * LOG2_E)
        self.key_half: Index | int = 0 if tiling.splits_queries else index
        self.query_half: Index | int = index if tiling.splits_queries else 0
        self.queries = tiling.block_q // (1 + tiling.splits_queries)
        self.k, self.v = (tile.at[:, own_rows(self.key_half)] for tile in (self.scratch.k, self.scratch.v))

    def _term(self, turn: Index, which: int) -> Product:
        own = self.scratch.terms.at[
            self.scratch.q.stage(turn), which, own_rows(self.query_half, self.queries)
        ]
        return lax.broadcast_in_dim(plgpu.load(own, layout=PER_COLUMN), (WARPGROUP_ROWS, self.queries), [1])

    def _start_dq(self, turn: Index) -> Product:
        """Its piece of the step before's dq."""
        assert self.scratch.dq
        sizes = self.tiling.block_q, self.k.shape[0] * SLAB
        slab, half = dq_sum.piece_place(self.index, *sizes)
        ds = self.scratch.dq.ds.at[
            self.scratch.q.stage(turn + 1), :, own_rows(half, dq_sum.piece_queries(*sizes))
        ]
        return matmul.start(self.scratch.k.at[pl.ds(slab, 1)], ds, flip_a=True, flip_b=True)

    def _add_dq(self, carry: _Carry, piece: Product) -> None:
        assert self.dq_total is not None
        target = self.dq_total.at[self.job.sample, carry.last_head, carry.last_tile, self.index]
        register_order.add(target, piece, real=carry.last_tile >= 0)

    def step(self, visits: Visits, full_steps: Index, head: Index, entry: Index, carry: _Carry) -> _Carry:
        scratch, turn, own = self.scratch, carry.turn, own_rows(self.query_half, self.queries)
        q = scratch.q.take(turn).at[:, own]
        # ptxas waits for a running product before it reads memory into an accumulator.
        dp = matmul.settle(self._term(turn, 1))
        scores = matmul.start(self.k, q, flip_b=True)
        dout = scratch.dout.take(turn).at[:, own]
        dp = matmul.start(self.v, dout, dp, flip_b=True)

        def weights(scores: Product) -> Product:
            return matmul.settle(jnp.exp2(scores * self.scale + self._term(turn, 0)))

        def masked(scores: Product) -> Product:
            words = own_rows(self.query_half, count_tiles(self.queries, WORD))
            pattern = scratch.patterns.at[scratch.q.stage(turn), words]
            return weights(hide(scores, read_words(pattern, own_rows(self.key_half))))

        # `weights` is in both branches, or ptxas would move the wait for dP above it.
        p = lax.cond(entry < full_steps, weights, masked, matmul.finish(scores, later=1))
        if scratch.dq:
            plgpu.barrier_wait(scratch.dq.ds_written)
        ds = matmul.settle((p * matmul.finish(dp)).astype(q.dtype))
        dv = matmul.start(p.astype(q.dtype), dout, carry.dv)
        tile = visits.tile(entry)
        if scratch.dq is None:
            dk = matmul.start(ds, q, carry.dk)
            ptx.fence()  # the threads read the terms and the pattern, and TMA will overwrite them
            dv = matmul.finish(dv, later=1)
            scratch.dout.release(turn)
        else:
            # Written before the other products start, dS is rounded now, and does not spill.
            memory.write_transposed(scratch.dq.ds.at[scratch.q.stage(turn), pl.ds(self.index, 1)], ds)
            dq = self._start_dq(turn)
            dk = matmul.start(ds, q, carry.dk)
            ptx.fence()
            dv = matmul.finish(dv, later=2)
            scratch.dout.release(turn)
            dq = matmul.finish(dq, later=1)
            plgpu.barrier_arrive(scratch.dq.ds_written)
            self._add_dq(carry, dq)
        dk = matmul.finish(dk)
        scratch.q.release(turn)
        return _Carry(turn + 1, head, ptx.uniform(tile), dk, dv)

    def sweep(self, turn: Index, dk_out: Ref, dv_out: Ref) -> Index:
        scratch = self.scratch
        if scratch.dq:
            plgpu.barrier_arrive(scratch.dq.ds_written)  # stands for the step before the first
        plgpu.barrier_wait(scratch.kv_loaded)
        zero, blank = jnp.int32(0), matmul.zeros(dk_out.shape[-1])
        carry = self.job.for_each_step(self.step, _Carry(turn, zero, zero - 1, blank, blank))
        if scratch.exit is None:
            self._exchange(carry, dk_out, dv_out)
        else:
            self._conclude(carry, scratch.exit.at[:, own_rows(self.index)], dk_out, dv_out)
        return carry.turn

    def _conclude(self, carry: _Carry, via: Ref, dk_out: Ref, dv_out: Ref) -> None:
        if self.scratch.dq:
            plgpu.barrier_wait(self.scratch.dq.ds_written)
            dq = matmul.finish(self._start_dq(carry.turn))
        self.job = self.job.release_keys()
        if self.scratch.dq:
            self._add_dq(carry, dq)
        for values, array in ((carry.dv, dv_out), (self._scaled(carry.dk), dk_out)):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self._store(values, via, array)

    def _exchange(self, carry: _Carry, dk_out: Ref, dv_out: Ref) -> None:
        """Each has summed over half of the queries. The first completes dk, and the second dv."""
        assert self.scratch.exchange
        (between, met), dk = self.scratch.exchange, self._scaled(carry.dk)

        def meet() -> None:
            plgpu.barrier_arrive(met)
            plgpu.barrier_wait(met)

        def first() -> None:
            meet()
            whole = matmul.settle(dk + between[...])
            between[...] = carry.dv
            meet()
            self._store(whole, self.k, dk_out)

        def second() -> None:
            between[...] = dk
            meet()
            meet()
            self._store(carry.dv + between[...], self.v, dv_out)

        lax.cond(self.index == 0, first, second)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.job.release_keys()

    def _scaled(self, dk: Product) -> Product:
        return dk * self.job.inputs.scale[self.job.sample]

    def _store(self, values: Product, via: Ref, array: Ref) -> None:
        job = self.job
        row = job.row * self.tiling.block_kv + self.key_half * WARPGROUP_ROWS
        if array.dtype == jnp.float32:  # it is one term of a sum
            array[job.place.part, job.sample, pl.ds(row, WARPGROUP_ROWS), job.place.head] = values
        else:
            memory.store(values, via, array, job.sample, job.kv_head, row)


def key_gradients(
    inputs: Inputs, tiles: TileMap, tiling: KeyTiling, dq_total: Ref | None
) -> tuple[Keys, ...]:
    """(dk, dv), for `tiles` with a row for each tile of keys. Adds dq / scale to a `dq_sum.Sum`, if given."""
    (q,), (k,) = inputs.q.arrays, inputs.k.arrays
    batch, rows, kv_heads, dim = k.shape
    members, query_bytes = q.shape[2] // kv_heads, 8 * dim  # 2 a channel of q, 2 of dout and 4 of dq
    groups = head_groups(members, tiles, tiling.block_q * query_bytes, sum_bytes=8 * k.size)
    members //= groups
    order = Order.of(batch, kv_heads * groups, tiles.slots.shape[2], members * q.shape[1] * query_bytes)
    order = order.ending_evenly().splitting_all(members * inputs.terms.shape[2], _PART_COST)
    whole = groups == order.parts == 1
    terms = jax.ShapeDtypeStruct(
        (order.parts, batch, order.rows * tiling.block_kv, order.heads, dim), jnp.float32
    )

    def sweep(index: Index, job: Job, turn: Index, *outputs: Ref) -> Index:
        return _Warpgroup(index, job, tiling, dq_total).sweep(turn, *outputs)

    def add_up(terms: Array) -> Keys:
        by_group = terms[:, :, :rows].reshape(order.parts, batch, rows, kv_heads, groups, dim)
        return by_group.sum((0, 4)).astype(k.dtype)

    name = "attention_backward" if tiling.adds_dq else "attention_backward_kv"
    outputs = (jax.ShapeDtypeStruct(k.shape, k.dtype) if whole else terms,) * 2
    gradients = query_stream.run(name, sweep, inputs, tiling, order, outputs)
    return gradients if whole else tuple(map(add_up, gradients))
