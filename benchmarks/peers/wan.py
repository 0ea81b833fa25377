"""Runs Wan in compiled torch, with the same work as ours: joined projections, and ready-made text keys.

One block is compiled, and serves them all.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Array, Float
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Program
from benchmarks.peers.torch_programs import DEVICE, ON_GPU, TorchProgram, cudnn, to_torch

EPSILON = 1e-6

Weights = dict[str, Tensor]
Rope = Float[Tensor, "2 1 rows 1 pairs"]  # These are the cosines and the sines.

_gelu = partial(functional.gelu, approximate="tanh")
_compile = partial(torch.compile, dynamic=False, fullgraph=True)


def _weights(arrays: Mapping[str, Array]) -> Weights:
    """Lays our parameters out as torch does, and joins those of q, k and v."""
    found = {}
    for name, array in arrays.items():
        x = to_torch(array)
        if name.endswith("kernel"):
            x = (x.flatten(0, 1) if name.endswith("attn.out.kernel") else x.flatten(1)).T.contiguous()
        found[name] = x.flatten() if name.endswith("bias") else x
    for name in [name for name in found if "self_attn.q." in name]:
        found[name.replace(".q.", ".qkv.")] = torch.cat(
            [found.pop(name.replace(".q.", f".{x}.")) for x in "qkv"]
        )
    return found


def _blocks(weights: Weights) -> list[Weights]:
    blocks: dict[int, Weights] = {}
    for name, x in weights.items():
        if name.startswith("blocks."):
            _, index, rest = name.split(".", 2)
            blocks.setdefault(int(index), {})[rest] = x
    return [blocks[index] for index in range(len(blocks))]


def _rope(first_frame: int, latents: Tensor, weights: Weights) -> Rope:
    (frames, height, width), dim = latents.shape[-3:], weights["blocks.0.self_attn.q_gain"].shape[-1]
    axes = (first_frame + torch.arange(frames), torch.arange(height // 2), torch.arange(width // 2))
    places, pairs = torch.cartesian_prod(*axes).double(), (dim // 2 - 2 * (dim // 6), dim // 6, dim // 6)
    angles = torch.cat(
        [places[:, [i]] * 1e4 ** -(torch.arange(n).double() / n) for i, n in enumerate(pairs)], 1
    )
    return torch.stack([angles.cos(), angles.sin()])[:, None, :, None].float().to(DEVICE)


def _linear(w: Weights, name: str, x: Tensor) -> Tensor:
    return functional.linear(x.to(w[f"{name}.kernel"].dtype), w[f"{name}.kernel"], w[f"{name}.bias"])


def _mlp(w: Weights, name: str, x: Tensor, activation: Callable = _gelu) -> Tensor:
    return _linear(w, f"{name}.fc2", activation(_linear(w, f"{name}.fc1", x)))


def _by_frame(x: Tensor, values: Tensor) -> Tensor:
    return x.unflatten(1, (values.shape[1], -1))


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    normed = functional.layer_norm(_by_frame(x, scale).float(), x.shape[-1:], eps=EPSILON)
    return (normed * (1 + scale) + shift).to(x.dtype).flatten(1, 2)


def _gated(x: Tensor, gate: Tensor, y: Tensor) -> Tensor:
    return (_by_frame(x, gate) + gate * _by_frame(y, gate)).to(x.dtype).flatten(1, 2)


def _normed(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=EPSILON).unflatten(-1, gain.shape) * gain


def _modulation(w: Weights, e: Tensor) -> Sequence[Tensor]:
    return (e + w["modulation"]).split(1, 2)


def _before_attention(w: Weights, x: Tensor, e: Tensor, rope: Rope) -> Sequence[Tensor]:
    def rotated(y: Tensor, gain: Tensor) -> Tensor:
        a, b = _normed(y, gain).unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([a * rope[0] - b * rope[1], a * rope[1] + b * rope[0]], -1).flatten(-2).to(x.dtype)

    q, k, v = _linear(w, "self_attn.qkv", _modulated(x, *_modulation(w, e)[:2])).chunk(3, -1)
    q, k = rotated(q, w["self_attn.q_gain"]), rotated(k, w["self_attn.k_gain"])
    return q, k, v.view(k.shape)


def _between_attentions(w: Weights, x: Tensor, e: Tensor, attended: Tensor) -> Sequence[Tensor]:
    x = _gated(x, _modulation(w, e)[2], _linear(w, "self_attn.out", attended.flatten(2)))
    normed = functional.layer_norm(x.float(), x.shape[-1:], w["norm3_gain"], w["norm3_bias"], EPSILON)
    return x, _normed(_linear(w, "cross_attn.q", normed), w["cross_attn.q_gain"]).to(x.dtype)


def _after_attentions(w: Weights, x: Tensor, e: Tensor, attended: Tensor) -> Tensor:
    shift, scale, gate = _modulation(w, e)[3:]
    x = x + _linear(w, "cross_attn.out", attended.flatten(2))
    return _gated(x, gate, _mlp(w, "ffn", _modulated(x, shift, scale)))


def _embed(w: Weights, latents: Tensor, sigma: Tensor) -> Sequence[Tensor]:
    """Returns the rows, and the time's embedding for the blocks and for the head."""
    half = w["time_embedding.fc1.kernel"].shape[1] // 2
    angles = 1000 * sigma[..., None] * 1e4 ** -(torch.arange(half, device=DEVICE) / half)
    for_head = _mlp(w, "time_embedding", torch.cat([angles.cos(), angles.sin()], -1), functional.silu)
    for_blocks = _linear(w, "time_projection", functional.silu(for_head)).float().unflatten(-1, (6, -1))
    patches = functional.pixel_unshuffle(latents.transpose(1, 2), 2).movedim(2, -1).flatten(1, 3)
    return _linear(w, "patch_embedding", patches), for_blocks, for_head


@_compile
def _flow(w: Weights, x: Tensor, e: Tensor, shape: tuple[int, ...]) -> Tensor:
    batch, channels, frames, height, width = shape
    patches = _linear(w, "head", _modulated(x, *(w["head_modulation"] + e[:, :, None]).split(1, 2)))
    grid = patches.view(batch, frames, height // 2, width // 2, 2, 2, channels)
    return grid.permute(0, 6, 1, 2, 4, 3, 5).reshape(shape)


@_compile
def _store(w: Weights, x: Tensor, e: Tensor, rope: Rope, k_slot: Tensor, v_slot: Tensor) -> Tensor:
    """Returns q, and writes k and v straight over the window's oldest frames."""
    q, k, v = _before_attention(w, x, e, rope)
    k_slot.copy_(k)
    v_slot.copy_(v)
    return q


class _Compiled(TorchProgram):
    """Records how long its first call takes, which compiles it."""

    def prepare(self) -> None:
        start = time.perf_counter()
        self.wait(self.call())
        self.facts["compile_seconds"] = round(time.perf_counter() - start, 2)
        super().prepare()


class Chunk(_Compiled):
    """Generates the chunk after a full window, as one CUDA graph. `history` has its oldest frames first."""

    def __init__(
        self,
        attend: Callable[..., Tensor],
        arrays: Mapping[str, Array],
        history: Sequence[Sequence[Float[Array, "1 window_rows heads dim"]]],
        text: Sequence[Sequence[Float[Array, "1 text_rows heads dim"]]],
        noise: Float[Array, "steps 1 channels frames height width"],
        sigmas: Sequence[float],
    ) -> None:
        weights, draws = _weights(arrays), to_torch(noise)
        windows, texts = (
            [[to_torch(x).clone() for x in pair] for pair in pairs] for pairs in (history, text)
        )
        blocks, frame_rows = _blocks(weights), draws.shape[-2] * draws.shape[-1] // 4
        rope = _rope(windows[0][0].shape[1] // frame_rows, draws, weights)
        levels = torch.tensor([*sigmas, 0], device=DEVICE)[:, None, None]
        between, after = _compile(_between_attentions), _compile(_after_attentions)

        def run(latents: Tensor, sigma: Tensor, commit: bool = False) -> Any:
            x, e, for_head = _embed(weights, latents, sigma)
            for w, window, prompt in zip(blocks, windows, texts, strict=True):
                q = _store(w, x, e, rope, *(each[:, : x.shape[1]] for each in window))
                if commit and w is blocks[-1]:
                    return None
                x, q = between(w, x, e, attend(q, *window))
                x = after(w, x, e, attend(q, *prompt))
            return _flow(weights, x, for_head, tuple(latents.shape))

        def generate() -> Tensor:
            chunk = torch.zeros_like(draws[0])
            for sigma, level, draw in zip(sigmas, levels, draws, strict=False):
                noisy = (1 - sigma) * chunk + sigma * draw
                chunk = noisy - sigma * run(noisy, level).float()
            run(chunk, levels[-1], commit=True)
            return chunk

        super().__init__(generate, [])

    def values(self) -> Sequence[Array]:
        """Captures the graph once FlashAttention-3 has chosen its splits, and runs it."""
        if ON_GPU:
            super().values()
            graph = torch.cuda.CUDAGraph()
            # JAX's threads may call CUDA meanwhile.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                results = self.call()
            self._owner_of_the_inputs = self.call
            self.call = lambda: graph.replay() or results
        return super().values()


@_compile
def _trained_block(w: Weights, x: Tensor, e: Tensor, rope: Rope, text: Tensor, chunk_rows: int) -> Tensor:
    q, k, v = _before_attention(w, x, e, rope)
    ends = range(chunk_rows, x.shape[1] + 1, chunk_rows)
    attended = torch.cat([cudnn(q[:, end - chunk_rows : end], k[:, :end], v[:, :end]) for end in ends], 1)
    x, q = _between_attentions(w, x, e, attended)
    k = _normed(_linear(w, "cross_attn.k", text), w["cross_attn.k_gain"]).to(x.dtype)
    return _after_attentions(w, x, e, cudnn(q, k, _linear(w, "cross_attn.v", text).view(k.shape)))


def gradient(
    arrays: Mapping[str, Array],
    latents: Float[Array, "1 channels frames height width"],
    sigma: Float[Array, "1 frames"],
    text: Float[Array, "1 text_rows text_features"],
    dout: Float[Array, "1 channels frames height width"],
    chunk_rows: int,
    checked: Sequence[str],
) -> Program:
    """Takes every weight's gradient. Its values are the flow and the `checked` ones, laid out as ours."""
    weights = {name: x.requires_grad_() for name, x in _weights(arrays).items()}
    video, level, prompt = map(to_torch, (latents, sigma, text))
    blocks, rope = _blocks(weights), _rope(0, video, weights)

    def flow(*_: Tensor) -> Tensor:
        (x, e, for_head), embedded = _embed(weights, video, level), _mlp(weights, "text_embedding", prompt)
        for w in blocks:
            x = _trained_block(w, x, e, rope, embedded, chunk_rows)
        return _flow(weights, x, for_head, tuple(video.shape))

    def arrange(results: list[Tensor]) -> list[Tensor]:
        found = dict(zip(weights, results[1:], strict=True))
        for name in [name for name in found if ".qkv." in name]:
            found |= {
                name.replace(".qkv.", f".{x}."): part
                for x, part in zip("qkv", found[name].chunk(3), strict=True)
            }
        return [results[0], *(found[name].T for name in checked)]

    return _Compiled(flow, list(weights.values()), [to_torch(dout).bfloat16()], arrange)
