"""The small parts from which both models' blocks are built. Norms run in float32 and round once."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32

from rtcwm_jax.nn.rope import Rope
from rtcwm_jax.nn.torch_module import TorchModule

Rows = Float[Array, "batch rows features"]

# The weights that a model keeps in float32 also compute in it, on any device.
FLOAT32: dict[str, Any] = {"dtype": jnp.float32, "param_dtype": jnp.float32, "precision": "highest"}


class MLP(TorchModule):
    """Two linears with an activation between them. A subclass gives their torch names."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, activation: Callable[[Array], Array], **options: Any
    ) -> None:
        super().__init__()
        self.fc1, self.fc2 = nnx.Linear(inputs, hidden, **options), nnx.Linear(hidden, outputs, **options)
        self.activation = activation

    def __call__(self, x: Rows) -> Rows:
        return self.linear("fc2", self.activation(self.linear("fc1", x)))


def sinusoids(time: Float32[Array, "batch times"], features: int) -> Float32[Array, "batch times features"]:
    """Returns the cosines and then the sines of time * 10000^(-n / half the features)."""
    angles = Rope((features // 2,))._angles(time[..., None])
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)


def inverse_rms(x: Rows, epsilon: float) -> Float32[Array, "batch rows 1"]:
    return lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + epsilon)


def rms_norm(x: Rows, epsilon: float) -> Float32[Array, "batch rows features"]:
    x = x.astype(jnp.float32)
    return x * inverse_rms(x, epsilon)


def layer_norm(x: Rows, epsilon: float) -> Float32[Array, "batch rows features"]:
    x = x.astype(jnp.float32)
    return rms_norm(x - x.mean(-1, keepdims=True), epsilon)


def silu(x: Array) -> Array:
    """A module can hold this and still be pickled, which `jax.nn.silu` does not allow."""
    return jax.nn.silu(x)


@jax.custom_jvp
def _gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=True)


@_gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Takes the slope from a sigmoid in float32. A GPU takes longer over tanh's than over the loads."""
    x, dx = (each.astype(jnp.promote_types(each.dtype, jnp.float32)) for each in (*primals, *tangents))
    linear, cubic = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
    gate = jax.nn.sigmoid(x * (linear + cubic * x * x))
    slope = gate + gate * (1 - gate) * x * (linear + 3 * cubic * x * x)
    return _gelu(*primals), (slope * dx).astype(tangents[0].dtype)


# With nothing saved from inside it, XLA folds it into the matmul before it in a gradient too.
@jax.checkpoint
def gelu(x: Array) -> Array:
    return _gelu(x)
