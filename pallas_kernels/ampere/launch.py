"""The launch, with one CTA for each query block or key block, and a CTA's cursor in its tile list."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.ampere.copies import ByCpAsync, ByTma
from pallas_kernels.gpu.launch import launch_kernel
from pallas_kernels.gpu.ptx import Accumulator
from pallas_kernels.gpu.tile_lists import KernelTables, TileList, apply_mask, load_mask_words
from pallas_kernels.operands import Index
from pallas_kernels.private_jax import interpreting


class Chip(NamedTuple):
    """The features in which the supported GPUs differ."""

    tma: bool
    large_smem: bool  # A CTA may have 163 KiB of shared memory or more, and not just 99.


class CtaCoord(NamedTuple):
    sample: Index
    head: Index
    block: Index


class TileCursor:
    """One block's tile list, read a step at a time."""

    def __init__(self, tables: KernelTables, coord: CtaCoord) -> None:
        self._tiles = TileList(tables, *coord)
        # A block with no active tile takes one step under the empty mask, so mainloops need no special case.
        self.steps = jnp.maximum(self._tiles.steps(), 1)
        self._unmasked_steps = self._tiles.unmasked_steps()

    def tile(self, step: Index | int) -> Index:
        """Returns the tile of a step. Past the end, it returns the last step's."""
        return self._tiles.tile(jnp.minimum(step, self.steps - 1))

    def apply_mask(self, step: Index, scores: Accumulator) -> Accumulator:
        """Sets the masked scores to -inf. A step over a full tile loads no mask."""

        def partial(scores: Accumulator) -> Accumulator:
            return apply_mask(scores, load_mask_words(self._tiles.partial_mask(step)))

        return lax.cond(step < self._unmasked_steps, lambda scores: scores, partial, scores)


def launch(
    name: str,
    body: Callable[..., None],
    chip: Chip,
    *,
    warpgroups: int,
    batch: int,
    heads: int,
    inputs: Any,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    smem: Any,
    arrivals: tuple[int, ...],
) -> tuple[Array, ...]:
    """Calls `body(coord, copies, inputs, outputs, smem, barriers)` in a CTA for each block of each head.

    CTAs start head by head, so that those running together share the streamed arrays in L2. `arrivals` has
    the arrival count of each TMA barrier.
    """
    blocks = inputs.tables.order.shape[1]

    def kernel(inputs: Any, *refs: Any) -> None:
        *outputs, (smem, barriers, stand_ins) = refs
        cta = lax.axis_index("cta")
        sample, head = lax.div(cta, heads * blocks), lax.rem(lax.div(cta, blocks), heads)
        coord = CtaCoord(sample, head, inputs.tables.block_by_rank(sample, lax.rem(cta, blocks)))
        copies = (ByTma if chip.tma else ByCpAsync)(sample, warpgroups, *stand_ins)
        body(coord, copies, inputs, outputs, smem, barriers)

    barriers = [plgpu.Barrier(num_arrivals=count) if chip.tma else None for count in arrivals]
    stand_ins = [plgpu.Barrier(num_arrivals=count) if interpreting() else None for count in (warpgroups, 1)]
    return launch_kernel(
        name,
        kernel,
        ctas=batch * heads * blocks,
        warpgroups=warpgroups,
        inputs=inputs,
        outputs=outputs,
        smem=(smem, barriers, stand_ins),
    )
