"""The (time, y, x) of a span's rows, under each of `Geometry.positions`. docs/flax.md has the formulas."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32

from rtcwm_jax import checks
from rtcwm_jax.geometry import H3_CYCLE, VIDEO, Geometry
from rtcwm_jax.sharding.placement import explicit_sharding

Grid = tuple[int, int]  # This is a frame's height and width, in rows.
Coordinates = Float[np.ndarray, " points"]
HostPositions = Float32[np.ndarray, "1 rows 3"]

# H3's VAE encodes 17 pictures as five latent frames: one for the first, and one for each four after it.
_FIRST_PICTURE = np.array([0, 1, 5, 9, 13])
_CYCLE_PICTURES = 17
_PICTURE_TIME = 5 / 3
_H3_SIDE = 32  # This is the side of a square with a frame's area.


def checked_grid(name: str, grid: Any) -> Grid:
    if not isinstance(grid, tuple | list) or len(grid) != 2:
        raise ValueError(f"{name} must be a frame's (height, width) in rows, got {grid!r}")
    return checks.static_int(f"{name}'s height", grid[0], 1), checks.static_int(f"{name}'s width", grid[1], 1)


def frame_cells(times: Any, ys: Any, xs: Any) -> HostPositions:
    """Returns every combination of the coordinates, in (time, y, x) order."""
    return np.stack(np.meshgrid(times, ys, xs, indexing="ij"), -1).reshape(1, -1, 3).astype(np.float32)


def _time_of(frame: Any, geometry: Geometry) -> Any:
    if geometry.positions == "frames":
        return frame
    return _PICTURE_TIME * (frame // H3_CYCLE * _CYCLE_PICTURES + _FIRST_PICTURE[frame % H3_CYCLE])


def chunk_duration(geometry: Geometry) -> float:
    return float(_time_of(geometry.chunk_frames, geometry))


def starts_later_chunk(
    time: Float32[Array, " #batch"], role: int, geometry: Geometry
) -> Bool[Array, " #batch"]:
    """Says whether `pack_span` starts a chunk other than 0 at this time, with a picture or without."""
    is_h3 = geometry.positions == "h3"
    pictures = np.float32([[0, 1] if is_h3 else [0]])
    chunk = (time[:, None] - pictures) / chunk_duration(geometry)
    chunk -= geometry.span_chunks * int(is_h3 and role == VIDEO)
    return ((chunk > 0.5) & (abs(chunk - chunk.round()) < 1e-3)).any(1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Placer:
    """Computes each part's positions. The caption ends at time -1, so no others depend on its length."""

    geometry: Geometry
    video_grid: Grid
    proxy_grid: Grid | None
    picture_grid: Grid | None

    @property
    def picture_rows(self) -> int:
        return self.picture_grid[0] * self.picture_grid[1] if self.picture_grid else 0

    def prompt(self, rows: int, real_rows: Int32[Array, " #batch"] | None) -> Float32[Array, "#batch rows 3"]:
        end = np.full((1, 1), rows, np.int32) if real_rows is None else real_rows[:, None]
        past_caption = np.arange(rows, dtype=np.int32)[None] - end + self.picture_rows
        caption = jnp.pad(past_caption.astype(np.float32)[..., None], [(0, 0), (0, 0), (0, 2)])
        if self.picture_grid is None:
            return caption
        cells = jnp.asarray(frame_cells([0], *self._spatial_axes(self.picture_grid))[0])
        index = jnp.clip(past_caption, 0, self.picture_rows - 1)
        picture = cells.at[index].get(out_sharding=explicit_sharding(caption))
        return jnp.where(past_caption[..., None] < 0, caption, picture)

    def proxy(self, chunks: int) -> HostPositions:
        assert self.proxy_grid is not None
        return self._frames(chunks, self.proxy_grid, self._proxy_start)

    def audio(self, rows: int) -> HostPositions:
        if self.geometry.positions == "frames":
            return frame_cells(np.linspace(0, self._span_time, rows, endpoint=False), [0], [0])
        if rows % 2:
            raise ValueError(
                f"with positions='h3', audio must be two channels of equal rows, got {rows} rows"
            )
        times, (_, xs) = self._video_start + np.arange(rows // 2), self._spatial_axes(self.video_grid)
        return np.concatenate([frame_cells(times, [0], [side]) for side in (xs[0], xs[-1])], axis=1)

    def video(self, chunks: int) -> HostPositions:
        return self._frames(chunks, self.video_grid, self._video_start)

    @property
    def _span_time(self) -> float:
        return self.geometry.span_chunks * chunk_duration(self.geometry)

    @property
    def _proxy_start(self) -> float:
        return 0 if self.picture_grid is None else 1

    @property
    def _video_start(self) -> float:
        return 0 if self.geometry.positions == "frames" else self._proxy_start + self._span_time

    def _spatial_axes(self, grid: Grid) -> list[Coordinates]:
        """Returns the y of each row of cells, and the x of each column."""
        if self.geometry.positions == "frames":  # These are cell centres, in units of the video's cells.
            sides = zip(grid, self.video_grid, strict=True)
            return [(np.arange(own) + 0.5) * full / own - 0.5 for own, full in sides]
        return [_H3_SIDE * (0.5 + (np.arange(side) - side / 2) / np.sqrt(np.prod(grid))) for side in grid]

    def _frames(self, chunks: int, grid: Grid, start: float) -> HostPositions:
        frames = np.arange(chunks * self.geometry.chunk_frames)
        return frame_cells(start + _time_of(frames, self.geometry), *self._spatial_axes(grid))
