"""`backend="prefix"`: one unmasked `jax.nn.dot_product_attention` call for each set of visible keys."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.operands import Keys, Outputs, Queries, pad_rows
from rtcwm_jax.backends import devices
from rtcwm_jax.backends.call import Call
from rtcwm_jax.masks.base import layout_of
from rtcwm_jax.masks.runs import Runs, everything
from rtcwm_jax.masks.span import StaticSpanMask

# Scores held at once without cuDNN: 128 MiB of float32.
_MAX_SCORES = 2**25

Unmasked = Callable[[Queries, Keys, Keys, float], Queries]


def refusal(call: Call) -> str | None:
    if len(call.segments) > 1:
        return "it cannot read a cache"
    mask = call.segments[0].mask
    if isinstance(mask, StaticSpanMask):
        if mask.n_chunks > mask.geometry.span_chunks:
            return f"a span of more than {mask.geometry.span_chunks} chunks has no prefix form"
    elif mask != everything(*mask.shape[2:]):
        return "it takes no mask, a DenseDF or a df_mask without a capacity"
    if call.options.is_causal:
        return "its calls are unmasked, so it cannot apply is_causal"
    if call.options.return_lse:
        return "jax.nn gives no float32, differentiable LSE for return_lse"
    if call.options.known_scale is None:
        return "jax.nn needs a scale that is not traced"
    return None


def cudnn_refusal(call: Call) -> str | None:
    """Why a GPU would run the call without cuDNN, if it would."""
    dim = call.q.shape[3]
    if call.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 or float16, got {call.q.dtype}"
    if dim % 8 or dim > 128:
        return f"cuDNN takes head dims that are multiples of 8 up to 128, got {dim}"
    if min(call.q.shape[1], call.segments[0].k.shape[1]) == 1:
        return "cuDNN needs more than one query and one key"
    if call.options.reproducible:
        return "cuDNN's gradients vary from run to run"
    if not call.options.gpu or call.options.gpu[0] < devices.AMPERE:
        return "cuDNN needs an NVIDIA GPU from Ampere on"
    return None


def _cudnn(q: Queries, k: Keys, v: Keys, scale: float) -> Queries:
    """cuDNN refuses odd lengths under `grad`, so they are padded, and the true ones passed."""
    lengths: dict[str, Any] = {}
    if k.shape[1] % 2:
        lengths["query_seq_lengths"] = jnp.full(len(q), q.shape[1] + q.shape[1] % 2, jnp.int32)
        lengths["key_value_seq_lengths"] = jnp.full(len(q), k.shape[1], jnp.int32)
    even = (pad_rows(x.astype(q.dtype), 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(*even, scale=scale, implementation="cudnn", **lengths)[
        :, : q.shape[1]
    ]


def _in_blocks(q: Queries, k: Keys, v: Keys, scale: float) -> Queries:
    """XLA builds all the scores of a call, so it gets a block of queries at a time."""
    batch, rows, heads, dim = q.shape
    block = int(np.clip(_MAX_SCORES // (batch * heads * k.shape[1]), 1, rows))

    def attend_block(queries: Queries) -> Queries:
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(queries, k, v, scale=scale, implementation="xla")

    if block == rows:
        return jax.checkpoint(attend_block)(q.astype(k.dtype)).astype(q.dtype)
    blocks = pad_rows(q.astype(k.dtype), block).reshape(batch, -1, block, heads, dim).swapaxes(0, 1)
    return (
        lax.map(jax.checkpoint(attend_block), blocks)
        .swapaxes(0, 1)
        .reshape(batch, -1, heads, dim)[:, :rows]
        .astype(q.dtype)
    )


def _run_by_run(unmasked: Unmasked, call: Call) -> Queries:
    ((k, v, mask),) = call.segments
    runs, scale = layout_of(mask), call.options.known_scale
    assert isinstance(runs, Runs) and scale is not None
    q_lengths, kv_lengths = runs.q_lengths[0], runs.kv_lengths[0]
    queries = lax.split(call.q, q_lengths.tolist(), axis=1)
    # A run of keys gets a gradient from each call that sees it; widening first sums those in float32.
    keys, values = (lax.split(x.astype(jnp.float32), kv_lengths.tolist(), axis=1) for x in (k, v))

    askers: dict[tuple[int, ...], list[int]] = {}
    for run in np.flatnonzero(q_lengths).tolist():
        askers.setdefault(tuple(np.flatnonzero(runs.allows[0, run] & (kv_lengths > 0))), []).append(run)
    outs = list(queries)
    for seen, asking in askers.items():
        out = unmasked(
            jnp.concatenate([queries[run] for run in asking], 1),
            jnp.concatenate([keys[run] for run in seen], 1),
            jnp.concatenate([values[run] for run in seen], 1),
            scale,
        )
        for run, piece in zip(asking, lax.split(out, q_lengths[asking].tolist(), axis=1), strict=True):
            outs[run] = piece
    return jnp.concatenate(outs, 1)


def attend(call: Call) -> Outputs:
    branches = {"default": functools.partial(_run_by_run, _in_blocks)}
    if not cudnn_refusal(call):
        branches["cuda"] = functools.partial(_run_by_run, _cudnn)
    out = lax.platform_dependent(call, **branches)
    return Outputs(out, jnp.zeros(out.shape[:3], jnp.float32))  # `refusal` keeps this LSE from callers
