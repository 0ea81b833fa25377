"""Compiled FlexAttention, on contiguous [batch, heads, rows, dim] copies, its own layout."""

import importlib
from collections.abc import Sequence
from unittest import mock

import numpy as np
import torch
from jaxtyping import Array, Bool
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


def span_mask(span: Span) -> BlockMask:
    """The span as cheaply as Flex can take it: exact tiles, and a rule that is one `and` of run bits."""
    bounds = np.cumsum([0, *span.lengths])
    starts = np.arange(0, span.rows, TILE)[:, None]
    touches = ((starts < bounds[1:]) & (bounds[:-1] < starts + TILE)).astype(int)
    full = touches @ ~span.allows @ touches.T == 0
    partial = (touches @ span.allows @ touches.T > 0) & ~full

    run_bits = 1 << np.arange(len(span.lengths))
    seen, own = (
        torch.tensor(
            np.pad(bits.repeat(span.lengths), (0, -span.rows % TILE)), dtype=torch.int32, device=DEVICE
        )
        for bits in (span.allows @ run_bits, run_bits)
    )

    def allowed(_sample: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (seen[query] & own[key]) != 0

    lists = [x for tiles in (partial, full) for x in _lists(torch.from_numpy(tiles)[None, None].to(DEVICE))]
    return BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=TILE, mask_mod=allowed, seq_lengths=(span.rows, span.rows)
    )


def original_span_mask(span: Span) -> BlockMask:
    """The PyTorch original's own mask, which reads the released model's sizes when it is imported."""
    original = importlib.import_module("rtcwm.model.masks")
    return original.df_mask(span.head_rows, span.duv_rows, span.audio_rows, span.n_chunks, DEVICE)


def span_programs(mask: BlockMask, arrays: Sequence[Array]) -> tuple[Program, Program | None]:
    """The forward and, where Flex has a backward, the training program; the mask is built beforehand."""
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
