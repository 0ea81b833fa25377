"""One sample and head of a mask, held in NumPy so that drawing it compiles nothing, and its chart."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from pallas_kernels.tables import count_tiles, limit_keys
from rtcwm_jax import checks
from rtcwm_jax.masks.pictures.chart import Band, Chart, Range
from rtcwm_jax.masks.tables.layout import TILE, Layout

# The largest possible mask has this many tiles of the default size.
_MAX_TILES = (checks.MAX_ROWS // TILE) ** 2


class Outline(NamedTuple):
    layout: Layout
    pairs: int  # It counts the allowed pairs.
    q_bands: list[Band]
    kv_bands: list[Band]
    real: Range | None = None  # These count the queries and keys before the padding.


def outline_of(
    layout: Layout, rows: Range, q_bands: Sequence[Band] = (), kv_bands: Sequence[Band] = ()
) -> Outline:
    """Returns the outline of a static layout, counting the allowed pairs from its table."""
    tiles = limit_keys(layout.tile_map(TILE, TILE), rows[1])
    mask_index = tiles.mask_index[0, 0]
    in_row = np.bitwise_count(tiles.partial_masks[0]).sum(2, dtype=np.int32)
    whole, last = in_row.sum(1, dtype=np.int32), in_row[:, : (rows[0] - 1) % TILE + 1].sum(1)
    pairs = whole[mask_index[:-1]].sum(dtype=np.int64) + last[mask_index[-1]].sum()
    return Outline(layout, int(pairs), list(q_bands), list(kv_bands))


def with_padding(bands: Sequence[Band], real: int, rows: int) -> list[Band]:
    """Cuts the bands off at row `real`, and adds one band of padding after them."""
    cut = [*(band._replace(end=min(band.end, real)) for band in bands), Band(real, rows, "padding")]
    return [band for band in cut if band.end > band.start]


def name_bands(lengths: Int[np.ndarray, " runs"], rows: int, names: list[tuple[str, str]]) -> list[Band]:
    if (lengths < 0).any() or lengths.sum() > rows:
        raise ValueError(f"mask's lengths must be at least 0 and fit in {rows} rows, got {lengths}")
    edges = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
    bands = [Band(*edge, *name) for edge, name in zip(edges, names, strict=True)]
    return with_padding(bands, int(lengths.sum()), rows)


def checked_view(name: str, view: Any, rows: int) -> Range:
    if view is None:
        return 0, rows
    if not isinstance(view, tuple | list) or len(view) != 2:
        raise ValueError(f"{name} must be (first row, end row), got {view!r}")
    start = checks.static_int(f"the first row of {name}", view[0], 0, rows - 1)
    return start, checks.static_int(f"the end row of {name}", view[1], start + 1, rows)


def check_tile_count(rows: Range, blocks: Range) -> None:
    if (tiles := count_tiles(rows[0], blocks[0]) * count_tiles(rows[1], blocks[1])) > _MAX_TILES:
        raise ValueError(
            f"block_q and block_kv must make at most {_MAX_TILES:,} tiles, got {tiles:,}; "
            "zoom with queries= and keys= to see single pairs"
        )


def _engineering(number: int) -> str:
    thousands = min((len(str(number)) - 1) // 3, 6)
    return f"{number / 1000**thousands:.1f} {' kMGTPE'[thousands].strip()}"


def chart_of(
    outline: Outline, rows: Range, blocks: Range, views: tuple[Range, Range], head_dim: int, which: str
) -> Chart:
    """Builds the chart. Its title starts with `which`, and sums up the work in the whole mask."""
    layout, pairs, *_ = outline
    full, partial = (np.asarray(flags[0, 0]) for flags in layout.tiles(*blocks))
    visited = int(full.sum() + partial.sum())
    waste = 1 - pairs / (visited * blocks[0] * blocks[1]) if visited else 0
    title = (
        f"{which}{rows[0]:,} x {rows[1]:,} rows, {pairs / (rows[0] * rows[1]):.1%} of pairs allowed\n"
        f"{visited:,} of {full.size:,} tiles of {blocks[0]} x {blocks[1]} visited, "
        f"{partial.sum():,} partial\n"
        f"{_engineering(4 * pairs * head_dim)}FLOP forward per head of {head_dim}; "
        f"{waste:.1%} of tile work wasted"
    )

    def allowed(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return np.asarray(layout.allowed(queries, keys)[0, 0])

    return Chart(title, full, partial, allowed, blocks, views, (outline.q_bands, outline.kv_bands))
