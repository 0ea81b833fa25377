"""Draws what a cache holds, and what its next step sees of that, with matplotlib."""

from collections.abc import Sequence
from typing import NamedTuple

_FILLS = {"seen": "#2f6fad", "held, not seen": "#d9d9d4", "new": "#f4a340"}
_MAX_LABELS = 32


class TimelineRow(NamedTuple):
    """The numbers of the frames or chunks that a cache holds, that its next step sees, and that it brings."""

    name: str
    held: Sequence[int]
    seen: Sequence[int]
    new: Sequence[int]


def _cells(lane: TimelineRow) -> list[tuple[int, str] | None]:
    """The lane's numbers in order with their states, and None where some are gone."""
    states = dict.fromkeys(lane.held, "held, not seen") | dict.fromkeys(lane.seen, "seen")
    cells: list[tuple[int, str] | None] = []
    expected = 0
    for number, state in sorted((states | dict.fromkeys(lane.new, "new")).items()):
        cells += [None] * (number > expected) + [(number, state)]
        expected = number + 1
    return cells


def timeline_html(lanes: Sequence[TimelineRow], unit: str, caption: str) -> str:
    """A row of numbered cells for each lane. `unit` is what the numbers count."""
    from matplotlib.patches import Patch  # matplotlib is slow to import.

    from rtcwm_jax.masks.pictures.drawing import Picture, with_caption

    rows = [_cells(lane) for lane in lanes]
    longest = max(12, *map(len, rows))
    figure = Picture(figsize=(8, 0.9 + 0.45 * len(rows)), layout="constrained")
    ax, every = figure.add_subplot(), -(-longest // _MAX_LABELS)
    for y, row in enumerate(rows):
        for state, fill in _FILLS.items():
            spans = [(x, 1) for x, cell in enumerate(row) if cell and cell[1] == state]
            ax.broken_barh(spans, (y - 0.4, 0.8), facecolor=fill, edgecolor="white", linewidth=1 / every)
        for x, cell in list(enumerate(row))[::every]:
            text, ink = (
                ("…", "black") if cell is None else (str(cell[0]), "white" if cell[1] == "seen" else "black")
            )
            ax.text(
                x + 0.5, y, text, color=ink, size=7, ha="center", va="center", rotation=90 * (len(text) > 3)
            )
    ax.set(xlim=(0, longest), ylim=(len(rows) - 0.5, -0.5), xticks=[], xlabel=unit, frame_on=False)
    ax.set_yticks(range(len(rows)), [lane.name for lane in lanes], size=8)
    legend = [Patch(facecolor=fill, label=state) for state, fill in _FILLS.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=3, fontsize=8, frameon=False)
    return with_caption(figure, caption)
