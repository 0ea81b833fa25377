"""Run the PyTorch originals and save what they produce. The only code here that imports torch."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from parity.fixture_format import VERSION
from parity.record import attention, data, self_forcing


def _recorders_of(originals: Path) -> dict[str, Callable[[], attention.Cases]]:
    sys.path.insert(0, str(originals.resolve()))
    # One original imports its own `tests` folder, and ours would win whatever the order of the path.
    sys.modules["tests"] = ModuleType("tests")
    sys.modules["tests"].__path__ = [str(originals.resolve() / "tests")]
    return {
        "rule": attention.rule,
        "tiles": attention.tiles,
        "span": attention.spans,
        "block_sparse": attention.block_sparse,
        "prefill": attention.prefill,
        "constants": data.constants,
        "verdict": data.verdicts,
        "patches": data.patches,
    }


def record(originals: Path | None, out: Path, self_forcing_checkout: Path | None = None) -> None:
    """Write one file for each kind of fixture that has a source, once all of them have been computed."""
    recorders = {} if originals is None else _recorders_of(originals)
    if self_forcing_checkout is not None:
        recorders["wan"] = functools.partial(self_forcing.layers, self_forcing_checkout)
    # With one thread torch resizes by another formula.
    torch.set_num_threads(2)
    recorded = {}
    for kind, recorder in recorders.items():
        torch.manual_seed(0)
        recorded[kind] = dict(recorder())
        print(f"{kind}: {len(recorded[kind])} cases", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    for kind, cases in recorded.items():
        torch.save({"version": VERSION, "kind": kind, "cases": cases}, out / f"{kind}.pt")
