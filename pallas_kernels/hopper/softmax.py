"""FlashAttention's online softmax, in base 2, on a warpgroup's 64 rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.gpu.rows import NO_KEY_YET, along_rows, normalise, per_row
from pallas_kernels.hopper import matmul
from pallas_kernels.hopper.matmul import PerRow, Product
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS


class Softmax(NamedTuple):
    offset: PerRow  # what is taken from the scaled scores: the largest that `absorb` has seen
    totals: Float32[Array, "64 8"]  # of the weights; threads add theirs together only at the end

    @classmethod
    def empty(cls) -> "Softmax":
        return cls(per_row(WARPGROUP_ROWS, NO_KEY_YET), matmul.zeros(8))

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
        return normalise(self.offset, self.totals.sum(1))
