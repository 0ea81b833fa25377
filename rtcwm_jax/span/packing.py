"""`pack_span`: the parts of a span as one array, with its mask and positions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from rtcwm_jax import checks
from rtcwm_jax.geometry import (
    RELEASED,
    VIDEO,
    Geometry,
    check_chunk_role,
    check_geometry,
    check_positions_chosen,
)
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.df_mask import PaddedSpanMask, StaticSpanMask, df_mask
from rtcwm_jax.span.parts import (
    ByPart,
    PackedSpanMask,
    ShortConditionsMask,
    SpanRows,
    join_parts,
    part_sizes,
    split_parts,
)
from rtcwm_jax.span.positions import Grid, Placer, checked_grid


class Parts(NamedTuple):
    """What `unpack` returns, under the names of `pack_span`'s arguments."""

    head: Any
    duv: Any
    audio: Any
    video: Any


def _arrays(parts: Parts) -> ByPart:
    """Returns the parts broadcast to one batch size, with an array of no rows in place of None."""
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
    return ByPart(*(jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in arrays))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedSpan:
    """What `pack_span` returns: a frozen pytree.

    Attributes:
        x: [batch, capacity, features]: each sample's [head | proxy | audio | video], then zeros.
        mask: its `df_mask`.
        positions: float32 [batch, capacity, 3]: each row's time, height and width.
    """

    x: SpanRows
    mask: Mask
    positions: Float32[Array, "batch capacity 3"]
    _proxy_rows: int = dataclasses.field(metadata={"static": True})  # This leaves out the filler.
    _placer: Placer = dataclasses.field(metadata={"static": True})

    def unpack(self, y: SpanRows) -> Parts:
        """Splits [batch, capacity, ...] into `(head, duv, audio, video)`, a named tuple.

        The head has all the rows that the capacity leaves it, with zeros after each sample's real ones.
        """
        if np.shape(y)[:2] != self.x.shape[:2]:
            raise ValueError(f"y must start with [batch, capacity] = {self.x.shape[:2]}, got {np.shape(y)}")
        parts = split_parts(y, self.mask)
        return Parts(*parts._replace(proxy=parts.proxy[:, : self._proxy_rows]))

    def pack(self, head: Any = None, duv: Any = None, audio: Any = None, video: Any = None) -> SpanRows:
        """Lays out other values as `x` is, such as noise levels or positions. Missing rows are zeros.

        Each part is [batch or 1, its rows, ...]; the head may be shorter and, if the span has a
        capacity, longer: each sample takes only its real rows.
        """
        given = Parts(head, duv, audio, video)
        parts = _arrays(given)
        wanted = part_sizes(self.mask)[0]._replace(proxy=self._proxy_rows)
        for name, x, rows in list(zip(Parts._fields, given, wanted, strict=True))[1:]:
            if x is not None and x.shape[1] != rows:
                raise ValueError(f"{name} must have the span's {rows} rows, got {x.shape[1]}")
        if isinstance(self.mask, StaticSpanMask) and parts.prompt.shape[1] > wanted.prompt:
            raise ValueError(f"head must have the span's {wanted.prompt} rows, got {parts.prompt.shape[1]}")
        batch = checks.common_batch(span=self.x, parts=parts.prompt)
        packed = join_parts(parts, self.mask)
        return jnp.broadcast_to(packed, (batch, *packed.shape[1:]))

    def chunk_positions(self, role: int = VIDEO) -> Float32[Array, "1 rows 3"]:
        """Returns the positions of video or proxy chunk 0, which `SpanAttention.step` always takes."""
        check_chunk_role(role)
        if role == VIDEO:
            return jnp.asarray(self._placer.video(1))
        if self._placer.proxy_grid is None:
            raise ValueError("this span has no proxy: it was packed with duv=None")
        return jnp.asarray(self._placer.proxy(1))


def _whole_chunks(name: str, rows: int, grid: Grid, geometry: Geometry) -> int:
    chunks, leftover = divmod(rows, geometry.chunk_frames * grid[0] * grid[1])
    if leftover:
        raise ValueError(
            f"{name} must be whole chunks of {geometry.chunk_frames} frames of {grid[0]} x {grid[1]} rows, "
            f"got {rows} rows"
        )
    return chunks


def _count_proxy_chunks(rows: int, proxy_grid: Grid, n_chunks: int, geometry: Geometry) -> int:
    chunks, window = _whole_chunks("duv", rows, proxy_grid, geometry), geometry.span_chunks
    fewest = min(max(n_chunks, 1), window)
    if not fewest <= chunks <= window:
        raise ValueError(f"duv must have {fewest} to {window} chunks for {n_chunks} of video, got {chunks}")
    return chunks


def _checked_picture_grid(picture_grid: Any, geometry: Geometry) -> Grid | None:
    if picture_grid is not None and geometry.positions != "h3":
        raise ValueError(f"picture_grid needs Geometry(positions='h3'), got positions={geometry.positions!r}")
    return None if picture_grid is None else checked_grid("picture_grid", picture_grid)


def _checked_prompt_rows(head_rows: Any, given: int, picture_rows: int) -> Any:
    rows = checks.int_leaf("head_rows", given if head_rows is None else head_rows, 0, given)
    checks.refuse_known(rows < picture_rows, f"head must end in the picture's {picture_rows} rows", rows)
    # More rows than `head` has make a sample invalid, even if the capacity holds them.
    if checks.is_traced(rows):
        return jnp.where((picture_rows <= rows) & (rows <= given), rows, -1)
    return rows


def _static_mask(sizes: ByPart, proxy_chunks: int, sees_first: Any, geometry: Geometry) -> Mask:
    lengths = (*sizes[:3], sizes.video // geometry.chunk_rows)
    if proxy_chunks == geometry.span_chunks:
        return df_mask(*lengths, static_sees_first=sees_first, geometry=geometry)
    return ShortConditionsMask(*lengths, sees_first, geometry=geometry, _proxy_chunks=proxy_chunks)


def _padded_mask(
    sizes: ByPart, proxy_chunks: int, sees_first: Any, geometry: Geometry, prompt_rows: Any, capacity: Any
) -> Mask:
    others = sum(sizes[1:])
    capacity = checks.static_int("capacity", sum(sizes) if capacity is None else capacity, max(others, 1))
    lengths = (prompt_rows, *sizes[1:3], sizes.video // geometry.chunk_rows)
    mask = df_mask(*lengths, static_sees_first=sees_first, geometry=geometry, capacity=capacity)
    assert isinstance(mask, PaddedSpanMask)
    return PackedSpanMask(mask._span, capacity, geometry, (capacity - others, *sizes[1:]), proxy_chunks)


def pack_span(
    head: Any,
    duv: Any,
    audio: Any,
    video: Any,
    *,
    grid: Grid,
    proxy_grid: Grid | None = None,
    picture_grid: Grid | None = None,
    head_rows: Any = None,
    capacity: int | None = None,
    static_sees_first: Any = True,
    geometry: Geometry = RELEASED,
) -> PackedSpan:
    """Packs samples whose captions differ in length into one array, with its mask and positions.

    With `Geometry(positions="frames")`, frame f of the video and of the proxy is at time f, and a proxy cell
    lies over the video cells that it covers. The head counts up to time -1, and the audio is spread evenly
    over a whole span. `"h3"` gives the released model's positions. Where both are possible, name one.

    Args:
        head, duv, audio, video: [batch or 1, rows, features], or None for a part that the model lacks.
            `video` and `duv`, the proxy, are whole chunks in (frame, y, x) order. `duv` reaches at least as
            far as the video, and has at most `span_chunks` chunks. If it has fewer, filler rows of zeros
            make up the rest: no other row sees them, and `unpack` drops them.
        grid, proxy_grid: (height, width) of a video frame and of a proxy frame, in rows.
        picture_grid: with `positions="h3"`, the head's last real rows are a picture of this grid.
        head_rows: an integer or [batch], traced or not: the real rows of `head`. The rest may hold anything.
        capacity: the rows of the result; by default, enough for all of `head`. Spans that differ only in
            their heads share one compilation if they share a capacity.
        static_sees_first: as in `df_mask`. False is for a window from the middle of a stream.
        geometry: the model's sizes.
    """
    check_geometry(geometry)
    parts = _arrays(Parts(head, duv, audio, video))
    batch, sizes = parts.prompt.shape[0], ByPart(*(x.shape[1] for x in parts))
    grid = checked_grid("grid", grid)
    if grid[0] * grid[1] != geometry.frame_rows:
        raise ValueError(f"grid must have the geometry's {geometry.frame_rows} rows a frame, got {grid}")
    n_chunks, proxy_chunks = _whole_chunks("video", sizes.video, grid, geometry), geometry.span_chunks
    if sizes.proxy or proxy_grid is not None:
        proxy_grid = checked_grid("proxy_grid", proxy_grid)
        proxy_chunks = _count_proxy_chunks(sizes.proxy, proxy_grid, n_chunks, geometry)
    # A mask always has `span_chunks` proxy chunks. Those after the last one given are filler.
    sizes = sizes._replace(proxy=sizes.proxy // proxy_chunks * geometry.span_chunks)
    placer = Placer(geometry, grid, proxy_grid, _checked_picture_grid(picture_grid, geometry))
    check_positions_chosen(geometry, sizes.audio)
    prompt_rows = _checked_prompt_rows(head_rows, sizes.prompt, placer.picture_rows)

    per_sample = checks.is_traced(static_sees_first) or np.ndim(static_sees_first) > 0
    if n_chunks or (not per_sample and static_sees_first):
        # Only `refresh` needs the true count, and it refuses such a span.
        proxy_chunks = geometry.span_chunks
    if head_rows is None and capacity is None and not per_sample:
        mask = _static_mask(sizes, proxy_chunks, static_sees_first, geometry)
    else:
        mask = _padded_mask(sizes, proxy_chunks, static_sees_first, geometry, prompt_rows, capacity)
    if mask.shape[0] not in (1, batch):
        raise ValueError(
            f"head_rows and static_sees_first must be scalars or [batch] = [{batch}], got {mask.shape[0]}"
        )

    capacities, real_prompt = part_sizes(mask)
    part_positions = Parts(
        placer.prompt(capacities.prompt, real_prompt),
        proxy_grid and placer.proxy(geometry.span_chunks),
        placer.audio(capacities.audio),
        placer.video(n_chunks),
    )
    positions = jnp.broadcast_to(join_parts(_arrays(part_positions), mask), (batch, sum(capacities), 3))
    return PackedSpan(join_parts(parts, mask), mask, positions, parts.proxy.shape[1], placer)
