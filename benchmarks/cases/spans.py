"""Run masks, forward and backward: the real span beside every peer, and other shapes beside the fastest."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.harness import Case, Comparison, Contender, Program, Role
from benchmarks.jax_programs import JaxProgram, attention_flops, normal, oracle_check, with_backward
from benchmarks.layouts import Runs, block_causal, capacity_for, training_span
from benchmarks.records import FORWARD, TRAINING
from benchmarks.sizes import Sizes
from rtcwm_jax.demo.oracle import run_visibility


class _Race:
    """The contenders on one batch of layouts, starting with ours and torch's cuDNN prefix calls."""

    def __init__(
        self, layouts: Sequence[Runs], mask: Any, heads: int, dim: int, peers: bool, **timing: bool
    ) -> None:
        lengths = [layout.rows for layout in layouts]
        rows = lengths[0] if len(layouts) == 1 else capacity_for(max(lengths))
        self.shape = f"{' and '.join(map(str, lengths))} rows, {heads} heads x {dim}"
        self.arrays = [normal(seed, (len(layouts), rows, heads, dim)) for seed in range(4)]
        seen = [run_visibility(layout.lengths, layout.allows, rows) for layout in layouts]
        self.check = oracle_check(*self.arrays, visibility=lambda sample, _head: seen[sample])
        self.pairs = sum(visibility.pairs() for visibility in seen)
        self.flops = [attention_flops(self.pairs * heads, dim, backward=flag) for flag in (False, True)]
        self.passes: tuple[list[Contender], list[Contender]] = ([], [])
        self.add("rtcwm_jax", "ours", _both_passes(rj.attention, self.arrays, mask, **timing))
        if peers:
            from benchmarks.torch_programs import PrefixCalls, per_sample

            calls = [PrefixCalls(layout.lengths, layout.allows, layout.orders) for layout in layouts]
            self.add("torch cuDNN prefix calls", "peer", per_sample(calls, lengths, self.arrays))

    def add(self, name: str, role: Role, programs: Sequence[Program | None]) -> None:
        """Enters a forward and a training program that compute this attention; either may be None."""
        self.enter([Contender(name, role, each, self.check) if each else None for each in programs])

    def enter(self, pair: Sequence[Contender | None]) -> None:
        for contenders, contender in zip(self.passes, pair, strict=True):
            if contender is not None:
                contenders.append(contender)

    def case(self, title: str, *more: Comparison, rounds: int = 5) -> Case:
        passes = zip((FORWARD, TRAINING), self.passes, self.flops, strict=True)
        return Case(title, self.shape, [*(Comparison(*each, rounds=rounds) for each in passes), *more])


def _both_passes(
    attend: Callable, arrays: Sequence[Array], mask: Any, **timing: Any
) -> tuple[Program, Program]:
    forward = JaxProgram(attend, *arrays[:3], mask, **timing)
    return forward, JaxProgram(with_backward(attend), *arrays, mask, **timing)


def real(sizes: Sizes, peers: bool) -> Case:
    span = training_span(sizes)
    mask = span.mask()
    race = _Race([span], mask, sizes.heads, sizes.dim, peers, time_compilation=True)

    def with_options(**options: Any) -> tuple[Program, Program]:
        return _both_passes(partial(rj.attention, **options), race.arrays, mask)

    race.add("rtcwm_jax, reproducible", "ours", (None, with_options(reproducible=True)[1]))
    any_caption = capacity_for(training_span(sizes, long_caption=True).rows)
    for capacity in (capacity_for(span.rows), any_caption):
        padded = [
            jnp.pad(array, ((0, 0), (0, capacity - span.rows), (0, 0), (0, 0))) for array in race.arrays
        ]
        timed = capacity != any_caption
        programs = _both_passes(rj.attention, padded, span.mask(capacity), time_compilation=timed)
        race.add(f"rtcwm_jax, capacity {capacity}", "ours", programs)

    if jax.default_backend() == "gpu":
        race.add("jax.nn cuDNN prefix calls", "peer", with_options(backend="prefix"))
    else:
        for backend in ("prefix", "xla"):
            race.add(f"rtcwm_jax, {backend} backend", "ours", with_options(backend=backend))
    if peers:
        from benchmarks import flex_peer
        from benchmarks.torch_programs import unmasked_cudnn

        race.add(
            "torch FlexAttention", "peer", flex_peer.span_programs(flex_peer.span_mask(span), race.arrays)
        )
        if sizes.originals:
            theirs = flex_peer.span_programs(flex_peer.original_span_mask(span), race.arrays)
            race.add("the original's FlexAttention", "peer", theirs)
        side = round(math.sqrt(race.pairs) / 128) * 128
        race.enter(unmasked_cudnn("torch cuDNN, no mask, as many pairs", [x[:, :side] for x in race.arrays]))
    matmuls = [_matmuls(flops, sizes.matmul_side) for flops in race.flops]
    race.enter(
        [Contender("bfloat16 matmuls, as many operations", "yardstick", each, None) for each in matmuls]
    )
    return race.case("Real span", rounds=9)


def _matmuls(flops: float, side: int) -> Program:
    """A chain of products of about `side` cubed, long enough for the card to reach its power limit."""
    count = max(1, round(flops / (2 * side**3)))
    rows = max(128, round(flops / (2 * side**2 * count) / 128) * 128)

    def chain(x: Array, weights: Array) -> Array:
        for _ in range(count):
            x = x @ weights
        return x

    return JaxProgram(chain, normal(0, (rows, side)), normal(1, (side, side), side**-0.5))


def long_caption(sizes: Sizes, peers: bool) -> Case:
    span = training_span(sizes, long_caption=True)
    return _Race([span], span.mask(), sizes.heads, sizes.dim, peers).case("Longest caption")


def two_captions(sizes: Sizes, peers: bool) -> Case:
    short, long = training_span(sizes), training_span(sizes, long_caption=True)
    mask = short.mask(capacity_for(long.rows), np.array([short.head_rows, long.head_rows], np.int32))
    return _Race([short, long], mask, sizes.heads, sizes.dim, peers).case("Batch of two captions")


def one_chunk(sizes: Sizes, peers: bool) -> Case:
    span = training_span(sizes, n_chunks=1)
    return _Race([span], span.mask(), sizes.heads, sizes.dim, peers).case("One chunk")


def few_heads(sizes: Sizes, peers: bool) -> Case:
    span, heads = training_span(sizes), sizes.heads_per_device
    return _Race([span], span.mask(), heads, sizes.dim, peers).case(f"{heads} heads")


def half_dim(sizes: Sizes, peers: bool) -> Case:
    span, dim = training_span(sizes), sizes.dim // 2
    return _Race([span], span.mask(), sizes.heads, dim, peers).case(f"Head dim {dim}")


def self_forcing(sizes: Sizes, peers: bool) -> Case:
    runs = block_causal(sizes.self_forcing_blocks, sizes.self_forcing_block_rows)
    mask = rj.run_mask(runs.lengths, runs.allows)
    return _Race([runs], mask, sizes.self_forcing_heads, sizes.dim, peers).case("Self-Forcing layout")
