"""Follows each module's `TORCH_NAMES` to its weights, and moves their values to and from torch's layout."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from rtcwm_jax.checkpoints.torch_weights import Shape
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


def assign(variable: nnx.Variable, values: Sequence[np.ndarray]) -> None:
    """Gives `variable` new values in its own dtype and sharding: one array for each layer of its stack."""
    old = variable.get_value()
    stack = old.shape[: old.ndim - values[0].ndim]

    def shard(index: Any) -> np.ndarray:
        if not stack:
            # This copies, so that no array on a CPU stays a view of a file. JAX transposes it faster.
            return values[0][index].astype(old.dtype)
        layers = np.arange(len(values)).reshape(stack)[index[: len(stack)]]
        parts = np.stack([values[int(n)][index[len(stack) :]].astype(old.dtype) for n in layers.flat])
        return parts.reshape(layers.shape + parts.shape[1:])

    sharding = None if isinstance(old, jax.core.Tracer) else sharding_of(old)
    if sharding is None:
        variable.set_value(jax.device_put(shard((slice(None),) * old.ndim)))
    else:
        variable.set_value(jax.make_array_from_callback(old.shape, sharding, shard))


@dataclass(frozen=True)
class TorchWeight:
    """Where the tensor of one torch key lives."""

    module: Any  # This declares it, and holds its adapters.
    attribute: str
    part: str | None  # This is a linear's "kernel" or "bias", or None for a parameter of the module itself.
    layer: tuple[int, ...]  # This is its place in a stack of modules.
    shape: Shape  # This is its shape in torch.

    @property
    def variable(self) -> nnx.Variable:
        owner = getattr(self.module, self.attribute)
        return getattr(owner, self.part) if self.part else owner

    @property
    def stack(self) -> Shape:
        return self.variable.shape[: len(self.layer)]

    def from_torch(self, tensor: np.ndarray) -> np.ndarray:
        flat = tensor.reshape(len(tensor), -1).T if self.part == "kernel" else tensor
        return flat.reshape(self.variable.shape[len(self.layer) :])

    def to_torch(self, values: np.ndarray) -> np.ndarray:
        return (values.reshape(-1, self.shape[0]).T if self.part == "kernel" else values).reshape(self.shape)

    def read(self) -> np.ndarray:
        return self.to_torch(on_host(self.variable.get_value())[self.layer])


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


def stack_of(module: Any) -> Shape:
    """Returns the leading axes of modules that `nnx.vmap` made together."""
    for name, attribute in module.TORCH_NAMES.items():
        value = getattr(module, attribute)
        if isinstance(value, LINEARS):
            return value.kernel.shape[: -sum(map(len, features(value)))]
        if isinstance(value, nnx.Module) and "{}" not in name and (inner := _declaring(value, name)):
            return stack_of(inner)
    return ()


def _own_weights(module: Any, name: str, attribute: str, depth: int) -> Iterator[tuple[str, Any, Shape]]:
    value = getattr(module, attribute)
    if isinstance(value, nnx.Variable):
        yield name, None, (math.prod(value.shape[depth:]),)
    else:
        inputs, outputs = map(math.prod, features(value))
        yield f"{name}.weight", "kernel", (outputs, inputs)
        if value.use_bias:
            yield f"{name}.bias", "bias", (outputs,)


def _children(name: str, value: Any, layer: tuple[int, ...]) -> Iterator[tuple[str, Any, tuple[int, ...]]]:
    if "{}" not in name:
        yield name, value, layer
    elif isinstance(value, nnx.List | list | tuple):
        yield from ((name.format(n), child, layer) for n, child in enumerate(value))
    else:
        count = jax.tree.leaves(value)[0].shape[len(layer)]
        yield from ((name.format(n), value, (*layer, n)) for n in range(count))


def walk(module: Any, layer: tuple[int, ...] = (), prefix: str = "") -> Iterator[tuple[str, TorchWeight]]:
    """Yields each native key under `module`, and where its tensor lives."""
    shapes = module._torch_shapes()
    for name, attribute in module.TORCH_NAMES.items():
        value = getattr(module, attribute)
        if isinstance(value, LINEARS | nnx.Variable):
            for key, part, shape in _own_weights(module, name, attribute, len(layer)):
                yield prefix + key, TorchWeight(module, attribute, part, layer, shapes.get(key, shape))
        elif value is not None:
            for child_name, child, child_layer in _children(name, value, layer):
                if (inner := _declaring(child, prefix + child_name)) is not None:
                    yield from walk(inner, child_layer, f"{prefix}{child_name}." if child_name else prefix)


def by_variable(weights: Mapping[str, TorchWeight]) -> list[dict[str, TorchWeight]]:
    """Groups the keys that share a variable, as the layers of a stack do, in the stack's order."""
    groups: dict[int, dict[str, TorchWeight]] = {}
    for key, weight in weights.items():
        groups.setdefault(id(weight.variable), {})[key] = weight
    return list(groups.values())


def fill(weights: Mapping[str, TorchWeight], read: Callable[[str], np.ndarray]) -> None:
    """Reads the weights one variable at a time, so that the host never holds more."""
    for group in by_variable(weights):
        variable = next(iter(group.values())).variable
        assign(variable, [weight.from_torch(read(key)) for key, weight in group.items()])
        jax.block_until_ready(variable.get_value())
