"""`KVCache`: the keys and values that a stream still needs, in ring buffers read in place."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax import checks
from rtcwm_jax.backends import eight_bit
from rtcwm_jax.backends.eight_bit import Calibration, Stored
from rtcwm_jax.checks import check_array
from rtcwm_jax.geometry import DUV, RELEASED, ROLE_NAMES, VIDEO, Geometry, check_chunk_role, check_geometry
from rtcwm_jax.masks.base import Mask, brief
from rtcwm_jax.masks.run_mask import run_mask
from rtcwm_jax.masks.tables.layout import prevent_folding
from rtcwm_jax.sharding.placement import sharded_like, with_unsharded_rows
from rtcwm_jax.streaming.budget import Budget, KeyArray, Timing
from rtcwm_jax.streaming.calibration import calibrate, uncalibrated
from rtcwm_jax.streaming.first_keys import FirstKeys
from rtcwm_jax.streaming.layer_cache import LayerCache, QuantizedCache, leaf_names, widened
from rtcwm_jax.streaming.ring import Ring, check_pair, erase
from rtcwm_jax.streaming.timeline import TimelineRow

ChunkCount = Int32[Array, ""]


def _with_rows(x: Keys, rows: int) -> Keys:
    """Copies `x` into a new buffer of `rows`, so that donating a cache never takes the caller's array."""
    return jnp.pad(with_unsharded_rows(x), [(0, 0), (0, rows - x.shape[1]), (0, 0), (0, 0)])


def _checked_static_rows(static_rows: Any, k: Keys) -> Int32[Array, " batch"]:
    batch, rows = k.shape[:2]
    leaf = checks.int_leaf("static_rows", rows if static_rows is None else static_rows, 0, highest=rows)
    if leaf.shape[0] not in (1, batch):
        raise ValueError(f"static_rows must be one integer or [batch] = [{batch}], got {len(leaf)} values")
    # A traced length beyond k's rows but within the cache's capacity would otherwise look valid.
    return jnp.broadcast_to(jnp.where(leaf <= rows, leaf, -1), (batch,))


def _quantized_static(
    k: Keys, v: Keys, static_rows: Int32[Array, " batch"], calibration: Calibration
) -> list[Stored]:
    padding = np.arange(k.shape[1], dtype=np.int32)[None] >= static_rows[:, None]
    return [erase(x, padding[..., None, None]) for x in eight_bit.quantize(k, v, calibration)]


def _first_places(ring: Ring, q_rows: int, places: ChunkCount) -> Mask:
    return FirstKeys(jnp.minimum(places, ring.places) * ring.unit_rows, q_rows, ring.k.shape[1])


def _all_but_next_place(ring: Ring, q_rows: int) -> Mask:
    """Returns a mask of every written place except the one that the next push overwrites."""
    place = np.arange(ring.places, dtype=np.int32)
    lengths = jnp.where(place < ring.pushed, np.int32(ring.unit_rows), 0)
    allows = place != ring.pushed % ring.places
    return run_mask([q_rows], allows[None], kv_lengths=lengths, kv_capacity=ring.k.shape[1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache(LayerCache):
    """One attention layer's KV cache for a stream of chunks. Make one with `create`.

    Video chunk c sees what the last chunk sees in the span that ends at c: the static rows, and the proxy
    and video chunks from c - span_chunks + 1 to c. The cache is a frozen pytree whose shapes never
    change, so one compilation serves every chunk. Under `jit` with the cache donated, pushes write in place.

    Attributes:
        static_k, static_v: [batch, static capacity, kv heads, dim].
        static_rows: int32 [batch]: how many of those rows are real.
        geometry: the model's sizes.
    """

    static_k: Keys
    static_v: Keys
    static_rows: Int32[Array, " batch"]
    _proxy: Ring
    _video: Ring
    geometry: Geometry = dataclasses.field(metadata={"static": True})

    _LEAF_NAMES = (
        *("static_k", "static_v", "static_rows"),
        *("proxy_k", "proxy_v", "proxy_chunk"),
        *("video_k", "video_v", "chunk"),
    )
    _PINNED = ("static_k", "static_v")

    @classmethod
    def create(
        cls,
        static_k: Keys,
        static_v: Keys,
        *,
        proxy_chunk_rows: int,
        static_rows: Any = None,
        geometry: Geometry = RELEASED,
        quantize: bool = False,
    ) -> "KVCache":
        """Returns a cache that holds the static rows and no chunk.

        Args:
            static_k, static_v: [batch, rows, kv heads, dim]: the rows that every chunk sees.
            proxy_chunk_rows: the rows in one proxy chunk; 0 for a model with no proxy.
            static_rows: an integer or [batch], traced or not: the real rows, before the padding.
            geometry: the model's sizes.
            quantize: store keys and values in 8 bits, which is approximate and has no gradient.
        """
        check_geometry(geometry)
        check_pair(static_k, static_v, (static_k, static_v), ("static_k", "static_v"))
        # The rings are made by repeating a row, so there must be one.
        k, v = (_with_rows(x, max(x.shape[1], 1)) for x in (static_k, static_v))
        proxy_chunk_rows = checks.static_int("proxy_chunk_rows", proxy_chunk_rows)
        static_rows, calibration = _checked_static_rows(static_rows, static_k), None
        if checks.static_bool("quantize", quantize):
            k, v = prevent_folding(k), prevent_folding(v)  # They may be placeholders of zeros.
            calibration = calibrate(uncalibrated(k), np.ones((), bool), k, v, real_rows=static_rows)
            k, v = _quantized_static(k, v, static_rows, calibration)
        proxy = Ring.empty((k, v), jnp.zeros((), jnp.int32), geometry.span_chunks, proxy_chunk_rows)
        # The caller passes a window's last chunk to `attend`, so it needs no place.
        video = Ring.empty((k, v), jnp.zeros((), jnp.int32), geometry.span_chunks - 1, geometry.chunk_rows)
        if calibration:
            return QuantizedKVCache(static_rows, proxy, video, geometry, k, v, calibration)  # type: ignore[arg-type, call-arg]
        return KVCache(k, v, static_rows, proxy, video, geometry)

    @property
    def chunk(self) -> ChunkCount:
        """The video chunks pushed so far, which is the number of the one being made."""
        return self._video.pushed

    @property
    def proxy_chunk(self) -> ChunkCount:
        """The proxy chunks pushed so far."""
        return self._proxy.pushed

    def push_proxy(self, k: Keys, v: Keys) -> "KVCache":
        """Returns the cache with one or more proxy chunks added. Push proxy c before video c attends."""
        self._check_pair(k, v)
        cache = self._ready_for(k, v, DUV)
        return cache._with(_proxy=self._proxy.push(*cache._stored(k, v), "chunk"))

    def push_video(self, k: Keys, v: Keys) -> "KVCache":
        """Returns the cache with one or more finished video chunks added."""
        self._check_pair(k, v)
        cache = self._ready_for(k, v, VIDEO)
        return cache._with(_video=self._video.push(*cache._stored(k, v), "chunk"))

    def _has_no_chunk(self) -> Bool[Array, ""]:
        return (self.chunk == 0) & (self.proxy_chunk == 0)

    def _ready_for(self, k: Keys, v: Keys, role: int) -> "KVCache":
        """Checks that k and v are whole chunks, and calibrates the samples that hold nothing yet."""
        ring = self._ring(role)
        ring.count_units(k, "chunk")
        frame_rows = max(ring.unit_rows // self.geometry.chunk_frames, 1)
        return self._calibrated(self._has_no_chunk() & (self.static_rows == 0), k, v, frame_rows=frame_rows)

    def replace_static(self, k: Keys, v: Keys, static_rows: Any = None) -> "KVCache":
        """Returns the cache with other static rows. Shapes change only if they exceed its capacity."""
        self._check_pair(k, v)
        capacity = max(self._pinned[0].shape[1], k.shape[1])
        static_rows = sharded_like(_checked_static_rows(static_rows, k), self.static_rows)
        k, v = (self._placed(_with_rows(x, capacity)) for x in (k, v))
        cache = self._calibrated(self._has_no_chunk(), k, v, real_rows=static_rows)
        pair = _quantized_static(k, v, static_rows, cache._calibration) if cache._calibration else (k, v)
        return cache._with(pair, static_rows=static_rows)

    def attend(
        self, q: Queries, k: Keys, v: Keys, *, role: int = VIDEO, budget: Budget = None, **options: Any
    ) -> Any:
        """Computes attention for the next chunk, over the cache and its own k and v. Changes nothing.

        Args:
            q: [batch, rows, heads, dim].
            k, v: [batch, the rows of one chunk of `role`, kv heads, dim].
            role: `VIDEO`, or `DUV` for the next proxy chunk, which sees no video.
            budget: as for `RollingCache.attend`.
            **options: as for `attention`. `is_causal` applies within the chunk.
        """
        check_array("q", q)
        self._check_pair(k, v)
        q_rows, chunk_rows = q.shape[1], self._ring(role).unit_rows
        if k.shape[1] != chunk_rows:
            raise ValueError(
                f"k and v must be one {ROLE_NAMES[role]} chunk of {chunk_rows} rows, got {k.shape[1]} rows"
            )
        proxy, video, frames = self._proxy, self._video, self.geometry.chunk_frames
        seen = [
            KeyArray(*self._pinned, FirstKeys(self.static_rows, q_rows, self._pinned[0].shape[1]), Timing())
        ]
        if role == DUV:
            seen.append(proxy.seen_through(_all_but_next_place(proxy, q_rows), frames))
        if role == VIDEO and proxy.unit_rows:
            seen.append(
                proxy.seen_through(_first_places(proxy, q_rows, self._visible_proxy_chunks()), frames)
            )
        if role == VIDEO and video.places:
            seen.append(video.seen_through(_first_places(video, q_rows, self.chunk), frames))
        own = KeyArray(k, v, None, Timing(frames, self._ring(role).pushed * frames))
        return self._ready_for(k, v, role)._attend(q, (*seen, own), budget, options)

    def _ring(self, role: int) -> Ring:
        check_chunk_role(role)
        if role == DUV and not self._proxy.unit_rows:
            raise ValueError("this cache has no proxy: it was created with proxy_chunk_rows=0")
        return self._proxy if role == DUV else self._video

    def _window_start(self, role: int = VIDEO) -> ChunkCount:
        """Returns the chunk at which the window of the next video or proxy chunk starts."""
        return jnp.maximum((self.proxy_chunk if role == DUV else self.chunk) - (self._proxy.places - 1), 0)

    def _with_window_proxy(self, k: Keys, v: Keys, chunks: int) -> "KVCache":
        """Replaces the proxy with the first `chunks` of k and v, which start where the next window does."""
        proxy, first = self._proxy, self._window_start()
        if (rows := k.shape[1] // proxy.places) != proxy.unit_rows:
            raise ValueError(f"a proxy chunk must have the cache's {proxy.unit_rows} rows, got {rows}")
        if not proxy.unit_rows:
            return self
        if not checks.is_traced(self.chunk) and chunks < (needed := min(int(self.chunk) + 1, proxy.places)):
            raise ValueError(f"the proxy must have the {needed} chunks of the next window, got {chunks}")
        k, v = (x[:, : chunks * proxy.unit_rows] for x in (k, v))
        cache = self._ready_for(k, v, DUV)
        return cache._with(
            _proxy=dataclasses.replace(proxy, pushed=first).push(*cache._stored(k, v), "chunk"),
            static_rows=jnp.where(self.chunk - first >= chunks, -1, self.static_rows),
        )

    def _visible_proxy_chunks(self) -> ChunkCount:
        """Counts the proxy chunks up to the next video chunk, or gives -1 if the ring lacks its window."""
        window = self.geometry.span_chunks
        if not checks.is_traced((self.chunk, self.proxy_chunk)):
            chunk, proxies = int(self.chunk), int(self.proxy_chunk)
            if proxies <= chunk:
                raise ValueError(
                    f"video chunk {chunk} needs {chunk + 1} proxy chunks pushed, got {proxies}; "
                    "call push_proxy first"
                )
            if proxies > max(chunk + 1, window):
                raise ValueError(
                    f"video chunk {chunk} needs proxy chunk {max(chunk + 1 - window, 0)}, which was "
                    f"overwritten: at most {max(chunk + 1, window)} may be pushed by then, got {proxies}"
                )
        needed = self.chunk + 1
        held = (needed <= self.proxy_chunk) & (self.proxy_chunk <= jnp.maximum(needed, window))
        return jnp.where(held, needed, -1)

    def _sizes(self) -> dict[str, int | str]:
        return {**dataclasses.asdict(self.geometry), "proxy_chunk_rows": self._proxy.unit_rows}

    def _timeline(self) -> list[TimelineRow]:
        chunk, window = int(self.chunk), self.geometry.span_chunks
        rows = []
        for name, ring in (("proxy", self._proxy), ("video", self._video)):
            held = range(max(int(ring.pushed) - ring.places, 0), int(ring.pushed))
            seen = [number for number in held if chunk - window < number <= chunk]
            if ring.unit_rows:
                rows.append(TimelineRow(name, list(held), seen, [] if chunk in held else [chunk]))
        return rows

    def _repr_html_(self) -> str | None:
        return (
            self._timeline_html("chunks; the static rows are always seen")
            if np.ndim(self.chunk) == 0
            else None
        )

    def __repr__(self) -> str:
        return (
            f"KVCache(chunk={brief(self.chunk)}, proxy_chunk={brief(self.proxy_chunk)}, "
            f"static_rows={brief(self.static_rows)}; {self.geometry.span_chunks} chunks of "
            f"{self._proxy.unit_rows} proxy and {self._video.unit_rows} video rows"
            f"{', quantize=True' * bool(self._calibration)})"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedKVCache(QuantizedCache, KVCache):
    """What `KVCache.create(quantize=True)` returns."""

    static_k: ClassVar = widened(0)  # type: ignore[misc]
    static_v: ClassVar = widened(1)  # type: ignore[misc]

    _LEAF_NAMES = leaf_names(*KVCache._LEAF_NAMES[2:], "static_k", "static_v")  # type: ignore[assignment]
