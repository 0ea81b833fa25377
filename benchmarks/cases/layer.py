"""A training step of one real-width attention layer: its output, and the gradients of input and weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.harness import Case, Comparison, Contender
from benchmarks.jax_programs import JaxProgram, normal
from benchmarks.layouts import training_span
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
    if peers:
        from benchmarks.layer_peer import training_program

        peer = training_program(span, x, list(weights.values()), layer.rope.angles(positions), dy)

        def check(values: Sequence[Array]) -> dict[str, float]:
            return dict(
                zip(["y", "x", *weights], map(float, _differences(values, peer.values())), strict=True)
            )

        contenders = [
            Contender("rtcwm_jax", "ours", ours, check, TOLERANCE),
            Contender("torch layer", "peer", peer, check=None),
        ]
    shape = f"{span.rows} rows, {features} features, {sizes.heads} heads x {sizes.dim}, bfloat16 weights"
    return Case("Attention layer", shape, [Comparison(TRAINING, contenders)])


@jax.jit
def _differences(ours: Sequence[Array], theirs: Sequence[Array]) -> list[Array]:
    def relative(got: Array, true: Array) -> Array:
        # torch keeps a weight matrix as [out, in], and Flax as [in, out].
        true = (true.T if true.ndim == 2 else true).reshape(got.shape).astype(jnp.float32)
        return jnp.linalg.vector_norm(got.astype(jnp.float32) - true) / jnp.linalg.vector_norm(true)

    return [relative(got, true) for got, true in zip(ours, theirs, strict=True)]
