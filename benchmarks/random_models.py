"""Makes models, streams and inputs of random values on the device, at any size."""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Float32

import rtcwm_jax as rj
from benchmarks.jax_programs import normal
from benchmarks.sizes import Sizes
from rtcwm_jax.models.adaln import folded_times

_KEY_CODE = 30  # A key of 1 is this in a random 8-bit cache.


def by_name(tree: Any) -> dict[str, Array]:
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree)}


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def abstract_model(kind: type, config: Any, **options: Any) -> Any:
    return nnx.eval_shape(lambda: kind(config, param_dtype=jnp.bfloat16, **options, rngs=nnx.Rngs(0)))


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _stretch(pool: Array, start: int, deviation: float, mean: float, shape: tuple, dtype: Any) -> Array:
    stretch = jax.lax.dynamic_slice_in_dim(pool, start, math.prod(shape))
    # e4m3 has only NaN beyond this range.
    return (stretch * deviation + mean).clip(-448, 448).astype(dtype).reshape(shape)


def filled(abstract: Any) -> Any:
    """Fills a model or a stream on the device. An array's values follow from its name.

    All are stretches of one draw, since a draw of each shape would be slow to compile.
    """
    largest = max(x.size for x in jax.tree.leaves(abstract))
    pool = normal(9, (2 * largest,), dtype=jnp.float32)

    def draw(path: Any, x: Any) -> Array:
        name, mean, deviation = name_of(path), 0.0, 1.0
        if name == "folded_times":
            return jnp.array(folded_times(abstract.config.folded_sigmas))
        if name.endswith("kernel"):
            deviation = math.prod(x.shape[: 2 if name.endswith("attn.out.kernel") else 1]) ** -0.5
        elif name.endswith(("gain", "scale")):
            mean, deviation = 1.0, 0.1
        elif name.endswith(("bias", "modulation", "table")):
            deviation = 0.02 if name.endswith("bias") else 0.3
        elif name.endswith(("k.scales", "v.scales", "center", "spread", "level")):
            mean, deviation = (
                1 / _KEY_CODE if name.endswith("k.scales") else float(not name.endswith("center")),
                0.0,
            )
        elif name.endswith("k.codes"):
            deviation = _KEY_CODE
        elif name.startswith("caches") and name.endswith(("v", "v.codes")):
            # Attention averages its values, and must stay large enough for an error in it to show.
            deviation = x.shape[1] ** 0.5 / 2
        return _stretch(pool, zlib.crc32(name.encode()) % largest, deviation, mean, x.shape, x.dtype)

    return jax.tree.map_with_path(lambda path, x: draw(path, x) if x.dtype != jnp.int32 else x, abstract)


def stream_after(pushes: int, abstract: Any) -> Any:
    """Returns a stream with random caches, whose counts say that it has had this many pushes."""

    def count(path: Any, x: Any) -> Array:
        if name_of(path).endswith("static_rows"):
            return jax.device_put(np.full(x.shape, abstract.caches[0]._pinned[0].shape[1], x.dtype))
        return jax.device_put(np.full(x.shape, 1 if name_of(path).endswith("text_tags") else pushes, x.dtype))

    return jax.tree.map_with_path(
        lambda path, x: count(path, x) if x.dtype == jnp.int32 else x, filled(abstract)
    )


def random_latents(seed: int, channels: int, frames: int, grid: Sequence[int], *leading: int) -> Array:
    return normal(seed, (*leading, 1, channels, frames, *(2 * side for side in grid)), dtype=jnp.float32)


class H3Inputs(NamedTuple):
    config: rj.models.H3Config
    noise: Float32[Array, "steps 1 channels 5 height width"]
    proxy: Float32[Array, "1 channels 5 proxy_height proxy_width"]
    text: Float[Array, "1 rows text_features"]
    start_options: dict[str, Any]


def h3_inputs(sizes: Sizes, quantize: bool) -> H3Inputs:
    """The config has its AdaLN folded for the default schedule."""
    sigmas, grid, frames = rj.models.SIGMAS, sizes.h3_grid, 5
    config = dataclasses.replace(sizes.h3, folded_sigmas=sigmas)
    noise = random_latents(0, config.channels, frames, grid, len(sigmas))
    proxy = random_latents(1, config.channels, frames, sizes.proxy_grid)
    text = normal(2, (1, sizes.head_rows - math.prod(grid), config.text_features))
    options = {
        "picture": random_latents(3, config.channels, 1, grid),
        "audio": normal(4, (1, config.audio_channels, 2, sizes.audio_rows // 2)),
        "proxy_size": proxy.shape[-2:],
        "quantize": quantize,
    }
    return H3Inputs(config, noise, proxy, text, options)
