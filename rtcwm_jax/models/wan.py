"""`Wan`: the transformer of Wan 2.1, as Self-Forcing, CausVid and LongLive train and stream it."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int32

from rtcwm_jax import checks
from rtcwm_jax.checkpoints import diffusers_names
from rtcwm_jax.models import inputs, pretrained, sampling
from rtcwm_jax.models.base import Remat, VideoModel, compiled, parts_of
from rtcwm_jax.models.inputs import PATCH, Latents, Sigma, Text
from rtcwm_jax.models.parts import FLOAT32, Rows, gelu, silu, sinusoids
from rtcwm_jax.models.sampling import SIGMAS, Schedule
from rtcwm_jax.models.streams import Kept, WanStream, check_kept, check_stream, with_shared_counts
from rtcwm_jax.models.wan_block import WanBlock, WanConfig, WanContext, WanCrossAttention, WanMLP, modulated
from rtcwm_jax.nn.rope import frame_positions
from rtcwm_jax.nn.wan_attention import WanAttention
from rtcwm_jax.streaming.budget import Budget, checked_budget
from rtcwm_jax.streaming.rolling_cache import RollingCache

_TIMESTEPS = 1000
_CHUNK_FRAMES = 3
_CLEAN = np.zeros((1, 1), np.float32)

Where = Bool[Array, " batch"] | None


def _selected(where: Where, new: Any, old: Any) -> Any:
    """Returns the pytree `new` for the samples in `where`, and `old` for the others."""
    if where is None:
        return new
    return jax.tree.map(lambda x, y: jnp.where(lax.expand_dims(where, range(1, y.ndim)), x, y), new, old)


def _at_frame(cache: RollingCache, frames: Int32[Array, " batch"]) -> RollingCache:
    return dataclasses.replace(cache, _recent=dataclasses.replace(cache._recent, pushed=frames))


class Wan(VideoModel):
    """Wan's text-to-video transformer. Latents are [batch, channels, frames, height, width].

    Every call that runs the blocks takes `extra`, a pytree that reaches each as `context.extra`.

    Args:
        config: its sizes.
        dtype: what it computes in. By default `param_dtype`.
        param_dtype: what it stores. The time embedding, the modulation and `norm3` are always float32.
        sharding: `NamedSharding(mesh, P(batch, rows, heads))`, to split the activations over devices.
        remat: recompute each block in the backward pass. It may also be one of `jax.checkpoint_policies`.
        backend, reproducible: passed to `attention`.
        precision: for float32, in the linears and in `attention`.
        rngs: for the initial weights.

    Attributes:
        blocks: a list of `WanBlock`s, which you may replace or wrap.
    """

    # A parameter whose meaning changes must change its name.
    CHECKPOINT_VERSION = 1

    TORCH_NAMES: ClassVar = {
        "patch_embedding": "patch_embedding",
        "text_embedding": "text_embedding",
        "time_embedding": "time_embedding",
        "time_projection.1": "time_projection",
        "blocks.{}": "blocks",
        "head.modulation": "head_modulation",
        "head.head": "head",
    }
    DIFFUSERS_NAMES = diffusers_names.WAN
    LORA_TARGETS = r"blocks\.\d+\..*"

    from_pretrained: Any = classmethod(pretrained.load_wan)

    def __init__(
        self,
        config: WanConfig,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        sharding: NamedSharding | None = None,
        remat: Remat = False,
        backend: str = "auto",
        reproducible: bool = False,
        precision: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, WanConfig):
            raise TypeError(f"config must be a WanConfig, got {type(config).__name__}")
        super().__init__(param_dtype if dtype is None else dtype, sharding, remat)
        self.config, features, patch = config, config.features, config.channels * PATCH**2
        common: dict[str, Any] = {"dtype": self.dtype, "param_dtype": param_dtype, "rngs": rngs}
        common["precision"] = precision
        options: dict[str, Any] = {"backend": backend, "sharding": sharding, "reproducible": reproducible}
        self.patch_embedding = nnx.Linear(patch, features, **common)
        self.text_embedding = WanMLP(config.text_features, features, features, gelu, **common)
        self.time_embedding = WanMLP(config.freq_dim, features, features, silu, **FLOAT32, rngs=rngs)
        self.time_projection = nnx.LinearGeneral(features, (6, features), **common)
        self.blocks = nnx.List([WanBlock(config, **options, **common) for _ in range(config.blocks)])
        self.head_modulation = nnx.Param(
            jax.random.normal(rngs.params(), (2, features), jnp.float32) * features**-0.5
        )
        self.head = nnx.Linear(features, patch, **common)

    def __call__(
        self,
        latents: Latents,
        sigma: Any,
        text: Text,
        mask: Any = None,
        *,
        clean: Latents | None = None,
        extra: Any = None,
    ) -> Latents:
        """Returns the flow, which is noise - clean, for a whole video at once.

        Args:
            latents: (1 - sigma) clean + sigma noise.
            sigma: the noise level from 0 to 1: a scalar, or [batch or 1, frames or 1].
            text: [batch or 1, rows, text_features], with zeros after the prompt's end.
            mask: over the rows, of which a frame has height * width / 4. None is Wan's own full attention.
            clean: for teacher forcing. The rows are then [clean | noisy], as in `masks.teacher_forcing`.
            extra: for blocks of your own.
        """
        inputs.check_latents("latents", latents, self.config.channels)
        batch, channels, frames, *size = latents.shape
        self._check_text(text, batch)
        if clean is not None:
            inputs.check_latents("clean", clean, channels, batch, frames, size)
            if mask is None:
                raise ValueError(
                    "clean needs a mask, such as masks.teacher_forcing, or frames would see their answers"
                )
        return self._forward(latents, inputs.checked_sigma(sigma, latents), text, mask, clean, extra)

    def start(
        self, text: Text, size: tuple[int, int], *, window: int = 21, sink: int = 0, quantize: bool = False
    ) -> WanStream:
        """Returns a stream with no frames yet.

        Args:
            text: [batch, rows, text_features], with zeros after the prompt's end.
            size: the latents' (height, width).
            window: the frames that a chunk sees, counting the sink and its own: `local_attn_size`. Where
                Self-Forcing has -1, it is 21.
            sink: how many of the first frames stay in view.
            quantize: keep the caches in 8 bits, which is approximate and has no gradient.
        """
        self._check_text(text, None)
        window, sink = checks.static_int("window", window, 1), checks.static_int("sink", sink)
        size, quantize = inputs.checked_size("size", size), checks.static_bool("quantize", quantize)
        return self._start(text, size=size, window=window, sink=sink, quantize=quantize)

    def generate(
        self,
        stream: WanStream,
        noise: Any,
        *,
        frames: int | None = None,
        sigmas: Any = SIGMAS,
        where: Where = None,
        budget: Budget = None,
        extra: Any = None,
    ) -> tuple[Latents, WanStream]:
        """Returns the next chunk in float32, and the stream after it. It consumes the stream that it gets.

        Args:
            stream: from `start`, or from the last call.
            noise: a PRNG key, or [steps, batch, channels, frames, height, width].
            frames: those of the chunk. By default as many as `noise` has, or 3.
            sigmas: each step's noise level. Step i denoises (1 - sigma_i) x0 + sigma_i noise[i].
            where: bool [batch]. The other samples wait, and their part of the chunk is not pushed.
            budget: as for `RollingCache.attend`. Each new share or function compiles again.
            extra: for blocks of your own.
        """
        where, sigmas = self._check_stream(stream, where), sampling.checked_schedule(sigmas)
        if frames is None:
            frames = noise.shape[3] if len(getattr(noise, "shape", ())) == 6 else _CHUNK_FRAMES
        shape = (*stream.latents.shape[:2], checks.static_int("frames", frames, 1), *stream.latents.shape[3:])
        sampling.check_noise(noise, len(sigmas), shape)
        return self._generate(stream, noise, sigmas, where, extra, shape=shape, budget=checked_budget(budget))

    def denoise(
        self, stream: WanStream, latents: Latents, sigma: Any, *, budget: Budget = None, extra: Any = None
    ) -> tuple[Latents, Kept]:
        """Returns the flow of the stream's next frames, and each block's `(k, v)`. It only reads."""
        self._check_stream(stream, latents=latents)
        sigma = inputs.checked_sigma(sigma, latents)
        return self._denoise(stream, latents, sigma, extra, budget=checked_budget(budget))

    def push(
        self,
        stream: WanStream,
        chunk: Latents,
        kept: Kept | None = None,
        *,
        where: Where = None,
        budget: Budget = None,
        extra: Any = None,
    ) -> WanStream:
        """Returns the stream with a finished chunk added. Under `jit`, donate it to write in place.

        Args:
            stream: it is not changed.
            chunk: clean latents, generated or real.
            kept: the keys and values to store, from `denoise`. By default, those of the chunk at sigma 0.
            where, budget, extra: as for `generate`.
        """
        where = self._check_stream(stream, where, chunk=chunk)
        if kept is not None:
            check_kept(kept, len(self.blocks), chunk)
        return self._push(stream, chunk, kept, where, extra, budget=checked_budget(budget))

    def new_prompt(
        self,
        stream: WanStream,
        text: Text,
        *,
        keep_sink: bool = False,
        where: Where = None,
        extra: Any = None,
    ) -> WanStream:
        """Goes on under another prompt, as LongLive does. It consumes the stream that it gets.

        The last `window` frames run again under `text` in one unmasked pass, and replace the caches.

        Args:
            stream: from `start`, or from the last call.
            text: [batch or 1, rows, text_features].
            keep_sink: the sink stays, in place of the first of those frames: LongLive's `global_sink`.
                As there, it runs again too while the stream is no longer than its window.
            where: bool [batch]. The other samples keep their prompts and their caches.
            extra: for blocks of your own.
        """
        where = self._check_stream(stream, where)
        self._check_text(text, len(stream.latents))
        text = jnp.copy(text)  # It may be the stream's own, which is consumed.
        if not checks.static_bool("keep_sink", keep_sink):
            return self._new_prompt(stream, text, where, extra, keep_sink=False)
        has_slid = stream.frames > stream.caches[0].window
        for keeps, part in ((False, ~has_slid), (True, has_slid)):
            part = part if where is None else part & where
            if checks.is_traced(part) or part.any():
                stream = self._new_prompt(stream, text, part, extra, keep_sink=keeps)
        return stream

    def restart(self, stream: WanStream, where: Bool[Array, " batch"], text: Text | None = None) -> WanStream:
        """Starts the samples in `where` again, under `text` if given. It consumes the stream that it gets."""
        self._check_stream(stream)
        if text is not None:
            self._check_text(text, len(stream.latents))
            text = jnp.copy(text)  # It may be the stream's own, which is consumed.
        return self._restart(stream, inputs.checked_where(where, len(stream.latents)), text)

    def _check_text(self, text: Any, batch: int | None) -> None:
        features, most = self.config.text_features, self.config.text_len
        inputs.check_floats("text", text, batch=batch and (1, batch), rows=None, text_features=features)
        if text.shape[1] > most:
            raise ValueError(f"text must have at most text_len={most} rows, got {text.shape[1]}")

    def _check_stream(self, stream: WanStream, where: Any = None, **latents: Any) -> Where:
        """Checks a stream and the latents that go with it, and returns the checked `where`."""
        check_stream(stream, WanStream, len(self.blocks))
        if (rows := stream.text.shape[1]) != self.config.text_len:
            raise ValueError(f"the stream is from a model with text_len={rows}, not {self.config.text_len}")
        batch, _, _, *size = stream.latents.shape
        for name, x in latents.items():
            inputs.check_latents(name, x, self.config.channels, batch, None, size)
        return None if where is None else inputs.checked_where(where, batch)

    def _padded(self, text: Text) -> Text:
        """Wan attends to the prompt's padding too."""
        return jnp.pad(text.astype(self.dtype), [(0, 0), (0, self.config.text_len - text.shape[1]), (0, 0)])

    def _read_text(self, text: Text, batch: int) -> tuple[Any, ...]:
        """Returns each block's keys and values of a prompt."""
        embedded = inputs.with_batch(self.text_embedding(self._padded(text)), batch)
        layers = [parts_of(block, WanCrossAttention) for block in self.blocks]
        if crowded := [n for n, own in enumerate(layers) if len(own) > 1]:
            raise ValueError(
                f"blocks[{crowded[0]}] holds several WanBlocks, but a place in blocks has one prompt's keys "
                "and one cache: give each WanBlock a place of its own"
            )
        return tuple(own[0].keys_and_values(embedded) if own else None for own in layers)

    def _pass(
        self, latents: Latents, sigma: Sigma, text: Kept, attends: Iterable[Any], extra: Any
    ) -> tuple[Latents, Kept]:
        time = self.time_embedding(sinusoids(_TIMESTEPS * sigma, self.config.freq_dim))
        for_blocks = self.linear("time_projection", silu(time)).astype(jnp.float32)
        x = self.linear("patch_embedding", inputs.to_patches(latents))
        contexts = (WanContext(for_blocks, *own, extra) for own in zip(text, attends, strict=True))
        x, kept = self._through_blocks(x, contexts)
        shift, scale = jnp.unstack(self.weight("head_modulation") + time[:, :, None], axis=2)
        flow = self.linear("head", modulated(x, shift, scale))
        return inputs.from_patches(flow, latents.shape, channels_last=True), kept

    @compiled()
    def _forward(
        self, latents: Latents, sigma: Sigma, text: Text, mask: Any, clean: Latents | None, extra: Any
    ) -> Latents:
        batch, _, frames = latents.shape[:3]
        positions = frame_positions(frames, inputs.grid_of(latents.shape))
        if clean is not None:
            latents, positions = jnp.concatenate([clean, latents], 2), jnp.tile(positions, (1, 2, 1))
            sigma = jnp.pad(jnp.broadcast_to(sigma, (len(sigma), frames)), [(0, 0), (frames, 0)])
        attends = [lambda layer, x: (layer(x, mask, positions), None)] * len(self.blocks)
        return self._pass(latents, sigma, self._read_text(text, batch), attends, extra)[0][:, :, -frames:]

    @compiled("size", "window", "sink", "quantize")
    def _start(
        self, text: Text, *, size: tuple[int, int], window: int, sink: int, quantize: bool
    ) -> WanStream:
        batch, config = len(text), self.config
        shape = (batch, config.heads, config.features // config.heads)
        sizes: dict[str, Any] = {
            "frame_rows": math.prod(inputs.grid_of(size)),
            "window": window,
            "sink": sink,
        }
        caches = tuple(
            RollingCache.create(*shape, self.dtype, **sizes, quantize=quantize) for _ in self.blocks
        )
        latents = jnp.zeros((batch, config.channels, window, *size), jnp.float32)
        # The text is copied, so that consuming the stream never takes the caller's.
        return WanStream(caches, jnp.copy(self._padded(text)), latents)

    def _step(
        self, stream: WanStream, text: Kept, latents: Latents, sigma: Sigma, extra: Any, **options: Any
    ) -> tuple[Latents, Kept]:
        positions = frame_positions(latents.shape[2], inputs.grid_of(latents.shape))

        def attend(cache: RollingCache, layer: WanAttention, x: Rows) -> tuple[Rows, Any]:
            return layer.step(x, cache, positions, **options)

        attends = (functools.partial(attend, cache) for cache in with_shared_counts(stream.caches))
        flow, kept = self._pass(latents, sigma, text, attends, extra)
        check_kept(kept, len(self.blocks), latents)
        return flow, kept

    @compiled("budget")
    def _denoise(
        self, stream: WanStream, latents: Latents, sigma: Sigma, extra: Any, *, budget: Budget
    ) -> Any:
        text = self._read_text(stream.text, len(latents))
        return self._step(stream, text, latents, sigma, extra, budget=budget)

    def _clean_pass(self, stream: WanStream, text: Kept, chunk: Latents, extra: Any, **options: Any) -> Kept:
        # Nothing after the last block's keys and values is computed, since the flow is dropped. The
        # barrier puts every write after every read, so that no cache is copied.
        kept = self._step(stream, text, chunk, jnp.asarray(_CLEAN), extra, **options)[1]
        return lax.optimization_barrier(kept)

    @compiled("budget")
    def _push(
        self,
        stream: WanStream,
        chunk: Latents,
        kept: Kept | None,
        where: Where,
        extra: Any,
        *,
        budget: Budget,
    ) -> Any:
        if kept is None:
            text = self._read_text(stream.text, len(chunk))
            kept = self._clean_pass(stream, text, chunk, extra, budget=budget)
        pairs = zip(with_shared_counts(stream.caches), kept, strict=True)
        caches = tuple(cache.push(k, v, where=where) for cache, (k, v) in pairs)
        latents = jnp.concatenate([stream.latents, chunk.astype(jnp.float32)], 2)[:, :, chunk.shape[2] :]
        return WanStream(caches, stream.text, _selected(where, latents, stream.latents))

    @compiled("shape", "budget", consumes=True)
    def _generate(
        self,
        stream: WanStream,
        noise: Any,
        sigmas: Schedule,
        where: Where,
        extra: Any,
        *,
        shape: tuple[int, ...],
        budget: Budget,
    ) -> tuple[Latents, WanStream]:
        text = self._read_text(stream.text, shape[0])
        # Under `jit`, the sampler's two calls share one trace.
        step = jax.jit(functools.partial(Wan._step, budget=budget))

        def predict_clean(noisy: Latents, sigma: Array) -> tuple[Latents, None]:
            flow, _ = step(self, stream, text, noisy, sigma.reshape(1, 1), extra)
            return noisy - sigma * flow, None

        chunk, _ = sampling.sample(predict_clean, noise, sigmas, shape)
        kept = self._clean_pass(stream, text, chunk, extra, budget=budget)
        return chunk, self.push(stream, chunk, kept, where=where)

    @compiled("keep_sink", consumes=True)
    def _new_prompt(self, stream: WanStream, text: Text, where: Where, extra: Any, *, keep_sink: bool) -> Any:
        end, window, sink = stream.frames, stream.caches[0].window, stream.caches[0].sink
        stays = sink if keep_sink else 0
        first = jnp.minimum(jnp.maximum(end - window, 0) + stays, end)
        # A sample with fewer frames than the window repeats its last one. No frame sees the repeats.
        index = jnp.minimum((window - end + first)[:, None] + np.arange(window - stays), window - 1)
        latents = jnp.take_along_axis(stream.latents, index[:, None, :, None, None], axis=2)

        def sees(_: Array, frame: Array) -> Array:
            return (frame < end[:, None, None]) & ((frame < stays) | (frame >= first[:, None, None]))

        text = _selected(where, inputs.with_batch(self._padded(text), len(latents)), stream.text)
        rewound = WanStream(tuple(_at_frame(cache, first) for cache in stream.caches), text, latents)
        kept = self._clean_pass(rewound, self._read_text(text, len(latents)), latents, extra, sees=sees)
        caches = []
        for cache, (k, v) in zip(rewound.caches, kept, strict=True):
            cache = cache.push(k, v, where=where)
            if sink and not keep_sink:
                rows = sink * cache.frame_rows
                replaced = cache.replace_sink(k[:, :rows], v[:, :rows])
                cache = cache._with(_selected(where, replaced._pinned, cache._pinned))
            caches.append(_at_frame(cache, end))
        return WanStream(tuple(caches), text, stream.latents)

    @compiled(consumes=True)
    def _restart(self, stream: WanStream, where: Bool[Array, " batch"], text: Text | None) -> WanStream:
        text = stream.text if text is None else self._padded(text)
        fresh = _selected(where, (text, jnp.zeros_like(stream.latents)), (stream.text, stream.latents))
        return WanStream(tuple(cache.reset(where) for cache in stream.caches), *fresh)

    def _torch_shapes(self) -> dict[str, tuple[int, ...]]:
        features, channels = self.config.features, self.config.channels
        return {
            "patch_embedding.weight": (features, channels, 1, PATCH, PATCH),
            "head.modulation": (1, 2, features),
        }
