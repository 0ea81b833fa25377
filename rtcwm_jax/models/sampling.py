"""The few-step sampler that both models use: each guess is noised afresh to the next level."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from rtcwm_jax.models.inputs import Latents, check_floats, checked_levels

SIGMAS = (1.0, 15 / 16, 5 / 6, 5 / 8)

Schedule = Float32[Array, " steps"]


def checked_schedule(sigmas: Any, name: str = "sigmas") -> Schedule:
    sigmas = checked_levels(name, sigmas)
    if sigmas.ndim != 1 or not sigmas.size:
        raise ValueError(f"{name} must list each step's noise level, as {SIGMAS} does, got {sigmas}")
    return sigmas


def is_key(noise: Any) -> bool:
    if not isinstance(noise, jax.Array) and not hasattr(noise, "__array_interface__"):
        return False
    if jnp.issubdtype(noise.dtype, jax.dtypes.prng_key):
        return noise.shape == ()
    return noise.dtype == jnp.uint32 and noise.ndim == 1


def check_noise(noise: Any, steps: int, shape: tuple[int, ...]) -> None:
    if not is_key(noise):
        axes = zip(("batch", "channels", "frames", "height", "width"), shape, strict=True)
        check_floats("noise, if it is not one PRNG key,", noise, steps=steps, **dict(axes))


def sample(
    predict_clean: Callable[[Latents, Array], tuple[Latents, Any]],
    noise: Any,
    sigmas: Schedule,
    shape: tuple[int, ...],
) -> tuple[Latents, Any]:
    """Returns what `predict_clean(noisy, sigma)` gives at the last step: the chunk, and anything else.

    The steps are a loop and the blocks are not, so a pass compiles once and no weight or cache is sliced.
    """
    noise = jax.random.normal(noise, (len(sigmas), *shape), jnp.float32) if is_key(noise) else noise

    def step(last: tuple[Latents, Any], level: tuple[Array, Latents]) -> tuple[tuple[Latents, Any], None]:
        sigma, noise = level
        return predict_clean((1 - sigma) * last[0] + sigma * noise.astype(jnp.float32), sigma), None

    results = jax.eval_shape(predict_clean, jnp.zeros(shape, jnp.float32), sigmas[0])
    return lax.scan(step, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results), (sigmas, noise))[0]
