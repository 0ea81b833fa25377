"""Runs of known lengths: each call gets exactly its own queries and keys, cut out and joined."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.operands import Queries
from rtcwm_jax.backends.call import Call
from rtcwm_jax.backends.prefix.unmasked import MAX_CALLS, Unmasked
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.frames import FrameMask
from rtcwm_jax.masks.run_tables import Runs
from rtcwm_jax.masks.runs import StaticRunMask
from rtcwm_jax.masks.span import StaticSpanMask


def takes(call: Call) -> bool:
    return len(call.segments) == 1 and isinstance(
        call.segments[0].mask, StaticRunMask | StaticSpanMask | FrameMask
    )


def _runs(mask: Mask) -> Runs:
    runs = mask._as_runs() if isinstance(mask, FrameMask) else layout_of(mask)
    assert isinstance(runs, Runs)
    return runs


@functools.lru_cache(maxsize=16)
def _askers(mask: Mask) -> list[tuple[list[int], list[int]]] | None:
    """(runs of queries, the runs of keys that they see) for each call, unless there are too many."""
    if isinstance(mask, FrameMask) and len(mask._lengths) > MAX_CALLS:
        return None
    runs = _runs(mask)
    askers: dict[tuple[int, ...], list[int]] = {}
    for run in np.flatnonzero(runs.q_lengths[0]).tolist():
        if seen := np.flatnonzero(runs.allows[0, run] & (runs.kv_lengths[0] > 0)).tolist():
            askers.setdefault(tuple(seen), []).append(run)
        if len(askers) > MAX_CALLS:
            return None
    return [(asking, list(seen)) for seen, asking in askers.items()]


def refusal(call: Call) -> str | None:
    if _askers(call.segments[0].mask) is None:
        return f"the mask's prefix form would need more than {MAX_CALLS} calls"
    return None


def attend(unmasked: Unmasked, call: Call) -> Queries:
    ((k, v, mask),) = call.segments
    runs = _runs(mask)
    q_lengths, kv_lengths, askers = runs.q_lengths[0], runs.kv_lengths[0], _askers(mask) or []
    if call.options.is_causal and (blind := call.q.shape[1] - k.shape[1]) > 0:
        q_lengths, askers = np.array([blind, k.shape[1]]), [([1], [0])]
    queries = lax.split(call.q, q_lengths.tolist(), axis=1)
    # A run of keys gets a gradient from each call that sees it; widening first sums those in float32.
    keys, values = (lax.split(x.astype(jnp.float32), kv_lengths.tolist(), axis=1) for x in (k, v))

    outs = [jnp.zeros_like(run, shape=(*run.shape[:3], v.shape[3])) for run in queries]
    for asking, seen in askers:
        out = unmasked(
            call,
            jnp.concatenate([queries[run] for run in asking], 1),
            jnp.concatenate([keys[run] for run in seen], 1),
            jnp.concatenate([values[run] for run in seen], 1),
        )
        for run, piece in zip(asking, lax.split(out, q_lengths[asking].tolist(), axis=1), strict=True):
            outs[run] = piece
    return jnp.concatenate(outs, 1)
