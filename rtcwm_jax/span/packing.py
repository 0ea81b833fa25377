"""`pack_span`: the parts of a span as one array, with its mask and positions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, Shaped

from rtcwm_jax import checks
from rtcwm_jax.dispatch.move_arrays import placed_alike, with_whole_rows
from rtcwm_jax.geometry import RELEASED, VIDEO, Geometry, check_chunk_role, check_geometry
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.span import PaddedSpanMask, StaticSpanMask, df_mask

Grid = tuple[int, int]  # a frame's height and width, in rows
Rows = Shaped[Array, "batch rows *features"]


class Parts(NamedTuple):
    """Something for each part of a span, in packing order."""

    head: Any
    duv: Any
    audio: Any
    video: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedSpanMask(PaddedSpanMask):
    """A `df_mask` with a capacity in which only the head varies, so the other sizes are known under `jit`."""

    _room: Parts = dataclasses.field(metadata={"static": True})


def part_sizes(mask: Any) -> tuple[Parts, Int32[Array, " #batch"] | None]:
    """The rows that each part has room for, and the head's real rows if they may be fewer."""
    if isinstance(mask, PackedSpanMask):
        return mask._room, jnp.reshape(mask._span.head_rows, -1)
    if isinstance(mask, StaticSpanMask):
        video_rows = mask.n_chunks * mask.geometry.chunk_rows
        return Parts(mask.head_rows, mask.duv_rows, mask.audio_rows, video_rows), None
    came = repr(mask) if isinstance(mask, Mask) else type(mask).__name__
    raise TypeError(f"mask must come from pack_span, or be a df_mask without a capacity, got {came}")


def _take_rows(x: Rows, index: Int32[Array, "#batch rows"], real: Any) -> Rows:
    """Rows that are not `real` are zeros, and read nothing."""
    index = jnp.where(real, index, x.shape[1]).reshape(*index.shape, *[1] * (x.ndim - 2))
    return jnp.take_along_axis(x, index, axis=1, mode="fill", fill_value=0)


def _fitted(x: Rows, rows: int) -> Rows:
    return jnp.pad(x[:, :rows], [(0, 0), (0, max(rows - x.shape[1], 0))] + [(0, 0)] * (x.ndim - 2))


def close_gap(x: Rows, head_room: int, head_rows: Int32[Array, " #batch"] | None) -> Rows:
    """[head | its padding | rest] -> [head | rest | zeros]"""
    if head_rows is None:
        return x
    row, head = jnp.arange(x.shape[1]), head_rows[:, None]
    return _take_rows(x, jnp.where(row < head, row, row - head + head_room), True)


def split_parts(x: Rows, mask: Any) -> Parts:
    """Undoes packing. The head fills its room, with zeros after its real rows."""
    room, head_rows = part_sizes(mask)
    x = with_whole_rows(x)
    if head_rows is not None:
        row, head = jnp.arange(x.shape[1]), head_rows[:, None]
        in_head = row < room.head
        x = _take_rows(x, jnp.where(in_head, row, row - room.head + head), ~in_head | (row < head))
    return Parts(*jnp.split(x, np.cumsum(room)[:-1], axis=1))


def _arrays(parts: Parts) -> Parts:
    """The parts with one batch size, and with no rows in place of None."""
    given = {name: x for name, x in parts._asdict().items() if x is not None}
    if not given:
        raise ValueError("at least one of head, duv, audio and video must be an array, got None for all")
    first_name, first = next(iter(given.items()))
    for name, x in given.items():
        if not isinstance(x, np.ndarray | jax.Array):
            raise TypeError(f"{name} must be an array or None, got {type(x).__name__}")
        if x.ndim < 2 or x.shape[2:] != first.shape[2:]:
            raise ValueError(
                f"{name} must be [batch, rows, *features] with the same features as the other parts, "
                f"got shape {x.shape} beside {first_name}'s {first.shape}"
            )
    batch = checks.common_batch(**given)
    arrays = (first[:, :0] if x is None else x for x in parts)
    return Parts(*(jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in arrays))


def _joined(parts: Parts, mask: Mask) -> Rows:
    room, head_rows = part_sizes(mask)
    x = jnp.concatenate([_fitted(*pair) for pair in zip(placed_alike(parts), room, strict=True)], axis=1)
    return close_gap(x, room.head, head_rows)


def _frame_positions(frames: int, grid: Grid, video_grid: Grid) -> Float32[np.ndarray, "1 rows 3"]:
    """(frame, y, x) of each cell's centre, measured in the video's cells."""
    y, x = ((np.arange(own) + 0.5) * full / own - 0.5 for own, full in zip(grid, video_grid, strict=True))
    axes = np.meshgrid(np.arange(frames), y, x, indexing="ij")
    return np.stack(axes, -1).reshape(1, -1, 3).astype(np.float32)


def _times(times: Any) -> Float32[Array, "batch rows 3"]:
    return jnp.pad(jnp.asarray(times, jnp.float32)[..., None], [(0, 0), (0, 0), (0, 2)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedSpan:
    """What `pack_span` returns: a frozen pytree.

    Attributes:
        x: [batch, capacity, features]: each sample's [head | proxy | audio | video], then zeros.
        mask: its `df_mask`.
        positions: float32 [batch, capacity, 3]: each row's time, height and width.
    """

    x: Rows
    mask: Mask
    positions: Float32[Array, "batch capacity 3"]
    _given: Parts = dataclasses.field(metadata={"static": True})  # rows; the head's are its room
    _grids: tuple[Grid, Grid | None] = dataclasses.field(metadata={"static": True})
    _geometry: Geometry = dataclasses.field(metadata={"static": True})

    def unpack(self, y: Rows) -> Parts:
        """Splits [batch, capacity, ...] into `(head, duv, audio, video)`, a named tuple.

        The head has all the rows that the capacity leaves it, with zeros after each sample's real ones.
        """
        if np.shape(y)[:2] != self.x.shape[:2]:
            raise ValueError(f"y must start with [batch, capacity] = {self.x.shape[:2]}, got {np.shape(y)}")
        parts = split_parts(y, self.mask)
        return parts._replace(duv=parts.duv[:, : self._given.duv])

    def pack(self, head: Any = None, duv: Any = None, audio: Any = None, video: Any = None) -> Rows:
        """Lays out other values as `x` is, such as noise levels or positions. Missing rows are zeros.

        Each part is [batch or 1, its rows, ...]; the head may have fewer rows than `unpack` gives it.
        """
        given = Parts(head, duv, audio, video)
        parts = _arrays(given)
        for name, x, rows in zip(Parts._fields, given, self._given, strict=True):
            if x is not None and x.shape[1] != rows and not (name == "head" and x.shape[1] < rows):
                raise ValueError(f"{name} must have the span's {rows} rows, got {x.shape[1]}")
        checks.common_batch(span=self.x, parts=parts.head)
        packed = _joined(parts, self.mask)
        return jnp.broadcast_to(packed, (max(len(self.x), len(packed)), *packed.shape[1:]))

    def chunk_positions(self, role: int = VIDEO) -> Float32[Array, "1 rows 3"]:
        """The positions of video or proxy chunk 0, which `SpanAttention.step` takes for every chunk."""
        check_chunk_role(role)
        video_grid, proxy_grid = self._grids
        grid = video_grid if role == VIDEO else proxy_grid
        if grid is None:
            raise ValueError("this span has no proxy: it was packed with duv=None")
        return jnp.asarray(_frame_positions(self._geometry.chunk_frames, grid, video_grid))


def _checked_grid(name: str, grid: Any) -> Grid:
    if not isinstance(grid, tuple | list) or len(grid) != 2:
        raise ValueError(f"{name} must be a frame's (height, width) in rows, got {grid!r}")
    return checks.static_int(f"{name}'s height", grid[0], 1), checks.static_int(f"{name}'s width", grid[1], 1)


def _whole_chunks(name: str, rows: int, grid: Grid, geometry: Geometry) -> int:
    chunks, spare = divmod(rows, geometry.chunk_frames * grid[0] * grid[1])
    if spare:
        raise ValueError(
            f"{name} must be whole chunks of {geometry.chunk_frames} frames of {grid[0]} x {grid[1]} rows, "
            f"got {rows} rows"
        )
    return chunks


def _proxy_room(rows: int, proxy_grid: Grid, n_chunks: int, geometry: Geometry) -> int:
    """A mask always has `span_chunks` proxy chunks. No real row sees those after the last one given."""
    chunks, window = _whole_chunks("duv", rows, proxy_grid, geometry), geometry.span_chunks
    fewest = min(max(n_chunks, 1), window)
    if not fewest <= chunks <= window:
        raise ValueError(f"duv must have {fewest} to {window} chunks for {n_chunks} of video, got {chunks}")
    return rows // chunks * window


def _span_mask(
    sizes: Parts, batch: int, head_rows: Any, capacity: Any, static_sees_first: Any, geometry: Geometry
) -> Mask:
    rest = (sizes.duv, sizes.audio, sizes.video // geometry.chunk_rows)
    per_sample = checks.is_traced(static_sees_first) or np.ndim(static_sees_first) > 0
    if head_rows is None and capacity is None and not per_sample:
        return df_mask(sizes.head, *rest, static_sees_first=static_sees_first, geometry=geometry)
    body_rows = sum(sizes[1:])
    capacity = checks.static_int("capacity", sum(sizes) if capacity is None else capacity, max(body_rows, 1))
    head_rows = checks.int_leaf("head_rows", sizes.head if head_rows is None else head_rows, 0, sizes.head)
    if checks.is_traced(head_rows):  # rows that `head` lacks must spoil the sample even if they would fit
        head_rows = jnp.where(head_rows <= sizes.head, head_rows, -1)
    mask = df_mask(
        head_rows, *rest, static_sees_first=static_sees_first, geometry=geometry, capacity=capacity
    )
    if mask.shape[0] not in (1, batch):
        raise ValueError(
            f"head_rows and static_sees_first must be scalars or [batch] = [{batch}], got {mask.shape[0]}"
        )
    assert isinstance(mask, PaddedSpanMask)
    return PackedSpanMask(mask._span, capacity, geometry, sizes._replace(head=capacity - body_rows))


def pack_span(
    head: Any,
    duv: Any,
    audio: Any,
    video: Any,
    *,
    grid: Grid,
    proxy_grid: Grid | None = None,
    head_rows: Any = None,
    capacity: int | None = None,
    static_sees_first: Any = True,
    geometry: Geometry = RELEASED,
) -> PackedSpan:
    """Packs samples whose captions differ in length into one array, with its mask and positions.

    Frame f of the video and of the proxy is at time f, and a proxy cell lies over the video cells that it
    covers. The head counts up to time -1, and the audio is spread evenly over a whole span.

    Args:
        head, duv, audio, video: [batch or 1, rows, features], or None for a part that the model lacks.
            `video` and `duv`, the proxy, are whole chunks in (frame, y, x) order. `duv` reaches at least as
            far as the video, and has at most `span_chunks` chunks.
        grid, proxy_grid: (height, width) of a video frame and of a proxy frame, in rows.
        head_rows: an integer or [batch], traced or not: the real rows of `head`. The rest may hold anything.
        capacity: the rows of the result; by default, room for all of `head`. Spans that differ only in
            their heads share one compilation if they share a capacity.
        static_sees_first: as in `df_mask`. False is for a window from the middle of a stream.
        geometry: the model's sizes.
    """
    check_geometry(geometry)
    parts = _arrays(Parts(head, duv, audio, video))
    given = sizes = Parts(*(x.shape[1] for x in parts))
    grid = _checked_grid("grid", grid)
    if grid[0] * grid[1] != geometry.frame_rows:
        raise ValueError(f"grid must have the geometry's {geometry.frame_rows} rows a frame, got {grid}")
    n_chunks = _whole_chunks("video", given.video, grid, geometry)
    if given.duv or proxy_grid is not None:
        proxy_grid = _checked_grid("proxy_grid", proxy_grid)
        sizes = sizes._replace(duv=_proxy_room(given.duv, proxy_grid, n_chunks, geometry))
    batch = len(parts.head)
    mask = _span_mask(sizes, batch, head_rows, capacity, static_sees_first, geometry)

    room, real_head = part_sizes(mask)
    span_frames = geometry.span_chunks * geometry.chunk_frames
    places = Parts(
        _times(np.arange(room.head)[None] - (room.head if real_head is None else real_head[:, None])),
        proxy_grid and _frame_positions(span_frames, proxy_grid, grid),
        _times(np.linspace(0, span_frames, room.audio, endpoint=False)[None]),
        _frame_positions(n_chunks * geometry.chunk_frames, grid, grid),
    )
    positions = jnp.broadcast_to(_joined(_arrays(places), mask), (batch, sum(room), 3))
    given = given._replace(head=room.head)
    return PackedSpan(_joined(parts, mask), mask, positions, given, (grid, proxy_grid), geometry)
