"""The forward pass: S = Q K^T, softmax, and O += P V with P passed in registers.

Softmax is shift-invariant and bfloat16 has float32's range, so in bfloat16 we freeze the running max after
the first unmasked step and skip the rescale. If an accumulator then nears overflow, the warpgroup stores
nothing, and the work tile is recomputed with the full online softmax.

A backward pass needs more. If one key dominates a row, its P must be exactly 1. Otherwise rounding P perturbs
O and so delta, and dP - delta no longer cancels. So with `for_backward`, a frozen step that adds much to a
row's sum does update the max and rescale.

FlashAttention-3's ping-pong barriers between the warpgroups are no faster here, so there are none.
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
from pallas_kernels.gpu.logits import LogitRule
from pallas_kernels.gpu.ptx import Accumulator, Ref
from pallas_kernels.gpu.row_stats import PerRow
from pallas_kernels.gpu.smem import SLAB
from pallas_kernels.hopper import pack_gqa, q_stationary, split_kv, wgmma
from pallas_kernels.hopper.q_stationary import Consumer, Sources
from pallas_kernels.hopper.softmax import Softmax, scale_rows, thread_row_sums
from pallas_kernels.hopper.tiling import CallSizes, QStationaryTiling, forward_tiling, packed_heads
from pallas_kernels.hopper.tma import TmaSource
from pallas_kernels.operands import Index, Operands, Residuals, TileSource
from pallas_kernels.tables import TileMap, count_tiles, join_keys

# Past these limits on a row's sum and on abs(O), the work tile is recomputed. They leave room to add splits
# together, and a split whose rescale factor underflows then had no share that float32 could hold.
_MAX_ROW_SUM, _MAX_O = 2.0**96, 2.0**120
# For a backward, a step that adds this share to a row's sum may hold a dominant key.
_LARGE_SHARE = 0.5
# A row's first steps all add that much, so for a backward it is cheaper to keep the max online for this many.
_ONLINE_STEPS = 4
_SPLIT_COST = 3  # Starting a split and storing its accumulators takes as long as this many steps.


class _StepKind(enum.Enum):
    """A work tile's steps come in this order. The first two kinds update the running max."""

    MASKED = enum.auto()
    ONLINE = enum.auto()
    FROZEN = enum.auto()


class _ForwardState(NamedTuple):
    softmax: Softmax
    o: Accumulator
    p: Array | None = None  # With `overlap`, this is the previous step's P, whose P V is not yet in `o`.


class _SoftmaxStep(NamedTuple):
    softmax: Softmax
    p: Accumulator
    rescale: PerRow | None = None  # A step that updates the max gives this factor for `o`.
    needs_new_max: Bool[Array, ""] | None = None  # A frozen step for a backward says this for each warp.


def _update_max_from_p(
    softmax: Softmax, o: Accumulator, p: Accumulator
) -> tuple[Softmax, Accumulator, Accumulator]:
    """Updates the max after a frozen step has already exponentiated its scores."""
    largest = p.max(1)
    softmax, rescale = softmax.with_max(softmax.row_max + jnp.log2(largest))
    # Past this limit the factor could underflow. NaN fails the overflow check, which forces a recompute.
    rescale = jnp.where(largest < _MAX_ROW_SUM, rescale, jnp.nan)
    return softmax, scale_rows(o, rescale), scale_rows(p, rescale)


class _Mainloop:
    def __init__(
        self, consumer: Consumer, tiling: QStationaryTiling, soft_cap: float | None, for_backward: bool
    ) -> None:
        self.consumer, self.tiling, self.for_backward = consumer, tiling, for_backward
        self.logits = LogitRule(consumer.scale(), soft_cap)
        self.q = wgmma.load_operand(consumer.q) if tiling.q_in_registers else consumer.q

    def _issue_qk(self, count: Index) -> Accumulator:
        return wgmma.issue(self.q, self.consumer.k.consumer_wait(count), transpose_b=True)

    def _softmax(
        self, kind: _StepKind, count: Index, before: Softmax, scores: Accumulator, in_flight: int = 0
    ) -> _SoftmaxStep:
        """Waits for the scores, and turns them into P."""
        masking = self.consumer.masking(count) if kind is _StepKind.MASKED else None
        scores = wgmma.wait(scores, in_flight)
        self.consumer.k.consumer_release(count)
        logits = self.logits(scores, masking)
        if kind is not _StepKind.FROZEN:
            return _SoftmaxStep(*before.online_step(logits))
        softmax, p = before.exponentiate(logits)
        if not self.for_backward:
            return _SoftmaxStep(softmax, p)
        # A key above the frozen max has P > 1. So the max is updated if one of a row's 8 partial sums grew by
        # 1 plus the large share of its old value.
        excess = softmax.row_sum - before.row_sum * (1 + _LARGE_SHARE)
        return _SoftmaxStep(softmax, p, needs_new_max=~ptx.all_below(excess, 1, per_warp=True))

    def _rescale(self, o: Accumulator, step: _SoftmaxStep) -> _ForwardState:
        """Brings `o` and the step's P to the same max, and rounds P for the second matmul."""
        state = step.softmax, o if step.rescale is None else scale_rows(o, step.rescale), step.p
        if step.needs_new_max is not None:
            state = lax.cond(step.needs_new_max, _update_max_from_p, lambda *same: same, *state)
        return _ForwardState(*state[:2], state[2].astype(self.consumer.q.dtype))

    def _add_pv(self, count: Index, state: _ForwardState, v: Ref) -> _ForwardState:
        o = wgmma.wait(wgmma.issue(state.p, v, state.o))
        self.consumer.v.consumer_release(count)
        return _ForwardState(state.softmax, o)

    def _sequential_step(self, kind: _StepKind, count: Index, state: _ForwardState) -> _ForwardState:
        """Runs Q K^T, softmax and P V one after another. Other warpgroups keep the tensor cores busy."""
        consumer, scores = self.consumer, self._issue_qk(count)
        if kind is not _StepKind.FROZEN:
            pl.when(count == consumer.first_count)(consumer.release_previous_q)
        state = self._rescale(state.o, self._softmax(kind, count, state.softmax, scores))
        return self._add_pv(count, state, consumer.v.consumer_wait(count))

    def _overlapped_step(self, kind: _StepKind, count: Index, state: _ForwardState) -> _ForwardState:
        """Runs the softmax under the previous step's P V: FlashAttention-3's intra-warpgroup overlap."""
        consumer, scores = self.consumer, self._issue_qk(count)
        o = wgmma.issue(state.p, consumer.v.tile(count - 1), state.o)
        step = self._softmax(kind, count, state.softmax, scores, in_flight=1)
        # The vote stays outside the barrier, which is for the register arrays.
        step = wgmma.materialize(step._replace(needs_new_max=None))._replace(needs_new_max=step.needs_new_max)
        # This is the next step's V. The wait also ends the basic block, so that ptxas cannot hoist the wait
        # for P V above the softmax.
        consumer.v.consumer_wait(count)
        o = wgmma.wait(o)
        consumer.v.consumer_release(count - 1)
        return self._rescale(o, step)

    def _overlapped_prologue(self) -> tuple[Softmax, Array]:
        """Computes the first step's P, which has no earlier P V to hide under."""
        consumer, count = self.consumer, self.consumer.first_count

        def first_step(kind: _StepKind) -> tuple[Softmax, Array]:
            softmax, p, _, _ = self._softmax(kind, count, Softmax.empty(), self._issue_qk(count))
            return softmax, p.astype(consumer.q.dtype)

        masked = ptx.uniform(consumer.work.masked_steps) > 0
        first = lax.cond(masked, lambda: first_step(_StepKind.MASKED), lambda: first_step(_StepKind.ONLINE))
        consumer.release_previous_q()
        consumer.v.consumer_wait(count)
        return first

    def run(self, freezes_max: bool) -> _ForwardState:
        consumer, overlap = self.consumer, self.tiling.overlap
        step = self._overlapped_step if overlap else self._sequential_step
        state = _ForwardState(Softmax.empty(), wgmma.zeros(consumer.q.shape[0] * SLAB))
        count = consumer.first_count
        if overlap:
            softmax, p = self._overlapped_prologue()
            state, count = _ForwardState(softmax, state.o, p), count + 1

        def loop_until(steps: Index, kind: _StepKind) -> None:
            nonlocal state, count
            end = jnp.maximum(consumer.count_after(steps), count)
            state, count = lax.fori_loop(count, end, functools.partial(step, kind), state), end

        loop_until(consumer.work.masked_steps, _StepKind.MASKED)
        if freezes_max:  # After one unmasked step every row has seen a key, and so has a max to freeze.
            work = consumer.work
            online = work.masked_steps + (_ONLINE_STEPS if self.for_backward else 1)
            online = jnp.where(work.recompute_mask == 0, jnp.minimum(online, work.steps), work.steps)
            loop_until(online, _StepKind.ONLINE)
        loop_until(consumer.work.steps, _StepKind.FROZEN if freezes_max else _StepKind.ONLINE)
        return self._add_pv(count - 1, state, consumer.v.tile(count - 1)) if overlap else state


def _is_far_from_overflow(state: _ForwardState) -> Bool[Array, ""]:
    size: Float32[Array, "64 8"] = thread_row_sums(abs(state.o))
    return ptx.all_below(size + state.softmax.row_sum * (_MAX_O / _MAX_ROW_SUM), _MAX_O)


def _store_outputs(
    consumer: Consumer, softmax: Softmax, o: Accumulator, lse: Ref, out: Ref, *rounding_error: Ref
) -> None:
    inverse_sum, consumer.rows_of(lse)[...] = softmax.finalize()
    o = scale_rows(o, inverse_sum)
    consumer.store(o, out, staging=consumer.q)
    for array in rounding_error:
        error = wgmma.materialize(o - o.astype(out.dtype).astype(jnp.float32))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # It is staged in the same tile.
        consumer.store(error, array, staging=consumer.q)


def _launch(
    operands: Operands, tile_map: TileMap, tiling: QStationaryTiling, for_backward: bool
) -> Residuals:
    q = operands.q
    freezes_max = q.dtype == jnp.bfloat16  # A float16 P lacks the range.
    batch, rows, heads, dim = q.shape
    steps = count_tiles(tile_map.mask_index.shape[3], tiling.tiles_per_step)
    scheduler = q_stationary.scheduler_for(operands, tiling).with_last_wave_split(steps, _SPLIT_COST)
    results = (
        jax.ShapeDtypeStruct((batch, heads, scheduler.blocks * tiling.block_q), jnp.float32),
        *[jax.ShapeDtypeStruct(q.shape, q.dtype)] * (1 + for_backward),
    )

    def consume(consumer: Consumer, *refs: Any) -> Bool[Array, ""] | None:
        outputs, workspace = refs[: len(results)], refs[len(results) :]
        state = _Mainloop(consumer, tiling, operands.soft_cap, for_backward).run(freezes_max)

        def epilogue() -> None:
            if not scheduler.num_split_blocks:
                return _store_outputs(consumer, state.softmax, state.o, *outputs)
            is_complete, softmax, o = split_kv.combine(consumer, state.softmax, state.o, *workspace)
            return pl.when(is_complete)(lambda: _store_outputs(consumer, softmax, o, *outputs))

        if not freezes_max:
            epilogue()
            return None
        # A recompute uses the online softmax, so it is always accepted.
        valid = _is_far_from_overflow(state) | (ptx.uniform(consumer.work.recompute_mask) != 0)
        pl.when(valid)(epilogue)
        return ~valid

    # Only V needs its padding zeroed. Masking replaces a score, whether or not it is NaN.
    values = TmaSource.of(operands.v, operands.kv_rows, tiling.block_kv)
    lse, *out_and_error = q_stationary.launch(
        "attention_forward",
        consume,
        Sources((TmaSource.of([q]),), (TmaSource.of(operands.k),), (values,)),
        operands.scale,
        tile_map,
        tiling,
        scheduler,
        outputs=results + split_kv.workspace_types(scheduler, tiling, dim),
        counters=scheduler.num_split_blocks * tiling.consumers,
    )[: len(results)]
    return Residuals(out_and_error[0], lse.swapaxes(1, 2)[:, :rows], *out_and_error[1:])


def forward(
    operands: Operands, make_tile_maps: TileSource, sizes: CallSizes, *, for_backward: bool
) -> Residuals:
    """With `for_backward` it also returns O - round(O), so that delta comes from the unrounded O."""
    tiling = forward_tiling(sizes)
    pack = packed_heads(sizes, tiling)
    tile_map = join_keys(make_tile_maps(tiling.block_q // pack, tiling.block_kv))
    tile_map = pack_gqa.pack_tiles(tile_map, pack, tiling.block_q)
    residuals = _launch(operands._replace(q=pack_gqa.pack(operands.q, pack)), tile_map, tiling, for_backward)
    return jax.tree.map(lambda x: pack_gqa.unpack(x, pack), residuals)
