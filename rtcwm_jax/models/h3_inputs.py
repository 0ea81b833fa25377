"""Checks H3's conditions: the caption, the picture, the proxy and the audio."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from rtcwm_jax import checks
from rtcwm_jax.models import inputs
from rtcwm_jax.models.h3_block import H3Config
from rtcwm_jax.models.h3_packing import CHUNK_FRAMES, SPAN_CHUNKS
from rtcwm_jax.models.inputs import Latents, Text

Audio = Float[Array, "#batch audio_channels 2 steps"]


class Caption(NamedTuple):
    text: Text
    tags: Int32[Array, "#batch rows"]
    rows: Any  # These are each sample's real rows, or None if all are real.

    def with_room(self, room: int) -> "Caption":
        """Returns it with its real rows counted, and padded to at least `room` rows."""
        length = self.text.shape[1]
        rows = np.full(1, length, np.int32) if self.rows is None else self.rows
        if room <= length:
            return self._replace(rows=rows)
        padding = [(0, 0), (0, room - length)]
        text, tags = jnp.pad(self.text, [*padding, (0, 0)]), jnp.pad(self.tags, padding)
        return Caption(text, tags, jnp.where(rows <= length, rows, -1))


def checked_caption(config: H3Config, text: Any, tags: Any, rows: Any, batch: int) -> Caption:
    inputs.check_floats("text", text, batch=(1, batch), rows=None, text_features=config.text_features)
    length = text.shape[1]
    tags = np.ones(length, np.int32) if tags is None else checks.as_array("text_tags", tags)
    if tags.shape not in ((length,), (1, length), (batch, length)):
        raise ValueError(f"text_tags must be [{batch} or 1, {length}], got shape {tags.shape}")
    if rows is not None:
        rows = checks.int_leaf("text_rows", rows, 0, length)
        if len(rows) not in (1, batch):
            raise ValueError(f"text_rows must be one integer or [batch] = [{batch}], got {len(rows)} values")
    if not checks.is_traced((tags, rows)):
        real = np.arange(length) < (length if rows is None else rows[:, None])
        if (real & (tags != 0) & (tags != 1)).any():
            raise ValueError(f"text_tags must be 1 for text and 0 for vision tokens, got {np.unique(tags)}")
    return Caption(text, tags.reshape(-1, length).astype(np.int32), rows)


def check_conditions(config: H3Config, batch: int, picture: Any, audio: Any, proxy: Any = None) -> None:
    for name, x, frames in (("picture", picture, 1), ("proxy", proxy, None)):
        if x is not None:
            inputs.check_latents(name, x, config.channels, (1, batch), frames)
    if audio is not None:
        axes = {"audio_channels": config.audio_channels, "stereo": 2, "steps": None}
        inputs.check_floats("audio", audio, batch=(1, batch), **axes)


def check_chunks(latents: Latents, proxy: Latents | None) -> None:
    frames, most = latents.shape[2], SPAN_CHUNKS * CHUNK_FRAMES
    if frames % CHUNK_FRAMES:
        raise ValueError(
            f"latents must be whole chunks of {CHUNK_FRAMES} frames, got {frames} frames; any number will do "
            "with causal=False"
        )
    if proxy is not None and proxy.shape[2] not in range(min(frames, most), most + 1, CHUNK_FRAMES):
        raise ValueError(
            f"proxy must be whole chunks of {CHUNK_FRAMES} frames, from {min(frames, most)} to {most} frames "
            f"for this video, got {proxy.shape[2]}"
        )
