"""`TorchModule`: a Flax module that loads torch weights and has LoRA adapters, be it a layer or a model."""

import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array

from rtcwm_jax import checks
from rtcwm_jax.checkpoints import lora_files
from rtcwm_jax.checkpoints.diffusers_names import NATIVE, NameTable
from rtcwm_jax.checkpoints.state_dicts import Source, check_prefix, select, some
from rtcwm_jax.checkpoints.torch_weights import Shape, StoredWeights
from rtcwm_jax.nn import adapters, torch_names
from rtcwm_jax.nn.adapters import AdapterEntry, entry_key
from rtcwm_jax.nn.lora import LoRAChoice, Multiplier, add_product, random_low_rank
from rtcwm_jax.nn.torch_names import TorchWeight, torch_shapes
from rtcwm_jax.sharding.placement import sharded_like


def _check_name(name: Any) -> None:
    # Flax reads a key such as "1" back from a checkpoint as an integer, and then cannot find it.
    if not isinstance(name, str) or not name[:1].isalpha():
        raise ValueError(f"name must be a string that starts with a letter, got {name!r}")
    if hasattr(nnx.Dict, name):
        raise ValueError(f"name must be another than {name!r}, which is an attribute of nnx.Dict")


class TorchModule(nnx.Module):
    """A module that knows its weights by their torch names, so that it loads files and takes adapters.

    Its methods reach every module that it declares. A subclass calls `super().__init__()`, and reads its
    weights through `linear` and `weight`, which apply the adapters in use.

    Attributes:
        TORCH_NAMES: maps each torch name to an attribute: an `nnx.Linear` or `nnx.LinearGeneral`, an
            `nnx.Param` (by its whole key), a module, or None. A name with `{}`, such as `"blocks.{}"`,
            numbers the modules of an `nnx.List`.
        lora: the adapters of its own weights, by name.
    """

    TORCH_NAMES: ClassVar[Mapping[str, str]] = {}
    DIFFUSERS_NAMES: ClassVar[NameTable] = NATIVE
    LORA_TARGETS: ClassVar[str] = ".*"

    lora_choice: nnx.Dict  # Only a module that has adapters has this.

    def __init__(self) -> None:
        self.lora: nnx.Dict = nnx.Dict()

    def linear(self, attribute: str, x: Array, out_sharding: NamedSharding | None = None) -> Array:
        """Applies the linear `attribute` to `x`, with the adapters in use."""
        with jax.numpy_dtype_promotion("standard"):  # This is what `dtype=None` asks for.
            y = getattr(self, attribute)(x, out_sharding=out_sharding)
        return self.adapted(attribute, x, y)

    def adapted(self, attribute: str, x: Array, y: Array) -> Array:
        """Adds what the adapters in use make of `x` to `y`, the output of the linear `attribute` itself."""
        linear = getattr(self, attribute)
        for change, multiplier in self._changes(attribute):
            y = change.added(linear, x, y, multiplier)
        for change, multiplier in self._changes(entry_key(attribute, "kernel")):
            inputs, _ = torch_names.features(linear)
            y = add_product(
                y, x, change.change(linear.kernel[...], multiplier), len(inputs), linear.precision
            )
        for change, multiplier in self._changes(entry_key(attribute, "bias")):
            bias = change.change(linear.bias[...], multiplier).astype(y.dtype)
            y = y + sharded_like(lax.broadcast(bias, y.shape[: y.ndim - bias.ndim]), y)
        return y

    def weight(self, attribute: str) -> Array:
        """Returns the parameter `attribute`, with the changes of the adapters in use."""
        return self._changed(getattr(self, attribute)[...], self._changes(attribute))

    def load_torch(
        self,
        state_dict: Source,
        prefix: str = "",
        *,
        network: str | None = None,
        qkv_order: str | None = None,
    ) -> None:
        """Takes a torch module's weights, under its own names or diffusers'. On an error nothing changes.

        Args:
            state_dict: a path that `parity.load` takes, or what it returns.
            prefix: the keys after it must be exactly the module's. Other keys are ignored.
            network: which of a training checkpoint's networks. By default its generator.
            qkv_order: the rows of H3's joined qkv, as for `H3.from_pretrained`.
        """
        weights = self._torch_weights()
        stored = StoredWeights(state_dict, prefix, network, self.DIFFUSERS_NAMES, qkv_order)
        stored.check(torch_shapes(weights), self._torch_constants())
        torch_names.fill(weights, stored)

    def add_lora(
        self,
        name: str = "default",
        *,
        rank: int,
        alpha: float | None = None,
        targets: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        """Adds an adapter, and makes it the one in use. It changes nothing until it is trained.

        Args:
            name: its weights are `nnx.LoRAParam`s under `lora[name]` of each module that it adapts.
            rank, alpha: its scale is `alpha / rank`, or 1.
            targets: a regular expression for the whole torch name of the linears to adapt. By default those
                of a model's blocks, or all of a layer's.
            rngs: for the initial weights.
        """
        _check_name(name)
        if name in self._adapter_names():
            raise ValueError(f"the module already has an adapter named {name!r}")
        rank = checks.static_int("rank", rank, 1)
        alpha = rank if alpha is None else checks.finite("alpha", alpha) or rank
        pattern = re.compile(self.LORA_TARGETS if targets is None else targets)
        linears = {key.removesuffix(".weight"): x for key, x in torch_names.walk(self) if x.part == "kernel"}
        entries = [
            AdapterEntry(
                x, random_low_rank(getattr(x.module, x.attribute), x.stack, rank, alpha, rngs.params())
            )
            for key, x in linears.items()
            if pattern.fullmatch(key)
        ]
        if not entries:
            raise ValueError(f"targets={pattern.pattern!r} matches no linear; there are {some(linears)}")
        self._install(name, entries)

    def load_lora(
        self,
        state_dict: Source,
        prefix: str = "",
        *,
        name: str = "default",
        network: str | None = None,
        qkv_order: str | None = None,
    ) -> None:
        """Takes an adapter from a file, and makes it the one in use. On an error nothing changes.

        Args:
            state_dict: a path that `parity.load` takes, or what it returns, in the convention of PEFT,
                diffusers, ComfyUI or kohya.
            prefix: every key after it is used. Other keys are ignored.
            name: an adapter that already has it takes the new values, and must have the same ranks.
            network: which of a training checkpoint's adapters. By default its generator's.
            qkv_order: as for `H3.from_pretrained`. It is `"interleaved"` in DiffSynth-Studio's H3 adapters.
        """
        _check_name(name)
        weights = self._torch_weights()
        linears = {key: weight for key, weight in weights.items() if weight.part == "kernel"}
        tensors = select(state_dict, prefix, network, adapter=True)
        read = lora_files.read_adapter(
            tensors, torch_shapes(weights), linears, self.DIFFUSERS_NAMES, qkv_order
        )
        entries = adapters.from_torch(read, weights)
        if name in self._adapter_names():
            adapters.overwrite(name, adapters.held(name, weights), entries)
            self.use_lora(name)
        else:
            self._install(name, list(entries.values()))

    def use_lora(self, which: str | Mapping[str, float] | None) -> None:
        """Chooses the adapters in use: one by name, several with their multipliers, or none.

        The others cost nothing. Each set of adapters is compiled once, and a checkpoint keeps the choice.
        """
        chosen = {} if which is None else {which: 1.0} if isinstance(which, str) else which
        if not isinstance(chosen, Mapping):
            raise TypeError(f"which must be a name, a dict of multipliers or None, got {which!r}")
        self._require_adapters(*chosen)
        multipliers = {name: checks.finite(f"the multiplier of {name!r}", x) for name, x in chosen.items()}
        # Each module records the others' adapters too, so that it notices a checkpoint that lacks one.
        choices = {
            name: (multipliers.get(name, 1.0), bool(chosen.get(name))) for name in self._adapter_names()
        }
        for module in self._adapted_modules():
            module._choose(choices)

    def merge_lora(self, name: str = "default", multiplier: float | None = None) -> None:
        """Adds an adapter to the module's own weights, rounding once, and removes it.

        Without a `multiplier` it merges at the one that `use_lora` gave it, even 0, or at 1 if it gave none.
        """
        self._require_adapters(name)
        given = None if multiplier is None else np.array(checks.finite("multiplier", multiplier), np.float32)
        modules = self._adapted_modules()
        choices = [module._choices() for module in modules]
        for _, weight in torch_names.walk(self):
            if entries := adapters.entries_of(weight, name):
                scale = weight.module.lora_choice[name].multiplier if given is None else given
                old = weight.variable[...]
                new = self._changed(old, [(change, scale) for _, change in entries])
                if not isinstance(new, jax.core.Tracer):
                    new = jax.device_put(new, torch_names.sharding_of(old))
                weight.variable.set_value(new)
        for module, kept in zip(modules, choices, strict=True):
            if name in list(module.lora):
                del module.lora[name]
            module._choose({other: (x.multiplier, x.in_use) for other, x in kept.items() if other != name})

    def lora_state_dict(self, prefix: str = "", *, name: str = "default") -> dict[str, np.ndarray]:
        """Returns an adapter as NumPy arrays, under `prefix`, the torch names and kohya's endings."""
        return lora_files.to_state_dict(*self._torch_adapter(name, prefix), prefix, lora_files.PLAIN, NATIVE)

    def save_lora(
        self,
        path: str | os.PathLike[str],
        *,
        name: str = "default",
        format: str = "diffusers",
        names: str | None = None,
        prefix: str = "",
    ) -> None:
        """Writes an adapter for another tool, whatever its multiplier here.

        Args:
            path: a `.safetensors` file, or else a folder for a file of the tool's usual name. PEFT opens
                only that name, so only it gets an `adapter_config.json`.
            name: which adapter.
            format: `"diffusers"`, `"peft"`, `"comfyui"` or `"kohya"`.
            names: the names of the torch model that will take it, `"native"` or `"diffusers"`. By default
                native, except in diffusers' format.
            prefix: a layer's place in that model, such as `"blocks.0.attn1."`.
        """
        adapter, shapes = self._torch_adapter(name, prefix)
        lora_files.write_adapter(path, adapter, shapes, prefix, format, names, self.DIFFUSERS_NAMES)

    def _torch_shapes(self) -> Mapping[str, Shape]:
        """Returns the shapes of the keys that torch has neither as [out, in] nor flat."""
        return {}

    def _torch_constants(self) -> Mapping[str, np.ndarray]:
        """Returns what a file may store but the module computes, by key. The two must agree."""
        return {}

    def _torch_weights(self) -> dict[str, TorchWeight]:
        weights = dict(torch_names.walk(self))
        if stack := max((weight.stack for weight in weights.values()), default=()):
            raise ValueError(
                f"torch keys are for one layer, but this is a stack of {stack}. Take the layers one by "
                "one, and stack them with jax.tree.map"
            )
        return weights

    def _torch_adapter(self, name: str, prefix: str) -> tuple[lora_files.TorchAdapter, dict[str, Shape]]:
        weights = self._torch_weights()
        check_prefix(prefix)
        self._require_adapters(name)
        return adapters.to_torch(name, weights), torch_shapes(weights)

    def _adapted_modules(self) -> list["TorchModule"]:
        modules = (weight.module for _, weight in torch_names.walk(self))
        return list({id(module): module for module in modules if len(module.lora)}.values())

    def _adapter_names(self) -> list[str]:
        return sorted({name for module in self._adapted_modules() for name in module.lora})

    def _require_adapters(self, *names: str) -> None:
        held = self._adapter_names()
        for name in names:
            if name not in held:
                raise ValueError(f"the module has no adapter named {name!r}; it has {held}")

    def _install(self, name: str, entries: list[AdapterEntry]) -> None:
        for entry in entries:
            entry.place()
        for entry in entries:
            module = entry.weight.module
            if name not in list(module.lora):
                module.lora[name] = nnx.Dict()
                module.lora_choice = nnx.Dict({name: LoRAChoice.of(1.0, entry.weight.stack, 1, True)})
            module.lora[name][entry.key] = entry.change
        self.use_lora(name)

    def _place_adapters(self) -> None:
        """Splits all adapters as their weights now are."""
        for name in self._adapter_names():
            for entry in adapters.held(name, dict(torch_names.walk(self))).values():
                entry.place()

    def _choose(self, choices: Mapping[str, tuple[Any, bool]]) -> None:
        """Sets each adapter's multiplier, and whether it is in use."""
        stack, count = next(iter(self.lora_choice.values())).shape[:-2], sum(x for _, x in choices.values())
        del self.lora_choice
        if len(self.lora):
            self.lora_choice = nnx.Dict(
                {name: LoRAChoice.of(x, stack, count, in_use) for name, (x, in_use) in choices.items()}
            )

    def _choices(self) -> dict[str, LoRAChoice]:
        choices = (
            {name: self.lora_choice[name] for name in sorted(self.lora_choice)} if len(self.lora) else {}
        )
        in_use = [name for name, choice in choices.items() if choice.in_use]
        if any(choice.count != len(in_use) for choice in choices.values()):
            raise ValueError(
                f"of the adapters {list(choices)}, some were restored from a checkpoint that had others in "
                "use: call use_lora to say which to run"
            )
        return choices

    def _changes(self, key: str) -> list[tuple[Any, Multiplier]]:
        """Returns the entries under `key` of its own adapters in use, with their multipliers."""
        in_use = {
            name: choice
            for name, choice in self._choices().items()
            if choice.in_use and name in list(self.lora)
        }
        return [(self.lora[n][key], x.multiplier) for n, x in in_use.items() if key in list(self.lora[n])]

    @staticmethod
    def _changed(weight: Array, changes: list[tuple[Any, Multiplier]]) -> Array:
        if not changes:
            return weight
        wide = weight.astype(jnp.float64 if weight.dtype == jnp.float64 else jnp.float32)
        return sum((change.change(weight, x).astype(wide.dtype) for change, x in changes), wide).astype(
            weight.dtype
        )
