"""The tables as the kernels read them, and the launch of one block for each row of tiles."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels.bits import WORD, namespace
from pallas_kernels.hopper.matmul import GROUP_ROWS, PER_ROW, TILE, Product, along_rows
from pallas_kernels.hopper.memory import Index
from pallas_kernels.tables import TileLists, TileMap, list_tiles

LOG2_E = math.log2(math.e)
# Registers for each thread of (a compute warpgroup, the loader), by the number of compute warpgroups.
# Together they use all that a block is launched with.
_REGISTERS = {2: (240, 24), 3: (160, 32)}


def _shared(table: Any, *indices: Index) -> tuple[Any, ...]:
    """Indices into a table's leading axes, of which those of length 1 are shared."""
    return tuple(index if size > 1 else 0 for index, size in zip(indices, table.shape, strict=False))


class Schedule(NamedTuple):
    lists: TileLists  # with patterns as int32 [batch, slots, words, rows], so that a word's rows adjoin
    longest_first: Int32[Array, "batch rows"]

    @classmethod
    def of(cls, tiles: TileMap, tiles_per_step: int = 1) -> "Schedule":
        lists = list_tiles(tiles, tiles_per_step)
        xp = namespace(lists.live)
        longest_first = xp.argsort(-lists.live.sum(1), axis=1, stable=True).astype(xp.int32)
        lists = lists._replace(patterns=lists.patterns.swapaxes(2, 3).view(xp.int32))
        return jax.tree.map(jnp.asarray, cls(lists, longest_first))

    def block(self) -> tuple[Index, Index, Index]:
        """The running block's (sample, head, row of tiles)."""
        sample, head, rank = (lax.axis_index(name) for name in ("sample", "head", "rank"))
        return sample, head, self.longest_first[*_shared(self.longest_first, sample), rank]


class Visits:
    """One row of a schedule inside a kernel, taken `per_step` tiles at a time."""

    def __init__(self, schedule: Schedule, sample: Index, head: Index, row: Index, per_step: int = 1) -> None:
        self._lists, self._sample, self._per_step = schedule.lists, sample, per_step
        self._row = (*_shared(self._lists.live, sample, head), row)
        # A row with nothing to visit takes one step over an empty pattern, so pipelines have no special case.
        self.steps = jnp.maximum(lax.div(self._lists.live[self._row] + (per_step - 1), per_step), 1)
        self._full_steps = lax.div(self._lists.full[self._row], per_step)

    def tile(self, step: Index, part: Index | int = 0) -> Index:
        return self._lists.tiles[*self._row, step * self._per_step + part]

    def _hide(self, step: Index, group: Index, scores: Product) -> Product:
        patterns = self._lists.patterns.at[_shared(self._lists.patterns, self._sample)]
        rows = pl.ds(pl.multiple_of(group * GROUP_ROWS, GROUP_ROWS), GROUP_ROWS)
        column = plgpu.broadcasted_iota(jnp.int32, (GROUP_ROWS, WORD), 1, layout=TILE)
        # Only these bits of a column number differ between threads. Shifting by them first leaves each
        # register a constant to test, and no table of 32 masks to keep alive through the main loop.
        by_thread = 0b110
        allowed = []
        for part in range(self._per_step):
            slot = self._lists.slots[*self._row, step * self._per_step + part]
            for index in range(patterns.shape[1]):
                word = along_rows(
                    plgpu.load(patterns.at[slot, index, rows], layout=PER_ROW, optimized=False), WORD
                )
                allowed.append((word >> (column & by_thread)) & (1 << (column & (WORD - 1 - by_thread))))
        return jnp.where(jnp.concatenate(allowed, axis=1) != 0, scores, -jnp.inf)

    def masked(self, step: Index, group: Index, scores: Product, then: Callable[[Product], Any]) -> Any:
        """`then(scores)`, with hidden pairs at -inf. Steps over full tiles read no pattern.

        `then` is inside both branches because ptxas moves a later wait for a product above any
        arithmetic in its own basic block, which would undo the overlap of the two.
        """

        def pinned(scores: Product) -> Any:
            return lax.optimization_barrier(then(scores))

        return lax.cond(step < self._full_steps, pinned, lambda x: pinned(self._hide(step, group, x)), scores)


def launch(
    name: str,
    load: Callable[..., None],
    compute: Callable[..., None],
    *,
    groups: int,
    grid: tuple[int, int, int],
    inputs: Any,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    scratch: Any,
) -> tuple[Array, ...]:
    """Runs blocks of one loading and `groups` computing warpgroups.

    They call `load(inputs, scratch)` and `compute(group, inputs, outputs, scratch)`.
    Blocks start head by head, so that those running together share their keys in L2.
    """
    compute_registers, load_registers = _REGISTERS[groups]

    def kernel(inputs: Any, *refs: Any) -> None:
        *outputs, scratch = refs
        group = lax.axis_index("group")

        @pl.when(group == groups)
        def _load() -> None:
            plgpu.set_max_registers(load_registers, action="decrease")
            load(inputs, scratch)

        @pl.when(group < groups)
        def _compute() -> None:
            plgpu.set_max_registers(compute_registers, action="increase")
            compute(group, inputs, outputs, scratch)
            plgpu.wait_smem_to_gmem(0)

    call = plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=[scratch],
        grid=grid,
        grid_names=("sample", "head", "rank"),
        num_threads=groups + 1,
        thread_name="group",
        kernel_name=name,
        # The kernels order all their shared-memory traffic with barriers of their own.
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )
    with jax.enable_x64(False):  # Python integers in the kernels are 32-bit indices
        return call(inputs)
