"""The attention layers' base class: projections, QK norm and RoPE."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax import checks
from rtcwm_jax.core.arguments import checked_sinks
from rtcwm_jax.core.attention import attention
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.query_padding import used_rows
from rtcwm_jax.nn.rope import Angles, Heads, Rope, check_positions
from rtcwm_jax.nn.torch_module import TorchModule
from rtcwm_jax.sharding.placement import explicit_sharding

Activations = Float[Array, "batch rows features"]
Positions = Float32[Array, "#batch rows 3"]

AXES = 3
DEFAULT_INIT = nnx.initializers.lecun_normal()


def _inverse_rms(epsilon: float, x: Heads, axes: int) -> Float32[Array, "batch rows #heads 1"]:
    return lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(range(-axes, 0), keepdims=True) + epsilon)


# The backward pass recomputes this from the projections, rather than saving float32 copies of q and k.
@functools.partial(jax.checkpoint, static_argnums=(0, 1))
def _normed_and_rotated(
    rope: Rope, epsilon: float, x: Heads, gain: Float[Array, "*heads dim"], cos: Angles, sin: Angles
) -> Heads:
    """Applies an RMS norm over the axes that `gain` has and then RoPE, in float32, and rounds once."""
    pieces = rope._split_channels(x)
    weights = rope._split_channels(lax.expand_dims(gain, range(4 - gain.ndim)))
    scale = _inverse_rms(epsilon, x, gain.ndim)
    return rope._rotate_and_join(
        [p * scale * w for p, w in zip(pieces, weights, strict=True)], cos, sin, x.dtype
    )


@functools.partial(jax.checkpoint, static_argnums=0)
def _normed(epsilon: float, x: Heads, gain: Float[Array, "*heads dim"]) -> Heads:
    normed = x.astype(jnp.float32) * _inverse_rms(epsilon, x, gain.ndim)
    return (normed * lax.expand_dims(gain, range(4 - gain.ndim)).astype(jnp.float32)).astype(x.dtype)


@checks.usual_modes()
def _zero_padding_rows(x: Float[Array, "batch rows features"], mask: Any) -> Array:
    if not isinstance(mask, Mask):
        return x
    if (used := used_rows(mask._with_batch_axis())) is not None:
        x = jnp.where(used[..., None], x, 0)
    if real := layout_of(mask).real_rows():
        row = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
        x = jnp.where((row < real[0][:, None])[..., None], x, 0)
    return x


class AttentionLayer(TorchModule):
    """Projections, an RMS norm and RoPE on q and k, attention, and an output projection."""

    _NORM_EPSILON: ClassVar[float]

    q_gain: nnx.Param
    k_gain: nnx.Param
    out: nnx.LinearGeneral

    def __init__(
        self,
        features: int,
        rope: Rope,
        backend: str,
        sharding: NamedSharding | None,
        reproducible: bool,
        precision: Any,
        soft_cap: float | None,
    ) -> None:
        super().__init__()
        self.features, self.rope = features, nnx.static(rope)
        self.backend, self.sharding, self.reproducible = backend, sharding, reproducible
        self.precision, self.soft_cap = precision, soft_cap

    def _add_sinks(self, sinks: Any, heads: int, dtype: DTypeLike) -> None:
        sinks = checked_sinks(sinks, heads)
        self.sinks = None if sinks is None else nnx.Param(jnp.array(sinks, dtype))

    def __call__(self, x: Activations, mask: Any, positions: Positions) -> Activations:
        """Attends over a whole sequence. Padding rows may hold anything, and give zeros.

        Args:
            x: [batch, rows, features].
            mask: anything that `attention` takes.
            positions: [batch or 1, rows, 3]: each row's time, height and width.
        """
        return self._attend_sequence(x, mask, positions)[0]

    def project(self, x: Activations) -> tuple[Queries, Keys, Keys]:
        """Returns q, k and v as [batch, rows, heads, dim], through the adapters in use.

        q and k are normed and not yet rotated, which `layer.rope` does. With `output`, this lets you put any
        attention between the layer's projections.
        """
        self._check_rows(x)
        q, k, v = self._qkv(x)
        q, k = (
            _normed(self._NORM_EPSILON, array, self.weight(gain))
            for array, gain in ((q, "q_gain"), (k, "k_gain"))
        )
        return q, k, v

    def output(self, out: Queries) -> Activations:
        """Projects attention's result, [batch, rows, heads, dim], through the adapters in use."""
        checks.check_array("out", out)
        if out.shape[2:] != (per_row := tuple(self.out.in_features)):
            raise ValueError(f"out must be [batch, rows, {per_row[0]}, {per_row[1]}], got shape {out.shape}")
        sharding = explicit_sharding(out)
        return self.linear("out", out, out_sharding=sharding and sharding.update(spec=P(*sharding.spec[:2])))

    @property
    def _options(self) -> dict[str, Any]:
        names = "backend", "sharding", "reproducible", "precision", "soft_cap"
        sinks = None if self.sinks is None else self.weight("sinks")
        return {"sinks": sinks, **{name: getattr(self, name) for name in names}}

    def _check_rows(self, x: Activations) -> None:
        checks.require_array("x", x)
        if len(x.shape) != 3 or x.shape[2] != self.features:
            raise ValueError(f"x must be [batch, rows, {self.features}], got shape {x.shape}")

    def _check(self, x: Activations, positions: Positions) -> None:
        self._check_rows(x)
        check_positions(positions, x.shape[0], x.shape[1], AXES)

    def _qkv(self, x: Activations) -> tuple[Queries, Keys, Keys]:
        raise NotImplementedError

    def _rotated_qkv(self, x: Activations, angles: Angles) -> tuple[Queries, Keys, Keys]:
        q, k, v = self._qkv(x)
        return *self._rotated(q, k, angles), v

    def _rotated(self, q: Queries, k: Keys, angles: Angles) -> tuple[Queries, Keys]:
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        q, k = (
            _normed_and_rotated(self.rope, self._NORM_EPSILON, array, self.weight(gain), cos, sin)
            for array, gain in ((q, "q_gain"), (k, "k_gain"))
        )
        # Otherwise XLA rotates them again, or keeps them in float32, for each step that quantises or ranks.
        return lax.optimization_barrier(q), lax.optimization_barrier(k)

    def _output(self, attended: Queries, x: Activations) -> Activations:
        return self.linear("out", attended, out_sharding=explicit_sharding(x))

    def _attend_sequence(
        self, x: Activations, mask: Any, positions: Positions
    ) -> tuple[Activations, Keys, Keys]:
        self._check(x, positions)
        if isinstance(mask, Mask) and (mask.shape[2] != x.shape[1] or mask.shape[0] not in (1, x.shape[0])):
            raise ValueError(
                f"mask is for a batch of {mask.shape[0]} with {mask.shape[2]} rows, but x has shape {x.shape}"
            )
        finite_x = _zero_padding_rows(x, mask)
        q, k, v = self._rotated_qkv(finite_x, self.rope._angles(_zero_padding_rows(positions, mask)))
        y = self._output(attention(q, k, v, mask, **self._options), x)
        # This also keeps the padding rows' cotangents from the projection's gradient.
        return _zero_padding_rows(y, mask), k, v
