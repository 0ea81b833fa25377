"""Times one chunk's attention over a full KV cache, beside libraries that need the keys in one array."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.harness import BenchmarkCase, Check, Comparison, Contender
from benchmarks.jax_programs import JaxProgram, reference_check
from benchmarks.peers import libraries
from benchmarks.problem import Problem, random_arrays
from benchmarks.records import FORWARD
from benchmarks.sizes import Sizes
from rtcwm_jax.reference.visibility import Visibility, full_visibility

# Self-Forcing generates 3 frames at a time, in a window of 21.
NEW_FRAMES, WINDOW = 3, 21
BUDGET = 0.25
# On random data, e4m3 values and e4m3 weights each put an error of 2.7% into the output.
EIGHT_BIT_TOLERANCE = 5e-2


def _attending(cache: Any, *qkv: Array, **options: Any) -> JaxProgram:
    return JaxProgram(lambda cache, *qkv: cache.attend(*qkv, **options), cache, *qkv)


class StepProblem(Problem):
    """Holds the last chunk's queries, and all keys in three forms: one buffer, pieces, and a `KVCache`."""

    def __init__(self, sizes: Sizes) -> None:
        geometry, heads = sizes.geometry, sizes.heads
        chunks, chunk_rows = geometry.span_chunks, geometry.chunk_rows
        proxy_rows = sizes.duv_rows // chunks
        # The keys arrive in this order: static tokens, then each proxy chunk and its video chunk.
        lengths = [sizes.head_rows + sizes.audio_rows, *[proxy_rows, chunk_rows] * chunks]
        rows = sum(lengths)
        arrays = random_arrays(1, chunk_rows, rows, heads, heads, sizes.dim, backward=False)
        super().__init__(arrays, [[full_visibility(chunk_rows, rows)]])
        self.shape = f"{chunk_rows} queries, {rows} keys, {heads} heads x {sizes.dim}"

        @partial(jax.jit, static_argnames="quantize")
        def fill(k: Array, v: Array, quantize: bool = False) -> tuple[Any, ...]:
            pieces = [jnp.split(array, np.cumsum(lengths)[:-1], axis=1) for array in (k, v)]
            static, *history, _ = zip(*pieces, strict=True)
            cache = rj.KVCache.create(
                *static, proxy_chunk_rows=proxy_rows, geometry=geometry, quantize=quantize
            )
            for index, piece in enumerate(history):
                cache = cache.push_video(*piece) if index % 2 else cache.push_proxy(*piece)
            return cache, *pieces

        self._fill = fill
        self._cache, self._k_pieces, self._v_pieces = fill(*arrays[1:])

    def program(self, quantize: bool = False, **options: Any) -> JaxProgram:
        cache = self._fill(*self.arrays[1:], quantize=True)[0] if quantize else self._cache
        return _attending(cache, self.arrays[0], self._k_pieces[-1], self._v_pieces[-1], **options)

    def from_the_cache(self, name: str = "rtcwm_jax", **options: Any) -> None:
        self.add(name, "ours", [self.program(**options)])

    def add_joined(self, found: Sequence[libraries.Library]) -> None:
        count = len(self._k_pieces)
        for library in found:

            def joining(q: Any, *pieces: Any, library: libraries.Library = library) -> Any:
                return library.attend(q, library.join(pieces[:count]), library.join(pieces[count:]))

            program = library.program(joining, [self.arrays[0], *self._k_pieces, *self._v_pieces])
            self.add(library.name(" after joining the keys"), "peer", [program])
            self.add(library.name(" on one buffer"), "peer", [library.program(library.attend, self.arrays)])


def step(sizes: Sizes, peers: bool) -> BenchmarkCase:
    problem = StepProblem(sizes)
    problem.from_the_cache()
    problem.add_joined(libraries.fastest_known(peers))
    return problem.case("Streaming step", problem.shape)


def step_in_8_bits(sizes: Sizes, _peers: bool) -> BenchmarkCase:
    problem = StepProblem(sizes)
    contenders = [
        Contender(
            "rtcwm_jax, quantize=True", "ours", problem.program(True), problem.check, EIGHT_BIT_TOLERANCE
        ),
        Contender("rtcwm_jax in 16 bits", "yardstick", problem.program(), problem.check),
    ]
    shape = f"{problem.shape}; q and the new chunk are quantised in each call"
    return BenchmarkCase(
        "Streaming step in 8 bits", shape, [Comparison(FORWARD, contenders, problem.flops[0])]
    )


def full_rolling_cache(k: Array, v: Array, quantize: bool = False) -> Any:
    batch, rows, heads, dim = k.shape
    cache = rj.RollingCache.create(
        batch, heads, dim, k.dtype, frame_rows=rows // WINDOW, window=WINDOW, quantize=quantize
    )
    return cache.push(k, v)


def rolling_shape(sizes: Sizes) -> tuple[int, str]:
    """Returns the tokens in a frame, and the shape in words."""
    frame_rows = sizes.self_forcing_block_rows // NEW_FRAMES
    heads = f"{sizes.self_forcing_heads} heads x {sizes.dim}"
    return frame_rows, f"{NEW_FRAMES} frames of {frame_rows} tokens in a window of {WINDOW}, {heads}"


class RollingProblem(Problem):
    """Holds the new frames' queries, and the keys of a whole window that ends with theirs."""

    def __init__(self, sizes: Sizes) -> None:
        (frame_rows, self.shape), heads = rolling_shape(sizes), sizes.self_forcing_heads
        new, rows = NEW_FRAMES * frame_rows, WINDOW * frame_rows
        q, k, v = random_arrays(1, new, rows, heads, heads, sizes.dim, backward=False)
        super().__init__([q, k, v], [[full_visibility(new, rows)]])
        self.own = q, k[:, -new:], v[:, -new:]

    def cache(self, quantize: bool = False) -> Any:
        """It also holds three frames that the new ones push out of the window."""
        new = self.own[0].shape[1]

        def fill(k: Array, v: Array) -> Any:
            return full_rolling_cache(
                *(jnp.concatenate([-x[:, -new:], x[:, :-new]], 1) for x in (k, v)), quantize
            )

        return jax.jit(fill)(*self.arrays[1:])

    def check_under_budget(self, cache: Any) -> Check:
        """Ranks the blocks' scores in NumPy, and returns a check of attention over the best."""

        def scores_of(cache: Any, *qkv: Array) -> Array:
            given = []
            cache.attend(*qkv, budget=lambda scores, _: given.append(scores) or True)  # type: ignore[func-returns-value]
            return given[0][0]

        scores = np.asarray(jax.jit(scores_of)(cache, *self.own))
        new, rows = (x.shape[1] for x in self.arrays[:2])
        held = np.arange(new, rows) // 64
        query_block, key_block = np.arange(new) // 128, np.append(held, held[-1] + 1 + np.arange(new) // 64)
        diagonal = np.zeros(scores.shape, bool)
        diagonal[:, query_block, key_block[-new:]] = True
        scores = np.where(diagonal, -np.inf, scores)
        quota = np.ceil(BUDGET * np.isfinite(scores).sum(2, keepdims=True))
        keep = diagonal | (np.argsort(np.argsort(-scores, 2), 2) < quota)
        return reference_check(
            *self.arrays, visibility=lambda _, head: Visibility(query_block, key_block, keep[head])
        )


def rolling_cache(sizes: Sizes, peers: bool) -> BenchmarkCase:
    problem = RollingProblem(sizes)
    problem.add("rtcwm_jax", "ours", [_attending(problem.cache(), *problem.own)])
    problem.add("rtcwm_jax on one buffer", "yardstick", problem.in_jax(None))
    for library in libraries.fastest_known(peers):
        problem.add(
            library.name(" on one buffer"), "peer", library.both_passes(library.attend, problem.arrays)
        )
    return problem.case("Rolling KV cache", problem.shape)


def rolling_options(sizes: Sizes, _peers: bool) -> BenchmarkCase:
    """Times `quantize=True`, a budget, and both, each beside the exact step."""
    problem, comparisons = RollingProblem(sizes), []
    caches = {quantize: problem.cache(quantize) for quantize in (False, True)}
    first = _attending(caches[False], *problem.own)
    for quantize, budget in ((True, None), (False, BUDGET), (True, BUDGET)):
        name = ", ".join(["quantize=True"] * quantize + [f"budget={budget}"] * bool(budget))
        program = _attending(caches[quantize], *problem.own, budget=budget)
        check = problem.check_under_budget(caches[quantize]) if budget else problem.check
        ours = Contender(f"rtcwm_jax, {name}", "ours", program, check)
        exact = (
            JaxProgram(rj.RollingCache.attend, caches[False], *problem.own, same_as=first)
            if comparisons
            else first
        )
        contenders = [
            replace(ours, tolerance=EIGHT_BIT_TOLERANCE) if quantize else ours,
            Contender("rtcwm_jax, exact", "yardstick", exact, problem.check),
        ]
        comparisons.append(Comparison(name, contenders))
    shape = f"{problem.shape}; the choice of blocks, and quantising q and the new frames, are in each call"
    return BenchmarkCase("Rolling KV cache in 8 bits and under a budget", shape, comparisons)
