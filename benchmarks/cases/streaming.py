"""Times one chunk's attention over a full KV cache, beside libraries that need the keys in one array."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.harness import BenchmarkCase
from benchmarks.jax_programs import JaxProgram
from benchmarks.peers import libraries
from benchmarks.problem import Problem, random_arrays
from benchmarks.sizes import Sizes
from rtcwm_jax.reference.visibility import full_visibility

# Self-Forcing generates 3 frames at a time, in a window of 21.
NEW_FRAMES, WINDOW = 3, 21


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

        @jax.jit
        def fill(k: Array, v: Array) -> tuple[Any, ...]:
            pieces = [jnp.split(array, np.cumsum(lengths)[:-1], axis=1) for array in (k, v)]
            static, *history, _ = zip(*pieces, strict=True)
            cache = rj.KVCache.create(*static, proxy_chunk_rows=proxy_rows, geometry=geometry)
            for index, piece in enumerate(history):
                cache = cache.push_video(*piece) if index % 2 else cache.push_proxy(*piece)
            return cache, *pieces

        self._cache, self._k_pieces, self._v_pieces = fill(*arrays[1:])

    def from_the_cache(self, name: str = "rtcwm_jax", **options: Any) -> None:
        def attend(q: Array, cache: rj.KVCache, k: Array, v: Array) -> Array:
            return cache.attend(q, k, v, **options)

        current = self._k_pieces[-1], self._v_pieces[-1]
        self.add(name, "ours", [JaxProgram(attend, self.arrays[0], self._cache, *current)])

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


def full_rolling_cache(k: Array, v: Array) -> Any:
    batch, rows, heads, dim = k.shape
    cache = rj.RollingCache.create(batch, heads, dim, k.dtype, frame_rows=rows // WINDOW, window=WINDOW)
    return cache.push(k, v)


def rolling_shape(sizes: Sizes) -> tuple[int, str]:
    """Returns the tokens in a frame, and the shape in words."""
    frame_rows = sizes.self_forcing_block_rows // NEW_FRAMES
    heads = f"{sizes.self_forcing_heads} heads x {sizes.dim}"
    return frame_rows, f"{NEW_FRAMES} frames of {frame_rows} tokens in a window of {WINDOW}, {heads}"


def rolling_cache(sizes: Sizes, peers: bool) -> BenchmarkCase:
    (frame_rows, shape), heads = rolling_shape(sizes), sizes.self_forcing_heads
    new, rows = NEW_FRAMES * frame_rows, WINDOW * frame_rows
    q, k, v = random_arrays(1, new, rows, heads, heads, sizes.dim, backward=False)
    problem = Problem([q, k, v], [[full_visibility(new, rows)]])
    # The cache also holds three frames that the new ones push out of the window.
    cache = jax.jit(
        lambda k, v: full_rolling_cache(*(jnp.concatenate([-x[:, -new:], x[:, :-new]], 1) for x in (k, v)))
    )
    attend = JaxProgram(lambda cache, *qkv: cache.attend(*qkv), cache(k, v), q, k[:, -new:], v[:, -new:])
    problem.add("rtcwm_jax", "ours", [attend])
    problem.add("rtcwm_jax on one buffer", "yardstick", problem.in_jax(None))
    for library in libraries.fastest_known(peers):
        problem.add(
            library.name(" on one buffer"), "peer", library.both_passes(library.attend, problem.arrays)
        )
    return problem.case("Rolling KV cache", shape)
