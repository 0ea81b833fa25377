"""`select_blocks`: choosing the tiles of block-sparse attention from q and k."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from pallas_kernels.bits import AnyArray
from pallas_kernels.operands import Keys, Queries
from pallas_kernels.tables import count_tiles
from rtcwm_jax import checks
from rtcwm_jax.checks import check_array, check_keys
from rtcwm_jax.masks import selection_rule as rule
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.block_selection import BlockSelection, checked_mask
from rtcwm_jax.masks.selection_within import SelectionWithin
from rtcwm_jax.masks.tables.explicit_axes import on_any_mesh, split_of
from rtcwm_jax.masks.tables.layout import prevent_folding


def _on_device(flags: Bool[AnyArray, "*shape"]) -> Bool[Array, "*#shape"]:
    """Keeps static flags that are all True out of the program, and the others from being folded."""
    if not isinstance(flags, np.ndarray):
        return flags
    return jnp.ones((1,) * flags.ndim, bool) if flags.all() else prevent_folding(jnp.asarray(flags))


def _keep(
    q: Queries, k: Keys, pins: Bool[Array, "..."], within: Mask, budget: float, block_q: int, block_kv: int
) -> Bool[Array, "batch heads q_tiles kv_tiles"]:
    rows = within.shape[2:]
    real_q, real_kv = layout_of(within).real_rows() or np.array(rows, np.int32)[:, None]
    blocks, diagonal = (min(block_q, rows[0]), min(block_kv, rows[1])), real_kv - real_q
    groups: list[Any] = within._query_groups() or [(None, within)]
    sights = (rule.Sight.of(layout_of(mask).tile_map(*blocks), members) for members, mask in groups)
    same_tokens = diagonal == 0
    for mask, _ in within._plain_masks():
        same_tokens = same_tokens & mask._with_batch_axis()._may_be_self_attention()
    sight = functools.reduce(rule.Sight.joined, sights)
    eligible = jax.tree.map(_on_device, rule.Eligible.of(sight, blocks, rows, diagonal, same_tokens))
    scores = rule.block_scores(
        rule.block_means(q, block_q, eligible.queries), rule.block_means(k, block_kv, eligible.keys)
    )
    forced = rule.on_diagonal(scores.shape[2:], blocks, real_q, diagonal) | pins
    return rule.choose(scores, eligible, forced, budget)


@functools.partial(jax.jit, static_argnames=("budget", "block_q", "block_kv"))
def _compiled_keep(q: Queries, *arguments: Any, **sizes: Any) -> Bool[Array, "batch heads q_tiles kv_tiles"]:
    return on_any_mesh(functools.partial(_keep, **sizes), split_of(q, 0), split_of(q, 2), q, *arguments)


@checks.usual_modes()
def select_blocks(
    q: Queries,
    k: Keys,
    *,
    budget: float = 0.3,
    block_q: int = 128,
    block_kv: int = 64,
    pins: Any = None,
    within: Any = None,
) -> BlockSelection:
    """Keeps, for each query tile and head, the key tiles whose mean best matches its own.

    Tiles on the diagonal (aligned so that the last query meets the last key) and pinned tiles are always
    kept. Of the others, the `ceil(budget * their number)` with the highest dot product of tile means are
    kept, and ties go to the earlier tile. No gradient flows through the choice.

    Args:
        q: [batch, q rows, heads, dim].
        k: [batch, kv rows, kv heads, dim].
        budget: from 0 to 1.
        block_q, block_kv: the rows in a tile.
        pins: broadcasts to [batch, heads, q tiles, kv tiles]; nonzero keeps a tile. Boolean if traced.
        within: a mask to choose inside, which the result then includes. Nothing that it hides from a query
            has a say in that query's choice: its partial tiles are all kept, only its full ones are ranked,
            and a query tile's mean is over the rows that all of them may see. As many queries as keys count
            as the same tokens, unless a `run_mask` gives the keys other runs.
    """
    check_array("q", q)
    check_keys(q, k)
    block_q, block_kv = checks.static_int("block_q", block_q, 1), checks.static_int("block_kv", block_kv, 1)
    budget = rule.checked_budget(budget)
    q_rows, kv_rows = (
        checks.static_int(f"the rows of {name}", x.shape[1], 1) for name, x in (("q", q), ("k", k))
    )
    grid = (q.shape[0], q.shape[2], count_tiles(q_rows, block_q), count_tiles(kv_rows, block_kv))
    pins = checks.flags("pins", False if pins is None else pins)
    if pins.ndim > 4 or any(
        given not in (1, size) for given, size in zip(pins.shape[::-1], grid[::-1], strict=False)
    ):
        raise ValueError(
            f"pins must broadcast to [batch, heads, q tiles, kv tiles] = {grid}, got {pins.shape}"
        )
    checked = checked_mask("within", within, q.shape[:3], k.shape[1])
    choose = functools.partial(_compiled_keep, budget=budget, block_q=block_q, block_kv=block_kv)
    if jax.export.is_symbolic_dim(grid[0]):
        choose = functools.partial(checks.sample_by_sample, choose)
    arrays = lax.stop_gradient(q), lax.stop_gradient(k), pins.astype(bool)
    keep = jnp.zeros(grid, bool) if grid[0] == 0 else choose(*arrays, checked)
    selection = BlockSelection(keep, block_q, block_kv, q_rows, kv_rows)
    return selection if within is None else cast(BlockSelection, SelectionWithin.of(selection, within))
