"""What the forward's mainloop does differently on 8-bit operands: int8 Q K^T, and e4m3 P V.

S is scaled by a factor for each query and one for each key. An online step also adds the log of each value's
factor to its logit, so that P carries it into P V. Frozen steps save that work, and so serve only heads whose
values all have the factor 1.

e4m3 spans only 18 binades, so P's largest entries are kept near the top of its range. A frozen step checks
that they fit, and otherwise updates the max.

An e4m3 wgmma accumulates in only 13 bits, and over 32,000 keys that loses a third of V's mean. So each step's
P V starts from zero and is added to O in float32, as in SageAttention 2.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.logits import Logits, Masking
from pallas_kernels.gpu.ptx import PER_ROW, Accumulator, Ref
from pallas_kernels.gpu.row_stats import LOG2_E, PerRow
from pallas_kernels.hopper import wgmma
from pallas_kernels.hopper.forward_mainloop import (
    ForwardState,
    Mainloop,
    SoftmaxStep,
    StepKind,
    update_max_from_p,
)
from pallas_kernels.hopper.q_stationary import Consumer, KvScales
from pallas_kernels.hopper.softmax import Softmax, scale_rows, thread_row_sums
from pallas_kernels.hopper.tiling import QStationaryTiling
from pallas_kernels.operands import Index, Operands, pad_rows

_MAX_P = 448.0  # This is e4m3's largest number.
_USUAL_P = 128.0  # A new max makes P this large, which leaves later steps room to exceed it.
_K_SCALE, _LOG2_V_SCALE, _INVERSE_V_SCALE = range(3)  # These are the rows of a tile's `KvScales`.


class WorkTileScales(NamedTuple):
    q: Float32[Array, "batch heads padded_rows"]
    v_level: Float32[Array, "batch heads"]
    has_plain_values: Int32[Array, "batch heads"]  # It is 1 where every value's own scale is 1.


def scale_tables(operands: Operands, tiling: QStationaryTiling) -> tuple[KvScales, WorkTileScales]:
    """Lays the scales out as the kernel reads them."""
    scales = operands.quant_scales
    assert scales
    k, v = (
        jnp.concatenate([pad_rows(x, tiling.block_kv, 1) for x in arrays], 1).swapaxes(1, 2)
        for arrays in (scales.k, scales.v)
    )
    by_tile = [x.reshape(*x.shape[:2], -1, tiling.block_kv) for x in (k, jnp.log2(v), 1 / v)]
    group_size = operands.q.shape[2] // k.shape[1]
    per_head = (x.repeat(group_size, 1) for x in (scales.v_level, (v == 1).all(2).astype(jnp.int32)))
    return jnp.stack(by_tile, 3), WorkTileScales(
        pad_rows(scales.q, tiling.block_q, 1).swapaxes(1, 2), *per_head
    )


class EightBitMainloop(Mainloop):
    def __init__(self, consumer: Consumer, tiling: QStationaryTiling, scales: WorkTileScales) -> None:
        super().__init__(consumer, tiling, soft_cap=None, for_backward=False)
        q_scales = plgpu.load(consumer.rows_of(scales.q), layout=PER_ROW, optimized=False)
        self.scales, self.factor = scales, q_scales * (consumer.scale() * LOG2_E)

    def _issue_pv(self, state: ForwardState, v: Ref) -> Accumulator:
        return wgmma.issue(state.p, v, transpose_b=True)

    def _wait_for_pv(self, state: ForwardState, issued: Accumulator) -> Accumulator:
        return state.o + wgmma.wait(issued)

    def _scores_to_p(
        self, kind: StepKind, count: Index, before: Softmax, scores: Accumulator, masking: Masking | None
    ) -> SoftmaxStep:
        consumer = self.consumer
        consumer.k.consumer_release(count)
        logits = Logits(scores.astype(jnp.float32) * consumer.kv_scales(count, _K_SCALE), self.factor)
        if kind is StepKind.FROZEN:
            softmax, p = before.exponentiate(logits)
            overflows = ~ptx.all_below(thread_row_sums(p), _MAX_P, per_warp=True)
            step = SoftmaxStep(softmax, p, needs_new_max=overflows)
        else:
            values = logits.in_base_2() + consumer.kv_scales(count, _LOG2_V_SCALE)
            # The factor passes on a scale of NaN, also to rows that are fully masked.
            logits = Logits(values if masking is None else masking(values), self.factor * 0 + 1)
            updated, rescale = before.with_max(logits.row_max() - math.log2(_USUAL_P))
            step = SoftmaxStep(
                *updated.exponentiate(logits, consumer.kv_scales(count, _INVERSE_V_SCALE)), rescale
            )
        return step

    def _update_max(
        self, softmax: Softmax, o: Accumulator, p: Accumulator
    ) -> tuple[Softmax, Accumulator, Accumulator]:
        return update_max_from_p(softmax, o, p, thread_row_sums(p).max(1) * (1 / _USUAL_P))

    def _may_freeze(self) -> Bool[Array, ""]:
        work = self.consumer.work
        return super()._may_freeze() & (self.scales.has_plain_values[work.sample, work.head] != 0)

    def normalize(self, softmax: Softmax, o: Accumulator) -> tuple[Accumulator, PerRow]:
        # The max includes the values' factors, so a small sum is no sign of trouble.
        inverse_sum, lse = softmax.finalize(checks_sum=False)
        work = self.consumer.work
        return scale_rows(o, inverse_sum * self.scales.v_level[work.sample, work.head]), lse
