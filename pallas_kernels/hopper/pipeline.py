"""A multi-stage pipeline of tiles from the producer to the consumers, like CUTLASS's `PipelineTmaAsync`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.smem import smem_tiles
from pallas_kernels.operands import Index


class Pipeline(NamedTuple):
    """Each stage has a buffer for one tile, and two mbarriers.

    `count` is a tile's sequence number since the kernel began, across work tiles.
    That tile goes through stage `count % stages`.
    """

    buffers: Ref  # Its shape is [stages, slabs, rows, a slab's columns].
    full: Ref
    empty: Ref

    @classmethod
    def allocate(
        cls, stages: int, rows: int, columns: int, dtype: Any, *, loads: int, consumers: int
    ) -> "Pipeline":
        """Describes its memory. A stage is full after `loads` arrivals, and empty after `consumers`.

        With no consumers the producer reads the stages itself, and so has nobody to wait for.
        """
        return cls(
            smem_tiles(stages, rows=rows, columns=columns, dtype=dtype),
            *(plgpu.Barrier(num_arrivals=n, num_barriers=stages) if n else None for n in (loads, consumers)),
        )

    @property
    def stages(self) -> int:
        return self.buffers.shape[0]

    def stage(self, count: Index) -> Index:
        # For unsigned integers, the remainder by a power of two is one instruction.
        return lax.rem(count.astype(jnp.uint32), jnp.uint32(self.stages)).astype(jnp.int32)

    def tile(self, count: Index) -> Ref:
        return self.buffers.at[self.stage(count)]

    def producer_acquire(self, count: Index) -> tuple[Ref, Ref, Callable[[], None]]:
        """Returns the stage's tile, its full barrier, and a function that waits until the stage is empty.

        The producer calls that as late as it can, so that it computes its addresses before it waits.
        """

        def wait_until_empty() -> None:
            if self.empty is not None:
                pl.when(count >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[self.stage(count)]))

        return self.tile(count), self.full.at[self.stage(count)], wait_until_empty

    def consumer_wait(self, count: Index) -> Ref:
        """Waits until the stage is full, and returns its tile."""
        plgpu.barrier_wait(self.full.at[self.stage(count)])
        return self.tile(count)

    def consumer_release(self, count: Index) -> None:
        plgpu.barrier_arrive(self.empty.at[self.stage(count)])
