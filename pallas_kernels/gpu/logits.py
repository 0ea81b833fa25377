"""The step from scores to softmax weights, which every GPU kernel shares: scale, soft cap, mask and exp."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.gpu.ptx import Accumulator
from pallas_kernels.gpu.row_stats import LOG2_E, PerRow, broadcast_rows

Masking = Callable[[Accumulator], Accumulator]  # It sets the masked entries to -inf.


class Logits(NamedTuple):
    """A tile's masked logits in base 2, as `values * factor`, so that one FMA both scales and shifts them.

    Attributes:
        factor: one for all rows, or one for each. It is positive, or NaN to make a sample's results NaN.
        tanh: with a soft cap, `values` before the mask.
    """

    values: Accumulator
    factor: Float32[Array, " *rows"]
    tanh: Accumulator | None = None

    def in_base_2(self) -> Accumulator:
        return self.values * (
            broadcast_rows(self.factor, self.values.shape[1]) if self.factor.ndim else self.factor
        )

    def row_max(self) -> PerRow:
        return self.values.max(1) * self.factor

    def weights(self, shift: Accumulator) -> Accumulator:
        """Returns P, given minus the row's max or LSE in base 2."""
        return jnp.exp2(self.in_base_2() + shift)

    def times_slope(self, x: Accumulator) -> Accumulator:
        """Multiplies by the derivative of the soft cap, through which a gradient or a tangent must pass."""
        return x if self.tanh is None else x * (1 - self.tanh * self.tanh)


class LogitRule:
    """Makes logits of one sample's S = Q K^T. They are S * scale, or c * tanh(S * scale / c) for a cap c."""

    def __init__(
        self,
        scale: Float32[Array, ""],
        soft_cap: float | None,
        uniform: Callable[[Array], Array] = lambda x: x,
    ) -> None:
        """A mainloop with no register to spare passes `ptx.uniform`, to keep the factors in uniform ones."""
        self._inner = None if soft_cap is None else uniform(scale * (1 / soft_cap))
        # The zero passes on a scale of NaN, also to rows that are fully masked.
        self._factor = uniform(scale * LOG2_E if soft_cap is None else scale * 0 + soft_cap * LOG2_E)

    def __call__(self, scores: Accumulator, masking: Masking | None = None) -> Logits:
        tanh = None if self._inner is None else jnp.tanh(scores * self._inner)
        values = scores if tanh is None else tanh
        return Logits(values if masking is None else masking(values), self._factor, tanh)
