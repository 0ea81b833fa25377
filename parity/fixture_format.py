"""The format of fixtures, committed or a user's own. docs/parity.md describes it."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from rtcwm_jax.checkpoints.folders import load, tensor_files

VERSION = 1
COMMITTED = Path(__file__).parent / "fixtures"

SPAN_LENGTHS = ("head_rows", "duv_rows", "audio_rows", "n_chunks")
GRADIENTS = ("dq", "dk", "dv")
_SPAN_DEFAULTS = {"first_chunk": 0, "static_sees_first": True, "geometry": {}}
_ATTENTION = ("q", "k", "v", "out")
_ATTENTION_DEFAULTS = dict.fromkeys(("rows", "dout", *GRADIENTS))
_MODEL = ("weights", "config", "text", "out")
_H3 = (*_MODEL, "picture", "proxy", "audio")
_LORA, _TRAINED = dict.fromkeys(("lora", "lora_alpha")), dict.fromkeys(("dout", "gradients"))
_H3_DEFAULTS = _LORA | dict.fromkeys(("text_tags", "text_rows"))


@dataclass(frozen=True)
class Kind:
    """What a case must hold, and what it may leave out."""

    original: str
    required: tuple[str, ...]
    defaults: Mapping[str, Any] = field(default_factory=dict)


KINDS = {
    "rule": Kind("masks.py", ("arguments", "allowed"), {"geometry": {}}),
    "tiles": Kind("masks.py", (*SPAN_LENGTHS, "runs", "full", "partial"), _SPAN_DEFAULTS),
    "span": Kind(
        "masks.py", (*SPAN_LENGTHS, *_ATTENTION), _SPAN_DEFAULTS | _ATTENTION_DEFAULTS | {"scale": None}
    ),
    "block_sparse": Kind(
        "flex.py", ("keep", "block_q", "block_kv", *_ATTENTION), _ATTENTION_DEFAULTS | {"scale": None}
    ),
    "prefill": Kind("mask_dims.py", _ATTENTION, _ATTENTION_DEFAULTS | {"mask": None, "is_causal": False}),
    "constants": Kind("predictor_schema.py", ("values",)),
    "verdict": Kind("predictor_schema.py", ("validator", "arguments", "accepted")),
    "patches": Kind("fused_input.py", ("rgb", "patches"), {"positions": None, "sha256": None}),
    "wan": Kind(
        "causal_model.py",
        ("weights", "heads", "grid", "chunks", "x", "out"),
        {"run": "stream", "sink": 0}
        | dict.fromkeys(("window", "clean", "dout", "gradients", "bfloat16_errors")),
    ),
    "wan_forward": Kind(
        "Wan",
        (*_MODEL, "latents", "sigma"),
        _LORA | _TRAINED | dict.fromkeys(("chunks", "window", "clean")),
    ),
    "wan_rollout": Kind(
        "Wan",
        (*_MODEL, "noise", "sigmas", "chunks"),
        {"sink": 0, "prompts": {}, "global_sink": False, "commit_sigma": 0.0}
        | _LORA
        | _TRAINED
        | dict.fromkeys(("window", "exits", "commit_noise")),
    ),
    "h3_forward": Kind(
        "H3",
        (*_H3, "latents", "sigma"),
        _H3_DEFAULTS | _TRAINED | {"causal": True, "static_sees_first": True},
    ),
    "h3_rollout": Kind("H3", (*_H3, "noise", "sigmas"), _H3_DEFAULTS),
}
_TENSORS = {
    *(*_ATTENTION, *_ATTENTION_DEFAULTS, "keep", "mask", "full", "partial", "rgb", "patches", "positions"),
    *("x", "clean", "latents", "text", "noise", "commit_noise", "picture", "proxy", "audio"),
}


@dataclass(frozen=True, eq=False)
class Case:
    """One recorded call. `case[name]` is a field, or its default."""

    kind: str
    name: str
    fields: Mapping[str, Any] = field(repr=False)

    def __getitem__(self, name: str) -> Any:
        value = self.fields[name]
        return noise(**value) if name in _TENSORS and isinstance(value, Mapping) else value

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns a tensor's shape without making the tensor."""
        value = self.fields[name]
        return tuple(value["shape"]) if isinstance(value, Mapping) else value.shape


def noise(seed: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Makes an input too large to store from SHAKE-128, which no library's new version can change."""
    stream = np.frombuffer(hashlib.shake_128(seed.encode()).digest(math.prod(shape)), np.uint8).reshape(shape)
    if dtype == "uint8":
        return stream
    if dtype == "bfloat16":
        return (np.arange(256).astype(np.int8) / 64).astype(ml_dtypes.bfloat16)[stream]
    raise ValueError(f"the dtype of noise must be 'uint8' or 'bfloat16', got {dtype!r}")


def _read_case(kind: str, name: str, fields: Any) -> Case:
    required, defaults = KINDS[kind].required, KINDS[kind].defaults
    if not isinstance(fields, Mapping):
        raise ValueError(f"case {name} must be a dict, got {type(fields).__name__}")
    missing = [key for key in required if fields.get(key) is None]
    unknown = [key for key in fields if key not in (*required, *defaults)]
    if missing or unknown:
        raise ValueError(f"case {name} lacks {missing} and has unknown {unknown}; optional: {list(defaults)}")
    given = {key for key, value in fields.items() if value is not None}
    for key in given & _TENSORS:
        is_noise = isinstance(fields[key], Mapping) and fields[key].keys() == {"seed", "shape", "dtype"}
        if not (is_noise or isinstance(fields[key], np.ndarray)):
            raise ValueError(f"case {name}: {key} must be a tensor, got {type(fields[key]).__name__}")
    gradients = ("gradients",) if "gradients" in defaults else GRADIENTS
    if ("dout" in given) != bool(given.intersection(gradients)):
        raise ValueError(f"case {name}: dout and at least one of {gradients} must come together")
    if {"dout", "rows"} <= given:
        raise ValueError(f"case {name}: gradients need every row of out, so leave out rows")
    return Case(kind, name, {**defaults, **{key: fields[key] for key in given}})


def _read_file(content: Any, stem: str) -> list[Case]:
    if not isinstance(content, Mapping) or content.keys() != {"version", "kind", "cases"}:
        came = list(content)[:5] if isinstance(content, Mapping) else type(content).__name__
        raise ValueError(f"a fixture must be a dict of version, kind and cases, got {came}")
    version, kind, cases = content["version"], content["kind"], content["cases"]
    if version != VERSION:
        raise ValueError(f"version must be {VERSION}, got {version!r}")
    if kind not in list(KINDS):
        raise ValueError(f"kind must be one of {list(KINDS)}, got {kind!r}")
    if not isinstance(cases, Mapping) or not cases:
        raise ValueError("cases must be a dict from names to cases, with at least one")
    return [_read_case(kind, f"{stem}/{name}", fields) for name, fields in cases.items()]


@cache
def read_cases(folder: Path) -> list[Case]:
    """Reads every case in the files under `folder`."""
    cases = []
    for path in tensor_files(folder):
        content = load(path)
        try:
            cases += _read_file(content, path.relative_to(folder).with_suffix("").as_posix())
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
    return cases
