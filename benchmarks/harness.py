"""The one way anything is measured here: prepare, check values, then time in interleaved rounds."""

import random
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks.records import Record
from rtcwm_jax.demo.oracle import BFLOAT16_TOLERANCE

# A contender's turn in a round: calls until either limit is reached.
TURN_SECONDS, TURN_CALLS = 0.06, 20
# A contender that takes longer than this for one call sits out every second round.
SLOW_SECONDS = 0.35
ALONE, IN_BACKGROUND, IN_FOREGROUND = range(3)

Role = Literal["ours", "peer", "yardstick"]
Check = Callable[[Sequence[Any]], dict[str, float]]


class Program:
    """Something to time. `call` returns only when the device has finished."""

    # Programs are prepared in rising order of this, so that background work overlaps the rest.
    stage = IN_FOREGROUND

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call

    def prepare(self) -> None:
        """Does the slow work of a first call, or starts it in the background."""

    def values(self) -> Sequence[Any]:
        """Runs once and returns the arrays to check."""
        return [self.call()]

    def facts(self) -> Record:
        """What is known besides time, once `values` has run."""
        return {}


@dataclass(frozen=True)
class Contender:
    """A peer does the same job as ours; a yardstick does other work of the same size."""

    name: str
    role: Role
    program: Program
    check: Check | None
    tolerance: float = BFLOAT16_TOLERANCE


@dataclass(frozen=True)
class Comparison:
    """Contenders timed together; the first is our default call."""

    name: str
    contenders: Sequence[Contender]
    flops: float | None = None
    rounds: int = 5
    density: float | None = None


@dataclass(frozen=True)
class Case:
    title: str
    shape: str
    comparisons: Sequence[Comparison]


@dataclass
class _Entry:
    contender: Contender
    label: str
    record: Record = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    runs: bool = True

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self.runs = False
        with recording_failure(self.record, self.label):
            yield
            self.runs = True


@contextmanager
def recording_failure(record: Record, label: str) -> Iterator[None]:
    """Turns an exception into `record["failure"]`, so that the rest of the run goes on."""
    try:
        yield
    except Exception as error:
        record["failure"] = f"{type(error).__name__}: {error}"[:2000]
        where = "".join(traceback.format_tb(error.__traceback__, limit=-3))
        print(f"  FAILED {label}\n{where}  {record['failure'][:500]}", flush=True)


def measure(case: Case) -> Record:
    groups = [
        [_Entry(contender, f"{comparison.name}: {contender.name}") for contender in comparison.contenders]
        for comparison in case.comparisons
    ]
    entries = [entry for group in groups for entry in group]
    start = time.perf_counter()
    for entry in sorted(entries, key=lambda entry: entry.contender.program.stage):
        began = time.perf_counter()
        with entry.attempt():
            entry.contender.program.prepare()
        if (seconds := time.perf_counter() - began) > 2:
            print(f"  {seconds:.0f} s to prepare {entry.label}", flush=True)
    for entry in entries:
        if entry.runs:
            with entry.attempt():
                _check(entry)
    print(f"  prepared and checked in {time.perf_counter() - start:.0f} s", flush=True)
    comparisons = [_time(*pair) for pair in zip(case.comparisons, groups, strict=True)]
    return {"title": case.title, "shape": case.shape, "comparisons": comparisons}


def _check(entry: _Entry) -> None:
    """Wrong values are a failure, but their time is still taken, as a help in finding the fault."""
    contender = entry.contender
    values = contender.program.values()
    entry.record |= contender.program.facts()
    if contender.check is None:
        return
    errors = contender.check(values)
    if all(error <= contender.tolerance for error in errors.values()):
        entry.record["errors"] = errors
    else:
        entry.record["failure"] = f"wrong values: {errors}, tolerance {contender.tolerance}"
        print(f"  FAILED {entry.label}: {entry.record['failure']}", flush=True)


def _time(comparison: Comparison, entries: list[_Entry]) -> Record:
    """A power-limited card's clock depends on what ran just before, so each round has a new order."""
    order = random.Random(0)
    for number in range(comparison.rounds):
        for entry in order.sample(entries, len(entries)):
            if entry.runs and not (number % 2 and min(entry.seconds) > SLOW_SECONDS):
                with entry.attempt():
                    entry.seconds += _turn(entry.contender.program)
    print(f"  {comparison.name}", flush=True)
    return {
        "name": comparison.name,
        "flops": comparison.flops,
        "density": comparison.density,
        "contenders": [_summarise(entry) for entry in entries],
    }


def _turn(program: Program) -> list[float]:
    seconds: list[float] = []
    while sum(seconds) < TURN_SECONDS and len(seconds) < TURN_CALLS:
        start = time.perf_counter()
        program.call()
        seconds.append(time.perf_counter() - start)
    return seconds


def _summarise(entry: _Entry) -> Record:
    record = {"name": entry.contender.name, "role": entry.contender.role, **entry.record}
    if entry.runs:
        samples = [round(seconds * 1e3, 4) for seconds in entry.seconds]
        record |= {"ms": statistics.median(samples), "samples_ms": samples}
        notes = [f"compile {record['compile_seconds']:.1f} s"] if "compile_seconds" in record else []
        notes += [f"{record['temporary_bytes'] / 2**30:.2f} GiB"] if "temporary_bytes" in record else []
        notes += [f"error {max(record['errors'].values()):.1e}"] if "errors" in record else []
        notes += ["WRONG"] if "failure" in record else []
        print(f"    {record['ms']:9.3f} ms  {record['name']}  {', '.join(notes)}", flush=True)
    return record
