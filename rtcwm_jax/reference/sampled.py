"""The reference at the real size: a few heads, a stripe of queries at a time, which is cheap on a GPU.

expected = sample_attention(q, k, v, dout, visibility=span_visibility(3655, 1980, 340, 6))
expected.errors([out, dq, dk, dv])  # {"out": 0.002, "dq": 0.002, ...}
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rtcwm_jax.reference.dense import NAMES, exact
from rtcwm_jax.reference.visibility import Visibility, jit_untuned

_STRETCH_ROWS, _STRIPE_ROWS = 128, 256

Rows = Float[Array, "batch rows heads dim"]


@dataclass(frozen=True)
class Expected:
    """True values, by name, and the (samples, heads) at which each stands."""

    values: dict[str, Float[Array, "sampled_heads rows dim"]]
    indices: dict[str, tuple[np.ndarray, ...]]

    def errors(self, arrays: Sequence[Rows]) -> dict[str, float]:
        """|got - true| / |true| in each array's worst stretch of about 128 rows; NaN if an entry is NaN."""
        if len(arrays) not in (1, len(self.values)):
            raise ValueError(f"arrays must be out alone or {tuple(self.values)}, got {len(arrays)}")
        return {
            name: float(np.max(np.asarray(_errors(array, self.indices[name], true))))
            for array, (name, true) in zip(arrays, self.values.items(), strict=False)
        }


def sample_attention(
    q: Rows,
    k: Rows,
    v: Rows,
    dout: Rows | None = None,
    *,
    visibility: Visibility | Callable[[int, int], Visibility],
    tangents: Sequence[Rows] = (),
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Expected:
    """Every row of the first and last kv head of each sample, and of their query heads.

    With `dout` it gives the gradients too, and with `tangents` of q, k and v the output's tangent.
    `visibility` may be a function of (sample, query head). Rows that see nothing and keys that nothing sees
    may hold NaN.
    """
    visibility_of = visibility if callable(visibility) else lambda _sample, _head: visibility
    group = q.shape[2] // k.shape[2]
    found: dict[str, dict[tuple[int, int], np.ndarray]] = {}
    for sample in range(len(q)):
        for head in range(q.shape[2]):
            if (kv_head := head // group) not in (0, k.shape[2] - 1):
                continue
            inputs = _one_head_of([q, k, v], list(tangents), dout, sample, head, kv_head)
            if next(iter(q.devices())).platform == "tpu":  # A TPU has no float64.
                inputs = jax.device_put(inputs, jax.devices("cpu")[0])
            options = {"soft_cap": soft_cap, "sinks": None if sinks is None else np.asarray(sinks)[[head]]}
            with jax.enable_x64(True):
                results = jax.device_get(_by_stripes(*inputs, visibility_of(sample, head), scale, options))
            for name in sorted(results, key=[*NAMES, "tangent"].index):
                heads, at = found.setdefault(name, {}), (sample, kv_head if name in ("dk", "dv") else head)
                heads[at] = heads.get(at, 0) + results[name]
    return Expected(
        {name: jax.device_put(np.array([*heads.values()], np.float32)) for name, heads in found.items()},
        {name: tuple(np.array([*heads], np.int32).T) for name, heads in found.items()},
    )


@jit_untuned
def _one_head_of(qkv: list, tangents: list, dout: Rows | None, sample: int, head: int, kv_head: int) -> tuple:
    def take(arrays: list) -> list:
        return [x[sample, :, at] for x, at in zip(arrays, (head, kv_head, kv_head), strict=False)]

    return take(qkv), take(tangents), None if dout is None else dout[sample, :, head]


@jit_untuned
def _by_stripes(
    qkv: list, tangents: list, dout: Array | None, seen: Visibility, scale: Any, options: dict
) -> dict:
    """One head, with arrays of [rows, dim]."""
    sees, is_seen = seen.allows.any(1)[seen.query_group], seen.allows.any(0)[seen.key_group]

    def widen(arrays: list) -> list:
        pairs = zip(arrays, (sees, is_seen, is_seen), strict=False)
        return [jnp.where(used[:, None], x.astype(jnp.float64), 0)[None, :, None] for x, used in pairs]

    rows = len(sees)
    height = min(rows, _STRIPE_ROWS)
    stripes = jnp.arange(-(-rows // height) * height, dtype=jnp.int32).reshape(-1, height)
    (cotangent,) = widen([jnp.zeros((rows, qkv[2].shape[1])) if dout is None else dout])

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
        def stripe(sums: tuple, queries: Array) -> tuple[tuple, tuple]:
            at = jnp.minimum(queries, rows - 1)
            # The barrier keeps a rule out of the sums below, for the reason given in `Visibility.pairs`.
            allowed = lax.optimization_barrier(seen.sees(at) & (queries < rows)[:, None])
            out, dq, dk, dv, *_ = exact(q[:, at], k, v, cotangent[:, at], allowed, scale, xp=jnp, **options)
            return (sums[0] + dk, sums[1] + dv), (out, dq)

        by_key, by_query = lax.scan(stripe, (jnp.zeros_like(k), jnp.zeros_like(v)), stripes)
        return *(x.reshape(-1, x.shape[-1])[:rows] for x in by_query), *(x[0, :, 0] for x in by_key)

    if tangents:
        out, tangent = jax.jvp(lambda *qkv: attend(*qkv)[0], widen(qkv), widen(tangents))
        return {"out": out, "tangent": tangent}
    return dict(zip(NAMES[: 1 if dout is None else 4], attend(*widen(qkv)), strict=False))


@jit_untuned
def _errors(array: Rows, at: tuple[Array, Array], true: Array) -> Float[Array, "stretches sampled_heads"]:
    rows = true.shape[1]
    array = array[:, :rows]  # Rows past the true ones are a capacity's padding.
    count = max(1, rows // _STRETCH_ROWS)
    stretch = np.arange(rows) * count // rows
    error, size = (
        jax.ops.segment_sum(jnp.square(x).sum(2).T, stretch, count)
        for x in (array[at[0], :, at[1]].astype(jnp.float32) - true, true)
    )
    return jnp.sqrt(error / jnp.where(size == 0, 1, size))
