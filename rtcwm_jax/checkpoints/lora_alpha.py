"""An adapter's alpha where it is no tensor: in a safetensors header, or in PEFT's config."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

PEFT_CONFIG, PEFT_FILE = "adapter_config.json", "adapter_model"
DIFFUSERS_HEADER = "lora_adapter_metadata"
_PLAIN_HEADERS = ("alpha", "lora_alpha", "ss_network_alpha")
# PEFT's other values of `init_lora_weights` change the base weights.
_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_DOWN = re.compile(r"(.+?)\.lora_(?:down|A)(?:\.[^.]+)?\.weight")


def peft_config(sizes: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """Returns the config of an adapter that has this rank and alpha for each module."""
    ((rank, alpha), _), *_ = Counter(sizes.values()).most_common()
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {f"^{name}": own for name, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {f"^{name}": own for name, (_, own) in sizes.items() if own != alpha},
        "target_modules": "|".join(map(re.escape, sizes)),
    }


def _json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{what} is damaged ({error})") from error


def _header_config(header: Mapping[str, str]) -> dict[str, Any]:
    if DIFFUSERS_HEADER in header:
        config = _json_object(header[DIFFUSERS_HEADER], f"its header's {DIFFUSERS_HEADER}")
        if any(key.endswith("lora_alpha") for key in config):
            return config
    for key in _PLAIN_HEADERS:
        if header.get(key, "None") not in ("None", "0", "0.0"):  # kohya writes 0 for no alpha.
            return {"lora_alpha": header[key], "use_rslora": header.get("use_rslora", "").lower() == "true"}
    return {}


def _alpha(config: Mapping[str, Any], module: str, rank: int) -> float | None:
    # A pipeline's file has the options of each of its networks after that network's name.
    starts = (module.partition(".")[0] + ".", "", "transformer.")
    if (start := next((each for each in starts if each + "lora_alpha" in config), None)) is None:
        return None
    name = re.sub(r"^(base_model\.model|transformer(_ref|_2)?|diffusion_model)\.", "", module)
    patterns = config.get(start + "alpha_pattern") or {}
    matches = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
    alpha = float(next(matches, config[start + "lora_alpha"]))
    if not alpha:  # As a tensor, it would mean a scale of 1.
        raise ValueError(f"it is 0 for {module}, which turns that module off: remove its factors")
    return alpha * math.sqrt(rank) if config.get(start + "use_rslora") else alpha


def _config_beside(file: Path, ranks: set[int]) -> dict[str, Any] | None:
    """Returns PEFT's config for this file, which is empty if there is none. None means that it is in doubt.

    A folder may hold many adapters and one config. Only the file of PEFT's own name is sure to be meant.
    """
    if not (beside := file.with_name(PEFT_CONFIG)).exists():
        return {}
    config = _json_object(beside.read_bytes(), f"the {PEFT_CONFIG} beside it")
    if file.stem == PEFT_FILE:
        return config
    patterns = config.get("rank_pattern")
    its_ranks = [config.get("r"), *(patterns.values() if isinstance(patterns, dict) else ())]
    if "r" in config and any(rank not in its_ranks for rank in ranks):
        return {}
    is_taken = any(file.with_name(PEFT_FILE + suffix).exists() for suffix in (".safetensors", ".bin"))
    return None if is_taken else config


def add_alphas(tree: Any, header: Mapping[str, str], file: Path) -> None:
    """Gives each pair of factors that has no `.alpha` the one from the header, or a config beside `file`.

    As a tensor, it stays with its factors when the dict is filtered, renamed or saved again. It is NaN in a
    file of PEFT's whose config is lost or in doubt, since PEFT keeps its alpha nowhere else.
    """
    nested = [value for value in tree.values() if isinstance(value, dict)] if isinstance(tree, dict) else []
    lacking = [
        (tensors, match[1], len(down))
        for tensors in ([tree, *nested] if isinstance(tree, dict) else [])
        for key, down in tensors.items()
        if isinstance(key, str) and isinstance(down, np.ndarray) and down.ndim
        if (match := _DOWN.fullmatch(key))
        if match[1] + ".alpha" not in tensors
    ]
    if not lacking:
        return
    config, has_peft_keys = _header_config(header), lacking[0][1].startswith("base_model.model.")
    is_pefts = has_peft_keys and file.name.startswith(PEFT_FILE)
    if (has_peft_keys and file.stem == PEFT_FILE) or not config:  # PEFT itself reads no header.
        beside = _config_beside(file, {rank for *_, rank in lacking})
        is_pefts |= has_peft_keys and beside is None
        config = beside or config
    if str(start := config.get("init_lora_weights")).lower() not in _KEEP_THE_BASE:
        raise ValueError(
            f"an adapter with init_lora_weights={start!r} may be for weights that PEFT changed: save it "
            "again with path_initial_model_for_weight_conversion, which makes it a plain LoRA"
        )
    for tensors, module, rank in lacking:
        try:
            if (alpha := _alpha(config, module, rank)) is not None:
                tensors[module + ".alpha"] = np.array(alpha, np.float32)
            elif is_pefts:
                tensors[module + ".alpha"] = np.array(np.nan, np.float32)
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise ValueError(f"the alpha in its header or {PEFT_CONFIG} cannot be read ({error})") from error
