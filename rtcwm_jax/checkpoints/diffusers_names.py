"""What diffusers calls each model's weights. A table maps parts of a native key, between its dots."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Spelling:
    """How a file holds one native tensor: its rows in equal parts under `names`, perhaps halves swapped."""

    names: tuple[str, ...]
    swapped: bool = False

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return self._swap(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def split(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.names, np.split(self._swap(rows), len(self.names)), strict=True))

    def part_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0] // len(self.names), *shape[1:])

    def _swap(self, rows: np.ndarray) -> np.ndarray:
        return np.roll(rows, len(rows) // 2, axis=0) if self.swapped else rows


@dataclass(frozen=True)
class NameTable:
    """Another tool's names for a model's weights. What it does not list keeps its name."""

    parts: Mapping[str, str | Spelling] = field(default_factory=dict)

    def spell(self, native: str) -> Spelling:
        if not self.parts:
            return Spelling((native,))
        longest_first = "|".join(map(re.escape, sorted(self.parts, key=len, reverse=True)))
        names, swapped = [""], False
        for n, piece in enumerate(re.split(rf"(?<![^.])({longest_first})(?![^.])", native)):
            new = self.parts[piece] if n % 2 else piece
            new = Spelling((new,)) if isinstance(new, str) else new
            names, swapped = [name + end for name in names for end in new.names], swapped or new.swapped
        return Spelling(tuple(names), swapped)


NATIVE = NameTable()

WAN = NameTable(
    {
        "text_embedding.0": "condition_embedder.text_embedder.linear_1",
        "text_embedding.2": "condition_embedder.text_embedder.linear_2",
        "time_embedding.0": "condition_embedder.time_embedder.linear_1",
        "time_embedding.2": "condition_embedder.time_embedder.linear_2",
        "time_projection.1": "condition_embedder.time_proj",
        "modulation": "scale_shift_table",
        "self_attn": "attn1",
        "cross_attn": "attn2",
        "q": "to_q",
        "k": "to_k",
        "v": "to_v",
        "o": "to_out.0",
        "norm3": "norm2",
        "ffn.0": "ffn.net.0.proj",
        "ffn.2": "ffn.net.2",
        "head.modulation": "scale_shift_table",
        "head.head": "proj_out",
    }
)

H3 = NameTable(
    {
        "video_patch_proj": "proj_in",
        "audio_patch_proj": "audio_proj_in",
        "condition_proj": "context_embedder",
        "time_embedder.proj_in": "time_embedder.linear_1",
        "time_embedder.proj_out": "time_embedder.linear_2",
        "token_refiner.blocks": "token_refiner.refiner_blocks",
        "blocks": "transformer_blocks",
        "qkv_proj": Spelling(("to_q", "to_k", "to_v")),
        "q_norm": "norm_q",
        "k_norm": "norm_k",
        "out_proj": "to_out.0",
        "mlp.fc1": Spelling(("ff.net.0.proj",), swapped=True),  # diffusers has the gate last.
        "mlp.fc2": "ff.net.2",
        "final_layer.norm": "norm_out.norm",
        "final_layer.adaln_proj.linear": "norm_out.linear",
        "final_layer.video_out": "proj_out",
        "final_layer.audio_out": "audio_proj_out",
    }
)
