"""One denoising step of one chunk against a full cache, beside joining the history for another library."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks import libraries
from benchmarks.harness import Case
from benchmarks.jax_programs import JaxProgram
from benchmarks.oracle import full_visibility
from benchmarks.race import Race, random_arrays
from benchmarks.sizes import Sizes


class StepRace(Race):
    """The last chunk's queries, and all keys: on one buffer, in pieces as they arrived, and in a cache."""

    def __init__(self, sizes: Sizes) -> None:
        geometry, heads = sizes.geometry, sizes.heads
        chunks, chunk_rows = geometry.span_chunks, geometry.chunk_rows
        proxy_rows = sizes.duv_rows // chunks
        # The keys in order of arrival: static rows, then each proxy chunk and its video chunk.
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

    def add_libraries(self, found: Sequence[libraries.Library]) -> None:
        count = len(self._k_pieces)
        for library in found:

            def joining(q: Any, *pieces: Any, library: libraries.Library = library) -> Any:
                return library.attend(q, library.join(pieces[:count]), library.join(pieces[count:]))

            program = library.program(joining, [self.arrays[0], *self._k_pieces, *self._v_pieces])
            self.add(library.name(" after joining the keys"), "peer", [program])
            self.add(library.name(" on one buffer"), "peer", [library.program(library.attend, self.arrays)])


def step(sizes: Sizes, peers: bool) -> Case:
    race = StepRace(sizes)
    race.from_the_cache()
    race.add_libraries(libraries.fastest_known(peers))
    return race.case("Streaming step", race.shape)
