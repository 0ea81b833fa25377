"""`SpanAttention`: one set of weights that trains on a span and streams chunk by chunk."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax import checks
from rtcwm_jax.dispatch.attention import attention
from rtcwm_jax.dispatch.move_arrays import as_cache, explicit_sharding
from rtcwm_jax.geometry import DUV, VIDEO, check_chunk_role
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.nn.rope import AXES, Angles, Rope, rotated, widened
from rtcwm_jax.span.packing import close_gap, part_sizes, split_parts
from rtcwm_jax.streaming.kv_cache import KVCache

_NORM_EPSILON = 1e-5

Activations = Float[Array, "batch rows features"]
Positions = Float32[Array, "#batch rows 3"]


@jax.checkpoint  # the backward pass rereads qkv, rather than keeping float32 copies of q and k
def _heads(
    qkv: Float[Array, "batch rows 3 heads dim"], gains: tuple[Array, Array], cos: Angles, sin: Angles
) -> tuple[Queries, Keys, Keys]:
    """q and k, normalised and rotated in float32 and rounded once, and v."""

    def finish(x: Array, gain: Array) -> Array:
        pieces, weights = (widened(array, cos.shape[-1]) for array in (x, gain[None, None, None]))
        squares = sum(jnp.square(piece).sum(-1, keepdims=True) for piece in pieces)
        scale = lax.rsqrt(squares / x.shape[-1] + _NORM_EPSILON)
        return rotated([p * scale * w for p, w in zip(pieces, weights, strict=True)], cos, sin, x.dtype)

    q, k, v = jnp.unstack(qkv, axis=2)
    return finish(q, gains[0]), finish(k, gains[1]), v


def _without_padding(x: Float[Array, "batch rows features"], mask: Any) -> Array:
    real = layout_of(mask).real_rows() if isinstance(mask, Mask) else None
    if real is None:
        return x
    return jnp.where((jnp.arange(x.shape[1])[None] < real[0][:, None])[..., None], x, 0)


class SpanAttention(nnx.Module):
    """Self-attention as in the released model: fused qkv, RMSNorm on q and k, 3-axis RoPE, and no biases.

    Args:
        features: the width of the input and the output.
        heads, head_dim: the attention heads.
        rope_dims: how many channels of a head rotate, a multiple of 6. By default three quarters.
        rope_frequencies: `rope_dims / 6` radians per unit of position, used by each axis. By default they
            fall geometrically from 1, with base 10,000.
        chunk_time: how far time moves from one chunk to the next in `step`. By default the cache's
            `chunk_frames`, which suits `pack_span`'s positions.
        dtype: what the layer computes in. By default the promotion of the input and the parameters.
        param_dtype: what it stores.
        backend, sharding, reproducible: passed to `attention`.
        rngs: for the initial weights.
    """

    # Version 1: qkv.kernel [features, 3, heads, head_dim], q_gain and k_gain [head_dim], and
    # out.kernel [heads, head_dim, features]. A parameter whose meaning changes must change its name.
    CHECKPOINT_VERSION = 1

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
        backend: str = "auto",
        sharding: NamedSharding | None = None,
        reproducible: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = checks.static_int("features", features, 1)
        self.heads = checks.static_int("heads", heads, 1)
        self.head_dim = checks.static_int("head_dim", head_dim, 1)
        self.rope = nnx.static(Rope.checked(self.head_dim, rope_dims, rope_frequencies))
        if chunk_time is not None and not (
            isinstance(chunk_time, numbers.Real) and math.isfinite(chunk_time)
        ):
            raise ValueError(f"chunk_time must be a finite number or None, got {chunk_time!r}")
        self.chunk_time = None if chunk_time is None else float(chunk_time)
        self.backend, self.sharding, self.reproducible = backend, sharding, reproducible

        common: dict[str, Any] = {"use_bias": False, "dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        per_row = (self.heads, self.head_dim)
        self.qkv = nnx.LinearGeneral(self.features, (3, *per_row), **common)
        self.q_gain = nnx.Param(jnp.ones(self.head_dim, param_dtype))
        self.k_gain = nnx.Param(jnp.ones(self.head_dim, param_dtype))
        self.out = nnx.LinearGeneral(per_row, self.features, axis=(-2, -1), **common)

    def __call__(self, x: Activations, mask: Any, positions: Positions) -> Activations:
        """Attention over a whole span. Padding rows may hold anything, and give zeros.

        Args:
            x: [batch, rows, features].
            mask: anything that `attention` takes.
            positions: [batch or 1, rows, 3]: each row's time, height and width.
        """
        return self._span(x, mask, positions)[0]

    def prefill(self, x: Activations, mask: Any, positions: Positions) -> tuple[Activations, KVCache]:
        """The same output as a call, and a cache from which `step` goes on.

        The cache holds the static rows, the span's video chunks, and as many proxy chunks. `mask` comes from
        `pack_span`, or is a `df_mask` without a capacity, and has at most `span_chunks` video chunks.
        """
        room, head_rows = part_sizes(mask)
        geometry = mask.geometry
        n_chunks = room.video // geometry.chunk_rows
        if n_chunks > geometry.span_chunks:
            raise ValueError(f"prefill takes at most {geometry.span_chunks} video chunks, got {n_chunks}")
        if head_rows is None and mask.first_chunk:
            raise ValueError(f"prefill starts a stream, so first_chunk must be 0, got {mask.first_chunk}")

        y, *pair = self._span(x, mask, positions)
        pair = [as_cache(array, self.sharding) for array in pair]
        k, v = (split_parts(array, mask) for array in pair)
        static = [close_gap(jnp.concatenate([p.head, p.audio], 1), room.head, head_rows) for p in (k, v)]
        static_rows: Any = room.head + room.audio
        if not static_rows:  # an array needs a row, even one that is padding
            static = [array[:, :1] for array in pair]
        if head_rows is not None:
            static_rows = jnp.where(head_rows < 0, -1, head_rows + room.audio)
        proxy_rows = room.duv // geometry.span_chunks
        cache = KVCache.create(
            *static, proxy_chunk_rows=proxy_rows, static_rows=static_rows, geometry=geometry
        )
        if n_chunks and proxy_rows:
            cache = cache.push_proxy(k.duv[:, : n_chunks * proxy_rows], v.duv[:, : n_chunks * proxy_rows])
        return y, cache.push_video(k.video, v.video) if n_chunks else cache

    def step(
        self, x: Activations, cache: KVCache, positions: Positions, *, role: int = VIDEO
    ) -> tuple[Activations, tuple[Keys, Keys]]:
        """The next video or proxy chunk's output, and the `(k, v)` to push if it is final.

        Args:
            x: [batch, the rows of one chunk, features].
            cache: from `prefill`. It is only read.
            positions: those of chunk 0, whichever chunk this is: see `chunk_positions` on `pack_span`'s
                result. The layer adds the chunk's time, counted from the first chunk of its window.
            role: `VIDEO` or `DUV`.
        """
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache must be a KVCache, got {type(cache).__name__}")
        check_chunk_role(role)
        self._check(x, positions)
        chunk = cache.proxy_chunk if role == DUV else cache.chunk
        chunk_time = cache.geometry.chunk_frames if self.chunk_time is None else self.chunk_time
        q, k, v = self._project(x, self._angles(positions) + self.rope.delay(chunk, chunk_time))

        # Scores depend on differences of time alone. So chunks keep their absolute time, and the static keys
        # move up to the window's start: always from the stored ones, so that no rounding builds up.
        moved = self.rope.delay(jnp.maximum(chunk - (cache.geometry.span_chunks - 1), 0), chunk_time)
        pieces = widened(cache.static_k, moved.shape[-1])
        static_k = rotated(pieces, jnp.cos(moved), jnp.sin(moved), cache.static_k.dtype)
        cache = dataclasses.replace(cache, static_k=static_k)
        out = cache.attend(q, k, v, role=role, **self._options)
        return self.out(out, out_sharding=explicit_sharding(x)), (k, v)

    def load_torch(self, state_dict: Mapping[str, Any], prefix: str = "") -> None:
        """Takes the weights of a torch layer, as `parity.load` reads them. On an error nothing changes.

        The keys after `prefix` must be exactly `qkv_proj.weight` (the rows of q, then k, then v),
        `q_norm.weight`, `k_norm.weight` and `out_proj.weight`. Keys without the prefix are ignored.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must map names to arrays, got {type(state_dict).__name__}")
        inner = self.heads * self.head_dim
        targets = {
            f"{prefix}qkv_proj.weight": (self.qkv.kernel, (3 * inner, self.features)),
            f"{prefix}q_norm.weight": (self.q_gain, (self.head_dim,)),
            f"{prefix}k_norm.weight": (self.k_gain, (self.head_dim,)),
            f"{prefix}out_proj.weight": (self.out.kernel, (self.features, inner)),
        }
        found = {key for key in state_dict if str(key).startswith(prefix)}
        if found != set(targets):
            missing, unused = sorted(set(targets) - found), sorted(map(str, found - set(targets)))
            raise ValueError(
                f"state_dict must hold one layer's weights under prefix={prefix!r}; it lacks {missing}, "
                f"and has {len(unused)} keys there that the layer has no place for: {unused[:8]}"
            )
        weights = {key: np.asarray(state_dict[key]) for key in targets}
        for key, (_, shape) in targets.items():
            weight = weights[key]
            if weight.dtype not in (jnp.bfloat16, np.float16, np.float32, np.float64):
                raise TypeError(f"{key} must hold floats of 16 bits or more, got {weight.dtype}")
            if weight.shape != shape:
                raise ValueError(f"{key} must have shape {shape}, got {weight.shape}")
        for key, (parameter, _) in targets.items():
            old = parameter.get_value()
            new = weights[key].T.reshape(old.shape).astype(old.dtype)
            placed = old.sharding if getattr(old, "committed", True) else None
            parameter.set_value(jax.device_put(new, placed))

    @property
    def _options(self) -> dict[str, Any]:
        return {"backend": self.backend, "sharding": self.sharding, "reproducible": self.reproducible}

    def _check(self, x: Activations, positions: Positions) -> None:
        checks.require_array("x", x)
        checks.require_array("positions", positions)
        if np.ndim(x) != 3 or x.shape[2] != self.features:
            raise ValueError(f"x must be [batch, rows, {self.features}], got shape {np.shape(x)}")
        batch, rows, _ = x.shape
        if np.shape(positions) not in ((1, rows, AXES), (batch, rows, AXES)):
            raise ValueError(
                f"positions must be [{batch} or 1, {rows}, {AXES}], got shape {np.shape(positions)}"
            )
        if positions.dtype in (jnp.bfloat16, jnp.float16):
            raise TypeError(f"positions must be float32, got {positions.dtype}, which merges nearby rows")

    def _angles(self, positions: Positions) -> Angles:
        return self.rope.angles(jnp.asarray(positions, jnp.float32))

    def _project(self, x: Activations, angles: Angles) -> tuple[Queries, Keys, Keys]:
        return _heads(self.qkv(x), (self.q_gain[...], self.k_gain[...]), jnp.cos(angles), jnp.sin(angles))

    def _span(self, x: Activations, mask: Any, positions: Positions) -> tuple[Activations, Keys, Keys]:
        self._check(x, positions)
        if isinstance(mask, Mask) and (mask.shape[2] != x.shape[1] or mask.shape[0] not in (1, len(x))):
            raise ValueError(
                f"mask is for a batch of {mask.shape[0]} with {mask.shape[2]} rows, but x has shape {x.shape}"
            )
        q, k, v = self._project(_without_padding(x, mask), self._angles(_without_padding(positions, mask)))
        y = self.out(attention(q, k, v, mask, **self._options), out_sharding=explicit_sharding(x))
        # The rows are zero already; this keeps their cotangents from the projection's gradient.
        return _without_padding(y, mask), k, v
