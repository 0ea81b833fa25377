"""`H3`: MiniMax-H3, as the Streaming Code World Model trains and streams it.

The stream gives the results of the original's `kv_reuse` sampler with less work. Proxy rows see only the
static rows and earlier proxy rows, and from the first slide on static rows see only each other. So the static
rows run again just once, and before each chunk the window's proxy runs alone on their keys.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from rtcwm_jax import checks
from rtcwm_jax.models import adaln, h3_inputs, inputs, pretrained, sampling
from rtcwm_jax.models.base import compiled
from rtcwm_jax.models.h3_inputs import Audio, Caption
from rtcwm_jax.models.h3_network import H3Network
from rtcwm_jax.models.h3_packing import (
    CHUNK_FRAMES,
    SPAN_CHUNKS,
    Packed,
    pack_causal,
    pack_unmasked,
    placer_for,
)
from rtcwm_jax.models.inputs import Latents, Sigma, Text
from rtcwm_jax.models.parts import Rows
from rtcwm_jax.models.sampling import SIGMAS, Schedule
from rtcwm_jax.models.streams import H3Stream, Kept, check_kept, check_stream, with_shared_counts
from rtcwm_jax.nn.span_attention import SpanAttention
from rtcwm_jax.span.positions import Placer
from rtcwm_jax.streaming.budget import Budget, checked_budget
from rtcwm_jax.streaming.kv_cache import KVCache

_MATMUL_ROWS = 8  # XLA copies the operands of a cuBLAS matmul to pad their rows to a multiple of this.
_CLEAN = np.zeros((1, 1), np.float32)


def _at_chunk(stream: H3Stream, chunk: int, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Chooses by the stream's next chunk. Where that is concrete, only the chosen branch is compiled."""
    if checks.is_traced(stream.chunk):
        return lax.cond(stream.chunk == chunk, then, otherwise)
    return then() if int(stream.chunk) == chunk else otherwise()


def _first_or_later(
    stream: H3Stream, method: Callable[..., Any], *arguments: Any, first: bool = False, **options: Any
) -> Any:
    """Calls `method` for the stream's kind of chunk. `first` says that it is known to be the first."""
    run = functools.partial(method, stream, *arguments, **options)
    return (
        run(first=True) if first else _at_chunk(stream, 0, lambda: run(first=True), lambda: run(first=False))
    )


def _kept_now(y: Rows, kept: Any) -> tuple[Rows, Any]:
    """XLA would compute what the blocks keep after the last of them, and hold each one's qkv until then."""
    return lax.optimization_barrier((y, kept))


def _placer(stream: H3Stream) -> Placer:
    return placer_for(stream.size, stream.proxy, stream.conditions.picture)


class H3(H3Network):
    """MiniMax-H3's transformer. Latents are [batch, channels, frames, height, width].

    Every call that runs the blocks takes `extra`, a pytree that reaches each as `context.extra`.

    Args:
        config: its sizes.
        dtype: what it computes in. By default `param_dtype`.
        param_dtype: what it stores. The time embedding, and the linears into and out of the video and the
            audio, are always float32.
        sharding, remat, backend, reproducible, precision, rngs: as for `Wan`.

    Attributes:
        blocks: a list of `H3Block`s, which you may replace or wrap.
    """

    from_pretrained: Any = classmethod(pretrained.load_h3)

    def __call__(
        self,
        latents: Latents,
        sigma: Any,
        text: Text,
        *,
        picture: Latents | None,
        proxy: Latents | None,
        audio: Audio | None,
        text_tags: Any = None,
        text_rows: Any = None,
        causal: bool = True,
        static_sees_first: Any = True,
        extra: Any = None,
    ) -> Latents:
        """Returns the video's velocity, which is clean - noise, in float32, for a whole span at once.

        Args:
            latents: (1 - sigma) clean + sigma noise.
            sigma: the noise level from 0 to 1: a scalar, or [batch or 1, frames or 1].
            text: [batch or 1, rows, text_features].
            picture, proxy: latents of their own sizes, used as given at t = 0.999. The picture has one frame.
            audio: [batch or 1, audio_channels, 2, steps].
            text_tags: [batch or 1, rows]: 1 for text, the default, and 0 for vision tokens.
            text_rows: an integer or [batch], traced or not: each caption's real rows.
            causal: use the streaming model's mask, under which the video and the proxy are whole chunks of
                five frames. False is H3's own full attention.
            static_sees_first: as in `df_mask`. False is for a window from the middle of a stream.
            extra: for blocks of your own.
        """
        inputs.check_latents("latents", latents, self.config.channels)
        batch, sigma = len(latents), self._checked_sigma(sigma, latents)
        caption = h3_inputs.checked_caption(self.config, text, text_tags, text_rows, batch)
        h3_inputs.check_conditions(self.config, batch, picture, audio, proxy)
        if causal := checks.static_bool("causal", causal):
            h3_inputs.check_chunks(latents, proxy)
        # A mask whose values are all known has constant tables.
        known = static_sees_first if isinstance(static_sees_first, bool) else None
        per_sample = checks.as_array("static_sees_first", static_sees_first) if known is None else None
        arrays = latents, sigma, caption, picture, proxy, audio, per_sample, extra
        return self._forward(*arrays, causal=causal, known_sees_first=known)

    def start(
        self,
        text: Text,
        size: tuple[int, int],
        *,
        picture: Latents | None,
        audio: Audio | None,
        text_tags: Any = None,
        text_rows: Any = None,
        proxy_size: tuple[int, int] | None = None,
        quantize: bool = False,
    ) -> H3Stream:
        """Returns a stream with no chunk yet.

        Args:
            text, picture, audio, text_tags, text_rows: as for a call. Every window has the same audio.
            size: the latents' (height, width).
            proxy_size: the proxy's. By default the first chunk's, and then the caches wait for that chunk.
                A stream that is a loop's carry, or a target to restore into, needs it.
            quantize: keep the caches in 8 bits, which is approximate and has no gradient.
        """
        batch = checks.broadcast_size(
            *(size for x in (text, picture, audio) for size in getattr(x, "shape", ())[:1])
        )
        caption = h3_inputs.checked_caption(self.config, text, text_tags, text_rows, batch).with_room(0)
        h3_inputs.check_conditions(self.config, batch, picture, audio)
        stream = self._start(caption, picture, audio, batch=batch, size=inputs.checked_size("size", size))
        stream = dataclasses.replace(stream, quantize=checks.static_bool("quantize", quantize))
        if proxy_size is None:
            return stream
        return self._with_caches(stream, proxy_size=inputs.checked_size("proxy_size", proxy_size))

    def generate(
        self,
        stream: H3Stream,
        noise: Any,
        proxy: Latents,
        *,
        sigmas: Any = SIGMAS,
        budget: Budget = None,
        extra: Any = None,
    ) -> tuple[Latents, H3Stream]:
        """Returns the next five frames in float32, and the stream after them. It consumes the stream.

        This is the original's `kv_reuse` sampler.

        Args:
            stream: from `start`, or from the last call.
            noise: a PRNG key, or [steps, batch, channels, 5, height, width].
            proxy: this chunk's five frames.
            sigmas: each step's noise level. Step i denoises (1 - sigma_i) x0 + sigma_i noise[i].
            budget: as for `KVCache.attend`, for the video from the second chunk on. Each new share or
                function compiles again.
            extra: for blocks of your own.
        """
        self._check_stream(stream, proxy=proxy)
        sigmas, budget = sampling.checked_schedule(sigmas), checked_budget(budget)
        adaln.check_folded("sigmas", sigmas, self.config.folded_sigmas, self.folded_times)
        sampling.check_noise(noise, len(sigmas), self._chunk_shape(stream))
        ready = self._ready_for(stream, proxy, extra)
        return _first_or_later(
            ready, self._generate, noise, proxy, sigmas, extra, first=not stream.caches, budget=budget
        )

    def push_proxy(self, stream: H3Stream, proxy: Latents, *, extra: Any = None) -> H3Stream:
        """Returns the stream with the next chunk's five proxy frames, which `denoise` and `push` need."""
        self._check_stream(stream, proxy=proxy)
        ready = self._ready_for(stream, proxy, extra)
        return _first_or_later(ready, self._push_proxy, proxy, extra, first=not stream.caches)

    def denoise(
        self, stream: H3Stream, latents: Latents, sigma: Any, *, budget: Budget = None, extra: Any = None
    ) -> tuple[Latents, Kept]:
        """Returns the velocity of the stream's next chunk, and each block's `(k, v)`. It only reads."""
        self._check_stream(stream, latents=latents)
        sigma, budget = self._checked_sigma(sigma, latents), checked_budget(budget)
        return _first_or_later(stream, self._denoise, latents, sigma, extra, budget=budget)

    def push(
        self,
        stream: H3Stream,
        chunk: Latents,
        kept: Kept | None = None,
        *,
        budget: Budget = None,
        extra: Any = None,
    ) -> H3Stream:
        """Returns the stream with a finished chunk added. Under `jit`, donate it to write in place.

        Args:
            stream: it is not changed.
            chunk: clean latents, generated or real.
            kept: the keys and values to store, from `denoise`. By default, those of the chunk at sigma 0.
                A stream's first chunk always gets that clean pass, since the conditions' keys depend on it.
            budget, extra: as for `generate`.
        """
        self._check_stream(stream, chunk=chunk)
        if kept is not None:
            check_kept(kept, len(self.blocks), chunk)
        return _first_or_later(stream, self._push, chunk, kept, extra, budget=checked_budget(budget))

    def new_prompt(
        self, stream: H3Stream, text: Text, *, text_tags: Any = None, text_rows: Any = None, extra: Any = None
    ) -> H3Stream:
        """Goes on under another caption. It consumes the stream that it gets.

        The conditions run again, as when the window slides, and the video's keys stay. A caption with more
        rows than any before it changes the stream's shapes.
        """
        self._check_stream(stream)
        batch, room = stream.conditions.text.shape[:2]
        caption = h3_inputs.checked_caption(self.config, text, text_tags, text_rows, batch).with_room(room)
        stream = dataclasses.replace(stream, **self._with_caption(stream, caption))
        return self._rerun_static(stream, extra) if stream.caches else stream

    def _checked_sigma(self, sigma: Any, latents: Latents) -> Sigma:
        sigma = inputs.checked_sigma(sigma, latents)
        adaln.check_folded("sigma", sigma, self.config.folded_sigmas, self.folded_times)
        return sigma

    def _check_stream(self, stream: H3Stream, **latents: Any) -> None:
        check_stream(stream, H3Stream, len(self.blocks))
        batch, channels = self._chunk_shape(stream)[:2]
        for name, x in latents.items():
            if name == "proxy":
                size = (None, None) if stream.proxy is None else stream.proxy.shape[3:]
                inputs.check_latents(name, x, channels, (1, batch), CHUNK_FRAMES, size)
                continue
            inputs.check_latents(name, x, channels, batch, CHUNK_FRAMES, stream.size)
            counts = (stream.proxy_chunks, stream.chunk)
            if not stream.caches or (not checks.is_traced(counts) and int(counts[0]) <= int(counts[1])):
                raise ValueError(f"chunk {int(counts[1])} has no proxy yet; call push_proxy first")

    def _chunk_shape(self, stream: H3Stream) -> tuple[int, ...]:
        return len(stream.conditions.text), self.config.channels, CHUNK_FRAMES, *stream.size

    def _ready_for(self, stream: H3Stream, proxy: Latents, extra: Any) -> H3Stream:
        """Makes the caches before the first chunk, and runs the static rows again before the first slide."""
        if not stream.caches:
            return self._with_caches(stream, proxy_size=proxy.shape[3:])
        return _at_chunk(stream, SPAN_CHUNKS, lambda: self._rerun_static(stream, extra), lambda: stream)

    def _rerun_static(self, stream: H3Stream, extra: Any) -> H3Stream:
        """The result shares the old stream's rings. So none is copied, and a later error loses nothing."""
        caches = (
            dataclasses.replace(new, _proxy=old._proxy, _video=old._video)
            for new, old in zip(self._caches_without_rings(stream, extra), stream.caches, strict=True)
        )
        return dataclasses.replace(stream, caches=tuple(caches))

    @compiled("causal", "known_sees_first")
    def _forward(
        self,
        latents: Latents,
        sigma: Sigma,
        caption: Caption,
        picture: Latents | None,
        proxy: Latents | None,
        audio: Audio | None,
        sees_first: Array | None,
        extra: Any,
        *,
        causal: bool,
        known_sees_first: bool | None,
    ) -> Latents:
        conditions = self._conditions(caption, picture, audio, len(latents))
        parts = self._parts(conditions, proxy, latents, sigma.shape[1])
        placer = placer_for(latents.shape, proxy, picture)
        if causal:
            packed = pack_causal(
                placer, parts, known_sees_first if sees_first is None else sees_first, _MATMUL_ROWS
            )
        else:
            packed = pack_unmasked(placer, parts)
        x, _, time = self._run_packed(packed, sigma, lambda layer, *given: (layer(*given), None), extra)
        return self._velocity(x, time, latents.shape)

    @compiled("batch", "size")
    def _start(
        self, caption: Caption, picture: Any, audio: Any, *, batch: int, size: tuple[int, int]
    ) -> H3Stream:
        return H3Stream((), self._conditions(caption, picture, audio, batch), None, jnp.int32(0), size)

    @compiled("proxy_size")
    def _with_caches(self, stream: H3Stream, *, proxy_size: tuple[int, int]) -> H3Stream:
        config, (batch, channels, frames, *_) = self.config, self._chunk_shape(stream)
        parts, geometry = self._parts(stream.conditions, None, None), _placer(stream).geometry
        rows = sum(part.x.shape[1] for part in (parts.prompt, parts.audio) if part)
        static = jnp.zeros((batch, rows, config.heads, config.head_dim), self.dtype)
        proxy_rows = frames * math.prod(inputs.grid_of(proxy_size))
        caches = (
            KVCache.create(
                static, static, proxy_chunk_rows=proxy_rows, geometry=geometry, quantize=stream.quantize
            )
            for _ in self.blocks
        )
        proxy = jnp.zeros((batch, channels, SPAN_CHUNKS * frames, *proxy_size), jnp.float32)
        return dataclasses.replace(stream, caches=tuple(caches), proxy=proxy)

    def _first_span(self, stream: H3Stream, latents: Latents, times: int) -> Packed:
        assert stream.proxy is not None
        parts = self._parts(stream.conditions, stream.proxy[:, :, :CHUNK_FRAMES], latents, times)
        return pack_causal(_placer(stream), parts, static_sees_first=True)

    @compiled()
    def _caches_without_rings(self, stream: H3Stream, extra: Any) -> list[KVCache]:
        """Returns each cache with its static rows run anew, and None for its proxy and its video."""
        placer = placer_for(stream.size, None, stream.conditions.picture)
        packed = pack_causal(placer, self._parts(stream.conditions, None, None), static_sees_first=False)

        def static_rows(layer: SpanAttention, *given: Any) -> tuple[Rows, Any]:
            y, cache = layer.prefill(*given)
            return _kept_now(y, (cache.static_k, cache.static_v, cache.static_rows))

        fresh = self._run_packed(packed, jnp.asarray(_CLEAN), static_rows, extra)[1]
        return [
            cache.replace_static(*new)._with(_proxy=None, _video=None)
            for cache, new in zip(stream.caches, fresh, strict=True)
        ]

    @compiled()
    def _with_caption(self, stream: H3Stream, caption: Caption) -> dict[str, Any]:
        """Returns the fields of the stream that a new caption changes, apart from its caches."""
        old = stream.conditions
        new = self._conditions(caption, None, None, len(old.text))
        # A proxy that was already pushed saw the old caption, and must be pushed again.
        return {
            "conditions": new._replace(picture=old.picture, audio=old.audio),
            "proxy_chunks": jnp.int32(stream.chunk),
        }

    @compiled("first")
    def _push_proxy(self, stream: H3Stream, proxy: Latents, extra: Any, *, first: bool) -> H3Stream:
        assert stream.proxy is not None
        chunk, proxy = stream.chunk, inputs.with_batch(proxy.astype(jnp.float32), len(stream.proxy))
        held = lax.dynamic_update_slice_in_dim(stream.proxy, proxy, chunk % SPAN_CHUNKS * CHUNK_FRAMES, 2)
        stream = dataclasses.replace(stream, proxy=held, proxy_chunks=chunk + 1)
        if first:  # The first chunk runs together with its conditions.
            return stream
        window = jnp.roll(held, -(stream.caches[0]._window_start() % SPAN_CHUNKS) * CHUNK_FRAMES, axis=2)
        positions = jnp.asarray(_placer(stream).proxy(SPAN_CHUNKS))

        def attend(cache: KVCache, layer: SpanAttention, x: Rows) -> tuple[Rows, KVCache]:
            return layer._refresh_proxy(x, cache, positions)

        attends = (functools.partial(attend, cache) for cache in with_shared_counts(stream.caches))
        times = jnp.asarray(adaln.CONDITION_TIMES[None, 1:])
        caches = self._run_alone(window, times, attends, extra, is_video=False)[1]
        return dataclasses.replace(stream, caches=caches)

    @compiled("first", "budget")
    def _denoise(
        self, stream: H3Stream, latents: Latents, sigma: Sigma, extra: Any, *, first: bool, budget: Budget
    ) -> Any:
        if first:
            packed = self._first_span(stream, latents, sigma.shape[1])

            def with_conditions(layer: SpanAttention, *given: Any) -> tuple[Rows, Any]:
                y, k, v = layer._attend_sequence(*given)
                return y, (packed.video_of(k), packed.video_of(v))

            x, kept, time = self._run_packed(packed, sigma, with_conditions, extra)
        else:
            positions = jnp.asarray(_placer(stream).video(1))

            def attend(cache: KVCache, layer: SpanAttention, x: Rows) -> tuple[Rows, Any]:
                y, kept = layer.step(x, cache, positions, budget=budget)
                # In 16 bits the kernel reads k and v as they are kept, which has the same effect.
                return _kept_now(y, kept) if stream.quantize else (y, kept)

            attends = (functools.partial(attend, cache) for cache in with_shared_counts(stream.caches))
            x, kept, time = self._run_alone(latents, 1 - sigma, attends, extra, is_video=True)
        check_kept(kept, len(self.blocks), latents)
        velocity = self._velocity(x, time, latents.shape)
        return jnp.where(stream.proxy_chunks > stream.chunk, velocity, np.nan), kept

    @compiled("first", "budget")
    def _push(
        self, stream: H3Stream, chunk: Latents, kept: Kept | None, extra: Any, *, first: bool, budget: Budget
    ) -> Any:
        assert stream.proxy is not None
        # Every later chunk reads the proxy, so a missing one shows there.
        proxy = jnp.where(stream.proxy_chunks > stream.chunk, stream.proxy, np.nan)
        stream, clean = dataclasses.replace(stream, proxy=proxy), jnp.asarray(_CLEAN)
        if first:

            def prefill(layer: SpanAttention, *given: Any) -> tuple[Rows, KVCache]:
                return _kept_now(*layer.prefill(*given, quantize=stream.quantize))

            caches = self._run_packed(self._first_span(stream, chunk, 1), clean, prefill, extra)[1]
            return dataclasses.replace(stream, caches=caches)
        if kept is None:  # The barrier puts every write after every read, so that no cache is copied.
            kept = lax.optimization_barrier(
                self._denoise(stream, chunk, clean, extra, first=False, budget=budget)[1]
            )
        pairs = zip(with_shared_counts(stream.caches), kept, strict=True)
        return dataclasses.replace(stream, caches=tuple(cache.push_video(k, v) for cache, (k, v) in pairs))

    @compiled("first", "budget", consumes=True)
    def _generate(
        self,
        stream: H3Stream,
        noise: Any,
        proxy: Latents,
        sigmas: Schedule,
        extra: Any,
        *,
        first: bool,
        budget: Budget,
    ) -> tuple[Latents, H3Stream]:
        stream = self._push_proxy(stream, proxy, extra, first=first)

        def predict_clean(noisy: Latents, sigma: Array) -> tuple[Latents, Kept | None]:
            velocity, kept = self._denoise(
                stream, noisy, sigma.reshape(1, 1), extra, first=first, budget=budget
            )
            return noisy + sigma * velocity, None if first else kept

        chunk, kept = sampling.sample(predict_clean, noise, sigmas, self._chunk_shape(stream))
        return chunk, self._push(stream, chunk, kept, extra, first=first, budget=budget)
