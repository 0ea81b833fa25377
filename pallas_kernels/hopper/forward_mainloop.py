"""The forward's mainloop: S = Q K^T, softmax, and O += P V with P passed in registers.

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
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.logits import LogitRule, Masking
from pallas_kernels.gpu.ptx import Accumulator, Ref
from pallas_kernels.gpu.row_stats import PerRow
from pallas_kernels.gpu.smem import SLAB
from pallas_kernels.hopper import wgmma
from pallas_kernels.hopper.q_stationary import Consumer
from pallas_kernels.hopper.softmax import Softmax, scale_rows, thread_row_sums
from pallas_kernels.hopper.tiling import QStationaryTiling
from pallas_kernels.operands import Index

# Past these limits on a row's sum and on abs(O), the work tile is recomputed. They leave room to add splits
# together. They also mean that a split whose rescale factor underflows to 0 was negligible anyway.
_MAX_ROW_SUM, _MAX_O = 2.0**96, 2.0**120
# For a backward, a step that adds this share to a row's sum may hold a dominant key.
_LARGE_SHARE = 0.5
# A row's first steps all add that much, so for a backward it is cheaper to keep the max online for this many.
_ONLINE_STEPS = 4


class StepKind(enum.Enum):
    """A work tile's steps come in this order. A frozen one updates the max only on `needs_new_max`."""

    MASKED = enum.auto()
    ONLINE = enum.auto()
    FROZEN = enum.auto()


class ForwardState(NamedTuple):
    softmax: Softmax
    o: Accumulator
    p: Array | None = None  # With `overlap`, this is the previous step's P, whose P V is not yet in `o`.


class SoftmaxStep(NamedTuple):
    softmax: Softmax
    p: Accumulator
    rescale: PerRow | None = None  # A step that updates the max gives this factor for `o`.
    needs_new_max: Bool[Array, ""] | None = None  # A frozen step may ask for it, warp by warp.


def update_max_from_p(
    softmax: Softmax, o: Accumulator, p: Accumulator, largest: PerRow
) -> tuple[Softmax, Accumulator, Accumulator]:
    """Updates the max after a frozen step has already exponentiated its scores, so that `largest` is 1."""
    softmax, rescale = softmax.with_max(softmax.row_max + jnp.log2(largest))
    # Past this limit the factor could underflow. NaN fails the overflow check, which forces a recompute.
    rescale = jnp.where(largest < _MAX_ROW_SUM, rescale, jnp.nan)
    return softmax, scale_rows(o, rescale), scale_rows(p, rescale)


class Mainloop:
    def __init__(
        self, consumer: Consumer, tiling: QStationaryTiling, soft_cap: float | None, for_backward: bool
    ) -> None:
        self.consumer, self.tiling, self.for_backward = consumer, tiling, for_backward
        self.logits = LogitRule(consumer.scale(), soft_cap)
        self.q = wgmma.load_operand(consumer.q) if tiling.q_in_registers else consumer.q

    def _issue_qk(self, count: Index) -> Accumulator:
        return wgmma.issue(self.q, self.consumer.k.consumer_wait(count), transpose_b=True)

    def _issue_pv(self, state: ForwardState, v: Ref) -> Accumulator:
        return wgmma.issue(state.p, v, state.o)

    def _wait_for_pv(self, state: ForwardState, issued: Accumulator) -> Accumulator:
        """Returns O with the P V that `_issue_pv` started."""
        return wgmma.wait(issued)

    def _softmax(
        self, kind: StepKind, count: Index, before: Softmax, scores: Accumulator, in_flight: int = 0
    ) -> SoftmaxStep:
        """Waits for the scores, and turns them into P."""
        masking = self.consumer.masking(count) if kind is StepKind.MASKED else None
        return self._scores_to_p(kind, count, before, wgmma.wait(scores, in_flight), masking)

    def _scores_to_p(
        self, kind: StepKind, count: Index, before: Softmax, scores: Accumulator, masking: Masking | None
    ) -> SoftmaxStep:
        """Releases the step's K, and then scales, masks and exponentiates the scores."""
        self.consumer.k.consumer_release(count)
        logits = self.logits(scores, masking)
        if kind is not StepKind.FROZEN:
            return SoftmaxStep(*before.online_step(logits))
        softmax, p = before.exponentiate(logits)
        if not self.for_backward:
            return SoftmaxStep(softmax, p)
        # A key above the frozen max has P > 1. So the max is updated if one of a row's 8 partial sums grew by
        # 1 plus the large share of its old value.
        excess = softmax.row_sum - before.row_sum * (1 + _LARGE_SHARE)
        return SoftmaxStep(softmax, p, needs_new_max=~ptx.all_below(excess, 1, per_warp=True))

    def _update_max(
        self, softmax: Softmax, o: Accumulator, p: Accumulator
    ) -> tuple[Softmax, Accumulator, Accumulator]:
        return update_max_from_p(softmax, o, p, p.max(1))

    def _may_freeze(self) -> Bool[Array, ""]:
        return self.consumer.work.recompute_mask == 0

    def normalize(self, softmax: Softmax, o: Accumulator) -> tuple[Accumulator, PerRow]:
        """Returns the output and the LSE."""
        inverse_sum, lse = softmax.finalize()
        return scale_rows(o, inverse_sum), lse

    def _rescale_and_round_p(self, o: Accumulator, step: SoftmaxStep) -> ForwardState:
        """Brings `o` and the step's P to the same max, and rounds P for the second matmul."""
        state = step.softmax, o if step.rescale is None else scale_rows(o, step.rescale), step.p
        if step.needs_new_max is not None:
            state = lax.cond(step.needs_new_max, self._update_max, lambda *same: same, *state)
        return ForwardState(*state[:2], wgmma.as_operand(state[2], self.consumer.v.buffers.dtype))

    def _add_pv(self, count: Index, state: ForwardState, v: Ref) -> ForwardState:
        o = self._wait_for_pv(state, self._issue_pv(state, v))
        self.consumer.v.consumer_release(count)
        return ForwardState(state.softmax, o)

    def _sequential_step(self, kind: StepKind, count: Index, state: ForwardState) -> ForwardState:
        """Runs Q K^T, softmax and P V one after another. Other warpgroups keep the tensor cores busy."""
        consumer, scores = self.consumer, self._issue_qk(count)
        if kind is not StepKind.FROZEN:
            pl.when(count == consumer.first_count)(consumer.release_previous_q)
        state = self._rescale_and_round_p(state.o, self._softmax(kind, count, state.softmax, scores))
        return self._add_pv(count, state, consumer.v.consumer_wait(count))

    def _overlapped_step(self, kind: StepKind, count: Index, state: ForwardState) -> ForwardState:
        """Runs the softmax under the previous step's P V: FlashAttention-3's intra-warpgroup overlap."""
        consumer, scores = self.consumer, self._issue_qk(count)
        o = self._issue_pv(state, consumer.v.tile(count - 1))
        step = self._softmax(kind, count, state.softmax, scores, in_flight=1)
        # `needs_new_max` is a scalar, and `materialize` is only for register arrays.
        step = wgmma.materialize(step._replace(needs_new_max=None))._replace(needs_new_max=step.needs_new_max)
        # This is the next step's V. The wait also ends the basic block, so that ptxas cannot hoist the wait
        # for P V above the softmax.
        consumer.v.consumer_wait(count)
        o = self._wait_for_pv(state, o)
        consumer.v.consumer_release(count - 1)
        return self._rescale_and_round_p(o, step)

    def _overlapped_prologue(self) -> tuple[Softmax, Array]:
        """Computes the first step's P, which has no earlier P V to hide under."""
        consumer, count = self.consumer, self.consumer.first_count

        def first_step(kind: StepKind) -> tuple[Softmax, Array]:
            softmax, p, _, _ = self._softmax(kind, count, Softmax.empty(), self._issue_qk(count))
            return softmax, wgmma.as_operand(p, consumer.v.buffers.dtype)

        masked = ptx.uniform(consumer.work.masked_steps) > 0
        first = lax.cond(masked, lambda: first_step(StepKind.MASKED), lambda: first_step(StepKind.ONLINE))
        consumer.release_previous_q()
        consumer.v.consumer_wait(count)
        return first

    def run(self, freezes_max: bool) -> ForwardState:
        consumer, overlap = self.consumer, self.tiling.overlap
        step = self._overlapped_step if overlap else self._sequential_step
        state = ForwardState(Softmax.empty(), wgmma.zeros(consumer.staging.shape[0] * SLAB))
        count = consumer.first_count
        if overlap:
            softmax, p = self._overlapped_prologue()
            state, count = ForwardState(softmax, state.o, p), count + 1

        def loop_until(steps: Index, kind: StepKind) -> None:
            nonlocal state, count
            end = jnp.maximum(consumer.count_after(steps), count)
            state, count = lax.fori_loop(count, end, functools.partial(step, kind), state), end

        loop_until(consumer.work.masked_steps, StepKind.MASKED)
        if freezes_max:  # After one unmasked step every row has seen a key, and so has a max to freeze.
            work = consumer.work
            online = work.masked_steps + (_ONLINE_STEPS if self.for_backward else 1)
            online = jnp.where(self._may_freeze(), jnp.minimum(online, work.steps), work.steps)
            loop_until(online, StepKind.ONLINE)
        loop_until(consumer.work.steps, StepKind.FROZEN if freezes_max else StepKind.ONLINE)
        return self._add_pv(count - 1, state, consumer.v.tile(count - 1)) if overlap else state


def is_far_from_overflow(state: ForwardState) -> Bool[Array, ""]:
    size: Float32[Array, "64 8"] = thread_row_sums(abs(state.o))
    return ptx.all_below(size + state.softmax.row_sum * (_MAX_O / _MAX_ROW_SUM), _MAX_O)
