"""Dense attention and its gradients in float64."""

from typing import Any

import numpy as np

NAMES = ("out", "dq", "dk", "dv")


def exact(
    q: Any,
    k: Any,
    v: Any,
    dout: Any,
    allowed: Any = True,
    scale: Any = None,
    dlse: Any = 0.0,
    xp: Any = np,
    *,
    soft_cap: float | None = None,
    sinks: Any = None,
) -> tuple[Any, ...]:
    """Returns (out, dq, dk, dv, lse), computed by `xp`. If `dout` is None, so are the gradients.

    With `sinks`, their gradient comes last.
    Arrays are [batch, rows, heads, dim], and `allowed` broadcasts to [batch, heads, q rows, kv rows].
    """
    q, k, v = (xp.asarray(x, xp.float64).swapaxes(1, 2) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    scores, slope = q @ k.mT * scale, 1.0
    if soft_cap is not None:
        tanh = xp.tanh(scores / soft_cap)
        scores, slope = soft_cap * tanh, 1 - tanh**2
    scores, keys = xp.where(allowed, scores, -xp.inf), k.shape[2]
    if sinks is not None:  # A sink is one more key, whose value is zero.
        column = xp.broadcast_to(xp.asarray(sinks, xp.float64)[None, :, None, None], (*q.shape[:3], 1))
        scores, v = xp.concatenate([scores, column], 3), xp.pad(v, [(0, 0), (0, 0), (0, 1), (0, 0)])
    row_max = scores.max(-1, keepdims=True, initial=-xp.inf)
    sees_nothing = xp.isneginf(row_max)
    p = xp.exp(scores - xp.where(sees_nothing, 0, row_max))
    row_sum = xp.where(sees_nothing, 1, p.sum(-1, keepdims=True))
    p, lse = p / row_sum, (row_max + xp.log(row_sum))[..., 0]
    if dout is None:
        return (p @ v).swapaxes(1, 2), None, None, None, lse.mT
    dout = xp.asarray(dout, xp.float64).swapaxes(1, 2)
    dp = dout @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdims=True) + xp.broadcast_to(dlse, lse.mT.shape).mT[..., None])
    dsinks = () if sinks is None else (ds[..., keys].sum((0, 2)),)
    ds, dv = ds[..., :keys] * slope, p[..., :keys].mT @ dout
    dk, dv = (
        x.reshape(len(x), x.shape[1] // group, group, *x.shape[2:]).sum(2) for x in (ds.mT @ q * scale, dv)
    )
    return *(x.swapaxes(1, 2) for x in (p @ v, ds @ k * scale, dk, dv, lse)), *dsinks
