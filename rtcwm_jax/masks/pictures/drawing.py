"""Draws a `Chart` with matplotlib."""

import base64
import html
import io
from typing import Any

import numpy as np
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from pallas_kernels.tables import count_tiles
from rtcwm_jax.geometry import ROLE_NAMES
from rtcwm_jax.masks.pictures.chart import MAX_CELLS, Band, Chart, Range, legible

_SKIPPED, _PARTIAL, _FULL = range(3)  # The later colours are for the keys of each role.
_COLOURS = ("#f1f1ee", "#f4a340", "#2f6fad", "#5d6572", "#1b9e85", "#2f6fad")
_MAX_LABELS = 28
_MAX_GRID_LINES = 64


class Picture(Figure):
    """A figure that shows itself in a notebook, and unlike pyplot's is freed when dropped."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def _cell_edges(view: Range, block: int) -> Int[np.ndarray, " cells+1"]:
    """Returns the edges of the tiles that cover the view. Past `MAX_CELLS`, one tile stands for several."""
    step = block * count_tiles(count_tiles(view[1] - view[0], block), MAX_CELLS)
    return np.arange(view[0] // block * block, view[1] + step, step, dtype=np.int32)


def _paint(ax: Axes, chart: Chart) -> list[Patch]:
    """Draws the view, and returns its legend."""
    _, full, partial, allowed, blocks, views, (_, kv_bands) = chart
    by_pair = max(end - start for start, end in views) <= MAX_CELLS
    down, across = (_cell_edges(view, 1 if by_pair else b) for view, b in zip(views, blocks, strict=True))
    queries, keys = down[:-1], across[:-1]
    tile = np.ix_(queries // blocks[0], keys // blocks[1])
    seen = allowed(queries, keys) if by_pair else full[tile]

    key_colour, word = np.full(len(keys), _FULL), "allowed" if by_pair else "full"
    names = {_FULL: word, _PARTIAL: "hidden in a partial tile" if by_pair else "partial", _SKIPPED: "skipped"}
    for band in kv_bands:
        if band.kind in ROLE_NAMES:
            colour = _FULL + 1 + ROLE_NAMES.index(band.kind)
            key_colour[(band.start <= keys) & (keys < band.end)] = colour
            names[colour] = f"{word}, {band.kind} keys"
    cells = np.where(seen, key_colour, np.where(partial[tile], _PARTIAL, _SKIPPED))
    extent = (across[0], across[-1], down[-1], down[0])
    pixels = np.round(255 * to_rgba_array(_COLOURS)).astype(np.uint8)[cells]
    ax.imshow(pixels, extent=extent, interpolation="nearest", aspect="auto")
    shown = sorted(np.unique(cells).tolist(), key=lambda colour: (colour < _FULL, abs(colour - _FULL)))
    return [Patch(facecolor=_COLOURS[c], edgecolor="0.7", linewidth=0.5, label=names[c]) for c in shown]


def _mark_axis(axis: Axis, bands: list[Band], view: Range) -> None:
    """Puts row numbers on the major ticks, and on the minor ticks the names of the bands that have room."""
    axis.set_major_locator(MaxNLocator(5, integer=True))
    axis.set_major_formatter("{x:,.0f}")
    room, labels = (view[1] - view[0]) / _MAX_LABELS, dict[float, str]()
    for band in sorted(legible(bands, view, room), key=lambda band: band.start - band.end):
        middle = (band.start + band.end) / 2
        if all(abs(middle - other) >= 0.8 * room for other in labels):
            labels[middle] = f"{band.kind} {band.number}".strip()
    axis.remove_overlapping_locs = False
    axis.set_ticks(list(labels), list(labels.values()), minor=True, parse_math=False, usetex=False)


def _draw_grid_lines(ax: Axes, chart: Chart) -> None:
    """Draws lines between bands, tiles and single rows, where they are few enough to tell apart."""
    rulers: tuple[Any, Any] = ax.hlines, ax.vlines
    axes = zip(rulers, chart.bands, chart.blocks, chart.views, chart.views[::-1], strict=True)
    for draw, bands, block, (start, end), other in axes:
        tiles = range(start // block * block + block, end, block)
        if len(tiles) <= _MAX_GRID_LINES:
            draw(tiles, *other, colors="black", linewidth=0.5, alpha=0.35)
        if end - start <= _MAX_GRID_LINES:
            draw(range(start + 1, end), *other, colors="white", linewidth=0.3, alpha=0.5)
        edges = [band.start for band in bands if start < band.start < end]
        if len(edges) <= _MAX_GRID_LINES:
            draw(edges, *other, colors="white", linewidth=0.5, alpha=0.7)


def draw(chart: Chart, ax: Axes | None = None) -> Figure:
    views = chart.views
    if ax is None:
        ax = Picture(figsize=(6.4, 6.8)).add_axes((0.15, 0.15, 0.74, 0.64))
    legend = _paint(ax, chart)
    _draw_grid_lines(ax, chart)
    _mark_axis(ax.yaxis, chart.bands[0], views[0])
    _mark_axis(ax.xaxis, chart.bands[1], views[1])
    ax.set(xlim=views[1], ylim=views[0][::-1], xlabel="keys", ylabel="queries")
    ax.tick_params(which="major", labelsize=8, left=False, labelleft=False, right=True, labelright=True)
    ax.tick_params(which="minor", labelsize=8, length=0, labelbottom=False, labeltop=True)
    ax.tick_params(axis="x", which="minor", labelrotation=90)
    ax.set_title(chart.title, fontsize=9)
    ax.legend(
        handles=legend, loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, fontsize=8, frameon=False
    )
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def as_html(chart: Chart, caption: str) -> str:
    return with_caption(draw(chart), caption)


def with_caption(figure: Figure, caption: str) -> str:
    """Returns HTML that shows the caption above the picture."""
    assert isinstance(figure, Picture)
    text, png = html.escape(caption), base64.b64encode(figure._repr_png_()).decode()
    return f'<div><code>{text}</code><br><img alt="{text}" src="data:image/png;base64,{png}"></div>'
