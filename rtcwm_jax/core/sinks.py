"""Attention sinks. They only enlarge softmax's denominator, so they follow from the output and the LSE."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.operands import Outputs
from rtcwm_jax.sharding.placement import explicit_sharding

Sinks = Float[Array, " heads"]


def with_sinks(outputs: Outputs, sinks: Sinks, dtype: DTypeLike) -> Outputs:
    out, lse = outputs
    if sharding := explicit_sharding(sinks):  # A parameter may be split over other mesh axes than the heads.
        sinks = jax.sharding.reshard(sinks, sharding.update(spec=jax.P()))
    sinks = sinks.astype(jnp.float32)[None, None]
    # Where either is -inf, selecting keeps NaN out of the derivatives, even from a padding row's cotangent.
    has_keys, has_sink = lse != -jnp.inf, sinks != -jnp.inf
    of_keys, of_sink, has_both = (
        jnp.where(has_keys, lse, 0),
        jnp.where(has_sink, sinks, 0),
        has_keys & has_sink,
    )
    # This is a sigmoid whose derivative stays accurate where the sink has almost no weight.
    share = jnp.where(has_both, jnp.exp(-jax.nn.softplus(of_sink - of_keys)), 1)
    alone = jnp.where(has_keys, of_keys, jnp.where(has_sink, of_sink, -jnp.inf))
    total = jnp.where(has_both, jnp.logaddexp(of_keys, of_sink), alone)
    return Outputs((out * share[..., None]).astype(dtype), total)
