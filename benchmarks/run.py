"""Times rtcwm_jax beside its peers on one device, after checking everyone's values, and writes JSON."""

import argparse
import dataclasses
import gc
import json
import os
import re
import sys
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata, util
from pathlib import Path

import jax

from benchmarks.cases import CASES
from benchmarks.harness import measure, recording_failure
from benchmarks.records import FORMAT, RESULTS, Record, failures
from benchmarks.sizes import REAL, SMALL


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, metavar="CASE", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--out", type=Path, help="default: a new file in benchmarks/results, unless --small")
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark on a CPU")
    parser.add_argument("--no-torch", action="store_true", help="leave out the torch peers")
    parser.add_argument(
        "--originals", type=Path, metavar="DIR", help="also time the PyTorch originals in DIR"
    )
    options = parser.parse_args(argv)
    sizes = SMALL if options.small else REAL
    if options.originals:
        if not (options.originals / "rtcwm").is_dir():
            parser.error(f"--originals must hold the folders rtcwm and tt_sam3, got {options.originals}")
        sys.path.append(str(options.originals))
        os.environ["RTCWM_FRAME_ROWS"] = str(sizes.geometry.frame_rows)
        sizes = dataclasses.replace(sizes, originals=True)
    names = list(dict.fromkeys(options.cases or CASES))
    peers = not options.no_torch and _torch_shares_the_device()
    if jax.default_backend() == "cpu" and not options.small and names != ["patches-cpu"]:
        parser.error(
            "the real sizes need a GPU or TPU, and JAX found a CPU: use --small or --cases patches-cpu"
        )

    run = _describe_run(options.small, peers)
    device = re.sub(r"\W+", "-", run["device"]).lower()
    default_out = RESULTS / f"{device}-{datetime.fromisoformat(run['started']):%Y%m%d-%H%M%S}.json"
    out = options.out or (None if options.small else default_out)
    print(f"{run['device']}, {run['versions']}{'' if peers else ', without torch peers'}", flush=True)
    try:
        _save(run, out)
    except OSError as error:
        parser.error(f"--out must be a file that can be written, got {out}: {error.strerror}")

    start = time.perf_counter()
    for name in names:
        case_start = time.perf_counter()
        print(f"[{case_start - start:3.0f} s] {name}", flush=True)
        record: Record = {}
        with recording_failure(record, name):
            record |= measure(CASES[name](sizes, peers))
        run["cases"][name] = record | {"seconds": round(time.perf_counter() - case_start, 1)}
        _save(run, out)
        _free_buffers(peers)

    failed = [f"{name}: {line}" for name, case in run["cases"].items() for line in failures(case)]
    print(
        f"[{time.perf_counter() - start:3.0f} s] {len(failed)} failures" + (f"; wrote {out}" if out else "")
    )
    for line in failed:
        print(f"  {line.splitlines()[0][:200]}")
    return 1 if failed else 0


def _torch_shares_the_device() -> bool:
    if util.find_spec("torch") is None:
        return False
    # Before JAX starts, so that the CUDA libraries in this process are the ones torch was built with.
    import torch

    return jax.default_backend() == "cpu" or (jax.default_backend() == "gpu" and torch.cuda.is_available())


def _describe_run(small: bool, peers: bool) -> Record:
    packages = ["jax", "jaxlib", "flax", "libtpu", *(["torch", "triton", "numba"] if peers else [])]
    installed = {found.name: found.version for found in metadata.distributions()}
    device = jax.devices()[0]
    return {
        "format": FORMAT,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "small": small,
        "device": device.device_kind,
        "runtime": device.client.platform_version,
        "cpu_cores": os.cpu_count(),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "versions": {"python": sys.version.split()[0]}
        | {
            name: version
            for name, version in sorted(installed.items())
            if name in packages or "cudnn" in name
        },
        "cases": {},
    }


def _save(run: Record, out: Path | None) -> None:
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(run, separators=(",", ":")) + "\n")


def _free_buffers(peers: bool) -> None:
    gc.collect()
    if peers:
        import torch

        with recording_failure({}, "freeing torch's buffers"):
            torch.cuda.empty_cache()
