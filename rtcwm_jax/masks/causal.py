"""`causal`: a `window` with no bound on the left."""

from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.window import window


def causal(rows: int, *, kv_rows: int | None = None) -> Mask:
    """Each query sees its own key and all before it. The last query meets the last key."""
    return window(rows, None, 0, kv_rows=kv_rows)
