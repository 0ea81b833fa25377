"""Plans the calls for runs of static lengths, where each call gets exactly its own queries and keys."""

import functools

import jax
import numpy as np
from jaxtyping import Int32

from rtcwm_jax.backends.interface import Call
from rtcwm_jax.backends.prefix.plan import MAX_CALLS, CallPlan, StaticRoutes
from rtcwm_jax.masks.base import Mask, layout_of

Starts = Int32[np.ndarray, " runs"]


def takes(call: Call) -> bool:
    mask = call.segments[0].mask
    return len(call.segments) == 1 and not jax.tree.leaves(mask) and layout_of(mask).runs() is not None


def _routes(starts: Starts, rows: int, taken: np.ndarray) -> StaticRoutes:
    """Builds routes from `taken`, bool [calls, runs], merging adjacent runs that the same calls take."""
    differs = np.r_[True, (taken[:, 1:] != taken[:, :-1]).any(0)]
    lengths = np.diff(starts[differs], append=rows)
    return StaticRoutes(lengths.tolist(), [np.flatnonzero(runs).tolist() for runs in taken[:, differs]])


@functools.lru_cache(maxsize=16)
def _plan(mask: Mask) -> CallPlan | str:
    """Plans a call for each distinct set of visible keys, or says why that cannot be done."""
    layout = layout_of(mask)
    runs = layout.runs()
    assert runs and runs.lengths
    q_starts, kv_starts = ((x.cumsum() - x)[x > 0].astype(np.int32) for x in runs.lengths)
    # There is no limit on calls that take prefixes of just two orders of the keys, as a whole span's do.
    max_calls = max(MAX_CALLS, sum(map(len, (runs.chains or [])[:2])))
    runs_by_keys: dict[bytes, list[int]] = {}
    for first in range(0, len(q_starts), MAX_CALLS):
        allows = np.asarray(layout.allowed(q_starts[first : first + MAX_CALLS], kv_starts))[0, 0]
        for run in np.flatnonzero(allows.any(1)).tolist():
            runs_by_keys.setdefault(allows[run].tobytes(), []).append(first + run)
        if len(runs_by_keys) > max_calls:
            return f"the mask's prefix form would need more than {max_calls} calls"
    if not runs_by_keys:
        return "a mask that allows no pair has no prefix form"
    queries = np.array([np.isin(np.arange(len(q_starts)), runs) for runs in runs_by_keys.values()])
    seen = np.array([np.frombuffer(keys, bool) for keys in runs_by_keys])
    return CallPlan(_routes(q_starts, mask.shape[2], queries), _routes(kv_starts, mask.shape[3], seen), None)


def refusal(call: Call) -> str | None:
    found = _plan(call.segments[0].mask)
    return found if isinstance(found, str) else None


def plan(call: Call) -> CallPlan:
    mask = call.segments[0].mask
    found, (q_rows, kv_rows) = _plan(mask), mask.shape[2:]
    assert isinstance(found, CallPlan)
    if call.options.is_causal and q_rows > kv_rows:  # The first queries see no key.
        return found._replace(queries=StaticRoutes([q_rows - kv_rows, kv_rows], [[1]]))
    return found
