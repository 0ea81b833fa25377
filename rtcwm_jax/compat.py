"""The calls of two PyTorch originals, with their own argument orders and mask conventions."""

from typing import Any

import jax
from jaxtyping import Array, Float

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax.core.attention import attention
from rtcwm_jax.masks.block_selection import BlockSelection

__all__ = ["attend", "attn_prefill"]


def attn_prefill(
    q: Queries, k: Keys, v: Keys, mask: Any = None, is_causal: bool = False, **options: Any
) -> Queries:
    """Runs `attention` with a bool mask of [batch, kv], [batch, q, kv] or [batch, 1 or heads, q, kv].

    Unlike in `jax.nn`, the first axis of a 2-D or 3-D mask is the batch. `options` go to `attention`.
    """
    rank = getattr(mask, "ndim", 4)
    if rank not in (2, 3, 4):
        raise ValueError(
            f"mask must be [batch, kv], [batch, q, kv] or [batch, heads, q, kv], got shape {mask.shape}"
        )
    if rank < 4:
        mask = mask.reshape(mask.shape[0], *[1] * (4 - rank), *mask.shape[1:])
    return attention(q, k, v, mask, is_causal=is_causal, **options)


def attend(
    query: Float[Array, "batch heads q_rows dim"],
    key: Float[Array, "batch kv_heads kv_rows dim"],
    value: Float[Array, "batch kv_heads kv_rows dim"],
    selection: BlockSelection,
    scale: Any = None,
    enable_gqa: bool = False,
    **options: Any,
) -> Float[Array, "batch heads q_rows dim"]:
    """Runs block-sparse `attention` with the heads before the rows. `options` go to `attention`."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if getattr(x, "ndim", None) != 4:
            came = getattr(x, "shape", type(x).__name__)
            raise ValueError(f"{name} must be an array of [batch, heads, rows, dim], got {came}")
    if not isinstance(selection, BlockSelection):
        raise TypeError(f"selection must be a BlockSelection, got {type(selection).__name__}")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")
    q, k, v = (x.swapaxes(1, 2) for x in (query, key, value))
    result = attention(q, k, v, selection, scale=scale, **options)
    return jax.tree.map(lambda x: x.swapaxes(1, 2), result)
