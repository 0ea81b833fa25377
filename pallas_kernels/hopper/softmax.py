"""FlashAttention's online softmax, in base 2, on a warpgroup's 64 rows."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.logits import Logits
from pallas_kernels.gpu.ptx import Accumulator
from pallas_kernels.gpu.row_stats import INITIAL_MAX, PerRow, broadcast_rows, finalize_rows, full_rows
from pallas_kernels.hopper import wgmma
from pallas_kernels.hopper.tiling import WGMMA_M
from pallas_kernels.private_jax import interpreting


def scale_rows(values: Accumulator, factors: PerRow) -> Accumulator:
    return values * broadcast_rows(factors, values.shape[1])


def thread_row_sums(values: Accumulator) -> Float32[Array, "64 8"]:
    """Sums within each thread only, with no shuffles, which leaves 8 partial sums for each row."""

    def add_up(values: Any) -> Any:
        return functools.reduce(operator.add, (values[:, i : i + 8] for i in range(0, values.shape[1], 8)))

    if interpreting():
        return add_up(values)
    # It is inlined because Pallas's layout inference takes seconds over this many slices.
    return ptx.inlined(add_up, values, returns=jax.ShapeDtypeStruct((WGMMA_M, 8), jnp.float32))


class Softmax(NamedTuple):
    """The running state of each row.

    Attributes:
        row_max: what is taken off the logits before exp2. It is the running max, except that frozen steps
            may exceed it and 8-bit steps set it lower.
        row_sum: the sum of P, as `thread_row_sums`. The threads add theirs together only in `finalize`.
    """

    row_max: PerRow
    row_sum: Float32[Array, "64 8"]

    @classmethod
    def empty(cls) -> "Softmax":
        return cls(full_rows(WGMMA_M, INITIAL_MAX), wgmma.zeros(8))

    def with_max(self, row_max: PerRow) -> tuple["Softmax", PerRow]:
        """Raises the max to at least `row_max`. Returns the new state, and the rescale factor for O."""
        row_max = jnp.maximum(self.row_max, row_max)
        rescale = jnp.exp2(self.row_max - row_max)
        return Softmax(row_max, scale_rows(self.row_sum, rescale)), rescale

    def exponentiate(
        self, logits: Logits, sum_weights: Accumulator | None = None
    ) -> tuple["Softmax", Accumulator]:
        """Returns the new state and P, and leaves the max as it is.

        `sum_weights` multiply P in the sum alone. They undo factors that P carries for the sake of P V.
        """
        p = logits.weights(broadcast_rows(-self.row_max, logits.values.shape[1]))
        return Softmax(
            self.row_max, self.row_sum + thread_row_sums(p if sum_weights is None else p * sum_weights)
        ), p

    def online_step(self, logits: Logits) -> tuple["Softmax", Accumulator, PerRow]:
        """Updates the max. Returns the new state, P, and the rescale factor for O."""
        updated, rescale = self.with_max(logits.row_max())
        return *updated.exponentiate(logits), rescale

    def finalize(self, checks_sum: bool = True) -> tuple[PerRow, PerRow]:
        """Returns 1 / row sum, by which O is normalised, and the natural log-sum-exp."""
        return finalize_rows(self.row_max, self.row_sum.sum(1), checks_sum)
