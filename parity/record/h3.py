"""Cases from diffusers' H3, under the original's mask and sampler."""

import functools
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from torch import Tensor

from parity.record import dense_h3
from parity.record.attention import Cases
from parity.record.random_weights import normal, random_weights
from rtcwm_jax.reference.tolerance import FLOAT32_TOLERANCE

BATCH, CHANNELS, AUDIO, TEXT, WIDTH, HEADS, HEAD_DIM, FFN, TIME, BLOCKS = 2, 3, 5, 7, 20, 2, 24, 18, 8, 2
RANK, ALPHA, SIGMAS = 2, 1.0, (1, 15 / 16, 5 / 6, 5 / 8)
CONFIG = {
    "num_attention_heads": HEADS,
    "attention_head_dim": HEAD_DIM,
    "hidden_size": WIDTH,
    "num_layers": BLOCKS,
    "num_refiner_layers": 2,
    "ffn_dim": FFN,
    "in_channels": CHANNELS,
    "audio_in_channels": AUDIO,
    "text_dim": TEXT,
    "freq_dim": 16,
    "time_embed_hidden_dim": 14,
    "time_embed_dim": TIME,
    "rope_freq_dim": 3,
}
_BLOCK_LINEARS = {
    "attn.qkv_proj": (3 * HEADS * HEAD_DIM, WIDTH),
    "attn.out_proj": (WIDTH, HEADS * HEAD_DIM),
    "mlp.fc1": (2 * FFN, WIDTH),
    "mlp.fc2": (WIDTH, FFN),
}


def _native_weights() -> dict[str, Tensor]:
    with_bias = {f"blocks.{n}.adaln_proj.linear": (18 * WIDTH, TIME) for n in range(BLOCKS)} | {
        "video_patch_proj": (WIDTH, 4 * CHANNELS),
        "audio_patch_proj": (WIDTH, AUDIO),
        "condition_proj": (WIDTH, TEXT),
        "time_embedder.proj_in": (14, 16),
        "time_embedder.proj_out": (TIME, 14),
        "final_layer.adaln_proj.linear": (2 * WIDTH, TIME),
        "final_layer.video_out": (4 * CHANNELS, WIDTH),
        "final_layer.audio_out": (AUDIO, WIDTH),
    }
    gains = {"norm1": (WIDTH,), "norm2": (WIDTH,), "attn.q_norm": (HEAD_DIM,), "attn.k_norm": (HEAD_DIM,)}
    blocks = [f"blocks.{n}" for n in range(BLOCKS)] + [f"token_refiner.blocks.{n}" for n in range(2)]
    modules = {
        f"{block}.{name}": shape for block in blocks for name, shape in (_BLOCK_LINEARS | gains).items()
    }
    modules |= with_bias | {"token_refiner.final_norm": (WIDTH,), "final_layer.norm": (WIDTH,)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    weights = random_weights(shapes | {f"{name}.bias": shape[:1] for name, shape in with_bias.items()})
    # The output must depend on t enough to tell 0.999 from 1.
    weights["time_embedder.proj_in.weight"] *= 4
    return weights | {"rope.inv_freq": MiniMaxH3Transformer3DModel(**CONFIG).rope.inv_freq}


def _renamed(native: dict[str, Tensor]) -> dict[str, Tensor]:
    return convert_minimax_h3_transformer_checkpoint_to_diffusers(dict(native), CONFIG)


def _exact_rope(positions: Tensor) -> tuple[Tensor, Tensor]:
    count = CONFIG["rope_freq_dim"]
    angles = (positions[..., None] * 1e4 ** -(torch.arange(count).double() / count)).flatten(1).repeat(1, 2)
    return angles.cos(), angles.sin()


def _model(native: dict[str, Tensor]) -> Any:
    """Returns a model whose parameters are replaced by these tensors, so that gradients reach them."""
    model, weights = MiniMaxH3Transformer3DModel(**CONFIG), _renamed(native)
    model.load_state_dict(weights)
    for name, weight in weights.items():
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._parameters[attribute] = weight.float()
    return model


def _conditions(proxy_frames: int) -> dict[str, Any]:
    """The picture, the proxy and the video each have a grid of their own."""
    return {
        "config": CONFIG,
        "text": normal(BATCH, 6, TEXT),
        "picture": normal(BATCH, CHANNELS, 1, 6, 4),
        "proxy": normal(BATCH, CHANNELS, proxy_frames, 2, 4),
        "audio": normal(BATCH, AUDIO, 2, 4),
    }


def _ragged() -> dict[str, Tensor]:
    return {
        "text_rows": torch.tensor([6, 4]),
        "text_tags": torch.tensor([[1, 0, 0, 1, 1, 1], [0, 1, 1, 0, 1, 1]]),
    }


def _latents(*leading: int, frames: int) -> Tensor:
    return normal(*leading, BATCH, CHANNELS, frames, 4, 6)


def _sample_of(case: dict[str, Any], index: int) -> dense_h3.Conditions:
    """Returns one sample's conditions, without the padding of its caption."""
    text, picture, proxy, audio = (case[x][[index]].float() for x in ("text", "picture", "proxy", "audio"))
    length = case["text_rows"][index] if "text_rows" in case else text.shape[1]
    tags = case["text_tags"][index] if "text_tags" in case else torch.ones(length, dtype=torch.long)
    return dense_h3.Conditions(text[:, :length], tags[:length], picture, proxy, audio)


def _velocity(native: dict[str, Tensor], case: dict[str, Any]) -> Tensor:
    options = {name: case[name] for name in ("causal", "static_sees_first") if name in case}
    model = _model(native)
    if "dout" in case:  # diffusers rounds the angles to float32, which alone moves these gradients by 8e-6.
        model.rope.forward = _exact_rope
    run: Any = functools.partial(dense_h3.velocity, model, **options)
    latents, sigma = case["latents"].float(), case["sigma"].expand(BATCH, case["latents"].shape[2])
    return torch.cat([run(_sample_of(case, i), latents[[i]], sigma[i]) for i in range(BATCH)])


def forwards() -> Cases:
    """Records the training forward, and the gradients of an adapter on the original's four linears."""
    native = _native_weights()
    unmasked = {"causal": False, "latents": _latents(frames=7), "sigma": torch.tensor([[0.9], [0.4]])}
    case: dict[str, Any] = _conditions(7) | unmasked | {"weights": _renamed(native)}
    yield "full_attention", case | {"out": _velocity(native, case)}

    def span(chunks: int) -> dict[str, Any]:
        sigma = torch.rand(BATCH, chunks).repeat_interleave(5, 1)
        return _conditions(30) | {"weights": native, "latents": _latents(frames=5 * chunks), "sigma": sigma}

    case = span(6) | _ragged() | {"static_sees_first": False}
    yield "ragged_captions", case | {"out": _velocity(native, case)}

    lora: dict[str, Tensor] = {}
    trained: dict[str, Tensor] = {}
    adapted = dict(native)
    for n in range(BLOCKS):
        for linear, (outputs, inputs) in _BLOCK_LINEARS.items():
            name = f"lora_unet_blocks_{n}_{linear.replace('.', '_')}"
            shapes = {f"{name}.lora_down.weight": (RANK, inputs), f"{name}.lora_up.weight": (outputs, RANK)}
            lora |= random_weights(shapes) | {f"{name}.alpha": torch.tensor(ALPHA)}
            trained |= {key: lora[key].float().requires_grad_() for key in shapes}
            down, up = (trained[key] for key in shapes)
            adapted[f"blocks.{n}.{linear}.weight"] = (
                native[f"blocks.{n}.{linear}.weight"] + ALPHA / RANK * up @ down
            )
    case = span(3) | {"lora": lora, "dout": _latents(frames=15)}
    out = _velocity(adapted, case)
    out.backward(case["dout"].float())
    yield "lora_gradients", case | {"out": out.detach(), "gradients": {k: x.grad for k, x in trained.items()}}


def rollouts() -> Cases:
    """Records eight chunks, which take the window through two slides."""
    case: dict[str, Any] = (
        _conditions(40) | _ragged() | {"weights": _native_weights(), "noise": _latents(4, frames=40)}
    )
    model = _model(case["weights"])

    def sample(condition_t: float) -> Tensor:
        noise = case["noise"].float()
        samples = [(_sample_of(case, i), noise[:, [i]]) for i in range(BATCH)]
        return torch.cat([dense_h3.sample(model, *each, SIGMAS, condition_t) for each in samples])

    out, confused = sample(dense_h3.CONDITION_T), sample(1.0)
    moved = [
        (a - b).abs().max() / out.abs().max()
        for a, b in zip(out.split(5, 2), confused.split(5, 2), strict=True)
    ]
    assert min(moved) > 5 * FLOAT32_TOLERANCE, "every chunk must tell the conditions' t = 0.999 from 1"
    yield "eight_chunks", case | {"sigmas": SIGMAS, "out": out}
