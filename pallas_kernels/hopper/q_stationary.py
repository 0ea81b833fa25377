"""The persistent kernel around the forward, tangent and dq mainloops: Q stays put, and K and V stream.

The producer takes the next work tile from an atomic counter and writes its description beside its Q. Then it
loads K and V, so it is already loading one work tile while the consumers finish the one before.

A consumer may ask for its work tile to be recomputed, as the forward does after an overflow. The producer
reads that request when it next acquires the same stage of Q, and then issues that work tile again.

With 8-bit operands the producer also transposes V. Then it is the producer that completes `v.full`.

Clusters of two CTAs that multicast K and V are no faster, and would have to schedule and recompute together.

    barrier            completed by    means
    work_ready         the producer    the stage's `QWorkTile` is in shared memory
    q.full             TMA             so is its Q
    q.empty            all consumers   its output has left, and the requests to recompute are written
    k.full, v.full     TMA             a step's K or V is in shared memory
    k.empty, v.empty   all consumers   their matmuls have read it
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
from pallas_kernels.gpu.logits import Masking
from pallas_kernels.gpu.ptx import PER_COLUMN, Accumulator, Ref
from pallas_kernels.gpu.smem import slab_columns, smem_tiles
from pallas_kernels.gpu.tile_lists import KernelTables, TileList, apply_mask, load_mask_words
from pallas_kernels.hopper import transpose_v, warp_specialization
from pallas_kernels.hopper.pipeline import Pipeline
from pallas_kernels.hopper.scheduler import TileScheduler
from pallas_kernels.hopper.tiling import WGMMA_M, QStationaryTiling
from pallas_kernels.hopper.tma import TmaSource
from pallas_kernels.hopper.wgmma import row_slice
from pallas_kernels.operands import Index, Operands
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import TileMap, count_tiles

# The kinds are each key's scale, the log2 of its value's, and the inverse of its value's.
KvScales = Float32[Array, "batch kv_heads tiles kinds block_kv"]


class Sources(NamedTuple):
    """What the producer loads into each pipeline. Several sources, such as Q and dO, share each stage."""

    q: tuple[TmaSource, ...]
    k: tuple[TmaSource, ...]
    v: tuple[TmaSource, ...]
    kv_scales: KvScales | None = None  # Only 8-bit operands have them. They arrive on K's barriers.


def unstack(tile: Ref, sources: int) -> list[Ref]:
    """Returns each source's own slabs of a stage that several share."""
    slabs = tile.shape[0] // sources
    return [tile.at[pl.ds(index * slabs, slabs)] for index in range(sources)]


def scheduler_for(operands: Operands, tiling: QStationaryTiling, sms: int) -> TileScheduler:
    batch, rows, heads, _ = operands.q.shape
    # This counts K and V. The tangent kernel streams their tangents too, which it leaves out.
    kv_bytes = 2 * sum(k.size * k.dtype.itemsize for k in operands.k)
    return TileScheduler.of(
        sms, batch, heads, count_tiles(rows, tiling.block_q), max(kv_bytes // (batch * heads), 1)
    )


class QWorkTile(NamedTuple):
    """A work tile as the producer describes it to the consumers, in shared memory.

    Attributes:
        work_index: its number in the scheduler's order. Past the last, it is a sentinel with no steps.
        recompute_mask: a bit for each consumer that asked to recompute it, or 0 the first time.
        start_step: where it starts in its tile list. It walks backwards, so masked steps come first.
        workspace_index, split: as in `WorkCoord`.
        nonempty_splits: how many splits of its query block have any steps.
    """

    work_index: Index
    recompute_mask: Index
    sample: Index
    head: Index
    q_block: Index
    start_step: Index
    steps: Index
    masked_steps: Index
    workspace_index: Index
    split: Index
    nonempty_splits: Index


_FIELDS = len(QWorkTile._fields)
_LOADED_V_STAGES = 3
# Consumers read a step's scales after they release its K. With this many stages, they have released a later K
# and the producer has passed a proxy fence before TMA overwrites those scales.
_SCALE_STAGES = 8


class _QStationaryInputs(NamedTuple):
    sources: Sources
    tables: KernelTables
    extra: Any


class _EightBitSmem(NamedTuple):
    kv_scales: Ref
    # TMA loads V into these stages, and the producer transposes it from there into V's own.
    loaded_v: Pipeline
    staging: Ref  # The output is wider than Q, and so is staged here.


class _QStationarySmem(NamedTuple):
    q: Pipeline  # A stage is released only when its work tile is done, since the output is staged in it.
    work: Ref  # For each stage of Q, it has a `QWorkTile` and then each consumer's request to recompute it.
    work_ready: Ref
    broadcast: Ref  # Each warpgroup has a word here for `ptx.atomic_increment`.
    k: Pipeline
    v: Pipeline
    eight_bit: _EightBitSmem | None


class _Progress(NamedTuple):
    """The counts that the producer and each consumer keep alike."""

    q_count: Index
    kv_count: Index
    sentinels: Index  # Once sentinels in a row fill all of Q's stages, no request to recompute can come.


@dataclasses.dataclass(frozen=True)
class _PersistentCta:
    """What the producer and the consumers of one CTA share, and the producer's own code."""

    tiling: QStationaryTiling
    scheduler: TileScheduler
    inputs: _QStationaryInputs
    smem: _QStationarySmem
    scale: Ref

    def for_each_work_tile(
        self, body: Callable[[_Progress, Any], tuple[QWorkTile, Any]], carry: Any = None
    ) -> None:
        """Runs the persistent loop. `body(progress, carry)` returns its work tile and the new carry."""

        def advance(state: tuple[_Progress, Any]) -> tuple[_Progress, Any]:
            (work, carry), progress = body(*state), state[0]
            sentinels = jnp.where(work.work_index < self.scheduler.work_tiles, 0, progress.sentinels + 1)
            return _Progress(progress.q_count + 1, progress.kv_count + work.steps, sentinels), carry

        start = _Progress(*[jnp.int32(0)] * 3), carry
        lax.while_loop(lambda state: state[0].sentinels < self.tiling.q_stages, advance, start)

    def read_work(self, stage: Index) -> QWorkTile:
        return QWorkTile(*(self.smem.work[stage, field] for field in range(_FIELDS)))

    def tile_list(self, sample: Index, head: Index, q_block: Index) -> TileList:
        return TileList(self.inputs.tables, sample, head, q_block, self.tiling.tiles_per_step)

    def _describe(self, index: Index, recompute: Index) -> QWorkTile:
        coord = self.scheduler.coord(jnp.minimum(index, self.scheduler.work_tiles - 1))
        where = coord.sample, coord.head, self.inputs.tables.block_by_rank(coord.sample, coord.rank)
        tile_list = self.tile_list(*where)
        # A block with an empty list takes one fully masked step, so that mainloops have no special case.
        first, end, splits = self.scheduler.step_range(coord, jnp.maximum(tile_list.steps(), 1))
        steps = jnp.where(index < self.scheduler.work_tiles, end - first, 0)
        masked = jnp.clip(end - tile_list.unmasked_steps(), 0, steps)
        return QWorkTile(
            index, recompute, *where, end - 1, steps, masked, coord.workspace_index, coord.split, splits
        )

    def produce(
        self, counter: Ref, progress: _Progress, deferred: Index | None
    ) -> tuple[QWorkTile, Index | None]:
        """Chooses the next work tile, tells the consumers of it, and loads its Q, K and V.

        With `prefetches_work`, a new index is taken before it is known whether a recompute comes first.
        `deferred` then carries an index that had to wait, or -1. Without that option it is None.
        """
        smem, tiling, sources = self.smem, self.tiling, self.inputs.sources
        q_tile, q_full, wait_until_empty = smem.q.producer_acquire(progress.q_count)
        q_loads = list(zip(sources.q, unstack(q_tile, len(sources.q)), strict=True))
        stage = smem.q.stage(progress.q_count)

        def next_index() -> Index:
            return ptx.atomic_increment(counter, 0, smem.broadcast.at[tiling.consumers])

        def wait_for_requests() -> Index:
            wait_until_empty()
            return lax.cond(
                progress.q_count < tiling.q_stages,
                lambda: jnp.int32(0),
                lambda: sum(smem.work[stage, _FIELDS + i] << i for i in range(tiling.consumers)),
            )

        if deferred is None:
            recompute = wait_for_requests()
            work = self._describe(
                lax.cond(recompute == 0, next_index, lambda: smem.work[stage, 0]), recompute
            )
        else:
            new = self._describe(lax.cond(deferred < 0, next_index, lambda: deferred), jnp.int32(0))
            for source, into in q_loads:
                source.prefetch(new.sample, new.head, new.q_block, into)
            recompute = wait_for_requests()
            work = lax.cond(
                recompute == 0, lambda: new, lambda: self.read_work(stage)._replace(recompute_mask=recompute)
            )
            deferred = jnp.where(recompute == 0, -1, new.work_index)
        for field, value in enumerate(work):
            smem.work[stage, field] = value
        plgpu.barrier_arrive(smem.work_ready.at[stage])

        @pl.when(work.steps > 0)
        def _() -> None:
            for source, into in q_loads:
                source.load(work.sample, work.head, work.q_block, into, q_full)
            self._load_kv(work, progress.kv_count)

        return work, deferred

    def _load_kv(self, work: QWorkTile, first_count: Index) -> None:
        smem, tiling, sources = self.smem, self.tiling, self.inputs.sources
        tile_list = self.tile_list(work.sample, work.head, work.q_block)
        kv_head = lax.div(work.head, self.scheduler.heads // sources.k[0].shape[2])

        def load(sources: tuple[TmaSource, ...], pipeline: Pipeline, step: Index) -> list[Index]:
            kv_tiles = [tile_list.tile(work.start_step - step, i) for i in range(tiling.tiles_per_step)]
            buffer, full, wait_until_empty = pipeline.producer_acquire(first_count + step)
            waits = [wait_until_empty]  # Only the first copy waits.
            for source, slabs in zip(sources, unstack(buffer, len(sources)), strict=True):
                for i, kv_tile in enumerate(kv_tiles):
                    into = slabs.at[:, row_slice(i, tiling.block_kv)]
                    source.load(work.sample, kv_head, kv_tile, into, full, waits.pop() if waits else None)
            return kv_tiles

        def load_k(step: Index) -> None:
            kv_tiles = load(sources.k, smem.k, step)
            if smem.eight_bit:
                kv_scales: Ref = sources.kv_scales
                stage = smem.k.stage(first_count + step)
                for i, kv_tile in enumerate(kv_tiles):
                    into = smem.eight_bit.kv_scales.at[(first_count + step) & (_SCALE_STAGES - 1), i]
                    plgpu.copy_gmem_to_smem(
                        kv_scales.at[work.sample, kv_head, kv_tile], into, smem.k.full.at[stage]
                    )
                load(sources.v, smem.eight_bit.loaded_v, step)

        def supply_v(step: Index) -> None:
            if not smem.eight_bit:
                load(sources.v, smem.v, step)
                return
            loaded = smem.eight_bit.loaded_v.consumer_wait(first_count + step)
            buffer, full, wait_until_empty = smem.v.producer_acquire(first_count + step)
            wait_until_empty()
            transpose_v.transpose(loaded, buffer)
            plgpu.commit_smem()  # After this wgmma may read the one tile, and TMA may refill the other.
            plgpu.barrier_arrive(full)

        # The loads go in the order in which the consumers release the stages.
        v_lag = _LOADED_V_STAGES - 1 if smem.eight_bit else int(tiling.overlap)

        @pl.loop(0, work.steps + v_lag)
        def _(step: Index) -> None:
            pl.when(step < work.steps)(lambda: load_k(step))
            pl.when(step >= v_lag)(lambda: supply_v(step - v_lag))


class Consumer:
    """One consumer warpgroup at one work tile, as a mainloop sees it.

    Attributes:
        q: its own 64 rows of Q's stage.
        k, v: the pipelines. A mainloop waits for both and releases both at each of the work tile's steps.
        first_count: their count at the first of those steps.
        staging: where it may stage 64 rows of output, once the mainloop is done.
    """

    def __init__(self, cta: _PersistentCta, warpgroup: Index, progress: _Progress) -> None:
        self._cta, self._progress, self.warpgroup = cta, progress, warpgroup
        self.k, self.v, self.broadcast = cta.smem.k, cta.smem.v, cta.smem.broadcast.at[warpgroup]
        self.q = cta.smem.q.tile(progress.q_count).at[:, row_slice(warpgroup)]
        self.first_count, eight_bit = progress.kv_count, cta.smem.eight_bit
        self.staging = eight_bit.staging.at[:, row_slice(warpgroup)] if eight_bit else self.q

    @property
    def work(self) -> QWorkTile:
        """It is read from shared memory at each use, so that no register holds it through the mainloop."""
        return self._cta.read_work(self._cta.smem.q.stage(self._progress.q_count))

    def count_after(self, steps: Index) -> Index:
        return self.first_count + ptx.uniform(steps)

    def mainloop(self, step: Callable[[bool, Index, Any], Any], carry: Any) -> Any:
        """Runs `carry = step(is_masked, count, carry)`, in one loop for masked steps and one for others."""
        middle, end = self.count_after(self.work.masked_steps), self.count_after(self.work.steps)
        carry = lax.fori_loop(self.first_count, middle, functools.partial(step, True), carry)
        return lax.fori_loop(middle, end, functools.partial(step, False), carry)

    def scale(self) -> Float32[Array, ""]:
        return self._cta.scale[self.work.sample]

    def masking(self, count: Index) -> Masking:
        """Loads its own rows of a masked step's partial masks, and returns the function that applies them."""
        work = self.work
        tile_list = self._cta.tile_list(work.sample, work.head, work.q_block)
        step = work.start_step - (count - self.first_count)
        masks = (tile_list.partial_mask(step, i) for i in range(self._cta.tiling.tiles_per_step))
        words = [word for mask in masks for word in load_mask_words(mask, row_slice(self.warpgroup))]
        return functools.partial(apply_mask, words=words)

    def kv_scales(self, count: Index, kind: int) -> Accumulator:
        """Loads one kind of a step's `KvScales`, and repeats it for each of its rows."""
        assert self._cta.smem.eight_bit
        stage = self._cta.smem.eight_bit.kv_scales.at[count & (_SCALE_STAGES - 1)]
        tiles, _, keys = stage.shape
        loaded = (plgpu.load(stage.at[i, kind], layout=PER_COLUMN) for i in range(tiles))
        return jnp.concatenate([lax.broadcast_in_dim(x, (WGMMA_M, keys), [1]) for x in loaded], axis=1)

    def _first_row(self) -> Index:
        return self.work.q_block * self._cta.tiling.block_q + self.warpgroup * WGMMA_M

    def rows_of(self, per_query: Ref) -> Ref:
        """Returns its own 64 entries of a [batch, heads, padded rows] array."""
        return per_query.at[self.work.sample, self.work.head, pl.ds(self._first_row(), WGMMA_M)]

    def store(self, values: Accumulator, array: Ref, staging: Ref) -> None:
        """Stores its rows of an array that is laid out as q is."""
        target = type(self._cta.inputs.sources.q[0])
        target.store(values, staging, array, self.work.sample, self.work.head, self._first_row())

    def _release_q(self, count: Index) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        ptx.fence_proxy_async()  # It orders the threads' reads of Q before TMA's refill, also with no store.
        self._cta.smem.q.consumer_release(count)

    def release_previous_q(self) -> None:
        """Releases the previous work tile's stage of Q, once its output has been stored from there.

        Every mainloop must call this exactly once, soon after it starts, or the producer deadlocks.
        """
        if self._cta.tiling.q_stages > 1:
            pl.when(self._progress.q_count > 0)(lambda: self._release_q(self._progress.q_count - 1))

    def run(self, consume: Callable[["Consumer"], Bool[Array, ""] | None]) -> QWorkTile:
        """Waits for the work tile. Calls `consume` if it has a share in it, and else skips each step."""
        smem, q_count = self._cta.smem, self._progress.q_count
        stage = smem.q.stage(q_count)
        plgpu.barrier_wait(smem.work_ready.at[stage])
        work = self.work
        pl.when(work.steps > 0)(lambda: plgpu.barrier_wait(smem.q.full.at[stage]))
        has_rows = self._first_row() < self._cta.inputs.sources.q[0].shape[1]
        is_wanted = (work.recompute_mask == 0) | ((work.recompute_mask >> self.warpgroup) & 1 == 1)

        def compute() -> Index:
            needs_recompute = consume(self)
            return jnp.int32(0) if needs_recompute is None else needs_recompute.astype(jnp.int32)

        def skip() -> Index:
            self.release_previous_q()

            @pl.loop(self.first_count, self.count_after(work.steps))
            def _(count: Index) -> None:
                for pipeline in (self.k, self.v):
                    pipeline.consumer_wait(count)
                    pipeline.consumer_release(count)

            return jnp.int32(0)

        has_share = (has_rows | self._cta.tiling.computes_past_end) & is_wanted
        busy = ptx.uniform(((work.steps > 0) & has_share).astype(jnp.int32))
        smem.work[stage, _FIELDS + self.warpgroup] = lax.cond(busy == 1, compute, skip)
        work = self.work
        work = work._replace(work_index=ptx.uniform(work.work_index), steps=ptx.uniform(work.steps))
        if self._cta.tiling.q_stages == 1:
            self._release_q(q_count)
        return work


def _allocate(sources: Sources, tiling: QStationaryTiling, out_dtype: Any) -> _QStationarySmem:
    dim, tiles = sources.q[0].shape[3], tiling.tiles_per_step

    def pipeline(
        stages: int,
        rows: int,
        sources: tuple[TmaSource, ...],
        tiles: int = 1,
        more_loads: int = 0,
        consumers: int = tiling.consumers,
    ) -> Pipeline:
        columns, dtype = len(sources) * dim, sources[0].arrays[0].dtype
        loads = columns // slab_columns(dtype) * tiles + more_loads
        return Pipeline.allocate(stages, rows, columns, dtype, loads=loads, consumers=consumers)

    k, v = (pipeline(tiling.kv_stages, tiling.keys_per_step, x, tiles) for x in (sources.k, sources.v))
    eight_bit = None
    if sources.kv_scales is not None:
        k = pipeline(tiling.kv_stages, tiling.keys_per_step, sources.k, tiles, more_loads=tiles)
        v = pipeline(tiling.kv_stages, tiling.keys_per_step, sources.v)
        eight_bit = _EightBitSmem(
            plgpu.SMEM((_SCALE_STAGES, tiles, *sources.kv_scales.shape[3:]), jnp.float32),
            pipeline(_LOADED_V_STAGES, tiling.keys_per_step, sources.v, tiles, consumers=0),
            smem_tiles(rows=tiling.block_q, columns=dim, dtype=out_dtype),
        )
    return _QStationarySmem(
        pipeline(tiling.q_stages, tiling.block_q, sources.q),
        plgpu.SMEM((tiling.q_stages, _FIELDS + tiling.consumers), jnp.int32),
        plgpu.Barrier(num_barriers=tiling.q_stages),
        plgpu.SMEM((tiling.consumers + 1, 1), jnp.int32),
        k,
        v,
        eight_bit,
    )


def launch(
    name: str,
    consume: Callable[..., Bool[Array, ""] | None],
    sources: Sources,
    scale: Float32[Array, " batch"],
    tile_map: TileMap,
    tiling: QStationaryTiling,
    scheduler: TileScheduler,
    *,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    extra: tuple[Any, ...] = (),
    counters: int = 0,
    direction: int | None = None,
) -> tuple[Array, ...]:
    """Launches the kernel. Each consumer calls `consume(consumer, *extra, *outputs)` for each work tile.

    `consume` returns whether the work tile must be recomputed, or None if it never must. With `counters`, it
    gets that many zeroed int32 in global memory as a last argument. The first output has q's shape.
    `direction` is as for `KernelTables.of`.
    """
    # One array holds the samples' softmax scales, the scheduler's counter and the other counters, so that one
    # XLA kernel sets them all up. The counters are used as int32, and 0.0 has the bits of 0.
    batch = scheduler.batch
    scalars = jax.new_ref(jnp.pad(scale, (0, 1 + counters)))

    def producer(inputs: _QStationaryInputs, smem: _QStationarySmem) -> None:
        cta = _PersistentCta(tiling, scheduler, inputs, smem, scalars)
        cta.for_each_work_tile(
            functools.partial(cta.produce, scalars.at[pl.ds(batch, 1)]),
            jnp.int32(-1) if tiling.prefetches_work else None,
        )

    def consumer(
        warpgroup: Index, inputs: _QStationaryInputs, outputs: list[Ref], smem: _QStationarySmem
    ) -> None:
        cta = _PersistentCta(tiling, scheduler, inputs, smem, scalars)
        refs = *inputs.extra, *outputs, *([scalars.at[pl.ds(batch + 1, counters)]] if counters else [])

        def body(progress: _Progress, _: None) -> tuple[QWorkTile, None]:
            return Consumer(cta, warpgroup, progress).run(lambda each: consume(each, *refs)), None

        cta.for_each_work_tile(body)

    return warp_specialization.launch(
        name,
        producer,
        consumer,
        consumers=tiling.consumers,
        producer_registers=tiling.producer_registers,
        ctas=1 if interpreting() else scheduler.ctas,  # The interpreter would flag the counter as a race.
        inputs=_QStationaryInputs(
            sources, KernelTables.of(tile_map, tiling.tiles_per_step, direction), extra
        ),
        outputs=outputs,
        smem=_allocate(sources, tiling, outputs[0].dtype),
    )
