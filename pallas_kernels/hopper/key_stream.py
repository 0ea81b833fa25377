"""What the forward, dq and tangent passes share: a block keeps a tile of queries, and keys stream past it.

There is one block for each core. Its loader draws a ticket, posts the job beside the job's queries, and
streams the keys, so it is loading the next job while the compute warpgroups finish the last.
A warpgroup may report that it failed. The loader then posts the same job to it again, as a retry.

Pairs of blocks that share their keys in a cluster are no faster, and would have to draw and retry together.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.schedule import Schedule, Visits, Words, read_words
from pallas_kernels.gpu.tiles import SLAB
from pallas_kernels.hopper import memory
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.memory import Ring, Source
from pallas_kernels.hopper.order import Index, Order
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS, QueryTiling
from pallas_kernels.operands import Operands
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import TileMap, count_tiles


class Streams(NamedTuple):
    """The arrays of a pass. Those of one field lie side by side in one tile."""

    resident: tuple[Source, ...]
    k: tuple[Source, ...]
    v: tuple[Source, ...]


def order_of(operands: Operands, tiling: QueryTiling) -> Order:
    batch, rows, heads, _ = operands.q.shape
    key_bytes = 2 * sum(k.size * k.dtype.itemsize for k in operands.k)
    return Order.of(batch, heads, count_tiles(rows, tiling.block_q), max(key_bytes // (batch * heads), 1))


class Job(NamedTuple):
    """A ticket, looked up. Its list is walked from the end, so the steps that hide pairs come first."""

    ticket: Index
    retry: Index  # a bit for each warpgroup that failed at it; 0 the first time
    sample: Index
    head: Index
    row: Index
    last_entry: Index
    steps: Index
    masked_steps: Index
    split_item: Index
    part: Index
    parts: Index


_FIELDS = len(Job._fields)


class _Inputs(NamedTuple):
    streams: Streams
    scale: Float32[Array, " batch"]
    schedule: Schedule
    extra: Any


class _Scratch(NamedTuple):
    resident: Ring  # a stage is freed when its job is done, since the output leaves through it
    jobs: Ref  # for each stage: a job's fields, and then whether each warpgroup failed at it
    posted: Ref
    cells: Ref  # [warpgroups + 1, 1], for `ptx.draw`
    k: Ring
    v: Ring


class _Progress(NamedTuple):
    jobs: Index
    steps: Index
    blanks: Index  # tickets past the last, in a row. Once they fill the stages, no retry can come.


@dataclasses.dataclass(frozen=True)
class _Pass:
    tiling: QueryTiling
    order: Order
    inputs: _Inputs
    scratch: _Scratch

    def repeat(self, serve: Callable[[_Progress, Any], tuple[Job, Any]], carry: Any = None) -> None:
        """Folds `serve(progress, carry)` until no job can come."""

        def advance(state: tuple[_Progress, Any]) -> tuple[_Progress, Any]:
            (job, carry), progress = serve(*state), state[0]
            blanks = jnp.where(job.ticket < self.order.tickets, 0, progress.blanks + 1)
            return _Progress(progress.jobs + 1, progress.steps + job.steps, blanks), carry

        start = _Progress(*[jnp.int32(0)] * 3), carry
        lax.while_loop(lambda state: state[0].blanks < self.tiling.query_stages, advance, start)

    def job_in(self, stage: Index) -> Job:
        return Job(*(self.scratch.jobs[stage, index] for index in range(_FIELDS)))

    def visits(self, sample: Index, head: Index, row: Index) -> Visits:
        return Visits(self.inputs.schedule, sample, head, row, self.tiling.per_step)

    def look_up(self, ticket: Index, retry: Index) -> Job:
        place = self.order.place(jnp.minimum(ticket, self.order.tickets - 1))
        where = place.sample, place.head, self.inputs.schedule.row(place.sample, place.rank)
        visits = self.visits(*where)
        # A row with nothing to visit takes one step over an empty pattern, so sweeps have no special case.
        first, end, parts = self.order.share(place, jnp.maximum(visits.steps(), 1))
        steps = jnp.where(ticket < self.order.tickets, end - first, 0)
        masked = jnp.clip(end - visits.full_steps(), 0, steps)
        return Job(ticket, retry, *where, end - 1, steps, masked, place.split_item, place.part, parts)

    def post(self, tickets: Ref, progress: _Progress, held: Index | None) -> tuple[Job, Index | None]:
        """The loader's work for one job.

        `held` is None unless it `draws_early`. Then it is the ticket that a retry has put off, or -1.
        """
        scratch, tiling, streams = self.scratch, self.tiling, self.inputs.streams
        tile, filled, wait = scratch.resident.claim(progress.jobs)
        resident = list(zip(streams.resident, side_by_side(tile, len(streams.resident)), strict=True))
        stage = scratch.resident.stage(progress.jobs)

        def draw() -> Index:
            return ptx.draw(tickets, 0, scratch.cells.at[tiling.warpgroups])

        def wait_for_failures() -> Index:
            wait()
            return lax.cond(
                progress.jobs < tiling.query_stages,
                lambda: jnp.int32(0),
                lambda: sum(scratch.jobs[stage, _FIELDS + i] << i for i in range(tiling.warpgroups)),
            )

        if held is None:
            retry = wait_for_failures()
            job = self.look_up(lax.cond(retry == 0, draw, lambda: scratch.jobs[stage, 0]), retry)
        else:
            drawn = self.look_up(lax.cond(held < 0, draw, lambda: held), jnp.int32(0))
            for source, into in resident:
                source.prefetch(drawn.sample, drawn.head, drawn.row, into)
            retry = wait_for_failures()
            job = lax.cond(retry == 0, lambda: drawn, lambda: self.job_in(stage)._replace(retry=retry))
            held = jnp.where(retry == 0, -1, drawn.ticket)
        for index, field in enumerate(job):
            scratch.jobs[stage, index] = field
        plgpu.barrier_arrive(scratch.posted.at[stage])

        @pl.when(job.steps > 0)
        def _() -> None:
            for source, into in resident:
                source.load(job.sample, job.head, job.row, into, filled)
            self._stream_keys(job, progress.steps)

        return job, held

    def _stream_keys(self, job: Job, first_turn: Index) -> None:
        tiling, streams, visits = self.tiling, self.inputs.streams, self.visits(job.sample, job.head, job.row)
        kv_head = lax.div(job.head, self.order.heads // streams.k[0].shape[2])

        def fill(sources: tuple[Source, ...], ring: Ring, step: Index) -> None:
            tiles = [visits.tile(job.last_entry - step, place) for place in range(tiling.per_step)]
            whole, filled, wait = ring.claim(first_turn + step)
            waits = [wait]  # for the first copy
            for source, slabs in zip(sources, side_by_side(whole, len(sources)), strict=True):
                for place, tile in enumerate(tiles):
                    into = slabs.at[:, memory.own_rows(place, tiling.block_kv)]
                    source.load(job.sample, kv_head, tile, into, filled, waits.pop() if waits else None)

        ahead = int(tiling.overlap)  # in the order in which the sweep frees them

        @pl.loop(0, job.steps + ahead)
        def _(step: Index) -> None:
            pl.when(step < job.steps)(lambda: fill(streams.k, self.scratch.k, step))
            pl.when(step >= ahead)(lambda: fill(streams.v, self.scratch.v, step - ahead))


def side_by_side(tile: Ref, arrays: int) -> list[Ref]:
    slabs = tile.shape[0] // arrays
    return [tile.at[pl.ds(index * slabs, slabs)] for index in range(arrays)]


class Warpgroup:
    """One compute warpgroup at one job. A sweep takes `k` and `v` at each of the turns in `turns()`."""

    def __init__(self, work: _Pass, index: Index, progress: _Progress) -> None:
        self._work, self._progress, self.index = work, progress, index
        self.k, self.v, self.cell = work.scratch.k, work.scratch.v, work.scratch.cells.at[index]
        self.resident = work.scratch.resident.tile(progress.jobs).at[:, memory.own_rows(index)]
        self.first_turn = progress.steps

    @property
    def job(self) -> Job:
        """Read where it is needed, so that no register holds it through the main loop."""
        return self._work.job_in(self._work.scratch.resident.stage(self._progress.jobs))

    def turn_after(self, steps: Index) -> Index:
        return self.first_turn + ptx.uniform(steps)

    def masked_then_full(self, step: Callable[[bool, Index, Any], Any], carry: Any) -> Any:
        """Folds `step(masked, turn, carry)` over the job. Each kind of step has a loop of its own."""
        middle, end = self.turn_after(self.job.masked_steps), self.turn_after(self.job.steps)
        carry = lax.fori_loop(self.first_turn, middle, functools.partial(step, True), carry)
        return lax.fori_loop(middle, end, functools.partial(step, False), carry)

    def scale(self) -> Float32[Array, ""]:
        return self._work.inputs.scale[self.job.sample]

    def words(self, turn: Index) -> Words:
        job = self.job
        visits = self._work.visits(job.sample, job.head, job.row)
        entry, places = job.last_entry - (turn - self.first_turn), range(self._work.tiling.per_step)
        patterns = (visits.pattern(entry, place) for place in places)
        return [word for pattern in patterns for word in read_words(pattern, memory.own_rows(self.index))]

    def _first_row(self) -> Index:
        return self.job.row * self._work.tiling.block_q + self.index * WARPGROUP_ROWS

    def own_rows(self, per_query: Ref) -> Ref:
        """Its part of a [batch, heads, padded rows] array."""
        return per_query.at[self.job.sample, self.job.head, pl.ds(self._first_row(), WARPGROUP_ROWS)]

    def store(self, values: Float32[Array, "64 dim"], array: Ref, via: Ref) -> None:
        memory.store(values, via, array, self.job.sample, self.job.head, self._first_row())

    def _release(self, job_number: Index) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        ptx.fence()  # the threads may have read the queries, and stored nothing since
        self._work.scratch.resident.release(job_number)

    def release_last_job(self) -> None:
        """For a sweep to call once it is under way. By then the last job's output has left."""
        if self._work.tiling.query_stages > 1:
            pl.when(self._progress.jobs > 0)(lambda: self._release(self._progress.jobs - 1))

    def serve(self, sweep: Callable[["Warpgroup"], Bool[Array, ""] | None]) -> Job:
        scratch, number = self._work.scratch, self._progress.jobs
        stage = scratch.resident.stage(number)
        plgpu.barrier_wait(scratch.posted.at[stage])
        job = self.job
        pl.when(job.steps > 0)(lambda: plgpu.barrier_wait(scratch.resident.filled.at[stage]))
        has_rows = self._first_row() < self._work.inputs.streams.resident[0].shape[1]
        asked = (job.retry == 0) | ((job.retry >> self.index) & 1 == 1)

        def work() -> Index:
            failed = sweep(self)
            return jnp.int32(0) if failed is None else failed.astype(jnp.int32)

        def stand_by() -> Index:
            self.release_last_job()

            @pl.loop(self.first_turn, self.turn_after(job.steps))
            def _(turn: Index) -> None:
                for ring in (self.k, self.v):
                    ring.take(turn)
                    ring.release(turn)

            return jnp.int32(0)

        takes_part = (has_rows | self._work.tiling.keeps_pace) & asked
        busy = ptx.uniform(((job.steps > 0) & takes_part).astype(jnp.int32))
        scratch.jobs[stage, _FIELDS + self.index] = lax.cond(busy == 1, work, stand_by)
        job = self.job
        job = job._replace(ticket=ptx.uniform(job.ticket), steps=ptx.uniform(job.steps))
        if self._work.tiling.query_stages == 1:
            self._release(number)
        return job


def run(
    name: str,
    sweep: Callable[..., Bool[Array, ""] | None],
    streams: Streams,
    scale: Float32[Array, " batch"],
    tiles: TileMap,
    tiling: QueryTiling,
    order: Order,
    *,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    extra: tuple[Any, ...] = (),
    counters: int = 0,
) -> tuple[Array, ...]:
    """Calls `sweep(warpgroup, *extra, *outputs)` for each job. It returns whether it failed, or None.

    If it asks for `counters`, it gets that many zeros in global memory as its last argument.
    """
    q, stages = streams.resident[0].arrays[0], tiling.query_stages
    zeros = jax.new_ref(jnp.zeros(1 + counters, jnp.int32))  # the first counts the tickets

    def load(inputs: _Inputs, scratch: _Scratch) -> None:
        work = _Pass(tiling, order, inputs, scratch)
        work.repeat(functools.partial(work.post, zeros), jnp.int32(-1) if tiling.draws_early else None)

    def compute(index: Index, inputs: _Inputs, outputs: list[Ref], scratch: _Scratch) -> None:
        work = _Pass(tiling, order, inputs, scratch)
        refs = *inputs.extra, *outputs, *([zeros.at[pl.ds(1, counters)]] if counters else [])

        def serve(progress: _Progress, _: None) -> tuple[Job, None]:
            return Warpgroup(work, index, progress).serve(lambda own: sweep(own, *refs)), None

        work.repeat(serve)

    def ring(stages: int, rows: int, arrays: int, pieces: int = 1) -> Ring:
        columns = arrays * q.shape[3]
        return Ring.type(
            stages, rows, columns, q.dtype, copies=columns // SLAB * pieces, readers=tiling.warpgroups
        )

    scratch = _Scratch(
        ring(stages, tiling.block_q, len(streams.resident)),
        plgpu.SMEM((stages, _FIELDS + tiling.warpgroups), jnp.int32),
        plgpu.Barrier(num_barriers=stages),
        plgpu.SMEM((tiling.warpgroups + 1, 1), jnp.int32),
        *(ring(tiling.key_stages, tiling.step_keys, len(x), tiling.per_step) for x in (streams.k, streams.v)),
    )
    return launch(
        name,
        load,
        compute,
        warpgroups=tiling.warpgroups,
        loader_registers=tiling.loader_registers,
        blocks=1 if interpreting() else order.blocks,  # it would take `draw` for a race
        inputs=_Inputs(streams, scale, Schedule.of(tiles, tiling.per_step), extra),
        outputs=outputs,
        scratch=scratch,
    )
