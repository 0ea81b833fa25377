"""Plans the calls for runs of traced lengths and for caches: each gets fixed buffers and their real lengths.

In a chain, each call sees all the keys that the one before it sees. So its calls take prefixes of one order
of the keys, and share one buffer of them.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from rtcwm_jax.backends.interface import Call
from rtcwm_jax.backends.prefix.plan import MAX_CALLS, CallLengths, CallPlan, RowOrder, TracedRoutes
from rtcwm_jax.checks import usual_modes
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.tables.layout import Chains, RunGroup

_MAX_CHAINS = 8  # Each chain needs a copy of the keys and values.


def _chains_of_masks(masks: list[Mask], rows: int) -> Chains | None:
    structures = [runs for mask in masks if (runs := layout_of(mask).runs()) and runs.keys_by_run]
    if len(structures) < len(masks):
        return None
    if structures[0].chains:
        return structures[0].chains
    # A cache's masks have one run of queries, or all the same runs of equal length.
    count, is_cache = max(runs.q_runs for runs in structures), len(masks) > 1
    return [[RunGroup((run,), rows // count if is_cache else rows, not is_cache)] for run in range(count)]


@functools.lru_cache(maxsize=64)
@usual_modes()
def _chains_of_shapes(tree: Any, shapes: tuple[jax.ShapeDtypeStruct, ...], rows: int) -> Chains | None:
    found = []  # Only the chains may outlive the trace, since a layout holds tracers.
    jax.eval_shape(lambda masks: found.append(_chains_of_masks(masks, rows)), tree.unflatten(shapes))
    return found[0]


def _chains(call: Call) -> Chains | None:
    """Returns the chains, which depend only on the masks' shapes, so nothing runs on a device."""
    leaves, tree = jax.tree.flatten([segment.mask for segment in call.segments])
    return _chains_of_shapes(
        tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), call.q.shape[1]
    )


def refusal(call: Call) -> str | None:
    chains = _chains(call)
    if chains is None:
        return "only masks of runs, such as df_mask, run_mask and block_causal, have a prefix form"
    if len(chains) > _MAX_CHAINS:
        return f"the mask's prefix form would need more than {_MAX_CHAINS} copies of the keys"
    if sum(map(len, chains)) > MAX_CALLS:
        return f"the mask's prefix form would need more than {MAX_CALLS} calls"
    return None


class _Visibility(NamedTuple):
    """What the queries see of one segment."""

    run_of_query: Int32[Array, "batch q_rows"]
    sees: Bool[Array, "batch q_runs kv_rows"]

    @classmethod
    def of(cls, mask: Mask, batch: int) -> "_Visibility":
        runs = layout_of(mask).runs()
        assert runs and runs.keys_by_run
        return cls(*(jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in runs.keys_by_run()))


def plan(call: Call) -> CallPlan:
    """Orders the queries for each call, and the keys for each chain."""
    views = [_Visibility.of(segment.mask, len(call.q)) for segment in call.segments]
    finest = max(views, key=lambda view: view.sees.shape[1])
    runs = finest.sees.shape[:2]
    sees = jnp.concatenate([jnp.broadcast_to(x, (*runs, x.shape[2])) for _, x in views], 2)
    # XLA's CPU compiler aborts when counting over an array with a constant tail, which a streaming step's
    # has.
    sees = lax.optimization_barrier(sees)
    query_orders, key_orders = [], []
    chains = _chains(call) or []
    for chain in chains:
        seen = jnp.stack([sees[:, group.runs[0]] for group in chain], 1)
        queries = []
        for (own_runs, capacity, _), sees_any in zip(chain, seen.any(2).T, strict=True):
            in_call = jnp.isin(finest.run_of_query, np.array(own_runs, np.int32)) & sees_any[:, None]
            queries.append(RowOrder.of(in_call[:, None], capacity))
        keys = RowOrder.of(seen, sees.shape[2])
        has_queries = jnp.concatenate([order.lengths for order in queries]) > 0
        query_orders += queries
        key_orders.append(keys._replace(lengths=jnp.where(has_queries, keys.lengths, 0)))
    counts = (jnp.concatenate([order.lengths for order in each]) for each in (query_orders, key_orders))
    # A call with no queries gets one query of zeros, whose result is not read.
    lengths = list(map(CallLengths, *(jnp.maximum(count, 1) for count in counts)))
    may_be_short = frozenset(i for i, group in enumerate(itertools.chain(*chains)) if group.may_be_short)
    return CallPlan(TracedRoutes(query_orders), TracedRoutes(key_orders), lengths, may_be_short)
