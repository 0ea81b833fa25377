"""Lays out H3's rows as [text | picture | proxy | audio | video], with their levels, positions and mask."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from rtcwm_jax.geometry import Geometry
from rtcwm_jax.models.inputs import Latents, grid_of
from rtcwm_jax.models.parts import Rows
from rtcwm_jax.span.packing import pack_span
from rtcwm_jax.span.parts import close_gap
from rtcwm_jax.span.positions import Placer
from rtcwm_jax.streaming.first_keys import FirstKeys

CHUNK_FRAMES, SPAN_CHUNKS = 5, 6


class EmbeddedRows(NamedTuple):
    """Embedded rows, and each one's place in the modulation table."""

    x: Rows
    levels: Int32[Array, "batch rows"]


class SpanParts(NamedTuple):
    prompt: EmbeddedRows
    proxy: EmbeddedRows | None
    audio: EmbeddedRows | None
    video: EmbeddedRows | None
    prompt_rows: Int32[Array, " batch"] | None  # These are the real ones, if the prompt has padding.


class Packed(NamedTuple):
    x: Rows
    levels: Int32[Array, "batch rows"]
    mask: Any
    positions: Float32[Array, "#batch rows 3"]
    video_of: Callable[[Array], Array]


def placer_for(shape: tuple[int, ...], proxy: Latents | None, picture: Latents | None) -> Placer:
    """Returns the positions for a video whose shape ends in its latents' height and width."""
    grid, others = grid_of(shape), (None if x is None else grid_of(x.shape) for x in (proxy, picture))
    return Placer(Geometry(math.prod(grid), CHUNK_FRAMES, SPAN_CHUNKS, positions="h3"), grid, *others)


def joined_prompt(
    text: EmbeddedRows, picture: EmbeddedRows | None, text_rows: Array | None
) -> tuple[EmbeddedRows, Array | None]:
    """Returns [text | picture | padding], and its real rows if there is padding."""
    if picture is None:
        return text, text_rows
    both = (
        close_gap(jnp.concatenate(x, 1), text.x.shape[1], text_rows) for x in zip(text, picture, strict=True)
    )
    return EmbeddedRows(*both), None if text_rows is None else text_rows + picture.x.shape[1]


def pack_causal(placer: Placer, parts: SpanParts, static_sees_first: Any, multiple: int = 1) -> Packed:
    """Packs the prompt, proxy, audio and video under the streaming model's mask.

    If the prompt has padding anyway, it gets as much more as makes the rows a multiple of `multiple`.
    """
    rows = sum(part.x.shape[1] for part in (parts.prompt, parts.audio, parts.video) if part)
    rows += SPAN_CHUNKS * CHUNK_FRAMES * math.prod(placer.proxy_grid or [0])
    span = pack_span(
        *(part and part.x for part in parts[:4]),
        grid=placer.video_grid,
        proxy_grid=placer.proxy_grid,
        picture_grid=placer.picture_grid,
        head_rows=parts.prompt_rows,
        capacity=None if parts.prompt_rows is None else rows + -rows % multiple,
        static_sees_first=static_sees_first,
        geometry=placer.geometry,
    )
    levels = span.pack(*(part and part.levels for part in parts[:4]))
    return Packed(span.x, levels, span.mask, span.positions, lambda y: span.unpack(y).video)


def pack_unmasked(placer: Placer, parts: SpanParts) -> Packed:
    """Packs them for full attention, in which any number of frames will do and order does not matter.

    The prompt goes last, so that its padding is the array's tail.
    """
    prompt, proxy, audio, video = (0 if part is None else part.x.shape[1] for part in parts[:4])
    # The audio and the video start where the proxy ends, and `placer` counts on a whole span of it.
    start = placer.video(1)[0, 0, 0]
    proxy_cells = np.zeros((1, 0, 3), np.float32)
    end = np.float32(placer.picture_grid is not None)
    if placer.proxy_grid:
        proxy_cells = placer.proxy(proxy // (CHUNK_FRAMES * math.prod(placer.proxy_grid)) + 1)
        end = proxy_cells[0, proxy, 0]
    earlier = np.array([start - end, 0, 0], np.float32)
    cells = [
        placer.video(video // placer.geometry.chunk_rows + 1)[:, :video] - earlier,
        placer.audio(audio) - earlier,
        proxy_cells[:, :proxy],
        placer.prompt(prompt, parts.prompt_rows),
    ]
    x, levels = (jnp.concatenate(own, 1) for own in zip(*filter(None, reversed(parts[:4])), strict=True))
    batch, rows = len(cells[-1]), x.shape[1]
    positions = jnp.concatenate([jnp.broadcast_to(own, (batch, *own.shape[1:])) for own in cells], 1)
    mask = None
    if (real := parts.prompt_rows) is not None:
        mask = FirstKeys(jnp.where((real < 0) | (real > prompt), -1, rows - prompt + real), rows, rows)
    return Packed(x, levels, mask, positions, lambda y: y[:, :video])
