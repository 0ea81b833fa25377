"""Writes the measured tables into docs/performance.md, and draws the charts, from benchmark results."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import charts
from benchmarks.records import RESULTS, Record, current, fastest_peer, load

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- figures: start -->", "<!-- figures: end -->"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="default: benchmarks/results/*.json")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder that holds performance.md")
    options = parser.parse_args(argv)
    page = options.docs / "performance.md"
    try:
        devices = current([load(path) for path in options.results or sorted(RESULTS.glob("*.json"))])
        before, start, rest = page.read_text(encoding="utf-8").partition(START)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    _, end, after = rest.partition(END)
    if not devices:
        parser.error(f"{RESULTS} holds no results: run `python -m benchmarks` first")
    if not (start and end):
        parser.error(f"{page} must have the lines {START} and {END}, between which the figures go")

    # The charts are about peers, so they show the device that was compared with most of them.
    charted = max(devices, key=lambda device: len(charts.against_peers(devices[device])))
    pictures = charts.draw(charted, devices[charted], options.docs / "images")
    blocks = []
    for device, cases in devices.items():
        blocks += [f"## {_text(device)}", _provenance(cases)]
        if device == charted:
            blocks += [f"![{caption}](images/{path.name})" for path, caption in pictures.items()]
        blocks += [block for name, case in cases.items() for block in _case(name, case)]
    page.write_text(before + "\n\n".join([START, *blocks, END]) + after, encoding="utf-8")
    print("wrote", page, *pictures)
    return 0


def _provenance(cases: dict[str, Record]) -> str:
    runs = {case["run"]["started"]: case["run"] for case in cases.values()}
    lines = []
    for started, run in sorted(runs.items()):
        names = " ".join(name for name, case in cases.items() if case["run"] is run)
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        lines.append(f"- {started[:10]}, {run['cpu_cores']} CPU cores, {_text(versions)}: `--cases {names}`")
    return "\n".join(lines)


def _case(name: str, case: Record) -> list[str]:
    if "failure" in case:
        return [f"### {_text(name)}", "This case failed in its newest run."]
    rows = [["Work", "Contender", "ms", "TFLOP/s", "Speed-up", "Temporaries, GiB", "Compile, s", "Error"]]
    rows.append(["---", "---", *["---:"] * 6])
    for comparison in case["comparisons"]:
        for index, contender in enumerate(comparison["contenders"]):
            work = "" if index else _text(comparison["name"])
            rows.append([work, _text(contender["name"]), *_figures(contender, comparison)])
    kept = [column for column in zip(*rows, strict=True) if any(column[2:])]
    table = "\n".join(f"| {' | '.join(row)} |" for row in zip(*kept, strict=True))
    shape = _text(case["shape"])
    return [f"### {_text(case['title'])}", f"{shape[0].upper()}{shape[1:]}.", table]


def _figures(contender: Record, comparison: Record) -> list[str]:
    if "failure" in contender:
        return ["failed", *[""] * 5]
    ms, peer = contender["ms"], fastest_peer(comparison)
    does_the_job = contender["role"] != "yardstick"
    return [
        charts.milliseconds(ms),
        f"{comparison['flops'] / ms / 1e9:.0f}" if comparison["flops"] and does_the_job else "",
        f"**{peer['ms'] / ms:.2f}x**" if peer and contender["role"] == "ours" else "",
        f"{contender['temporary_bytes'] / 2**30:.2f}"
        if "temporary_bytes" in contender and does_the_job
        else "",
        f"{contender['compile_seconds']:.1f}" if "compile_seconds" in contender and does_the_job else "",
        f"{max(contender['errors'].values()):.1e}" if "errors" in contender else "",
    ]


def _text(words: str) -> str:
    return "".join(f"\\{letter}" if letter in "\\|<>[]*`" else letter for letter in " ".join(words.split()))


if __name__ == "__main__":
    sys.exit(main())
