"""What the forward and the dq pass share: a block keeps a tile of queries, and keys stream past it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.hopper import memory
from pallas_kernels.hopper.matmul import GROUP_ROWS, SLAB, Ref
from pallas_kernels.hopper.memory import Index, Ring, Source
from pallas_kernels.hopper.schedule import Schedule, Visits, launch
from pallas_kernels.operands import Operands, Queries, TileSource
from pallas_kernels.tables import join_keys


class Tiling(NamedTuple):
    groups: int  # compute warpgroups, each with 64 queries
    block_kv: int  # keys in a tile of the table
    per_step: int  # tiles, from anywhere, that are gathered into one product

    @property
    def block_q(self) -> int:
        return self.groups * GROUP_ROWS

    @property
    def step_keys(self) -> int:
        return self.block_kv * self.per_step

    def schedule(self, tiles: TileSource) -> Schedule:
        return Schedule.of(join_keys(tiles(self.block_q, self.block_kv)), self.per_step)


class _Inputs(NamedTuple):
    resident: tuple[Source, ...]
    k: tuple[Source, ...]
    v: tuple[Source, ...]
    scale: Float32[Array, " batch"]
    schedule: Schedule
    extra: Any


class _Scratch(NamedTuple):
    resident: Ref  # [groups, arrays, slabs, 64, 64]
    resident_loaded: Ref  # [groups]
    k: Ring
    v: Ring


class Group(NamedTuple):
    """What one compute warpgroup works with."""

    number: Index
    sample: Index
    head: Index
    first_row: Index
    scale: Float32[Array, ""]
    resident: tuple[Ref, ...]  # its 64 rows of each resident array, loaded
    k: Ring
    v: Ring
    visits: Visits

    def own_rows(self, per_query: Ref) -> Ref:
        """Its part of a [batch, heads, padded rows] array."""
        return per_query.at[self.sample, self.head, pl.ds(self.first_row, GROUP_ROWS)]

    def store(self, values: Float32[Array, "64 dim"], array: Ref) -> None:
        memory.store(values, self.resident[0], array, self.sample, self.head, self.first_row)


def run(
    name: str,
    sweep: Callable[..., None],
    operands: Operands,
    tiles: TileSource,
    tiling: Tiling,
    *,
    resident: tuple[Queries, ...],
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    extra: tuple[Any, ...] = (),
    keys_ahead: int = 0,
) -> tuple[Array, ...]:
    """Calls `sweep(group, *extra, *outputs)` in each compute warpgroup.

    K is loaded `keys_ahead` steps before V, which must match the order in which `sweep` frees them.
    """
    batch, _, heads, dim = operands.q.shape
    slabs, dtype = dim // SLAB, operands.q.dtype

    def load(inputs: _Inputs, scratch: _Scratch) -> None:
        sample, head, row = inputs.schedule.block()
        visits = Visits(inputs.schedule, sample, head, row, tiling.per_step)
        kv_head = lax.div(head, heads // operands.k[0].shape[2])

        def fill(sources: tuple[Source, ...], ring: Ring, step: Index) -> None:
            tiles = [visits.tile(step, part) for part in range(tiling.per_step)]
            whole, barrier = ring.claim(step)
            for part, tile in enumerate(tiles):
                into = whole.at[:, pl.ds(part * tiling.block_kv, tiling.block_kv)]
                memory.load_joined(sources, sample, kv_head, tile, into, barrier)

        @pl.loop(0, visits.steps + keys_ahead)
        def _(step: Index) -> None:
            pl.when(step < visits.steps)(lambda: fill(inputs.k, scratch.k, step))
            pl.when(step >= keys_ahead)(lambda: fill(inputs.v, scratch.v, step - keys_ahead))

    def compute(index: Index, inputs: _Inputs, outputs: list[Ref], scratch: _Scratch) -> None:
        sample, head, row = inputs.schedule.block()
        tile, loaded = row * tiling.groups + index, scratch.resident_loaded.at[index]
        own = tuple(scratch.resident.at[index, i] for i in range(len(resident)))
        for source, into in zip(inputs.resident, own, strict=True):
            source.load(sample, head, tile, into, loaded)
        visits = Visits(inputs.schedule, sample, head, row, tiling.per_step)
        group = Group(
            index, sample, head, tile * GROUP_ROWS, inputs.scale[sample], own, scratch.k, scratch.v, visits
        )
        plgpu.barrier_wait(loaded)
        sweep(group, *inputs.extra, *outputs)

    k, v = (
        tuple(Source.of(*pair, tiling.block_kv) for pair in zip(arrays, operands.kv_rows, strict=True))
        for arrays in (operands.k, operands.v)
    )
    queries = tuple(Source.of(x, operands.q_rows, GROUP_ROWS) for x in resident)
    schedule = tiling.schedule(tiles)
    ring = Ring.type(tiling.step_keys, operands.q, copies=slabs * tiling.per_step, readers=tiling.groups)
    scratch = _Scratch(
        memory.tile_type(tiling.groups, len(resident), rows=GROUP_ROWS, columns=dim, dtype=dtype),
        plgpu.Barrier(num_arrivals=slabs * len(resident), num_barriers=tiling.groups),
        ring,
        ring,
    )
    return launch(
        name,
        load,
        compute,
        groups=tiling.groups,
        grid=(batch, heads, schedule.longest_first.shape[1]),
        inputs=_Inputs(queries, k, v, operands.scale, schedule, extra),
        outputs=outputs,
        scratch=scratch,
    )
