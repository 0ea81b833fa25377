"""Runs of known lengths: each call gets exactly its own queries and keys."""

import functools

import numpy as np
from jaxtyping import Int32

from rtcwm_jax.backends.interface import Call
from rtcwm_jax.backends.prefix.plan import MAX_CALLS, Cuts, Plan
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.block_causal import FrameMask
from rtcwm_jax.masks.df_mask import StaticSpanMask
from rtcwm_jax.masks.documents import StaticDocuments
from rtcwm_jax.masks.run_mask import StaticRunMask
from rtcwm_jax.masks.tables.runs import Runs

Starts = Int32[np.ndarray, " runs"]


def takes(call: Call) -> bool:
    kinds = StaticRunMask, StaticSpanMask, FrameMask, StaticDocuments
    return len(call.segments) == 1 and isinstance(call.segments[0].mask, kinds)


def _starts(mask: Mask) -> list[Starts]:
    """The first row of each run of queries, and of keys, within which the mask does not change."""
    if isinstance(mask, FrameMask):
        lengths = mask._lengths, np.full(mask.shape[3] // mask._frame_rows, mask._frame_rows)
    elif isinstance(mask, StaticDocuments):
        lengths = np.array(mask._lengths), np.array(mask._lengths)
    else:
        runs = layout_of(mask)
        assert isinstance(runs, Runs)
        lengths = np.asarray(runs.q_lengths[0]), np.asarray(runs.kv_lengths[0])
    return [(x.cumsum() - x)[x > 0].astype(np.int32) for x in lengths]


def _cuts(starts: Starts, rows: int, taken: np.ndarray) -> Cuts:
    """`taken` is bool [calls, runs]. Neighbours that the same calls take become one run."""
    differs = np.r_[True, (taken[:, 1:] != taken[:, :-1]).any(0)]
    lengths = np.diff(starts[differs], append=rows)
    return Cuts(lengths.tolist(), [np.flatnonzero(runs).tolist() for runs in taken[:, differs]])


@functools.lru_cache(maxsize=16)
def _plan(mask: Mask) -> Plan | str:
    """Or why there is none."""
    layout, (q_starts, kv_starts) = layout_of(mask), _starts(mask)
    # A whole span has a prefix form in any geometry: a call for each chunk, and one for the static rows.
    most = max(MAX_CALLS, 2 * mask.geometry.span_chunks + 1 if isinstance(mask, StaticSpanMask) else 0)
    askers: dict[bytes, list[int]] = {}
    for first in range(0, len(q_starts), MAX_CALLS):
        allows = np.asarray(layout.allowed(q_starts[first : first + MAX_CALLS], kv_starts))[0, 0]
        for run in np.flatnonzero(allows.any(1)).tolist():
            askers.setdefault(allows[run].tobytes(), []).append(first + run)
        if len(askers) > most:
            return f"the mask's prefix form would need more than {most} calls"
    if not askers:
        return "a mask that allows no pair has no prefix form"
    asking = np.array([np.isin(np.arange(len(q_starts)), runs) for runs in askers.values()])
    seen = np.array([np.frombuffer(keys, bool) for keys in askers])
    return Plan(_cuts(q_starts, mask.shape[2], asking), _cuts(kv_starts, mask.shape[3], seen), None)


def refusal(call: Call) -> str | None:
    found = _plan(call.segments[0].mask)
    return found if isinstance(found, str) else None


def plan(call: Call) -> Plan:
    mask = call.segments[0].mask
    found, (q_rows, kv_rows) = _plan(mask), mask.shape[2:]
    assert isinstance(found, Plan)
    if call.options.is_causal and q_rows > kv_rows:  # the first queries see no key
        return found._replace(queries=Cuts([q_rows - kv_rows, kv_rows], [[1]]))
    return found
