"""The suite's options, selection and closing table. `pytest_rtcwm_jax` or conftest.py loads it."""

import contextlib
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

SUITE = Path(__file__).resolve().parent
PROPERTY = "rtcwm_parity"  # Results travel in test reports, which xdist carries from its workers.
# Each check that is left out, as (backend, dtype, refusal). The refusal is empty if the check is only slow.
LEFT_OUT = pytest.StashKey[list[tuple[str, str, str]]]()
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


@pytest.hookimpl(trylast=True)  # This runs after `-k`, so only the checks that were asked for count.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Leaves out the checks that a backend refuses here, and those that are slow here."""
    left_out = {item: why for item in items if (why := _why_left_out(item, config))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    config.stash[LEFT_OUT] = list(left_out.values())
    getattr(config, "workeroutput", {})[PROPERTY] = config.stash[LEFT_OUT]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under xdist only the workers collect, and each of them leaves out the same checks."""
    if left_out := getattr(node, "workeroutput", {}).get(PROPERTY):
        node.config.stash[LEFT_OUT] = left_out


def _why_left_out(item: pytest.Item, config: pytest.Config) -> tuple[str, str, str] | None:
    if item.path.resolve().parent != SUITE or not hasattr(item, "callspec"):
        return None
    if (check := item.callspec.params.get("check") or item.callspec.params.get("layer")) is None:
        return None
    from parity import plan  # It imports Flax, which is slow, so only a run of these checks does.

    committed = config.getoption("parity_fixtures") is None
    with contextlib.suppress(Exception):  # A malformed case must fail as its own test, not stop the run.
        if refusal := plan.refusal(check):
            # xla must take every call, so its check stays in and fails.
            return None if check.backend == "xla" else (check.backend, check.dtype, refusal)
        if not config.getoption("parity_full") and plan.is_slow(check, committed):
            return check.backend, check.dtype, ""
    return None


def _results(reporter: pytest.TerminalReporter, *outcomes: str) -> list[dict]:
    return [
        result | {"failed": outcome == "failed"}
        for outcome in outcomes
        for report in reporter.stats.get(outcome, [])
        if (result := dict(getattr(report, "user_properties", ())).get(PROPERTY))
    ]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    ran = _results(terminalreporter, "passed", "failed")
    left_out = terminalreporter.config.stash.get(LEFT_OUT, [])
    if terminalreporter.config.option.collectonly or not (ran or left_out):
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
    refusals = [(backend, dtype, refusal) for backend, dtype, refusal in left_out if refusal]
    for backend, reason in {name: why for name, _, why in sorted(refusals, reverse=True)}.items():
        if all(result["row"][2] != backend for result in ran):
            terminalreporter.line(f"{backend} did not run: {reason}")
    if slow := len(left_out) - len(refusals):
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
