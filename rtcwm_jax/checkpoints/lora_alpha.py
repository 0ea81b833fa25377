"""An adapter's alpha where it is no tensor: in a safetensors header, or in PEFT's config."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

PEFT_CONFIG = "adapter_config.json"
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
        if header.get(key, "None") != "None":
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
    return alpha * math.sqrt(rank) if config.get(start + "use_rslora") else alpha


def add_alphas(tree: Any, header: Mapping[str, str], file: Path) -> None:
    """Gives each pair of factors that has no `.alpha` the one from the header, or a config beside `file`.

    As a tensor, it stays with its factors when the dict is filtered, renamed or saved again. It is NaN in a
    file of PEFT's own that has lost its config, since PEFT keeps its alpha nowhere else.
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
    config, beside = _header_config(header), file.with_name(PEFT_CONFIG)
    is_pefts = file.name.startswith("adapter_model") and lacking[0][1].startswith("base_model.model.")
    if (is_pefts or not config) and beside.exists():  # PEFT itself reads no header.
        config = _json_object(beside.read_bytes(), f"the {PEFT_CONFIG} beside it")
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
