"""Reads and writes an adapter in the conventions of PEFT, diffusers, ComfyUI and kohya."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from rtcwm_jax.checkpoints import lora_alpha
from rtcwm_jax.checkpoints.diffusers_names import NATIVE, NameTable, Spelling
from rtcwm_jax.checkpoints.qkv_order import QKV, check_order, gain_key, stacked
from rtcwm_jax.checkpoints.state_dicts import float_tensor, some, unwrapped
from rtcwm_jax.checkpoints.torch_weights import Shape, refuse_other_kinds


class LoRAFormat(NamedTuple):
    prefix: str
    separator: str  # This stands for the dots in a module's name.
    down: str
    up: str
    names: str  # These are the modules' names that the tool's files usually have.
    alpha_is_tensor: bool  # Such tools also know `.diff` and `.diff_b`. The others have a PEFT config.
    file_name: str


_A, _B, _DOWN, _UP = ".lora_A.weight", ".lora_B.weight", ".lora_down.weight", ".lora_up.weight"
FORMATS = {
    "diffusers": LoRAFormat("transformer.", ".", _A, _B, "diffusers", False, "pytorch_lora_weights"),
    "peft": LoRAFormat("base_model.model.", ".", _A, _B, "native", False, lora_alpha.PEFT_FILE),
    "comfyui": LoRAFormat("diffusion_model.", ".", _A, _B, "native", True, "lora"),
    "kohya": LoRAFormat("lora_unet_", "_", _DOWN, _UP, "native", True, "lora"),
}
PLAIN = LoRAFormat("", ".", _DOWN, _UP, "native", True, "lora")

# PEFT may put the adapter's name after `lora_A` and `lora_B`.
_ENDINGS = {
    "down": r"\.lora_(?:down|A)(?:\.[^.]+)?\.weight",
    "up": r"\.lora_(?:up|B)(?:\.[^.]+)?\.weight",
    "up_bias": r"\.lora_B(?:\.[^.]+)?\.bias",
    "alpha": r"\.alpha",
    "diff": r"\.diff",
    "diff_b": r"\.diff_b",
}
_KEY = re.compile("(?P<module>.+?)(?:" + "|".join(f"(?P<{k}>{end})" for k, end in _ENDINGS.items()) + ")")
_TWINS = {"lora_up": "lora_down", "lora_down": "lora_up", "lora_A": "lora_B", "lora_B": "lora_A"}
# DiffSynth-Studio's keys have the adapter's name and no prefix. It alone keeps the shards' order of qkv.
_DIFFSYNTH_QKV = re.compile(r"(token_refiner\.)?blocks\.\d+\.attn\.qkv_proj\.lora_B\.default\.weight")

_Parts = dict[str, tuple[str, Any]]  # This maps a kind of `_ENDINGS` to the file's key and tensor.


class Factors(NamedTuple):
    """A linear's change, `alpha / rank * up @ down`, with `down` [rank, in] and `up` [out, rank]."""

    down: np.ndarray
    up: np.ndarray
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down)


@dataclass
class TorchAdapter:
    """An adapter in torch's layout, by the native keys of the weights that it changes."""

    factors: dict[str, Factors] = field(default_factory=dict)
    differences: dict[str, np.ndarray] = field(default_factory=dict)


def _module_and_ending(native: str) -> tuple[str, str]:
    """Returns the name under which a weight's change is stored, and the kind of its `.diff`."""
    module, _, last = native.rpartition(".")
    return (module if last in ("weight", "bias") else native), "diff_b" if last == "bias" else "diff"


def _read_factors(parts: _Parts, shape: Shape) -> Factors:
    if not parts.keys() >= {"down", "up"}:
        key = (parts.get("down") or parts.get("up") or next(iter(parts.values())))[0]
        twin = re.sub("|".join(_TWINS), lambda match: _TWINS[match[0]], key)
        raise ValueError(f"state_dict has {key}, but lacks {'its factors' if twin == key else [twin]}")
    (down_key, down), (up_key, up) = ((parts[x][0], float_tensor(*parts[x])) for x in ("down", "up"))
    outputs, inputs = shape[0], math.prod(shape[1:])
    # A convolution's factors have its kernel's axes too.
    if down.shape[1:] not in ((inputs,), shape[1:]) or not down.size:
        raise ValueError(f"{down_key} must have shape (rank, {inputs}), got {down.shape}")
    if up.ndim < 2 or len(up) != outputs or math.prod(up.shape[2:]) != 1:
        raise ValueError(f"{up_key} must have shape ({outputs}, rank), got {up.shape}")
    rank = len(down)
    if up.shape[1] != rank:
        raise ValueError(f"{down_key} has rank {rank}, but {up_key} has rank {up.shape[1]}")
    alpha_key, alpha = parts.get("alpha", ("", 0))
    alpha = np.asarray(alpha)
    if alpha.size != 1 or alpha.dtype.kind in "OUSc" or not math.isfinite(alpha.item()):
        raise ValueError(
            f"{alpha_key} must be one finite number, got {alpha!r}. It is NaN if a PEFT file lacks its "
            f"{lora_alpha.PEFT_CONFIG}: put the two in a folder of their own. It needs at least lora_alpha"
        )
    down, up = down.reshape(rank, inputs).astype(np.float32), up.reshape(outputs, rank).astype(np.float32)
    return Factors(down, up, float(alpha.item()) or rank)


def _joined_factors(spelling: Spelling, parts: Sequence[Factors | None]) -> Factors:
    """Makes one linear's factors from those of its rows, such as q's, k's and v's."""
    given = [part for part in parts if part]
    downs: list[Factors] = []  # The ranks add up, except where parts share their `down`.
    for each in given:
        if not any(np.array_equal(each.down, other.down) for other in downs):
            downs.append(each)
    scale, ups = given[0].scale, []
    for part in parts:
        blocks = [
            part.up * (part.scale / scale)
            if part and np.array_equal(part.down, other.down)
            else np.zeros_like(other.up)
            for other in downs
        ]
        ups.append(np.concatenate(blocks, axis=1))
    down = np.concatenate([other.down for other in downs])
    return Factors(down, spelling.join(ups), given[0].alpha * (len(down) / len(given[0].down)))


def _by_module(tensors: Mapping[str, tuple[str, Any]]) -> dict[str, _Parts]:
    """Groups tensors by module. Its name gets underscores for dots, since kohya's cannot be told apart."""
    modules: dict[str, _Parts] = defaultdict(dict)
    for rest, (key, tensor) in tensors.items():
        if (match := _KEY.fullmatch(rest)) and match.lastgroup:
            parts = modules[match["module"].replace(".", "_")]
            if match.lastgroup in parts:
                raise ValueError(
                    f"{parts[match.lastgroup][0]} and {key} change the same weight: "
                    "pass a state dict with one adapter's keys"
                )
            parts[match.lastgroup] = key, tensor
    return modules


def _read_differences(parts: _Parts, kinds: Sequence[str], shape: Shape, kernel: Shape) -> np.ndarray:
    total = np.zeros(shape, np.float32)
    for kind in kinds:
        if kind in parts:
            key, difference = parts[kind][0], float_tensor(*parts[kind])
            if difference.shape != shape:
                raise ValueError(f"{key} must have shape {shape}, got {difference.shape}")
            # PEFT's bias of `up` is scaled as the factors are.
            total += difference.astype(np.float32) * (
                _read_factors(parts, kernel).scale if kind == "up_bias" else 1
            )
    return total


def _read_named(
    modules: Mapping[str, _Parts], shapes: Mapping[str, Shape], linears: Collection[str], table: NameTable
) -> tuple[TorchAdapter, set[str]]:
    """Returns the changes that the file has under one table's names, and the keys that those took."""
    adapter, used = TorchAdapter(), set()
    for native, whole_shape in shapes.items():
        module, ending = _module_and_ending(unwrapped(native))
        spelling = table.spell(module)
        pieces = [modules.get(name.replace(".", "_"), {}) for name in spelling.names]
        shape, kinds = (
            spelling.part_shape(whole_shape),
            ["diff_b", "up_bias"] if ending == "diff_b" else ["diff"],
        )
        if keys := {parts[kind][0] for parts in pieces for kind in kinds if kind in parts}:
            kernel = spelling.part_shape(shapes.get(native.removesuffix("bias") + "weight", whole_shape))
            differences = [_read_differences(parts, kinds, shape, kernel) for parts in pieces]
            adapter.differences[native] = spelling.join(differences)
            used |= keys
        halves: list[_Parts] = [
            {kind: parts[kind] for kind in ("down", "up", "alpha") if kind in parts} for parts in pieces
        ]
        if native in linears and any(halves):
            factors = [_read_factors(parts, shape) if parts else None for parts in halves]
            adapter.factors[native] = _joined_factors(spelling, factors)
            used |= {key for parts in halves for key, _ in parts.values()}
    return adapter, used


def _stack_qkv(adapter: TorchAdapter, shapes: Mapping[str, Shape]) -> None:
    for key in shapes:
        if key.endswith(QKV) and (factors := adapter.factors.get(key)):
            adapter.factors[key] = factors._replace(up=stacked(factors.up, *shapes[gain_key(key)]))
        if key.endswith(QKV) and key in adapter.differences:
            adapter.differences[key] = stacked(adapter.differences[key], *shapes[gain_key(key)])


def read_adapter(
    tensors: Mapping[str, tuple[str, Any]],
    shapes: Mapping[str, Shape],
    linears: Collection[str],
    diffusers: NameTable,
    qkv_order: str | None,
) -> TorchAdapter:
    """Reads all of `tensors`, from `select`. `shapes` has each native key, and `linears` those of linears."""
    keys, modules = [key for key, _ in tensors.values()], _by_module(tensors)
    check_order(
        qkv_order, "DiffSynth-Studio's adapters" if any(map(_DIFFSYNTH_QKV.fullmatch, keys)) else None
    )
    readings = [_read_named(modules, shapes, linears, table) for table in (NATIVE, diffusers)]
    adapter, used = max(readings, key=lambda reading: len(reading[1]))
    if unused := [key for key in keys if key not in used]:
        refuse_other_kinds(unused)
        raise ValueError(
            f"state_dict has {len(unused)} keys that are no part of an adapter here: {some(unused)}. "
            f"After any prefix=, a key names one of {some(key.removesuffix('.weight') for key in linears)}"
        )
    if qkv_order == "interleaved" and adapter is readings[0][0]:
        _stack_qkv(adapter, shapes)
    return adapter


def _named_factors(
    adapter: TorchAdapter, shapes: Mapping[str, Shape], table: NameTable
) -> Iterator[tuple[str, Factors]]:
    for native, (down, up, alpha) in adapter.factors.items():
        kernel = shapes[native][1:]
        for name, rows in table.spell(_module_and_ending(native)[0]).split(up).items():
            rows = rows.reshape(*rows.shape, *[1] * (len(kernel) - 1))
            yield name, Factors(down.reshape(-1, *kernel), rows, alpha)


def to_state_dict(
    adapter: TorchAdapter, shapes: Mapping[str, Shape], prefix: str, form: LoRAFormat, table: NameTable
) -> dict[str, np.ndarray]:
    def key(name: str, ending: str) -> str:
        whole = prefix + name
        return form.prefix + (whole if form.separator == "." else whole.replace(".", form.separator)) + ending

    tensors: dict[str, np.ndarray] = {}
    for name, (down, up, alpha) in _named_factors(adapter, shapes, table):
        tensors |= {key(name, form.down): down, key(name, form.up): up}
        if form.alpha_is_tensor:
            tensors[key(name, ".alpha")] = np.array(alpha, np.float32)
    for native, difference in adapter.differences.items():
        module, ending = _module_and_ending(native)
        tensors |= {key(name, f".{ending}"): x for name, x in table.spell(module).split(difference).items()}
    # safetensors ignores an array's strides, so a transposed view would come back scrambled.
    return {name: np.array(tensor, order="C") for name, tensor in tensors.items()}


def write_adapter(
    path: str | os.PathLike[str],
    adapter: TorchAdapter,
    shapes: Mapping[str, Shape],
    prefix: str,
    format: str,
    names: str | None,
    diffusers: NameTable,
) -> None:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, got {format!r}")
    form, tables = FORMATS[format], {"native": NATIVE, "diffusers": diffusers}
    if (table := tables.get(form.names if names is None else names)) is None:
        raise ValueError(f"names must be one of {list(tables)} or None, got {names!r}")
    if adapter.differences and not form.alpha_is_tensor:
        raise ValueError(
            f"format={format!r} has no place for the adapter's changes to {some(adapter.differences)}: "
            "pass format='comfyui' or 'kohya'"
        )
    tensors, header = to_state_dict(adapter, shapes, prefix, form, table), {"format": "pt"}
    path = Path(path)
    if path.suffix != ".safetensors":
        path /= f"{form.file_name}.safetensors"
    config = {}
    if not form.alpha_is_tensor:
        sizes = {prefix + name: (len(x.down), x.alpha) for name, x in _named_factors(adapter, shapes, table)}
        config = lora_alpha.peft_config(sizes)
        header[lora_alpha.DIFFUSERS_HEADER] = json.dumps({f"transformer.{k}": x for k, x in config.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, path, header)
    # PEFT opens no file of another name, and the folder's other adapters could take its config for theirs.
    if format == "peft" and path.stem == form.file_name:
        path.with_name(lora_alpha.PEFT_CONFIG).write_text(json.dumps(config, indent=2), "utf-8")
