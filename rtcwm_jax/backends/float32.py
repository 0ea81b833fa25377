"""float32 on float16 kernels, with the accuracy of TF32, which is JAX's default precision on a GPU.

float16 has TF32's 10 bits but only 30 of its exponents. So each kv head of each sample is scaled by powers of
two of its own, and the results are scaled back. The kernels' scale does not depend on the data, which keeps
heads and samples apart. Every pass then checks that float16's range was enough, and runs on `xla` if not.

All constants here are sizes, as in `exponents.py`.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32

from pallas_kernels.operands import Gradients, Keys, Outputs, PerQuery, Queries, Residuals
from rtcwm_jax.backends import exponents
from rtcwm_jax.backends.exponents import (
    NOT_FINITE,
    ByRow,
    Exponents,
    RowSizes,
    UsedRows,
    for_each_head,
    is_zero,
    largest_of,
    shifted,
    size_of,
    size_of_count,
    unfolded,
)
from rtcwm_jax.backends.interface import Call, Passes, Segment, Tangents
from rtcwm_jax.backends.xla import XLA

_LARGEST = 15  # Anything of this size can be rounded to float16.
_NORMAL = -13  # From this size on, float16 has all its bits.

# The kernels multiply dq and dk by their scale before rounding them, and this puts both in mid-range.
_SCALE = -15
# Logits are raised to this size, where softmax is still uniform. Otherwise q and k would underflow.
_SMALLEST_LOGITS = -17
# The product of these two leaves room for dP's sum over the head dim, and the rest for a P near 1 / keys.
_V, _DOUT = 9, 2
_DLSE = 13
# Past this size, a float32 LSE no longer gives P to TF32's accuracy.
_LSE = 13
# The kernels keep a weight to 2**-25 of its row's largest, so rows of v may differ in size by this much.
_V_SPREAD = 14
# Rows of v, and of q and k, that are smaller than these may make whole gradients underflow.
_SMALL_V, _SMALL_QK = _V - 5, 5
# A channel of v may be this much smaller than the largest, and still has all its bits.
_CHANNEL_SPREAD = _V - _NORMAL
# Where v is large in other channels than the cotangent, dP may fall short of their product by this much.
_DP_SHORTFALL = 12
# The tangents of the logits and of v have at most these sizes, and the output's must have this much.
_DS, _DV, _SMALLEST_TANGENT = 3, 12, -8


def _shared_offset(keys: tuple[Keys, ...], seen: list[UsedRows]) -> tuple[Array, Array]:
    """Returns each channel's offset, and the largest magnitude that is left without it.

    The offset is the middle of the channel's range, but at most twice the key nearest zero. So taking it off
    makes no key larger, and one token cannot cost another its accuracy, as it could through the mean.
    """
    pairs = [(k, used[..., None]) for k, used in zip(keys, seen, strict=True)]
    high = largest_of(*(jnp.where(used, k, -jnp.inf).max(1) for k, used in pairs))
    low = exponents.smallest_of(*(jnp.where(used, k, jnp.inf).min(1) for k, used in pairs))
    low, high = (jnp.where(low > high, 0, x) for x in (low, high))
    offset = (low / 2 + high / 2).clip(jnp.minimum(2 * high, 0), jnp.maximum(2 * low, 0))
    return offset, jnp.maximum(high - offset, offset - low)


def _narrowed(x: ByRow, exponent: Exponents, used: UsedRows) -> Array:
    return jnp.where(used[..., None], shifted(x, exponent), 0).astype(jnp.float16)


class _Narrowing:
    """A float32 call as a float16 one.

    Attributes:
        call: the float16 call, with the same logits up to a constant in each row.
        fits: whether each head is within float16's range.
        q_peak, k_peak: the sizes that q and k were given.
        q_shift, k_shift, v_shift: the exponents that the arrays were scaled by.
        dq_shift, dk_shift: a gradient of the float16 call is short by these, and by the cotangents' scaling.
    """

    def __init__(self, call: Call) -> None:
        self.original, operands = call, call.operands()
        q, keys, values = operands.q, operands.k, operands.v
        self.kv_heads = keys[0].shape[2]
        self.real, self.seen = exponents.rows_in_use(call)
        self.v_offset: Float32[Array, "batch kv_heads dim"] | None = None
        # The keys' offset magnifies the rounding of delta, and under a cap it must stay. Taking the values'
        # off instead makes delta small.
        if call.options.soft_cap:
            self.v_offset = _shared_offset(values, self.seen)[0]
            values = tuple(v - self.v_offset[:, None] for v in values)
        self.q, self.k, self.v = (
            self.sizes([q], [self.real]),
            *(self.sizes(x, self.seen) for x in (keys, values)),
        )
        self.v_channels = exponents.channel_sizes(values, self.kv_heads, self.seen)
        self.offset: Float32[Array, "batch kv_heads dim"] | None = None
        self.k_size = self.k.largest
        if not call.options.soft_cap:  # A cap is not the same for shifted logits.
            self.offset, left = _shared_offset(keys, self.seen)
            self.k_size = size_of(left).max(2)
            keys = tuple(k - self.offset[:, None] for k in keys)

        scale_size = size_of(call.scale)[:, None]
        logits = self.q.largest + self.k_size + scale_size
        both = jnp.where(is_zero(logits), 0, jnp.maximum(logits, _SMALLEST_LOGITS)) - _SCALE
        self.q_peak, self.k_peak = both // 2, (both + 1) // 2
        self.q_shift, self.k_shift = self.q_peak - self.q.largest, self.k_peak - self.k_size
        self.v_shift = _V - self.v.largest
        self.dq_shift, self.dk_shift = (scale_size - _SCALE - x for x in (self.k_shift, self.q_shift))
        self.fits = (
            (self.k_peak <= _LARGEST)
            & (self.v.largest - self.v.smallest <= _V_SPREAD)
            & (
                is_zero(self.v_channels) | (self.v.largest[..., None] - self.v_channels <= _CHANNEL_SPREAD)
            ).all(2)
            & (largest_of(self.q.largest, self.k_size, self.v.largest) < NOT_FINITE)
        )
        segments = tuple(
            Segment(_narrowed(k, self.k_shift, seen), _narrowed(v, self.v_shift, seen), mask)
            for k, v, (*_, mask), seen in zip(keys, values, call.segments, self.seen, strict=True)
        )
        scale = shifted(call.scale[:, None, None], _SCALE - scale_size)[:, 0, 0]
        self.call = Call(_narrowed(q, self.q_shift, self.real), segments, scale, call.options)

    def sizes(self, arrays: Any, used: Any = ()) -> RowSizes:
        return RowSizes.of(arrays, self.kv_heads, used)

    def times_v_shift(self, size: Exponents) -> Exponents:
        """Returns the size after scaling as v was. Zero stays zero, even if v is zero too."""
        return jnp.where(is_zero(size), size, size + self.v_shift)

    def scaled_offset(self) -> Queries | float:
        """Returns the gradient in q of what the offset adds to a row's logits."""
        if self.offset is None:
            return 0.0
        return for_each_head(self.offset * self.original.scale[:, None, None], self.original.q)

    def output_offset(self, lse: PerQuery) -> Queries | float:
        """Returns what the values' offset adds to the output."""
        if self.v_offset is None:
            return 0.0
        return jnp.where(lse[..., None] == -jnp.inf, 0, for_each_head(self.v_offset, self.original.q))

    def widened_output(self, out: Queries, lse: PerQuery) -> Queries:
        return shifted(out, -self.v_shift) + self.output_offset(lse)

    def offset_logit(self, q: Queries) -> PerQuery:
        return jnp.where(self.real, (q * self.scaled_offset()).sum(3), 0)


def _is_within_range(size: Exponents, at_least: Any, may_be_less: Any) -> Bool[Array, "batch kv_heads"]:
    return (size < NOT_FINITE) & ((size >= at_least) | may_be_less)


@dataclasses.dataclass(frozen=True)
class Float32Passes:
    """Runs float32 calls on `kernels`, which take float16."""

    kernels: Passes

    def forward(self, call: Call) -> Residuals:
        narrow = _Narrowing(call := call.with_arrays(unfolded(call.arrays())))
        out, lse, error = self.kernels.forward(narrow.call.with_options(keeps_rounding_error=True))
        assert error is not None
        lse += narrow.offset_logit(call.q)

        def widen() -> Residuals:
            return Residuals(narrow.widened_output(out.astype(jnp.float32) + error, lse), lse)

        return lax.cond(narrow.fits.all(), widen, lambda: XLA.forward(call))

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        narrow = _Narrowing(call := call.with_arrays(unfolded(call.arrays())))
        cotangents, has_keys = unfolded(cotangents), residuals.lse != -jnp.inf
        key_count = sum(segment.k.shape[1] for segment in call.segments)
        query_count = call.q.shape[1] * call.q.shape[2] // narrow.kv_heads
        dout_channels = exponents.channel_sizes([cotangents.out], narrow.kv_heads, [has_keys])
        dout_size, dlse_size = dout_channels.max(2), narrow.sizes([cotangents.lse], [has_keys]).largest
        dp_size = (dout_channels + narrow.v_channels).max(2)
        shortfall = jnp.where(is_zero(dp_size), 0, dout_size + narrow.v.largest - dp_size)
        dlse = jnp.where(has_keys, cotangents.lse, 0)
        # Lowering the LSE by this gain keeps a P of 1 / keys normal, and the cotangents make up for it.
        gain = max(size_of_count(key_count) - 1 + _NORMAL, 0)
        dv_shift = largest_of(dout_size - _DOUT, narrow.times_v_shift(dlse_size) - _DLSE)
        ds_shift = dv_shift - narrow.v_shift

        out = shifted(residuals.out - narrow.output_offset(residuals.lse), narrow.v_shift)
        # XLA may skip a conversion that is undone, and delta must come from the dO that the kernels read.
        rounded = lax.reduce_precision(out, exponent_bits=5, mantissa_bits=10)
        dout = lax.optimization_barrier(_narrowed(cotangents.out, -dv_shift - gain, has_keys))
        lse = residuals.lse - narrow.offset_logit(call.q) - gain * math.log(2)
        gradients = self.kernels.backward(
            narrow.call,
            Residuals(rounded.astype(jnp.float16), lse, (out - rounded).astype(jnp.float16)),
            Outputs(dout, shifted(dlse, -ds_shift - gain)),
        )
        # Partial sums are rounded outside the kernels, and the checks must see it if that overflows.
        dq, dk, dv = jax.tree.map(lax.optimization_barrier, gradients)

        def is_intact(
            gradients: Any, factor: RowSizes, shift: Exponents, peak: Exponents, terms: int
        ) -> Array:
            """Checks dq or dk, each of whose entries is a sum of `terms` products of dS and `factor`."""
            # Each dS is off by up to 2**-25, and the sum must be 2**11 times the noise from that.
            floor = jnp.maximum(_SCALE + peak - 15 + size_of_count(terms) // 2, _NORMAL)
            # Where no row is small, a small gradient comes from cancellation, as it would in float32.
            no_small_rows = (narrow.v.smallest + narrow.v_shift - shortfall >= _SMALL_V) & (
                factor.smallest + shift >= _SMALL_QK
            )
            is_exact = is_zero(ds_shift) | is_zero(-shift)
            return _is_within_range(narrow.sizes(gradients).largest, floor, no_small_rows | is_exact)

        fits = (
            narrow.fits
            & (shortfall <= _DP_SHORTFALL)
            & (narrow.sizes([residuals.lse], [has_keys]).largest <= _LSE)
            & is_intact([dq], narrow.k, narrow.k_shift, narrow.k_peak, key_count)
            & is_intact(dk, narrow.q, narrow.q_shift, narrow.q_peak, query_count)
            & _is_within_range(narrow.sizes(dv).largest, _NORMAL, is_zero(dout_size))
        )

        def widen() -> Gradients:
            return Gradients(
                shifted(dq, ds_shift + narrow.dq_shift) + dlse[..., None] * narrow.scaled_offset(),
                tuple(shifted(x, ds_shift + narrow.dk_shift) for x in dk),
                tuple(shifted(x, dv_shift) for x in dv),
            )

        # `xla` needs the LSE of its own logits, which are rounded differently.
        return lax.cond(fits.all(), widen, lambda: XLA.backward(call, XLA.forward(call), cotangents))

    def tangent(self, call: Call, tangents: Tangents) -> tuple[Outputs, Outputs]:
        narrow = _Narrowing(call := call.with_arrays(unfolded(call.arrays())))
        dq, dk, dv = tangents = unfolded(tangents)
        dq_size = narrow.sizes([dq], [narrow.real]).largest + narrow.dq_shift
        dk_size, dv_size = (narrow.sizes(x, narrow.seen).largest for x in (dk, dv))
        # The kernel adds up the three terms, so they share one shift.
        of_logits = largest_of(dq_size, dk_size + narrow.dk_shift) - jnp.minimum(
            _DS - _SCALE - narrow.k_peak, _LARGEST
        )
        shift = largest_of(of_logits, narrow.times_v_shift(dv_size) - _DV)
        primal, (dout, dlse) = self.kernels.tangent(
            narrow.call,
            Tangents(
                _narrowed(dq, narrow.dq_shift - shift, narrow.real),
                tuple(_narrowed(x, narrow.dk_shift - shift, y) for x, y in zip(dk, narrow.seen, strict=True)),
                tuple(_narrowed(x, narrow.v_shift - shift, y) for x, y in zip(dv, narrow.seen, strict=True)),
            ),
        )
        is_constant = is_zero(dv_size) & (is_zero(of_logits) | is_zero(narrow.v.largest))
        fits = narrow.fits & _is_within_range(narrow.sizes([dout]).largest, _SMALLEST_TANGENT, is_constant)
        if call.options.return_lse or call.options.has_sinks:
            fits &= _is_within_range(narrow.sizes([dlse]).largest, _NORMAL, is_zero(of_logits))

        def widen() -> tuple[Outputs, Outputs]:
            of_offset = jnp.where(primal.lse == -jnp.inf, 0, narrow.offset_logit(dq))
            return (
                Outputs(narrow.widened_output(*primal), primal.lse + narrow.offset_logit(call.q)),
                Outputs(shifted(dout, shift - narrow.v_shift), shifted(dlse, shift) + of_offset),
            )

        return lax.cond(fits.all(), widen, lambda: XLA.tangent(call, tangents))
