"""Copies of tiles between global and shared memory, by `cp.async`, or by TMA on the chips where it pays.

Both read zeros in place of padding and of rows past an array's end, and write nothing past its end. The whole
CTA takes part in starting each copy and in waiting for it.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxtyping import Array, Float

from pallas_kernels.ampere import lanes, mma
from pallas_kernels.ampere.lanes import CHUNK_BYTES, ROW_BYTES, WARPGROUP, PerThread
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.smem import SLAB, zeroed_tail_tile
from pallas_kernels.operands import Index, RealRows
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles

_P_WRITTEN = 4  # This named barrier is free: Pallas uses 0, and one for each warpgroup.
# Each moves 16 bytes between `near`, in shared memory, and `far`, in global memory.
_FETCH = "cp.async.cg.shared.global.L2::128B [{near}], [far], 16, past"
_STORE = "ld.shared.v4.b32 {{x0,x1,x2,x3}}, [{near}]; @!past st.global.v4.b32 [far], {{x0,x1,x2,x3}}"


class CopySource(NamedTuple):
    """An array that is read in tiles. Its padding may hold NaN, which a P of zero does not stop."""

    array: Float[Array, "batch rows heads dim"]
    real_rows: RealRows
    tail: Float[Array, "batch block heads dim"] | None = None  # TMA reads this `zeroed_tail_tile`.

    @classmethod
    def of(
        cls, array: Float[Array, "batch rows heads dim"], real_rows: RealRows, block: int, tma: bool
    ) -> "CopySource":
        if real_rows is None:
            return cls(array, None)
        real_rows = jnp.clip(jnp.broadcast_to(real_rows, array.shape[:1]), 0, array.shape[1])
        return cls(array, real_rows, zeroed_tail_tile(array, real_rows, block) if tma else None)


class Copies(abc.ABC):
    """A CTA's copies from and to one sample, and the barriers between its warps."""

    def __init__(self, sample: Index, warpgroups: int, sync_barrier: Ref, p_written: Ref) -> None:
        self._sample, self._warpgroups = sample, warpgroups
        # The interpreter has no named barriers, so these stand in for them.
        self._sync_barrier, self._p_written = sync_barrier, p_written

    @abc.abstractmethod
    def _fetch(
        self, source: CopySource, end: Index, head: Index, tile: Index, into: Ref, barrier: Ref
    ) -> None:
        """Starts copying a tile, with zeros from row `end` on."""

    @abc.abstractmethod
    def fetch_floats(self, floats: Ref, into: Ref, barrier: Ref) -> None:
        """Starts copying a short vector of float32."""

    @abc.abstractmethod
    def wait(self, barrier: Ref) -> None:
        """Waits for the barrier's copies, and then for every warp."""

    @abc.abstractmethod
    def store_tile(self, staging: Ref, array: Ref, head: Index, tile: Index) -> None:
        """Copies a tile that the CTA has written from shared memory to global memory."""

    def sync(self) -> None:
        """Waits for every warp of the CTA.

        The warpgroups may arrive from different branches, for which PTX defines `barrier` but not `bar`.
        """
        if interpreting():
            plgpu.barrier_arrive(self._sync_barrier)
            plgpu.barrier_wait(self._sync_barrier)
        else:
            ptx.inlined(lambda: lanes.run(["barrier.sync 0"]))

    def signal_p_written(self) -> None:
        """Lets the other warpgroup past `wait_for_p`, without waiting for it."""
        if interpreting():
            plgpu.barrier_arrive(self._p_written)
        else:
            ptx.inlined(lambda: lanes.run([f"barrier.arrive {_P_WRITTEN}, {2 * WARPGROUP}"]))

    def wait_for_p(self) -> None:
        if interpreting():
            plgpu.barrier_wait(self._p_written)
        else:
            ptx.inlined(lambda: lanes.run([f"barrier.sync {_P_WRITTEN}, {2 * WARPGROUP}"]))

    def store(self, values: Array, staging: Ref, array: Ref, head: Index, tile: Index) -> None:
        """Stores registers to global memory, staged through a tile that is no longer needed."""
        self.sync()
        mma.write_tile(staging, values)
        self.store_tile(staging, array, head, tile)

    def reader(self, *sources: CopySource) -> Callable[[Index, Index, Ref, Ref], None]:
        """Returns `fetch(head, tile, into, barrier)`, which numbers tiles through all the `sources`."""
        # The lengths are read once here, or the mainloop would wait for them in every step.
        ends = [
            jnp.int32(x.array.shape[1]) if x.real_rows is None else x.real_rows[self._sample] for x in sources
        ]
        return functools.partial(self._fetch_joined, list(zip(sources, ends, strict=True)))

    def _fetch_joined(
        self, sources: Sequence[tuple[CopySource, Index]], head: Index, tile: Index, into: Ref, barrier: Ref
    ) -> None:
        (first, end), *others = sources
        fetch_first = functools.partial(self._fetch, first, end, head, tile, into, barrier)
        if not others:
            return fetch_first()
        tiles = count_tiles(first.array.shape[1], into.shape[1])
        return lax.cond(
            tile < tiles, fetch_first, lambda: self._fetch_joined(others, head, tile - tiles, into, barrier)
        )


class ByCpAsync(Copies):
    """Copies in which each thread moves chunks of 16 bytes. A wait is for all copies, with no mbarrier."""

    def _for_each_chunk(
        self, instruction: str, array: Ref, end: Index, head: Index, tile: Index, shared: Ref
    ) -> None:
        """Runs `instruction` for each of the thread's chunks, with `past` set if its row is from `end` on."""
        (_, length, heads, dim), (slabs, rows, _) = array.shape, shared.shape
        rows_at_once = self._warpgroups * WARPGROUP * CHUNK_BYTES // ROW_BYTES

        def emit(
            array: ir.Value,
            shared: ir.Value,
            sample: PerThread,
            head: PerThread,
            first_row: PerThread,
            rows_left: PerThread,
        ) -> None:
            row, chunk = lanes.thread() // 8, lanes.thread() % 8
            start = (
                (lanes.to_uint64(sample) * length + lanes.to_uint64(first_row) + lanes.to_uint64(row)) * heads
                + lanes.to_uint64(head)
            ) * (2 * dim)
            lines = [
                ".reg .pred past; .reg .b32 x<4>; .reg .b32 left; .reg .b64 far",
                "sub.s32 left, $2, $3",
            ]
            for row_offset, slab in itertools.product(range(0, rows, rows_at_once), range(slabs)):
                lines += [
                    f"setp.le.s32 past, left, {row_offset}",
                    f"add.s64 far, $1, {(row_offset * heads * dim + slab * SLAB) * 2}",
                    instruction.format(near=f"$0+{(slab * rows + row_offset) * ROW_BYTES}"),
                ]
            far = lanes.address(array) + start + lanes.to_uint64(chunk * CHUNK_BYTES)
            lanes.run(lines, [lanes.swizzled(shared, row, chunk), far, rows_left, row])

        coord = self._sample, head, tile * rows, end - tile * rows
        ptx.inlined(emit, array, shared, *coord, read_only=array if instruction is _FETCH else None)

    def _fetch(
        self, source: CopySource, end: Index, head: Index, tile: Index, into: Ref, barrier: Ref
    ) -> None:
        self._for_each_chunk(_FETCH, source.array, end, head, tile, into)

    def fetch_floats(self, floats: Ref, into: Ref, barrier: Ref) -> None:
        chunks = into.shape[0] * 4 // CHUNK_BYTES

        def emit(floats: ir.Value, into: ir.Value) -> None:
            offset = lanes.thread() * CHUNK_BYTES
            lines = [
                f".reg .pred p; setp.lt.u32 p, $2, {chunks}",
                "@p cp.async.cg.shared.global [$0], [$1], 16",
            ]
            lanes.run(
                lines,
                [
                    lanes.address(into) + offset,
                    lanes.address(floats) + lanes.to_uint64(offset),
                    lanes.thread(),
                ],
            )

        ptx.inlined(emit, floats, into, read_only=floats)

    def wait(self, barrier: Ref) -> None:
        ptx.inlined(lambda: lanes.run(["cp.async.wait_all"]))
        self.sync()

    def store_tile(self, staging: Ref, array: Ref, head: Index, tile: Index) -> None:
        self.sync()
        self._for_each_chunk(_STORE, array, jnp.int32(array.shape[1]), head, tile, staging)


class ByTma(Copies):
    """Copies that the first warpgroup issues to TMA. A barrier gets one arrival for each slab."""

    def sync(self) -> None:
        """Also orders the threads' reads and writes of shared memory before the TMA copies that follow."""
        ptx.fence_proxy_async()
        super().sync()

    def _in_first_warpgroup(self, action: Callable[[], None]) -> None:
        pl.when(self._warpgroups == 1 or lax.axis_index("warpgroup") == 0)(action)

    def _slab(self, array: Ref, head: Index, row: Index | int, tile: Ref, slab: int) -> Ref:
        return array.at[self._sample, pl.ds(row, tile.shape[1]), head, pl.ds(slab * SLAB, SLAB)]

    def _fetch(
        self, source: CopySource, end: Index, head: Index, tile: Index, into: Ref, barrier: Ref
    ) -> None:
        def copy(array: Ref, row: Index | int) -> None:
            for slab in range(into.shape[0]):
                plgpu.copy_gmem_to_smem(self._slab(array, head, row, into, slab), into.at[slab], barrier)

        rows = into.shape[1]
        whole, tail = (
            functools.partial(copy, source.array, tile * rows),
            functools.partial(copy, source.tail, 0),
        )
        self._in_first_warpgroup(
            whole if source.tail is None else lambda: lax.cond((tile + 1) * rows <= end, whole, tail)
        )

    def fetch_floats(self, floats: Ref, into: Ref, barrier: Ref) -> None:
        self._in_first_warpgroup(lambda: plgpu.copy_gmem_to_smem(floats, into, barrier))

    def wait(self, barrier: Ref) -> None:
        plgpu.barrier_wait(barrier)
        self.sync()

    def store_tile(self, staging: Ref, array: Ref, head: Index, tile: Index) -> None:
        self.sync()

        @self._in_first_warpgroup
        def _() -> None:
            for slab in range(staging.shape[0]):
                plgpu.copy_smem_to_gmem(
                    staging.at[slab], self._slab(array, head, tile * staging.shape[1], staging, slab)
                )
            plgpu.wait_smem_to_gmem(0)
