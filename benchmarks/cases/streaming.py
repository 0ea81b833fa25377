"""One denoising step of one chunk against a full cache, beside joining the history and calling cuDNN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.harness import Case, Check, Comparison, Contender
from benchmarks.jax_programs import JaxProgram, attention_flops, normal, oracle_check
from benchmarks.records import FORWARD
from benchmarks.sizes import Sizes
from rtcwm_jax.demo.oracle import full_visibility


def step(sizes: Sizes, peers: bool) -> Case:
    geometry = sizes.geometry
    chunks, chunk_rows = geometry.span_chunks, geometry.chunk_rows
    proxy_rows = sizes.duv_rows // chunks
    # The keys in order of arrival: static rows, then each proxy chunk and its video chunk.
    lengths = [sizes.head_rows + sizes.audio_rows, *[proxy_rows, chunk_rows] * chunks]
    rows = sum(lengths)
    q = normal(0, (1, chunk_rows, sizes.heads, sizes.dim))
    k, v = (normal(seed, (1, rows, sizes.heads, sizes.dim)) for seed in (1, 2))
    check = oracle_check(q, k, v, visibility=full_visibility(chunk_rows, rows))

    @jax.jit
    def fill(k: Array, v: Array) -> tuple[Any, ...]:
        static, *history, current = zip(
            *(jnp.split(array, np.cumsum(lengths)[:-1], axis=1) for array in (k, v)), strict=True
        )
        cache = rj.KVCache.create(*static, proxy_chunk_rows=proxy_rows, geometry=geometry)
        for index, piece in enumerate(history):
            cache = cache.push_video(*piece) if index % 2 else cache.push_proxy(*piece)
        return cache, *current

    ours = JaxProgram(lambda q, cache, k, v: cache.attend(q, k, v), q, *fill(k, v))
    contenders = [Contender("rtcwm_jax", "ours", ours, check)]
    contenders += _torch_peers(q, k, v, lengths, check) if peers else []
    flops = attention_flops(chunk_rows * rows * sizes.heads, sizes.dim, backward=False)
    shape = f"{chunk_rows} queries, {rows} keys, {sizes.heads} heads x {sizes.dim}"
    return Case("Streaming step", shape, [Comparison(FORWARD, contenders, flops, rounds=9)])


def _torch_peers(q: Array, k: Array, v: Array, lengths: list[int], check: Check) -> list[Contender]:
    import torch

    from benchmarks.torch_programs import TorchProgram, cudnn, to_torch

    inputs = [to_torch(array) for array in (q, k, v)]
    k_pieces, v_pieces = (joined.split(lengths, dim=1) for joined in inputs[1:])
    joining = TorchProgram(
        lambda q: cudnn(q, torch.cat(k_pieces, dim=1), torch.cat(v_pieces, dim=1)), inputs[:1]
    )
    return [
        Contender("torch concatenation and cuDNN", "peer", joining, check),
        Contender("torch cuDNN, keys already joined", "yardstick", TorchProgram(cudnn, inputs), check),
    ]
