"""A mask of every class and both caches, for frames of any size. test_export.py finds any that is missing."""

import functools

import jax.numpy as jnp
import numpy as np
from flax import nnx

import rtcwm_jax as rj

FRAMES = 36


def static_masks(frame):
    """Returns a function for each mask that is the same for every sample."""
    rows, geometry = FRAMES * frame, rj.Geometry(frame_rows=frame)
    span = 3 * frame, 3 * frame, 0, 6

    def strided(b, h, q, kv):
        return (abs(q - kv) < 2 * frame) & ((q - kv) % 2 == 0)

    return {
        "df_mask": lambda: rj.df_mask(*span, geometry=geometry),
        "DenseDF": lambda: rj.DenseDF(*span, geometry=geometry),
        "run_mask": lambda: rj.run_mask([frame, rows - frame], np.tri(2, dtype=bool), labels=["a", "b"]),
        "window": lambda: rj.masks.window(rows, 4 * frame),
        "documents": lambda: rj.masks.documents([5 * frame, 31 * frame]),
        "block_causal": lambda: rj.masks.block_causal(frame, [3] * 12, window=21, sink=3),
        "concrete segment_ids": lambda: rj.masks.documents(segment_ids=np.arange(rows) // (5 * frame)),
        "teacher_forcing": lambda: rj.masks.teacher_forcing(frame, [3] * 6),
        "from_function": lambda: rj.masks.from_function(strided, rows),
        "from_function by head": lambda: rj.masks.from_function(
            lambda b, h, q, kv: kv < frame * (h + 1), rows, heads=2
        ),
    }


def sample_masks(frame):
    """Returns functions from int32 [batch], each at most `frame`, to a mask that differs by sample."""
    rows, geometry = FRAMES * frame, rj.Geometry(frame_rows=frame)

    def lengths(n):
        return jnp.stack([n, 34 * frame + n], 1)

    def before(n, length):
        return jnp.arange(length, dtype=n.dtype)[None] < n[:, None]

    def selection(n):
        grid = -(-rows // 128), -(-rows // 64)
        return rj.BlockSelection(
            before(n, grid[1])[:, None, None].repeat(2, 1).repeat(grid[0], 2), 128, 64, rows, rows
        )

    def chosen(n):
        x = before(n, rows)[:, :, None, None].astype(np.float32)
        return rj.select_blocks(x, x, within=rj.masks.causal(rows))

    def span(n):
        return rj.df_mask(n, 3 * frame, 0, 6, geometry=geometry, capacity=rows)

    return {
        "df_mask in a capacity": span,
        "run_mask in a capacity": lambda n: rj.run_mask(lengths(n), np.tri(2, dtype=bool), capacity=rows),
        "documents in a capacity": lambda n: rj.masks.documents(lengths(n), capacity=rows),
        "segment_ids": lambda n: rj.masks.documents(segment_ids=before(n, rows)),
        "BlockSelection": selection,
        "selection within a mask": chosen,
        "array": lambda n: before(n, rows)[:, None, None],
        "combination": lambda n: span(n) & (selection(n) | ~rj.masks.causal(rows)),
    }


def caches(frame):
    """Returns functions from one chunk of keys, of 5 frames, to a cache that holds it."""

    def kv_cache(k, quantize=False):
        cache = rj.KVCache.create(
            k, k, proxy_chunk_rows=frame, geometry=rj.Geometry(frame_rows=frame), quantize=quantize
        )
        return cache.push_proxy(k, k).push_video(k, k)

    def rolling_cache(k, quantize=False):
        batch, _, heads, dim = k.shape
        return rj.RollingCache.create(
            batch, heads, dim, k.dtype, frame_rows=frame, window=FRAMES, sink=1, quantize=quantize
        ).push(k, k)

    wide = {"KVCache": kv_cache, "RollingCache": rolling_cache}
    return wide | {f"Quantized{name}": functools.partial(make, quantize=True) for name, make in wide.items()}


def every_call(q, n, frame=2):
    """`q`, of 2 heads x 16, attends to itself: under every mask, and through caches, layers and adapters."""
    masks = {name: make() for name, make in static_masks(frame).items()}
    masks |= {name: make(n) for name, make in sample_masks(frame).items()}
    masks["select_blocks"] = rj.select_blocks(q, q, block_q=16, block_kv=16, within=masks["combination"])
    chunk = q[:, : 5 * frame]
    streamed = {name: make(chunk).attend(chunk, chunk, chunk) for name, make in caches(frame).items()}
    for name, budget in (("QuantizedKVCache", 0.5), ("RollingCache", lambda scores, _: scores > 0)):
        streamed[f"budget of a {name}"] = caches(frame)[name](chunk).attend(
            chunk, chunk, chunk, budget=budget
        )
    x, geometry = q.reshape(*q.shape[:2], 32), rj.Geometry(frame_rows=frame, positions="frames")
    span = rj.pack_span(
        x[:, :frame], None, None, x[:, : 10 * frame], head_rows=n, grid=(1, frame), geometry=geometry
    )
    span_layer, wan_layer = (
        rj.nn.SpanAttention(32, 2, 16, rngs=nnx.Rngs(0)),
        rj.nn.WanAttention(32, 2, rngs=nnx.Rngs(0)),
    )
    return {
        **streamed,
        **{name: rj.attention(q, q, q, mask) for name, mask in masks.items()},
        "attention_fn": rj.nn.attention_fn(q, q, q[..., :8], mask=masks["array"]),
        "attn_prefill": rj.compat.attn_prefill(q, q, q, masks["array"][:, 0, 0]),
        "SpanAttention": span.unpack(span_layer(span.x, span.mask, span.positions)).video,
        "WanAttention": wan_layer(x, masks["block_causal"], rj.nn.frame_positions(FRAMES, (1, frame))),
    }
