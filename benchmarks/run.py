"""Times rtcwm_jax beside its peers on one device, after checking everyone's values, and writes JSON."""

import argparse
import dataclasses
import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib import metadata, util
from pathlib import Path

import jax

from benchmarks import workers
from benchmarks.cases import CASES, FAMILIES, HEADLINES, LARGE, RUNNING_ORDER
from benchmarks.harness import DISTURBED, Case, Pace, measure, recording_failure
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
        "--patience", type=float, default=200, help="seconds until a silent case counts as hung"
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
    names = [name for each in options.cases or RUNNING_ORDER for name in FAMILIES.get(each, [each])]

    has_torch = not options.no_torch and util.find_spec("torch") is not None
    # torch first, so that the CUDA libraries in each process are the ones it was built with. Its custom
    # operators import Dynamo, which takes seconds.
    workers.CONTEXT.set_forkserver_preload([*["torch", "torch._dynamo"] * has_torch, __name__])
    # Not here: a process that has looked at a TPU holds it.
    describe = {"": partial(_describe_run, options.small, has_torch)}
    ((_, run),) = workers.run_all(describe, 1, options.patience)
    if "failure" in run:
        parser.error(f"JAX could not start: {run['failure']}")
    if run["platform"] == "cpu" and not options.small and names != ["patches-cpu"]:
        parser.error(
            "the real sizes need a GPU or TPU, and JAX found a CPU: use --small or --cases patches-cpu"
        )
    if run["platform"] != "gpu" and not options.cases:
        names = [name for name in names if name not in FAMILIES["backends"]]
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

    def run_cases(names: Sequence[str], at_once: int) -> None:
        jobs: dict[str, workers.Job] = {}
        for name in names:
            pace = TOY if options.small else QUICK if options.quick and name not in HEADLINES else Pace()
            if not run["idle_at_start"]:
                pace = dataclasses.replace(pace, tries_for_an_idle_gpu=1)
            jobs[name] = partial(_run_case, name, partial(CASES[name], sizes, peers), pace)
        for name, record in workers.run_all(jobs, at_once, options.patience, LARGE):
            done = run["cases"] | {name: record}
            run["cases"] = {each: done[each] for each in CASES if each in done}
            _save(run, out)
            took = f"{record.get('total_seconds')} s, {record.get('seconds')} of them alone"
            print(f"[{time.perf_counter() - start:3.0f} s] {name} took {took}", flush=True)

    run_cases(names, run["workers"])
    if run["workers"] > 1 and run["idle_at_start"]:
        run_cases(
            [name for name, case in run["cases"].items() if _was_crowded(case)], max(1, run["workers"] // 4)
        )

    failed = [f"{name}: {line}" for name, case in run["cases"].items() for line in failures(case)]
    print(f"{len(failed)} failures" + (f"; wrote {out}" if out else ""))
    for line in failed:
        print(f"  {line.splitlines()[0][:200]}")
    return 1 if failed else 0


def _run_case(name: str, build: Callable[[], Case], pace: Pace, line: workers.Line) -> Record:
    start = line.clock()
    record: Record = {}
    with recording_failure(record, name):
        record |= measure(build(), pace, line)
    return record | {"total_seconds": round(line.clock() - start, 1)}


def _was_crowded(case: Record) -> bool:
    """Whether it failed for lack of the GPU's memory or time, which other workers may have held."""
    causes = f"out.of.memory|resource_exhausted|alloc(ation)?_failed|failed to allocate|{DISTURBED}"
    return any(re.search(causes, line, re.IGNORECASE) for line in failures(case))


def _describe_run(small: bool, has_torch: bool, _line: workers.Line) -> Record:
    device, cores = jax.devices()[0], os.cpu_count() or 1
    packages = [*_PACKAGES, *(["torch", "triton", "numba"] if has_torch and _torch_has(device) else [])]
    installed = {found.name: found.version for found in metadata.distributions()}
    at_once = cores if device.platform == "cpu" else 1
    if device.platform == "gpu":
        share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
        at_once = max(1, min(cores, int(device.memory_stats()["bytes_limit"] / share / _BYTES_A_WORKER)))
    return {
        "format": FORMAT,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "small": small,
        "device": device.device_kind,
        "platform": device.platform,
        "runtime": device.client.platform_version,
        "cpu_cores": cores,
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
