"""The backward pass: a block keeps 128 keys, 64 for each of two warpgroups, and queries stream past it.

Scores and dP are computed transposed, so P and dS feed dv and dk straight from registers. The fifth
product, dq, needs both warpgroups' dS. It is taken one step late, so that neither waits for the other
and one's arithmetic hides under the other's products. TMA adds it to a float32 sum in global memory.

Per thread: 192 registers of scores, dP, dk and dv. Shared memory at head dim 128: 64 KiB of K and V,
64 of Q and dO, 48 of dS and 32 of dq.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.hopper import matmul, memory
from pallas_kernels.hopper.matmul import GROUP_ROWS, PER_COLUMN, SLAB, Product, Ref
from pallas_kernels.hopper.memory import SLOTS, Index, Ring, Source
from pallas_kernels.hopper.schedule import LOG2_E, Schedule, Visits, launch
from pallas_kernels.operands import Keys
from pallas_kernels.private_jax import interpreting

GROUPS = 2
BLOCK_KV = GROUPS * GROUP_ROWS
# One dS being written, one being read, and one that the slower warpgroup may still be reading.
_DS_SLOTS = 3


def block_q(dim: int) -> int:
    """Queries in a step: as many as make its dq one 64 x 64 piece for each warpgroup."""
    return GROUPS * GROUP_ROWS * SLAB // dim


class RowTerms(NamedTuple):
    """What each query adds to its scaled scores, in base 2, and to its dP."""

    minus_lse: Float32[Array, "batch heads padded_rows"]
    minus_delta: Float32[Array, "batch heads padded_rows"]


class Inputs(NamedTuple):
    q: Source
    dout: Source
    terms: RowTerms
    k: Source
    v: Source
    scale: Float32[Array, " batch"]
    schedule: Schedule

    @property
    def heads_per_kv_head(self) -> int:
        return self.q.array.shape[2] // self.k.array.shape[2]


class _DqScratch(NamedTuple):
    ds: Ref  # [_DS_SLOTS, query slabs, 128 keys, 64]
    ds_written: Ref
    pieces: Ref  # float32 [GROUPS, 64, 64]


class _Scratch(NamedTuple):
    k: Ref  # [1, slabs, 128, 64]
    v: Ref
    kv_loaded: Ref
    q: Ring
    dout: Ring  # apart from q's, since it is free sooner and needed later: 5% faster
    terms: Ref  # [SLOTS, 2, block_q], filled and freed with q
    dq: _DqScratch | None


class _Visit(NamedTuple):
    head: Index
    tile: Index
    ds_slot: Index


class _Carry(NamedTuple):
    steps: Index  # taken so far, over all the query heads
    last: _Visit
    dk: Product
    dv: Product


def _load(inputs: Inputs, scratch: _Scratch) -> None:
    sample, kv_head, row = inputs.schedule.block()
    inputs.k.load(sample, kv_head, row, scratch.k.at[0], scratch.kv_loaded)
    inputs.v.load(sample, kv_head, row, scratch.v.at[0], scratch.kv_loaded)
    queries = scratch.q.tiles.shape[2]

    def load_head(member: Index, count: Index) -> Index:
        head = kv_head * inputs.heads_per_kv_head + member
        visits = Visits(inputs.schedule, sample, head, row)

        @pl.loop(0, visits.steps)
        def _(step: Index) -> None:
            tile = visits.tile(step)
            into, barrier = scratch.q.claim(count + step)
            inputs.q.load(sample, head, tile, into, barrier)
            for index, term in enumerate(inputs.terms):
                own: Ref = term.at[sample, head, pl.ds(tile * queries, queries)]
                plgpu.copy_gmem_to_smem(own, scratch.terms.at[memory.slot(count + step), index], barrier)
            inputs.dout.load(sample, head, tile, *scratch.dout.claim(count + step))

        return count + visits.steps

    lax.fori_loop(0, inputs.heads_per_kv_head, load_head, jnp.int32(0))


def _along_columns(per_query: Ref) -> Product:
    values = plgpu.load(per_query, layout=PER_COLUMN)
    return lax.broadcast_in_dim(values, (GROUP_ROWS, len(values)), [1])


class _Group:
    """One compute warpgroup. With `dq_sum`, it also computes its piece of each step's dq."""

    def __init__(self, index: Index, inputs: Inputs, scratch: _Scratch, dq_sum: Ref | None) -> None:
        self.index, self.inputs, self.scratch, self.dq_sum = index, inputs, scratch, dq_sum
        self.sample, self.kv_head, self.row = inputs.schedule.block()
        self.scale = inputs.scale[self.sample]
        self.own_keys = pl.ds(pl.multiple_of(index * GROUP_ROWS, GROUP_ROWS), GROUP_ROWS)
        _, slabs, self.queries, _ = scratch.q.tiles.shape
        self.dq_query_slab: Index | int = 0 if slabs == GROUPS else index
        self.dq_dim_slab: Index | int = index if slabs == GROUPS else 0

    def start_dq(self, visit: _Visit, resident: Index | int) -> Product:
        assert self.scratch.dq
        ds = self.scratch.dq.ds.at[visit.ds_slot, pl.ds(self.dq_query_slab, 1)]
        return matmul.start(
            matmul.zeros(SLAB), ds, self.scratch.k.at[resident, pl.ds(self.dq_dim_slab, 1)], flip_a=True
        )

    def add_dq(self, visit: _Visit, dq: Product, real: Array | None = None) -> None:
        assert self.scratch.dq and self.dq_sum is not None
        rows = pl.ds(visit.tile * self.queries + self.dq_query_slab * GROUP_ROWS, GROUP_ROWS)
        target = self.dq_sum.at[self.sample, visit.head, rows, pl.ds(self.dq_dim_slab * SLAB, SLAB)]
        if interpreting():  # it has no TMA sums, but runs one block at a time
            target[...] += dq if real is None else jnp.where(real, dq, 0)
            return
        piece = self.scratch.dq.pieces.at[self.index]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        piece[...] = dq
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(piece, target, real, reduction_op="add")

    def step(self, visits: Visits, head: Index, step: Index, carry: _Carry) -> _Carry:
        scratch, (count, last, dk, dv) = self.scratch, carry
        visit = _Visit(head, visits.tile(step), jnp.where(last.ds_slot == _DS_SLOTS - 1, 0, last.ds_slot + 1))
        # Always 0, but the compiler cannot tell, so it does not hoist 24 wgmma descriptors and spill them.
        resident = count >> 30
        q = scratch.q.take(count)
        minus_lse, minus_delta = (scratch.terms.at[memory.slot(count), index] for index in range(2))

        dp = matmul.ready(_along_columns(minus_delta))
        scores = matmul.start(
            matmul.zeros(self.queries), scratch.k.at[resident, :, self.own_keys], q, flip_b=True
        )
        dout = scratch.dout.take(count)
        dp = matmul.start(dp, scratch.v.at[resident, :, self.own_keys], dout, flip_b=True)

        def weights(scores: Product) -> Product:
            return jnp.exp2(scores * (self.scale * LOG2_E) + _along_columns(minus_lse))

        p = visits.masked(step, self.index, matmul.finish(scores, later=1), weights)
        if self.queries == GROUP_ROWS:
            dv = matmul.start(dv, p.astype(q.dtype), dout)
            ds = (p * matmul.finish(dp, later=1)).astype(q.dtype)
        else:  # with 128 queries there are no registers for a second copy of P while dP is whole
            ds = (p * matmul.finish(dp)).astype(q.dtype)
            dv = matmul.start(dv, p.astype(q.dtype), dout)

        if scratch.dq is None:
            dk = matmul.start(dk, ds, q)
            dv = matmul.finish(dv, later=1)
            scratch.dout.release(count)
        else:
            plgpu.barrier_wait(scratch.dq.ds_written)
            dq = self.start_dq(last, resident)
            dk = matmul.start(dk, ds, q)
            # Neither product reads this slot. Written before them, it costs 3% under a capacity.
            memory.write_tile(scratch.dq.ds.at[visit.ds_slot, :, self.own_keys], ds)
            plgpu.commit_smem()
            plgpu.barrier_arrive(scratch.dq.ds_written)
            dv = matmul.finish(dv, later=2)
            scratch.dout.release(count)
            self.add_dq(last, matmul.finish(dq, later=1), real=count > 0)
        dk = matmul.finish(dk)
        scratch.q.release(count)
        return _Carry(count + 1, visit, dk, dv)

    def sweep(self, dk_out: Ref, dv_out: Ref) -> None:
        scratch, members = self.scratch, self.inputs.heads_per_kv_head

        def sweep_head(member: Index, carry: _Carry) -> _Carry:
            head = self.kv_head * members + member
            visits = Visits(self.inputs.schedule, self.sample, head, self.row)
            return lax.fori_loop(0, visits.steps, lambda *args: self.step(visits, head, *args), carry)

        if scratch.dq:
            plgpu.barrier_arrive(scratch.dq.ds_written)  # stands for the step before the first
        plgpu.barrier_wait(scratch.kv_loaded)
        zero, blank = jnp.int32(0), matmul.zeros(dk_out.shape[3])
        _, last, dk, dv = lax.fori_loop(
            0, members, sweep_head, _Carry(zero, _Visit(self.kv_head * members, zero, zero), blank, blank)
        )
        if scratch.dq:
            plgpu.barrier_wait(scratch.dq.ds_written)
            self.add_dq(last, matmul.finish(self.start_dq(last, 0)))
            # dk leaves through K's tile, which the other warpgroup's last dq still reads.
            plgpu.barrier_arrive(scratch.dq.ds_written)
            plgpu.barrier_wait(scratch.dq.ds_written)
        where = self.sample, self.kv_head, self.row * BLOCK_KV + self.index * GROUP_ROWS
        memory.store(dk * self.scale, scratch.k.at[0, :, self.own_keys], dk_out, *where)
        memory.store(dv, scratch.v.at[0, :, self.own_keys], dv_out, *where)


def key_gradients(inputs: Inputs, dq_sum: Ref | None) -> tuple[Keys, ...]:
    """(dk, dv). Adds dq / scale to `dq_sum`, a float32 [batch, heads, padded rows, dim], if given."""
    k = inputs.k.array
    batch, _, kv_heads, dim = k.shape
    slabs, queries = dim // SLAB, block_q(dim)
    float_tiles = (plgpu.TilingTransform((8, 32)), *matmul.SWIZZLED)  # type: ignore[abstract]
    dq_scratch = _DqScratch(
        memory.tile_type(_DS_SLOTS, rows=BLOCK_KV, columns=queries, dtype=k.dtype),
        plgpu.Barrier(num_arrivals=GROUPS),
        plgpu.SMEM((GROUPS, GROUP_ROWS, SLAB), jnp.float32, transforms=float_tiles),
    )
    resident = memory.tile_type(1, rows=BLOCK_KV, columns=dim, dtype=k.dtype)
    scratch = _Scratch(
        k=resident,
        v=resident,
        kv_loaded=plgpu.Barrier(num_arrivals=2 * slabs),
        q=Ring.type(queries, k, copies=slabs + 2, readers=GROUPS),
        dout=Ring.type(queries, k, copies=slabs, readers=GROUPS),
        terms=plgpu.SMEM((SLOTS, 2, queries), jnp.float32),
        dq=None if dq_sum is None else dq_scratch,
    )
    return launch(
        "attention_backward_kv" if dq_sum is None else "attention_backward",
        _load,
        lambda index, inputs, outputs, scratch: _Group(index, inputs, scratch, dq_sum).sweep(*outputs),
        groups=GROUPS,
        grid=(batch, kv_heads, inputs.schedule.longest_first.shape[1]),
        inputs=inputs,
        outputs=(jax.ShapeDtypeStruct(k.shape, k.dtype),) * 2,
        scratch=scratch,
    )
