"""Runs each case in a process of its own, so that a crash or a hang loses only that case.

The cases of a batch compile in parallel. When all are ready, they are timed one at a time.
"""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from benchmarks.records import Record

# Workers are forked from a server that has done the imports and has never touched the device.
CONTEXT = multiprocessing.get_context("forkserver")

# A job is given a function that blocks until the job has the machine to itself. It calls that at most once.
Job = Callable[[Callable[[], None]], Record]


def run_batch(jobs: dict[str, Job], patience: float) -> Iterator[tuple[str, Record]]:
    """Yields each job's record. A job has `patience` seconds to get ready, and as many again to finish."""
    workers: dict[str, _Worker] = {}
    try:
        for name, job in jobs.items():
            workers[name] = _Worker(job, patience)
        for name in jobs:
            if (record := workers[name].receive()) is not None:
                workers.pop(name).kill()
                yield name, record
        for name in list(workers):
            record = workers[name].finish()
            workers.pop(name).kill()
            yield name, record
    finally:
        for worker in workers.values():
            worker.kill()


class _Worker:
    def __init__(self, job: Job, patience: float) -> None:
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_work, args=(job, theirs))
        self._process.start()
        theirs.close()
        self._patience, self._since = patience, time.monotonic()

    def receive(self) -> Record | None:
        """Returns the job's record, or None if the job is ready and waits for the machine."""
        try:
            if self._pipe.poll(max(0, self._since + self._patience - time.monotonic())):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            return {"failure": f"its process ended with status {self._process.exitcode}"}
        return {"failure": f"no answer in {self._patience:g} s"}

    def finish(self) -> Record:
        """Gives the machine to a job that is ready, and returns its record."""
        self._since = time.monotonic()
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        return self.receive() or {}

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._pipe.close()


def _work(job: Job, pipe: Connection) -> None:
    os.setpgid(0, 0)  # The compilers that it starts are killed with it.

    def wait_for_the_machine() -> None:
        pipe.send(None)
        pipe.recv()

    pipe.send(job(wait_for_the_machine))
