"""Times block-sparse attention with its own tiles for each head. The tables are built in every call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.harness import BenchmarkCase, from_peer
from benchmarks.jax_programs import JaxProgram
from benchmarks.layouts import training_span
from benchmarks.peers import libraries
from benchmarks.problem import Problem, random_arrays
from benchmarks.sizes import Sizes
from rtcwm_jax.reference.visibility import Visibility

BLOCK_Q, BLOCK_KV = 128, 64
HEADLINE_DENSITY = 0.3
OTHER_DENSITIES = (0.05, 0.15, 0.5, 0.75, 1.0)
TITLE = f"Block-sparse, {HEADLINE_DENSITY:.0%} of tiles"


class SelectionProblem(Problem):
    def __init__(self, arrays: Sequence[Array], density: float = HEADLINE_DENSITY) -> None:
        _, rows, heads, dim = arrays[0].shape
        query_tile, key_tile = (np.arange(rows, dtype=np.int32) // block for block in (BLOCK_Q, BLOCK_KV))
        keep = np.random.default_rng(0).random((heads, query_tile[-1] + 1, key_tile[-1] + 1)) < density
        super().__init__(arrays, [[Visibility(query_tile, key_tile, tiles) for tiles in keep]])
        self.selection = rj.BlockSelection(jnp.asarray(keep[None]), BLOCK_Q, BLOCK_KV, rows, rows)
        self.shape = (
            f"{rows} tokens, {heads} heads x {dim}, {BLOCK_Q}x{BLOCK_KV} tiles, tables built in each call"
        )

    def add_flex(self) -> None:
        flex = from_peer("flex", lambda flex: flex.selection_programs(self.selection, self.arrays))
        self.add("FlexAttention", "peer", flex)


def selection_arrays(sizes: Sizes) -> list[Array]:
    rows, heads = sizes.self_forcing_blocks * sizes.self_forcing_block_rows, sizes.self_forcing_heads
    return random_arrays(1, rows, rows, heads, heads, sizes.dim)


def random_tiles(sizes: Sizes, peers: bool) -> BenchmarkCase:
    arrays = selection_arrays(sizes)
    problem = SelectionProblem(arrays)
    ours = problem.in_jax(problem.selection)
    problem.add("rtcwm_jax", "ours", ours)
    if peers:
        problem.add_flex()
    problem.add_unmasked(" on every tile", arrays[0].shape[1], libraries.fastest_known(peers))
    forward, training = problem.comparisons()
    comparisons = [replace(forward, density=HEADLINE_DENSITY), training]

    for density in OTHER_DENSITIES:
        other = SelectionProblem(arrays[:3], density)
        other.add(
            "rtcwm_jax", "ours", [JaxProgram(rj.attention, *arrays[:3], other.selection, same_as=ours[0])]
        )
        if peers:
            other.add_flex()
        (sweep,) = other.comparisons(most_turns=1)
        comparisons.append(replace(sweep, name=f"{density:.0%} of tiles", density=density))
    return BenchmarkCase(TITLE, problem.shape, comparisons)


def _in_runs(run: Array, allows: Array, query: Array, key: Array) -> Array:
    return allows[run[query], run[key]]


def within_span(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times a selection that `select_blocks` has made within the training span's mask."""
    span = training_span(sizes)
    mask, arrays = span.mask(), random_arrays(1, span.rows, span.rows, sizes.heads, sizes.heads, sizes.dim)
    select = partial(rj.select_blocks, budget=HEADLINE_DENSITY, block_q=BLOCK_Q, block_kv=BLOCK_KV)
    selection = jax.jit(select)(*arrays[:2], within=mask)
    query_tile, key_tile = (np.arange(span.rows, dtype=np.int32) // block for block in (BLOCK_Q, BLOCK_KV))
    in_span = Partial(_in_runs, np.repeat(np.arange(len(span.lengths)), span.lengths), span.allows)
    problem = Problem(
        arrays, [[Visibility(query_tile, key_tile, x, in_span) for x in np.asarray(selection.keep[0])]]
    )
    ours = problem.in_jax(selection, lambda q, k, v, kept: rj.attention(q, k, v, kept & mask))
    problem.add("rtcwm_jax", "ours", ours)
    if peers:
        flex = from_peer("flex", lambda flex: flex.selection_programs(selection, arrays, within=span))
        problem.add("FlexAttention", "peer", flex)
    shape = (
        f"{span.rows} tokens, {sizes.heads} heads x {sizes.dim}, {HEADLINE_DENSITY:.0%} of the span's "
        f"{BLOCK_Q}x{BLOCK_KV} tiles, chosen before, tables built in each call"
    )
    return problem.case("Block-sparse within the training span", shape)
