"""`block_causal`: each chunk of frames sees itself and the past. `teacher_forcing` shares its class.

A chunk of frames [start, end) sees itself, the earlier frames that are among the first `sink`, and the
earlier frames from end - (window - sink) on.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Int32

from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask, brief
from rtcwm_jax.masks.pictures.outline import Outline, name_bands, outline_of
from rtcwm_jax.masks.tables.algebra import Joined
from rtcwm_jax.masks.tables.intervals import Intervals
from rtcwm_jax.masks.tables.layout import Layout, RunStructure
from rtcwm_jax.masks.window import reach_or_none

PerChunk = Int32[np.ndarray, " chunks"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class BlockCausalMask(Mask):
    _frame_rows: int
    _chunks: tuple[int, ...]
    _window: int | None
    _sink: int
    _forced: bool  # With teacher forcing, noisy chunks follow the clean ones.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        rows = self._frame_rows * sum(self._chunks) * (1 + self._forced)
        return 1, 1, rows, rows

    @property
    def _lengths(self) -> PerChunk:
        return self._frame_rows * np.array(self._chunks * (1 + self._forced), np.int32)

    def _intervals(self, first: PerChunk, end: PerChunk) -> Intervals:
        """Returns the layout in which each chunk sees the frames from `first` up to `end`."""
        first, end = (np.repeat(self._frame_rows * x, self._lengths)[None] for x in (first, end))
        return Intervals(lambda: (first, end), *self.shape[2:])

    def _layout(self) -> Layout:
        end = np.cumsum(self._chunks, dtype=np.int32)
        start, none, frames = end - np.array(self._chunks, np.int32), 0 * end, int(end[-1])
        recent = frames if self._window is None else min(self._window - self._sink, frames)
        oldest, sink = np.clip(end - recent, 0, start), np.minimum(start, self._sink)
        if self._forced:
            seen = [
                (np.r_[oldest, oldest], np.r_[end, start]),
                (np.r_[none, frames + start], np.r_[none, frames + end]),
                (np.r_[none, none], np.r_[sink, sink]),
            ]
        else:
            seen = [(oldest, end), (none, sink)]
        parts = [self._intervals(first, end) for first, end in seen if end.any()]
        runs = RunStructure(
            len(self._lengths), (self._lengths, np.full(frames * (1 + self._forced), self._frame_rows))
        )
        return Joined("|", parts, runs) if parts[1:] else dataclasses.replace(parts[0], run_structure=runs)

    def _outline(self, sample: int, head: int) -> Outline:
        kinds = ("clean", "noisy") if self._forced else ("chunk",)
        names = [(kind, str(number)) for kind in kinds for number in range(len(self._chunks))]
        bands = name_bands(self._lengths, self.shape[2], names)
        return outline_of(self._layout(), self.shape[2:], bands, bands)

    def __repr__(self) -> str:
        name = "teacher_forcing" if self._forced else "block_causal"
        chunks = f"frame_rows={self._frame_rows}, chunks={brief(np.array(self._chunks))}"
        return f"{name}({chunks}, window={self._window}, sink={self._sink}; {self.shape[2]} rows)"


def checked_chunk_mask(
    frame_rows: int, chunks: Sequence[int], window: int | None, sink: int, forced: bool
) -> Mask:
    frames = checks.as_array("chunks", chunks)
    if checks.is_traced(frames) or frames.ndim != 1 or frames.size == 0:
        came = "a traced value" if checks.is_traced(frames) else f"shape {frames.shape}"
        raise ValueError(f"chunks must list the frames in each chunk, such as [1, 3, 3], got {came}")
    for extreme in (frames.min(), frames.max()):
        checks.static_int("the frames in each of chunks", extreme, 1)
    window, sink = reach_or_none("window", window, 1), checks.static_int("sink", sink)
    if window is not None and sink >= window:
        raise ValueError(f"sink={sink} leaves nothing of window={window}, which counts the sink's frames too")
    frame_rows = checks.static_int("frame_rows", frame_rows, 1)
    mask = BlockCausalMask(frame_rows, tuple(map(int, frames.tolist())), window, sink, forced)
    checks.static_int("the rows of all chunks", mask.shape[2], 1)
    return mask


def block_causal(frame_rows: int, chunks: Sequence[int], *, window: int | None = None, sink: int = 0) -> Mask:
    """Each chunk of frames sees itself and earlier frames.

    Args:
        frame_rows: the rows in a frame.
        chunks: the frames in each chunk, such as [1, 3, 3, 3].
        window: the frames that a chunk sees, counting the sink and its own, as Self-Forcing's
            `local_attn_size` does. None for all earlier frames. A chunk always sees all of itself.
        sink: how many of the first frames stay in view.
    """
    return checked_chunk_mask(frame_rows, chunks, window, sink, forced=False)
