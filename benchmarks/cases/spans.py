"""Times the block masks of video training, forward and backward, beside prefix calls."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.harness import BenchmarkCase, Comparison, Contender, Program, from_peer
from benchmarks.jax_programs import JaxProgram, normal, pullback_program, reference_check
from benchmarks.layouts import RunLayout, SpanLayout, block_causal, capacity_for, training_span
from benchmarks.peers import libraries, prefix_calls
from benchmarks.problem import Problem, random_arrays
from benchmarks.sizes import Sizes
from rtcwm_jax.reference.visibility import run_visibility


class RunProblem(Problem):
    """Each sample of this problem has its own layout of runs."""

    def __init__(self, layouts: Sequence[RunLayout], heads: int, dim: int) -> None:
        lengths = [layout.rows for layout in layouts]
        rows = lengths[0] if len(layouts) == 1 else capacity_for(max(lengths))
        arrays = random_arrays(len(layouts), rows, rows, heads, heads, dim)
        super().__init__(arrays, [[run_visibility(each.lengths, each.allows, rows)] for each in layouts])
        self.shape = f"{' and '.join(map(str, lengths))} tokens, {heads} heads x {dim}"
        self._layouts = layouts

    def add_prefix_calls(self, found: Sequence[libraries.Library]) -> None:
        for library in found:
            programs = prefix_calls.programs(library, self._layouts, self.arrays)
            self.add(library.name(" prefix calls"), "peer", programs)

    def padded(self, capacity: int) -> list[Array]:
        return [jnp.pad(x, ((0, 0), (0, capacity - x.shape[1]), (0, 0), (0, 0))) for x in self.arrays]


def _side_for(pairs: float) -> int:
    """Returns the tokens, in whole tiles, on which attention with no mask has as many pairs."""
    return round(math.sqrt(pairs) / 128) * 128


def training(sizes: Sizes, peers: bool) -> BenchmarkCase:
    span = training_span(sizes)
    mask, problem = span.mask(), RunProblem([span], sizes.heads, sizes.dim)
    problem.ours(mask)
    _, reproducible = problem.in_jax(mask, partial(rj.attention, reproducible=True))
    problem.add("rtcwm_jax, reproducible", "ours", [None, reproducible])
    if jax.default_backend() != "gpu":
        for backend in ("prefix", "xla"):
            problem.ours(mask, f"rtcwm_jax, {backend} backend", backend=backend)
    found, side = libraries.fastest_known(peers), _side_for(problem.pairs / sizes.heads)
    problem.add_prefix_calls(found)
    problem.add_unmasked(", no mask, as many pairs", side, found)
    return problem.case("Training span", problem.shape)


def backward_alone(sizes: Sizes, peers: bool) -> BenchmarkCase:
    span = training_span(sizes)
    problem = RunProblem([span], sizes.heads, sizes.dim)
    ours = pullback_program(partial(rj.attention, mask=span.mask()), *problem.arrays)
    contenders = [Contender("rtcwm_jax", "ours", ours, problem.check)]
    for library in [each for each in libraries.fastest_known(peers) if each.has_backward][:1]:
        arrays, check = problem.unmasked(_side_for(problem.pairs / sizes.heads))
        program = library.backward_alone(library.attend, arrays)
        contenders.append(Contender(library.name(", no mask, as many pairs"), "yardstick", program, check))
    flops = problem.flops[1] - problem.flops[0]
    return BenchmarkCase(
        "Training span, backward alone", problem.shape, [Comparison("backward", contenders, flops)]
    )


def capacity(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times traced lengths, in a buffer that fits any caption."""
    span, rows = training_span(sizes), capacity_for(training_span(sizes, long_caption=True).rows)
    problem = RunProblem([span], sizes.heads, sizes.dim)
    arrays = problem.padded(rows)
    programs = problem.in_jax(span.mask(rows), arrays=arrays)
    problem.add("rtcwm_jax", "ours", programs)
    new_captions = _NewCaptions(span, arrays[:3], same_as=programs[0])
    problem.add("rtcwm_jax, a new caption in each call", "ours", [new_captions], checked=False)
    problem.add_prefix_calls(libraries.fastest_known(peers))
    return problem.case("Training span, padded, traced lengths", f"{problem.shape}, padded to {rows}")


class _NewCaptions(JaxProgram):
    """Builds the mask from a new caption length in each call. The lengths are close, so the work is equal."""

    def __init__(self, span: SpanLayout, arrays: Sequence[Array], same_as: Any) -> None:
        super().__init__(rj.attention, same_as=same_as)
        lengths = itertools.cycle(range(span.head_rows - 4, span.head_rows + 5))
        self.call = lambda: self.executable(*arrays, span.mask(arrays[0].shape[1], next(lengths)))


def jvp(sizes: Sizes, _peers: bool) -> BenchmarkCase:
    """Times the output and its tangent, for tangents of q, k and v. No fused peer can do this."""
    span = training_span(sizes)
    arrays = [normal(seed, (1, span.rows, sizes.heads, sizes.dim)) for seed in range(6)]
    primals, tangents, mask = arrays[:3], arrays[3:], span.mask()
    check = reference_check(*primals, tangents=tangents, visibility=run_visibility(span.lengths, span.allows))

    def with_tangent(primals: list[Array], tangents: list[Array], mask: Any) -> tuple[Array, Array]:
        return jax.jvp(lambda *qkv: rj.attention(*qkv, mask), primals, tangents)

    contenders = [
        Contender("rtcwm_jax", "ours", JaxProgram(with_tangent, primals, tangents, mask), check),
        Contender("rtcwm_jax, forward alone", "yardstick", JaxProgram(rj.attention, *primals, mask), check),
    ]
    shape = f"{span.rows} tokens, {sizes.heads} heads x {sizes.dim}"
    return BenchmarkCase("Training span under jax.jvp", shape, [Comparison("output and tangent", contenders)])


def slower_peers(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times the span beside the peers that FlashAttention-3 outruns, which are also slow to compile."""
    span = training_span(sizes)
    mask, problem = span.mask(), RunProblem([span], sizes.heads, sizes.dim)
    problem.ours(mask)

    def in_flex(flex: Any, build: Callable[[SpanLayout], Any]) -> list[Program]:
        return flex.programs(cache(partial(build, span)), problem.arrays)

    if peers:
        problem.add_prefix_calls([libraries.cudnn()])
        problem.add("FlexAttention", "peer", from_peer("flex", lambda flex: in_flex(flex, flex.span_mask)))
        if sizes.originals:
            original = from_peer("flex", lambda flex: in_flex(flex, flex.original_span_mask))
            problem.add("the original's FlexAttention", "peer", original)
    matmuls = [_matmuls(flops, sizes.matmul_side) for flops in problem.flops]
    problem.add("bfloat16 matmuls, as many operations", "yardstick", matmuls, checked=False)
    return problem.case("Training span, against FlexAttention and cuDNN", problem.shape)


def _matmuls(flops: float, side: int) -> Program:
    """Returns a chain of matmuls of about `side` cubed, long enough for the card to reach its power limit."""
    count = max(1, round(flops / (2 * side**3)))
    rows = max(128, round(flops / (2 * side**2 * count) / 128) * 128)

    def chain(x: Array, weights: Array) -> Array:
        for _ in range(count):
            x = x @ weights
        return x

    return JaxProgram(chain, normal(0, (rows, side)), normal(1, (side, side), side**-0.5))


def two_captions(sizes: Sizes, peers: bool) -> BenchmarkCase:
    short, long = training_span(sizes), training_span(sizes, long_caption=True)
    problem = RunProblem([short, long], sizes.heads, sizes.dim)
    problem.ours(short.mask(capacity_for(long.rows), np.array([short.head_rows, long.head_rows], np.int32)))
    problem.add_prefix_calls(libraries.fastest_known(peers))
    return problem.case("Training span, ragged batch of 2", problem.shape)


def self_forcing(sizes: Sizes, peers: bool) -> BenchmarkCase:
    runs = block_causal(sizes.self_forcing_blocks, sizes.self_forcing_block_rows)
    problem = RunProblem([runs], sizes.self_forcing_heads, sizes.dim)
    problem.ours(rj.run_mask(runs.lengths, runs.allows))
    problem.add_prefix_calls(libraries.fastest_known(peers))
    return problem.case("Block-causal (Self-Forcing)", problem.shape)
