"""Loss scaling inside the backward pass, for kernels that round dS to float16.

dS is the cotangent times a weight near 1 / keys, so it underflows long before the gradients do.
"""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.operands import Gradients, Outputs, Residuals
from rtcwm_jax.backends.exponents import (
    RowSizes,
    real_rows,
    shifted,
    size_of,
    size_of_count,
    smallest_of,
    unfolded,
)
from rtcwm_jax.backends.interface import Call, Passes, Tangents

_MAX_GAIN = 26  # This takes float16's smallest number to 4.


@dataclasses.dataclass(frozen=True)
class Float16Passes:
    """Runs `kernels` with each head's cotangents raised by a power of two, if they are small."""

    kernels: Passes

    def forward(self, call: Call) -> Residuals:
        return self.kernels.forward(call)

    def tangent(self, call: Call, tangents: Tangents) -> tuple[Outputs, Outputs]:
        return self.kernels.tangent(call, tangents)

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        call, cotangents = call.with_arrays(unfolded(call.arrays())), unfolded(cotangents)
        operands, kv_heads = call.operands(), call.segments[0].k.shape[2]
        has_keys = residuals.lse != -jnp.inf
        real_keys = list(map(real_rows, operands.k, operands.kv_rows))
        q, dout, dlse = (RowSizes.of([x], kv_heads, [has_keys]).largest for x in (call.q, *cotangents))
        k, v = (RowSizes.of(x, kv_heads, real_keys).largest for x in (operands.k, operands.v))
        queries = size_of_count(call.q.shape[1] * call.q.shape[2] // kv_heads)
        ds = jnp.maximum(dout + v, dlse - 4)
        terms = ds + size_of(call.scale)[:, None] + jnp.maximum(q, k)
        # These leave room for the sums: over the queries in dv, the head dim in dS, and both in dk.
        room = smallest_of(min(2, 15 - queries) - dout, 9 - ds, min(5, 18 - queries) - terms)
        gain = room.clip(0, _MAX_GAIN)
        raised = shifted(cotangents.out, gain).astype(jnp.float16)
        gradients = self.kernels.backward(call, residuals, Outputs(raised, shifted(cotangents.lse, gain)))
        return jax.tree.map(lambda x: shifted(x, -gain).astype(jnp.float16), gradients)
