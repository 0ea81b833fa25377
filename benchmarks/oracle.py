"""Float64 attention: the one oracle of the tests and the benchmark. It shares no code with the library.

`exact` is the formula, dense. `sample_attention` applies it to a few heads, a stripe of queries at a time,
which is cheap enough on a GPU to check a result at the real size:

    expected = sample_attention(q, k, v, dout, visibility=span_visibility(3655, 1980, 340, 6))
    expected.errors([out, dq, dk, dv])  # {"out": 0.002, "dq": 0.002, ...}
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

import rtcwm_jax as rj

NAMES = ("out", "dq", "dk", "dv")
# Attention in bfloat16 lands near 3e-3; one wrong row in a stretch gives about 1e-1.
BFLOAT16_TOLERANCE = 1e-2
_STRETCH_ROWS, _STRIPE_ROWS = 128, 256

Rows = Float[Array, "batch rows heads dim"]


def exact(
    q: Any, k: Any, v: Any, dout: Any, allowed: Any = True, scale: Any = None, dlse: Any = 0.0, xp: Any = np
) -> tuple[Any, ...]:
    """(out, dq, dk, dv, lse), computed by `xp`. `allowed` broadcasts to [batch, heads, q rows, kv rows]."""
    q, k, v, dout = (xp.asarray(x, xp.float64).swapaxes(1, 2) for x in (q, k, v, dout))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    sharing = q.shape[1] // k.shape[1]
    k, v = k.repeat(sharing, 1), v.repeat(sharing, 1)
    scores = xp.where(allowed, q @ k.mT * scale, -xp.inf)
    top = scores.max(-1, keepdims=True, initial=-xp.inf)
    sees_nothing = xp.isneginf(top)
    p = xp.exp(scores - xp.where(sees_nothing, 0, top))
    total = xp.where(sees_nothing, 1, p.sum(-1, keepdims=True))
    p, lse = p / total, (top + xp.log(total))[..., 0]
    dp = dout @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdims=True) + xp.broadcast_to(dlse, lse.mT.shape).mT[..., None])
    dk, dv = (
        x.reshape(len(x), x.shape[1] // sharing, sharing, *x.shape[2:]).sum(2)
        for x in (ds.mT @ q * scale, p.mT @ dout)
    )
    return tuple(x.swapaxes(1, 2) for x in (p @ v, ds @ k * scale, dk, dv, lse))


class Visibility(NamedTuple):
    """Query i sees key j when `allows[query_group[i], key_group[j]]` and, if there is one, `rule(i, j)`."""

    query_group: Int[np.ndarray, " q_rows"]
    key_group: Int[np.ndarray, " kv_rows"]
    allows: Bool[np.ndarray, "query_groups key_groups"]
    rule: jax.tree_util.Partial | None = None

    def pairs(self) -> int:
        """The number of allowed (query, key) pairs."""
        if self.rule is not None:
            # Counted on the host, since XLA takes minutes to compile a sum over a rule for a GPU.
            stripes = np.array_split(np.arange(len(self.query_group)), -(-len(self.query_group) // 4096))
            return sum(np.count_nonzero(np.asarray(_jit_untuned(Visibility.sees)(self, x))) for x in stripes)
        queries = np.bincount(self.query_group, minlength=self.allows.shape[0])
        keys = np.bincount(self.key_group, minlength=self.allows.shape[1])
        return int(queries @ (self.allows @ keys))

    def sees(self, queries: Int[Array, " queries"]) -> Bool[Array, "queries kv_rows"]:
        allowed = self.allows[self.query_group[queries]][:, self.key_group]
        keys = np.arange(len(self.key_group), dtype=np.int32)
        return allowed if self.rule is None else allowed & self.rule(queries[:, None], keys[None])


def full_visibility(q_rows: int, kv_rows: int, rule: Callable | None = None) -> Visibility:
    """Every pair, or those that `rule(query, key)` allows."""
    groups = np.zeros(q_rows, np.int32), np.zeros(kv_rows, np.int32)
    return Visibility(*groups, np.ones((1, 1), bool), rule and jax.tree_util.Partial(rule))


def run_visibility(
    lengths: Sequence[int], allows: Bool[np.ndarray, "runs runs"], capacity: int | None = None
) -> Visibility:
    """Self-attention over runs; rows from their end to `capacity` neither see nor are seen."""
    padding = 0 if capacity is None else capacity - sum(lengths)
    group = np.repeat(np.arange(len(lengths) + 1, dtype=np.int32), [*lengths, padding])
    return Visibility(group, group, np.pad(allows, (0, 1)))


def span_visibility(
    head_rows: int,
    duv_rows: int,
    audio_rows: int,
    n_chunks: int,
    *,
    first_chunk: int = 0,
    static_sees_first: bool = True,
    geometry: rj.Geometry = rj.Geometry(),  # noqa: B008
    capacity: int | None = None,
) -> Visibility:
    """What `df_mask` means for the same arguments, from the rule spelled out here."""
    window = geometry.span_chunks
    proxies = [("proxy", chunk, duv_rows // window) for chunk in range(window)]
    videos = [("video", first_chunk + chunk, geometry.chunk_rows) for chunk in range(n_chunks)]
    runs = [("static", None, head_rows), *proxies, ("static", None, audio_rows), *videos]

    def sees(query: tuple, key: tuple) -> bool:
        if key[0] == "static":
            return True
        if query[0] == "static":
            return bool(static_sees_first) and key[1] == 0
        if key[0] == "proxy":
            return key[1] <= query[1]
        return query[0] == "video" and query[1] - window < key[1] <= query[1]

    allows = np.array([[sees(query, key) for key in runs] for query in runs])
    return run_visibility([run[2] for run in runs], allows, capacity)


@dataclass(frozen=True)
class Expected:
    """True values, by name, and the (samples, heads) at which each stands."""

    values: dict[str, Float[Array, "sampled_heads rows dim"]]
    indices: dict[str, tuple[np.ndarray, np.ndarray]]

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
) -> Expected:
    """Every row of the first and last kv head of each sample, and of their query heads.

    With `dout` it gives the gradients too, and with `tangents` of q, k and v the output's tangent.
    `visibility` may be a function of (sample, query head). Rows that see nothing and keys that nothing sees
    may hold NaN.
    """
    visibility_of = visibility if callable(visibility) else lambda _sample, _head: visibility
    sharing = q.shape[2] // k.shape[2]
    found: dict[str, dict[tuple[int, int], np.ndarray]] = {}
    for sample in range(len(q)):
        for head in range(q.shape[2]):
            if (kv_head := head // sharing) not in (0, k.shape[2] - 1):
                continue
            inputs = _one_head_of([q, k, v], list(tangents), dout, sample, head, kv_head)
            if q.device.platform == "tpu":  # A TPU has no float64.
                inputs = jax.device_put(inputs, jax.devices("cpu")[0])
            with jax.enable_x64(True):
                results = jax.device_get(_by_stripes(*inputs, visibility_of(sample, head), scale))
            for name in sorted(results, key=[*NAMES, "tangent"].index):
                heads, at = found.setdefault(name, {}), (sample, kv_head if name in ("dk", "dv") else head)
                heads[at] = heads.get(at, 0) + results[name]
    return Expected(
        {name: jax.device_put(np.array([*heads.values()], np.float32)) for name, heads in found.items()},
        {name: tuple(np.array([*heads], np.int32).T) for name, heads in found.items()},
    )


# The oracle runs once, so tuning it would cost more than it saves.
_jit_untuned = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})


@_jit_untuned
def _one_head_of(qkv: list, tangents: list, dout: Rows | None, sample: int, head: int, kv_head: int) -> tuple:
    def take(arrays: list) -> list:
        return [x[sample, :, at] for x, at in zip(arrays, (head, kv_head, kv_head), strict=False)]

    return take(qkv), take(tangents), None if dout is None else dout[sample, :, head]


@_jit_untuned
def _by_stripes(qkv: list, tangents: list, dout: Array | None, seen: Visibility, scale: Any) -> dict:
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
            # The barrier keeps a rule out of the sums below, for the reason given in `pairs`.
            allowed = lax.optimization_barrier(seen.sees(at) & (queries < rows)[:, None])
            out, dq, dk, dv, _ = exact(q[:, at], k, v, cotangent[:, at], allowed, scale, xp=jnp)
            return (sums[0] + dk, sums[1] + dv), (out, dq)

        by_key, by_query = lax.scan(stripe, (jnp.zeros_like(k), jnp.zeros_like(v)), stripes)
        return *(x.reshape(-1, x.shape[-1])[:rows] for x in by_query), *(x[0, :, 0] for x in by_key)

    if tangents:
        out, tangent = jax.jvp(lambda *qkv: attend(*qkv)[0], widen(qkv), widen(tangents))
        return {"out": out, "tangent": tangent}
    return dict(zip(NAMES[: 1 if dout is None else 4], attend(*widen(qkv)), strict=False))


@_jit_untuned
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
