"""What a picture shows, as plain data."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

# A view of at most this many rows shows single pairs, and no picture has more cells along an axis.
MAX_CELLS = 1024

Range = tuple[int, int]
Tiles = Bool[np.ndarray, "q_tiles kv_tiles"]
RowNumbers = Int32[np.ndarray, " rows"]


class Band(NamedTuple):
    """Rows that share a name, such as "video 3"."""

    start: int
    end: int
    kind: str
    number: str = ""


class Chart(NamedTuple):
    """A grid of tiles to draw. `blocks`, `views` and `bands` are each (for the queries, for the keys)."""

    title: str
    full: Tiles
    partial: Tiles
    # It is called only for a view that shows single pairs.
    allowed: Callable[[RowNumbers, RowNumbers], Bool[np.ndarray, "queries keys"]]
    blocks: Range
    views: tuple[Range, Range]
    bands: tuple[list[Band], list[Band]]


def _joined(first: Band, last: Band) -> Band:
    return first._replace(
        end=last.end, number=last.number and f"{first.number.partition('-')[0]}-{last.number}"
    )


def legible(bands: list[Band], view: Range, narrowest: float) -> list[Band]:
    """Returns the bands in view, with neighbours of one kind joined ("proxy 0-5") until wide enough."""
    clipped = (band._replace(start=max(band.start, view[0]), end=min(band.end, view[1])) for band in bands)
    wide: list[Band] = []
    for _, alike in itertools.groupby((b for b in clipped if b.end > b.start), lambda band: band.kind):
        first, *others = alike
        wide.append(first)
        for band in others:
            if min(wide[-1].end - wide[-1].start, others[-1].end - band.start) < narrowest:
                wide[-1] = _joined(wide[-1], band)
            else:
                wide.append(band)
    return wide
