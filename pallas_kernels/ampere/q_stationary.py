"""The mainloop of the forward and dq kernels: a CTA keeps one query block, and streams K and V past it.

K and V have one tile of shared memory each, and one is loaded during the other's matmul.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32

from pallas_kernels.ampere.copies import Copies, CopySource
from pallas_kernels.ampere.launch import Chip, CtaCoord, TileCursor, launch
from pallas_kernels.gpu.logits import LogitRule, Logits
from pallas_kernels.gpu.ptx import Accumulator, Ref
from pallas_kernels.gpu.smem import SLAB, smem_tiles
from pallas_kernels.gpu.tile_lists import KernelTables
from pallas_kernels.operands import Index, Operands, Queries, TileSource
from pallas_kernels.tables import join_keys


class _MmaInputs(NamedTuple):
    resident: tuple[CopySource, ...]
    k: tuple[CopySource, ...]
    v: tuple[CopySource, ...]
    scale: Float32[Array, " batch"]
    tables: KernelTables
    extra: Any


class QStationaryCta:
    """One CTA's coordinates, shared memory and tile list. `resident` holds Q, and in the dq kernel dO."""

    def __init__(
        self,
        coord: CtaCoord,
        copies: Copies,
        inputs: _MmaInputs,
        smem: Any,
        barriers: list[Ref],
        soft_cap: float | None,
    ) -> None:
        self._copies, self._inputs, self._barriers = copies, inputs, barriers
        self.resident, self.k, self.v = smem
        self.sample, self.head, self.block = coord
        self.scale = inputs.scale[self.sample]
        self.cursor, self._rule = TileCursor(inputs.tables, coord), LogitRule(self.scale, soft_cap)

    def logits(self, step: Index, scores: Accumulator) -> Logits:
        return self._rule(scores, functools.partial(self.cursor.apply_mask, step))

    def mainloop(
        self, first: Callable[[], Accumulator], then: Callable[..., Any], carry: Any, *, v_first: bool = False
    ) -> Any:
        """Folds `then(step, first(), carry)` over the tiles.

        `first` reads K and `then` reads V, or with `v_first` the other way round.
        """
        copies, inputs, cursor = self._copies, self._inputs, self.cursor
        resident_barrier, streamed_barrier = self._barriers
        kv_head = lax.div(self.head, inputs.resident[0].array.shape[2] // inputs.k[0].array.shape[2])
        order = [(copies.reader(*inputs.k), self.k), (copies.reader(*inputs.v), self.v)]
        (fetch_early, early), (fetch_late, late) = order[::-1] if v_first else order

        def step(index: Index, state: tuple[Index, Any]) -> tuple[Index, Any]:
            tile, carry = state
            next_tile = cursor.tile(index + 1)
            copies.wait(streamed_barrier)
            fetch_late(kv_head, tile, late, streamed_barrier)
            acc = first()
            copies.wait(streamed_barrier)
            pl.when(index + 1 < cursor.steps)(
                lambda: fetch_early(kv_head, next_tile, early, streamed_barrier)
            )
            return next_tile, then(index, acc, carry)

        for source, into in zip(inputs.resident, self.resident, strict=True):
            copies.reader(source)(self.head, self.block, into, resident_barrier)
        tile = cursor.tile(0)
        fetch_early(kv_head, tile, early, streamed_barrier)
        copies.wait(resident_barrier)
        return lax.fori_loop(0, cursor.steps, step, (tile, carry))[1]

    def store(self, values: Accumulator, array: Ref) -> None:
        self._copies.store(values, self.resident[0], array, self.head, self.block)


def run(
    name: str,
    body: Callable[..., None],
    operands: Operands,
    tiles: TileSource,
    chip: Chip,
    *,
    block_q: int,
    block_kv: int,
    resident: tuple[Queries, ...],
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    extra: tuple[Any, ...] = (),
) -> tuple[Array, ...]:
    """Launches a kernel that calls `body(cta, *extra, *outputs)` in each CTA."""
    batch, _, heads, dim = operands.q.shape
    k, v = (
        tuple(CopySource.of(*pair, block_kv, chip.tma) for pair in zip(arrays, operands.kv_rows, strict=True))
        for arrays in (operands.k, operands.v)
    )
    queries = tuple(CopySource.of(x, operands.q_rows, block_q, chip.tma) for x in resident)
    tables = KernelTables.of(join_keys(tiles(block_q, block_kv)))
    q_tile, kv_tile = (smem_tiles(rows=n, columns=dim, dtype=operands.q.dtype) for n in (block_q, block_kv))

    def kernel(
        coord: CtaCoord,
        copies: Copies,
        inputs: _MmaInputs,
        outputs: list[Ref],
        smem: Any,
        barriers: list[Ref],
    ) -> None:
        body(
            QStationaryCta(coord, copies, inputs, smem, barriers, operands.soft_cap), *inputs.extra, *outputs
        )

    return launch(
        name,
        kernel,
        chip,
        warpgroups=1,
        batch=batch,
        heads=heads,
        inputs=_MmaInputs(queries, k, v, operands.scale, tables, extra),
        outputs=outputs,
        smem=([q_tile] * len(resident), kv_tile, kv_tile),
        arrivals=(len(resident) * dim // SLAB, dim // SLAB),
    )
