"""`SpanAttention`: one set of weights that trains on a span and streams chunk by chunk."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax import checks
from rtcwm_jax.checkpoints import diffusers_names
from rtcwm_jax.core.attention import attend_segments
from rtcwm_jax.geometry import DUV, VIDEO, Geometry, check_chunk_role, check_positions_chosen
from rtcwm_jax.masks.block_causal import block_causal
from rtcwm_jax.nn.layer import AXES, DEFAULT_INIT, Activations, AttentionLayer, Positions
from rtcwm_jax.nn.rope import Rope
from rtcwm_jax.sharding.placement import sharded_as_cache
from rtcwm_jax.span.parts import close_gap, given_proxy_chunks, part_sizes, split_parts
from rtcwm_jax.span.positions import chunk_duration, starts_later_chunk
from rtcwm_jax.streaming.budget import Budget
from rtcwm_jax.streaming.first_keys import FirstKeys
from rtcwm_jax.streaming.kv_cache import KVCache

_LATER_CHUNK = (
    "step adds the chunk's time itself, so pass span.chunk_positions(), or set chunk_time= for positions of "
    "your own. They must start at the time of chunk 0"
)


def _checked_rope(head_dim: int, rope_dims: int | None, frequencies: Sequence[float] | None) -> Rope:
    multiple = 2 * AXES
    if rope_dims is None:
        rope_dims = head_dim * 3 // 4 // multiple * multiple
    count, leftover = divmod(checks.static_int("rope_dims", rope_dims, 0, head_dim), multiple)
    if leftover:
        raise ValueError(
            f"rope_dims must be a multiple of {multiple}, for pairs on three axes, got {rope_dims}"
        )
    if frequencies is None:
        return Rope((count,) * AXES)
    values = np.asarray(frequencies, np.float64)
    if values.shape != (count,) or not np.isfinite(values).all():
        raise ValueError(
            f"rope_frequencies must be rope_dims / {multiple} = {count} finite numbers, got {values}"
        )
    return Rope((count,) * AXES, frequencies=[values.tolist()] * AXES)


def _check_cache(cache: Any) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, got {type(cache).__name__}")


class SpanAttention(AttentionLayer):
    """Self-attention as in the released model: fused qkv, RMSNorm on q and k, 3-axis RoPE, and no biases.

    Its torch keys are `qkv_proj.weight` (the rows of q, then k, then v), `q_norm.weight`, `k_norm.weight`
    and `out_proj.weight`.

    Args:
        features: the width of the input and the output.
        heads, head_dim: the attention heads.
        rope_dims: how many channels of a head rotate, a multiple of 6. By default three quarters.
        rope_frequencies: `rope_dims / 6` radians per unit of position, used by each axis. By default they
            fall geometrically from 1, with base 10,000.
        chunk_time: how far time moves from one chunk to the next in `step`. By default as far as it does
            in `pack_span`'s positions for the cache's geometry. Set it for positions of your own.
        dtype: what the layer computes in. By default the promotion of the input and the parameters.
        param_dtype: what it stores.
        kernel_init: for the projections' weights.
        backend, sharding, reproducible, soft_cap: passed to `attention`.
        precision: for the projections, and for `attention`.
        sinks: [heads], the first values of learned sinks. They are the parameter and torch key `sinks`.
        rngs: for the initial weights.
    """

    # Version 1: qkv.kernel [features, 3, heads, head_dim], q_gain and k_gain [head_dim], and
    # out.kernel [heads, head_dim, features]. A parameter whose meaning changes must change its name.
    CHECKPOINT_VERSION = 1

    _NORM_EPSILON = 1e-5
    TORCH_NAMES: ClassVar = {
        "qkv_proj": "qkv",
        "out_proj": "out",
        "q_norm.weight": "q_gain",
        "k_norm.weight": "k_gain",
        "sinks": "sinks",
    }
    DIFFUSERS_NAMES = diffusers_names.H3

    def __init__(
        self,
        features: int,
        heads: int,
        head_dim: int,
        *,
        rope_dims: int | None = None,
        rope_frequencies: Sequence[float] | None = None,
        chunk_time: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        backend: str = "auto",
        sharding: NamedSharding | None = None,
        reproducible: bool = False,
        precision: Any = None,
        soft_cap: float | None = None,
        sinks: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        features = checks.static_int("features", features, 1)
        self.heads = checks.static_int("heads", heads, 1)
        self.head_dim = checks.static_int("head_dim", head_dim, 1)
        rope = _checked_rope(self.head_dim, rope_dims, rope_frequencies)
        super().__init__(features, rope, backend, sharding, reproducible, precision, soft_cap)
        self._add_sinks(sinks, self.heads, param_dtype)
        self.chunk_time = None if chunk_time is None else checks.finite("chunk_time", chunk_time)

        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "kernel_init": kernel_init}
        common["precision"] = precision
        per_row = (self.heads, self.head_dim)
        self.qkv = nnx.LinearGeneral(features, (3, *per_row), use_bias=False, **common, rngs=rngs)
        self.q_gain = nnx.Param(jnp.ones(self.head_dim, param_dtype))
        self.k_gain = nnx.Param(jnp.ones(self.head_dim, param_dtype))
        self.out = nnx.LinearGeneral(per_row, features, axis=(-2, -1), use_bias=False, **common, rngs=rngs)

    def prefill(
        self, x: Activations, mask: Any, positions: Positions, *, quantize: bool = False
    ) -> tuple[Activations, KVCache]:
        """Returns the same output as a call, and a cache from which `step` continues.

        The cache holds the static rows, the span's video chunks, and as many proxy chunks. `mask` comes from
        `pack_span`, or is a `df_mask` without a capacity, and has at most `span_chunks` video chunks.
        `quantize` is as for `KVCache.create`.
        """
        capacities, prompt_rows = part_sizes(mask)
        geometry = mask.geometry
        n_chunks = capacities.video // geometry.chunk_rows
        if n_chunks > geometry.span_chunks:
            raise ValueError(f"prefill takes at most {geometry.span_chunks} video chunks, got {n_chunks}")
        if prompt_rows is None and mask.first_chunk:
            raise ValueError(f"prefill starts a stream, so first_chunk must be 0, got {mask.first_chunk}")
        if self.chunk_time is None:
            check_positions_chosen(geometry, capacities.audio)

        y, static, static_rows, (k, v) = self._attend_and_split(x, mask, positions)
        proxy_rows = capacities.proxy // geometry.span_chunks
        cache = KVCache.create(
            *static,
            proxy_chunk_rows=proxy_rows,
            static_rows=static_rows,
            geometry=geometry,
            quantize=quantize,
        )
        if n_chunks and proxy_rows:
            cache = cache.push_proxy(k.proxy[:, : n_chunks * proxy_rows], v.proxy[:, : n_chunks * proxy_rows])
        return y, cache.push_video(k.video, v.video) if n_chunks else cache

    def refresh(
        self, x: Activations, mask: Any, positions: Positions, cache: KVCache
    ) -> tuple[Activations, KVCache]:
        """Runs the conditions of the next chunk's window anew, and replaces their keys. The video stays.

        Calling this before each chunk from `span_chunks` on, in place of that chunk's proxy step, is the
        original's `kv_reuse`.

        Args:
            x, mask, positions: from a `pack_span` with no video and `static_sees_first=False`. Its proxy
                starts at the window's first chunk, and reaches at least to the next chunk.
            cache: from `prefill`.
        """
        _check_cache(cache)
        capacities, _ = part_sizes(mask)
        if mask.geometry != cache.geometry:
            raise ValueError(f"mask must have the cache's {cache.geometry}, got {mask.geometry}")
        if capacities.video:
            raise ValueError(f"refresh takes the conditions alone, got {capacities.video} rows of video")
        sees_first = mask._span.static_sees_first != 0
        if not checks.is_traced(sees_first) and np.any(sees_first):
            raise ValueError("refresh takes a span that was packed with static_sees_first=False")

        y, (static_k, static_v), static_rows, (k, v) = self._attend_and_split(x, mask, positions)
        cache = cache.replace_static(static_k, static_v, jnp.where(sees_first, -1, static_rows))
        return y, self._with_window_proxy(cache, k.proxy, v.proxy, given_proxy_chunks(mask))

    def step(
        self,
        x: Activations,
        cache: KVCache,
        positions: Positions,
        *,
        role: int = VIDEO,
        budget: Budget = None,
    ) -> tuple[Activations, tuple[Keys, Keys]]:
        """Returns the next video or proxy chunk's output, and the `(k, v)` to push if it is final.

        Args:
            x: [batch, the rows of one chunk, features].
            cache: from `prefill`. It is only read.
            positions: those of chunk 0, whichever chunk this is: see `chunk_positions` on `pack_span`'s
                result. The layer adds the chunk's time, counted from the first chunk of its window.
                A later chunk's positions from `pack_span` raise, or give NaN under `jit`.
            role: `VIDEO` or `DUV`.
            budget: as for `KVCache.attend`.
        """
        _check_cache(cache)
        check_chunk_role(role)
        self._check(x, positions)
        x, cache = cache._read_after(x)
        chunk = cache.proxy_chunk if role == DUV else cache.chunk
        chunk_time = self._chunk_time(cache.geometry)
        angles = self.rope._angles(positions) + self.rope._time_angles(chunk, chunk_time)
        if self.chunk_time is None:  # Positions of the caller's own may start at any time.
            time = positions[..., 0].min(1).astype(np.float32)
            is_later = starts_later_chunk(time, role, cache.geometry)
            checks.refuse_known(is_later, _LATER_CHUNK, time)
            angles = jnp.where(is_later[:, None, None], np.nan, angles)
        q, k, v = self._rotated_qkv(x, angles)

        # Scores depend on differences of time alone. So chunks keep their absolute time, and the static keys
        # are rotated to the window's start, always from the stored ones so that no rounding error builds up.
        shift = self.rope._time_angles(cache._window_start(role), chunk_time)
        cache = cache._with_pinned_keys(self.rope._rotate(cache.static_k, shift))
        return self._output(cache.attend(q, k, v, role=role, budget=budget, **self._options), x), (k, v)

    def _refresh_proxy(
        self, x: Activations, cache: KVCache, positions: Positions
    ) -> tuple[Activations, KVCache]:
        """Does `refresh`'s work for a whole window's proxy alone, on the static rows that the cache holds."""
        rows, chunks = x.shape[1], cache.geometry.span_chunks
        x, cache = cache._read_after(x)
        q, k, v = self._rotated_qkv(x, self.rope._angles(positions))
        static = cache.static_k, cache.static_v, FirstKeys(cache.static_rows, rows, cache.static_k.shape[1])
        out = attend_segments(
            q, (static, (k, v, block_causal(rows // chunks, [1] * chunks))), **self._options
        )
        return self._output(out, x), self._with_window_proxy(cache, k, v, chunks)

    def _with_window_proxy(self, cache: KVCache, k: Keys, v: Keys, chunks: int) -> KVCache:
        # The window's positions start at time 0, and chunks are stored at their time in the stream.
        shift = self.rope._time_angles(cache._window_start(), self._chunk_time(cache.geometry))
        return cache._with_window_proxy(self.rope._rotate(k, shift), v, chunks)

    def _qkv(self, x: Activations) -> tuple[Queries, Keys, Keys]:
        q, k, v = jnp.unstack(self.linear("qkv", x), axis=2)
        return q, k, v

    def _chunk_time(self, geometry: Geometry) -> float:
        own = chunk_duration(geometry)
        if geometry.positions == "frames":
            return own if self.chunk_time is None else self.chunk_time
        if self.chunk_time is not None and not math.isclose(self.chunk_time, own, rel_tol=1e-6):
            raise ValueError(
                f"chunk_time={self.chunk_time} conflicts with positions={geometry.positions!r}, "
                f"in which a chunk lasts {own}; leave it out"
            )
        return own

    def _attend_and_split(
        self, x: Activations, mask: Any, positions: Positions
    ) -> tuple[Activations, Any, Any, Any]:
        """Returns a span's output, its static rows' (k, v) and real length, and each part's (k, v)."""
        self._chunk_time(mask.geometry)  # This raises on a conflict before a stream starts.
        capacities, prompt_rows = part_sizes(mask)
        y, *pair = self._attend_sequence(x, mask, positions)
        parts = [split_parts(sharded_as_cache(array, self.sharding), mask) for array in pair]
        static = [
            close_gap(jnp.concatenate([p.prompt, p.audio], 1), capacities.prompt, prompt_rows) for p in parts
        ]
        static_rows: Any = capacities.prompt + capacities.audio
        if prompt_rows is not None:
            static_rows = jnp.where(prompt_rows < 0, -1, prompt_rows + capacities.audio)
        return y, static, static_rows, parts
