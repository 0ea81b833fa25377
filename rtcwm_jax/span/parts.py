"""Where a span's parts lie in its rows.

The prompt is the caption and the picture. Public arguments call it `head`, and call the proxy `duv`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Shaped

from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.df_mask import PaddedSpanMask, StaticSpanMask
from rtcwm_jax.sharding.placement import sharded_alike, with_unsharded_rows

SpanRows = Shaped[Array, "batch rows *features"]


class ByPart(NamedTuple):
    """One value for each part of a span, in packing order."""

    prompt: Any
    proxy: Any
    audio: Any
    video: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedSpanMask(PaddedSpanMask):
    """A `df_mask` with a capacity in which only the prompt varies, so other sizes are known under `jit`."""

    _part_capacities: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    _proxy_chunks: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class ShortConditionsMask(StaticSpanMask):
    """The static `df_mask` of a span for `refresh` whose proxy ends in filler."""

    _proxy_chunks: int = dataclasses.field(default=0, kw_only=True)


def given_proxy_chunks(mask: Any) -> int:
    """Counts the proxy chunks that are not filler, in a span with no video."""
    return getattr(mask, "_proxy_chunks", mask.geometry.span_chunks)


def part_sizes(mask: Any) -> tuple[ByPart, Int32[Array, " #batch"] | None]:
    """Returns each part's capacity in rows, and the prompt's real rows if they may be fewer."""
    if isinstance(mask, PackedSpanMask):
        return ByPart(*mask._part_capacities), jnp.reshape(mask._span.head_rows, -1)
    if isinstance(mask, StaticSpanMask):
        video_rows = mask.n_chunks * mask.geometry.chunk_rows
        return ByPart(mask.head_rows, mask.duv_rows, mask.audio_rows, video_rows), None
    came = repr(mask) if isinstance(mask, Mask) else type(mask).__name__
    raise TypeError(f"mask must come from pack_span, or be a df_mask without a capacity, got {came}")


def _take_rows(x: SpanRows, index: Int32[Array, "#batch rows"], real: Any) -> SpanRows:
    """Gathers the rows at `index`. Those that are not `real` read nothing, and are zeros."""
    index = jnp.where(real, index, x.shape[1]).reshape(*index.shape, *[1] * (x.ndim - 2))
    return jnp.take_along_axis(x, index, axis=1, mode="fill", fill_value=0)


def _pad_or_crop(x: SpanRows, rows: int) -> SpanRows:
    return jnp.pad(x[:, :rows], [(0, 0), (0, max(rows - x.shape[1], 0))] + [(0, 0)] * (x.ndim - 2))


def close_gap(x: SpanRows, prompt_capacity: int, prompt_rows: Int32[Array, " #batch"] | None) -> SpanRows:
    """Rearranges [prompt | its padding | rest] into [prompt | rest | zeros]."""
    if prompt_rows is None:
        return x
    row, real = jnp.arange(x.shape[1], dtype=jnp.int32)[None], prompt_rows[:, None]
    return _take_rows(x, jnp.where(row < real, row, row - real + prompt_capacity), True)


def join_parts(parts: ByPart, mask: Mask) -> SpanRows:
    capacities, prompt_rows = part_sizes(mask)
    fitted = [_pad_or_crop(*pair) for pair in zip(sharded_alike(parts), capacities, strict=True)]
    with jax.numpy_dtype_promotion("standard"):  # A caption and a video often differ in dtype.
        return close_gap(jnp.concatenate(fitted, axis=1), capacities.prompt, prompt_rows)


def split_parts(x: SpanRows, mask: Any) -> ByPart:
    """Undoes `join_parts`. The prompt is padded with zeros to its capacity."""
    capacities, prompt_rows = part_sizes(mask)
    x = with_unsharded_rows(x)
    if prompt_rows is not None:
        row, real = jnp.arange(x.shape[1], dtype=jnp.int32)[None], prompt_rows[:, None]
        in_prompt = row < capacities.prompt
        x = _take_rows(
            x, jnp.where(in_prompt, row, row - capacities.prompt + real), ~in_prompt | (row < real)
        )
    return ByPart(*jnp.split(x, np.cumsum(capacities)[:-1], axis=1))
