"""`plot_mask`, and the picture that a notebook shows for a mask."""

import base64
import html
import io
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from pallas_kernels.tables import count_tiles
from rtcwm_jax import checks
from rtcwm_jax.geometry import ROLE_NAMES
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.blocks import BlockSelection, pair_mask
from rtcwm_jax.pictures.outline import Band, Outline, Range, legible, outline

_SKIPPED, _PARTIAL, _FULL = range(3)  # then one colour for the keys of each role
_COLOURS = ("#f1f1ee", "#f4a340", "#2f6fad", "#5d6572", "#1b9e85", "#2f6fad")
_TILE = 128
# A view of at most this many rows shows single pairs, and no picture has more cells along an axis.
_MAX_CELLS = 1024
# The largest mask there can be, in tiles of the default size.
_MAX_TILES = (checks.MAX_ROWS // _TILE) ** 2
_MAX_LABELS = 28
_MAX_GRID_LINES = 64

Tiles = Bool[np.ndarray, "q_tiles kv_tiles"]


class _Picture(Figure):
    """Shows itself in a notebook, and unlike pyplot's figures is freed when dropped."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def _checked_view(name: str, view: Any, rows: int) -> Range:
    if view is None:
        return 0, rows
    if not isinstance(view, tuple | list) or len(view) != 2:
        raise ValueError(f"{name} must be (first row, end row), got {view!r}")
    start = checks.static_int(f"the first row of {name}", view[0], 0, rows - 1)
    return start, checks.static_int(f"the end row of {name}", view[1], start + 1, rows)


def _cell_edges(view: Range, block: int) -> Int[np.ndarray, " cells+1"]:
    """Whole tiles that cover the view. If they are too many for the screen, one stands for several."""
    step = block * count_tiles(count_tiles(view[1] - view[0], block), _MAX_CELLS)
    return np.arange(view[0] // block * block, view[1] + step, step, dtype=np.int32)


def _paint(
    ax: Axes, shape: Outline, full: Tiles, partial: Tiles, blocks: Range, views: tuple[Range, Range]
) -> list[Patch]:
    """Draws the view, and returns its legend."""
    by_pair = max(end - start for start, end in views) <= _MAX_CELLS
    down, across = (_cell_edges(view, 1 if by_pair else b) for view, b in zip(views, blocks, strict=True))
    queries, keys = down[:-1], across[:-1]
    tile = np.ix_(queries // blocks[0], keys // blocks[1])
    seen = shape.runs.allowed(queries, keys)[0, 0] if by_pair else full[tile]

    key_colour, word = np.full(len(keys), _FULL), "allowed" if by_pair else "full"
    names = {_FULL: word, _PARTIAL: "hidden in a partial tile" if by_pair else "partial", _SKIPPED: "skipped"}
    for band in shape.kv_bands:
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
    """Row numbers as major ticks, and as minor ones the names of the bands that have room for one."""
    axis.set_major_locator(MaxNLocator(5, integer=True))
    axis.set_major_formatter("{x:,.0f}")
    room, labels = (view[1] - view[0]) / _MAX_LABELS, dict[float, str]()
    for band in sorted(legible(bands, view, room), key=lambda band: band.start - band.end):
        middle = (band.start + band.end) / 2
        if all(abs(middle - other) >= 0.8 * room for other in labels):
            labels[middle] = f"{band.kind} {band.number}".strip()
    axis.remove_overlapping_locs = False
    axis.set_ticks(list(labels), list(labels.values()), minor=True)


def _rule(ax: Axes, shape: Outline, blocks: Range, views: tuple[Range, Range]) -> None:
    """Lines between bands, tiles and single rows, where they are few enough to tell apart."""
    rulers: tuple[Any, Any] = ax.hlines, ax.vlines
    axes = zip(rulers, (shape.q_bands, shape.kv_bands), blocks, views, views[::-1], strict=True)
    for draw, bands, block, (start, end), other in axes:
        tiles = range(start // block * block + block, end, block)
        if len(tiles) <= _MAX_GRID_LINES:
            draw(tiles, *other, colors="black", linewidth=0.5, alpha=0.35)
        if end - start <= _MAX_GRID_LINES:
            draw(range(start + 1, end), *other, colors="white", linewidth=0.3, alpha=0.5)
        edges = [band.start for band in bands if start < band.start < end]
        if len(edges) <= _MAX_GRID_LINES:
            draw(edges, *other, colors="white", linewidth=0.5, alpha=0.7)


def _summary(shape: Outline, full: Tiles, partial: Tiles, blocks: Range, head_dim: int) -> str:
    pairs, visited = shape.count_pairs(), int(full.sum() + partial.sum())
    q_rows, kv_rows, cut = shape.runs.q_rows, shape.runs.kv_rows, partial.sum()
    waste = 1 - pairs / (visited * blocks[0] * blocks[1]) if visited else 0
    flops = EngFormatter("FLOP", places=1)(4 * pairs * head_dim)
    return (
        f"{q_rows:,} x {kv_rows:,} rows, {pairs / (q_rows * kv_rows):.1%} of pairs allowed\n"
        f"{visited:,} of {full.size:,} tiles of {blocks[0]} x {blocks[1]} visited, {cut:,} partial\n"
        f"{flops} forward per head of {head_dim}; {waste:.1%} of tile work wasted"
    )


def plot_mask(
    mask: Any,
    *,
    block_q: int | None = None,
    block_kv: int | None = None,
    queries: Range | None = None,
    keys: Range | None = None,
    sample: int = 0,
    head: int = 0,
    head_dim: int = 128,
    ax: Axes | None = None,
) -> Figure:
    """Draws a mask's full, partial and skipped tiles, under a summary of the work in the whole mask.

    Args:
        mask: any concrete mask that `attention` takes.
        block_q, block_kv: the rows in a tile. By default a `BlockSelection`'s own, and otherwise 128.
        queries, keys: `(first row, end row)` to zoom to. Up to 1024 rows, single pairs are drawn.
        sample, head: which to draw, if the mask has several.
        head_dim: for the FLOPs, which are 4 * allowed pairs * head_dim.
        ax: axes to draw in. By default a new figure that pyplot does not know of.
    """
    own = (mask.block_q, mask.block_kv) if isinstance(mask, BlockSelection) else (_TILE, _TILE)
    if not isinstance(mask, Mask):
        mask = pair_mask(mask, *(1, 1, *np.shape(mask))[-2:])
    blocks = (
        checks.static_int("block_q", own[0] if block_q is None else block_q, 1),
        checks.static_int("block_kv", own[1] if block_kv is None else block_kv, 1),
    )
    batch, heads, q_rows, kv_rows = mask.shape
    if (tiles := count_tiles(q_rows, blocks[0]) * count_tiles(kv_rows, blocks[1])) > _MAX_TILES:
        raise ValueError(
            f"block_q and block_kv must make at most {_MAX_TILES:,} tiles, got {tiles:,}; "
            "zoom with queries= and keys= to see single pairs"
        )
    views = _checked_view("queries", queries, q_rows), _checked_view("keys", keys, kv_rows)
    shape = outline(mask, sample, head)
    full, partial = (np.asarray(flags[0, 0]) for flags in shape.runs.tiles(*blocks))
    title = _summary(shape, full, partial, blocks, checks.static_int("head_dim", head_dim, 1))
    choices = (("sample", sample, batch), ("head", head, heads))
    which = "".join(f"{name} {index} of {count}, " for name, index, count in choices if count > 1)

    if ax is None:
        ax = _Picture(figsize=(6.4, 6.8)).add_axes((0.15, 0.15, 0.74, 0.64))
    legend = _paint(ax, shape, full, partial, blocks, views)
    _rule(ax, shape, blocks, views)
    _mark_axis(ax.yaxis, shape.q_bands, views[0])
    _mark_axis(ax.xaxis, shape.kv_bands, views[1])
    ax.set(xlim=views[1], ylim=views[0][::-1], xlabel="keys", ylabel="queries")
    ax.tick_params(which="major", labelsize=8, left=False, labelleft=False, right=True, labelright=True)
    ax.tick_params(which="minor", labelsize=8, length=0, labelbottom=False, labeltop=True)
    ax.tick_params(axis="x", which="minor", labelrotation=90)
    ax.set_title(which + title, fontsize=9)
    ax.legend(
        handles=legend, loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, fontsize=8, frameon=False
    )
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def mask_html(mask: Mask) -> str:
    """The mask's summary over its picture."""
    rows = max(mask.shape[2:])
    tiny_blocks = isinstance(mask, BlockSelection) and rows > _MAX_CELLS * min(mask.block_q, mask.block_kv)
    block = _TILE if tiny_blocks else None
    figure = plot_mask(mask, block_q=block, block_kv=block)
    assert isinstance(figure, _Picture)
    text, png = html.escape(repr(mask)), base64.b64encode(figure._repr_png_()).decode()
    return f'<div><code>{text}</code><br><img alt="{text}" src="data:image/png;base64,{png}"></div>'
