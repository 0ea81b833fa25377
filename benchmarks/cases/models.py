"""Times whole models with random weights: Wan beside the same model in torch, and H3."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.cases.streaming import BUDGET, NEW_FRAMES, WINDOW, rolling_shape
from benchmarks.harness import BenchmarkCase, Check, Comparison, Contender, from_peer
from benchmarks.jax_programs import JaxProgram, StreamProgram, normal
from benchmarks.peers import libraries
from benchmarks.random_models import (
    abstract_model,
    by_name,
    filled,
    h3_inputs,
    name_of,
    random_latents,
    stream_after,
)
from benchmarks.records import TRAINING
from benchmarks.sizes import Sizes

SIGMAS = rj.models.SIGMAS
# Both sides round to bfloat16 between the steps of every block.
TOLERANCE = 4e-2
# The VAEs make this many frames of video from a chunk, and from Wan's 21 latent frames.
WAN_CHUNK_FRAMES, H3_CHUNK_FRAMES, WAN_CLIP_FRAMES = 12, 17, 81
NO_VAE = "random bfloat16 weights; the VAE is not timed"


@jax.jit
def _relative_error(got: Array, true: Array) -> Array:
    got, true = (x.astype(jnp.float32).ravel() for x in (got, true))
    return jnp.linalg.norm(got - true) / jnp.linalg.norm(true)


def _block_flops(config: Any, rows: int, keys: float, *, backward: bool = False) -> float:
    """Counts the matmuls of one Wan block on `rows` tokens, which see `keys` others on average."""
    linears = 2 * rows * config.features * (6 * config.features + 2 * config.ffn_features)
    attention = 4 * rows * config.features * (keys + config.text_len)
    return 3 * linears + 3.5 * attention if backward else linears + attention


def _agrees_with(ours: JaxProgram, names: Sequence[str]) -> Check:
    def check(values: Sequence[Array]) -> dict[str, float]:
        return dict(zip(names, map(float, map(_relative_error, values, ours.values())), strict=True))

    return check


def _approximate_wan(model: Any, text: Array, noise: Array) -> Contender:
    """Checks the timed program with all blocks but the first silenced, against that block on `xla`."""

    def start(model: Any) -> Any:
        return stream_after(
            WINDOW, jax.eval_shape(lambda: model.start(text, noise.shape[-2:], window=WINDOW, quantize=True))
        )

    def generate(stream: Any, model: Any, noise: Array, sigmas: Array) -> tuple[Array, Any]:
        return model.generate(stream, noise, sigmas=sigmas, budget=BUDGET)

    def silenced(path: Any, x: Array) -> Array:
        is_later = name_of(path).startswith("blocks.") and not name_of(path).startswith("blocks.0.")
        return jnp.zeros_like(x) if is_later and name_of(path).split(".")[-2] in ("out", "fc2") else x

    # At sigma 1 a step forgets the one before, whose rounding could change the choice of blocks.
    forgetful = np.ones(len(SIGMAS), np.float32)
    alone = filled(abstract_model(rj.models.Wan, dataclasses.replace(model.config, blocks=1), backend="xla"))
    wanted = generate(start(alone), alone, noise, forgetful)[0]
    ours = StreamProgram(generate, partial(start, model), model, noise, jnp.asarray(SIGMAS, jnp.float32))

    def check(_: Sequence[Array]) -> dict[str, float]:
        chunk = ours.executable(start(model), jax.tree.map_with_path(silenced, model), noise, forgetful)[0]
        return {"chunk": float(_relative_error(chunk, wanted))}

    name = f"rtcwm_jax, quantize=True, budget={BUDGET}: less work than the others"
    return Contender(name, "ours", ours, check, TOLERANCE)


def wan_chunk(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times `generate` at a full window: four denoising passes, and the clean pass that fills the caches."""
    config = sizes.wan
    model = filled(abstract_model(rj.models.Wan, config))
    noise = random_latents(0, config.channels, NEW_FRAMES, sizes.frame_grid, len(SIGMAS))
    text = normal(1, (1, config.text_len, config.text_features))
    start = partial(
        stream_after, WINDOW, jax.eval_shape(lambda: model.start(text, noise.shape[-2:], window=WINDOW))
    )
    ours = StreamProgram(lambda stream, model, noise: model.generate(stream, noise), start, model, noise)
    contenders = [Contender("rtcwm_jax", "ours", ours, check=None), _approximate_wan(model, text, noise)]
    if peers:
        library = next((each for each in libraries.flash3(peers) if each.in_torch), libraries.cudnn())

        def build(wan: Any) -> list[Any]:
            stream = ours.state
            history = [(cache._recent.k, cache._recent.v) for cache in stream.caches]
            # The peer keeps the prompt's keys, as Self-Forcing does. Ours computes them in each timed call.
            prompt = jax.jit(lambda model, text: model._read_text(text, 1))(model, stream.text)
            return [wan.Chunk(library.attend, by_name(model), history, prompt, noise, SIGMAS)]

        name = f"torch.compile in a CUDA graph, {library.name()}"
        peer = from_peer("wan", build)[0]
        contenders.append(Contender(name, "peer", peer, _agrees_with(ours, ["chunk"]), TOLERANCE))
    frame_rows = math.prod(sizes.frame_grid)
    # The clean pass needs only the keys and values of its last block.
    blocks_run = (len(SIGMAS) + 1) * config.blocks - 1
    flops = blocks_run * _block_flops(config, NEW_FRAMES * frame_rows, WINDOW * frame_rows)
    return BenchmarkCase(
        "Wan 1.3B, a chunk",
        f"{config.blocks} blocks, {rolling_shape(sizes)[1]}, {len(SIGMAS)} steps and a clean pass, {NO_VAE}",
        [Comparison("generate", contenders, flops, frames=WAN_CHUNK_FRAMES)],
    )


def wan_gradient(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times the flow and every weight's gradient, for a few blocks, since neither side recomputes."""
    config, frame_rows = (
        dataclasses.replace(sizes.wan, blocks=sizes.trained_blocks),
        math.prod(sizes.frame_grid),
    )
    model = filled(abstract_model(rj.models.Wan, config))
    latents, dout = (random_latents(seed, config.channels, WINDOW, sizes.frame_grid) for seed in range(2))
    text = normal(2, (1, config.text_len, config.text_features))
    sigma = jnp.asarray(np.linspace(0.1, 1, WINDOW // NEW_FRAMES, dtype="f4").repeat(NEW_FRAMES)[None])
    mask = rj.masks.block_causal(frame_rows, [NEW_FRAMES] * (WINDOW // NEW_FRAMES))
    # Each of these has been through every block's backward.
    first_block = ("self_attn.k", "self_attn.v", "cross_attn.v", "ffn.fc1")
    checked = ["patch_embedding.kernel", *(f"blocks.0.{name}.kernel" for name in first_block)]

    def step(model: Any, dout: Array, *inputs: Any) -> tuple[Array, Any]:
        flow, pullback = jax.vjp(lambda model: model(*inputs), model)
        return flow, *pullback(dout.astype(flow.dtype))

    def arrange(results: list[Array]) -> list[Array]:
        gradients = dict(zip(by_name(model), results[1:], strict=True))
        return [results[0], *(gradients[name] for name in checked)]

    ours = JaxProgram(step, model, dout, latents, sigma, text, mask, arrange=arrange)
    contenders = [Contender("rtcwm_jax", "ours", ours, check=None)]
    if peers:
        inputs = by_name(model), latents, sigma, text, dout, NEW_FRAMES * frame_rows, checked
        peer = from_peer("wan", lambda wan: [wan.gradient(*inputs)])[0]
        check = _agrees_with(ours, ["flow", *checked])
        contenders.append(Contender("torch.compile, cuDNN prefix calls", "peer", peer, check, TOLERANCE))
    keys = (NEW_FRAMES + WINDOW) / 2 * frame_rows
    flops = config.blocks * _block_flops(config, WINDOW * frame_rows, keys, backward=True)
    return BenchmarkCase(
        f"Wan 1.3B, training {config.blocks} of its blocks",
        f"{WINDOW} block-causal frames of {frame_rows} tokens, every weight's gradient, no remat, {NO_VAE}",
        [Comparison(TRAINING, contenders, flops, frames=WAN_CLIP_FRAMES)],
    )


def _later_h3_chunk(stream: Any, model: Any, noise: Array, proxy: Array) -> tuple[Array, Any]:
    """This is the program that `generate` picks, by a count that it reads on the host."""
    return model._generate(stream, noise, proxy, np.float32(SIGMAS), None, first=False, budget=None)


class _H3Chunk(JaxProgram):
    """Compiles on shapes alone, and makes its weights and caches only once it has the device to itself."""

    def __init__(self, sizes: Sizes, quantize: bool) -> None:
        config, noise, proxy, text, given = h3_inputs(sizes, quantize)

        def shapes(config: Any, **options: Any) -> tuple[Any, Any]:
            model = abstract_model(rj.models.H3, config, **options)
            return jax.eval_shape(lambda model: model.start(text, noise.shape[-2:], **given), model), model

        super().__init__(_later_h3_chunk, *shapes(config), noise, proxy)
        stream, model = shapes(dataclasses.replace(config, blocks=1), backend="xla")
        self.first_block_on_xla = jax.jit(_later_h3_chunk)(
            stream_after(7, stream), filled(model), noise, proxy
        )[0]

    def compile(self) -> jax.stages.Compiled:
        return jax.jit(self._function, donate_argnums=0).lower(*self._arguments).compile()

    def values(self) -> Sequence[Array]:
        """Runs the timed program with the gates of all blocks but the first at zero."""
        stream, model, *inputs = self._arguments
        self.state, model = stream_after(7, stream), filled(model)

        def generate(model: Any) -> Array:
            chunk, self.state = self.executable(self.state, model, *inputs)
            return chunk

        def closed(path: Any, x: Array) -> Array:
            is_later = name_of(path).startswith("blocks.") and not name_of(path).startswith("blocks.0.")
            return jnp.zeros_like(x) if is_later and name_of(path).endswith("table") else x

        self.call = partial(generate, model)
        return [generate(jax.tree.map_with_path(closed, model))]


def h3_chunk(sizes: Sizes, _peers: bool, quantize: bool = False) -> BenchmarkCase:
    """Times `generate` once the window slides: the window's proxy, and four denoising passes."""
    ours = _H3Chunk(sizes, quantize)

    def check(values: Sequence[Array]) -> dict[str, float]:
        return {"chunk": float(_relative_error(values[0], ours.first_block_on_xla))}

    contenders = [Contender("rtcwm_jax" + ", quantize=True" * quantize, "ours", ours, check, TOLERANCE)]
    rows = sizes.geometry.chunk_rows
    return BenchmarkCase(
        "H3, a chunk past the sixth" + ", with 8-bit caches" * quantize,
        f"{sizes.h3.blocks} blocks with AdaLN folded, {rows} tokens a chunk, {len(SIGMAS)} steps, {NO_VAE}",
        [Comparison("generate", contenders, most_turns=2, frames=H3_CHUNK_FRAMES)],
    )
