"""Handles the shapes that backends never see: empty arrays, a separate value head dim, a symbolic batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.export import is_symbolic_dim

from pallas_kernels.operands import Outputs
from rtcwm_jax.backends.interface import Call, Segment
from rtcwm_jax.checks import sample_by_sample
from rtcwm_jax.core.quantized import widened
from rtcwm_jax.masks.base import layout_of
from rtcwm_jax.masks.run_mask import everything

Attend = Callable[[Call], Outputs]


def without_empty_segments(call: Call) -> Call:
    """Drops the segments that have no keys, but keeps the last one if all are empty."""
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
    """Returns the values' head dim, and the one to which all arrays are padded for a backend."""
    value_dim = call.segments[-1].v.shape[3]
    return value_dim, max(value_dim, call.q.shape[3])


def backend_shapes(call: Call) -> Call:
    """Returns an abstract call with the shapes that `with_any_shapes` passes to a backend."""
    batch, (_, dim) = call.q.shape[0], _dims(call)
    if has_no_pairs(call):  # No backend runs it, so it is checked as one query and one key.
        x: Any = jax.ShapeDtypeStruct((1, 1, 1, dim), call.q.dtype)
        return call._replace(q=x, segments=(Segment(x, x, everything(1, 1)),))
    if is_symbolic_dim(batch):
        first_sample = functools.partial(jax.tree.map, lambda x: x[:1] if x.ndim else x)
        masks = (segment._replace(mask=first_sample(segment.mask)) for segment in call.segments)
        call, batch = call._replace(segments=tuple(masks)), 1
    return _map_arrays(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:3], dim), x.dtype), call)


def with_query_padding(attend: Attend, call: Call) -> Outputs:
    """Runs `attend` for each of the mask's groups of queries, which keep query padding out of the tables."""
    (k, v, whole), *others = call.segments
    if others or not (groups := whole._query_groups()):
        return attend(call)
    out, lse = jnp.zeros((), call.q.dtype), jnp.full((), -jnp.inf, jnp.float32)
    for queries, mask in groups:
        # An invalid sample stays NaN in all its rows.
        own = queries.swapaxes(1, 2) | ~layout_of(mask).valid()[:, None, None]
        part = attend(call._replace(q=jnp.where(own[..., None], call.q, 0), segments=(Segment(k, v, mask),)))
        out, lse = jnp.where(own[..., None], part.out, out), jnp.where(own, part.lse, lse)
    return Outputs(out, lse)


def with_any_shapes(attend: Attend, call: Call) -> Outputs:
    """Runs `attend`, which needs one head dim, arrays that are not empty and a concrete batch size."""
    value_dim, dim = _dims(call)
    call = call if value_dim == call.q.shape[3] else widened(call)
    # Padding the head dim with zeros changes no score.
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
