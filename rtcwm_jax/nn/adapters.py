"""Turns an adapter in torch's layout into the entries that modules keep under `lora[name]`, and back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rtcwm_jax.checkpoints.lora_files import Factors, TorchAdapter
from rtcwm_jax.nn.lora import Difference, LowRank
from rtcwm_jax.nn.torch_names import TorchWeight, by_variable, on_host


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
    held = dict(weight.module.lora[name]) if name in list(weight.module.lora) else {}
    keys = [entry_key(weight.attribute, weight.part), *[weight.attribute] * (weight.part == "kernel")]
    return [AdapterEntry(weight, held[key]) for key in keys if key in held]


def _stacked_low_rank(weight: TorchWeight, layers: Sequence[Factors | None]) -> LowRank:
    """Pads each layer's factors with zeros to the largest rank, at the same scale."""
    widest = max((factors for factors in layers if factors), key=lambda factors: len(factors.down))
    (rank, inputs), outputs = widest.down.shape, len(widest.up)
    down, up = (np.zeros((len(layers), *shape), np.float32) for shape in ((inputs, rank), (rank, outputs)))
    alpha = np.full(len(layers), widest.alpha, np.float32)
    for n, factors in enumerate(layers):
        if factors:
            own = len(factors.down)
            down[n, :, :own], up[n, :own], alpha[n] = (
                factors.down.T,
                factors.up.T,
                factors.alpha * (rank / own),
            )
    return LowRank(*(x.reshape(weight.stack + x.shape[1:]) for x in (down, up, alpha)))


def from_torch(adapter: TorchAdapter, weights: Mapping[str, TorchWeight]) -> list[AdapterEntry]:
    entries = []
    for group in by_variable(weights):
        weight = next(iter(group.values()))
        if group.keys() & adapter.factors.keys():
            layers = [adapter.factors.get(key) for key in group]
            entries.append(AdapterEntry(weight, _stacked_low_rank(weight, layers)))
        if group.keys() & adapter.differences.keys():
            zeros = np.zeros(weight.shape, np.float32)
            stacked = np.stack([weight.from_torch(adapter.differences.get(key, zeros)) for key in group])
            entries.append(AdapterEntry(weight, Difference(stacked.reshape(weight.variable.shape))))
    return entries


def to_torch(name: str, weights: Mapping[str, TorchWeight]) -> TorchAdapter:
    """Gathers an adapter. It leaves out the layers of a stack that only have zeros to fill their place."""
    adapter = TorchAdapter()
    for group in by_variable(weights):
        for _, change in entries_of(next(iter(group.values())), name):
            parts: Any = (
                (change.down, change.up, change.alpha) if isinstance(change, LowRank) else [change.diff]
            )
            arrays = [on_host(part.get_value()) for part in parts]
            for key, weight in group.items():
                first, *rest = (array[weight.layer] for array in arrays)
                if weight.layer and not first.any():
                    continue
                if isinstance(change, LowRank):
                    adapter.factors[key] = Factors(first.T, rest[0].T, float(rest[1]))
                else:
                    adapter.differences[key] = weight.to_torch(first)
    return adapter
