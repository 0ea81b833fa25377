"""Reads stored runs, and picks the current figures from them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FORMAT = 1
RESULTS = Path(__file__).parent / "results"
FORWARD, TRAINING = "forward", "forward with backward"
_RUN_KEYS = ("started", "small", "device", "cpu_cores", "versions", "cases")

Record = dict[str, Any]


def load(path: Path) -> Record:
    try:
        run = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} must be a JSON file from `python -m benchmarks`: {error}") from error
    found = run.get("format") if isinstance(run, dict) else None
    if found != FORMAT:
        raise ValueError(f"{path} must be a benchmark result of format {FORMAT}, got format {found!r}")
    if missing := [key for key in _RUN_KEYS if key not in run]:
        raise ValueError(f"{path} must be a benchmark result of format {FORMAT}, but lacks {missing}")
    return run


def current(runs: Sequence[Record]) -> dict[str, dict[str, Record]]:
    """Returns each device's newest record of each case, with its run under "run"."""
    devices: dict[str, dict[str, Record]] = {}
    for run in sorted(runs, key=lambda run: run["started"]):
        cases = devices.setdefault(run["device"] + (", toy sizes" if run["small"] else ""), {})
        cases |= {name: case | {"run": run} for name, case in run["cases"].items()}
    return devices


def valid(comparison: Record, role: str) -> list[Record]:
    """Returns the contenders of one role that ran and were right."""
    return [each for each in comparison["contenders"] if each["role"] == role and "failure" not in each]


def fastest(comparison: Record, role: str) -> Record | None:
    return min(valid(comparison, role), key=lambda each: each["ms"], default=None)


def comparisons(case: Record) -> list[Record]:
    """Returns none for a failed case. The file keeps a disturbed case's times, but they are not results."""
    return [] if "failure" in case else case.get("comparisons", [])


def passes(case: Record) -> list[Record]:
    """Returns a case's comparisons, without its sweep over densities."""
    found = comparisons(case)
    return [each for each in found if each["name"] in (FORWARD, TRAINING) or each["density"] is None]


def speedup(comparison: Record) -> float | None:
    """Returns the fastest peer's time over that of our first contender, if both were right."""
    ours, peer = comparison["contenders"][0], fastest(comparison, "peer")
    return peer["ms"] / ours["ms"] if peer and "failure" not in ours else None


def failures(case: Record) -> list[str]:
    """Returns a line for each failure in a case."""
    if "failure" in case:
        return [case["failure"]]
    return [
        f"{comparison['name']}: {contender['name']}: {contender['failure']}"
        for comparison in case["comparisons"]
        for contender in comparison["contenders"]
        if "failure" in contender
    ]
