"""Describes each block mask once, for our masks, the peers and the reference."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool

import rtcwm_jax as rj
from benchmarks.sizes import Sizes
from rtcwm_jax.reference.visibility import span_visibility


@dataclass(frozen=True)
class RunLayout:
    """A run is a stretch of tokens that see the same keys, and `allows` says which runs each sees.

    Every run sees a prefix of the runs in one of the `orders`.
    """

    lengths: list[int]
    allows: Bool[np.ndarray, "runs runs"]
    orders: list[list[int]]

    @property
    def rows(self) -> int:
        return sum(self.lengths)


@dataclass(frozen=True)
class SpanLayout(RunLayout):
    """This is H3's training sequence. Its video starts at chunk 0, which the static tokens see."""

    head_rows: int
    duv_rows: int
    audio_rows: int
    n_chunks: int
    geometry: rj.Geometry

    def mask(self, capacity: int | None = None, head_rows: Any = None) -> Any:
        head_rows = self.head_rows if head_rows is None else head_rows
        return rj.df_mask(
            head_rows,
            self.duv_rows,
            self.audio_rows,
            self.n_chunks,
            geometry=self.geometry,
            capacity=capacity,
        )


def training_span(sizes: Sizes, *, long_caption: bool = False) -> SpanLayout:
    head_rows = sizes.long_head_rows if long_caption else sizes.head_rows
    layout = (head_rows, sizes.duv_rows, sizes.audio_rows, sizes.geometry.span_chunks)
    runs, _ = rj.span_runs(*layout, geometry=sizes.geometry)
    # One order has the static tokens, then proxy and video chunk by chunk. The other leaves out the video.
    by_time = sorted(
        range(len(runs)), key=lambda run: (runs[run][2] != rj.STATIC, runs[run][3], runs[run][2])
    )
    orders = [by_time, [run for run in by_time if runs[run][2] != rj.VIDEO]]
    allows = span_visibility(*layout, geometry=sizes.geometry).allows[: len(runs), : len(runs)]
    return SpanLayout([end - start for start, end, _, _ in runs], allows, orders, *layout, sizes.geometry)


def block_causal(blocks: int, block_rows: int) -> RunLayout:
    return RunLayout([block_rows] * blocks, np.tri(blocks, dtype=bool), [list(range(blocks))])


def capacity_for(rows: int) -> int:
    """Rounds up to whole tiles of 128 tokens."""
    return -(-rows // 128) * 128
