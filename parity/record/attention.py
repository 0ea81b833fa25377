"""Cases from the three attention originals. Inputs are bfloat16, and the originals compute in float32."""

import importlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention

from parity.fixture_format import GRADIENTS, SPAN_LENGTHS, noise

Cases = Iterator[tuple[str, dict[str, Any]]]

CHUNKS = ((6, 0), (1, 0), (3, 2), (1, 4), (0, 0), (9, 0))  # Each pair is (n_chunks, first_chunk).
REAL = {"head_rows": 3655, "duv_rows": 1980, "audio_rows": 340}
TOY = {"head_rows": 37, "duv_rows": 60, "audio_rows": 5, "geometry": {"frame_rows": 10}}


def _masks() -> Any:
    return importlib.import_module("rtcwm.model.masks")


def _layouts(lengths: dict[str, Any]) -> Cases:
    for (n_chunks, first_chunk), sees_first in itertools.product(CHUNKS, (True, False)):
        name = f"{n_chunks}_from_{first_chunk}_{'opening' if sees_first else 'continuing'}"
        yield (
            name,
            lengths | {"n_chunks": n_chunks, "first_chunk": first_chunk, "static_sees_first": sees_first},
        )


def _block_mask(layout: dict[str, Any]) -> Any:
    masks = _masks()
    frame_rows = layout.get("geometry", {}).get("frame_rows", masks.FRAME_ROWS)
    with mock.patch.object(masks, "CHUNK_ROWS", masks.CHUNK_SIZES[0] * frame_rows):
        lengths = (layout[name] for name in SPAN_LENGTHS)
        return masks.df_mask(*lengths, "cpu", layout["first_chunk"], layout["static_sees_first"])


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def _heads_first(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.float().transpose(1, 2).contiguous() for tensor in tensors]


def rule() -> Cases:
    kinds = [(0, -1), *itertools.product((1, 2), range(9))]
    arguments = [(*query, *key, sees) for query in kinds for key in kinds for sees in (True, False)]
    allowed = [_masks().df_allows(*call) for call in arguments]
    yield "nine_chunks", {"arguments": torch.tensor(arguments), "allowed": torch.tensor(allowed)}


def _tile_map(counts: torch.Tensor, indices: torch.Tensor, side: int) -> torch.Tensor:
    listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)[:side, :side].clone()


def tiles() -> Cases:
    no_proxy = REAL | {"duv_rows": 0, "n_chunks": 2, "first_chunk": 0, "static_sees_first": True}
    for name, layout in [*_layouts(REAL), ("no_proxy", no_proxy)]:
        runs, rows = _masks().span_runs(*(layout[length] for length in SPAN_LENGTHS), layout["first_chunk"])
        mask, side = _block_mask(layout), -(-rows // 128)
        full = _tile_map(mask.full_kv_num_blocks, mask.full_kv_indices, side)
        partial = _tile_map(mask.kv_num_blocks, mask.kv_indices, side)
        yield name, layout | {"runs": runs, "full": full, "partial": partial}


def _toy_span(layout: dict[str, Any], inputs: torch.Tensor) -> dict[str, Any]:
    mask = _block_mask(layout)
    rows = mask.seq_lengths[0]
    q, k, v, dout = inputs[:, :, :rows]
    *operands, cotangent = _heads_first(q, k, v, dout)
    out = flex_attention(*operands, block_mask=mask)
    # Flex attention has no backward on a CPU, so the gradients come from SDPA under the same mask_mod.
    dense = create_mask(mask.mask_mod, 1, 1, rows, rows, "cpu")
    again = torch.nn.functional.scaled_dot_product_attention(*(x.requires_grad_() for x in operands), dense)
    torch.testing.assert_close(again, out)
    results = (x.transpose(1, 2) for x in (out, *torch.autograd.grad(again, operands, cotangent)))
    return (
        layout | {"q": q, "k": k, "v": v, "dout": dout} | dict(zip(("out", *GRADIENTS), results, strict=True))
    )


def _real_span(dim: int) -> dict[str, Any]:
    layout = REAL | {"n_chunks": 6, "first_chunk": 0, "static_sees_first": True}
    runs, length = _masks().span_runs(*(layout[name] for name in SPAN_LENGTHS))
    inputs: dict[str, Any] = {
        n: {"seed": n, "shape": (1, length, 1, dim), "dtype": "bfloat16"} for n in "qkv"
    }
    operands = _heads_first(*(torch.tensor(noise(**recipe).astype(np.float32)) for recipe in inputs.values()))
    out = torch.compile(flex_attention, dynamic=False)(*operands, block_mask=_block_mask(layout))
    edges = {row for start, end, _, _ in runs for row in (start, end - 1)}
    rows = torch.tensor(sorted(edges.union(torch.randint(length, (100,)).tolist())))
    return layout | inputs | {"rows": rows, "out": out.transpose(1, 2)[:, rows]}


def spans() -> Cases:
    inputs = _random(4, 1, 552, 1, 64)
    for name, layout in _layouts(TOY):
        yield name, _toy_span(layout, inputs)
    for dim in (16, 128):
        yield f"real_size_dim_{dim}", _real_span(dim)


def block_sparse() -> Cases:
    flex = importlib.import_module("modules.attention.sparse.flex")
    # Past 8 shapes torch stops compiling, and the original turns dense.
    torch.compiler.reset()
    # Each is (batch, heads, kv heads, heads of keep, q rows, kv rows, block_q, block_kv, scale).
    settings = {
        "ragged_grouped_128x64": (1, 4, 2, 4, 300, 330, 128, 64, None),
        "shared_by_heads_128x128": (2, 2, 2, 1, 256, 384, 128, 128, None),
        "own_scale_64x64": (1, 2, 2, 2, 200, 200, 64, 64, 0.2),
    }
    for name, (
        batch,
        heads,
        kv_heads,
        keep_heads,
        q_rows,
        kv_rows,
        block_q,
        block_kv,
        scale,
    ) in settings.items():
        q, (k, v) = _random(batch, heads, q_rows, 64), _random(2, batch, kv_heads, kv_rows, 64)
        keep = (torch.rand(batch, keep_heads, -(-q_rows // block_q), -(-kv_rows // block_kv)) < 0.5).to(
            torch.int8
        )
        keep[0, 0, 0] = 0
        keep[-1, -1, -1, -1] = 1
        selection = flex.BlockSelection(keep, block_q, block_kv, 0.5, q_rows, kv_rows)
        out = flex.attend(q.float(), k.float(), v.float(), selection, scale, enable_gqa=heads != kv_heads)
        fields = {"keep": keep, "block_q": block_q, "block_kv": block_kv, "scale": scale}
        yield name, fields | {"q": q, "k": k, "v": v, "out": out}


def prefill() -> Cases:
    reference = importlib.import_module("astrai.mask_dims")._reference

    def case(batch: int, q_rows: int, kv_heads: int, mask: torch.Tensor) -> dict[str, Any]:
        q, (k, v) = _random(batch, q_rows, 4, 64), _random(2, batch, mask.shape[-1], kv_heads, 64)
        return {"q": q, "k": k, "v": v, "mask": mask, "out": reference(q.float(), k.float(), v.float(), mask)}

    def first_keys(*counts: int, keys: int = 8) -> torch.Tensor:
        return torch.arange(keys) < torch.tensor(counts)[:, None]

    # These are the shapes and masks of the original's four tests.
    yield "mask_2d", case(1, 8, 1, first_keys(4))
    yield "mask_3d", case(1, 8, 1, first_keys(5, 6, *[8] * 6)[None])
    yield "mask_4d", case(1, 8, 1, first_keys(*[4] * 8)[None, None])
    yield "mask_4d_all_true", case(1, 8, 1, first_keys(*[8] * 8)[None, None])
    yield "batch_as_long_as_rows", case(8, 8, 1, first_keys(*range(1, 9)))
    per_head = torch.rand(2, 4, 70, 150) < 0.5
    per_head[1, 2, 3] = False
    yield "per_head_with_a_blind_row", case(2, 70, 2, per_head)
