"""Runs a checkpoint in diffusers, in float32 on the CPU, with one block in memory at a time.

The names are converted by diffusers' own code, and nothing here comes from rtcwm_jax's tables.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import accelerate
import diffusers
import numpy as np
import torch
from diffusers.loaders import single_file_utils

from parity.record import dense_h3
from rtcwm_jax.checkpoints.qkv_order import FROM_SHARD

Tensors = Mapping[str, np.ndarray]
_SCALES = (".scale_weight", ".weight_scale")
_UNUSED = (
    "scaled_fp8",
    "rope.inv_freq",
    ".scale_input",
    ".input_scale",
    ".comfy_quant",
    FROM_SHARD,
    *_SCALES,
)
_BLOCK = re.compile(r"(?:transformer_)?blocks\.(\d+)\.")


def _widened(tensors: Tensors, block: int | None) -> dict[str, torch.Tensor]:
    """Returns one block's weights, or with None those of no block, times their float8 scales."""
    found = {}
    for key, array in tensors.items():
        match = _BLOCK.match(key)
        if (match and int(match[1])) == block and not key.endswith(_UNUSED):
            found[key] = torch.from_numpy(array.astype(np.float32))
            for suffix in _SCALES * key.endswith(".weight"):
                if (scale := tensors.get(key.removesuffix(".weight") + suffix)) is not None:
                    found[key] *= torch.from_numpy(scale.astype(np.float32)).reshape(
                        -1, *[1] * (array.ndim - 1)
                    )
    return found


def _build(kind: Any, config: dict[str, Any], weights: Callable[[int | None], dict], name: str) -> Any:
    """Each block under `name` reads its weights when it starts, and drops them when it ends."""
    with accelerate.init_empty_weights():
        model = kind.from_config(config)
    result = model.load_state_dict(weights(None), strict=False, assign=True)
    missing = [key for key in result.missing_keys if not key.startswith(f"{name}.")]
    if missing or result.unexpected_keys:
        raise ValueError(f"diffusers misses {missing[:5]} and does not know {result.unexpected_keys[:5]}")

    def load(index: int, block: Any, _: Any) -> None:
        block.load_state_dict({_BLOCK.sub("", key): x for key, x in weights(index).items()}, assign=True)

    def drop(block: Any, *_: Any) -> None:
        block.to("meta")

    for index, block in enumerate(getattr(model, name)):
        block.register_forward_pre_hook(functools.partial(load, index))
        block.register_forward_hook(drop)
    return model


def _count(tensors: Tensors, pattern: re.Pattern[str]) -> int:
    return len({match[1] for key in tensors if (match := pattern.match(key))})


def _shapes(weights: Callable[[int | None], dict]) -> dict[str, Any]:
    return {key.removesuffix(".weight"): x.shape for block in (None, 0) for key, x in weights(block).items()}


@torch.no_grad()
def wan(
    tensors: Tensors, config: Mapping[str, Any], latents: np.ndarray, sigma: float, text: np.ndarray
) -> np.ndarray:
    """Returns the flow. `config` is the checkpoint's config.json, if it has one."""

    def weights(block: int | None) -> dict[str, torch.Tensor]:
        found = _widened(tensors, block)
        return (
            single_file_utils.convert_wan_transformer_to_diffusers(found)
            if "head.modulation" in tensors
            else found
        )

    shapes = _shapes(weights)
    width, channels = shapes["patch_embedding"][:2]
    heads = config.get("num_heads") or config.get("num_attention_heads") or width // 128
    sizes = {
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "in_channels": channels,
        "out_channels": shapes["proj_out"][0] // 4,
        "text_dim": shapes["condition_embedder.text_embedder.linear_1"][1],
        "freq_dim": shapes["condition_embedder.time_embedder.linear_1"][1],
        "ffn_dim": shapes["blocks.0.ffn.net.2"][1],
        "num_layers": _count(tensors, _BLOCK),
        "eps": config.get("eps", 1e-6),
    }
    model = _build(diffusers.WanTransformer3DModel, sizes, weights, "blocks")
    return model(torch.tensor(latents), torch.tensor([1000 * sigma]), torch.tensor(text)).sample.numpy()


@torch.no_grad()
def h3(
    tensors: Tensors,
    config: Mapping[str, Any],
    latents: np.ndarray,
    sigma: float,
    text: np.ndarray,
    *,
    interleaved: bool,
    **conditions: np.ndarray,
) -> np.ndarray:
    """Returns the video's velocity under full attention. `interleaved` is for qkv as [heads, 3, dim]."""
    (head_dim,) = next(
        x.shape for key, x in tensors.items() if key.endswith(("q_norm.weight", "norm_q.weight"))
    )
    inner = next(
        x.shape[1] for key, x in tensors.items() if key.endswith(("out_proj.weight", "to_out.0.weight"))
    )
    sizes = {"num_attention_heads": inner // head_dim, "attention_head_dim": head_dim}

    def weights(block: int | None) -> dict[str, torch.Tensor]:
        found, layout = _widened(tensors, block), "interleaved" if interleaved else "stacked"
        convert = single_file_utils.convert_minimax_h3_transformer_checkpoint_to_diffusers
        return convert(found, sizes, layout) if "video_patch_proj.weight" in tensors else found

    shapes = _shapes(weights)
    sizes |= {
        key: value for key, value in config.items() if key.startswith("rope_") or key.endswith("norm_eps")
    }
    sizes |= {
        "rope_freq_dim": config.get("rope_freq_dim", head_dim // 8),
        "hidden_size": shapes["proj_in"][0],
        "num_layers": _count(tensors, _BLOCK),
        "num_refiner_layers": _count(tensors, re.compile(r"token_refiner\.\w+\.(\d+)\.")),
        "ffn_dim": shapes["transformer_blocks.0.ff.net.2"][1],
        "in_channels": shapes["proj_in"][1] // 4,
        "audio_in_channels": shapes["audio_proj_in"][1],
        "text_dim": shapes["context_embedder"][1],
        "freq_dim": shapes["time_embedder.linear_1"][1],
        "time_embed_hidden_dim": shapes["time_embedder.linear_2"][1],
        "time_embed_dim": shapes["time_embedder.linear_2"][0],
    }
    model = _build(diffusers.MiniMaxH3Transformer3DModel, sizes, weights, "transformer_blocks")
    if "rope.inv_freq" in tensors:
        model.rope.inv_freq = torch.tensor(tensors["rope.inv_freq"].astype(np.float32))
    tags = torch.ones(text.shape[1], dtype=torch.long)
    given = dense_h3.Conditions(
        torch.tensor(text), tags, **{k: torch.tensor(x) for k, x in conditions.items()}
    )
    sigmas = torch.full(latents.shape[2:3], sigma)
    return dense_h3.velocity(model, given, torch.tensor(latents), sigmas, causal=False).numpy()
