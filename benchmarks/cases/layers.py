"""Times whole layers, with random weights, beside the same layers in torch or plain JAX."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.cases.streaming import NEW_FRAMES, WINDOW, full_rolling_cache, rolling_shape
from benchmarks.harness import BenchmarkCase, Comparison, Contender, Program, from_peer
from benchmarks.jax_programs import JaxProgram, StreamProgram, normal
from benchmarks.layouts import training_span
from benchmarks.peers import libraries
from benchmarks.peers.prefix_calls import PrefixCalls
from benchmarks.records import TRAINING
from benchmarks.sizes import Sizes

# Both sides round to bfloat16 between their steps.
TOLERANCE = 2e-2


def compare(
    name: str, ours: Program, peers: Mapping[str, Program], outputs: Sequence[str] = ("y",)
) -> Comparison:
    """Compares a layer or a model with its peers. Each peer's `outputs` must agree with ours."""

    def check(values: Sequence[Array]) -> dict[str, float]:
        return dict(zip(outputs, map(float, _relative_errors(ours.values(), values)), strict=True))

    theirs = [Contender(peer, "peer", program, check, TOLERANCE) for peer, program in peers.items()]
    return Comparison(name, [Contender("rtcwm_jax", "ours", ours, check=None), *theirs])


@jax.jit
def _relative_errors(ours: Sequence[Array], theirs: Sequence[Array]) -> list[Array]:
    def relative(got: Array, true: Array) -> Array:
        # torch keeps a weight matrix as [out, in], and Flax as [in, out].
        true = (true.T if true.ndim == 2 else true).reshape(got.shape).astype(jnp.float32)
        return jnp.linalg.vector_norm(got.astype(jnp.float32) - true) / jnp.linalg.vector_norm(true)

    return [relative(got, true) for got, true in zip(ours, theirs, strict=True)]


def span_training_step(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times the output of H3's attention layer, and the gradients of its input and weights."""
    span, features, width = training_span(sizes), sizes.features, sizes.heads * sizes.dim
    x, dy = (normal(seed, (1, span.rows, features)) for seed in range(2))
    positions = jax.random.uniform(jax.random.key(2), (1, span.rows, 3), maxval=40)
    weights = {
        "qkv_proj.weight": normal(3, (3 * width, features), features**-0.5),
        "q_norm.weight": 1 + normal(4, (sizes.dim,), 0.1),
        "k_norm.weight": 1 + normal(5, (sizes.dim,), 0.1),
        "out_proj.weight": normal(6, (features, width), width**-0.5),
    }
    layer = nnx.eval_shape(
        lambda: rj.nn.SpanAttention(
            features, sizes.heads, sizes.dim, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
        )
    )
    layer.load_torch(weights)
    graph, state = nnx.split(layer)

    def step(state: nnx.State, x: Array, mask: Any, positions: Array, dy: Array) -> list[Array]:
        y, pullback = jax.vjp(lambda state, x: nnx.merge(graph, state)(x, mask, positions), state, x)
        gradients, dx = pullback(dy)
        d = nnx.to_pure_dict(gradients)
        return [y, dx, d["qkv"]["kernel"], d["q_gain"], d["k_gain"], d["out"]["kernel"]]

    ours = JaxProgram(step, state, x, span.mask(), positions, dy)
    angles = layer.rope._angles(positions)

    def plain_layer(library: libraries.Library) -> Program:
        inputs = PrefixCalls(span, library), x, list(weights.values()), angles, dy
        if library.in_torch:
            return from_peer("layer", lambda peer: [peer.training_program(*inputs)])[0]
        return _in_plain_jax(*inputs)

    found = [library for library in libraries.fastest_known(peers) if library.has_backward]
    theirs = {f"plain layer, {library.name(' prefix calls')}": plain_layer(library) for library in found}
    shape = f"{span.rows} tokens, {features} features, {sizes.heads} heads x {sizes.dim}, bfloat16 weights"
    return BenchmarkCase(
        "H3 attention layer, training", shape, [compare(TRAINING, ours, theirs, outputs=["y", "x", *weights])]
    )


def _in_plain_jax(attend: Callable, x: Array, weights: Sequence[Array], angles: Array, dy: Array) -> Program:
    """Writes the layer of `peers/layer.py` in JAX, for a library that JAX calls."""

    def step(x: Array, weights: Sequence[Array], angles: Array, dy: Array) -> list[Array]:
        cos, sin, pairs = jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None], angles.shape[-1]

        def normalise_and_rotate(x: Array, gain: Array) -> Array:
            wide = x.astype(jnp.float32)
            wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5) * gain
            first, second, rest = jnp.split(wide, [pairs, 2 * pairs], axis=-1)
            rotated = [first * cos - second * sin, second * cos + first * sin, rest]
            return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

        def layer(x: Array, qkv: Array, q_gain: Array, k_gain: Array, projection: Array) -> Array:
            q, k, v = jnp.unstack((x @ qkv.T).reshape(*x.shape[:2], 3, -1, len(q_gain)), axis=2)
            out = attend(normalise_and_rotate(q, q_gain), normalise_and_rotate(k, k_gain), v)
            return out.reshape(*x.shape[:2], -1) @ projection.T

        y, pullback = jax.vjp(layer, x, *weights)
        return [y, *pullback(dy)]

    return JaxProgram(step, x, weights, angles, dy)


def wan_step(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times a streaming step of Wan's attention layer, with the push of its keys and values."""
    (frame_rows, shape), heads = rolling_shape(sizes), sizes.self_forcing_heads
    width = heads * sizes.dim
    x = normal(0, (1, NEW_FRAMES * frame_rows, width))
    history = [normal(seed, (1, WINDOW * frame_rows, heads, sizes.dim)) for seed in (1, 2)]
    weights = {f"norm_{name}.weight": 1 + normal(seed, (width,), 0.1) for seed, name in enumerate("qk", 3)}
    for seed, name in enumerate("qkvo", 5):
        weights[f"{name}.weight"] = normal(seed, (width, width), width**-0.5)
        # The bias is as small as attention's output, so that it hides no error.
        weights[f"{name}.bias"] = normal(seed + 4, (width,), 0.01)
    layer = rj.nn.WanAttention(width, heads, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    layer.load_torch(weights, "")
    graph, state = nnx.split(layer)
    positions = rj.nn.frame_positions(NEW_FRAMES, sizes.frame_grid)

    def step(cache: Any, state: nnx.State, x: Array, positions: Array) -> tuple[Array, Any]:
        y, kv = nnx.merge(graph, state).step(x, cache, positions)
        return y, cache.push(*kv)

    ours = StreamProgram(
        step, partial(jax.jit(full_rolling_cache), *history), state, x, jnp.asarray(positions)
    )
    theirs = {}
    if peers:
        library = next((each for each in libraries.flash3(peers) if each.in_torch), libraries.cudnn())
        inputs = library.attend, x, weights, history, WINDOW, sizes.frame_grid
        programs = from_peer("wan", lambda wan: [wan.step_program(*inputs, lean=i) for i in (False, True)])
        for way, program in zip(("Self-Forcing's way", "lean"), programs, strict=True):
            theirs[f"eager torch, {way}, {library.name()}"] = program
    return BenchmarkCase(
        "Wan attention layer, streaming",
        f"{shape}, bfloat16 weights",
        [compare("step and push", ours, theirs)],
    )
