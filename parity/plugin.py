"""The suite's options and its closing table. conftest.py loads it, or `pytest_rtcwm_jax` before it."""

import itertools
from collections import defaultdict
from pathlib import Path

import pytest

SUITE = Path(__file__).resolve().parent
PROPERTY = "rtcwm_parity"  # results travel in test reports, which xdist carries from its workers
HEADINGS = ("original", "kind", "backend", "dtype", "checks", "worst error", "of tolerance", "result")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity", "parity with the PyTorch originals")
    group.addoption(
        "--parity-fixtures", metavar="DIR", help="check these dumps; `--fixtures DIR` does the same"
    )
    group.addoption(
        "--parity-full", action="store_true", help="also run the checks that are slow on this machine"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    """pytest owns `--fixtures` as a flag and takes DIR for a test path: claim both if the suite is named."""
    folder = dict(itertools.pairwise(config.invocation_params.args)).get("--fixtures")
    if folder not in config.args:
        return
    others = list(config.args)
    others.remove(folder)
    if any(_names_the_suite(argument) for argument in others):
        config.option.showfixtures = False
        config.option.parity_fixtures = folder
        config.args[:] = others


def _names_the_suite(argument: str) -> bool:
    return argument.split(".")[0] == "parity" or Path(argument).resolve().is_relative_to(SUITE)


def _results(reporter: pytest.TerminalReporter, *outcomes: str) -> list[dict]:
    return [
        result | {"failed": outcome == "failed"}
        for outcome in outcomes
        for report in reporter.stats.get(outcome, [])
        if (result := dict(getattr(report, "user_properties", ())).get(PROPERTY))
    ]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    ran, skipped = _results(terminalreporter, "passed", "failed"), _results(terminalreporter, "skipped")
    if not ran and not skipped:
        return
    groups = defaultdict(list)
    for result in ran:
        groups[tuple(result["row"])].append(result)
    table = [HEADINGS, *((*row, *_summary(results)) for row, results in sorted(groups.items()))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    terminalreporter.section("parity with the PyTorch originals")
    for cells in table:
        terminalreporter.line("  ".join(map(str.ljust, cells, widths)).rstrip())
    # A green run must not hide that a whole backend was left out.
    # bfloat16 comes last and so gives the reason: a refusal of float32 would hide that the device is missing.
    refusals = [(*result["row"][2:4], result["refusal"]) for result in skipped if "refusal" in result]
    for backend, reason in {name: why for name, _, why in sorted(refusals, reverse=True)}.items():
        if all(result["row"][2] != backend for result in ran):
            terminalreporter.line(f"{backend} did not run: {reason}")
    if slow := sum(result.get("slow", False) for result in skipped):
        terminalreporter.line(f"{slow} slow checks were left out; --parity-full runs them")


def _summary(results: list[dict]) -> tuple[str, ...]:
    errors = [result["error"] for result in results if "error" in result]
    shares = [result["share"] for result in results if "share" in result]
    failures = sum(result["failed"] for result in results)
    return (
        str(len(results)),
        f"{max(errors):.1e}" if any(errors) else "-" if failures else "0",
        f"{max(shares):.0%}" if shares else "-" if failures else "exact",
        f"{failures} FAILED" if failures else "ok",
    )
