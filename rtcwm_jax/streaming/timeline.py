"""Draws what a cache holds, and what its next step sees of that, with matplotlib."""

from collections.abc import Sequence
from typing import NamedTuple

_FILLS = {"seen": "#2f6fad", "held, not seen": "#d9d9d4", "new": "#f4a340"}
_MAX_LABELS = 32


class TimelineRow(NamedTuple):
    """The numbers of the frames or chunks that a cache holds, and of those its next step sees and adds."""

    name: str
    held: Sequence[int]
    seen: Sequence[int]
    new: Sequence[int]


def _cells(row: TimelineRow) -> list[tuple[int, str] | None]:
    """Returns the row's numbers in order with their states, and None for each gap of evicted ones."""
    states = dict.fromkeys(row.held, "held, not seen") | dict.fromkeys(row.seen, "seen")
    cells: list[tuple[int, str] | None] = []
    expected = 0
    for number, state in sorted((states | dict.fromkeys(row.new, "new")).items()):
        cells += [None] * (number > expected) + [(number, state)]
        expected = number + 1
    return cells


def timeline_html(rows: Sequence[TimelineRow], unit: str, caption: str) -> str:
    """Draws each row as numbered cells, and returns HTML. `unit` is what the numbers count."""
    from matplotlib.patches import Patch  # matplotlib is slow to import.

    from rtcwm_jax.masks.pictures.drawing import Picture, with_caption

    cells_by_row = [_cells(row) for row in rows]
    longest = max(12, *map(len, cells_by_row))
    figure = Picture(figsize=(8, 0.9 + 0.45 * len(cells_by_row)), layout="constrained")
    ax, stride = figure.add_subplot(), -(-longest // _MAX_LABELS)
    for y, cells in enumerate(cells_by_row):
        for state, fill in _FILLS.items():
            spans = [(x, 1) for x, cell in enumerate(cells) if cell and cell[1] == state]
            ax.broken_barh(spans, (y - 0.4, 0.8), facecolor=fill, edgecolor="white", linewidth=1 / stride)
        for x, cell in list(enumerate(cells))[::stride]:
            text, ink = (
                ("…", "black") if cell is None else (str(cell[0]), "white" if cell[1] == "seen" else "black")
            )
            ax.text(
                x + 0.5, y, text, color=ink, size=7, ha="center", va="center", rotation=90 * (len(text) > 3)
            )
    ax.set(xlim=(0, longest), ylim=(len(cells_by_row) - 0.5, -0.5), xticks=[], xlabel=unit, frame_on=False)
    ax.set_yticks(range(len(cells_by_row)), [row.name for row in rows], size=8)
    legend = [Patch(facecolor=fill, label=state) for state, fill in _FILLS.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=3, fontsize=8, frameon=False)
    return with_caption(figure, caption)
