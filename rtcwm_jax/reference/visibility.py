"""Masks for the reference: which groups of queries see which groups of keys."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from rtcwm_jax.geometry import RELEASED, Geometry

# The reference runs once, so autotuning it would cost more than it saves.
jit_untuned = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})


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
            sees = jit_untuned(Visibility.sees)
            return sum(int(np.count_nonzero(np.asarray(sees(self, stripe)))) for stripe in stripes)
        queries = np.bincount(self.query_group, minlength=self.allows.shape[0])
        keys = np.bincount(self.key_group, minlength=self.allows.shape[1])
        return int(queries @ (self.allows @ keys))

    def sees(self, queries: Any) -> Any:
        """Returns bool [queries, kv rows] for a NumPy or JAX vector of query indices."""
        allowed = self.allows[self.query_group[queries]][:, self.key_group]
        keys = np.arange(len(self.key_group), dtype=np.int32)
        return allowed if self.rule is None else allowed & self.rule(queries[:, None], keys[None])


def full_visibility(q_rows: int, kv_rows: int, rule: Callable | None = None) -> Visibility:
    """Every pair, or those that `rule(query, key)` allows."""
    groups = np.zeros(q_rows, np.int32), np.zeros(kv_rows, np.int32)
    return Visibility(*groups, np.ones((1, 1), bool), None if rule is None else jax.tree_util.Partial(rule))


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
