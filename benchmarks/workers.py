"""A process for each case. They compile side by side, and each is timed while the others stand still.

A crash, a hang or a bad memory access ends one process. Its case starts again without the contender at fault.
"""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from benchmarks.records import Record

# Workers are copies of a server that has done the imports and has never touched the device.
CONTEXT = multiprocessing.get_context("forkserver")
_STARTED, _TRYING, _READY, _DONE = range(4)
_BREATHER_SECONDS = 0.3


@dataclass
class Line:
    """A worker's line to the process that runs it. `barred` says why each contender in it must not run."""

    barred: dict[str, str]
    _pipe: Connection
    _stood_still: Any

    def trying(self, contender: str | None) -> None:
        """Names who is at fault if the process ends now."""
        self._pipe.send((_TRYING, contender))

    def take_the_machine(self) -> None:
        """Returns once every other worker stands still, which they do until this one ends.

        Called again, it first lets them go on for a moment: their work on the GPU may be waiting for them.
        """
        self._pipe.send((_READY, None))
        self._pipe.recv()

    def give_up(self, reason: str) -> NoReturn:
        """Ends the process as a crash would, but with its cause."""
        self._pipe.send((_DONE, reason))
        os._exit(1)

    def clock(self) -> float:
        return _clock(self._stood_still)


def _clock(stood_still: Any) -> float:
    """Seconds, less those that workers spent standing still."""
    return time.perf_counter() - stood_still.value


Job = Callable[[Line], Record]


def _work(job: Job, line: Line) -> None:
    os.setpgid(0, 0)  # So that its compilers stop with it.
    line._pipe.send((_STARTED, None))
    line._pipe.send((_DONE, job(line)))


@dataclass(eq=False)
class _Worker:
    name: str
    job: Job
    barred: dict[str, str] = field(default_factory=dict)
    suspect: str | None = None

    def start(self, stood_still: Any) -> None:
        self.pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_work, args=(self.job, Line(self.barred, theirs, stood_still)))
        self.process.start()
        theirs.close()
        self.pipe.recv()
        self.heard_at = _clock(stood_still)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def listen(self, patience: float, silent_for: float = 0) -> tuple[int, Any]:
        """The next message. A worker that has ended, or is silent for too long, is done with a reason."""
        try:
            if not self.pipe.poll(max(0, patience - silent_for)):
                return _DONE, f"no answer in {patience:g} s"
            kind, content = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(1)
            return _DONE, f"its process ended with status {self.process.exitcode}"
        if kind == _TRYING:
            self.suspect = content
        return kind, content

    def take_its_turn(self, others: Sequence["_Worker"], patience: float, stood_still: Any) -> Record | str:
        start = time.perf_counter()
        for other in others:
            other.send_signal(signal.SIGSTOP)
        with contextlib.suppress(ConnectionError):
            self.pipe.send(None)
        while (message := self.listen(patience))[0] == _TRYING:
            pass
        stood_still.value += time.perf_counter() - start
        for other in others:
            other.send_signal(signal.SIGCONT)
        if message[0] == _DONE:
            return message[1]
        time.sleep(_BREATHER_SECONDS)
        return self.take_its_turn(others, patience, stood_still)

    def end(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.process.join()
        self.pipe.close()


def run_all(
    jobs: dict[str, Job], at_once: int, patience: float, large: Container[str] = ()
) -> Iterator[tuple[str, Record]]:
    """Each job's record, as it finishes. A worker may be silent for `patience` seconds of its own.

    Of those that run at once, fewer than half are `large`.
    """
    waiting = [_Worker(name, job) for name, job in jobs.items()]
    alive: list[_Worker] = []
    stood_still = CONTEXT.Value("d", 0.0, lock=False)
    try:
        while waiting or alive:
            for worker in list(waiting):
                has_room = sum(each.name in large for each in alive) < max(1, (at_once - 1) // 2)
                if len(alive) < at_once and (has_room or worker.name not in large):
                    waiting.remove(worker)
                    worker.start(stood_still)
                    alive.append(worker)
            quietest = min(alive, key=lambda each: each.heard_at)
            time_left = quietest.heard_at + patience - _clock(stood_still)
            speaking = wait([each.pipe for each in alive], max(0, time_left))
            worker = next((each for each in alive if each.pipe in speaking), quietest)
            kind, outcome = worker.listen(patience, silent_for=_clock(stood_still) - worker.heard_at)
            worker.heard_at = _clock(stood_still)
            if kind == _TRYING:
                continue
            if kind == _READY:
                others = [each for each in alive if each is not worker]
                outcome = worker.take_its_turn(others, patience, stood_still)
            alive.remove(worker)
            worker.end()
            if not isinstance(outcome, str):
                yield worker.name, outcome
            elif worker.suspect is None:
                yield worker.name, {"failure": outcome}
            else:
                print(f"{worker.name} starts again without {worker.suspect}: {outcome}", flush=True)
                waiting.append(_Worker(worker.name, worker.job, worker.barred | {worker.suspect: outcome}))
    finally:
        for worker in alive:
            worker.end()
