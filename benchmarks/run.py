"""Times rtcwm_jax beside its peers on one device, after checking everyone's values, and writes JSON."""

import argparse
import dataclasses
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib import metadata, util
from pathlib import Path

import jax

from benchmarks import workers
from benchmarks.cases import BYTES_NEEDED, CASES, FAMILIES, HEADLINES, LARGE, SLOW_TO_COMPILE
from benchmarks.harness import DISTURBED, BenchmarkCase, Pace, measure, recording_failure
from benchmarks.idle import gpu_watch
from benchmarks.records import FORMAT, RESULTS, Record, failures
from benchmarks.sizes import REAL, SMALL

QUICK, TOY = Pace(turn_seconds=0.2, turns=3), Pace(turn_seconds=0.005, turns=2)
# While a case compiles it holds its inputs on the card; the one that is timed needs the rest.
_BYTES_A_WORKER = 6e9
_PACKAGES = ("jax", "jaxlib", "flax", "libtpu", "flash_attn_3", "fa3_fwd", "flash_attn3_jax")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=[*CASES, *FAMILIES],
        metavar="CASE",
        help="by default all, and backends only on a GPU. "
        + "; ".join(f"{name}: {', '.join(each)}" for name, each in FAMILIES.items()),
    )
    parser.add_argument("--out", type=Path, help="default: a new file in benchmarks/results, unless --small")
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"{QUICK.turns} turns of {QUICK.turn_seconds} s, except for {' and '.join(HEADLINES)}",
    )
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark on a CPU")
    parser.add_argument("--no-torch", action="store_true", help="leave out the torch peers")
    parser.add_argument(
        "--originals", type=Path, metavar="DIR", help="also time the PyTorch originals in DIR"
    )
    parser.add_argument(
        "--workers", type=int, help="cases that compile at once; default: what the cores and the GPU allow"
    )
    parser.add_argument(
        "--patience",
        type=float,
        default=400,
        help="seconds that a case may compile, or be timed, before it counts as hung",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    start, parser = time.perf_counter(), _parser()
    options = parser.parse_args(argv)
    sizes = SMALL if options.small else REAL
    if options.workers is not None and options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")
    if not 0 < options.patience < 1e6:
        parser.error(f"--patience must be between 0 and a million seconds, got {options.patience}")
    if options.originals:
        if not (options.originals / "rtcwm").is_dir():
            parser.error(f"--originals must hold the folders rtcwm and tt_sam3, got {options.originals}")
        sys.path.append(str(options.originals))
        os.environ["RTCWM_FRAME_ROWS"] = str(sizes.geometry.frame_rows)
        sizes = dataclasses.replace(sizes, originals=True)
    names = [name for each in options.cases or CASES for name in FAMILIES.get(each, [each])]

    has_torch = not options.no_torch and util.find_spec("torch") is not None
    # torch is imported first, so that each process has the CUDA libraries that torch was built with.
    # Its custom operators import Dynamo, which takes seconds.
    workers.CONTEXT.set_forkserver_preload([*["torch", "torch._dynamo"] * has_torch, __name__])
    # A worker looks at the device, because a process that has looked at a TPU holds it.
    ((_, run),) = workers.run_batch({"": partial(_describe_run, options.small, has_torch)}, options.patience)
    if "failure" in run:
        parser.error(f"JAX could not start: {run['failure']}")
    if run["platform"] == "cpu" and not options.small and names != ["patches-cpu"]:
        parser.error(
            "the real sizes need a GPU or TPU, and JAX found a CPU: use --small or --cases patches-cpu"
        )
    if run["platform"] != "gpu" and not options.cases:
        names = [name for name in names if name not in FAMILIES["backends"]]
    for name, needed in BYTES_NEEDED.items():
        if name in names and not options.small and run["memory_bytes"] < needed:
            print(f"{name} is left out: it needs {needed / 1e9:.0f} GB of memory")
            names = [other for other in names if other != name]
    run["workers"] = options.workers or run["workers"]
    peers = "torch" in run["versions"]
    device = re.sub(r"\W+", "-", run["device"]).lower()
    default_out = RESULTS / f"{device}-{datetime.fromisoformat(run['started']):%Y%m%d-%H%M%S}.json"
    out = options.out or (None if options.small else default_out)
    print(f"{run['device']}, {run['versions']}{'' if peers else ', without torch peers'}", flush=True)
    if not run["idle_at_start"]:
        print("Another program is using the GPU. Cases that it disturbs will count as failed.", flush=True)
    try:
        _save(run, out)
    except OSError as error:
        parser.error(f"--out must be a file that can be written, got {out}: {error.strerror}")

    def job(name: str) -> workers.Job:
        pace = TOY if options.small else QUICK if options.quick and name not in HEADLINES else Pace()
        return partial(_run_case, name, partial(CASES[name], sizes, peers), pace)

    def run_cases(names: Sequence[str], at_once: int) -> None:
        for batch in batches(names, at_once):
            print(f"[{time.perf_counter() - start:3.0f} s] compiling {' '.join(batch)}", flush=True)
            for name, record in workers.run_batch({name: job(name) for name in batch}, options.patience):
                done = run["cases"] | {name: record}
                run["cases"] = {each: done[each] for each in CASES if each in done}
                _save(run, out)
                outcome = "failed" if failures(record) else f"had compiled in {record['prepare_seconds']} s"
                print(f"[{time.perf_counter() - start:3.0f} s] {name} {outcome}", flush=True)

    run_cases(names, run["workers"])
    if run["workers"] > 1 and run["idle_at_start"]:
        crowded = [name for name, case in run["cases"].items() if _was_crowded(case)]
        run_cases(crowded, max(1, run["workers"] // 4))

    failed = [f"{name}: {line}" for name, case in run["cases"].items() for line in failures(case)]
    print(f"{len(failed)} failures" + (f"; wrote {out}" if out else ""))
    for line in failed:
        print(f"  {line.splitlines()[0][:200]}")
    return 1 if failed else 0


def batches(names: Sequence[str], size: int) -> Iterator[list[str]]:
    """Groups the cases that compile together, in the order in which they are timed.

    At most a third of a batch is large. Those come last, when the others have freed their memory.
    """
    waiting = sorted(dict.fromkeys(names), key=lambda name: (name not in SLOW_TO_COMPILE, name not in LARGE))
    while waiting:
        must_wait = [name for name in waiting if name in LARGE][max(1, size // 3) :]
        batch = [name for name in waiting if name not in must_wait][:size]
        waiting = [name for name in waiting if name not in batch]
        yield sorted(batch, key=lambda name: (name in BYTES_NEEDED, name in LARGE))


def _run_case(name: str, build: Callable[[], BenchmarkCase], pace: Pace, wait: Callable[[], None]) -> Record:
    start = time.perf_counter()
    record: Record = {}

    def wait_for_the_machine() -> None:
        record["prepare_seconds"] = round(time.perf_counter() - start, 1)
        wait()

    with recording_failure(record, name):
        record.update(measure(build(), pace, wait_for_the_machine))
    return record


def _was_crowded(case: Record) -> bool:
    """Tells whether a case failed for lack of GPU memory or time, which other workers may have held."""
    causes = f"out.of.memory|resource_exhausted|alloc(ation)?_failed|failed to allocate|{DISTURBED}"
    return any(re.search(causes, line, re.IGNORECASE) for line in failures(case))


def _describe_run(small: bool, has_torch: bool, _wait: Callable[[], None]) -> Record:
    device, cores = jax.devices()[0], os.cpu_count() or 1
    packages = [*_PACKAGES, *(["torch", "triton", "numba"] if has_torch and _torch_has(device) else [])]
    installed = {found.name: found.version for found in metadata.distributions()}
    at_once = cores if device.platform == "cpu" else 1
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    if device.platform == "gpu":
        share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
        at_once = max(1, min(cores, int(memory / share / _BYTES_A_WORKER)))
    return {
        "format": FORMAT,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "small": small,
        "device": device.device_kind,
        "platform": device.platform,
        "runtime": device.client.platform_version,
        "cpu_cores": cores,
        "memory_bytes": memory,
        "workers": at_once,
        "idle_at_start": gpu_watch()(2),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "versions": {"python": sys.version.split()[0]}
        | {
            name: version
            for name, version in sorted(installed.items())
            if name.replace("-", "_") in packages or "cudnn" in name
        },
        "cases": {},
    }


def _torch_has(device: jax.Device) -> bool:
    import torch

    return device.platform == "cpu" or (device.platform == "gpu" and torch.cuda.is_available())


def _save(run: Record, out: Path | None) -> None:
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(run, separators=(",", ":")) + "\n")
