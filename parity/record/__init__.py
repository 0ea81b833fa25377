"""Runs the PyTorch originals and saves what they produce."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from parity.fixture_format import VERSION
from parity.record import attention


def _recorders_of(originals: Path) -> dict[str, Callable[[], attention.Cases]]:
    from parity.record import data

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


def record(
    out: Path,
    *,
    originals: Path | None = None,
    self_forcing: Path | None = None,
    longlive: Path | None = None,
    diffusers: bool = False,
) -> None:
    """Writes the files that have a source, once all of them have been computed."""
    # A file is named after its kind, or is "kind.source".
    recorders = {} if originals is None else _recorders_of(originals)
    if self_forcing or longlive or diffusers:
        from parity.record import h3, wan, wan_layer
    if self_forcing:
        recorders["wan"] = functools.partial(wan_layer.layers, self_forcing)
        recorders["wan_forward.self_forcing"] = functools.partial(wan.masked_forwards, self_forcing)
        recorders["wan_rollout.self_forcing"] = functools.partial(wan.rollouts, self_forcing)
    if longlive:
        recorders["wan_rollout.longlive"] = functools.partial(wan.new_prompts, longlive)
    if diffusers:
        recorders |= {
            "wan_forward.diffusers": wan.forwards,
            "h3_forward": h3.forwards,
            "h3_rollout": h3.rollouts,
        }
    # With one thread torch resizes by another formula.
    torch.set_num_threads(2)
    recorded = {}
    for name, recorder in recorders.items():
        torch.manual_seed(0)
        recorded[name] = dict(recorder())
        print(f"{name}: {len(recorded[name])} cases", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    for name, cases in recorded.items():
        torch.save({"version": VERSION, "kind": name.partition(".")[0], "cases": cases}, out / f"{name}.pt")
