"""Wan's sizes, and its block: self-attention, attention to the text, and an MLP."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from pallas_kernels.operands import Keys
from rtcwm_jax.checkpoints import diffusers_names
from rtcwm_jax.core.attention import attention
from rtcwm_jax.models.base import check_sizes
from rtcwm_jax.models.parts import MLP, Rows, gelu, layer_norm, rms_norm
from rtcwm_jax.nn.torch_module import TorchModule
from rtcwm_jax.nn.wan_attention import HeadsLinear, WanAttention

EPSILON = 1e-6

PerFrame = Float32[Array, "#batch #frames features"]


@dataclasses.dataclass(frozen=True)
class WanConfig:
    """The sizes of a `Wan`. The defaults are those of Wan 2.1's 1.3B.

    Attributes:
        features, ffn_features: the width of the residual stream, and of a block's MLP.
        heads, blocks: how many it has of each.
        channels: those of the VAE's latents.
        text_features, text_len: the text encoder's width, and the rows to which a prompt is padded.
        freq_dim: the sines and cosines that embed the timestep.
    """

    features: int = 1536
    ffn_features: int = 8960
    heads: int = 12
    blocks: int = 30
    channels: int = 16
    text_features: int = 4096
    text_len: int = 512
    freq_dim: int = 256

    def __post_init__(self) -> None:
        check_sizes(self)


class WanContext(NamedTuple):
    """What a `WanBlock` gets besides its rows.

    Attributes:
        time: the timestep's share of the six modulation vectors.
        text: this block's keys and values of the prompt.
        attend: `attend(layer, x)` runs a `WanAttention` under the pass's mask, or on this block's cache. It
            returns the output, and what the block must hand back for the cache.
        extra: whatever the model's caller passed as `extra`, such as actions.
    """

    time: Float32[Array, "#batch #frames 6 features"]
    text: tuple[Keys, Keys]
    attend: Callable[[WanAttention, Rows], tuple[Rows, Any]]
    extra: Any


class WanMLP(MLP):
    TORCH_NAMES: ClassVar = {"0": "fc1", "2": "fc2"}


def _per_row(values: PerFrame, rows: int) -> Array:
    frames = values.shape[1]
    return values if frames == 1 else jnp.repeat(values, rows // frames, axis=1)


@jax.custom_jvp
def _modulated(x: Rows, shift: PerFrame, scale: PerFrame) -> Rows:
    rows = x.shape[1]
    return (layer_norm(x, EPSILON) * _per_row(1 + scale, rows) + _per_row(shift, rows)).astype(x.dtype)


@_modulated.defjvp
def _modulated_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Rows, Rows]:
    """The scale's term norms the rows anew, from statistics behind a barrier.

    Otherwise XLA writes the normed rows to memory in float32, only to sum them for the scale's gradient.
    """
    (x, _, scale), (dx, dshift, dscale) = primals, tangents
    rows, wide = x.shape[1], lax.optimization_barrier(x).astype(jnp.float32)
    mean, squares = lax.optimization_barrier([y.mean(-1, keepdims=True) for y in (wide, jnp.square(wide))])
    normed = (wide - mean) * lax.rsqrt(jnp.maximum(squares - jnp.square(mean), 0) + EPSILON)
    dnormed = jax.jvp(lambda x: layer_norm(x, EPSILON), (x,), (dx,))[1]
    tangent = dnormed * _per_row(1 + scale, rows) + normed * _per_row(dscale, rows) + _per_row(dshift, rows)
    return _modulated(*primals), tangent.astype(x.dtype)


modulated = jax.checkpoint(_modulated)


@jax.checkpoint
def _gated(x: Rows, gate: PerFrame, y: Rows) -> Rows:
    return (x + _per_row(gate, x.shape[1]) * y).astype(x.dtype)


@jax.checkpoint
def _normed_across_heads(x: Keys, gain: Array) -> Keys:
    normed = rms_norm(x.reshape(*x.shape[:2], -1), EPSILON) * gain.reshape(-1)
    return normed.astype(x.dtype).reshape(x.shape)


class WanCrossAttention(TorchModule):
    """Attention from the video to the text. It has `WanAttention`'s weights, and no RoPE."""

    TORCH_NAMES: ClassVar = {name: own for name, own in WanAttention.TORCH_NAMES.items() if own != "sinks"}

    def __init__(self, features: int, heads: int, options: dict[str, Any], **common: Any) -> None:
        super().__init__()
        per_row = (heads, features // heads)
        self.q, self.k, self.v = (HeadsLinear(features, per_row, **common) for _ in "qkv")
        self.q_gain, self.k_gain = (nnx.Param(jnp.ones(per_row, common["param_dtype"])) for _ in "qk")
        self.out = nnx.LinearGeneral(per_row, features, axis=(-2, -1), **common)
        self.backend, self.sharding = options["backend"], options["sharding"]
        self.reproducible, self.precision = options["reproducible"], common["precision"]

    def keys_and_values(self, text: Rows) -> tuple[Keys, Keys]:
        return _normed_across_heads(self.linear("k", text), self.weight("k_gain")), self.linear("v", text)

    def __call__(self, x: Rows, k: Keys, v: Keys) -> Rows:
        q = _normed_across_heads(self.linear("q", x), self.weight("q_gain"))
        options = {name: getattr(self, name) for name in ("backend", "sharding", "reproducible", "precision")}
        return self.linear("out", attention(q, k, v, **options))


class WanBlock(TorchModule):
    """One of Wan's blocks. Any module that is called like it can take its place in `Wan.blocks`.

    The arguments are as for `Wan`.
    """

    TORCH_NAMES: ClassVar = {
        "modulation": "modulation",
        "self_attn": "self_attn",
        "norm3.weight": "norm3_gain",
        "norm3.bias": "norm3_bias",
        "cross_attn": "cross_attn",
        "ffn": "ffn",
    }
    DIFFUSERS_NAMES = diffusers_names.WAN

    def __init__(
        self,
        config: WanConfig,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        sharding: NamedSharding | None = None,
        backend: str = "auto",
        reproducible: bool = False,
        precision: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__()
        features = config.features
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        common["precision"] = precision
        options: dict[str, Any] = {"backend": backend, "sharding": sharding, "reproducible": reproducible}
        self.modulation = nnx.Param(jax.random.normal(rngs.params(), (6, features), "f4") * features**-0.5)
        self.self_attn = WanAttention(features, config.heads, **options, **common)
        self.norm3_gain = nnx.Param(jnp.ones(features, jnp.float32))
        self.norm3_bias = nnx.Param(jnp.zeros(features, jnp.float32))
        self.cross_attn = WanCrossAttention(features, config.heads, options, **common)
        self.ffn = WanMLP(features, config.ffn_features, features, gelu, **common)

    def __call__(self, x: Rows, context: WanContext) -> tuple[Rows, Any]:
        """Returns the new rows, [batch, rows, features] in (frame, y, x) order, and what `attend` kept."""
        modulation = self.weight("modulation") + context.time
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = jnp.unstack(modulation, axis=2)
        y, kept = context.attend(self.self_attn, modulated(x, shift, scale))
        # Unless the sum is stored once, XLA adds up every earlier block's share again in each norm.
        x = lax.optimization_barrier(_gated(x, gate, y))
        gain, bias = self.weight("norm3_gain")[None, None], self.weight("norm3_bias")[None, None]
        x += self.cross_attn(modulated(x, bias, gain - 1), *context.text)
        return _gated(x, ffn_gate, self.ffn(modulated(x, ffn_shift, ffn_scale))), kept

    def _torch_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"modulation": (1, *self.modulation.shape)}
