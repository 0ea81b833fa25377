"""The persistent kernel around the dk and dv mainloop: K and V stay in shared memory, Q and dO stream.

While the consumers finish one work tile, the producer takes the next from an atomic counter and prefetches
its K and V into L2. `backward_dkv.py` has the mainloop, and lists the barriers.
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
from pallas_kernels.gpu.smem import SLAB, smem_tiles
from pallas_kernels.gpu.tile_lists import KernelTables, TileList
from pallas_kernels.hopper import warp_specialization
from pallas_kernels.hopper.pipeline import Pipeline
from pallas_kernels.hopper.scheduler import TileScheduler
from pallas_kernels.hopper.tiling import WGMMA_M, KvStationaryTiling
from pallas_kernels.hopper.tma import TmaSource
from pallas_kernels.operands import Index
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles

_CONSUMERS = 2
# Q, dO and dS each have this many stages. A third gains nothing, even where it fits, and `_issue_dq` relies
# on there being two.
_STAGES = 2


class BackwardInputs(NamedTuple):
    q: TmaSource
    dout: TmaSource
    stats: Float32[Array, "batch heads q_tiles 2 block_q"]  # They are -LSE in base 2, and -delta.
    k: TmaSource
    v: TmaSource
    scale: Float32[Array, " batch"]
    tables: KernelTables


class _DqSmem(NamedTuple):
    """Where the consumers leave dS for the dQ matmul."""

    ds: Ref  # Its shape is [stages, consumers, queries, 64 keys].
    ds_handoff: Ref


class _ExchangeSmem(NamedTuple):
    """Where consumers that halve the queries hand over one's partial dK, and then the other's dV."""

    partial_sum: Ref
    exchanged: Ref


class _KvStationarySmem(NamedTuple):
    work_index: Ref
    work_ready: Ref
    broadcast: Ref  # This is the producer's word for `ptx.atomic_increment`.
    k: Ref
    v: Ref
    kv_full: Ref
    kv_empty: Ref
    q: Pipeline
    dout: Pipeline  # It is released sooner and needed later than Q, so its own pipeline is 5% faster.
    stats: Ref  # They go through Q's stages and barriers.
    partial_masks: Ref  # So do these, but only in masked steps.
    dq: _DqSmem | None
    exchange: _ExchangeSmem | None
    # dK and dV are staged here while the next K and V arrive. There is no room for it beside an exchange.
    staging: Ref | None


class KvWorkTile:
    """One key block, with some or all of the query heads that share its kv head.

    The scheduler's heads are those sets of query heads (see `scheduler.gqa_head_sets`).
    """

    def __init__(
        self, scheduler: TileScheduler, inputs: BackwardInputs, smem: _KvStationarySmem, work_index: Index
    ) -> None:
        self.scheduler, self.inputs, self.smem = scheduler, inputs, smem
        self.coord = scheduler.coord(work_index)
        self.sample, head_sets = self.coord.sample, scheduler.heads // inputs.k.shape[2]
        self.kv_head = lax.div(self.coord.head, head_sets)
        self.kv_block = ptx.uniform(inputs.tables.block_by_rank(self.sample, self.coord.rank))

    def for_each_step(self, step: Callable[..., Any], carry: Any) -> Any:
        """Runs `carry = step(tile_list, unmasked_steps, head, entry, carry)` over each head's list."""
        heads_per_set = self.inputs.q.shape[2] // self.scheduler.heads

        def one_head(index: Index, carry: Any) -> Any:
            head = self.coord.head * heads_per_set + index
            tile_list = TileList(self.inputs.tables, self.sample, head, self.kv_block)
            first, end, _ = map(ptx.uniform, self.scheduler.step_range(self.coord, tile_list.steps(), index))
            return lax.fori_loop(
                first,
                end,
                functools.partial(step, tile_list, ptx.uniform(tile_list.unmasked_steps()), head),
                carry,
            )

        return lax.fori_loop(0, heads_per_set, one_head, carry)

    def release_kv(self) -> "KvWorkTile":
        """Lets the next K and V in, and rereads this work tile, so that no register need have kept it."""
        work_index = ptx.uniform(self.smem.work_index[0])
        plgpu.barrier_arrive(self.smem.kv_empty)
        return KvWorkTile(self.scheduler, self.inputs, self.smem, work_index)


def _load_step(
    work: KvWorkTile, tile_list: TileList, unmasked_steps: Index, head: Index, entry: Index, count: Index
) -> Index:
    inputs, smem, sample = work.inputs, work.smem, work.sample
    q_tile, partial_mask, stage = tile_list.tile(entry), tile_list.partial_mask(entry), smem.q.stage(count)
    into, full, wait_until_empty = smem.q.producer_acquire(count)
    inputs.q.load(sample, head, q_tile, into, full, wait_until_empty, saves_registers=True)
    stats: Ref = inputs.stats
    plgpu.copy_gmem_to_smem(stats.at[sample, head, q_tile], smem.stats.at[stage], full)
    lax.cond(
        entry < unmasked_steps,
        lambda: plgpu.barrier_arrive(full),
        lambda: plgpu.copy_gmem_to_smem(partial_mask, smem.partial_masks.at[stage], full),
    )
    inputs.dout.load(sample, head, q_tile, *smem.dout.producer_acquire(count), saves_registers=True)
    return count + 1


def _producer(
    scheduler: TileScheduler, counter: Ref, inputs: BackwardInputs, smem: _KvStationarySmem
) -> None:
    kv_loads = (inputs.k, smem.k), (inputs.v, smem.v)

    def announce(work_index: Index) -> None:
        plgpu.barrier_wait(smem.kv_empty)
        smem.work_index[0] = work_index
        plgpu.barrier_arrive(smem.work_ready)

    def produce(state: tuple[Index, Index]) -> tuple[Index, Index]:
        work_index, count = state
        work = KvWorkTile(scheduler, inputs, smem, work_index)
        for source, into in kv_loads:
            source.prefetch(work.sample, work.kv_head, work.kv_block, into)
        announce(work_index)
        for source, into in kv_loads:
            source.load(work.sample, work.kv_head, work.kv_block, into, smem.kv_full, saves_registers=True)
        count = work.for_each_step(functools.partial(_load_step, work), count)
        return ptx.atomic_increment(counter, 0, smem.broadcast), count

    # The first index comes from the counter too, and not from the CTA's own. With fewer free SMs than CTAs,
    # a CTA that starts late would otherwise run one of the longest lists last.
    start = ptx.atomic_increment(counter, 0, smem.broadcast), jnp.int32(0)
    past_the_last, _ = lax.while_loop(lambda state: state[0] < scheduler.work_tiles, produce, start)
    announce(past_the_last)


def _allocate(tiling: KvStationaryTiling, dim: int, dtype: Any) -> _KvStationarySmem:
    slabs, queries = dim // SLAB, tiling.block_q
    pipeline = functools.partial(Pipeline.allocate, _STAGES, queries, dim, dtype, consumers=_CONSUMERS)
    kv_tile = smem_tiles(rows=tiling.block_kv, columns=dim, dtype=dtype)
    from_both = plgpu.Barrier(num_arrivals=_CONSUMERS)
    dq = _DqSmem(smem_tiles(_STAGES, rows=queries, columns=tiling.block_kv, dtype=dtype), from_both)
    float_tiles = (plgpu.TilingTransform((8, 32)), *ptx.SWIZZLED)  # type: ignore[abstract]
    exchange = _ExchangeSmem(plgpu.SMEM((WGMMA_M, dim), jnp.float32, transforms=float_tiles), from_both)
    return _KvStationarySmem(
        work_index=plgpu.SMEM((1,), jnp.int32),
        work_ready=plgpu.Barrier(),
        broadcast=plgpu.SMEM((1,), jnp.int32),
        k=kv_tile,
        v=kv_tile,
        kv_full=plgpu.Barrier(num_arrivals=2 * slabs),
        kv_empty=from_both,
        q=pipeline(loads=slabs + 2),  # One is for the stats, and one for the mask or in its place.
        dout=pipeline(loads=slabs),
        stats=plgpu.SMEM((_STAGES, 2, queries), jnp.float32),
        partial_masks=plgpu.SMEM((_STAGES, count_tiles(queries, WORD), tiling.block_kv), jnp.int32),
        dq=dq if tiling.fuses_dq else None,
        exchange=exchange if tiling.halves_queries else None,
        staging=None if tiling.halves_queries else kv_tile,
    )


def launch(
    name: str,
    consume: Callable[..., Index],
    inputs: BackwardInputs,
    tiling: KvStationaryTiling,
    scheduler: TileScheduler,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
) -> tuple[Array, ...]:
    """Launches the kernel. Each work tile runs `count = consume(warpgroup, work, count, *outputs)`."""

    def consumer(
        warpgroup: Index, inputs: BackwardInputs, outputs: list[Ref], smem: _KvStationarySmem
    ) -> None:
        def wait_for_work() -> Index:
            plgpu.barrier_wait(smem.work_ready)
            return ptx.uniform(smem.work_index[0])

        def body(state: tuple[Index, Index]) -> tuple[Index, Index]:
            work = KvWorkTile(scheduler, inputs, smem, state[0])
            count = consume(warpgroup, work, ptx.uniform(state[1]), *outputs)
            return wait_for_work(), count

        plgpu.barrier_arrive(smem.kv_empty)  # This stands for the work tile before the first.
        lax.while_loop(lambda state: state[0] < scheduler.work_tiles, body, (wait_for_work(), jnp.int32(0)))

    keys = inputs.k.arrays[0]
    return warp_specialization.launch(
        name,
        functools.partial(_producer, scheduler, jax.new_ref(jnp.zeros(1, jnp.int32))),
        consumer,
        consumers=_CONSUMERS,
        producer_registers=24,
        ctas=1 if interpreting() else scheduler.ctas,  # The interpreter would flag the counter as a race.
        inputs=inputs,
        outputs=outputs,
        smem=_allocate(tiling, keys.shape[3], keys.dtype),
    )
