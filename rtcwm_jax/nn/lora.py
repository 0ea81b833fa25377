"""A low-rank adapter of one projection, and the files that the original keeps adapters in."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32

from pallas_kernels.bits import AnyArray
from rtcwm_jax.checkpoints.torch_weights import float_weight, keys_under
from rtcwm_jax.sharding.placement import explicit_sharding, sharded_like

_DOWN, _UP, _ALPHA = ".lora_down.weight", ".lora_up.weight", ".alpha"
_PEFT_HINT = (
    ". This looks like PEFT's, whose files lack the alpha: rename lora_A to lora_down and lora_B to lora_up, "
    "and add the lora_alpha of its config as each .alpha"
)

Weights = tuple[np.ndarray, np.ndarray, float]  # These are down [in, rank], up [rank, out], and alpha.


class LoRAAlpha(nnx.Variable):
    """An adapter's alpha, which is stored with it but not trained."""


class LowRank(nnx.Module):
    """Adds `alpha / rank * x @ down @ up` to a projection. It is float32, whatever the projection stores."""

    def __init__(
        self,
        down: Float[AnyArray, "*layers inputs rank"],
        up: Float[AnyArray, "*layers rank outputs"],
        alpha: float,
    ) -> None:
        self.down = nnx.LoRAParam(jnp.asarray(down, jnp.float32))
        self.up = nnx.LoRAParam(jnp.asarray(up, jnp.float32))
        self.alpha = LoRAAlpha(jnp.full(down.shape[:-2], alpha, jnp.float32))

    @property
    def rank(self) -> int:
        return self.down.shape[-1]

    def _scaled_up(self, multiplier: float) -> Float32[Array, "*layers rank outputs"]:
        alpha = lax.stop_gradient(self.alpha[...])[..., None, None]
        return self.up[...] * (alpha * (multiplier / self.rank))

    def added(self, x: Array, y: Array, multiplier: float) -> Array:
        """Adds the adapter's output for `x` to `y`, which is the projection's."""
        down = self.down[...].astype(y.dtype).reshape(*x.shape[2:], self.rank)
        up = self._scaled_up(multiplier).astype(y.dtype).reshape(self.rank, *y.shape[2:])
        sharding = explicit_sharding(y)
        by_rows = sharding and sharding.update(spec=P(*sharding.spec[:2]))
        low = jnp.tensordot(x.astype(y.dtype), down, x.ndim - 2, out_sharding=by_rows)
        return y + jnp.tensordot(low, up, 1, out_sharding=sharding)

    def merged(self, kernel: Array, multiplier: float) -> Array:
        change = jnp.matmul(self.down[...], self._scaled_up(multiplier), precision="highest")
        change = sharded_like(change.reshape(kernel.shape), kernel)
        return (kernel.astype(jnp.float32) + change).astype(kernel.dtype)

    def to_torch(self, name: str) -> dict[str, np.ndarray]:
        # safetensors ignores an array's strides, so a transposed view would come back scrambled.
        down, up = (np.array(np.asarray(half[...]).T, order="C") for half in (self.down, self.up))
        return {name + _DOWN: down, name + _UP: up, name + _ALPHA: np.array(self.alpha[...])}


def _read_one(state_dict: Mapping[str, Any], name: str, inputs: int, outputs: int) -> Weights:
    if missing := [name + half for half in (_DOWN, _UP) if name + half not in state_dict]:
        raise ValueError(f"state_dict has part of the adapter of {name}, but lacks {missing}")
    down, up = (float_weight(state_dict, name + half) for half in (_DOWN, _UP))
    if down.ndim != 2 or down.shape[1] != inputs or not down.size:
        raise ValueError(f"{name + _DOWN} must have shape (rank, {inputs}), got {down.shape}")
    if up.ndim != 2 or up.shape[0] != outputs:
        raise ValueError(f"{name + _UP} must have shape ({outputs}, rank), got {up.shape}")
    rank = len(down)
    if up.shape[1] != rank:
        raise ValueError(f"{name + _DOWN} has rank {rank}, but {name + _UP} has rank {up.shape[1]}")
    alpha = np.asarray(state_dict.get(name + _ALPHA, 0))
    if alpha.size != 1 or alpha.dtype.kind in "OUSc" or not math.isfinite(alpha.item()):
        raise ValueError(f"{name + _ALPHA} must be one finite number, got {alpha!r}")
    return down.T, up.T, float(alpha.item()) or rank


def read_adapter(state_dict: Any, prefix: str, sizes: Mapping[str, tuple[int, int]]) -> dict[str, Weights]:
    """Reads the weights of each adapted projection. `sizes` has each one's input and output features."""
    found = keys_under(state_dict, prefix)
    known = {prefix + name + suffix: name for name in sizes for suffix in (_DOWN, _UP, _ALPHA)}
    if not found:
        raise ValueError(
            f"state_dict has no key under prefix={prefix!r}; its first are {list(state_dict)[:3]}"
        )
    if unknown := sorted(map(str, found - known.keys())):
        hint = _PEFT_HINT if any(".lora_A." in key for key in unknown) else ""
        raise ValueError(
            f"state_dict has {len(unknown)} keys under prefix={prefix!r} that are no part of an adapter: "
            f"{unknown[:8]}. After the prefix come one of {list(sizes)} and one of {[_DOWN, _UP, _ALPHA]}"
            + hint
        )
    adapted = {known[key] for key in found}
    return {name: _read_one(state_dict, prefix + name, *sizes[name]) for name in sizes if name in adapted}
