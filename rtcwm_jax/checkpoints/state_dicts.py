"""Finds one network's tensors in a checkpoint, without what its wrappers added to the keys."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from rtcwm_jax.checkpoints.folders import load

# This is a path that `parity.load` takes, or what it returns.
Source = str | os.PathLike[str] | Mapping[str, Any]

# FSDP, activation checkpointing and torch.compile may wrap a module at any depth.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")
# These are from DDP, Self-Forcing, PEFT, ComfyUI, diffusers and kohya.
_OUTER_WRAPPERS = re.compile(
    r"^((module|model|base_model|diffusion_model|transformer(_ref|_2)?)\.|lora_unet_)+"
)
# A network of such a name may be the generator. But "critic.model" and "teacher_ema" are not.
_MAYBE_GENERATOR = re.compile(r"(.*\.)?(generator\w*|model|module|state_dict|(\w+_)?ema(_\w+)?)")
_GENERATOR_PART = re.compile(r"(ema_)?(generator\w*|model|module|state_dict)(_ema)?")
_NOT_GENERATOR = re.compile(r"critic|teacher|discriminator|(fake|real)_score")
_NETWORK_IN_KEY = re.compile(r"((generator|critic)\w*)\.(.+)")
_MAX_DEPTH = 3


def unwrapped(key: str) -> str:
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", key))


def is_adapter_key(key: Any) -> bool:
    return bool(re.search(r"\.(lora_\w+\.|diff(_b)?$)", str(key)))


def _is_weight_key(key: Any) -> bool:
    return not is_adapter_key(key) and not str(key).endswith(".alpha")


def some(keys: Iterable[Any]) -> str:
    """Shows the first few keys in a message."""
    keys = list(keys)
    return f"{keys[:6]}" + (f" and {len(keys) - 6} more" if len(keys) > 6 else "")


def check_prefix(prefix: Any) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")


def float_tensor(key: str, value: Any) -> np.ndarray:
    tensor = np.asarray(value)
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise TypeError(f"{key} must hold floats, got {tensor.dtype}")
    return tensor


def _networks(tree: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    tensors = [key for key, value in tree.items() if hasattr(value, "shape")]
    if any("." in str(key) for key in tensors):
        named = [_NETWORK_IN_KEY.fullmatch(str(key)) for key in tensors]
        if not all(named):
            yield ".".join(path), tree
            return
        for name in dict.fromkeys(match[1] for match in named if match):
            yield ".".join((*path, name)), {m[3]: tree[m[0]] for m in named if m and m[1] == name}
    for key, value in tree.items():
        if isinstance(value, Mapping) and isinstance(key, str) and len(path) < _MAX_DEPTH:
            yield from _networks(value, (*path, key))


def _chosen_network(tree: Mapping[Any, Any], network: str | None, adapter: bool) -> Mapping[Any, Any]:
    found = dict(_networks(tree))
    if network is not None:
        if network not in found:
            has = f"it has {list(found)}" if any(found) else "it is one network, so leave network= out"
            raise ValueError(f"the checkpoint has no network named {network!r}; {has}")
        return found[network]
    is_wanted = is_adapter_key if adapter else _is_weight_key
    names = [name for name in found if any(map(is_wanted, found[name]))] or list(found)
    if len(names) == 1 < len(found) and _NOT_GENERATOR.search(names[0]):
        raise ValueError(
            f"of the networks {list(found)}, only {names[0]!r} has {'an adapter' if adapter else 'weights'}, "
            f"and it is no generator: if you want it, pass network={names[0]!r}"
        )
    if len(names) > 1:
        generators = [name for name in names if _MAYBE_GENERATOR.fullmatch(name)]
        shared = set.intersection(*(set(name.split(".")) for name in names))
        own_parts = [part for name in generators for part in name.split(".") if part not in shared]
        if len(generators) != 1 or not all(map(_GENERATOR_PART.fullmatch, own_parts)):
            raise ValueError(
                f"the checkpoint has the networks {names}, and no one clear generator: "
                f"pass one as network=, such as network={(generators or names)[-1]!r}"
            )
        names = generators
    return found[names[0]] if names else tree


def select(
    source: Source, prefix: str = "", network: str | None = None, *, adapter: bool = False
) -> dict[str, tuple[str, Any]]:
    """Maps what follows `prefix` in each key of one network, unwrapped, to the whole key and its tensor."""
    check_prefix(prefix)
    # A module copies what it takes, so nothing stays a view of the file.
    tree = load(source, unknown="placeholder", mmap=True) if isinstance(source, str | os.PathLike) else source
    if not isinstance(tree, Mapping):
        raise TypeError(f"state_dict must be a path or map names to arrays, got {type(tree).__name__}")
    if network is not None or not (prefix and any(str(key).startswith(prefix) for key in tree)):
        tree = _chosen_network(tree, network, adapter)
    selected: dict[str, tuple[str, Any]] = {}
    # Outer wrappers may tell networks apart, so a prefix is first taken at its word.
    for clean in (lambda key: _INNER_WRAPPERS.sub("", key), unwrapped):
        start = clean(prefix)
        for key, tensor in tree.items():
            if (whole := clean(str(key))).startswith(start) and (start or not prefix):
                rest = unwrapped(whole.removeprefix(start))
                if rest in selected:
                    raise ValueError(
                        f"{selected[rest][0]} and {key} are the same weight: pass a prefix= that picks one"
                    )
                selected[rest] = str(key), tensor
        if selected:
            return selected
    raise ValueError(f"state_dict has no key under prefix={prefix!r}; it has {some(tree)}")
