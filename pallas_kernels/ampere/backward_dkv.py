"""The backward pass: a block keeps a tile of keys, and queries stream past it.

Its two warpgroups take different products of the same keys. One computes the scores, P and dv, and the
other dP, dS and dk. Each warp then holds 32 keys where an even split would give it 16, so that a block reads
a third less from shared memory, which is what limits this pass. All are computed transposed, so P and dS
feed dv and dk straight from registers.

P crosses over in a tile, where dS then replaces it for the fifth product, dq. The warpgroups share that one,
and add it to a float32 sum in global memory. It is taken a step late, by one before its other work and by
the other after, so that one's arithmetic hides under the other's products.

Per thread, at head dim 128: 128 registers of dv or dk, and 64 of scores or dP.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.ampere import mma
from pallas_kernels.ampere.copies import Copies, CopySource
from pallas_kernels.ampere.launch import Chip, CtaCoord, TileCursor, launch
from pallas_kernels.gpu.ptx import PER_COLUMN, Accumulator, Ref
from pallas_kernels.gpu.row_stats import LOG2_E
from pallas_kernels.gpu.smem import SLAB, smem_tiles
from pallas_kernels.gpu.tile_lists import KernelTables
from pallas_kernels.operands import Index, Keys

BLOCK_Q = 64  # one slab of P, and as many scores as the registers hold


class MmaTiling(NamedTuple):
    block_kv: int
    stages: int  # of Q, dO and dS


def choose_tiling(chip: Chip, sparse_blocks: tuple[int, int] | None) -> MmaTiling:
    """`sparse_blocks` is the size of a mask's own blocks, if it keeps scattered ones."""
    if not chip.large_smem:
        return MmaTiling(64, stages=1)  # 73 KiB at head dim 128; a second stage or more keys would pass 99
    # 161 KiB with 128 keys, which halve the atomic sums, but would visit most pairs of smaller blocks.
    return MmaTiling(64 if sparse_blocks and sparse_blocks[1] % 128 else 128, stages=2)


def log2_gain(dtype: Any) -> int:
    """P, and so every sum, is made larger by this power of two.

    P crosses over as float16, since a second rounding to bfloat16 would double dq's worst errors. The gain
    keeps weights down to 4e-9 in float16's normal range. A float16 dS has no room for it.
    """
    return 14 if dtype == jnp.bfloat16 else 0


class MmaBackwardInputs(NamedTuple):
    q: CopySource
    dout: CopySource
    # What each query of a tile adds to its scaled scores (base 2, with the gain), and then to its dP.
    stats: Float32[Array, "batch heads q_tiles 128"]
    k: CopySource
    v: CopySource
    scale: Float32[Array, " batch"]
    tables: KernelTables


class _Stage(NamedTuple):
    q: Ref
    dout: Ref
    stats: Ref
    ds: Ref  # [1, keys, queries]; it holds P first


class _DkvSmem(NamedTuple):
    k: Ref
    v: Ref
    stages: _Stage  # each with a leading axis


class _DkvCta:
    def __init__(
        self,
        dq_accum: Ref | None,
        coord: CtaCoord,
        copies: Copies,
        inputs: MmaBackwardInputs,
        tiles: _DkvSmem,
        arrived: Ref,
    ) -> None:
        self.dq_accum, self.copies, self.inputs = dq_accum, copies, inputs
        self.tiles, self.arrived = tiles, arrived
        self.sample, self.kv_head, self.block = coord
        self.scale = inputs.scale[self.sample]
        self.stages, _, self.keys, _ = tiles.stages.ds.shape
        self.fetch_q, self.fetch_dout = copies.reader(inputs.q), copies.reader(inputs.dout)

    def stage(self, step: Index | int) -> _Stage:
        return _Stage(*(ref.at[step & (self.stages - 1)] for ref in self.tiles.stages))

    def fetch(self, head: Index, step: Index | int, tile: Index) -> None:
        stage = self.stage(step)
        self.fetch_q(head, tile, stage.q, self.arrived)
        self.fetch_dout(head, tile, stage.dout, self.arrived)
        self.copies.fetch_floats(self.inputs.stats.at[self.sample, head, tile], stage.stats, self.arrived)

    def along_columns(self, per_query: Ref) -> Accumulator:
        return lax.broadcast_in_dim(plgpu.load(per_query, layout=PER_COLUMN), (self.keys, BLOCK_Q), [1])

    def add_dv(self, cursor: TileCursor, step: Index, dv: Accumulator) -> Accumulator:
        stage = self.stage(step)
        scores = mma.matmul(mma.zeros(self.keys, BLOCK_Q), self.tiles.k, stage.q, transpose_b=True)
        scores = cursor.masked(step, scores) * (self.scale * LOG2_E)
        p = jnp.exp2(scores + self.along_columns(stage.stats.at[:BLOCK_Q]))
        mma.write_tile(stage.ds, p, jnp.float16)
        self.copies.signal_p_written()
        return mma.matmul(dv, p.astype(stage.q.dtype), stage.dout)

    def add_dk(self, cursor: TileCursor, step: Index, dk: Accumulator) -> Accumulator:
        stage = self.stage(step)
        minus_delta = self.along_columns(stage.stats.at[BLOCK_Q:])
        dp = mma.matmul(minus_delta, self.tiles.v, stage.dout, transpose_b=True)
        self.copies.wait_for_p()
        ds = mma.times_tile(dp, stage.ds).astype(stage.q.dtype)
        if self.dq_accum is not None:
            mma.write_tile(stage.ds, ds)
        return mma.matmul(dk, ds, stage.q)

    def add_dq(self, head: Index, step: Index, tile: Index) -> None:
        if (total := self.dq_accum) is not None:
            mma.atomic_add_matmul(total.at[self.sample, head, tile], self.stage(step).ds, self.tiles.k)

    def mainloop(
        self, add: Callable[[TileCursor, Index, Accumulator], Accumulator], dq_first: bool
    ) -> Accumulator:
        """One warpgroup's sum, over the query heads that share these keys."""
        copies, q_heads = self.copies, self.inputs.q.array.shape[2] // self.inputs.k.array.shape[2]

        def one_head(index: Index, total: Accumulator) -> Accumulator:
            head = self.kv_head * q_heads + index
            cursor = TileCursor(self.inputs.tables, CtaCoord(self.sample, head, self.block))

            def step(index: Index, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                last, tile, upcoming, total = carry
                after = cursor.tile(index + 2)  # read early, so that no fetch waits for it

                def fetch_upcoming() -> None:
                    pl.when(index + 1 < cursor.steps)(lambda: self.fetch(head, index + 1, upcoming))

                def add_last_dq() -> None:
                    pl.when(index > 0)(lambda: self.add_dq(head, index - 1, last))

                copies.wait(self.arrived)
                if self.stages == 1:  # only dq can hide the fetch
                    total = add(cursor, index, total)
                    copies.sync()
                    fetch_upcoming()
                    self.add_dq(head, index, tile)
                else:
                    fetch_upcoming()
                    if dq_first:
                        add_last_dq()
                    total = add(cursor, index, total)
                    if not dq_first:
                        add_last_dq()
                return tile, upcoming, after, total

            first = cursor.tile(0)
            self.fetch(head, 0, first)
            last, *_, total = lax.fori_loop(0, cursor.steps, step, (first, first, cursor.tile(1), total))
            copies.sync()
            if self.stages > 1:
                self.add_dq(head, cursor.steps - 1, last)
            return total

        total = lax.fori_loop(0, q_heads, one_head, mma.zeros(self.keys, self.inputs.k.array.shape[3]))
        copies.sync()  # the sums leave through the tiles of K and V
        return total


def _kernel(
    dq_accum: Ref | None,
    coord: CtaCoord,
    copies: Copies,
    inputs: MmaBackwardInputs,
    outputs: list[Ref],
    tiles: _DkvSmem,
    barriers: list[Ref],
) -> None:
    (loaded, arrived), shrink = barriers, 2.0 ** -log2_gain(tiles.k.dtype)
    cta, warpgroup = _DkvCta(dq_accum, coord, copies, inputs, tiles, arrived), lax.axis_index("warpgroup")
    copies.reader(inputs.k)(cta.kv_head, cta.block, tiles.k, loaded)
    copies.reader(inputs.v)(cta.kv_head, cta.block, tiles.v, loaded)
    copies.wait(loaded)

    @pl.when(warpgroup == 0)
    def _values() -> None:
        mma.write_tile(tiles.v, cta.mainloop(cta.add_dv, dq_first=False) * shrink)

    @pl.when(warpgroup == 1)
    def _keys() -> None:
        mma.write_tile(tiles.k, cta.mainloop(cta.add_dk, dq_first=True) * (cta.scale * shrink))

    for tile, array in zip((tiles.k, tiles.v), outputs, strict=True):
        copies.store_tile(tile, array, cta.kv_head, cta.block)


def dk_and_dv(
    inputs: MmaBackwardInputs, dq_accum: Ref | None, chip: Chip, tiling: MmaTiling
) -> tuple[Keys, ...]:
    """(dk, dv). Adds dq * gain / scale to `dq_accum`, a float32 [batch, heads, q tiles, 64, dim], if any."""
    k = inputs.k.array
    batch, _, kv_heads, dim = k.shape
    resident = smem_tiles(rows=tiling.block_kv, columns=dim, dtype=k.dtype)
    streamed = smem_tiles(tiling.stages, rows=BLOCK_Q, columns=dim, dtype=k.dtype)
    stats = plgpu.SMEM((tiling.stages, 2 * BLOCK_Q), jnp.float32)
    ds = smem_tiles(tiling.stages, rows=tiling.block_kv, columns=BLOCK_Q, dtype=k.dtype)
    return launch(
        "mma_attention_backward_kv" if dq_accum is None else "mma_attention_backward",
        functools.partial(_kernel, dq_accum),
        chip,
        warpgroups=2,
        batch=batch,
        heads=kv_heads,
        inputs=inputs,
        outputs=(jax.ShapeDtypeStruct(k.shape, k.dtype),) * 2,
        tiles=_DkvSmem(resident, resident, _Stage(streamed, streamed, stats, ds)),
        arrivals=(2 * dim // SLAB, 2 * dim // SLAB + 1),
    )
