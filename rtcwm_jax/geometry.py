"""The geometry of a packed span: its runs of rows, and which run attends to which."""

import dataclasses
from typing import Any

import numpy as np

from rtcwm_jax.checks import MAX_RUNS, is_traced, static_int

STATIC, DUV, VIDEO = 0, 1, 2
ROLE_NAMES = ("static", "proxy", "video")
NO_CHUNK = -1
LAST_CHUNK = 2**31 - 1
H3_CYCLE = 5  # The spacing of the released model's frame times repeats after this many frames.

# This is "frames" in every way but its identity, which `dataclasses.replace` keeps and storing does not.
_UNNAMED = b"frames".decode()

Run = tuple[int, int, int, int]  # A run is (start, end, role, chunk).


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The sizes that a model fixes. The default sizes are the released model's.

    Attributes:
        frame_rows: rows in one latent frame.
        chunk_frames: latent frames in one chunk.
        span_chunks: how many video chunks a chunk sees, itself included, and the number of proxy chunks.
        positions: what `pack_span` and `SpanAttention.step` use. "frames" counts frames and cells, and
            "h3" is what the released model's weights need. Left out, it counts as "frames", except that
            `pack_span` asks for it wherever "h3" is possible too.
    """

    frame_rows: int = 1008
    chunk_frames: int = 5
    span_chunks: int = 6
    positions: str = _UNNAMED

    def __post_init__(self) -> None:
        for name in ("frame_rows", "chunk_frames"):
            object.__setattr__(self, name, static_int(name, getattr(self, name), 1))
        object.__setattr__(self, "span_chunks", static_int("span_chunks", self.span_chunks, 1, MAX_RUNS // 4))
        if not isinstance(self.positions, str) or self.positions not in ("frames", "h3"):
            raise ValueError(f"positions must be 'frames' or 'h3', got {self.positions!r}")
        if self.positions == "h3" and self.chunk_frames % H3_CYCLE:
            raise ValueError(
                f"with positions='h3', chunk_frames must be a multiple of {H3_CYCLE}, got {self.chunk_frames}"
            )

    @property
    def chunk_rows(self) -> int:
        """Rows in one video chunk."""
        return self.frame_rows * self.chunk_frames


RELEASED = Geometry()


def check_geometry(geometry: Geometry) -> None:
    if not isinstance(geometry, Geometry):
        raise TypeError(f"geometry must be a Geometry, got {type(geometry).__name__}")


def check_positions_chosen(geometry: Geometry, audio_rows: int) -> None:
    """Raises if a span could have either kind of positions, and the geometry names neither."""
    if geometry.positions is _UNNAMED and geometry.chunk_frames % H3_CYCLE == 0 and audio_rows % 2 == 0:
        raise ValueError(
            "this span could have either kind of positions, and weights work only with the kind that they "
            "were trained on. Pass geometry=Geometry(..., positions='h3') for the released model's weights, "
            "or positions='frames' for a new model or one that was trained here without naming a kind"
        )


def check_chunk_role(role: int) -> None:
    if is_traced(role) or not isinstance(role, int | np.integer) or role not in (DUV, VIDEO):
        raise ValueError(f"role must be rj.VIDEO or rj.DUV, and not traced, got {role!r}")


def df_allows(
    qr: Any, qc: Any, kr: Any, kc: Any, static_sees_first: Any, *, geometry: Geometry = RELEASED
) -> Any:
    """Says whether a query of role `qr` in chunk `qc` sees a key of role `kr` in chunk `kc`.

    Everything sees the static rows. Proxy and video rows see the proxy up to their own chunk, and video
    rows also see the last `span_chunks` video chunks up to their own. With `static_sees_first`, static
    rows see chunk 0 of both. Integers give a bool; arrays broadcast.
    """
    static_to_first = (qr == STATIC) & (kc == 0) & (static_sees_first != 0)
    proxy_so_far = (qr != STATIC) & (kr == DUV) & (kc <= qc)
    recent_video = (qr == VIDEO) & (kr == VIDEO) & (kc <= qc) & (qc - kc < geometry.span_chunks)
    return (kr == STATIC) | static_to_first | proxy_so_far | recent_video


def span_labels(video_chunks: int, geometry: Geometry) -> list[tuple[int, int]]:
    """Returns the (role, chunk) of each run in packing order, with the video numbered from 0."""
    proxy = [(DUV, chunk) for chunk in range(geometry.span_chunks)]
    video = [(VIDEO, chunk) for chunk in range(video_chunks)]
    return [(STATIC, NO_CHUNK), *proxy, (STATIC, NO_CHUNK), *video]


def span_runs(
    head_rows: int,
    duv_rows: int,
    audio_rows: int,
    n_chunks: int,
    first_chunk: int = 0,
    *,
    geometry: Geometry = RELEASED,
) -> tuple[list[Run], int]:
    """Returns the non-empty runs `(start, end, role, chunk)` of [head | proxy | audio | video], and its rows.

    `duv_rows` counts all the proxy chunks, which are numbered from 0. `first_chunk` renumbers the video
    alone. Static runs have chunk -1.
    """
    check_geometry(geometry)
    head_rows = static_int("head_rows", head_rows)
    duv_rows = static_int("duv_rows", duv_rows)
    audio_rows = static_int("audio_rows", audio_rows)
    n_chunks = static_int("n_chunks", n_chunks, highest=MAX_RUNS)
    first_chunk = static_int("first_chunk", first_chunk, highest=LAST_CHUNK)
    proxy_rows, spare = divmod(duv_rows, geometry.span_chunks)
    if spare:
        raise ValueError(f"duv_rows must be a multiple of span_chunks={geometry.span_chunks}, got {duv_rows}")

    lengths = [head_rows, *[proxy_rows] * geometry.span_chunks, audio_rows, *[geometry.chunk_rows] * n_chunks]
    runs, row = [], 0
    for length, (role, chunk) in zip(lengths, span_labels(n_chunks, geometry), strict=True):
        if length:
            runs.append((row, row + length, role, chunk + first_chunk * (role == VIDEO)))
        row += length
    return runs, row
