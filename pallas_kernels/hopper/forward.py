"""The forward pass, with the weights passed to the second product in registers.

Softmax does not depend on what is taken from the scores, and bfloat16 has float32's range. So once each row
has seen a key, the sweep stops following the maximum, and keeps its offset. If the sums then grow too large,
the warpgroup fails, and follows the maximum throughout its retry.

A backward pass needs more. Where one key dominates a row, its weight must be exactly 1: rounded, it shifts
the output, and dq there is a small difference of terms that hold the output. So under `grad`, a step that
adds much to a row's total moves the offset to its largest score after all.

Barriers that make the warpgroups take turns are no faster.
"""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.gpu.rows import LOG2_E
from pallas_kernels.gpu.schedule import hide
from pallas_kernels.hopper import head_packing, key_stream, matmul, memory, split_keys
from pallas_kernels.hopper.key_stream import Streams, Warpgroup
from pallas_kernels.hopper.matmul import PerRow, Product, scale_rows
from pallas_kernels.hopper.memory import Source
from pallas_kernels.hopper.order import Index
from pallas_kernels.hopper.softmax import Softmax
from pallas_kernels.hopper.tiling import QueryTiling, Sizes, forward_tiling, packed_heads
from pallas_kernels.operands import Kept, Operands, TileSource
from pallas_kernels.tables import TileMap, count_tiles, join_keys

# Far enough below 2^128 that parts can be merged: their sums add up without overflow, and a part whose
# factor underflows had no share that float32 could hold.
_LARGEST_TOTAL, _LARGEST_SUM = 2.0**96, 2.0**120
# Under `grad`, a step that adds this share to a total may hold a dominant key. A row's first steps all do,
# and for them it is cheaper to follow the maximum than to catch up with it.
_LARGE_SHARE, _FIRST_STEPS = 0.5, 4
_PART_COST = 3  # in steps


class _Step(enum.Enum):
    MASKED = enum.auto()  # hides pairs, and follows the maximum
    FOLLOWING = enum.auto()
    FIXED = enum.auto()


class _Sums(NamedTuple):
    softmax: Softmax
    weighted: Product
    weights: Array | None = None  # with `overlap`: the last step's, whose values are not yet added


class _Weighed(NamedTuple):
    softmax: Softmax
    weights: Product
    decay: PerRow | None = None  # by which earlier sums shrink, if the offset moved
    lags: Bool[Array, ""] | None = None  # the offset should have


def _catch_up(softmax: Softmax, weighted: Product, weights: Product) -> tuple[Softmax, Product, Product]:
    largest = weights.max(1)
    softmax, decay = softmax.raise_to(softmax.offset + jnp.log2(largest))
    # After a larger leap the decay could underflow, and lose the step. NaN makes the warpgroup fail.
    decay = jnp.where(largest < _LARGEST_TOTAL, decay, jnp.nan)
    return softmax, scale_rows(weighted, decay), scale_rows(weights, decay)


class _Sweep:
    def __init__(self, own: Warpgroup, tiling: QueryTiling, for_backward: bool) -> None:
        self.own, self.tiling, self.for_backward = own, tiling, for_backward
        self.scale = own.scale() * LOG2_E
        self.q = memory.read(own.resident) if tiling.holds_queries else own.resident

    def _start_scores(self, turn: Index) -> Product:
        return matmul.start(self.q, self.own.k.take(turn), flip_b=True)

    def _weigh(self, kind: _Step, turn: Index, before: Softmax, scores: Product, later: int = 0) -> _Weighed:
        """Waits for the scores, and turns them into weights."""
        words = self.own.words(turn) if kind is _Step.MASKED else None
        scores = matmul.finish(scores, later)
        self.own.k.release(turn)
        if kind is not _Step.FIXED:
            return _Weighed(*before.absorb(scores if words is None else hide(scores, words), self.scale))
        softmax, weights = before.weigh(scores, self.scale)
        if not self.for_backward:
            return _Weighed(softmax, weights)
        excess = softmax.totals - before.totals * (1 + _LARGE_SHARE)  # up to 1, it holds no new maximum
        return _Weighed(softmax, weights, lags=~ptx.all_below(excess, 1, per_warp=True))

    def _align(self, weighted: Product, step: _Weighed) -> _Sums:
        """Brings the earlier sums and the step's weights to one offset, and rounds the weights."""
        sums = (
            step.softmax,
            weighted if step.decay is None else scale_rows(weighted, step.decay),
            step.weights,
        )
        if step.lags is not None:
            sums = lax.cond(step.lags, _catch_up, lambda *same: same, *sums)
        return _Sums(*sums[:2], sums[2].astype(self.own.resident.dtype))

    def _add_values(self, turn: Index, sums: _Sums, values: Ref) -> _Sums:
        weighted = matmul.finish(matmul.start(sums.weights, values, sums.weighted))
        self.own.v.release(turn)
        return _Sums(sums.softmax, weighted)

    def _in_turn(self, kind: _Step, turn: Index, sums: _Sums) -> _Sums:
        """Scores, softmax and values one after another: other warpgroups keep the tensor cores busy."""
        own, scores = self.own, self._start_scores(turn)
        if kind is not _Step.FIXED:
            pl.when(turn == own.first_turn)(own.release_last_job)
        sums = self._align(sums.weighted, self._weigh(kind, turn, sums.softmax, scores))
        return self._add_values(turn, sums, own.v.take(turn))

    def _overlapped(self, kind: _Step, turn: Index, sums: _Sums) -> _Sums:
        """As in FlashAttention-3, the softmax runs while the tensor cores add the step before's values."""
        own, scores = self.own, self._start_scores(turn)
        weighted = matmul.start(sums.weights, own.v.tile(turn - 1), sums.weighted)
        weighed = self._weigh(kind, turn, sums.softmax, scores, later=1)
        weighed = matmul.settle(weighed._replace(lags=None))._replace(lags=weighed.lags)
        own.v.take(turn)  # here, it also does the work of `ptx.end_block`
        weighted = matmul.finish(weighted)
        own.v.release(turn - 1)
        return self._align(weighted, weighed)

    def _begin_overlapped(self) -> tuple[Softmax, Array]:
        own, turn = self.own, self.own.first_turn

        def begin(kind: _Step) -> tuple[Softmax, Array]:
            softmax, weights, _, _ = self._weigh(kind, turn, Softmax.empty(), self._start_scores(turn))
            return softmax, weights.astype(own.resident.dtype)

        masked = ptx.uniform(own.job.masked_steps) > 0
        begun = lax.cond(masked, lambda: begin(_Step.MASKED), lambda: begin(_Step.FOLLOWING))
        own.release_last_job()
        own.v.take(turn)
        return begun

    def run(self, fixes_offset: bool) -> _Sums:
        own, overlap = self.own, self.tiling.overlap
        step = self._overlapped if overlap else self._in_turn
        sums, turn = _Sums(Softmax.empty(), matmul.zeros(own.resident.shape[0] * matmul.SLAB)), own.first_turn
        if overlap:
            softmax, weights = self._begin_overlapped()
            sums, turn = _Sums(softmax, sums.weighted, weights), turn + 1

        def until(steps: Index, kind: _Step) -> None:
            nonlocal sums, turn
            end = jnp.maximum(own.turn_after(steps), turn)
            sums, turn = lax.fori_loop(turn, end, functools.partial(step, kind), sums), end

        until(own.job.masked_steps, _Step.MASKED)
        if fixes_offset:  # a step that hides nothing shows every row a key
            job = own.job
            enough = job.masked_steps + (_FIRST_STEPS if self.for_backward else 1)
            until(jnp.where(job.retry == 0, jnp.minimum(enough, job.steps), job.steps), _Step.FOLLOWING)
        until(own.job.steps, _Step.FIXED if fixes_offset else _Step.FOLLOWING)
        return self._add_values(turn - 1, sums, own.v.tile(turn - 1)) if overlap else sums


def _in_range(sums: _Sums) -> Bool[Array, ""]:
    size: Float32[Array, "64 8"] = matmul.fold(abs(sums.weighted))
    return ptx.all_below(size + sums.softmax.totals * (_LARGEST_SUM / _LARGEST_TOTAL), _LARGEST_SUM)


def _write(own: Warpgroup, softmax: Softmax, weighted: Product, lse: Ref, out: Ref, *remainder: Ref) -> None:
    factor, own.own_rows(lse)[...] = softmax.conclude()
    mean = scale_rows(weighted, factor)
    own.store(mean, out, via=own.resident)
    for array in remainder:
        lost = matmul.settle(mean - mean.astype(out.dtype).astype(jnp.float32))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # it leaves through the same tile
        own.store(lost, array, via=own.resident)


def _attend(operands: Operands, tiles: TileMap, tiling: QueryTiling, for_backward: bool) -> Kept:
    q = operands.q
    fixes_offset = q.dtype == jnp.bfloat16  # float16 weights lack the range
    batch, rows, heads, dim = q.shape
    order = key_stream.order_of(operands, tiling)
    order = order.splitting_the_last(count_tiles(tiles.slots.shape[3], tiling.per_step), _PART_COST)
    results = (
        jax.ShapeDtypeStruct((batch, heads, order.rows * tiling.block_q), jnp.float32),
        *[jax.ShapeDtypeStruct(q.shape, q.dtype)] * (1 + for_backward),
    )

    def sweep(own: Warpgroup, *refs: Any) -> Bool[Array, ""] | None:
        outputs, parts = refs[: len(results)], refs[len(results) :]
        sums = _Sweep(own, tiling, for_backward).run(fixes_offset)

        def conclude() -> None:
            if not order.split:
                return _write(own, sums.softmax, sums.weighted, *outputs)
            whole, softmax, weighted = split_keys.merge(own, sums.softmax, sums.weighted, *parts)
            return pl.when(whole)(lambda: _write(own, softmax, weighted, *outputs))

        if not fixes_offset:
            conclude()
            return None
        sound = _in_range(sums) | (ptx.uniform(own.job.retry) != 0)
        pl.when(sound)(conclude)
        return ~sound

    # Only the values need an edge tile: hiding a pair replaces its score, NaN or not.
    values = Source.of(operands.v, operands.kv_rows, tiling.block_kv)
    lse, *like_q = key_stream.run(
        "attention_forward",
        sweep,
        Streams((Source.of([q]),), (Source.of(operands.k),), (values,)),
        operands.scale,
        tiles,
        tiling,
        order,
        outputs=results + split_keys.part_types(order, tiling, dim),
        counters=order.split * tiling.warpgroups,
    )[: len(results)]
    return Kept(like_q[0], lse.swapaxes(1, 2)[:, :rows], *like_q[1:])


def forward(operands: Operands, tiles: TileSource, sizes: Sizes, *, keep_remainder: bool) -> Kept:
    tiling = forward_tiling(sizes)
    heads = packed_heads(sizes, tiling)
    table = head_packing.pack_tiles(
        join_keys(tiles(tiling.block_q // heads, tiling.block_kv)), heads, tiling.block_q
    )
    packed = operands._replace(q=head_packing.pack(operands.q, heads))
    kept = _attend(packed, table, tiling, keep_remainder)
    return jax.tree.map(lambda x: head_packing.unpack(x, heads), kept)
