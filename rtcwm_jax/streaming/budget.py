"""`budget=`: one choice of blocks over all of a step's key arrays, by the rule of `select_blocks`.

Blocks are counted from the start of each array, as it is stored, so that no key moves.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from pallas_kernels.bits import AnyArray
from pallas_kernels.operands import Queries, pad_rows
from pallas_kernels.tables import count_tiles, join_keys
from rtcwm_jax import checks
from rtcwm_jax.backends.eight_bit import Calibration, EightBit, Stored
from rtcwm_jax.masks import selection_rule as rule
from rtcwm_jax.masks.base import Mask, layout_of, tile_map
from rtcwm_jax.masks.tables.explicit_axes import on_any_mesh, split_of
from rtcwm_jax.masks.tables.layout import TileFlags, prevent_folding
from rtcwm_jax.streaming.kept_blocks import BLOCK_KV, BLOCK_Q, KeptBlocks

PerBlock = Int32[Array, "batch key_blocks"]
Budget = float | Callable[[rule.Scores, PerBlock], Any] | None
SeenRows = Bool[AnyArray, "#batch rows"]
# The queries are this many equal runs that each see alike. None is one run that sees all the step's own keys.
QueryRuns = int | None

_NO_FRAME = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Timing:
    """Where an array's rows lie in their stream. The default is for static rows.

    Attributes:
        frames: how many consecutive frames it has room for.
        first_frame, first_row: the oldest of them, and where it starts. Later ones wrap round the end.
    """

    frames: int = dataclasses.field(default=0, metadata={"static": True})
    first_frame: Int32[Array, " *batch"] | int = _NO_FRAME
    first_row: Int32[Array, " *batch"] | int = 0

    def positions(self, rows: int) -> Int32[Array, "#batch rows"]:
        """Returns where each row comes in the order of the stream."""
        after = jnp.arange(rows, dtype=np.int32) - jnp.reshape(self.first_row, (-1, 1))
        return jnp.where(after < 0, after + rows, after)

    def frame_at(self, position: PerBlock, rows: int) -> PerBlock:
        frames = jnp.asarray(np.arange(rows) * self.frames // rows, np.int32)
        return jnp.reshape(self.first_frame, (-1, 1)) + frames.at[position].get(mode="clip")


class KeyArray(NamedTuple):
    """Keys and values that a step attends to, with what it sees of them."""

    k: Stored
    v: Stored
    mask: Any  # For the step's own keys it may be None, until the call is checked.
    timing: Timing


class _Ranking(NamedTuple):
    """The key blocks of all arrays side by side. `order` grows along the stream, and breaks ties."""

    scores: rule.Scores
    ranked: TileFlags
    on_diagonal: TileFlags
    order: PerBlock
    frames: PerBlock


def checked_budget(budget: Any) -> Budget:
    if budget is None or callable(budget):
        return budget
    try:
        return rule.checked_budget(budget)
    except ValueError as error:
        raise ValueError(f"{error}; it may also be a function of (scores, key_frames), or None") from None


def _joined(arrays: Sequence[Array]) -> Array:
    batch = checks.broadcast_size(*map(len, arrays))
    return jnp.concatenate([jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in arrays], 1)


def _seen_rows(mask: Mask, q_runs: int) -> SeenRows:
    """Flags the keys that any query sees."""
    _, _, q_rows, kv_rows = mask.shape
    queries, keys = np.arange(0, q_rows, q_rows // q_runs, dtype=np.int32), np.arange(kv_rows, dtype=np.int32)
    # With the barrier, XLA does not work these out again for each channel of each key.
    return prevent_folding(layout_of(mask).allowed(queries, keys).any((1, 2)))


def _eligible(masks: Sequence[Mask], is_causal: bool) -> rule.Eligible:
    """Applies the rule to queries that see different keys. Its `keys` are those of the last mask alone."""
    *held, own = masks
    # The step's own keys go first, since the rule must know whether the queries are the same tokens.
    tables = [tile_map(own, BLOCK_Q, BLOCK_KV, is_causal), *(tile_map(x, BLOCK_Q, BLOCK_KV) for x in held)]
    q_rows, own_rows = own.shape[2:]
    sight, diagonal = rule.Sight.of(join_keys(tables)), np.array([own_rows - q_rows], np.int32)
    eligible = rule.Eligible.of(sight, (BLOCK_Q, BLOCK_KV), (q_rows, own_rows), diagonal, diagonal == 0)
    return eligible._replace(ranked=jnp.roll(eligible.ranked, -count_tiles(own_rows, BLOCK_KV), 3))


def _rank(
    q: Queries,
    arrays: Sequence[KeyArray],
    calibration: Calibration | None,
    q_runs: QueryRuns,
    is_causal: bool,
) -> _Ranking:
    masks, lengths = [array.mask for array in arrays], [array.k.shape[1] for array in arrays]
    starts = np.cumsum([0, *(count_tiles(rows, BLOCK_KV) for rows in lengths)]).tolist()
    seen, queries = [_seen_rows(mask, q_runs or 1) for mask in masks], np.ones((1, 1, 1), bool)
    # Where all queries see alike and see each other, nothing can leak, and every block is ranked.
    if eligible := _eligible(masks, is_causal) if q_runs or is_causal else None:
        seen[-1], queries = eligible.keys[..., 0], eligible.queries

    # A GPU takes longer to launch these steps than to run them, so one reduction serves all the arrays.
    positions = [
        pad_rows(jnp.where(flags, BLOCK_KV * start + array.timing.positions(rows), -1), BLOCK_KV, -1)
        for array, flags, rows, start in zip(arrays, seen, lengths, starts, strict=False)
    ]
    by_block = _joined([x.reshape(len(x), -1, BLOCK_KV) for x in positions])
    counts, order = lax.optimization_barrier(((by_block >= 0).sum(2, dtype=np.float32), by_block.max(2)))

    sums, frames = [], []
    for array, flags, rows, start, end in zip(arrays, seen, lengths, starts, starts[1:], strict=False):
        if calibration and isinstance(k := array.k, EightBit):
            centered = rule.block_sums(k.codes, BLOCK_KV, flags[..., None], k.scales) * calibration.spread
            sums.append(centered + counts[:, start:end, None, None] * calibration.center)
        else:
            sums.append(rule.block_sums(array.k, BLOCK_KV, flags[..., None]))
        frames.append(array.timing.frame_at(order[:, start:end] - BLOCK_KV * start, rows))
    means = _joined(sums) / jnp.maximum(counts, 1)[..., None, None]
    scores = rule.block_scores(rule.block_means(q, BLOCK_Q, queries), means)

    q_rows, grid = np.array([q.shape[1]], np.int32), (scores.shape[2], starts[-1] - starts[-2])
    diagonal = rule.on_diagonal(grid, (BLOCK_Q, BLOCK_KV), q_rows, lengths[-1] - q_rows)
    diagonal = jnp.pad(diagonal, [(0, 0)] * 3 + [(starts[-2], 0)])
    ranked = eligible.ranked if eligible else (order >= 0)[:, None, None]
    return _Ranking(scores, ranked, diagonal, order, jnp.where(order >= 0, _joined(frames), _NO_FRAME))


def _keep_share(*arrays: Any, budget: float, **step: Any) -> TileFlags:
    ranking = _rank(*arrays, **step)
    candidates = ranking.ranked & ~ranking.on_diagonal
    best = rule.best_of(ranking.scores, candidates, budget, ranking.order[:, None, None])
    return prevent_folding(~candidates | best)


def _describe_blocks(*arrays: Any, **step: Any) -> tuple[Array, Array, Array]:
    """Returns the scores that a function may see, which blocks it may drop, and their frames in each head."""
    ranking = _rank(*arrays, **step)
    scores = jnp.where(ranking.ranked, ranking.scores, -jnp.inf)
    frames = jnp.broadcast_to(ranking.frames[:, None], (*scores.shape[:2], scores.shape[3]))
    return scores, jnp.broadcast_to(ranking.ranked, scores.shape), frames


@functools.partial(jax.jit, static_argnames=("function", "q_runs", "is_causal", "budget"))
def _compiled(function: Callable[..., Any], q: Queries, *keys: Any, **static: Any) -> Any:
    run = functools.partial(function, **static)
    if jax.export.is_symbolic_dim(q.shape[0]):
        run = functools.partial(checks.sample_by_sample, run)
    with checks.usual_modes():
        return on_any_mesh(run, split_of(q, 0), split_of(q, 2), *lax.stop_gradient((q, *keys)))


def _checked_keep(keep: Any, shape: tuple[int, ...]) -> TileFlags:
    keep = keep if isinstance(keep, jax.Array) else checks.as_array("what budget returns", keep)
    if keep.dtype != bool:
        raise TypeError(f"budget must return booleans, got {keep.dtype}")
    if keep.ndim > 4 or any(x not in (1, y) for x, y in zip(keep.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(
            f"what budget returns must broadcast to [batch, heads, q blocks, key blocks] = {shape}, "
            f"got {keep.shape}"
        )
    if keep.ndim in (2, 3) and len(keep) == shape[0] != 1:
        raise ValueError(
            f"what budget returns has shape {keep.shape}, whose first axis may be the batch or not; give it "
            "all four of [batch, heads, q blocks, key blocks], as in key_frames[:, None, None]"
        )
    return keep


def within_budget(
    q: Queries,
    arrays: Sequence[KeyArray],
    calibration: Calibration | None,
    budget: Budget,
    q_runs: QueryRuns,
    is_causal: bool,
) -> tuple[Queries, list[KeyArray]]:
    """Returns q, and the arrays with masks narrowed to the chosen blocks. The last has the step's keys."""
    checks.static_int("under a budget, the rows of k", arrays[-1].k.shape[1], 1)
    arrays = [array for array in arrays if array.k.shape[1]]
    step = {"q_runs": q_runs, "is_causal": is_causal}
    if callable(budget):  # It runs outside `jit`, so that a new function compiles nothing.
        scores, ranked, frames = _compiled(_describe_blocks, q, arrays, calibration, **step)
        chosen = _checked_keep(budget(scores, frames.max(1)), scores.shape)
        with checks.usual_modes():
            keep = ~ranked | chosen
    else:
        keep = _compiled(_keep_share, q, arrays, calibration, budget=budget, **step)
    if calibration:  # Otherwise XLA quantises q early, and holds it beside the choice's own temporaries.
        q, keep = lax.optimization_barrier((q, keep))
    ends = np.cumsum([count_tiles(array.k.shape[1], BLOCK_KV) for array in arrays])
    pieces = zip(arrays, jnp.split(keep, ends[:-1], axis=3), strict=True)
    return q, [array._replace(mask=KeptBlocks(kept, array.mask)) for array, kept in pieces]
