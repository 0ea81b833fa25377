"""Times common masks, beside FlashAttention-3 where it has them and FlexAttention where it does not."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.cases.dense import causal_rule
from benchmarks.harness import BenchmarkCase, Comparison, Contender, Program, from_peer
from benchmarks.peers import libraries
from benchmarks.problem import Problem, random_arrays
from benchmarks.sizes import Sizes
from rtcwm_jax.reference.visibility import Visibility, full_visibility, run_visibility

ROWS, HEADS, LEFT, DOCUMENTS = 32768, 16, 4096, 32
NEIGHBOURS = (5, 15, 15)
TILE = 128


def _problem(sizes: Sizes, seen: Visibility) -> tuple[Problem, str]:
    rows, heads = len(seen.query_group), max(1, HEADS // sizes.shrink)
    problem = Problem(random_arrays(1, rows, rows, heads, heads, sizes.dim), [[seen]])
    return problem, f"{rows} tokens, {heads} heads x {sizes.dim}"


def prefill(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times a language model's prefill, with causality and four lengths in one boolean mask."""
    rows, heads, kv_heads = sizes.prefill_rows, sizes.prefill_heads, sizes.prefill_kv_heads
    lengths = [rows * quarters // 4 for quarters in (4, 3, 2, 1)]
    row = np.arange(rows, dtype=np.int32)
    allowed = np.stack([np.tri(rows, dtype=bool) & (row < length) for length in lengths])
    mask = jnp.asarray(allowed[:, None])
    arrays = random_arrays(len(lengths), rows, rows, heads, kv_heads, sizes.dim)
    problem = Problem(arrays, [[Visibility(row, row, each)] for each in allowed])
    problem.add("rtcwm_jax", "ours", problem.in_jax(mask, rj.compat.attn_prefill))
    if peers:
        flex = from_peer("flex", lambda flex: flex.programs(flex.array_mask(mask), arrays))
        problem.add("FlexAttention, mask built in the call", "peer", flex)
        cudnn = libraries.cudnn()
        problem.add_libraries([cudnn], mask=cudnn.adopt(mask))
    shape = (
        f"{len(lengths)} x {rows} tokens, {heads}:{kv_heads} heads x {sizes.dim}, causal, "
        f"lengths {'/'.join(map(str, lengths))} as one 4-D boolean mask"
    )
    return problem.case("Masked prefill", shape)


def window(sizes: Sizes, peers: bool) -> BenchmarkCase:
    rows, left = ROWS // sizes.shrink, LEFT // sizes.shrink
    problem, shape = _problem(sizes, full_visibility(rows, rows, lambda q, k: (q - left <= k) & (k <= q)))
    problem.ours(rj.masks.window(rows, left))
    found = [library for library in libraries.flash3(peers) if library.has_window]
    problem.add_libraries(found, causal=True, left=left)
    return problem.case("Sliding window", f"{shape}, causal, {left} earlier keys")


def documents(sizes: Sizes, peers: bool) -> BenchmarkCase:
    rows = ROWS // sizes.shrink
    cuts = np.random.default_rng(0).choice(np.arange(1, rows), DOCUMENTS - 1, replace=False)
    bounds = np.sort([0, *cuts, rows]).astype(np.int32)
    lengths = np.diff(bounds)
    seen = run_visibility(lengths.tolist(), np.eye(DOCUMENTS, dtype=bool))
    problem, shape = _problem(sizes, seen._replace(rule=Partial(causal_rule)))

    def by_flag(q: Array, k: Array, v: Array, lengths: Array) -> Array:
        return rj.attention(q, k, v, rj.masks.documents(lengths, capacity=rows), is_causal=True)

    def by_and(q: Array, k: Array, v: Array, lengths: Array) -> Array:
        return rj.attention(q, k, v, rj.masks.documents(lengths, capacity=rows) & rj.masks.causal(rows))

    problem.add("rtcwm_jax", "ours", problem.in_jax(jnp.asarray(lengths), by_flag))
    problem.add("rtcwm_jax, with & causal", "ours", problem.in_jax(jnp.asarray(lengths), by_and))
    for library in libraries.flash3(peers):
        attend = partial(
            library.documents, bounds=library.adopt(jnp.asarray(bounds)), longest=int(lengths.max())
        )
        problem.add(library.name(" varlen"), "peer", library.both_passes(attend, problem.arrays))
    return problem.case(
        f"Varlen, {DOCUMENTS} causal documents", f"{shape}, traced lengths, tables built in each call"
    )


def _neighbourhood(grid: Sequence[int]) -> Callable[..., Any]:
    """Returns a rule for JAX, NumPy and torch alike. Near an edge the box moves inward at full size."""

    def rule(_sample: Any, _head: Any, query: Any, key: Any) -> Any:
        near, stride = [], 1
        for size, width in zip(grid[::-1], NEIGHBOURS[::-1], strict=True):
            reach = min(width, size) // 2
            centre = (query // stride % size).clip(reach, size - 1 - reach)
            near.append(abs(key // stride % size - centre) <= reach)
            stride *= size
        return near[0] & near[1] & near[2]

    return rule


def _times(numbers: Sequence[int]) -> str:
    return " x ".join(map(str, numbers))


def neighbourhood(sizes: Sizes, peers: bool) -> BenchmarkCase:
    grid = (sizes.self_forcing_blocks * 3, *sizes.frame_grid)
    rows, heads, rule = int(np.prod(grid)), sizes.self_forcing_heads, _neighbourhood(grid)
    arrays = random_arrays(1, rows, rows, heads, heads, sizes.dim)
    problem = Problem(arrays, [[full_visibility(rows, rows, partial(rule, 0, 0))]])
    problem.ours(rj.masks.from_function(rule, rows))
    if peers:
        flex = from_peer("flex", lambda flex: flex.programs(cache(flex.builder(rule, 1, rows)), arrays))
        problem.add("FlexAttention", "peer", flex)
    shape = (
        f"{_times(NEIGHBOURS)} in a grid of {_times(grid)}, {heads} heads x {sizes.dim}, mask built before"
    )
    return problem.case("3-D neighbourhood attention", shape)


def from_function(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times the second build of a rule's block mask. Whatever is compiled again counts."""
    grid = (32, 64, 64) if sizes.shrink == 1 else (8, 8, 16)
    rows, rule = int(np.prod(grid)), _neighbourhood(grid)
    sampled = np.linspace(0, rows // TILE - 1, 8).astype(int)
    # The check is in NumPy, so it shares no compiler with a contender.
    keys = np.arange(rows, dtype=np.int32)
    pairs = (rule(0, 0, keys[tile * TILE :][:TILE, None], keys) for tile in sampled)
    touched = np.stack([each.reshape(TILE, -1, TILE).any((0, 2)) for each in pairs])

    def check(values: Sequence[Any]) -> dict[str, float]:
        return {"tiles": float(np.mean(np.asarray(values[0], bool)[0, 0, sampled] != touched))}

    def build() -> Array:
        full, partial = rj.masks.from_function(rule, rows).tiles()
        return (full | partial).block_until_ready()

    contenders = [Contender("rtcwm_jax", "ours", Program(build), check, tolerance=0)]
    if peers:
        name = "FlexAttention's create_block_mask, compiled"
        flex = from_peer("flex", lambda flex: [flex.building(rule, rows)])[0]
        contenders.append(Contender(name, "peer", flex, check, tolerance=0))
    shape = f"{rows} tokens, {_times(NEIGHBOURS)} neighbours in a grid of {_times(grid)}"
    return BenchmarkCase(
        "Building a mask from a function", shape, [Comparison("rule to tiles", contenders, most_turns=1)]
    )
