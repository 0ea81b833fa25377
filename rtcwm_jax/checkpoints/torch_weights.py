"""Takes one layer's weights from a torch state dict."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def check_prefix(prefix: Any) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")


def keys_under(state_dict: Any, prefix: str) -> set[Any]:
    check_prefix(prefix)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must map names to arrays, got {type(state_dict).__name__}")
    return {key for key in state_dict if str(key).startswith(prefix)}


def float_weight(state_dict: Mapping[str, Any], key: str) -> np.ndarray:
    weight = np.asarray(state_dict[key])
    if weight.dtype not in (jnp.bfloat16, np.float16, np.float32, np.float64):
        raise TypeError(f"{key} must hold floats of 16 bits or more, got {weight.dtype}")
    return weight


def assign(parameter: nnx.Variable, values: Any) -> None:
    """Gives `parameter` new values, in its own shape, dtype and sharding."""
    old = parameter.get_value()
    new = values.reshape(old.shape).astype(old.dtype)
    if not isinstance(old, jax.core.Tracer):
        sharding = old.sharding if getattr(old, "committed", True) else None
        # It came from `eval_shape` on a mesh.
        if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            sharding = old.sharding.spec
        new = jax.device_put(new, sharding)
    parameter.set_value(new)


def load(
    state_dict: Any, prefix: str, parameters: Mapping[str, tuple[nnx.Variable, tuple[int, ...]]]
) -> None:
    """Fills all of `parameters`, or none on an error. It maps torch names to (parameter, torch shape)."""
    found = keys_under(state_dict, prefix)
    targets = {prefix + name: target for name, target in parameters.items()}
    if found != set(targets):
        missing, unused = sorted(set(targets) - found), sorted(map(str, found - set(targets)))
        hint = ". An adapter goes to load_lora" if any("lora_" in str(key) for key in state_dict) else ""
        raise ValueError(
            f"state_dict must hold one layer's weights under prefix={prefix!r}; it lacks {missing}, "
            f"and has {len(unused)} keys there that the layer has no place for: {unused[:8]}{hint}"
        )
    weights = {key: float_weight(state_dict, key) for key in targets}
    for key, (_, shape) in targets.items():
        if weights[key].shape != shape:
            raise ValueError(f"{key} must have shape {shape}, got {weights[key].shape}")
    for key, (parameter, _) in targets.items():
        assign(parameter, weights[key].T)
