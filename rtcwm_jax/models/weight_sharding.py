"""Splits a model's weights over a mesh: FSDP, tensor parallelism as in Megatron, or both."""

import math
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from rtcwm_jax.nn.torch_names import LINEARS, features
from rtcwm_jax.sharding.find_split import Axes, MeshAxes

# These linears end a block's attention or MLP, so they split their inputs and their results are summed.
_SPLIT_BY_INPUTS = ("out", "fc2")


def _kernel_spec(owner: Any, attribute: str, sharding: NamedSharding) -> P:
    linear, (fsdp, tensor, *_) = getattr(owner, attribute), MeshAxes.of(sharding.spec)
    shape, middle = linear.kernel.shape, len(features(linear)[0])
    inputs, outputs = range(middle), range(middle, len(shape))
    hidden, residual = (inputs, outputs) if attribute in _SPLIT_BY_INPUTS else (outputs, inputs)
    spec: list[Axes | None] = [None] * len(shape)

    def split(candidates: Iterable[int], mesh_axes: Axes) -> None:
        ways = math.prod(sharding.mesh.shape[axis] for axis in mesh_axes)
        if mesh_axes and (divided := [axis for axis in candidates if shape[axis] % ways == 0]):
            spec[divided[0]] = mesh_axes

    # Attention is split by heads or, where the devices do not divide those, within each head.
    split(hidden[-2:] if hasattr(owner, "q_gain") else hidden[-1:], tensor)
    split(residual[-1:], fsdp)
    return P(*spec)


def shard_weights(model: nnx.Module, sharding: Any) -> None:
    """Places every variable but the adapters'. Kernels are split, and the small ones are replicated."""
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) > 2:
        raise ValueError(f"sharding must be NamedSharding(mesh, P(fsdp_axes, tensor_axes)), got {sharding}")
    specs = {
        id(child.kernel): _kernel_spec(owner, attribute, sharding)
        for _, owner in nnx.iter_modules(model)
        for attribute, child in vars(owner).items()
        if isinstance(child, LINEARS)
    }
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Variable) and not {"lora", "lora_choice"} & set(path):
            value, own = variable.get_value(), sharding.update(spec=specs.get(id(variable), P()))
            is_abstract = isinstance(value, jax.ShapeDtypeStruct)
            variable.set_value(value.update(sharding=own) if is_abstract else jax.device_put(value, own))
