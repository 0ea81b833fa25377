"""How the backward pass is fed: a block keeps a tile of keys, and queries stream past it.

There is one block for each core. While the compute warpgroups finish a job, its loader draws the next ticket
and brings that job's keys as far as L2. `backward_kv.py` lists the barriers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.bits import WORD
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.schedule import Schedule, Visits
from pallas_kernels.gpu.tiles import SLAB, tile_type
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.memory import Ring, Source
from pallas_kernels.hopper.order import Index, Order
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS, KeyTiling
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles

_WARPGROUPS = 2
_STAGES = 2  # of queries, dout and dS; a third gains nothing, even where it fits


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


class _Exchange(NamedTuple):
    """For warpgroups that split the queries."""

    handed_over: Ref  # one's dk, and then the other's dv
    met: Ref


class _Scratch(NamedTuple):
    ticket: Ref
    posted: Ref
    cell: Ref  # for `ptx.draw`
    k: Ref
    v: Ref
    kv_loaded: Ref
    kv_freed: Ref
    q: Ring
    dout: Ring  # apart from q's, since it is free sooner and needed later: 5% faster
    terms: Ref  # filled and freed with q
    patterns: Ref  # likewise, but only for steps that hide pairs
    dq: _DqScratch | None
    exchange: _Exchange | None
    # A whole job's dk and dv leave through it while the next keys arrive. An exchange leaves it no room.
    exit: Ref | None


class Job:
    """A ticket, looked up. Its order's heads are groups of query heads that share a kv head."""

    def __init__(self, order: Order, inputs: Inputs, scratch: _Scratch, ticket: Index) -> None:
        self.order, self.inputs, self.scratch = order, inputs, scratch
        self.place = order.place(ticket)
        self.sample, groups = self.place.sample, order.heads // inputs.k.shape[2]
        self.kv_head = lax.div(self.place.head, groups)
        self.row = ptx.uniform(inputs.schedule.row(self.sample, self.place.rank))

    def for_each_step(self, step: Callable[..., Any], carry: Any) -> Any:
        """Folds `step(visits, full_steps, head, entry, carry)` over the steps of each of its query heads."""
        members = self.inputs.q.shape[2] // self.order.heads

        def one_head(member: Index, carry: Any) -> Any:
            head = self.place.head * members + member
            visits = Visits(self.inputs.schedule, self.sample, head, self.row)
            first, end, _ = map(ptx.uniform, self.order.share(self.place, visits.steps(), member))
            return lax.fori_loop(
                first, end, functools.partial(step, visits, ptx.uniform(visits.full_steps()), head), carry
            )

        return lax.fori_loop(0, members, one_head, carry)

    def release_keys(self) -> "Job":
        """Lets the next job in. Gives this one anew, so that no register holds it through the main loop."""
        ticket = ptx.uniform(self.scratch.ticket[0])
        plgpu.barrier_arrive(self.scratch.kv_freed)
        return Job(self.order, self.inputs, self.scratch, ticket)


def _load_step(job: Job, visits: Visits, full_steps: Index, head: Index, entry: Index, turn: Index) -> Index:
    inputs, scratch, sample = job.inputs, job.scratch, job.sample
    tile, pattern, stage = visits.tile(entry), visits.pattern(entry), scratch.q.stage(turn)
    into, filled, wait = scratch.q.claim(turn)
    inputs.q.load(sample, head, tile, into, filled, wait, lean=True)
    terms: Ref = inputs.terms
    plgpu.copy_gmem_to_smem(terms.at[sample, head, tile], scratch.terms.at[stage], filled)
    lax.cond(
        entry < full_steps,
        lambda: plgpu.barrier_arrive(filled),
        lambda: plgpu.copy_gmem_to_smem(pattern, scratch.patterns.at[stage], filled),
    )
    inputs.dout.load(sample, head, tile, *scratch.dout.claim(turn), lean=True)
    return turn + 1


def _load(order: Order, tickets: Ref, inputs: Inputs, scratch: _Scratch) -> None:
    resident = (inputs.k, scratch.k), (inputs.v, scratch.v)

    def post(ticket: Index) -> None:
        plgpu.barrier_wait(scratch.kv_freed)
        scratch.ticket[0] = ticket
        plgpu.barrier_arrive(scratch.posted)

    def feed(state: tuple[Index, Index]) -> tuple[Index, Index]:
        ticket, turn = state
        job = Job(order, inputs, scratch, ticket)
        for source, tile in resident:
            source.prefetch(job.sample, job.kv_head, job.row, tile)
        post(ticket)
        for source, tile in resident:
            source.load(job.sample, job.kv_head, job.row, tile, scratch.kv_loaded, lean=True)
        turn = job.for_each_step(functools.partial(_load_step, job), turn)
        return ptx.draw(tickets, 0, scratch.cell), turn

    # The first ticket is drawn too. With fewer free cores than blocks, a late block would run its own last.
    start = ptx.draw(tickets, 0, scratch.cell), jnp.int32(0)
    past_the_last, _ = lax.while_loop(lambda state: state[0] < order.tickets, feed, start)
    post(past_the_last)


def _scratch_types(tiling: KeyTiling, dim: int, dtype: Any) -> _Scratch:
    slabs, queries = dim // SLAB, tiling.block_q
    ring = functools.partial(Ring.type, _STAGES, queries, dim, dtype, readers=_WARPGROUPS)
    resident = tile_type(rows=tiling.block_kv, columns=dim, dtype=dtype)
    from_both = plgpu.Barrier(num_arrivals=_WARPGROUPS)
    dq = _DqScratch(tile_type(_STAGES, rows=queries, columns=tiling.block_kv, dtype=dtype), from_both)
    float_tiles = (plgpu.TilingTransform((8, 32)), *ptx.SWIZZLED)  # type: ignore[abstract]
    exchange = _Exchange(plgpu.SMEM((WARPGROUP_ROWS, dim), jnp.float32, transforms=float_tiles), from_both)
    return _Scratch(
        ticket=plgpu.SMEM((1,), jnp.int32),
        posted=plgpu.Barrier(),
        cell=plgpu.SMEM((1,), jnp.int32),
        k=resident,
        v=resident,
        kv_loaded=plgpu.Barrier(num_arrivals=2 * slabs),
        kv_freed=from_both,
        q=ring(copies=slabs + 2),
        dout=ring(copies=slabs),
        terms=plgpu.SMEM((_STAGES, 2, queries), jnp.float32),
        patterns=plgpu.SMEM((_STAGES, count_tiles(queries, WORD), tiling.block_kv), jnp.int32),
        dq=dq if tiling.adds_dq else None,
        exchange=exchange if tiling.splits_queries else None,
        exit=None if tiling.splits_queries else resident,
    )


def run(
    name: str,
    sweep: Callable[..., Index],
    inputs: Inputs,
    tiling: KeyTiling,
    order: Order,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
) -> tuple[Array, ...]:
    """Calls `sweep(warpgroup, job, first_turn, *outputs)` for each job. It returns the next turn."""

    def compute(index: Index, inputs: Inputs, outputs: list[Ref], scratch: _Scratch) -> None:
        def next_ticket() -> Index:
            plgpu.barrier_wait(scratch.posted)
            return ptx.uniform(scratch.ticket[0])

        def serve(state: tuple[Index, Index]) -> tuple[Index, Index]:
            turn = sweep(index, Job(order, inputs, scratch, state[0]), ptx.uniform(state[1]), *outputs)
            return next_ticket(), turn

        plgpu.barrier_arrive(scratch.kv_freed)  # stands for the job before the first
        lax.while_loop(lambda state: state[0] < order.tickets, serve, (next_ticket(), jnp.int32(0)))

    keys = inputs.k.arrays[0]
    return launch(
        name,
        functools.partial(_load, order, jax.new_ref(jnp.zeros(1, jnp.int32))),
        compute,
        warpgroups=_WARPGROUPS,
        loader_registers=24,
        blocks=1 if interpreting() else order.blocks,  # it would take `draw` for a race
        inputs=inputs,
        outputs=outputs,
        scratch=_scratch_types(tiling, keys.shape[3], keys.dtype),
    )
