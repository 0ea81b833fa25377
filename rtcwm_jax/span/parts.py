"""Where a span's parts lie in its rows.

The *prompt* is the caption and the picture: what the public arguments call `head`, and `duv` is the proxy.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Shaped

from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.df_mask import PaddedSpanMask, StaticSpanMask
from rtcwm_jax.sharding.placement import placed_alike, with_whole_rows

Rows = Shaped[Array, "batch rows *features"]


class ByPart(NamedTuple):
    """Something for each part of a span, in packing order."""

    prompt: Any
    proxy: Any
    audio: Any
    video: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedSpanMask(PaddedSpanMask):
    """A `df_mask` with a capacity in which only the prompt varies, so other sizes are known under `jit`."""

    _room: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    _proxy_chunks: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class ShortConditionsMask(StaticSpanMask):
    """The static `df_mask` of a span for `refresh` whose proxy ends in filler."""

    _proxy_chunks: int = dataclasses.field(default=0, kw_only=True)


def given_proxy_chunks(mask: Any) -> int:
    """How many proxy chunks of a span with no video are not filler."""
    return getattr(mask, "_proxy_chunks", mask.geometry.span_chunks)


def part_sizes(mask: Any) -> tuple[ByPart, Int32[Array, " #batch"] | None]:
    """The rows that each part has room for, and the prompt's real rows if they may be fewer."""
    if isinstance(mask, PackedSpanMask):
        return ByPart(*mask._room), jnp.reshape(mask._span.head_rows, -1)
    if isinstance(mask, StaticSpanMask):
        video_rows = mask.n_chunks * mask.geometry.chunk_rows
        return ByPart(mask.head_rows, mask.duv_rows, mask.audio_rows, video_rows), None
    came = repr(mask) if isinstance(mask, Mask) else type(mask).__name__
    raise TypeError(f"mask must come from pack_span, or be a df_mask without a capacity, got {came}")


def _take_rows(x: Rows, index: Int32[Array, "#batch rows"], real: Any) -> Rows:
    """Rows that are not `real` are zeros, and read nothing."""
    index = jnp.where(real, index, x.shape[1]).reshape(*index.shape, *[1] * (x.ndim - 2))
    return jnp.take_along_axis(x, index, axis=1, mode="fill", fill_value=0)


def _fitted(x: Rows, rows: int) -> Rows:
    return jnp.pad(x[:, :rows], [(0, 0), (0, max(rows - x.shape[1], 0))] + [(0, 0)] * (x.ndim - 2))


def close_gap(x: Rows, prompt_room: int, prompt_rows: Int32[Array, " #batch"] | None) -> Rows:
    """[prompt | its padding | rest] -> [prompt | rest | zeros]"""
    if prompt_rows is None:
        return x
    row, real = jnp.arange(x.shape[1], dtype=jnp.int32)[None], prompt_rows[:, None]
    return _take_rows(x, jnp.where(row < real, row, row - real + prompt_room), True)


def join_parts(parts: ByPart, mask: Mask) -> Rows:
    room, prompt_rows = part_sizes(mask)
    fitted = [_fitted(*pair) for pair in zip(placed_alike(parts), room, strict=True)]
    with jax.numpy_dtype_promotion("standard"):  # a caption and a video often differ in dtype
        return close_gap(jnp.concatenate(fitted, axis=1), room.prompt, prompt_rows)


def split_parts(x: Rows, mask: Any) -> ByPart:
    """Undoes `join_parts`. The prompt fills its room, with zeros after its real rows."""
    room, prompt_rows = part_sizes(mask)
    x = with_whole_rows(x)
    if prompt_rows is not None:
        row, real = jnp.arange(x.shape[1], dtype=jnp.int32)[None], prompt_rows[:, None]
        in_prompt = row < room.prompt
        x = _take_rows(x, jnp.where(in_prompt, row, row - room.prompt + real), ~in_prompt | (row < real))
    return ByPart(*jnp.split(x, np.cumsum(room)[:-1], axis=1))
