"""Runs diffusers' H3 on a packed span with a dense mask, and as a sampler that keeps plain lists of keys.

It shares no code with rtcwm_jax, so that it can judge it. Every array has a batch of one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers.transformer_minimax_h3 import _apply_rotary_emb
from jaxtyping import Bool, Float
from torch import Tensor

STATIC, PROXY, VIDEO = range(3)
VIDEO_TAG, AUDIO_TAG = 0, 2
CHUNK, SPAN, CONDITION_T = 5, 6, 0.999


class Rows(NamedTuple):
    """Each field has one entry for each row of a packed sequence."""

    position: Float[Tensor, "rows 3"]
    t: Tensor
    tag: Tensor
    role: Tensor
    chunk: Tensor

    def select(self, index: Any) -> "Rows":
        return Rows(*(field[index] for field in self))


class Conditions(NamedTuple):
    text: Float[Tensor, "1 rows features"]
    text_tags: Tensor
    picture: Float[Tensor, "1 channels 1 height width"]
    proxy: Float[Tensor, "1 channels frames height width"]
    audio: Float[Tensor, "1 channels 2 steps"]


def _time(frame: int) -> float:
    return 5 / 3 * (17 * (frame // 5) + (0, 1, 5, 9, 13)[frame % 5])


def _cells(latents: Tensor) -> list[tuple[float, float]]:
    h, w = (side // 2 for side in latents.shape[3:])
    unit = 32 / math.sqrt(h * w)
    return [(16 + unit * (i - h / 2), 16 + unit * (j - w / 2)) for i in range(h) for j in range(w)]


def _rows(given: Conditions, video: Tensor, video_t: Sequence[float], condition_t: float) -> Rows:
    """Lists [text | picture | proxy | audio | video], with a frame of video for each of `video_t`."""
    length, proxy_frames, cells = given.text.shape[1], given.proxy.shape[2], _cells(video)
    start = length + 1 + _time(proxy_frames)
    rows: list[tuple] = [((n, 0, 0), 1, tag, STATIC, -1) for n, tag in enumerate(given.text_tags.tolist())]
    rows += [((length, *cell), condition_t, VIDEO_TAG, STATIC, -1) for cell in _cells(given.picture)]
    for f in range(proxy_frames):
        time = length + 1 + _time(f)
        rows += [((time, *cell), condition_t, VIDEO_TAG, PROXY, f // CHUNK) for cell in _cells(given.proxy)]
    for x in (cells[0][1], cells[-1][1]):
        rows += [((start + a, 0, x), 1, AUDIO_TAG, STATIC, -1) for a in range(given.audio.shape[3])]
    for f, t in enumerate(video_t):
        rows += [((start + _time(f), *cell), t, VIDEO_TAG, VIDEO, f // CHUNK) for cell in cells]
    position, *others = zip(*rows, strict=True)
    return Rows(torch.tensor(position, dtype=torch.float64), *map(torch.tensor, others))


def _mask(rows: Rows, static_sees_first: bool) -> Bool[Tensor, "rows rows"]:
    role, chunk = rows.role[:, None], rows.chunk[:, None]
    so_far = (role != STATIC) & (rows.role <= role) & (rows.chunk <= chunk)
    return (rows.role == STATIC) | so_far | ((role == STATIC) & (rows.chunk == 0) & static_sees_first)


def _patches(latents: Tensor) -> Tensor:
    return torch.nn.functional.pixel_unshuffle(latents.transpose(1, 2), 2).movedim(2, -1).flatten(1, 3)


# This gets a block's index, its q, k and v before the rotation, and gives the attention's output.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def _run(model: Any, given: Conditions, video: Tensor, rows: Rows, attend: Attend | None) -> Tensor:
    """Returns the velocity of `video`. With no `attend`, the attention is diffusers' own."""

    def processor(index: int) -> Callable[..., Tensor]:
        def process(layer: Any, x: Tensor, *_: Any) -> Tensor:
            assert attend is not None
            q, k, v = (f(x).unflatten(-1, (layer.heads, -1)) for f in (layer.to_q, layer.to_k, layer.to_v))
            return layer.to_out[0](attend(index, layer.norm_q(q), layer.norm_k(k), v).flatten(2))

        return process

    for index, block in enumerate(model.transformer_blocks):
        block.attn.processor = processor(index) if attend else block.attn._default_processor_cls()
    index, length = torch.arange(len(rows.t)), given.text.shape[1]
    timesteps, which = rows.t.unique(return_inverse=True)
    out = model(
        hidden_states=torch.cat([_patches(x) for x in (given.picture, given.proxy, video)], 1),
        audio_hidden_states=given.audio.flatten(2).mT,
        encoder_hidden_states=given.text,
        timestep=timesteps,
        timestep_indices=which,
        token_tags=rows.tag,
        position_ids=rows.position,
        video_indices=index[(index >= length) & (rows.tag == VIDEO_TAG)],
        audio_indices=index[rows.tag == AUDIO_TAG],
        text_indices=index[:length],
    ).sample
    frames, height, width = video.shape[2:]
    patches = out[:, -frames * height * width // 4 :].unflatten(1, (frames, height // 2, width // 2))
    return torch.nn.functional.pixel_shuffle(patches.movedim(-1, 2), 2).transpose(1, 2)


def _attention(model: Any, q: Tensor, k: Tensor, v: Tensor, at: Rows, keys_at: Rows, mask: Any) -> Tensor:
    q, k = (_apply_rotary_emb(x, *model.rope(rows.position)) for x, rows in ((q, at), (k, keys_at)))
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2)


def velocity(
    model: Any,
    given: Conditions,
    latents: Float[Tensor, "1 channels frames height width"],
    sigma: Float[Tensor, " frames"],
    *,
    causal: bool = True,
    static_sees_first: bool = True,
) -> Float[Tensor, "1 channels frames height width"]:
    """Runs the training forward."""
    rows = _rows(given, latents, (1 - sigma).tolist(), CONDITION_T)

    def attend(_: int, *qkv: Any) -> Tensor:
        return _attention(model, qkv[0], qkv[1], qkv[2], rows, rows, _mask(rows, static_sees_first))

    return _run(model, given, latents, rows, attend if causal else None)


def sample(
    model: Any,
    given: Conditions,
    noise: Float[Tensor, "steps 1 channels frames height width"],
    sigmas: Sequence[float],
    condition_t: float = CONDITION_T,
) -> Float[Tensor, "1 channels frames height width"]:
    """Follows the original's `kv_reuse` sampler. `given.proxy` covers the video, and at least a span.

    Keys are kept before their rotation, so a window only has to list the positions of its rows.
    """
    conditions: list[Tensor] = []  # For each block, k and v of [text | picture | proxy | audio].
    history: list[list[Tensor]] = []  # For each chunk and block, k and v of the video.

    def run(k: int, x: Tensor, t: float, *, alone: bool) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Returns chunk k's velocity, and the k and v of the conditions and of the chunk."""
        first = max(0, k - SPAN + 1)
        window = given._replace(proxy=given.proxy[:, :, first * CHUNK : (first + SPAN) * CHUNK])
        every = _rows(window, x, [t] * (k - first + 1) * CHUNK, condition_t)
        is_computed = (every.role != VIDEO) | (every.chunk == k - first)
        rows, count, kept = every.select(is_computed), int((every.role != VIDEO).sum()), []

        def attend(block: int, q: Tensor, *kv: Tensor) -> Tensor:
            kept.append(own := torch.stack(kv))
            if not alone:
                return _attention(model, q, own[0], own[1], rows, rows, _mask(rows, k == 0))
            # The conditions' rows are computed here too, but nothing reads them.
            past = [conditions[block], *(chunk[block] for chunk in history[first:])]
            keys, values = torch.cat([*past, own[:, :, count:]], 2)
            return _attention(model, q, keys, values, rows, every, _mask(every, False)[is_computed])

        out = _run(model, window, x, rows, attend)
        return out, [kv[:, :, :count] for kv in kept], [kv[:, :, count:] for kv in kept]

    chunks = []
    for k, draws in enumerate(noise.split(CHUNK, 3)):
        x0 = torch.zeros_like(draws[0])
        if k >= SPAN:
            conditions = run(k, x0, 1, alone=False)[1]  # Under the mask they see no video.
        for sigma, draw in zip(sigmas, draws, strict=True):
            x = (1 - sigma) * x0 + sigma * draw
            out, _, video = run(k, x, 1 - sigma, alone=k > 0)
            x0 = x + sigma * out
        if k == 0:
            _, conditions, video = run(k, x0, 1, alone=False)
        history.append(video)
        chunks.append(x0)
    return torch.cat(chunks, 2)
