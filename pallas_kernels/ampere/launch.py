"""Launching one block for each row of tiles, and what it visits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.ampere.matmul import Product
from pallas_kernels.ampere.memory import ByCpAsync, ByTma
from pallas_kernels.gpu.launch import run_blocks
from pallas_kernels.gpu.schedule import Schedule, Visits, hide, read_words
from pallas_kernels.operands import Index
from pallas_kernels.private_jax import interpreting


class Chip(NamedTuple):
    """What differs between the GPUs."""

    tma: bool
    roomy: bool  # a block may have 163 KiB of shared memory or more, and not just 99


class Place(NamedTuple):
    sample: Index
    head: Index
    row: Index  # of tiles


class Route:
    """The steps of one row of a schedule."""

    def __init__(self, schedule: Schedule, place: Place) -> None:
        self._visits = Visits(schedule, *place)
        # A row with nothing to visit takes one step over an empty pattern, so pipelines have no special case.
        self.steps = jnp.maximum(self._visits.steps(), 1)
        self._full_steps = self._visits.full_steps()

    def tile(self, step: Index | int) -> Index:
        """The tile of a step, or of the last one."""
        return self._visits.tile(jnp.minimum(step, self.steps - 1))

    def masked(self, step: Index, scores: Product) -> Product:
        """Hidden pairs at -inf. Steps over full tiles read no pattern."""

        def partial(scores: Product) -> Product:
            return hide(scores, read_words(self._visits.pattern(step)))

        return lax.cond(step < self._full_steps, lambda scores: scores, partial, scores)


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
    tiles: Any,
    arrivals: tuple[int, ...],
) -> tuple[Array, ...]:
    """Calls `body(place, copies, inputs, outputs, tiles, barriers)` for each row of `inputs.schedule`.

    Blocks start head by head, so that those running together share the streamed arrays in L2.
    """
    rows = inputs.schedule.longest_first.shape[1]

    def kernel(inputs: Any, *refs: Any) -> None:
        *outputs, (tiles, barriers, stand_ins) = refs
        block = lax.axis_index("block")
        sample, head = lax.div(block, heads * rows), lax.rem(lax.div(block, rows), heads)
        place = Place(sample, head, inputs.schedule.row(sample, lax.rem(block, rows)))
        copies = (ByTma if chip.tma else ByCpAsync)(sample, warpgroups, *stand_ins)
        body(place, copies, inputs, outputs, tiles, barriers)

    barriers = [plgpu.Barrier(num_arrivals=count) if chip.tma else None for count in arrivals]
    stand_ins = [plgpu.Barrier(num_arrivals=count) if interpreting() else None for count in (warpgroups, 1)]
    return run_blocks(
        name,
        kernel,
        blocks=batch * heads * rows,
        warpgroups=warpgroups,
        inputs=inputs,
        outputs=outputs,
        scratch=(tiles, barriers, stand_ins),
    )
