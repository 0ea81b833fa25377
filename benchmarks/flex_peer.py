"""Compiled FlexAttention, on contiguous [batch, heads, rows, dim] copies, its own layout."""

from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np
import torch
from jaxtyping import Array, Bool, Int
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention, noop_mask

import rtcwm_jax as rj
from benchmarks.harness import Program
from benchmarks.layouts import Span
from benchmarks.torch_programs import DEVICE, ON_GPU, TorchProgram, to_torch, trainable

TILE = 128
HAS_BACKWARD = ON_GPU
# Uncompiled, Flex ignores the tile lists. The check of values would show it.
_flex = torch.compile(flex_attention, dynamic=False)


def heads_first(arrays: Sequence[Array]) -> list[Tensor]:
    return [to_torch(array).transpose(1, 2).contiguous() for array in arrays]


def _rows_first(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _lists(tiles: Bool[Tensor, "*batch rows columns"]) -> tuple[Tensor, Tensor]:
    """Flex's form of a tile map: how many tiles each row has, and their columns first."""
    columns = tiles.to(torch.int32).argsort(dim=-1, descending=True, stable=True)
    return tiles.sum(-1, dtype=torch.int32), columns.to(torch.int32, memory_format=torch.contiguous_format)


def span_tiles(span: Span) -> tuple[Bool[np.ndarray, "tiles tiles"], Bool[np.ndarray, "tiles tiles"]]:
    """(full, partial) as the PyTorch original has them: a tile whose keys cross runs is never full."""
    bounds = np.cumsum([0, *span.lengths])
    starts = np.arange(0, span.rows, TILE)[:, None]
    touches = ((starts < bounds[1:]) & (bounds[:-1] < starts + TILE)).astype(int)
    live = touches @ span.allows @ touches.T > 0
    full = (touches @ ~span.allows @ touches.T == 0) & (touches.sum(1) == 1)
    return full, live & ~full


def span_rule(span: Span) -> Callable[..., Tensor]:
    """The rule on row numbers. As in the original, sizes are tensors, so that captions share a kernel."""
    geometry = span.geometry
    proxy_start, proxy_end, video_start, video_end, proxy_rows, video_rows, window = (
        torch.tensor(size, device=DEVICE)
        for size in (
            span.head_rows,
            span.head_rows + span.duv_rows,
            span.head_rows + span.duv_rows + span.audio_rows,
            span.rows,
            span.duv_rows // geometry.span_chunks,
            geometry.chunk_rows,
            geometry.span_chunks,
        )
    )

    def place(row: Int[Tensor, ""]) -> tuple[Tensor, Tensor, Tensor]:
        is_proxy = (proxy_start <= row) & (row < proxy_end)
        is_video = (video_start <= row) & (row < video_end)
        proxy_chunk = (row - proxy_start).div(proxy_rows, rounding_mode="floor")
        video_chunk = (row - video_start).div(video_rows, rounding_mode="floor")
        return is_proxy, is_video, torch.where(is_video, video_chunk, proxy_chunk * is_proxy)

    def allowed(_sample: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # A static row counts as chunk 0, which is all that it sees of proxy and video.
        proxy_query, _, query_chunk = place(query)
        _, video_key, key_chunk = place(key)
        age = query_chunk - key_chunk
        return (age >= 0) & (~video_key | (~proxy_query & (age < window)))

    return allowed


def span_programs(span: Span, arrays: Sequence[Array]) -> tuple[Program, Program | None]:
    """The forward and, where Flex has a backward, the training program; the mask is built beforehand."""
    full, partial = (_lists(torch.from_numpy(tiles)[None, None].to(DEVICE)) for tiles in span_tiles(span))
    mask = BlockMask.from_kv_blocks(
        *partial, *full, BLOCK_SIZE=TILE, mask_mod=span_rule(span), seq_lengths=(span.rows, span.rows)
    )
    *inputs, dout = heads_first(arrays)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _flex(q, k, v, block_mask=mask)

    if not HAS_BACKWARD:
        return TorchProgram(attend, inputs, arrange=_rows_first), None
    inputs = trainable(inputs)
    return TorchProgram(attend, inputs, arrange=_rows_first), TorchProgram(
        attend, inputs, [dout], _rows_first
    )


def selection_program(
    selection: rj.BlockSelection, inputs: Sequence[Tensor], dout: Tensor | None = None
) -> Program:
    """Builds the tile lists in every call, and those by key only if there is a backward to read them."""
    keep = to_torch(selection.keep)
    none_by_query, none_by_key = (_lists(torch.zeros_like(tiles)) for tiles in (keep, keep.mT))
    unused = (None, None)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        by_key = (*unused, *unused) if dout is None else (*none_by_key, *_lists(keep.mT))
        mask = BlockMask(
            (selection.seq_q, selection.seq_kv),
            *none_by_query,
            *_lists(keep),
            *by_key,
            BLOCK_SIZE=(selection.block_q, selection.block_kv),
            mask_mod=noop_mask,
        )
        return _flex(q, k, v, block_mask=mask)

    if dout is None:
        return TorchProgram(attend, inputs, arrange=_rows_first)
    return _NarrowBackward(attend, trainable(inputs), [dout], _rows_first)


class _NarrowBackward(TorchProgram):
    """Flex's default backward on an H100 needs 128 keys a tile, and `kernel_options` cannot lift that.

    `max-autotune` would, but compiles some twenty kernels. This lets Inductor choose between two.
    """

    def prepare(self) -> None:
        from torch._inductor.choices import InductorChoices
        from torch._inductor.template_heuristics.triton import FlexBwDConfig

        # Two blocks of either kind fit one multiprocessor's shared memory.
        narrow = [FlexBwDConfig(64, 64, 64, 64, 2, 4), FlexBwDConfig(32, 64, 64, 32, 3, 4)]
        with mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", return_value=narrow):
            super().prepare()
