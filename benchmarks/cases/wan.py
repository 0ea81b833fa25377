"""Streaming by frames at Self-Forcing's sizes: the rolling cache alone, and a whole step of the layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks import libraries
from benchmarks.cases.layer import TOLERANCE, differences
from benchmarks.harness import Case, Comparison, Contender, from_peer
from benchmarks.jax_programs import JaxProgram, normal
from benchmarks.oracle import full_visibility
from benchmarks.race import Race, random_arrays
from benchmarks.sizes import Sizes

NEW_FRAMES, WINDOW = 3, 21


def _full_cache(k: Array, v: Array) -> Any:
    batch, rows, heads, dim = k.shape
    cache = rj.RollingCache.create(batch, heads, dim, k.dtype, frame_rows=rows // WINDOW, window=WINDOW)
    return cache.push(k, v)


def _describe(sizes: Sizes) -> tuple[int, str]:
    frame_rows = sizes.self_forcing_block_rows // NEW_FRAMES
    heads = f"{sizes.self_forcing_heads} heads x {sizes.dim}"
    return frame_rows, f"{NEW_FRAMES} frames of {frame_rows} rows in a window of {WINDOW}, {heads}"


def rolling_cache(sizes: Sizes, peers: bool) -> Case:
    (frame_rows, shape), heads = _describe(sizes), sizes.self_forcing_heads
    new, rows = NEW_FRAMES * frame_rows, WINDOW * frame_rows
    q, k, v = random_arrays(1, new, rows, heads, heads, sizes.dim, backward=False)
    race = Race([q, k, v], [[full_visibility(new, rows)]])
    # The cache also holds three frames that the new ones push out of the window.
    cache = jax.jit(
        lambda k, v: _full_cache(*(jnp.concatenate([-x[:, -new:], x[:, :-new]], 1) for x in (k, v)))
    )
    attend = JaxProgram(lambda cache, *qkv: cache.attend(*qkv), cache(k, v), q, k[:, -new:], v[:, -new:])
    race.add("rtcwm_jax", "ours", [attend])
    race.add("rtcwm_jax on one buffer", "yardstick", race.in_jax(None))
    for library in libraries.fastest_known(peers):
        race.add(library.name(" on one buffer"), "peer", library.both_passes(library.attend, race.arrays))
    return race.case("Rolling cache", shape)


class _Stream(JaxProgram):
    """`step(cache, ...) -> (y, cache)` with the cache donated. Its value is the first step's y."""

    def __init__(self, step: Callable, start: Callable[[], Any], *arguments: Any) -> None:
        self._start, self._cache = start, start()
        super().__init__(step, self._cache, *arguments)

        def call() -> Array:
            y, self._cache = self.executable(self._cache, *arguments)
            return y

        self.call = call

    def compile(self) -> jax.stages.Compiled:
        return jax.jit(self._function, donate_argnums=0).lower(*self._arguments).compile()

    def values(self) -> Sequence[Array]:
        self._cache = self._start()
        return super().values()


def layer_step(sizes: Sizes, peers: bool) -> Case:
    (frame_rows, shape), heads = _describe(sizes), sizes.self_forcing_heads
    width = heads * sizes.dim
    x = normal(0, (1, NEW_FRAMES * frame_rows, width))
    history = [normal(seed, (1, WINDOW * frame_rows, heads, sizes.dim)) for seed in (1, 2)]
    weights = {f"norm_{name}.weight": 1 + normal(seed, (width,), 0.1) for seed, name in enumerate("qk", 3)}
    for seed, name in enumerate("qkvo", 5):
        weights[f"{name}.weight"] = normal(seed, (width, width), width**-0.5)
        # As small as attention's average, so that it hides no error.
        weights[f"{name}.bias"] = normal(seed + 4, (width,), 0.01)
    layer = rj.nn.WanAttention(width, heads, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    layer.load_torch(weights, "")
    graph, state = nnx.split(layer)
    positions = rj.nn.frame_positions(NEW_FRAMES, sizes.frame_grid)

    def step(cache: Any, state: nnx.State, x: Array, positions: Array) -> tuple[Array, Any]:
        y, kv = nnx.merge(graph, state).step(x, cache, positions)
        return y, cache.push(*kv)

    ours = _Stream(step, partial(jax.jit(_full_cache), *history), state, x, jnp.asarray(positions))
    contenders = [Contender("rtcwm_jax", "ours", ours, check=None)]

    def check(values: Sequence[Array]) -> dict[str, float]:
        return {"y": float(differences(ours.values(), values)[0])}

    if peers:
        library = next((each for each in libraries.flash3(peers) if each.in_torch), libraries.cudnn())
        inputs = library.attend, x, weights, history, WINDOW, sizes.frame_grid
        programs = from_peer(
            "wan_peer", lambda wan: [wan.step_program(*inputs, lean=i) for i in (False, True)]
        )
        for way, program in zip(("Self-Forcing's way", "lean"), programs, strict=True):
            name = f"eager torch, {way}, {library.name()}"
            contenders.append(Contender(name, "peer", program, check, TOLERANCE))
    return Case("Wan layer", f"{shape}, bfloat16 weights", [Comparison("step and push", contenders)])
