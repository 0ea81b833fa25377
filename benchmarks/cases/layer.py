"""A training step of one real-width attention layer: its output, and the gradients of input and weights."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks import libraries
from benchmarks.harness import Case, Comparison, Contender, Program, from_peer
from benchmarks.jax_programs import JaxProgram, normal
from benchmarks.layouts import training_span
from benchmarks.prefix_calls import PrefixCalls
from benchmarks.records import TRAINING
from benchmarks.sizes import Sizes

# Both sides round to bfloat16 between their steps.
TOLERANCE = 2e-2


def training_step(sizes: Sizes, peers: bool) -> Case:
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
    contenders = [Contender("rtcwm_jax", "ours", ours, check=None)]

    def check(values: Sequence[Array]) -> dict[str, float]:
        return dict(zip(["y", "x", *weights], map(float, differences(ours.values(), values)), strict=True))

    angles = layer.rope._angles(positions)
    for library in [each for each in libraries.fastest_known(peers) if each.has_backward]:
        inputs = PrefixCalls(span, library), x, list(weights.values()), angles, dy
        peer = _in_torch(*inputs) if library.in_torch else _in_plain_jax(*inputs)
        contenders.append(
            Contender(f"plain layer, {library.name(' prefix calls')}", "peer", peer, check, TOLERANCE)
        )
    shape = f"{span.rows} rows, {features} features, {sizes.heads} heads x {sizes.dim}, bfloat16 weights"
    return Case("Attention layer", shape, [Comparison(TRAINING, contenders)])


def _in_torch(*inputs: Any) -> Program:
    return from_peer("layer_peer", lambda peer: [peer.training_program(*inputs)])[0]


def _in_plain_jax(attend: Callable, x: Array, weights: Sequence[Array], angles: Array, dy: Array) -> Program:
    """What `layer_peer` is in torch, for a library that JAX calls."""

    def step(x: Array, weights: Sequence[Array], angles: Array, dy: Array) -> list[Array]:
        cos, sin, pairs = jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None], angles.shape[-1]

        def normalise_and_rotate(x: Array, gain: Array) -> Array:
            wide = x.astype(jnp.float32)
            wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5) * gain
            first, second, rest = jnp.split(wide, [pairs, 2 * pairs], axis=-1)
            turned = [first * cos - second * sin, second * cos + first * sin, rest]
            return jnp.concatenate(turned, axis=-1).astype(x.dtype)

        def layer(x: Array, qkv: Array, q_gain: Array, k_gain: Array, projection: Array) -> Array:
            q, k, v = jnp.unstack((x @ qkv.T).reshape(*x.shape[:2], 3, -1, len(q_gain)), axis=2)
            out = attend(normalise_and_rotate(q, q_gain), normalise_and_rotate(k, k_gain), v)
            return out.reshape(*x.shape[:2], -1) @ projection.T

        y, pullback = jax.vjp(layer, x, *weights)
        return [y, *pullback(dy)]

    return JaxProgram(step, x, weights, angles, dy)


@jax.jit
def differences(ours: Sequence[Array], theirs: Sequence[Array]) -> list[Array]:
    def relative(got: Array, true: Array) -> Array:
        # torch keeps a weight matrix as [out, in], and Flax as [in, out].
        true = (true.T if true.ndim == 2 else true).reshape(got.shape).astype(jnp.float32)
        return jnp.linalg.vector_norm(got.astype(jnp.float32) - true) / jnp.linalg.vector_norm(true)

    return [relative(got, true) for got, true in zip(ours, theirs, strict=True)]
