"""What an adapter keeps in a module: each weight's change, and whether it is in use."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32

from pallas_kernels.bits import AnyArray
from rtcwm_jax.checkpoints.torch_weights import Shape
from rtcwm_jax.nn.torch_names import features, sharding_of
from rtcwm_jax.sharding.placement import explicit_sharding

Multiplier = Float32[AnyArray, "*layers"]


class LoRAAlpha(nnx.Variable):
    """An adapter's alpha, which is stored with it but not trained."""


class LoRAChoice(nnx.Variable):
    """An adapter's multiplier, filling [*layers, 1 + the adapters in use, 1 + whether it is one].

    The choice must be static under `jit`, so that idle adapters cost nothing, and yet be restored from any
    checkpoint of arrays. Only an array's shape is both. An idle adapter's multiplier is for merging it.
    """

    @classmethod
    def of(cls, multiplier: Any, stack: Shape, count: int, in_use: bool) -> "LoRAChoice":
        # Orbax restores a NumPy array in the shape that was stored, where it would refuse a JAX array.
        numpy: Any = np if isinstance(multiplier, float | np.generic | np.ndarray) else jnp
        shape = (*stack, 1 + count, 1 + in_use)
        return cls(numpy.full(shape, numpy.asarray(multiplier)[..., None, None], np.float32))

    @property
    def count(self) -> int:
        return self.shape[-2] - 1

    @property
    def in_use(self) -> bool:
        return self.shape[-1] > 1

    @property
    def multiplier(self) -> Multiplier:
        return self.get_value()[..., 0, 0]


def _padded_spec(sharding: NamedSharding, ndim: int) -> tuple[Any, ...]:
    return (*sharding.spec, *[None] * (ndim - len(sharding.spec)))


def _place(variable: nnx.Variable, sharding: Any) -> None:
    value = variable.get_value()
    if isinstance(value, jax.ShapeDtypeStruct):
        variable.set_value(value.update(sharding=sharding))
    elif sharding is not None and isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        variable.set_value(jax.sharding.reshard(value, sharding))
    else:
        variable.set_value(jax.device_put(value, sharding))


def _times(values: Array, multiplier: Multiplier) -> Array:
    new_axes = range(multiplier.ndim, values.ndim)
    return values * lax.expand_dims(lax.stop_gradient(multiplier), new_axes)


def add_product(y: Array, x: Array, matrix: Array, axes: int, precision: Any) -> Array:
    x, matrix = x.astype(y.dtype), matrix.astype(y.dtype)
    return y + jnp.tensordot(x, matrix, axes, precision=precision, out_sharding=explicit_sharding(y))


class LowRank(nnx.Module):
    """Adds `alpha / rank * x @ down @ up` to a linear. It is float32, whatever the linear stores."""

    def __init__(
        self,
        down: Float32[AnyArray, "*layers inputs rank"],
        up: Float32[AnyArray, "*layers rank outputs"],
        alpha: Float32[AnyArray, "*layers"],
    ) -> None:
        self.down, self.up, self.alpha = nnx.LoRAParam(down), nnx.LoRAParam(up), LoRAAlpha(alpha)

    @property
    def rank(self) -> int:
        return self.down.shape[-1]

    def place(self, linear: Any) -> None:
        """Splits `down` over the mesh axes of the kernel's inputs, and `up` over those of its outputs."""
        kernel, depth = linear.kernel.get_value(), self.alpha.ndim
        shardings = [sharding := sharding_of(kernel)] * 3
        if isinstance(sharding, NamedSharding):
            spec, middle = _padded_spec(sharding, kernel.ndim), depth + len(features(linear)[0])
            stack = spec[:depth]
            inputs, outputs = (tuple(jax.tree.leaves(x)) or None for x in (spec[depth:middle], spec[middle:]))
            specs = P(*stack, inputs, None), P(*stack, None, outputs), P(*stack)
            shardings = [sharding.update(spec=each) for each in specs]
        for variable, each in zip((self.down, self.up, self.alpha), shardings, strict=True):
            _place(variable, each)

    def _scaled_up(self, multiplier: Multiplier) -> Float32[Array, "*layers rank outputs"]:
        return _times(self.up[...], self.alpha[...] * (multiplier / self.rank))

    def added(self, linear: Any, x: Array, y: Array, multiplier: Multiplier) -> Array:
        """Adds the adapter's output for `x` to `y`, which is the linear's."""
        (inputs, outputs), kernel = features(linear), linear.kernel.get_value()
        for_down = for_up = by_rows = None
        if sharding := explicit_sharding(kernel):
            spec = _padded_spec(sharding, kernel.ndim)
            for_down = sharding.update(spec=P(*spec[: len(inputs)], None))
            for_up = sharding.update(spec=P(None, *spec[len(inputs) :]))
        if sharding := explicit_sharding(y):
            by_rows = sharding.update(spec=P(*sharding.spec[: y.ndim - len(outputs)]))
        down = self.down[...].astype(y.dtype).reshape(*inputs, self.rank, out_sharding=for_down)
        up = self._scaled_up(multiplier).astype(y.dtype).reshape(self.rank, *outputs, out_sharding=for_up)
        precision = linear.precision
        low = jnp.tensordot(x.astype(y.dtype), down, len(inputs), precision=precision, out_sharding=by_rows)
        return add_product(y, low, up, 1, precision)

    def change(self, kernel: Array, multiplier: Multiplier) -> Array:
        product = jnp.matmul(self.down[...], self._scaled_up(multiplier), precision="highest")
        return product.reshape(kernel.shape, out_sharding=explicit_sharding(kernel))


class Difference(nnx.Module):
    """Adds a whole array to a weight, as a file's `.diff` and `.diff_b` do. It is float32."""

    def __init__(self, diff: Float32[AnyArray, "..."]) -> None:
        self.diff = nnx.LoRAParam(diff)

    def place(self, weight: nnx.Variable) -> None:
        _place(self.diff, sharding_of(weight.get_value()))

    def change(self, weight: Float[Array, "..."], multiplier: Multiplier) -> Array:
        scaled, sharding = _times(self.diff[...], multiplier), explicit_sharding(weight)
        return scaled if sharding is None else jax.sharding.reshard(scaled, sharding)


def random_low_rank(linear: Any, stack: Shape, rank: int, alpha: float, key: Array) -> LowRank:
    inputs, outputs = map(math.prod, features(linear))
    bound = inputs**-0.5  # This is how torch initialises a linear layer.
    down = jax.random.uniform(key, (*stack, inputs, rank), jnp.float32, -bound, bound)
    return LowRank(down, np.zeros((*stack, rank, outputs), np.float32), np.full(stack, alpha, np.float32))
