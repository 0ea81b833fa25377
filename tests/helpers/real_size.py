"""Inputs and checks at the real size, which stay on the GPU."""

import functools

import jax
import jax.numpy as jnp

from rtcwm_jax.reference.sampled import sample_attention
from rtcwm_jax.reference.tolerance import BFLOAT16_TOLERANCE


@functools.partial(jax.jit, static_argnums=(0, 1))
def random_arrays(shape, count=4):
    return [jax.random.normal(jax.random.key(i, impl="rbg"), shape, jnp.bfloat16) for i in range(count)]


def assert_right(results, inputs, visibility):
    errors = sample_attention(*inputs, visibility=visibility).errors(results)
    assert all(error < BFLOAT16_TOLERANCE for error in errors.values()), errors


@jax.jit
def largest_differences(these, those):
    return jnp.stack([abs(a.astype(jnp.float32) - b).max() for a, b in zip(these, those, strict=True)])
