"""Runs compiled FlexAttention on contiguous copies in its own layout, [batch, heads, rows, dim]."""

import importlib
from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np
import torch
from jaxtyping import Array, Bool
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention, noop_mask

import rtcwm_jax as rj
from benchmarks.harness import Program
from benchmarks.layouts import SpanLayout
from benchmarks.peers.torch_programs import DEVICE, ON_GPU, TorchProgram, to_torch, trainable

TILE = 128
# Uncompiled, Flex ignores the tile lists. The check of values would show it.
_flex = torch.compile(flex_attention, dynamic=False)
_create_block_mask = torch.compile(create_block_mask, dynamic=False)

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Tiles = Bool[Tensor, "batch heads q_tiles kv_tiles"]


def heads_first(arrays: Sequence[Array]) -> list[Tensor]:
    return [to_torch(array).transpose(1, 2).contiguous() for array in arrays]


def _rows_first(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _lists(tiles: Tiles) -> tuple[Tensor, Tensor]:
    """Returns Flex's form of a block mask: each query block's count of key blocks, and their indices."""
    columns = tiles.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return tiles.sum(-1, dtype=torch.int32), columns.to(torch.int32, memory_format=torch.contiguous_format)


def _span_tiles(span: SpanLayout, block_q: int, block_kv: int) -> tuple[Tiles, Tiles, Rule]:
    """Builds the span's cheapest mask for Flex: exact partial and full tiles, and one `and` of run bits."""
    bounds = np.cumsum([0, *span.lengths])

    def touches(block: int) -> np.ndarray:
        starts = np.arange(0, span.rows, block)[:, None]
        return ((starts < bounds[1:]) & (bounds[:-1] < starts + block)).astype(int)

    full = touches(block_q) @ ~span.allows @ touches(block_kv).T == 0
    partial = (touches(block_q) @ span.allows @ touches(block_kv).T > 0) & ~full
    run_bits = 1 << np.arange(len(span.lengths))
    seen, own = (
        torch.tensor(
            np.pad(bits.repeat(span.lengths), (0, -span.rows % TILE)), dtype=torch.int32, device=DEVICE
        )
        for bits in (span.allows @ run_bits, run_bits)
    )

    def allowed(_sample: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (seen[query] & own[key]) != 0

    return *(torch.from_numpy(tiles)[None, None].to(DEVICE) for tiles in (partial, full)), allowed


def span_mask(span: SpanLayout) -> BlockMask:
    partial, full, rule = _span_tiles(span, TILE, TILE)
    return BlockMask.from_kv_blocks(
        *_lists(partial), *_lists(full), BLOCK_SIZE=TILE, mask_mod=rule, seq_lengths=(span.rows, span.rows)
    )


def original_span_mask(span: SpanLayout) -> BlockMask:
    """Builds the PyTorch original's mask. Its module reads the model's sizes when it is imported."""
    original = importlib.import_module("rtcwm.model.masks")
    return original.df_mask(span.head_rows, span.duv_rows, span.audio_rows, span.n_chunks, DEVICE)


def builder(rule: Rule, batch: int, rows: int) -> Callable[[], BlockMask]:
    """Returns a compiled function that builds the mask."""
    return lambda: _create_block_mask(rule, batch, None, rows, rows, device=DEVICE)


def array_mask(array: Bool[Array, "batch 1 rows rows"]) -> Callable[[], BlockMask]:
    allowed = to_torch(array)
    return builder(
        lambda sample, _head, query, key: allowed[sample, 0, query, key], len(array), array.shape[2]
    )


def building(rule: Rule, rows: int) -> Program:
    """Times only the building of the mask. The tiles that the rule touches are checked."""
    build = builder(rule, 1, rows)
    return TorchProgram(lambda: [build()], [], arrange=lambda masks: [masks[0].to_dense()])


def programs(mask: Callable[[], BlockMask], arrays: Sequence[Array]) -> list[Program]:
    """Returns the forward and, on a GPU, the training program. Each call asks for `mask()`."""
    *inputs, dout = heads_first(arrays)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _flex(q, k, v, block_mask=mask(), enable_gqa=q.shape[1] != k.shape[1])

    if not ON_GPU:
        return [TorchProgram(attend, inputs, arrange=_rows_first)]
    return [TorchProgram(attend, trainable(inputs), cotangents, _rows_first) for cotangents in ([], [dout])]


def selection_programs(
    selection: rj.BlockSelection, arrays: Sequence[Array], within: SpanLayout | None = None
) -> list[Program]:
    """These programs build the tile lists in every call, and their transpose only for a backward."""
    keep, blocks = to_torch(selection.keep), (selection.block_q, selection.block_kv)
    nothing = [_lists(torch.zeros_like(tiles)) for tiles in (keep, keep.mT)]
    partial, full, rule = _span_tiles(within, *blocks) if within else (None, None, noop_mask)

    def lists(by_key: bool) -> list[Tensor]:
        if within is None:
            return [*nothing[by_key], *_lists(keep.mT if by_key else keep)]
        return [x for kind in (partial, full) for x in _lists((keep & kind).mT if by_key else keep & kind)]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        by_key = lists(True) if q.requires_grad else [None] * 4
        rows = (selection.seq_q, selection.seq_kv)
        return _flex(q, k, v, block_mask=BlockMask(rows, *lists(False), *by_key, blocks, rule))

    q, k, v, *dout = heads_first(arrays)
    forward = TorchProgram(attend, [q, k, v], arrange=_rows_first)
    if not (ON_GPU and dout):
        return [forward]
    return [forward, _NarrowBackward(attend, trainable([q, k, v]), dout, _rows_first)]


class _NarrowBackward(TorchProgram):
    """Flex's default backward on an H100 needs 128 keys a tile, and `kernel_options` cannot lift that.

    `max-autotune` would, but compiles some twenty kernels. This lets Inductor choose between two.
    """

    def prepare(self) -> None:
        from torch._inductor.choices import InductorChoices
        from torch._inductor.template_heuristics.triton import FlexBwDConfig

        # Two CTAs of either kind fit in one SM's shared memory.
        narrow = [FlexBwDConfig(64, 64, 64, 64, 2, 4), FlexBwDConfig(32, 64, 64, 32, 3, 4)]
        with mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", return_value=narrow):
            super().prepare()
