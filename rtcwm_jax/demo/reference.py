"""What the demo is checked against: the span's rule, and NumPy attention for a few queries of one head."""

import numpy as np
from jaxtyping import Bool, Float64, Int

from rtcwm_jax.geometry import RELEASED, Geometry, df_allows, span_runs

Rows = Float64[np.ndarray, "rows dim"]


def span_rule(
    *span: int, first_chunk: int = 0, static_sees_first: bool = True, geometry: Geometry = RELEASED
) -> tuple[Int[np.ndarray, " rows"], Bool[np.ndarray, "runs runs"]]:
    """Each row's run, and which runs each run sees, for the arguments of `df_mask`."""
    head_rows, duv_rows, audio_rows, n_chunks = span
    runs, _ = span_runs(head_rows, duv_rows, audio_rows, n_chunks, first_chunk, geometry=geometry)
    kinds = [(role, chunk) for _, _, role, chunk in runs]
    allows = [[df_allows(*q, *k, static_sees_first, geometry=geometry) for k in kinds] for q in kinds]
    return np.repeat(np.arange(len(runs)), [end - start for start, end, _, _ in runs]), np.array(allows, bool)


def attention(q: Rows, k: Rows, v: Rows, dout: Rows, allowed: Bool[np.ndarray, "queries keys"]) -> list[Rows]:
    """out, dq, dk and dv. Every query must see a key."""
    scale = q.shape[1] ** -0.5
    scores = np.where(allowed, q @ k.T * scale, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    weights /= weights.sum(1, keepdims=True)
    out = weights @ v
    dscores = weights * (dout @ v.T - (dout * out).sum(1, keepdims=True)) * scale
    return [out, dscores @ k, dscores.T @ q, weights.T @ dout]
