"""`RollingCache`: an attention sink and a sliding window of frames, with a frame count for each sample."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int32

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax import checks
from rtcwm_jax.backends import eight_bit
from rtcwm_jax.masks.base import brief
from rtcwm_jax.sharding.placement import sharded_as_cache, sharded_like
from rtcwm_jax.streaming.budget import Budget, KeyArray, Timing
from rtcwm_jax.streaming.calibration import uncalibrated
from rtcwm_jax.streaming.layer_cache import LayerCache, QuantizedCache, leaf_names, widened
from rtcwm_jax.streaming.ring import Ring, Samples, blank_rows, erase, unit_at, write
from rtcwm_jax.streaming.seen_frames import SeenFrames
from rtcwm_jax.streaming.timeline import TimelineRow

Sees = Callable[[Int32[Array, "batch new_frames 1"], Int32[Array, "batch 1 frames"]], Any]

_SAMPLES_DRAWN = 4
_STEPS_DRAWN = (1, 3)  # The picture shows steps of this many frames. The Wan family's chunks have three.


def _evaluate_sees(sees: Sees, q_frame: Array, k_frame: Array) -> Bool[Array, "#batch #new_frames #frames"]:
    if not callable(sees):
        raise TypeError(f"sees must be a function of (q_frame, k_frame), got {type(sees).__name__}")
    seen = checks.as_array("what sees returns", sees(q_frame, k_frame))
    if seen.dtype != bool:
        raise TypeError(f"sees must return booleans, got {seen.dtype}")
    full, shape = (*q_frame.shape[:2], k_frame.shape[2]), (1,) * (3 - seen.ndim) + seen.shape
    if len(shape) > 3 or any(size not in (1, whole) for size, whole in zip(shape, full, strict=True)):
        raise ValueError(
            f"what sees returns must broadcast to [batch, new frames, frames] = {full}, got {seen.shape}"
        )
    return seen.reshape(shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RollingCache(LayerCache):
    """One attention layer's KV cache for a stream of frames, as in Self-Forcing. Make one with `create`.

    It holds the first `sink` frames and the newest `window - sink` others. It is a frozen pytree whose
    shapes never change, so one compilation for each number of new frames serves a whole stream. Under
    `jit` with the cache donated, pushes write in place.

    Attributes:
        sink_k, sink_v: [batch, sink * frame_rows, kv heads, dim]. Frames not yet pushed mean nothing.
    """

    sink_k: Keys
    sink_v: Keys
    # The sink's frames are written here too, and masked, so that the unwritten places are always the tail.
    _recent: Ring

    _LEAF_NAMES = ("sink_k", "sink_v", "k", "v", "frames")
    _PINNED = ("sink_k", "sink_v")

    @classmethod
    def create(
        cls,
        batch: int,
        kv_heads: int,
        dim: int,
        dtype: DTypeLike,
        *,
        frame_rows: int,
        window: int,
        sink: int = 0,
        value_dim: int | None = None,
        sharding: NamedSharding | None = None,
        quantize: bool = False,
    ) -> "RollingCache":
        """Returns an empty cache.

        Args:
            batch, kv_heads, dim, dtype: those of the keys.
            frame_rows: the rows in one frame.
            window: how many frames a chunk sees, counting the sink and itself: `local_attn_size`.
            sink: how many of a stream's first frames stay for good.
            value_dim: the values' head dim, if it is not `dim`.
            sharding: the one that `attend` will get. The cache is sharded as that reads it.
            quantize: store keys and values in 8 bits, which is approximate and has no gradient.
        """
        if not jax.export.is_symbolic_dim(batch):
            batch = checks.static_int("batch", batch)
        kv_heads, dim = checks.static_int("kv_heads", kv_heads, 1), checks.static_int("dim", dim, 1)
        value_dim = dim if value_dim is None else checks.static_int("value_dim", value_dim, 1)
        frame_rows = checks.static_int("frame_rows", frame_rows, 1)
        window = checks.static_int("window", window, 1, checks.MAX_ROWS // frame_rows)
        if (sink := checks.static_int("sink", sink)) >= window:
            raise ValueError(f"sink={sink} leaves nothing of window={window}, which counts the sink too")
        if dtype is None or jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16, jnp.float32):
            raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
        if not isinstance(sharding, NamedSharding | None):
            raise TypeError(f"sharding must be a NamedSharding or None, got {type(sharding).__name__}")

        k, v = (
            sharded_as_cache(jnp.zeros((batch, 1, kv_heads, size), dtype), sharding)
            for size in (dim, value_dim)
        )
        frames = sharded_as_cache(jnp.zeros((batch, 1, 1, 1), jnp.int32), sharding).reshape(batch)
        calibration = uncalibrated(k) if checks.static_bool("quantize", quantize) else None
        like = eight_bit.quantize(k, v, calibration) if calibration else (k, v)
        recent = Ring.empty(like, frames, window - sink, frame_rows)
        sink_k, sink_v = (blank_rows(x, sink * frame_rows) for x in like)
        if calibration:
            return QuantizedRollingCache(recent, sink_k, sink_v, calibration)  # type: ignore[arg-type, call-arg]
        return RollingCache(sink_k, sink_v, recent)

    @property
    def frames(self) -> Int32[Array, " batch"]:
        """The frames pushed so far, which is the number of each sample's next one."""
        return self._recent.pushed

    @property
    def frame_rows(self) -> int:
        """The rows in one frame."""
        return self._recent.unit_rows

    @property
    def sink(self) -> int:
        """How many of a stream's first frames stay for good."""
        return self._pinned[0].shape[-3] // self.frame_rows

    @property
    def window(self) -> int:
        """How many frames it holds at most, the sink included."""
        return self.sink + self._recent.places

    def push(self, k: Keys, v: Keys, *, where: Bool[Array, " batch"] | None = None) -> "RollingCache":
        """Returns the cache with one or more finished frames added.

        Args:
            k, v: [batch, the rows of whole frames, kv heads, dim].
            where: the samples that take them; by default, all. The others wait: they stay as they are,
                whatever their k and v hold.
        """
        self._check_pair(k, v)
        where = None if where is None else self._samples(where)
        cache = self._ready_for(k, v, where)
        pair = cache._stored(k, v)
        recent = self._recent.push(*pair, "frame", where)
        sink = [
            write(held, new, self.frames, where, unit_rows=self.frame_rows, wraps=False)
            for held, new in zip(self._pinned, pair, strict=True)
        ]
        return cache._with(sink, _recent=recent)

    def _ready_for(self, k: Keys, v: Keys, where: Samples | None = None) -> "RollingCache":
        """Checks that k and v are whole frames, and calibrates the samples whose first frame they bring."""
        self._recent.count_units(k, "frame")
        is_first = self.frames == 0 if where is None else where & (self.frames == 0)
        return self._calibrated(is_first, k, v, frame_rows=self.frame_rows)

    def reset(self, where: Bool[Array, " batch"]) -> "RollingCache":
        """Returns the cache in which the samples in `where` are erased, and start a new stream."""
        where, ring = self._samples(where), self._recent
        samples = where[..., None, None, None]
        *sink, k, v = (erase(x, samples) for x in (*self._pinned, ring.k, ring.v))
        cache = self._with(
            sink, _recent=dataclasses.replace(ring, k=k, v=v, pushed=jnp.where(where, 0, ring.pushed))
        )
        return cache._with(_calibration=erase(self._calibration, samples)) if self._calibration else cache

    def _samples(self, where: Any) -> Samples:
        """Checks `where`, and returns it shaped and sharded like `frames`."""
        where = checks.as_array("where", where)
        if where.dtype != bool:
            raise TypeError(f"where must hold a boolean for each sample, got {where.dtype}")
        if where.shape not in ((), self.frames.shape[-1:], self.frames.shape):
            raise ValueError(f"where must be [batch] = [{self.frames.shape[-1]}], got shape {where.shape}")
        return sharded_like(jnp.broadcast_to(where, self.frames.shape), self.frames)

    def replace_sink(self, k: Keys, v: Keys) -> "RollingCache":
        """Returns the cache with other keys and values for its sink. Frames not yet pushed stay masked."""
        if not self.sink:
            raise ValueError("this cache has no sink: it was created with sink=0")
        self._check_pair(k, v)
        if k.shape[1] != self.sink * self.frame_rows:
            raise ValueError(
                f"k and v must be the sink's {self.sink} frames of {self.frame_rows} rows, "
                f"got {k.shape[1]} rows"
            )
        # These are copies, so that donating the cache never takes the caller's arrays.
        return self._with(self._stored(*(self._placed(jnp.copy(x)) for x in (k, v))))

    def attend(
        self, q: Queries, k: Keys, v: Keys, *, sees: Sees | None = None, budget: Budget = None, **options: Any
    ) -> Any:
        """Computes attention for the next frames, over the cache and their own k and v. Changes nothing.

        By default they are one chunk, as in `masks.block_causal`. They see each other, the sink, and as
        many of the newest frames as leave `window` in all.

        Args:
            q: [batch, rows, heads, dim].
            k, v: [batch, the rows of one or more frames, kv heads, dim].
            sees: `sees(q_frame, k_frame) -> bool` replaces that rule, over the frames held and the new
                ones. It gets each frame's number in its stream, as int32 [batch, new frames, 1] and
                [batch, 1, frames], and may close over traced values.
            budget: attends block-sparsely, for a model that was trained so. It is a share from 0 to 1, as in
                `select_blocks`, or `budget(scores, key_frames) -> keep`.
            **options: as for `attention`. `is_causal` applies among the new rows.
        """
        checks.check_array("q", q)
        self._check_pair(k, v)
        new = self._recent.count_units(k, "frame")
        if sees is not None and q.shape[1] != k.shape[1]:
            raise ValueError(f"with sees, q must have k's {k.shape[1]} rows, got {q.shape[1]}")
        _, seen = self._visibility(new, sees)

        def held(first: int, end: int) -> SeenFrames:
            written = jnp.minimum(self.frames, end - first)
            return SeenFrames(seen[..., first:end], written, q.shape[1], self.frame_rows)

        sink = [KeyArray(*self._pinned, held(0, self.sink), Timing(self.sink, 0))] if self.sink else []
        recent = self._recent.seen_through(held(self.sink, self.window))
        own = (
            None if sees is None else SeenFrames(seen[..., self.window :], None, q.shape[1], self.frame_rows)
        )
        arrays = *sink, recent, KeyArray(k, v, own, Timing(new, self.frames))
        q_runs = None if sees is None else seen.shape[1]
        return self._ready_for(k, v)._attend(q, arrays, budget, options, q_runs)

    def _visibility(
        self, new: int, sees: Sees | None = None
    ) -> tuple[Int32[Array, "batch 1 frames"], Bool[Array, "batch #new_frames frames"]]:
        """Returns the frame in each place of [sink | ring | new], or -1, and whether new frames see it."""
        sink, window, pushed = self.sink, self.window, self.frames[:, None, None]
        place = np.arange(window + new, dtype=np.int32)[None, None]
        in_ring = unit_at(place - sink, window - sink, pushed)
        frame = jnp.where(
            place < sink,
            jnp.where(place < pushed, place, -1),
            jnp.where(place < window, jnp.where(in_ring >= sink, in_ring, -1), pushed + (place - window)),
        )
        if sees is None:
            seen = (frame < sink) | (frame - pushed >= min(new - (window - sink), 0))
        else:  # `sees` may index with its arguments, so it gets no negative frame.
            q_frame = pushed + np.arange(new, dtype=np.int32)[None, :, None]
            seen = _evaluate_sees(sees, q_frame, jnp.maximum(frame, 0))
        return frame, (frame >= 0) & seen

    def _sizes(self) -> dict[str, int | str]:
        return {"frame_rows": self.frame_rows, "window": self.window, "sink": self.sink}

    def _timeline(self) -> list[TimelineRow]:
        views = {
            new: [np.asarray(x)[:_SAMPLES_DRAWN, 0] for x in self._visibility(new)] for new in _STEPS_DRAWN
        }
        rows = []
        for sample in range(min(len(self.frames), _SAMPLES_DRAWN)):
            for new, (frames, seen) in views.items():
                held, own = np.split(frames[sample], [self.window])
                shown = held[held >= 0], held[seen[sample, : self.window]], own
                name = f"sample {sample} of {len(self.frames)}, a step of {new}"
                rows.append(TimelineRow(name, *(sorted(x.tolist()) for x in shown)))
        return rows

    def _repr_html_(self) -> str | None:
        return self._timeline_html("frames") if np.ndim(self.frames) == 1 and np.size(self.frames) else None

    def __repr__(self) -> str:
        if not hasattr(
            getattr(self._pinned[0], "codes", self._pinned[0]), "shape"
        ):  # JAX may put placeholders in the leaves.
            return f"RollingCache(frames={self.frames})"
        return (
            f"RollingCache(frames={brief(self.frames)}; window={self.window}, sink={self.sink}, "
            f"frame_rows={self.frame_rows}{', quantize=True' * bool(self._calibration)})"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedRollingCache(QuantizedCache, RollingCache):
    """What `RollingCache.create(quantize=True)` returns."""

    sink_k: ClassVar = widened(0)  # type: ignore[misc]
    sink_v: ClassVar = widened(1)  # type: ignore[misc]

    _LEAF_NAMES = leaf_names("k", "v", "frames", "sink_k", "sink_v")  # type: ignore[assignment]
