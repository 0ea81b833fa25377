"""A training step of one real-width attention layer: its output, and the gradients of input and weights."""

import jax
import jax.numpy as jnp

from benchmarks.harness import Case, Comparison, Contender
from benchmarks.jax_programs import normal
from benchmarks.layouts import training_span
from benchmarks.records import TRAINING
from benchmarks.sizes import Sizes


def training_step(sizes: Sizes, peers: bool) -> Case:
    """Times the torch layer alone, unchecked."""
    span, features, width = training_span(sizes), sizes.features, sizes.heads * sizes.dim
    x, dy = (normal(seed, (1, span.rows, features)) for seed in range(2))
    contenders = []
    if peers:
        from benchmarks.layer_peer import training_program

        gains = [1 + normal(seed, (sizes.dim,), 0.1) for seed in (2, 3)]
        weights = [
            normal(4, (3 * width, features), features**-0.5),
            *gains,
            normal(5, (features, width), width**-0.5),
        ]
        angles = jax.random.uniform(jax.random.key(6), (1, span.rows, sizes.dim * 3 // 8), maxval=2 * jnp.pi)
        contenders.append(
            Contender("torch layer", "peer", training_program(span, x, weights, angles, dy), None)
        )
    shape = f"{span.rows} rows, {features} features, {sizes.heads} heads x {sizes.dim}"
    return Case("Attention layer", shape, [Comparison(TRAINING, contenders)] if contenders else [])
