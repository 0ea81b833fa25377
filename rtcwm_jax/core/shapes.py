"""Shapes that no backend has to know of: empty arrays, values with their own head dim, a symbolic batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.export import is_symbolic_dim

from pallas_kernels.operands import Outputs
from rtcwm_jax.backends.interface import Call, Segment
from rtcwm_jax.checks import sample_by_sample
from rtcwm_jax.masks.run_mask import everything

Attend = Callable[[Call], Outputs]


def without_empty_segments(call: Call) -> Call:
    """Keeps the last segment if all are empty."""
    segments = tuple(segment for segment in call.segments if segment.k.shape[1])
    if segments and not call.segments[-1].k.shape[1]:
        call = call.with_options(is_causal=False)
    return call._replace(segments=segments or call.segments[-1:])


def has_no_pairs(call: Call) -> bool:
    return 0 in (*call.q.shape[:2], call.segments[-1].k.shape[1])


def _map_arrays(function: Callable[[Any], Any], call: Call) -> Call:
    segments = tuple(Segment(function(k), function(v), mask) for k, v, mask in call.segments)
    return call._replace(q=function(call.q), segments=segments)


def _dims(call: Call) -> tuple[int, int]:
    """The head dim of the values, and the one that backends get for all arrays."""
    value_dim = call.segments[-1].v.shape[3]
    return value_dim, max(value_dim, call.q.shape[3])


def as_backends_see(call: Call) -> Call:
    """The call with the shapes that `with_any_shapes` hands on."""
    batch, (_, dim) = call.q.shape[0], _dims(call)
    if has_no_pairs(call):  # no backend runs it, so it is judged as a call of one pair
        x: Any = jax.ShapeDtypeStruct((1, 1, 1, dim), call.q.dtype)
        return call._replace(q=x, segments=(Segment(x, x, everything(1, 1)),))
    if is_symbolic_dim(batch):
        masks = (
            segment._replace(mask=jax.tree.map(lambda x: x[:1], segment.mask)) for segment in call.segments
        )
        call, batch = call._replace(segments=tuple(masks)), 1
    return _map_arrays(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:3], dim), x.dtype), call)


def with_any_shapes(attend: Attend, call: Call) -> Outputs:
    value_dim, dim = _dims(call)
    # Channels of zeros change no score.
    call = _map_arrays(
        lambda x: jnp.pad(x, [(0, 0)] * 3 + [(0, dim - x.shape[3])]) if x.shape[3] < dim else x, call
    )
    if has_no_pairs(call):
        out, lse = jnp.zeros_like(call.q), jnp.full_like(call.q[..., 0], -jnp.inf, jnp.float32)
    elif is_symbolic_dim(call.q.shape[0]):
        out, lse = sample_by_sample(attend, call)
    else:
        out, lse = attend(call)
    return Outputs(out[..., :value_dim], lse)
