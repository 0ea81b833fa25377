"""Draws the charts of the README and of docs/performance.md. A contender that failed is never drawn."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter

from benchmarks.markdown import milliseconds, without_build, work
from benchmarks.records import FORWARD, TRAINING, Record, comparisons, valid
from benchmarks.summary import headlines, is_slower, with_peers

COLOURS = {"ours": "#1f6fd0", "peer": "#e08a2b", "yardstick": "#b4b9c0"}
SLOWER = "#c8372d"
# The README's chart shows these against what a torch user runs today, where that is among the peers.
_FAMILIAR = (
    ("wan-chunk", "generate", "torch.compile"),
    ("wan-gradient", TRAINING, "torch.compile"),
    ("span-slower-peers", TRAINING, "FlexAttention"),
    ("selection", FORWARD, "FlexAttention"),
    ("streaming", FORWARD, "FA3"),
)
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
            ("speed.png", "Time, where shorter is better", _times(cases)),
            ("speedups.png", "Speed-up over the fastest peer", _speedups(cases)),
            ("density.png", "Time against the share of tiles kept", _density(cases)),
        ):
            if figure is not None:
                figure.suptitle(f"{caption}: {device}")
                figure.savefig(folder / name)
                saved[folder / name] = caption
    return saved


def _times(cases: dict[str, Record]) -> Figure | None:
    found = {(name, comparison["name"]): comparison for name, comparison, _ in with_peers(cases)}
    wanted = [each for each in _FAMILIAR if each[:2] in found]
    pairs = []
    for name, kind, start in wanted or [(name, each["name"], "") for name, each, _ in headlines(cases)[:5]]:
        comparison = found[name, kind]
        peers = valid(comparison, "peer")
        peer = min(peers, key=lambda each: (not each["name"].startswith(start), each["ms"]))
        # One case's title lists its peers, which the bars name here.
        title = work({"title": cases[name]["title"].partition(", against")[0]}, comparison)
        pairs.append((title, comparison["contenders"][0], peer))
    if not pairs:
        return None
    figure = Figure(figsize=(9, 0.7 + 0.85 * len(pairs)))
    for axes, (title, ours, peer) in zip(
        figure.subplots(len(pairs), squeeze=False)[:, 0], pairs, strict=True
    ):
        times = [ours["ms"], peer["ms"]]
        bars = axes.barh([1, 0], times, height=0.85, color=[COLOURS["ours"], COLOURS["peer"]])
        axes.bar_label(bars, [f"{milliseconds(ms)} ms" for ms in times], padding=4)
        names = [f"rtcwm_jax: {times[1] / times[0]:.2f}x the speed", without_build(peer)]
        axes.set(xlim=(0, 1.15 * max(times)), xticks=[], yticks=[1, 0], yticklabels=names, frame_on=False)
        axes.tick_params(length=0)
        axes.set_title(title, loc="left", size="medium", weight="bold", pad=3)
    return figure


def _speedups(cases: dict[str, Record]) -> Figure | None:
    speedups = {work(cases[name], comparison): ratio for name, comparison, ratio in with_peers(cases)}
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
