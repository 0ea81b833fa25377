"""H3's weights and its passes, from which `H3` builds its training forward and its stream."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Int32

from rtcwm_jax.checkpoints import diffusers_names
from rtcwm_jax.models import adaln, inputs
from rtcwm_jax.models.adaln import CONDITION_TIMES, AdaLN, Embedded, FoldedTimes, TimeEmbedding, Times
from rtcwm_jax.models.base import Remat, VideoModel, compiled, parts_of
from rtcwm_jax.models.h3_block import H3Block, H3Config, H3Context, RefinerBlock, modulated, normed
from rtcwm_jax.models.h3_inputs import Audio, Caption
from rtcwm_jax.models.h3_packing import EmbeddedRows, Packed, SpanParts, joined_prompt
from rtcwm_jax.models.inputs import PATCH, Latents, Sigma, Text
from rtcwm_jax.models.parts import FLOAT32, Rows
from rtcwm_jax.models.sampling import SIGMAS
from rtcwm_jax.models.streams import H3Conditions
from rtcwm_jax.nn.span_attention import SpanAttention
from rtcwm_jax.streaming.first_keys import FirstKeys


class H3Network(VideoModel):
    """The network behind `H3`, which documents the arguments."""

    # A parameter whose meaning changes must change its name.
    CHECKPOINT_VERSION = 1

    TORCH_NAMES: ClassVar = {
        "video_patch_proj": "video_in",
        "audio_patch_proj": "audio_in",
        "condition_proj": "text_in",
        "time_embedder": "time_embedding",
        "token_refiner.blocks.{}": "refiner",
        "token_refiner.final_norm.weight": "refiner_gain",
        "blocks.{}": "blocks",
        "final_layer.norm.weight": "final_gain",
        "final_layer.adaln_proj": "final_adaln",
        "final_layer.video_out": "video_out",
        "final_layer.audio_out": "audio_out",
    }
    DIFFUSERS_NAMES = diffusers_names.H3
    LORA_TARGETS = r"blocks\.\d+\.(attn|mlp)\..*"

    time_embedding: Any  # This is None once AdaLN is folded.
    folded_times: Any  # This is None until then.

    def __init__(
        self,
        config: H3Config,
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
        if not isinstance(config, H3Config):
            raise TypeError(f"config must be an H3Config, got {type(config).__name__}")
        super().__init__(param_dtype if dtype is None else dtype, sharding, remat)
        self.config, features, patch = config, config.features, config.channels * PATCH**2
        common: dict[str, Any] = {"dtype": self.dtype, "param_dtype": param_dtype, "rngs": rngs}
        common["precision"] = precision
        options: dict[str, Any] = {"backend": backend, "sharding": sharding, "reproducible": reproducible}
        self.video_in = nnx.Linear(patch, features, **FLOAT32, rngs=rngs)
        self.audio_in = nnx.Linear(config.audio_channels, features, **FLOAT32, rngs=rngs)
        self.text_in = nnx.Linear(config.text_features, features, **common)
        widths = config.freq_dim, config.time_hidden, config.time_features
        sigmas = config.folded_sigmas
        self.time_embedding = nnx.data(None if sigmas else TimeEmbedding(*widths, rngs=rngs))
        self.folded_times = nnx.data(FoldedTimes(jnp.array(adaln.folded_times(sigmas))) if sigmas else None)
        self.refiner = nnx.List(
            [RefinerBlock(config, options | {"rope_dims": 0}, **common) for _ in range(config.refiner_blocks)]
        )
        self.refiner_gain, self.final_gain = (nnx.Param(jnp.ones(features, param_dtype)) for _ in range(2))
        self.blocks = nnx.List([H3Block(config, **options, **common) for _ in range(config.blocks)])
        self.final_adaln = AdaLN(config.time_features, (1, 2, features), sigmas, **common)
        self.video_out = nnx.Linear(features, patch, **FLOAT32, rngs=rngs)
        # No call predicts audio. This is here so that a checkpoint loads, and is stored, whole.
        self.audio_out = nnx.Linear(features, config.audio_channels, **FLOAT32, rngs=rngs)

    def fold_adaln(self, sigmas: Any = SIGMAS) -> None:
        """Replaces the time embedding and every AdaLN's linear with tables for these noise levels, and for 0.

        That is exact, and drops 13 B of the released model's 33 B weights. Other levels are then refused.
        """
        if self.time_embedding is None:
            raise ValueError(f"this model's AdaLN is already folded, for {self.config.folded_sigmas}")
        config, modules = dataclasses.replace(self.config, folded_sigmas=sigmas), self._adalns()
        if adapters := {
            name for x in (self.time_embedding, *modules) for name in x.lora if len(x.lora[name])
        }:
            raise ValueError(f"the adapters {sorted(adapters)} change what would be folded; merge them first")
        times, *tables = self._tables(adaln.folded_times(sigmas)[None])
        for module, table in zip(modules, tables, strict=True):
            module.projection, module.table = None, nnx.Param(table)
        self.config, self.time_embedding, self.folded_times = config, None, FoldedTimes(times)

    def _torch_constants(self) -> dict[str, np.ndarray]:
        layers = parts_of(self.blocks, SpanAttention)
        return {"rope.inv_freq": np.array(layers[0].rope.frequencies[0])} if layers else {}

    def _adalns(self) -> list[AdaLN]:
        return parts_of(self, AdaLN)

    @compiled(placed=False)
    def _tables(self, times: Times) -> list[jax.Array]:
        """Returns the times, placed as the tables are, and then each AdaLN's table."""
        time = self.time_embedding(times)
        return [times[0], *(each(time)[0].astype(each.projection.param_dtype) for each in self._adalns())]

    def _embed_times(self, times: Times) -> Embedded:
        if self.config.folded_sigmas:
            return adaln.places_among(times, self.config.folded_sigmas, self.folded_times)
        return self.time_embedding(times)

    def _embed(self, linear: str, rows: Rows, batch: int, levels: Any) -> EmbeddedRows:
        """`levels` has one place in the modulation table for all rows, or one for each frame."""
        x = inputs.with_batch(self.linear(linear, rows).astype(self.dtype), batch)
        levels = jnp.repeat(jnp.array(levels, jnp.int32, ndmin=1), x.shape[1] // np.size(levels))
        return EmbeddedRows(x, jnp.broadcast_to(levels, x.shape[:2]))

    def _conditions(self, caption: Caption, picture: Latents | None, audio: Audio | None, batch: int) -> Any:
        """Copies the conditions, so that consuming a stream never takes the caller's."""
        given = jax.tree.map(lambda x: jnp.copy(inputs.with_batch(x, batch)), (*caption, picture, audio))
        text, tags, rows, picture, audio = given
        if audio is not None:  # The rows are one stereo channel's steps, and then the other's.
            audio = audio.reshape(*audio.shape[:2], -1).swapaxes(1, 2)
        return H3Conditions(text.astype(self.dtype), tags, rows, picture, audio)

    def _refined(self, text: Text, rows: Int32[Array, " batch"] | None) -> Rows:
        length, mask = text.shape[1], None
        if rows is not None:
            text = jnp.where((np.arange(length) < rows[:, None])[..., None], text, 0)
            mask = FirstKeys(rows, length, length)
        x = self.linear("text_in", text)
        for block in self.refiner:
            x = block(x, mask)
        return normed(x, self.weight("refiner_gain"))

    def _parts(
        self, conditions: H3Conditions, proxy: Latents | None, latents: Latents | None, times: int = 1
    ) -> SpanParts:
        """Embeds the parts of a span. The video's frames share one time, or have one each."""
        text, tags, text_rows, picture, audio = conditions

        def embed(x: Latents | None, levels: Any = adaln.PICTURE_OR_PROXY) -> EmbeddedRows | None:
            return None if x is None else self._embed("video_in", inputs.to_patches(x), len(text), levels)

        levels = jnp.where(tags == 0, adaln.VISION_TOKEN, adaln.TEXT).astype(jnp.int32)
        caption = EmbeddedRows(self._refined(text, text_rows), levels)
        prompt, prompt_rows = joined_prompt(caption, embed(picture), text_rows)
        sound = None if audio is None else self._embed("audio_in", audio, len(text), adaln.AUDIO)
        video = embed(latents, adaln.FIRST_FRAME + np.arange(times))
        return SpanParts(prompt, embed(proxy), sound, video, prompt_rows)

    def _run_packed(
        self, packed: Packed, sigma: Sigma, attend: Callable[..., Any], extra: Any
    ) -> tuple[Rows, Any, Embedded]:
        """Returns the video's rows, what the blocks kept, and the video's times."""
        conditions = inputs.with_batch(jnp.asarray(CONDITION_TIMES[None]), len(sigma))
        time = self._embed_times(jnp.concatenate([conditions, 1 - sigma], 1))

        def under_mask(layer: SpanAttention, x: Rows) -> Any:
            return attend(layer, x, packed.mask, packed.positions)

        context = H3Context(time, packed.levels, under_mask, packed.levels >= adaln.FIRST_FRAME, extra)
        x, kept = self._through_blocks(packed.x, [context] * len(self.blocks))
        return packed.video_of(x), kept, time[:, len(CONDITION_TIMES) :]

    def _run_alone(
        self, latents: Latents, times: Times, attends: Iterable[Any], extra: Any, *, is_video: bool
    ) -> tuple[Rows, Any, Embedded]:
        """Does the same for video or proxy frames that run without the other parts."""
        count, time = times.shape[1], self._embed_times(times)
        places = adaln.FIRST_TIME + np.arange(count)
        x, levels = self._embed("video_in", inputs.to_patches(latents), len(latents), places)
        own, video = levels if count > 1 else None, jnp.full((1, 1), is_video)
        return *self._through_blocks(x, (H3Context(time, own, a, video, extra) for a in attends)), time

    def _velocity(self, x: Rows, time: Embedded, shape: tuple[int, ...]) -> Latents:
        shift, scale = jnp.unstack(self.final_adaln(time), axis=2)
        count = time.shape[1]
        levels = jnp.repeat(jnp.arange(count), x.shape[1] // count)[None] if count > 1 else None
        x = modulated(x, self.weight("final_gain"), shift, scale, levels)
        return inputs.from_patches(self.linear("video_out", x), shape)
