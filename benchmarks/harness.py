"""Measures a case: compiles its contenders, checks their values, and times them in interleaved turns."""

import importlib
import math
import random
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks.idle import gpu_watch
from benchmarks.records import Record
from rtcwm_jax.reference.tolerance import BFLOAT16_TOLERANCE

# A peer or yardstick that is this many times slower than the best of its role takes no more turns.
_FAR_BEHIND = 1.12
DISTURBED = "other work ran on the GPU while this case was timed"
# How long to wait for an idle GPU, before a case is timed and after.
_IDLE_SECONDS_BEFORE, _IDLE_SECONDS_AFTER = 4, 0.5

Role = Literal["ours", "peer", "yardstick"]
Check = Callable[[Sequence[Any]], dict[str, float]]


@dataclass(frozen=True)
class Pace:
    """By default a turn is long enough for the card to settle at its power limit."""

    turn_seconds: float = 0.4
    turns: int = 5


class Program:
    """A program is what gets timed. `call` starts it, and `wait` returns when the device has finished."""

    # The warm-up lasts this share of a turn.
    warm_up = 0.1

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call
        # These go into the record beside the time and the errors.
        self.facts: Record = {}

    def prepare(self) -> None:
        """Compiles, in parallel with other cases. It must hold no more memory afterwards than before."""
        self.wait(self.call())

    def queue(self, calls: int) -> Any:
        """Starts `calls` calls, and returns the last one's result."""
        for _ in range(calls - 1):
            self.call()
        return self.call()

    def wait(self, result: Any) -> None:
        """Blocks until `result` is ready. By default, `call` has already waited."""

    def values(self) -> Sequence[Any]:
        """Runs once and returns the arrays to check."""
        return [self.call()]


def from_peer(module: str, build: Callable[[Any], Sequence[Program]]) -> Sequence[Program]:
    """Imports a module of `benchmarks.peers`, and returns the programs that `build` makes with it.

    If either step raises, it returns a forward and a training program that fail with that error.
    """
    try:
        return build(importlib.import_module(f"benchmarks.peers.{module}"))
    except Exception as error:
        failed: Future = Future()
        failed.set_exception(error)
        return [Program(failed.result)] * 2


@dataclass(frozen=True)
class Contender:
    """A peer does the same job as ours; a yardstick does other work, to give a scale."""

    name: str
    role: Role
    program: Program
    check: Check | None
    tolerance: float = BFLOAT16_TOLERANCE


@dataclass(frozen=True)
class Comparison:
    """These contenders are timed in turns. The first is the call of ours that the case is about."""

    name: str
    contenders: Sequence[Contender]
    flops: float | None = None
    density: float | None = None
    most_turns: float = math.inf
    frames: int | None = None  # A model's call makes, or trains on, this many frames of video.


@dataclass(frozen=True)
class BenchmarkCase:
    title: str
    shape: str
    comparisons: Sequence[Comparison]


@dataclass
class _Entry:
    contender: Contender
    label: str
    record: Record = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    calls: int = 1
    runs: bool = True

    def attempt(self, step: Callable[..., None], *arguments: Any) -> None:
        """Takes a step unless an earlier one failed."""
        if not self.runs:
            return
        self.runs = False
        with recording_failure(self.record, self.label):
            step(self, *arguments)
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


def measure(case: BenchmarkCase, pace: Pace, wait_for_the_machine: Callable[[], None]) -> Record:
    """Compiles every contender, waits until no other case runs, checks all values, and then times."""
    groups = [
        [_Entry(contender, f"{comparison.name}: {contender.name}") for contender in comparison.contenders]
        for comparison in case.comparisons
    ]
    entries = [entry for group in groups for entry in group]
    for entry in entries:
        entry.attempt(_prepare)
    falls_idle = gpu_watch()
    wait_for_the_machine()
    was_idle = falls_idle(_IDLE_SECONDS_BEFORE)
    start = time.perf_counter()
    print(f"{case.title}: {case.shape}", flush=True)
    for entry in entries:
        entry.attempt(_check)
    comparisons = [_time(*pair, pace) for pair in zip(case.comparisons, groups, strict=True)]
    stayed_idle = was_idle and falls_idle(_IDLE_SECONDS_AFTER)
    if not stayed_idle:
        print(f"  FAILED: {DISTURBED}", flush=True)
    return ({} if stayed_idle else {"failure": DISTURBED}) | {
        "title": case.title,
        "shape": case.shape,
        "comparisons": comparisons,
        "turn_seconds": pace.turn_seconds,
        "turns": pace.turns,
        "seconds": round(time.perf_counter() - start, 1),
    }


def _prepare(entry: _Entry) -> None:
    entry.contender.program.prepare()
    entry.record |= entry.contender.program.facts


def _check(entry: _Entry) -> None:
    """Wrong values are a failure, but their time is still taken, as a help in finding the fault."""
    contender = entry.contender
    values = contender.program.values()
    if contender.check is None:
        return
    errors = contender.check(values)
    if all(error <= contender.tolerance for error in errors.values()):
        entry.record["errors"] = errors
    else:
        entry.record["failure"] = f"wrong values: {errors}, tolerance {contender.tolerance}"
        print(f"  FAILED {entry.label}: {entry.record['failure']}", flush=True)


def _time(comparison: Comparison, entries: list[_Entry], pace: Pace) -> Record:
    """A power-limited card's clock depends on what ran just before, so each round has a new order."""
    for entry in entries:
        entry.attempt(_warm_up, pace)
    order, remaining = random.Random(0), entries
    for _ in range(int(min(comparison.most_turns, pace.turns))):
        for entry in order.sample(remaining, len(remaining)):
            entry.attempt(_take_a_turn)
        remaining = [entry for entry in remaining if entry.runs and not _is_beaten(entry, entries)]
    contenders = [_summarise(entry) for entry in entries]
    _print(comparison, contenders)
    return {
        "name": comparison.name,
        "flops": comparison.flops,
        "density": comparison.density,
        "frames": comparison.frames,
        "contenders": contenders,
    }


def _seconds_a_call(program: Program, calls: int) -> tuple[float, float]:
    """Returns the time per call until all are launched, and until all have finished."""
    start = time.perf_counter()
    result = program.queue(calls)
    queued = time.perf_counter()
    program.wait(result)
    return (queued - start) / calls, (time.perf_counter() - start) / calls


def _take_a_turn(entry: _Entry) -> None:
    entry.seconds.append(_seconds_a_call(entry.contender.program, entry.calls)[1])


def _warm_up(entry: _Entry, pace: Pace) -> None:
    """Finds how many calls fill a turn, and how long the host takes to launch one."""
    program = entry.contender.program
    launch, seconds = _seconds_a_call(program, 1)
    deadline = time.perf_counter() + program.warm_up * pace.turn_seconds
    while time.perf_counter() + 8 * seconds < deadline:
        # Few enough that no queue fills and holds the host back.
        launch, seconds = min((launch, seconds), _seconds_a_call(program, 8), key=lambda pair: pair[1])
    entry.calls = max(1, round(pace.turn_seconds / max(seconds, 1e-5)))
    entry.record |= {"calls": entry.calls, "launch_ms": round(launch * 1e3, 4)}


def _is_beaten(entry: _Entry, entries: list[_Entry]) -> bool:
    role = entry.contender.role
    rivals = [each for each in entries if each.contender.role == role and "failure" not in each.record]
    best = min((min(each.seconds) for each in rivals), default=math.inf)
    return role != "ours" and min(entry.seconds) > _FAR_BEHIND * best


def _summarise(entry: _Entry) -> Record:
    record = {"name": entry.contender.name, "role": entry.contender.role, **entry.record}
    if entry.runs:
        samples = [round(seconds * 1e3, 6) for seconds in entry.seconds]
        record |= {"ms": statistics.median(samples), "samples_ms": samples}
    return record


def _print(comparison: Comparison, contenders: list[Record]) -> None:
    """Prints each time, and its ratio to the first contender's."""
    print(f"  {comparison.name}")
    ours = contenders[0].get("ms")
    for each in contenders:
        if "ms" in each:
            notes = [f"compile {each['compile_seconds']:.1f} s"] if "compile_seconds" in each else []
            notes += [f"{each['temporary_bytes'] / 2**30:.2f} GiB"] if each.get("temporary_bytes") else []
            if comparison.frames:
                notes += [f"peak {each['peak_bytes'] / 2**30:.1f} GiB"] if "peak_bytes" in each else []
                notes += [f"{comparison.frames / each['ms'] * 1e3:.1f} frames/s"]
            notes += [f"error {max(each['errors'].values()):.1e}"] if "errors" in each else []
            notes += [f"launch {each['launch_ms']:.3f}"] if each["launch_ms"] > each["ms"] / 3 else []
            notes += ["WRONG"] if "failure" in each else []
            ratio = f"{each['ms'] / ours:5.2f}x" if ours else ""
            print(f"    {each['ms']:9.3f} ms {ratio}  {each['name']}  {', '.join(notes)}", flush=True)
