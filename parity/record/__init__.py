"""Run the PyTorch originals and save what they produce. The only code here that imports torch."""

import sys
from pathlib import Path
from types import ModuleType

import torch

from parity.fixture_format import VERSION
from parity.record import attention, data


def record(originals: Path, out: Path) -> None:
    """Write one file for each kind of fixture into `out`, once all of them have been computed."""
    sys.path.insert(0, str(originals.resolve()))
    # One original imports its own `tests` folder, and ours would win whatever the order of the path.
    sys.modules["tests"] = ModuleType("tests")
    sys.modules["tests"].__path__ = [str(originals.resolve() / "tests")]
    # With one thread torch resizes by another formula.
    torch.set_num_threads(2)
    recorders = {
        "rule": attention.rule,
        "tiles": attention.tiles,
        "span": attention.spans,
        "block_sparse": attention.block_sparse,
        "prefill": attention.prefill,
        "constants": data.constants,
        "verdict": data.verdicts,
        "patches": data.patches,
    }
    recorded = {}
    for kind, recorder in recorders.items():
        torch.manual_seed(0)
        recorded[kind] = dict(recorder())
        print(f"{kind}: {len(recorded[kind])} cases", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    for kind, cases in recorded.items():
        torch.save({"version": VERSION, "kind": kind, "cases": cases}, out / f"{kind}.pt")
