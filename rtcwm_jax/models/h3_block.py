"""H3's sizes, and its blocks: self-attention and a gated MLP."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from rtcwm_jax.checkpoints import diffusers_names
from rtcwm_jax.models.adaln import AdaLN, Embedded
from rtcwm_jax.models.base import check_sizes
from rtcwm_jax.models.parts import Rows, inverse_rms, rms_norm
from rtcwm_jax.models.sampling import checked_schedule
from rtcwm_jax.nn.span_attention import SpanAttention
from rtcwm_jax.nn.torch_module import TorchModule

EPSILON = 1e-5

Levels = Int32[Array, "#batch rows"] | None
PerLevel = Float[Array, "#batch levels features"]


@dataclasses.dataclass(frozen=True)
class H3Config:
    """The sizes of an `H3`. The defaults are the released model's.

    Attributes:
        features, ffn_features: the width of the residual stream, and of a block's MLP.
        heads, head_dim: the attention heads.
        blocks, refiner_blocks: those over all rows, and those that the text goes through first.
        channels, audio_channels: those of the VAEs' latents.
        text_features: the text encoder's width.
        freq_dim, time_hidden, time_features: the widths of the time embedding's MLP.
        rope_dims, rope_frequencies: as for `SpanAttention`.
        folded_sigmas: the noise levels for which AdaLN is folded into tables, or None.
    """

    features: int = 5376
    ffn_features: int = 14336
    heads: int = 56
    head_dim: int = 128
    blocks: int = 50
    refiner_blocks: int = dataclasses.field(default=2, metadata={"lowest": 0})
    channels: int = 24
    audio_channels: int = 32
    text_features: int = 5120
    freq_dim: int = 256
    time_hidden: int = 5376
    time_features: int = 2688
    rope_dims: int | None = None
    rope_frequencies: tuple[float, ...] | None = None
    folded_sigmas: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_sizes(self)
        if self.folded_sigmas is not None:
            checked_schedule(self.folded_sigmas, "folded_sigmas")
        for name in ("rope_frequencies", "folded_sigmas"):  # A config must be hashable.
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(np.asarray(values, np.float64).tolist()))


class H3Context(NamedTuple):
    """What an `H3Block` gets besides its rows.

    Attributes:
        time: the pass's few distinct times, from which `block.adaln` makes a modulation table.
        levels: each row's place in that table, or None if all have the last.
        attend: `attend(layer, x)` runs a `SpanAttention` under the pass's mask, or on this block's cache. It
            returns the output, and what the block must hand back for the cache.
        video: which rows are video, as bool [batch or 1, rows or 1]. A stream also runs its conditions alone.
        extra: whatever the model's caller passed as `extra`, such as actions.
    """

    time: Embedded
    levels: Levels
    attend: Callable[[SpanAttention, Rows], tuple[Rows, Any]]
    video: Array
    extra: Any


def _per_row(values: PerLevel, levels: Levels) -> Array:
    if levels is None:
        return values[:, -1:].astype(jnp.float32)
    return jnp.take_along_axis(values.astype(jnp.float32), levels[..., None], axis=1, mode="clip")


def normed(x: Rows, gain: Array) -> Rows:
    return (rms_norm(x, EPSILON) * gain).astype(x.dtype)


@jax.checkpoint
def modulated(x: Rows, gain: Array, shift: PerLevel, scale: PerLevel, levels: Levels) -> Rows:
    factor, by_row = gain * (1 + scale.astype(jnp.float32)), inverse_rms(x, EPSILON)
    if levels is not None:  # XLA cannot fuse a norm with a gather, and would write it out in float32.
        by_row = lax.optimization_barrier(by_row)
    return (x * by_row * _per_row(factor, levels) + _per_row(shift, levels)).astype(x.dtype)


@jax.checkpoint
def _gated(x: Rows, gate: PerLevel, y: Rows, levels: Levels) -> Rows:
    return (x + _per_row(gate, levels) * y).astype(x.dtype)


class GatedMLP(TorchModule):
    TORCH_NAMES: ClassVar = {"fc1": "fc1", "fc2": "fc2"}

    def __init__(self, features: int, hidden: int, **common: Any) -> None:
        super().__init__()
        self.fc1 = nnx.LinearGeneral(features, (2, hidden), use_bias=False, **common)
        self.fc2 = nnx.Linear(hidden, features, use_bias=False, **common)

    def __call__(self, x: Rows) -> Rows:
        gate, value = jnp.unstack(self.linear("fc1", x), axis=2)
        return self.linear("fc2", jax.nn.silu(gate) * value)


class RefinerBlock(TorchModule):
    """A block that sees only the text, without RoPE or AdaLN."""

    TORCH_NAMES: ClassVar = {
        "norm1.weight": "norm1_gain",
        "attn": "attn",
        "norm2.weight": "norm2_gain",
        "mlp": "mlp",
    }

    def __init__(self, config: H3Config, options: dict[str, Any], **common: Any) -> None:
        super().__init__()
        features = config.features
        self.norm1_gain, self.norm2_gain = (
            nnx.Param(jnp.ones(features, common["param_dtype"])) for _ in "12"
        )
        self.attn = SpanAttention(features, config.heads, config.head_dim, **options, **common)
        self.mlp = GatedMLP(features, config.ffn_features, **common)

    def __call__(self, x: Rows, mask: Any) -> Rows:
        x += self.attn(normed(x, self.weight("norm1_gain")), mask, jnp.zeros((1, x.shape[1], 3), jnp.float32))
        return x + self.mlp(normed(x, self.weight("norm2_gain")))


class H3Block(RefinerBlock):
    """One of H3's blocks. Any module that is called like it can take its place in `H3.blocks`.

    The arguments are as for `H3`.
    """

    TORCH_NAMES: ClassVar = RefinerBlock.TORCH_NAMES | {"adaln_proj": "adaln"}
    DIFFUSERS_NAMES = diffusers_names.H3

    def __init__(
        self,
        config: H3Config,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        sharding: NamedSharding | None = None,
        backend: str = "auto",
        reproducible: bool = False,
        precision: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        common["precision"] = precision
        options: dict[str, Any] = {"backend": backend, "sharding": sharding, "reproducible": reproducible}
        rope = {"rope_dims": config.rope_dims, "rope_frequencies": config.rope_frequencies}
        super().__init__(config, options | rope, **common)
        self.adaln = AdaLN(config.time_features, (3, 6, config.features), config.folded_sigmas, **common)

    def __call__(self, x: Rows, context: H3Context) -> tuple[Rows, Any]:  # type: ignore[override]
        """Returns the new rows, [batch, rows, features], and what `attend` kept."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.unstack(self.adaln(context.time), axis=2)
        levels = context.levels
        y, kept = context.attend(self.attn, modulated(x, self.weight("norm1_gain"), shift, scale, levels))
        # Unless the sum is stored once, XLA adds up earlier blocks' shares again, or stores them in float32.
        x = lax.optimization_barrier(_gated(x, gate, y, levels))
        y = self.mlp(modulated(x, self.weight("norm2_gain"), mlp_shift, mlp_scale, levels))
        return _gated(x, mlp_gate, y, levels), kept
