"""Writes the tables of the README and docs/performance.md, and draws the charts, from benchmark results."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import charts
from benchmarks.cases import CASES, FAMILIES
from benchmarks.records import RESULTS, TRAINING, Record, current, failures, fastest, load, passes, speedup

ROOT = Path(__file__).parents[1]
START, END = "<!-- figures: start -->", "<!-- figures: end -->"
_FIGURES = ("ms", "Frames/s", "TFLOP/s", "Speed-up", "Temporaries, GiB", "Peak, GiB", "Compile, s", "Error")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="default: benchmarks/results/*.json")
    parser.add_argument("--docs", type=Path, help="the folder that holds performance.md")
    parser.add_argument("--readme", type=Path, help="default: the project's, unless --docs is given")
    options = parser.parse_args(argv)
    docs = options.docs or ROOT / "docs"
    page, readme = docs / "performance.md", options.readme or (None if options.docs else ROOT / "README.md")
    try:
        devices = current([load(path) for path in options.results or sorted(RESULTS.glob("*.json"))])
        around = {path: _around_the_figures(path) for path in (page, readme) if path}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not devices:
        parser.error(f"{RESULTS} holds no results: run `python -m benchmarks` first")
    for device, cases in devices.items():
        devices[device] = {name: cases[name] for name in (*CASES, *cases) if name in cases}

    # The README and the charts are about peers, so they show the device that was compared with most of them.
    shown = max(devices, key=lambda device: len(charts.against_peers(devices[device])))
    pictures = charts.draw(shown, devices[shown], docs / "images")
    blocks = []
    for device, cases in devices.items():
        blocks += [f"## {_text(device)}", _provenance(cases)]
        if device == shown:
            blocks += [f"![{caption}](images/{path.name})" for path, caption in pictures.items()]
        blocks += [block for name, case in cases.items() for block in _case(name, case)]
    for path, (before, after) in around.items():
        figures = blocks if path is page else _summary(shown, devices[shown])
        path.write_text(before + "\n\n".join([START, *figures, END]) + after, encoding="utf-8")
    print("wrote", *around, *pictures)
    return 0


def _around_the_figures(path: Path) -> tuple[str, str]:
    before, _, rest = path.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{path} must have the lines {START} and {END}, between which the figures go")
    return before, after


def _summary(device: str, cases: dict[str, Record]) -> list[str]:
    """Tabulates the main cases, and any other in which we are slower than a peer or something failed."""
    rows = [["Work", "Forward", "With backward"], ["---"] * 3]
    for name, case in cases.items():
        loses = any(charts.is_slower(speedup(each) or 1) for each in passes(case))
        if loses or failures(case) or name in FAMILIES["models"] + FAMILIES["main"] + FAMILIES["dense"]:
            cells = {each["name"] == TRAINING: _verdict(each) for each in reversed(passes(case))}
            forward = cells.get(False, "" if cells else "failed")
            rows.append([_text(case.get("title", name)), forward, cells.get(True, "")])
    ratios = charts.against_peers(cases).values()
    names = [each["name"] for case in cases.values() for one in passes(case) for each in one["contenders"]]
    if not any("FA3" in name for name in names):
        flash3 = "FlashAttention-3 was not among the peers, and is faster than they are."
    elif any("third-party" in name for name in names):
        flash3 = "FA3 is FlashAttention-3, in third-party builds."
        if any("JAX build" in name for name in names):
            flash3 += " The only one with a backward has the slower forward, which favours us there."
    else:
        flash3 = "FA3 is FlashAttention-3."
    losses = f"{sum(map(charts.is_slower, ratios))} of {len(ratios)} comparisons"
    days = " and ".join(sorted({case["run"]["started"][:10] for case in cases.values()}))
    lead = (
        f"On one {_text(device)} ({days}), we are slower than the fastest peer in {losses}; "
        "each has its row here."
    )
    return [f"{lead}\n{flash3}", _table(rows)]


def _verdict(comparison: Record) -> str:
    ours = comparison["contenders"][0]
    if "failure" in ours:
        return "failed"
    parts = [f"{charts.milliseconds(ours['ms'])} ms"]
    if (frames := comparison.get("frames")) and comparison["name"] != TRAINING:
        parts.append(f"{frames / ours['ms'] * 1e3:.1f} frames/s without the VAE")
    for role, form in (("peer", "**{}** {}"), ("yardstick", "for scale, {} {}")):
        if other := fastest(comparison, role):
            ratio, name = other["ms"] / ours["ms"], _text(re.sub(r" \(.*\)$", "", other["name"]))
            parts.append(form.format(f"{ratio:.2f}x{' (slower)' * charts.is_slower(ratio)}", name))
    if any(each["role"] == "peer" and "failure" in each for each in comparison["contenders"]):
        parts.append("a peer failed")
    return "; ".join(parts)


def _provenance(cases: dict[str, Record]) -> str:
    runs = {case["run"]["started"]: case["run"] for case in cases.values()}
    lines = []
    for _, run in sorted(runs.items()):
        names = " ".join(name for name, case in cases.items() if case["run"] is run and name in CASES)
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        flags = f"--workers {run['workers']} " if "workers" in run else ""
        machine = f"{run['cpu_cores']} CPU cores, {_text(versions)}"
        lines.append(f"- {_when(run)}, {machine}" + (f": `{flags}--cases {names}`" if names else ""))
    return "\n".join(lines)


def _when(run: Record) -> str:
    return f"{run['started'][:10]} {run['started'][11:16]} UTC"


def _case(name: str, case: Record) -> list[str]:
    if "failure" in case:
        return [f"### {_text(name)}", f"This case failed in its newest run, of {_when(case['run'])}."]
    rows = [["Work", "Contender", *_FIGURES], ["---", "---", *["---:"] * len(_FIGURES)]]
    for comparison in case["comparisons"]:
        for index, contender in enumerate(comparison["contenders"]):
            work = "" if index else _text(comparison["name"])
            rows.append([work, _text(contender["name"]), *_figures(contender, comparison)])
    kept = [column for column in zip(*rows, strict=True) if any(column[2:])]
    shape = _text(case["shape"])
    pace = f"{case['turns']} turns of {case['turn_seconds']} s" if "turns" in case else "single calls"
    label = f"`{name}`" if name in CASES else f"`{name}` (no longer run)"
    about = f"{shape[0].upper()}{shape[1:]}. Case {label}, timed in {pace}, {_when(case['run'])}."
    return [f"### {_text(case['title'])}", about, _table(list(zip(*kept, strict=True)))]


def _figures(contender: Record, comparison: Record) -> list[str]:
    if "failure" in contender:
        return ["failed", *[""] * (len(_FIGURES) - 1)]
    ms, peer, ours = contender["ms"], fastest(comparison, "peer"), comparison["contenders"][0]
    does_the_job, ratio = contender["role"] != "yardstick", ""
    if peer and contender["role"] == "ours":
        ratio = f"**{peer['ms'] / ms:.2f}x**"
    elif not does_the_job and "failure" not in ours:
        ratio = f"({ms / ours['ms']:.2f}x)"
    frames = comparison.get("frames")
    return [
        charts.milliseconds(ms),
        f"{frames / ms * 1e3:.1f}" if frames else "",
        f"{comparison['flops'] / ms / 1e9:.0f}" if comparison["flops"] and does_the_job else "",
        ratio,
        f"{contender['temporary_bytes'] / 2**30:.2f}"
        if "temporary_bytes" in contender and does_the_job
        else "",
        f"{contender['peak_bytes'] / 2**30:.1f}" if frames and "peak_bytes" in contender else "",
        f"{contender['compile_seconds']:.1f}" if "compile_seconds" in contender and does_the_job else "",
        f"{max(contender['errors'].values()):.1e}" if "errors" in contender else "",
    ]


def _table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _text(words: str) -> str:
    return "".join(f"\\{letter}" if letter in "\\|<>[]*`" else letter for letter in " ".join(words.split()))


if __name__ == "__main__":
    sys.exit(main())
