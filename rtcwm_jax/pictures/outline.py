"""One sample and head of any mask as labelled NumPy runs, so that drawing it compiles nothing."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from rtcwm_jax import checks
from rtcwm_jax.geometry import ROLE_NAMES, STATIC, df_allows
from rtcwm_jax.layouts.runs import Runs
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.blocks import BlockSelection
from rtcwm_jax.masks.runs import PaddedRunMask, StaticRunMask
from rtcwm_jax.masks.span import PaddedSpanMask, StaticSpanMask, labelled_runs

Range = tuple[int, int]


class Band(NamedTuple):
    """Rows that share a name, such as "video 3"."""

    start: int
    end: int
    kind: str
    number: str = ""


class Outline(NamedTuple):
    runs: Runs  # the padding is a last run
    q_bands: list[Band]
    kv_bands: list[Band]

    def count_pairs(self) -> int:
        runs = self.runs
        return int(
            np.einsum("q,qk,k->", runs.q_lengths[0], runs.allows[0], runs.kv_lengths[0], dtype=np.int64)
        )


def _padded(
    q_lengths: Int[np.ndarray, " q_runs"],
    kv_lengths: Int[np.ndarray, " kv_runs"],
    allows: Bool[np.ndarray, "q_runs kv_runs"],
    mask: Mask,
) -> Runs:
    axes = []
    for lengths, rows in zip((q_lengths, kv_lengths), mask.shape[2:], strict=True):
        if (lengths < 0).any() or lengths.sum() > rows:
            raise ValueError(f"mask's lengths must be at least 0 and fit in {rows} rows, got {lengths}")
        axes.append(np.append(lengths, rows - lengths.sum()).astype(np.int32)[None])
    return Runs(axes[0], axes[1], np.pad(allows, (0, 1))[None], *mask.shape[2:])


def _bands(lengths: Int[np.ndarray, "1 runs"], names: list[tuple[str, str]]) -> list[Band]:
    edges = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
    named = zip(edges, [*names, ("padding", "")], strict=True)
    return [Band(start, end, *name) for (start, end), name in named if end > start]


def _span_outline(mask: StaticSpanMask | PaddedSpanMask, sample: int) -> Outline:
    labelled, sees_first = labelled_runs(mask, sample)
    start, end, role, chunk = np.array(labelled, np.int64).reshape(-1, 4).T
    allows = df_allows(role[:, None], chunk[:, None], role, chunk, sees_first, geometry=mask.geometry)
    runs = _padded(end - start, end - start, allows, mask)
    names = [(ROLE_NAMES[r], "" if r == STATIC else str(c)) for _, _, r, c in labelled]
    bands = _bands(runs.q_lengths, names)
    return Outline(runs, bands, bands)


def _runs_outline(mask: Mask, leaves: Any, sample: int) -> Outline:
    q_lengths, kv_lengths, allows = (np.asarray(leaf)[sample % len(leaf)] for leaf in leaves)
    runs = _padded(q_lengths, kv_lengths, allows, mask)
    q_bands, kv_bands = (
        _bands(lengths, [("run", str(run)) for run in range(lengths.size - 1)])
        for lengths in (runs.q_lengths, runs.kv_lengths)
    )
    return Outline(runs, q_bands, kv_bands)


def _blocks_outline(mask: BlockSelection, sample: int, head: int) -> Outline:
    q_lengths, kv_lengths = (
        np.diff(np.arange(0, rows, block), append=rows)
        for rows, block in ((mask.seq_q, mask.block_q), (mask.seq_kv, mask.block_kv))
    )
    return Outline(_padded(q_lengths, kv_lengths, np.asarray(mask.keep)[sample, head] != 0, mask), [], [])


def outline(mask: Mask, sample: int, head: int) -> Outline:
    if checks.is_traced(mask):
        raise ValueError("mask must be concrete to be drawn, got a traced one; return it from jit first")
    mask = mask._with_batch_axis()
    sample = checks.static_int("sample", sample, 0, mask.shape[0] - 1)
    head = checks.static_int("head", head, 0, mask.shape[1] - 1)
    if isinstance(mask, StaticSpanMask | PaddedSpanMask):
        return _span_outline(mask, sample)
    if isinstance(mask, StaticRunMask):
        runs = mask._layout()
        return _runs_outline(mask, (runs.q_lengths, runs.kv_lengths, runs.allows), sample)
    if isinstance(mask, PaddedRunMask):
        return _runs_outline(mask, (mask._q_lengths, mask._kv_lengths, mask._allows), sample)
    assert isinstance(mask, BlockSelection)
    return _blocks_outline(mask, sample, head)


def _joined(first: Band, last: Band) -> Band:
    return first._replace(
        end=last.end, number=last.number and f"{first.number.partition('-')[0]}-{last.number}"
    )


def legible(bands: list[Band], view: Range, narrowest: float) -> list[Band]:
    """The bands in view, with neighbours of one kind joined, as in "proxy 0-5", until each is wide enough."""
    clipped = (band._replace(start=max(band.start, view[0]), end=min(band.end, view[1])) for band in bands)
    wide: list[Band] = []
    for _, group in itertools.groupby((b for b in clipped if b.end > b.start), lambda band: band.kind):
        first, *others = group
        wide.append(first)
        for band in others:
            if min(wide[-1].end - wide[-1].start, others[-1].end - band.start) < narrowest:
                wide[-1] = _joined(wide[-1], band)
            else:
                wide.append(band)
    return wide
