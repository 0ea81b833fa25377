"""Turns an adapter in torch's layout into the entries that modules keep under `lora[name]`, and back."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rtcwm_jax.checkpoints.lora_files import Factors, TorchAdapter
from rtcwm_jax.nn.lora import Difference, LowRank
from rtcwm_jax.nn.torch_names import TorchWeight, assign, on_host


class AdapterEntry(NamedTuple):
    """One variable's change, which its module keeps as `module.lora[name][key]`."""

    weight: TorchWeight
    change: LowRank | Difference

    @property
    def key(self) -> str:
        is_low_rank = isinstance(self.change, LowRank)
        return entry_key(self.weight.attribute, None if is_low_rank else self.weight.part)

    def place(self) -> None:
        owner = getattr(self.weight.module, self.weight.attribute)
        self.change.place(owner if isinstance(self.change, LowRank) else self.weight.variable)


def entry_key(attribute: str, part: str | None) -> str:
    return f"{attribute}_{part}" if part else attribute


def entries_of(weight: TorchWeight, name: str) -> list[AdapterEntry]:
    """Returns what the adapter `name` keeps for a weight."""
    own = dict(weight.module.lora[name]) if name in list(weight.module.lora) else {}
    keys = [entry_key(weight.attribute, weight.part), *[weight.attribute] * (weight.part == "kernel")]
    return [AdapterEntry(weight, own[key]) for key in keys if key in own]


def from_torch(adapter: TorchAdapter, weights: Mapping[str, TorchWeight]) -> dict[str, AdapterEntry]:
    entries = {}
    for key, (down, up, alpha) in adapter.factors.items():
        entries[key] = AdapterEntry(weights[key], LowRank(down.T, up.T, np.array(alpha, np.float32)))
    for key, difference in adapter.differences.items():
        entries[f"{key}.diff"] = AdapterEntry(weights[key], Difference(weights[key].from_torch(difference)))
    return entries


def held(name: str, weights: Mapping[str, TorchWeight]) -> dict[str, AdapterEntry]:
    """Returns the entries of the adapter `name`, under the keys that `from_torch` would give them."""
    return {
        key if isinstance(entry.change, LowRank) else f"{key}.diff": entry
        for key, weight in weights.items()
        for entry in entries_of(weight, name)
    }


def overwrite(name: str, old: Mapping[str, AdapterEntry], new: Mapping[str, AdapterEntry]) -> None:
    """Gives an adapter new values in its own variables, which an optimizer may hold."""
    for key in (*old, *new):
        ours, theirs = (getattr(x[key].change, "rank", "full") if key in x else 0 for x in (old, new))
        if ours != theirs:
            raise ValueError(
                f"for {key} the module's adapter {name!r} has the rank {ours}, but the file's has {theirs}; "
                "load it under another name"
            )
    for key, (_, change) in new.items():
        for part in ("down", "up", "alpha") if isinstance(change, LowRank) else ("diff",):
            assign(getattr(old[key].change, part), getattr(change, part).get_value())


def to_torch(name: str, weights: Mapping[str, TorchWeight]) -> TorchAdapter:
    adapter = TorchAdapter()
    for key, weight in weights.items():
        for _, change in entries_of(weight, name):
            if isinstance(change, LowRank):
                down, up, alpha = (on_host(x.get_value()) for x in (change.down, change.up, change.alpha))
                adapter.factors[key] = Factors(down.T, up.T, float(alpha))
            else:
                adapter.differences[key] = weight.to_torch(on_host(change.diff.get_value()))
    return adapter
