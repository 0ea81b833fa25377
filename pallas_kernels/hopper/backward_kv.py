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
    kv_loaded    TMA                     K and V are in place
    q.filled     TMA                     so are the step's queries, row terms and pattern
    dout.filled  TMA                     so is the step's dout
    q.freed      both warpgroups         dk has read the queries, and a fence follows the threads' reads
    dout.freed   both warpgroups         dv has read dout
    ds_written   both warpgroups         dS(t) is written, and dq(t-1) has read the stage that dS(t+1) takes
    met          both warpgroups         after the last step: K may be overwritten, or a handed sum be read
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

from pallas_kernels.bits import WORD
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import PER_COLUMN, Ref
from pallas_kernels.gpu.rows import LOG2_E
from pallas_kernels.gpu.schedule import Schedule, Visits, hide, read_words
from pallas_kernels.gpu.tiles import SLAB, tile_type
from pallas_kernels.hopper import dq_sum, matmul, memory
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.matmul import Product
from pallas_kernels.hopper.memory import Ring, Source, own_rows
from pallas_kernels.hopper.order import Index, Order
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS, KeyTiling
from pallas_kernels.operands import Keys
from pallas_kernels.tables import count_tiles

_WARPGROUPS = 2
_STAGES = 2  # of queries, dout and dS; a third gains nothing, even where it fits
_PART_COST = 8  # in steps: a part's float32 dk and dv go to memory and back


class Inputs(NamedTuple):
    q: Source
    dout: Source
    terms: Float32[Array, "batch heads q_tiles 2 block_q"]  # added to the base-2 scores, and to dP
    k: Source
    v: Source
    scale: Float32[Array, " batch"]
    schedule: Schedule


class _DqScratch(NamedTuple):
    ds: Ref  # [stages, warpgroups, queries, 64 keys]
    ds_written: Ref


class _Scratch(NamedTuple):
    k: Ref
    v: Ref
    kv_loaded: Ref
    q: Ring
    dout: Ring  # apart from q's, since it is free sooner and needed later: 5% faster
    terms: Ref  # filled and freed with q
    patterns: Ref  # likewise, but only for steps that hide pairs
    met: Ref
    dq: _DqScratch | None
    handed_over: Ref | None  # where the warpgroups split the queries: one's dk and the other's dv


class _Carry(NamedTuple):
    turn: Index  # steps taken so far, over all the query heads
    last_head: Index
    last_tile: Index
    dk: Product
    dv: Product


class _Block:
    def __init__(self, order: Order, inputs: Inputs, scratch: _Scratch) -> None:
        self.order, self.inputs, self.scratch = order, inputs, scratch
        self.place = order.place(lax.axis_index("block"))
        self.sample, self.kv_head = self.place.sample, self.place.head
        self.row = ptx.uniform(inputs.schedule.row(self.sample, self.place.rank))

    def for_each_step(self, step: Callable[..., Any], carry: Any) -> Any:
        """Folds `step(visits, full_steps, head, entry, carry)` over the steps of each of its query heads."""
        members = self.inputs.q.array.shape[2] // self.order.heads

        def one_head(member: Index, carry: Any) -> Any:
            head = self.kv_head * members + member
            visits = Visits(self.inputs.schedule, self.sample, head, self.row)
            first, end, _ = map(ptx.uniform, self.order.share(self.place, visits.steps(), member))
            return lax.fori_loop(
                first, end, functools.partial(step, visits, ptx.uniform(visits.full_steps()), head), carry
            )

        return lax.fori_loop(0, members, one_head, carry)

    def load(self) -> None:
        inputs, scratch, sample = self.inputs, self.scratch, self.sample
        inputs.k.load(sample, self.kv_head, self.row, scratch.k, scratch.kv_loaded)
        inputs.v.load(sample, self.kv_head, self.row, scratch.v, scratch.kv_loaded)

        def step(visits: Visits, full_steps: Index, head: Index, entry: Index, turn: Index) -> Index:
            tile, pattern, stage = visits.tile(entry), visits.pattern(entry), scratch.q.stage(turn)
            into, filled = scratch.q.claim(turn)
            inputs.q.load(sample, head, tile, into, filled)
            terms: Ref = inputs.terms
            plgpu.copy_gmem_to_smem(terms.at[sample, head, tile], scratch.terms.at[stage], filled)
            lax.cond(
                entry < full_steps,
                lambda: plgpu.barrier_arrive(filled),
                lambda: plgpu.copy_gmem_to_smem(pattern, scratch.patterns.at[stage], filled),
            )
            inputs.dout.load(sample, head, tile, *scratch.dout.claim(turn))
            return turn + 1

        self.for_each_step(step, jnp.int32(0))


class _Warpgroup:
    def __init__(self, index: Index, block: _Block, tiling: KeyTiling, dq_total: Ref | None) -> None:
        self.index, self.block, self.tiling, self.dq_total = index, block, tiling, dq_total
        self.scratch, self.scale = block.scratch, ptx.uniform(block.inputs.scale[block.sample] * LOG2_E)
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
        target = self.dq_total.at[self.block.sample, carry.last_head, carry.last_tile, self.index]
        dq_sum.add(target, piece, real=carry.turn > 0)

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
            return weights(
                hide(
                    scores,
                    read_words(
                        scratch.patterns.at[scratch.q.stage(turn), words], memory.own_rows(self.key_half)
                    ),
                )
            )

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

    def sweep(self, dk_out: Ref, dv_out: Ref) -> None:
        scratch = self.scratch
        if scratch.dq:
            plgpu.barrier_arrive(scratch.dq.ds_written)  # stands for the step before the first
        plgpu.barrier_wait(scratch.kv_loaded)
        zero, blank = jnp.int32(0), matmul.zeros(dk_out.shape[-1])
        carry = self.block.for_each_step(self.step, _Carry(zero, zero, zero, blank, blank))
        if scratch.dq:
            plgpu.barrier_wait(scratch.dq.ds_written)
            self._add_dq(carry, matmul.finish(self._start_dq(carry.turn)))
        dk, dv = carry.dk * self.block.inputs.scale[self.block.sample], carry.dv
        if scratch.handed_over is not None:
            return self._exchange(scratch.handed_over, dk, dv, dk_out, dv_out)
        if scratch.dq:
            self._meet()  # dk leaves through K's tile, which the other's last dq reads
        self._store(dk, self.k, dk_out)
        return self._store(dv, self.v, dv_out)

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.scratch.met)
        plgpu.barrier_wait(self.scratch.met)

    def _exchange(self, between: Ref, dk: Product, dv: Product, dk_out: Ref, dv_out: Ref) -> None:
        """Each has summed over half of the queries. The first completes dk, and the second dv."""

        def first() -> None:
            self._meet()
            whole = matmul.settle(dk + between[...])
            between[...] = dv
            self._meet()
            self._store(whole, self.k, dk_out)

        def second() -> None:
            between[...] = dk
            self._meet()
            self._meet()
            self._store(dv + between[...], self.v, dv_out)

        lax.cond(self.index == 0, first, second)

    def _store(self, values: Product, via: Ref, array: Ref) -> None:
        block = self.block
        row = block.row * self.tiling.block_kv + self.key_half * WARPGROUP_ROWS
        if block.order.split:
            array[block.place.part, block.sample, pl.ds(row, WARPGROUP_ROWS), block.kv_head] = values
        else:
            memory.store(values, via, array, block.sample, block.kv_head, row)


def _scratch_types(tiling: KeyTiling, dim: int, dtype: Any) -> _Scratch:
    slabs, queries = dim // SLAB, tiling.block_q
    ring = functools.partial(Ring.type, _STAGES, queries, dim, dtype, readers=_WARPGROUPS)
    resident = tile_type(rows=tiling.block_kv, columns=dim, dtype=dtype)
    dq = _DqScratch(
        tile_type(_STAGES, rows=queries, columns=tiling.block_kv, dtype=dtype),
        plgpu.Barrier(num_arrivals=_WARPGROUPS),
    )
    float_tiles = (plgpu.TilingTransform((8, 32)), *ptx.SWIZZLED)  # type: ignore[abstract]
    handed_over = plgpu.SMEM((WARPGROUP_ROWS, dim), jnp.float32, transforms=float_tiles)
    return _Scratch(
        k=resident,
        v=resident,
        kv_loaded=plgpu.Barrier(num_arrivals=2 * slabs),
        q=ring(copies=slabs + 2),
        dout=ring(copies=slabs),
        terms=plgpu.SMEM((_STAGES, 2, queries), jnp.float32),
        patterns=plgpu.SMEM((_STAGES, count_tiles(queries, WORD), tiling.block_kv), jnp.int32),
        met=plgpu.Barrier(num_arrivals=_WARPGROUPS),
        dq=dq if tiling.adds_dq else None,
        handed_over=handed_over if tiling.splits_queries else None,
    )


def key_gradients(inputs: Inputs, tiling: KeyTiling, dq_total: Ref | None) -> tuple[Keys, ...]:
    """(dk, dv). Adds dq / scale to `dq_total`, a `dq_sum.Sum`, if given."""
    q, k = inputs.q.array, inputs.k.array
    batch, rows, kv_heads, dim = k.shape
    # Each query brings 2 bytes a channel of q, 2 of dout and 4 of dq.
    order = Order.of(
        batch, kv_heads, inputs.schedule.longest_first.shape[1], 8 * q.size // (batch * kv_heads)
    )
    order = order.splitting_all(inputs.terms.shape[2] * q.shape[2] // kv_heads, _PART_COST)
    parts = jax.ShapeDtypeStruct(
        (order.parts, batch, order.rows * tiling.block_kv, kv_heads, dim), jnp.float32
    )

    def compute(index: Index, inputs: Inputs, outputs: list[Ref], scratch: _Scratch) -> None:
        _Warpgroup(index, _Block(order, inputs, scratch), tiling, dq_total).sweep(*outputs)

    gradients = launch(
        "attention_backward" if tiling.adds_dq else "attention_backward_kv",
        lambda inputs, scratch: _Block(order, inputs, scratch).load(),
        compute,
        warpgroups=_WARPGROUPS,
        loader_registers=24,
        blocks=order.tickets,
        inputs=inputs,
        outputs=(parts if order.split else jax.ShapeDtypeStruct(k.shape, k.dtype),) * 2,
        scratch=_scratch_types(tiling, dim, k.dtype),
    )
    return tuple(x[:, :, :rows].sum(0).astype(k.dtype) for x in gradients) if order.split else gradients
