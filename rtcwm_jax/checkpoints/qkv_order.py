"""The two orders in which native H3 files keep the rows of their joined qkv, under the same key and shape."""

from typing import Any

import numpy as np

QKV = "qkv_proj.weight"
FROM_SHARD = "qkv_proj.from_shard"
_ORDERS = ("stacked", "interleaved")


class QkvFromShard(np.ndarray):
    """A joined qkv that was read from a shard. As a class of array, that mark survives filtering the keys."""


def mark_shard(tree: Any) -> None:
    """Also puts a key beside each qkv, which survives converting the arrays and saving them as one file."""
    for key in list(tree) if isinstance(tree, dict) else ():
        if str(key).endswith(QKV) and isinstance(tree[key], np.ndarray):
            tree[key] = tree[key].view(QkvFromShard)
            tree[key.removesuffix(QKV) + FROM_SHARD] = np.ones((), np.float32)


def check_order(order: str | None, doubt: str | None) -> None:
    """Raises if `order` is not one, or if it is None while something gives a reason to `doubt` the usual."""
    if order not in (None, *_ORDERS):
        raise ValueError(f"qkv_order must be one of {_ORDERS}, got {order!r}")
    if order is None and doubt:
        raise ValueError(
            f"the file does not say in which order qkv_proj has its rows. Pass qkv_order='interleaved' for "
            f"[heads, 3, dim], as in {doubt}, or qkv_order='stacked' for [3, heads, dim]"
        )


def gain_key(qkv_key: str) -> str:
    """Returns the key of a weight beside the qkv that is as long as a head."""
    return qkv_key.removesuffix(QKV) + "q_norm.weight"


def stacked(interleaved: np.ndarray, head_dim: int) -> np.ndarray:
    by_head = interleaved.reshape(-1, 3, head_dim, interleaved.shape[1])
    return by_head.swapaxes(0, 1).reshape(interleaved.shape)
