"""Writes the figures of the README, docs/performance.md and docs/results.md, and draws the charts."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import charts, summary
from benchmarks.cases import CASES, FAMILIES
from benchmarks.markdown import frames_a_second, milliseconds, table, text, tflops, without_build
from benchmarks.records import FORWARD, RESULTS, TRAINING, Record, comparisons, current, fastest, load, valid
from benchmarks.summary import Cases

ROOT = Path(__file__).parents[1]
START, END = "<!-- figures: start -->", "<!-- figures: end -->"
_FIGURES = ("ms", "Frames/s", "TFLOP/s", "Speed-up", "Temporaries, GiB", "Peak, GiB", "Error", "Compile, s")
_HEADINGS = {
    "models": "Whole models",
    "main": "Main cases",
    "dense": "Unmasked and causal",
    "spans": "Spans, caches and options",
    "masks": "Other masks",
    "backends": "Other backends",
    "siblings": "Further sizes",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="default: benchmarks/results/*.json")
    parser.add_argument(
        "--docs",
        type=Path,
        help="the folder of performance.md, which also gets the full tables if it has no results.md",
    )
    parser.add_argument("--readme", type=Path, help="default: the project's, unless --docs is given")
    options = parser.parse_args(argv)
    docs = options.docs or ROOT / "docs"
    page, readme = docs / "performance.md", options.readme or (None if options.docs else ROOT / "README.md")
    tables = docs / "results.md" if (docs / "results.md").exists() else page
    try:
        devices = current([load(path) for path in options.results or sorted(RESULTS.glob("*.json"))])
        around = {path: _around_the_figures(path) for path in (page, tables, readme) if path}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not any(devices.values()):
        parser.error("the results hold no case: run `python -m benchmarks` first")
    for device, cases in devices.items():
        devices[device] = {name: cases[name] for name in (*CASES, *cases) if name in cases}
        for case in cases.values():
            _add_faster_forward(case)

    shown = max((device for device in devices if devices[device]), key=lambda each: _merit(devices[each]))
    pictures = charts.draw(shown, devices[shown], docs / "images")
    figures = {page: summary.for_performance_page(shown, devices[shown])}
    figures[page] += [f"![{caption}](images/{path.name})" for path, caption in pictures.items()]
    for device in sorted(devices, key=lambda device: device != shown):
        figures.setdefault(tables, []).extend(_device(device, devices[device]))
    if readme:
        figures[readme] = summary.for_readme(shown, devices[shown])
        chart = docs / "images" / "speed.png"
        if chart in pictures and chart.name not in "".join(around[readme]):
            link = Path(os.path.relpath(chart, readme.parent)).as_posix()
            figures[readme].append(f"![{pictures[chart]}]({link})")
    for path, (before, after) in around.items():
        path.write_text(before + "\n\n".join([START, *figures[path], END]) + after, encoding="utf-8")
    print("wrote", *around, *pictures)
    return 0


def _around_the_figures(path: Path) -> tuple[str, str]:
    before, _, rest = path.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{path} must have the lines {START} and {END}, between which the figures go")
    return before, after


def _merit(cases: Cases) -> tuple[bool, int, str]:
    """The summaries show the newest device that has at least half of the README's rows."""
    runs = [case["run"] for case in cases.values()]
    rows = min(len(summary.headlines(cases)), summary.MOST_ROWS // 2)
    return not runs[0]["small"], rows, max(run["started"] for run in runs)


def _add_faster_forward(case: Record) -> None:
    """Adds a peer: FA3's backward with its fastest forward, where those are from different builds."""
    flash3 = {
        comparison["name"]: (
            comparison,
            [x for x in valid(comparison, "peer") if x["name"].startswith("FA3")],
        )
        for comparison in comparisons(case)
    }
    if FORWARD not in flash3 or TRAINING not in flash3:
        return
    forward, (training, peers) = {x["name"]: x["ms"] for x in flash3[FORWARD][1]}, flash3[TRAINING]
    for peer in peers:
        if peer["name"] in forward and (gain := forward[peer["name"]] - min(forward.values())):
            name = f"{without_build(peer)} (with the faster forward)"
            training["contenders"].append({"name": name, "role": "peer", "ms": peer["ms"] - gain})


def _device(device: str, cases: Cases) -> list[str]:
    runs = {case["run"]["started"]: case["run"] for case in cases.values()}
    lines = []
    for _, run in sorted(runs.items()):
        own = {name: case for name, case in cases.items() if case["run"] is run}
        paces = {f"{x['turns']} turns of {x['turn_seconds']} s" for x in own.values() if "turns" in x}
        facts = [
            f"{run['started'][:10]} {run['started'][11:16]} UTC",
            " or ".join(sorted(paces)) or "single calls",
            f"{run['cpu_cores']} CPU cores",
            *([f"{run['workers']} workers"] if "workers" in run else []),
            *(f"{name} {version}" for name, version in run["versions"].items()),
        ]
        lines.append(f"- {text(', '.join(facts))}" + f": `{' '.join(own)}`" * (len(runs) > 1))
    blocks = [f"## {text(device)}", "\n".join(lines)]
    families = {_HEADINGS.get(family, family.capitalize()): names for family, names in FAMILIES.items()}
    for heading, names in (families | {"No longer run": [x for x in cases if x not in CASES]}).items():
        if rows := [row for name in names if name in cases for row in _case(name, cases[name])]:
            head = ("Work", *_FIGURES, "Others, in ms")
            blocks += [f"### {heading}", table(head, rows, numbers=range(1, len(head) - 1))]
    return blocks


def _case(name: str, case: Record) -> list[list[str]]:
    """Gives the case a row, and then each call of ours. A comparison's first row has the other contenders."""
    if "failure" in case:
        return [[f"`{name}`: this case failed."]]
    rows = [[f"**{text(case['title'])}** (`{name}`): {text(case['shape'])}"]]
    for comparison in case["comparisons"]:
        contenders = comparison["contenders"]
        others = "; ".join(_other(each, contenders[0]) for each in contenders if each["role"] != "ours")
        for ours in (each for each in contenders if each["role"] == "ours"):
            how = ours["name"].removeprefix("rtcwm_jax").lstrip(", ")
            label = comparison["name"] + f", {how}" * (how not in comparison["name"])
            rows.append([text(label), *_figures(ours, comparison), others if ours is contenders[0] else ""])
    return rows


def _other(contender: Record, ours: Record) -> str:
    name = text(contender["name"].replace("third-party ", ""))
    if "failure" in contender:
        return f"{name} failed"
    words = f"{name} {milliseconds(contender['ms'])}"
    if contender["role"] == "yardstick":
        return words + ("" if "failure" in ours else f" ({contender['ms'] / ours['ms']:.2f}x)")
    gib = contender.get("temporary_bytes", 0) / 2**30
    return words + f" with {gib:.1f} GiB" * (gib >= 0.5)


def _figures(ours: Record, comparison: Record) -> list[str]:
    if "failure" in ours:
        return ["failed", *[""] * (len(_FIGURES) - 1)]
    peer = fastest(comparison, "peer")
    return [
        milliseconds(ours["ms"]),
        frames_a_second(ours, comparison),
        tflops(ours, comparison),
        f"**{peer['ms'] / ours['ms']:.2f}x**" if peer else "",
        f"{ours['temporary_bytes'] / 2**30:.2f}" if "temporary_bytes" in ours else "",
        f"{ours['peak_bytes'] / 2**30:.1f}" if comparison.get("frames") and "peak_bytes" in ours else "",
        f"{max(ours['errors'].values()):.1e}" if "errors" in ours else "",
        f"{ours['compile_seconds']:.1f}" if "compile_seconds" in ours else "",
    ]


if __name__ == "__main__":
    sys.exit(main())
