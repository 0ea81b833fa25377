"""Runs of traced lengths, and caches: each call gets fixed buffers, and how many of their rows count.

Calls whose keys are prefixes of one order share one buffer of keys. Those calls are a *chain*.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from pallas_kernels.bits import AnyArray
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.backends.prefix.plan import MAX_CALLS, Gathers, Lengths, Order, Plan
from rtcwm_jax.geometry import DUV, STATIC, VIDEO, span_labels
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.df_mask import PaddedSpanMask
from rtcwm_jax.masks.run_mask import PaddedRunMask, StaticRunMask
from rtcwm_jax.masks.tables.layout import each_sample, rank
from rtcwm_jax.masks.tables.runs import Runs
from rtcwm_jax.streaming.first_keys import FirstKeys
from rtcwm_jax.streaming.seen_frames import SeenFrames

_MAX_CHAINS = 8  # each is a copy of the keys and values


class _Askers(NamedTuple):
    """The queries of one call: runs that see the same keys, and the most rows that they can have."""

    runs: list[int]
    room: int
    is_loose: bool = False  # they may be far fewer, and still some


def _span_chains(mask: PaddedSpanMask) -> list[list[_Askers]]:
    rows, geometry = mask.capacity, mask.geometry
    roles = np.array(span_labels(rows // geometry.chunk_rows, geometry))[:, 0]
    static, proxy, video = (np.flatnonzero(roles == role).tolist() for role in (STATIC, DUV, VIDEO))
    proxies = [_Askers([run], max(rows // geometry.span_chunks, 1), True) for run in proxy]
    videos = [_Askers([run], geometry.chunk_rows) for run in video]
    # Later video chunks have lost sight of the first, so each needs an order of its own.
    growing, sliding = videos[: geometry.span_chunks], videos[geometry.span_chunks :]
    return [proxies, [_Askers(static, rows, True), *growing], *([chunk] for chunk in sliding)]


def _count_query_runs(mask: Mask) -> int | None:
    match mask:
        case FirstKeys():
            return 1
        case SeenFrames():
            return mask.seen.shape[1]
        case StaticRunMask():
            return len(mask._q_lengths)
        case PaddedRunMask():
            return mask._q_lengths.shape[-1]
    return None


def _chains(call: Call) -> list[list[_Askers]] | None:
    """A cache's masks have one run of queries, or all the same runs of equal length."""
    masks = [segment.mask for segment in call.segments]
    if isinstance(masks[0], PaddedSpanMask):
        return _span_chains(masks[0])
    counts = [_count_query_runs(mask) or 0 for mask in masks]
    if not all(counts):
        return None
    is_loose = len(masks) == 1
    room = call.q.shape[1] if is_loose else call.q.shape[1] // max(counts)
    return [[_Askers([run], room, is_loose)] for run in range(max(counts))]


def refusal(call: Call) -> str | None:
    chains = _chains(call)
    if chains is None:
        return "only masks of runs, such as df_mask, run_mask and block_causal, have a prefix form"
    if len(chains) > _MAX_CHAINS:
        return f"the mask's prefix form would need more than {_MAX_CHAINS} copies of the keys"
    if sum(map(len, chains)) > MAX_CALLS:
        return f"the mask's prefix form would need more than {MAX_CALLS} calls"
    return None


def _run_of_row(lengths: Int32[AnyArray, "batch runs"], rows: int) -> Int32[AnyArray, "batch rows"]:
    """Padding is one run more."""
    return each_sample(lambda each: rank(each.cumsum(), np.arange(rows, dtype=np.int32)), lengths)


class _View(NamedTuple):
    """What the queries see of one segment."""

    run_of_query: Int32[Array, "batch q_rows"]
    sees: Bool[Array, "batch q_runs kv_rows"]

    @classmethod
    def of(cls, mask: Mask, batch: int) -> "_View":
        layout, (q_rows, kv_rows) = layout_of(mask), mask.shape[2:]
        if isinstance(layout, Runs):
            q_lengths, kv_lengths, allows = layout._repaired()
            run_of_key = _run_of_row(kv_lengths, kv_rows)[:, None]
            runs = _run_of_row(q_lengths, q_rows)
            sees = jnp.take_along_axis(allows, run_of_key, 2, mode="fill", fill_value=False)
        else:
            run_rows, queries = q_rows // (_count_query_runs(mask) or 1), np.arange(q_rows, dtype=np.int32)
            runs = jnp.asarray(queries[None] // run_rows)
            sees = jnp.asarray(layout.allowed(queries[::run_rows], np.arange(kv_rows, dtype=np.int32))[:, 0])
        return cls(*(jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in (runs, sees)))


def plan(call: Call) -> Plan:
    """An order of the queries for each call, and of the keys for each chain."""
    views = [_View.of(segment.mask, len(call.q)) for segment in call.segments]
    finest = max(views, key=lambda view: view.sees.shape[1])
    runs = finest.sees.shape[:2]
    sees = jnp.concatenate([jnp.broadcast_to(x, (*runs, x.shape[2])) for _, x in views], 2)
    # XLA's CPU compiler aborts on counting an array that it can tell ends in a constant, as a step's does.
    sees = lax.optimization_barrier(sees)
    query_orders, key_orders = [], []
    chains = _chains(call) or []
    for chain in chains:
        seen = jnp.stack([sees[:, askers.runs[0]] for askers in chain], 1)
        queries = []
        for (own_runs, room, _), sees_any in zip(chain, seen.any(2).T, strict=True):
            asks = jnp.isin(finest.run_of_query, np.array(own_runs, np.int32)) & sees_any[:, None]
            queries.append(Order.of(asks[:, None], room))
        keys = Order.of(seen, sees.shape[2])
        is_asked = jnp.concatenate([order.lengths for order in queries]) > 0
        query_orders += queries
        key_orders.append(keys._replace(lengths=jnp.where(is_asked, keys.lengths, 0)))
    counts = (jnp.concatenate([order.lengths for order in each]) for each in (query_orders, key_orders))
    # A call that nobody asks for gets one query of zeros, whose result is not read.
    lengths = list(map(Lengths, *(jnp.maximum(count, 1) for count in counts)))
    loose = frozenset(index for index, askers in enumerate(itertools.chain(*chains)) if askers.is_loose)
    return Plan(Gathers(query_orders), Gathers(key_orders), lengths, loose)
