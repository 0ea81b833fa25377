"""`df_mask` and `DenseDF`: the diffusion-forcing mask of a packed span."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int32

from pallas_kernels.bits import AnyArray, namespace
from rtcwm_jax import checks
from rtcwm_jax.geometry import (
    DUV,
    LAST_CHUNK,
    RELEASED,
    ROLE_NAMES,
    STATIC,
    VIDEO,
    Geometry,
    check_geometry,
    df_allows,
    span_labels,
    span_runs,
)
from rtcwm_jax.masks.base import Mask, brief
from rtcwm_jax.masks.pictures.outline import Outline
from rtcwm_jax.masks.run_mask import outline_runs
from rtcwm_jax.masks.tables.layout import RunGroup, RunStructure
from rtcwm_jax.masks.tables.runs import Runs


class Span(NamedTuple):
    """`df_mask`'s arguments: Python integers in a static mask, and int32 [batch or 1] with a capacity."""

    head_rows: Any
    duv_rows: Any
    audio_rows: Any
    n_chunks: Any
    first_chunk: Any
    static_sees_first: Any

    def __str__(self) -> str:
        return ", ".join(f"{name}={brief(value)}" for name, value in self._asdict().items())


_NEEDS_CAPACITY = "; pass capacity= to df_mask to use traced or per-sample values"
_HIGHEST = Span(checks.MAX_ROWS, checks.MAX_ROWS, checks.MAX_ROWS, checks.MAX_RUNS, LAST_CHUNK, 1)


@dataclasses.dataclass(frozen=True)
class _SpanRuns(Runs):
    geometry: Geometry = RELEASED

    def runs(self) -> RunStructure:
        """Puts the proxy chunks in one chain, and the static rows and the first video chunks in another."""
        structure, window, rows = super().runs(), self.geometry.span_chunks, self.q_rows
        video_chunks = structure.q_runs - len(span_labels(0, self.geometry))
        roles = np.array(span_labels(video_chunks, self.geometry))[:, 0]
        static, proxy, video = (np.flatnonzero(roles == role).tolist() for role in (STATIC, DUV, VIDEO))
        proxies = [RunGroup((run,), max(rows // window, 1), may_be_short=True) for run in proxy]
        videos = [RunGroup((run,), self.geometry.chunk_rows) for run in video]
        growing = [RunGroup(tuple(static), rows, may_be_short=True), *videos[:window]]
        # Later video chunks no longer see the first one, so each is a chain of its own.
        return structure._replace(chains=[proxies, growing, *([chunk] for chunk in videos[window:])])


def _span_layout(span: Span, rows: int, geometry: Geometry) -> Runs:
    """Builds the runs from a `span` of [batch or 1] arrays, with one for every video chunk that fits."""
    xp = namespace(*span)
    # Adding this broadcasts the values, and on Explicit mesh axes also shards them all alike.
    zero = 0 * sum(span)
    head, duv, audio, n_chunks, first_chunk, sees_first = ((x + zero)[:, None] for x in span)
    max_chunks = rows // geometry.chunk_rows if xp is jnp else int(n_chunks[0, 0])
    video = np.int32(geometry.chunk_rows) * (np.arange(max_chunks, dtype=np.int32) < n_chunks)
    proxy = xp.repeat(duv // geometry.span_chunks, geometry.span_chunks, axis=1)
    lengths: Int32[AnyArray, "batch runs"] = xp.concatenate([head, proxy, audio, video], axis=1)
    invalid = (duv % geometry.span_chunks != 0) | (n_chunks < 0) | (n_chunks > max_chunks) | (first_chunk < 0)
    lengths = xp.where(invalid, -1, lengths)  # A negative length makes the sample invalid.

    role, chunk = np.array(span_labels(max_chunks, geometry), np.int32).T
    # Once the video is past the last proxy chunk its number no longer matters, and must not overflow.
    chunk = chunk + (role == VIDEO) * xp.minimum(first_chunk, geometry.span_chunks)
    allows: Bool[AnyArray, "batch runs runs"] = df_allows(
        role[:, None], chunk[:, :, None], role, chunk[:, None, :], sees_first[:, :, None], geometry=geometry
    )
    return _SpanRuns(lengths, lengths, allows, rows, rows, geometry=geometry)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class StaticSpanMask(Mask):
    head_rows: int
    duv_rows: int
    audio_rows: int
    n_chunks: int
    static_sees_first: bool = True
    first_chunk: int = dataclasses.field(default=0, kw_only=True)
    geometry: Geometry = dataclasses.field(default=RELEASED, kw_only=True)

    def __post_init__(self) -> None:
        for name, highest in _HIGHEST._asdict().items():
            value = checks.static_int(name, getattr(self, name), 0, highest, _NEEDS_CAPACITY)
            object.__setattr__(self, name, bool(value) if name == "static_sees_first" else value)
        checks.static_int("the span's rows", self.shape[2], 1)

    @property
    def _span(self) -> Span:
        return Span(*(getattr(self, name) for name in Span._fields))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        _, rows = span_runs(*self._span[:5], geometry=self.geometry)
        return 1, 1, rows, rows

    def _layout(self) -> Runs:
        return _span_layout(
            Span(*(np.array([x], np.int32) for x in self._span)), self.shape[2], self.geometry
        )

    def _outline(self, sample: int, head: int) -> Outline:
        return _span_outline(self, sample)

    def __repr__(self) -> str:
        return f"df_mask({self._span}; {self.shape[2]} rows)"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class DenseDF(StaticSpanMask):
    """The `df_mask` of a span that starts at chunk 0 and has 1 to `span_chunks` video chunks.

    In such a span every run sees a prefix of one of two orders of the keys, so attention can be a few
    unmasked calls (`backend="prefix"`). Every other backend takes it too.
    """

    first_chunk: int = dataclasses.field(default=0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.static_int("n_chunks of a DenseDF", self.n_chunks, 1, self.geometry.span_chunks)

    def __repr__(self) -> str:
        return super().__repr__().replace("df_mask", "DenseDF").replace("first_chunk=0, ", "")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PaddedSpanMask(Mask):
    _span: Span
    capacity: int = dataclasses.field(metadata={"static": True})
    geometry: Geometry = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return checks.broadcast_size(*(leaf.size for leaf in self._span)), 1, self.capacity, self.capacity

    def _with_batch_axis(self) -> "PaddedSpanMask":
        return jax.tree.map(lambda leaf: leaf.reshape(-1), self)

    def _layout(self) -> Runs:
        return _span_layout(Span(*map(jnp.asarray, self._span)), self.capacity, self.geometry)

    def _outline(self, sample: int, head: int) -> Outline:
        return _span_outline(self, sample)

    def __repr__(self) -> str:
        return f"df_mask({self._span}, capacity={self.capacity})"


def _span_outline(mask: StaticSpanMask | PaddedSpanMask, sample: int) -> Outline:
    *lengths, sees_first = (np.broadcast_to(x, mask.shape[:1])[sample].item() for x in mask._span)
    labelled, _ = span_runs(*lengths, geometry=mask.geometry)
    start, end, role, chunk = np.array(labelled, np.int64).reshape(-1, 4).T
    allows = df_allows(role[:, None], chunk[:, None], role, chunk, bool(sees_first), geometry=mask.geometry)
    names = [(ROLE_NAMES[r], "" if r == STATIC else str(c)) for _, _, r, c in labelled]
    return outline_runs(mask, end - start, end - start, allows, (names, names))


def df_mask(
    head_rows: Any,
    duv_rows: Any,
    audio_rows: Any,
    n_chunks: Any,
    *,
    first_chunk: Any = 0,
    static_sees_first: Any = True,
    geometry: Geometry = RELEASED,
    capacity: int | None = None,
) -> Mask:
    """The mask of a span packed as [head | proxy chunks | audio | video chunks], by `df_allows`.

    Args:
        head_rows: static rows before the proxy: the caption and the reference picture.
        duv_rows: rows of all the proxy chunks together. They are always numbered from 0.
        audio_rows: static rows after the proxy.
        n_chunks: video chunks.
        first_chunk: the first video chunk's number. It does not renumber the proxy: for a window that
            slid with its proxy pass `first_chunk=0, static_sees_first=False`, or video sees the future.
        static_sees_first: whether static rows see proxy and video chunk 0.
        geometry: the model's sizes.
        capacity: the rows of q, k and v: the span, then padding. With it the six values above may be
            traced or [batch], and new values do not recompile.
    """
    check_geometry(geometry)
    if capacity is None:
        return StaticSpanMask(
            head_rows,
            duv_rows,
            audio_rows,
            n_chunks,
            static_sees_first,
            first_chunk=first_chunk,
            geometry=geometry,
        )
    capacity = checks.static_int(
        "capacity", capacity, 1, min(checks.MAX_ROWS, checks.MAX_RUNS * geometry.chunk_rows)
    )
    given = Span(head_rows, duv_rows, audio_rows, n_chunks, first_chunk, static_sees_first)
    span = Span(
        *(
            checks.int_leaf(name, x, 0, top)
            for name, x, top in zip(Span._fields, given, _HIGHEST, strict=True)
        )
    )
    span = Span(*checks.with_common_batch(**span._asdict()))
    checks.refuse_known(
        span.duv_rows % geometry.span_chunks != 0,
        f"duv_rows must be a multiple of span_chunks={geometry.span_chunks}",
        span.duv_rows,
    )
    parts = zip(span[:4], (1, 1, 1, geometry.chunk_rows), strict=True)
    known_rows = sum(count.astype(np.int64) * each for count, each in parts if not checks.is_traced(count))
    checks.refuse_known(
        np.atleast_1d(known_rows) > capacity,
        f"the span's rows must be at most capacity={capacity}",
        known_rows,
    )
    return PaddedSpanMask(span, capacity, geometry)
