"""Float64 attention at sampled rows, cheap enough to check a result at the real size.

It shares the rule (`df_allows`, `span_runs`) with the library, and no mask class, table or kernel.

    expected = sample_attention(q, k, v, dout, visibility=span_visibility(3655, 1980, 340, 6))
    expected.errors([out, dq, dk, dv])  # {"out": 0.002, "dq": 0.002, ...}
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float64, Int

from rtcwm_jax.geometry import RELEASED, Geometry, df_allows, span_runs

NAMES = ("out", "dq", "dk", "dv")
# Attention in bfloat16 lands near 3e-3; one wrong row among the sampled ones gives about 1e-1.
BFLOAT16_TOLERANCE = 1e-2
_QUERIES_AT_ONCE = 256


class Visibility(NamedTuple):
    """Query i sees key j when `allows[query_group[i], key_group[j]]`."""

    query_group: Int[np.ndarray, " q_rows"]
    key_group: Int[np.ndarray, " kv_rows"]
    allows: Bool[np.ndarray, "query_groups key_groups"]

    def pairs(self) -> int:
        """The number of allowed (query, key) pairs."""
        queries = np.bincount(self.query_group, minlength=self.allows.shape[0])
        keys = np.bincount(self.key_group, minlength=self.allows.shape[1])
        return int(queries @ (self.allows @ keys))


def full_visibility(q_rows: int, kv_rows: int) -> Visibility:
    return Visibility(np.zeros(q_rows, np.int32), np.zeros(kv_rows, np.int32), np.ones((1, 1), bool))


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
    geometry: Geometry = RELEASED,
    capacity: int | None = None,
) -> Visibility:
    """What `df_mask` means for the same arguments."""
    runs, _ = span_runs(head_rows, duv_rows, audio_rows, n_chunks, first_chunk, geometry=geometry)
    kinds = [(role, chunk) for _, _, role, chunk in runs]
    allows = [[df_allows(*q, *k, static_sees_first, geometry=geometry) for k in kinds] for q in kinds]
    return run_visibility([end - start for start, end, _, _ in runs], np.array(allows, bool), capacity)


@dataclass(frozen=True)
class Expected:
    """True values of out (then dq, dk, dv) and the (sample, row, head) indices where they stand."""

    values: Sequence[Float64[np.ndarray, "sampled_heads sampled_rows dim"]]
    indices: Sequence[tuple[np.ndarray, ...]]

    def take(self, arrays: Sequence[Float[Array, "batch rows heads dim"]]) -> list[np.ndarray]:
        """The sampled entries of `[out]` or `[out, dq, dk, dv]`, shaped like `values`."""
        if len(arrays) not in (1, len(self.values)):
            raise ValueError(f"arrays must be out alone or {NAMES[: len(self.values)]}, got {len(arrays)}")
        taken = _gather(list(arrays), list(self.indices[: len(arrays)]))
        return [np.asarray(entries).astype(np.float64) for entries in taken]

    def errors(self, arrays: Sequence[Float[Array, "batch rows heads dim"]]) -> dict[str, float]:
        """|got - true| / |true| in the worst sampled head of each array; NaN if an entry is NaN."""
        errors = {}
        for name, got, true in zip(NAMES, self.take(arrays), self.values, strict=False):
            size = np.linalg.norm(true, axis=(1, 2))
            errors[name] = float(np.max(np.linalg.norm(got - true, axis=(1, 2)) / np.where(size, size, 1)))
        return errors


def sample_attention(
    q: Float[Array, "batch q_rows heads dim"],
    k: Float[Array, "batch kv_rows kv_heads dim"],
    v: Float[Array, "batch kv_rows kv_heads dim"],
    dout: Float[Array, "batch q_rows heads dim"] | None = None,
    *,
    visibility: Visibility | Callable[[int, int], Visibility],
    scale: float | None = None,
    heads: int = 2,
    rows: int = 128,
) -> Expected:
    """Attention, and with `dout` its gradients, at `rows` rows of `heads` kv heads of every sample.

    `visibility` may be a function of (sample, query head). Up to half the rows lie where groups begin and
    end. Rows that see nothing and keys that nothing sees may hold NaN.
    """
    visibility_of = visibility if callable(visibility) else lambda _sample, _head: visibility
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    sharing = q.shape[2] // k.shape[2]
    random = np.random.default_rng(0)
    found: dict[str, list[tuple[np.ndarray, int, np.ndarray, int]]] = {name: [] for name in NAMES}
    for sample in range(q.shape[0]):
        for kv_head in np.unique(np.linspace(k.shape[2] - 1, 0, heads).astype(int)).tolist():
            key_rows = _choose_rows(visibility_of(sample, kv_head * sharing).key_group, rows, random)
            key_gradients = []
            for head in range(kv_head * sharing, (kv_head + 1) * sharing):
                seen = visibility_of(sample, head)
                query_rows = _choose_rows(seen.query_group, rows, random)
                arrays = _gather([q, k, v, dout], [(sample, at) for at in (head, kv_head, kv_head, head)])
                results = _in_float64(arrays, seen, scale, query_rows, key_rows)
                for name, value in zip(NAMES[:2], results, strict=False):
                    found[name].append((value, sample, query_rows, head))
                key_gradients.append(results[2:])
            for name, value in zip(NAMES[2:], np.sum(key_gradients, axis=0), strict=False):
                found[name].append((value, sample, key_rows, kv_head))
    columns = [[np.array(column) for column in zip(*each, strict=True)] for each in found.values() if each]
    return Expected(
        values=[values for values, *_ in columns],
        indices=[(sample[:, None], row, head[:, None]) for _, sample, row, head in columns],
    )


def _choose_rows(group: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    starts = np.flatnonzero(np.diff(group)) + 1
    edges = random.permutation(np.concatenate([starts - 1, starts]))[: count // 2]
    candidates = np.concatenate([[0, len(group) - 1], edges, random.permutation(len(group))[: 2 * count]])
    return np.array(list(dict.fromkeys(candidates.tolist()))[:count], np.int32)


# The oracle runs once, so tuning it would cost more than it saves.
_jit_untuned = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})


@_jit_untuned
def _gather(arrays: list, indices: list) -> list:
    """Entries at (sample, rows, head), or every row at (sample, head)."""
    return [
        None if array is None else array[at] if len(at) == 3 else array[at[0], :, at[1]]
        for array, at in zip(arrays, indices, strict=True)
    ]


def _in_float64(arrays: list, *arguments: object) -> list[np.ndarray]:
    if arrays[0].device.platform == "tpu":  # A TPU has no float64.
        arrays = jax.device_put(arrays, jax.devices("cpu")[0])
    with jax.enable_x64(True):
        return jax.device_get(_one_head(*arrays, *arguments))


@_jit_untuned
def _one_head(
    q: Float[Array, "q_rows dim"],
    k: Float[Array, "kv_rows dim"],
    v: Float[Array, "kv_rows dim"],
    dout: Float[Array, "q_rows dim"] | None,
    seen: Visibility,
    scale: float,
    query_rows: Int[Array, " sampled_rows"],
    key_rows: Int[Array, " sampled_keys"],
) -> list[Array]:
    def visible(queries: Array, keys: Array) -> Array:
        return seen.allows[seen.query_group[queries]][:, seen.key_group[keys]]

    def widen(array: Array, used: Array) -> Array:
        return jnp.where(used[:, None], array.astype(jnp.float64), 0)

    sees, is_seen = seen.allows.any(1)[seen.query_group], seen.allows.any(0)[seen.key_group]
    q, k, v = widen(q, sees) * scale, widen(k, is_seen), widen(v, is_seen)
    every_query, every_key = jnp.arange(len(q)), jnp.arange(len(k))

    def softmax(queries: Array) -> tuple[Array, Array]:
        allowed = visible(queries, every_key)
        logits = jnp.where(allowed, q[queries] @ k.T, -jnp.inf)
        lse = jax.nn.logsumexp(logits, axis=1, keepdims=True)
        return jnp.where(allowed, jnp.exp(logits - lse), 0), lse

    weights, _ = softmax(query_rows)
    out = weights @ v
    if dout is None:
        return [out]
    cotangent = widen(dout, sees)
    sampled = cotangent[query_rows]
    dq = (weights * (sampled @ v.T - (sampled * out).sum(1, keepdims=True))) @ k * scale

    # The gradient of one key needs the normaliser and the output of every query.
    def statistics(queries: Array) -> tuple[Array, Array]:
        weights, lse = softmax(queries)
        return lse, (weights @ v * cotangent[queries]).sum(1, keepdims=True)

    blocks = jnp.resize(every_query, (-(-len(q) // _QUERIES_AT_ONCE), _QUERIES_AT_ONCE))
    lse, delta = (column.reshape(-1, 1)[: len(q)] for column in lax.map(statistics, blocks))
    weights = jnp.where(visible(every_query, key_rows), jnp.exp(q @ k[key_rows].T - lse), 0)
    return [out, dq, (weights * (cotangent @ v[key_rows].T - delta)).T @ q, weights.T @ cotangent]
