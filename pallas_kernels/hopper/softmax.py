"""FlashAttention's online softmax, in base 2, on a warpgroup's 64 rows."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.hopper import matmul
from pallas_kernels.hopper.matmul import PerRow, Product, along_rows
from pallas_kernels.hopper.ptx import PER_ROW
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS

LOG2_E = math.log2(math.e)
_NO_KEY_YET = float(jnp.finfo(jnp.float32).min)  # finite, so that such a row does not make inf - inf
# The top weight is 1 but for the offset's rounding. With logits of 1e8 or more that can make it vanish.
_SMALLEST_TOTAL = 2.0**-8


def _per_row(value: float) -> PerRow:
    return plgpu.layout_cast(jnp.full(WARPGROUP_ROWS, value, jnp.float32), PER_ROW)


class Softmax(NamedTuple):
    offset: PerRow  # what is taken from the scaled scores: the largest that `absorb` has seen
    totals: Float32[Array, "64 8"]  # of the weights; threads add theirs together only at the end

    @classmethod
    def empty(cls) -> "Softmax":
        return cls(_per_row(_NO_KEY_YET), matmul.zeros(8))

    def weigh(self, scores: Product, scale: Float32[Array, ""]) -> tuple["Softmax", Product]:
        """The new state and the step's weights, with the offset as it stands."""
        weights = jnp.exp2(scores * scale - along_rows(self.offset, scores.shape[1]))
        return Softmax(self.offset, self.totals + matmul.fold(weights)), weights

    def raise_to(self, offset: PerRow) -> tuple["Softmax", PerRow]:
        """The state at an offset no lower than this one, and the factor by which earlier sums shrink."""
        offset = jnp.maximum(self.offset, offset)
        decay = jnp.exp2(self.offset - offset)
        return Softmax(offset, matmul.scale_rows(self.totals, decay)), decay

    def absorb(self, scores: Product, scale: Float32[Array, ""]) -> tuple["Softmax", Product, PerRow]:
        """`weigh`, at the running maximum."""
        raised, decay = self.raise_to(scores.max(1) * scale)
        return *raised.weigh(scores, scale), decay

    def conclude(self) -> tuple[PerRow, PerRow]:
        """The factor that turns weighted sums into means, and the natural log-sum-exp."""
        total = self.totals.sum(1)
        total = jnp.where((total < _SMALLEST_TOTAL) & (self.offset > _NO_KEY_YET), jnp.nan, total)
        return 1 / jnp.where(total == 0, 1.0, total), self.offset * (1 / LOG2_E) + jnp.log(total)
