"""Follows each module's `TORCH_NAMES` to its weights, and moves their values to and from torch's layout."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from rtcwm_jax.checkpoints.torch_weights import Shape, StoredWeights
from rtcwm_jax.sharding.placement import explicit_sharding

LINEARS = nnx.Linear | nnx.LinearGeneral


def features(linear: Any) -> tuple[Shape, Shape]:
    """Returns the shapes of a linear's input and output features."""
    inputs, outputs = (x if isinstance(x, tuple) else (x,) for x in (linear.in_features, linear.out_features))
    return inputs, outputs


def on_host(x: Any) -> np.ndarray:
    if not getattr(x, "is_fully_addressable", True):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def sharding_of(x: Any) -> Any:
    """Returns where an array or its abstract stand-in was placed, or None if that was left to JAX."""
    if isinstance(x, jax.core.Tracer):
        return explicit_sharding(x)
    sharding: Any = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):  # `eval_shape` on a mesh.
        return NamedSharding(jax.sharding.get_mesh(), sharding.spec) if sharding.mesh.size else None
    return sharding


def assign(variable: nnx.Variable, values: np.ndarray) -> None:
    """Gives `variable` new values in its own dtype and sharding. Each device gets only its shard."""
    old = variable.get_value()

    def shard(index: Any) -> np.ndarray:
        # This copies, so that no array on a CPU stays a view of a file. It leaves transposing to JAX.
        return values[index].astype(old.dtype)

    sharding = None if isinstance(old, jax.core.Tracer) else sharding_of(old)
    new = (
        jax.device_put(shard(...))
        if sharding is None
        else jax.make_array_from_callback(old.shape, sharding, shard)
    )
    # Waiting keeps the host from holding the copies of many weights at once.
    variable.set_value(jax.block_until_ready(new))


@dataclass(frozen=True)
class TorchWeight:
    """Where the tensor of one torch key lives."""

    module: Any  # This declares it, and holds its adapters.
    attribute: str
    part: str | None  # This is a linear's "kernel" or "bias", or None for a parameter of the module itself.
    stack: Shape  # These are the leading axes of modules that `nnx.vmap` made together.
    shape: Shape  # This is its shape in torch.

    @property
    def variable(self) -> nnx.Variable:
        owner = getattr(self.module, self.attribute)
        return getattr(owner, self.part) if self.part else owner

    def from_torch(self, tensor: np.ndarray) -> np.ndarray:
        flat = tensor.reshape(len(tensor), -1).T if self.part == "kernel" else tensor
        return flat.reshape(self.variable.shape)

    def to_torch(self, values: np.ndarray) -> np.ndarray:
        return (values.reshape(-1, self.shape[0]).T if self.part == "kernel" else values).reshape(self.shape)

    def read(self) -> np.ndarray:
        return self.to_torch(on_host(self.variable.get_value()))


def _declaring(module: Any, name: str) -> Any:
    """Returns the module itself if it has torch names, or else the one that it wraps, or None."""
    if hasattr(module, "TORCH_NAMES"):
        return module
    inside = [(path, each) for path, each in nnx.iter_modules(module) if hasattr(each, "TORCH_NAMES")]
    paths = {path for path, _ in inside}
    outermost = [each for path, each in inside if not any(path[:n] in paths for n in range(len(path)))]
    if len(outermost) > 1:
        raise ValueError(
            f"{name} is a {type(module).__name__} around {len(outermost)} modules that have torch names. "
            "Make it an rj.nn.TorchModule whose TORCH_NAMES map '' to the attribute that stands for it"
        )
    return outermost[0] if outermost else None


def _stack_of(module: Any) -> Shape:
    """Tells a stack by the extra axes of the module's first linear."""
    for name, attribute in module.TORCH_NAMES.items():
        value = getattr(module, attribute)
        if isinstance(value, LINEARS):
            return value.kernel.shape[: -sum(map(len, features(value)))]
        if isinstance(value, nnx.Module) and "{}" not in name and (inner := _declaring(value, name)):
            return _stack_of(inner)
    return ()


def _own_weights(name: str, value: Any, stack: Shape) -> Iterator[tuple[str, str | None, Shape]]:
    if isinstance(value, nnx.Variable):
        yield name, None, (math.prod(value.shape[len(stack) :]),)
    else:
        inputs, outputs = map(math.prod, features(value))
        yield f"{name}.weight", "kernel", (outputs, inputs)
        if value.use_bias:
            yield f"{name}.bias", "bias", (outputs,)


def walk(module: Any, prefix: str = "", outer_stack: Shape = ()) -> Iterator[tuple[str, TorchWeight]]:
    """Yields each native key under `module`, and where its tensor lives."""
    shapes, stack = module._torch_shapes(), _stack_of(module) or outer_stack
    for name, attribute in module.TORCH_NAMES.items():
        value = getattr(module, attribute)
        if isinstance(value, LINEARS | nnx.Variable):
            for key, part, shape in _own_weights(name, value, stack):
                yield prefix + key, TorchWeight(module, attribute, part, stack, shapes.get(key, shape))
        elif value is not None:
            for n, child in enumerate(value if "{}" in name else [value]):
                path = prefix + name.format(n)
                if (inner := _declaring(child, path)) is not None:
                    yield from walk(inner, f"{path}." if name else prefix, stack)


def torch_shapes(weights: Mapping[str, TorchWeight]) -> dict[str, Shape]:
    return {key: weight.shape for key, weight in weights.items()}


def fill(weights: Mapping[str, TorchWeight], stored: StoredWeights, prefix: str = "") -> None:
    for key, weight in weights.items():
        assign(weight.variable, weight.from_torch(stored.read(prefix + key)))
