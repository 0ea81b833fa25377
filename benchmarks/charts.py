"""Draws the charts of the README and of docs/performance.md. A contender that failed is never drawn."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter

from benchmarks.records import FORWARD, TRAINING, Record, comparisons, passes, speedup, valid

COLOURS = {"ours": "#1f6fd0", "peer": "#e08a2b", "yardstick": "#b4b9c0"}
SLOWER = "#c8372d"
STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
    "text.parse_math": False,
}


def draw(device: str, cases: dict[str, Record], folder: Path) -> dict[Path, str]:
    """Saves each chart that `cases` has the figures for, and returns the files with their captions."""
    folder.mkdir(exist_ok=True)
    saved = {}
    with matplotlib.rc_context(STYLE):
        for name, caption, figure in (
            ("speed.png", "Time on the training span", _training_span(cases)),
            ("speedups.png", "Speed-up over the fastest peer", _speedups(cases)),
            ("density.png", "Time against the share of tiles kept", _density(cases)),
        ):
            if figure is not None:
                figure.suptitle(f"{caption}: {device}")
                figure.savefig(folder / name)
                saved[folder / name] = caption
    return saved


def milliseconds(ms: float) -> str:
    return f"{ms:.{1 if ms >= 20 else 2 if ms >= 1 else 3}f}"


def is_slower(ratio: float) -> bool:
    return round(ratio, 2) < 1


def against_peers(cases: dict[str, Record]) -> dict[str, float]:
    """Returns our speed-up over the fastest peer, wherever there is one."""
    return {
        case["title"] + ", with backward" * (comparison["name"] == TRAINING): ratio
        for case in cases.values()
        for comparison in passes(case)
        if (ratio := speedup(comparison))
    }


def _training_span(cases: dict[str, Record]) -> Figure | None:
    both = [each for each in comparisons(cases.get("span", {})) if each["name"] in (FORWARD, TRAINING)]
    if not both:
        return None
    figure = Figure(figsize=(10, 4.6))
    for axes, comparison in zip(figure.subplots(len(both), squeeze=False)[:, 0], both, strict=True):
        ours = [each for each in comparison["contenders"][:1] if "failure" not in each]
        shown = ours + valid(comparison, "peer") + valid(comparison, "yardstick")
        times = [each["ms"] for each in shown]
        bars = axes.barh(
            [each["name"] for each in shown], times, color=[COLOURS[each["role"]] for each in shown]
        )
        axes.bar_label(bars, [milliseconds(ms) for ms in times], padding=3)
        axes.set(xlabel=f"{comparison['name']}, ms", xmargin=0.15)
        axes.invert_yaxis()
    figure.supxlabel(
        f"{cases['span']['shape']}, bfloat16. Shorter is better; grey is for scale.", size="small"
    )
    return figure


def _speedups(cases: dict[str, Record]) -> Figure | None:
    speedups = against_peers(cases)
    if not speedups:
        return None
    figure = Figure(figsize=(10, 1.2 + 0.22 * len(speedups)))
    axes = figure.subplots()
    # Bars start at 1 on a logarithmic axis, so half the speed is as long a bar as twice the speed.
    ratios = np.array(list(speedups.values()))
    colours = [SLOWER if is_slower(ratio) else COLOURS["ours"] for ratio in ratios]
    bars = axes.barh(list(speedups), np.log2(ratios), color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
    axes.axvline(0, color="black", linewidth=0.8)
    reach = 1.2 * max(1, *abs(np.log2(ratios)))
    axes.xaxis.set(major_locator=MultipleLocator(1), major_formatter=lambda power, _: f"{2**power:.2g}x")
    axes.set(xlabel="the peer's time over ours: left, we are slower", xlim=(-reach, reach), ymargin=0.01)
    axes.invert_yaxis()
    return figure


def _density(cases: dict[str, Record]) -> Figure | None:
    sweep = [each for each in comparisons(cases.get("selection", {})) if each["density"] is not None]
    if not sweep:
        return None
    lines: dict[tuple[str, str], dict[float, float]] = {}
    for comparison in sorted(sweep, key=lambda each: each["density"]):
        for role in COLOURS:
            for each in valid(comparison, role):
                lines.setdefault((each["name"], role), {})[comparison["density"]] = each["ms"]
    figure = Figure(figsize=(8, 4.2))
    axes = figure.subplots()
    for (name, role), times in lines.items():
        if role == "yardstick":
            axes.axhline(min(times.values()), color=COLOURS[role], linestyle="--", label=name)
        else:
            axes.plot(list(times), list(times.values()), marker="o", color=COLOURS[role], label=name)
    axes.set(xlabel="tiles kept", ylabel="forward, ms", xlim=(0, 1.03), ylim=(0, None))
    axes.set_title(cases["selection"]["shape"], size="small")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return figure
