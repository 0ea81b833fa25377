"""A step's attention over the arrays of either cache."""

from collections.abc import Sequence
from typing import Any

from pallas_kernels.operands import Queries
from rtcwm_jax.core.arguments import check_call
from rtcwm_jax.core.attention import attend_segments
from rtcwm_jax.streaming.budget import Budget, KeyArray, checked_budget, within_budget


def attend_arrays(
    q: Queries, arrays: Sequence[KeyArray], budget: Budget, options: dict[str, Any], q_runs: int = 1
) -> Any:
    """The last array has the step's own keys. The queries are `q_runs` equal runs, which each see alike."""
    if (budget := checked_budget(budget)) is not None and 0 not in q.shape[:2]:
        call = check_call(
            q,
            (arrays[-1][:3],),
            None,
            is_causal=options.get("is_causal", False),
            return_lse=False,
            reproducible=False,
        )
        arrays = [*arrays[:-1], arrays[-1]._replace(mask=call.segments[0].mask)]
        arrays = within_budget(q, arrays, budget, q_runs, call.options.is_causal)
    return attend_segments(q, tuple(array[:3] for array in arrays), **options)
