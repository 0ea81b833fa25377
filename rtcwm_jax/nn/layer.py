"""The attention layers' base class: projections, QK norm and RoPE, torch weights, and LoRA."""

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Float32

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax import checks
from rtcwm_jax.checkpoints import torch_weights
from rtcwm_jax.core.attention import attention
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.nn.lora import LowRank, read_adapter
from rtcwm_jax.nn.rope import Angles, Heads, Rope, check_positions
from rtcwm_jax.sharding.placement import explicit_sharding

Activations = Float[Array, "batch rows features"]
Positions = Float32[Array, "#batch rows 3"]

AXES = 3
DEFAULT_INIT = nnx.initializers.lecun_normal()


def finite(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return float(value)


# The backward pass recomputes this from the projections, rather than saving float32 copies of q and k.
@functools.partial(jax.checkpoint, static_argnums=(0, 1))
def _normed_and_rotated(
    rope: Rope, epsilon: float, x: Heads, gain: Float[Array, "*heads dim"], cos: Angles, sin: Angles
) -> Heads:
    """Applies an RMS norm over the axes that `gain` has and then RoPE, in float32, and rounds once."""
    over = tuple(range(-gain.ndim, 0))
    pieces = rope._split_channels(x)
    weights = rope._split_channels(lax.expand_dims(gain, range(4 - gain.ndim)))
    each_channel_once = pieces[::2] if rope.interleaved else pieces
    squares = sum(jnp.square(piece).sum(over, keepdims=True) for piece in each_channel_once)
    scale = lax.rsqrt(squares / gain.size + epsilon)
    return rope._rotate_and_join(
        [p * scale * w for p, w in zip(pieces, weights, strict=True)], cos, sin, x.dtype
    )


@checks.usual_modes()
def _zero_padding_rows(x: Float[Array, "batch rows features"], mask: Any) -> Array:
    real = layout_of(mask).real_rows() if isinstance(mask, Mask) else None
    if real is None:
        return x
    row = np.arange(x.shape[1], dtype=np.int32)[None]
    return jnp.where((row < real[0][:, None])[..., None], x, 0)


class AttentionLayer(nnx.Module):
    """Projections, an RMS norm and RoPE on q and k, attention, and an output projection."""

    _NORM_EPSILON: ClassVar[float]
    _PROJECTIONS: ClassVar[Mapping[str, str]]  # This maps each torch name to its attribute.
    _GAINS: ClassVar[tuple[str, str]]  # These are the torch names of `q_gain` and `k_gain`.

    q_gain: nnx.Param
    k_gain: nnx.Param
    out: nnx.LinearGeneral

    def __init__(
        self, features: int, rope: Rope, backend: str, sharding: NamedSharding | None, reproducible: bool
    ) -> None:
        self.features, self.rope = features, nnx.static(rope)
        self.backend, self.sharding, self.reproducible = backend, sharding, reproducible
        self.lora: nnx.Dict = nnx.Dict()
        self._multipliers: tuple[tuple[str, float], ...] = ()

    def __call__(self, x: Activations, mask: Any, positions: Positions) -> Activations:
        """Attends over a whole sequence. Padding rows may hold anything, and give zeros.

        Args:
            x: [batch, rows, features].
            mask: anything that `attention` takes.
            positions: [batch or 1, rows, 3]: each row's time, height and width.
        """
        return self._attend_sequence(x, mask, positions)[0]

    def load_torch(self, state_dict: Mapping[str, Any], prefix: str = "") -> None:
        """Takes the weights of a torch layer, as `parity.load` reads them. On an error nothing changes.

        The keys after `prefix` must be exactly the layer's. Keys without the prefix are ignored.
        """
        torch_weights.load(state_dict, prefix, self._torch_parameters())

    def add_lora(
        self, name: str = "default", *, rank: int, alpha: float | None = None, rngs: nnx.Rngs
    ) -> None:
        """Adds an adapter to every projection, and makes it the one in use. It changes nothing until trained.

        Its weights are `nnx.LoRAParam`s under `layer.lora[name]`. Its scale is `alpha / rank`, or 1.
        """
        self._check_name(name)
        if name in self.lora:
            raise ValueError(f"the layer already has an adapter named {name!r}")
        rank = checks.static_int("rank", rank, 1)
        alpha = rank if alpha is None else finite("alpha", alpha) or rank
        adapter, stack = {}, self._stack
        for torch_name, (inputs, outputs) in self._sizes().items():
            bound = inputs**-0.5  # This is how torch initialises a linear layer.
            down = jax.random.uniform(rngs.params(), (*stack, inputs, rank), jnp.float32, -bound, bound)
            adapter[self._PROJECTIONS[torch_name]] = LowRank(down, jnp.zeros((*stack, rank, outputs)), alpha)
        self.lora[name] = nnx.Dict(adapter)
        self.use_lora(name)

    def load_lora(self, state_dict: Mapping[str, Any], prefix: str = "", *, name: str = "default") -> None:
        """Takes an adapter from a file, and makes it the one in use. On an error nothing changes.

        After `prefix`, a key is a projection's torch name and then `.lora_down.weight`, `.lora_up.weight` or
        `.alpha`. Keys without the prefix are ignored. An adapter that the layer already has under `name`
        takes the new values, and must have the same ranks.
        """
        self._check_name(name)
        self._refuse_stack()
        read = read_adapter(state_dict, prefix, self._sizes())
        adapter = {self._PROJECTIONS[torch_name]: LowRank(*weights) for torch_name, weights in read.items()}
        if name in self.lora:
            old = self.lora[name]
            theirs, ours = ({key: x[key].rank for key in sorted(x)} for x in (adapter, old))
            if theirs != ours:
                raise ValueError(
                    f"the layer's adapter {name!r} has the ranks {ours}, but the one under prefix={prefix!r} "
                    f"has the ranks {theirs}; load it under another name"
                )
            for key, new in adapter.items():
                for part in ("down", "up", "alpha"):
                    torch_weights.assign(getattr(old[key], part), getattr(new, part)[...])
        else:
            self.lora[name] = nnx.Dict(adapter)
        self.use_lora(name)

    def use_lora(self, which: str | Mapping[str, float] | None) -> None:
        """Chooses the adapters in use: one by name, several with their multipliers, or none.

        The others cost nothing. Each choice is compiled once.
        """
        chosen = {} if which is None else {which: 1.0} if isinstance(which, str) else which
        if not isinstance(chosen, Mapping):
            raise TypeError(f"which must be a name, a dict of multipliers or None, got {which!r}")
        for name in chosen:
            self._adapter(name)
        multipliers = ((name, finite(f"the multiplier of {name!r}", x)) for name, x in chosen.items())
        self._multipliers = tuple(sorted(pair for pair in multipliers if pair[1]))

    def merge_lora(self, name: str = "default", multiplier: float = 1.0) -> None:
        """Adds an adapter to the projections' own weights, and removes it."""
        adapter, multiplier = self._adapter(name), finite("multiplier", multiplier)
        kernels = {key: getattr(self, key).kernel for key in adapter}
        merged = {key: adapter[key].merged(kernel[...], multiplier) for key, kernel in kernels.items()}
        for key, kernel in kernels.items():
            torch_weights.assign(kernel, merged[key])
        del self.lora[name]
        self._multipliers = tuple(pair for pair in self._multipliers if pair[0] != name)

    def lora_state_dict(self, prefix: str = "", *, name: str = "default") -> dict[str, np.ndarray]:
        """Returns an adapter under the keys that `load_lora` reads, for `safetensors.numpy.save_file`."""
        self._refuse_stack()
        torch_weights.check_prefix(prefix)
        adapter, state_dict = self._adapter(name), dict[str, np.ndarray]()
        for torch_name, key in self._PROJECTIONS.items():
            if key in adapter:
                state_dict |= adapter[key].to_torch(prefix + torch_name)
        return state_dict

    @staticmethod
    def _check_name(name: Any) -> None:
        # Flax reads a key such as "1" back from a checkpoint as an integer, and then cannot find it.
        if not isinstance(name, str) or not name[:1].isalpha():
            raise ValueError(f"name must be a string that starts with a letter, got {name!r}")
        if hasattr(nnx.Dict, name):
            raise ValueError(f"name must be another than {name!r}, which is an attribute of nnx.Dict")

    def _adapter(self, name: str) -> nnx.Dict:
        if name not in list(self.lora):
            raise ValueError(f"the layer has no adapter named {name!r}; it has {list(self.lora)}")
        return self.lora[name]

    @property
    def _stack(self) -> tuple[int, ...]:
        """The leading axes of layers that `nnx.vmap` made together."""
        return self.out.kernel.shape[:-3]

    def _refuse_stack(self) -> None:
        if self._stack:
            raise ValueError(
                f"torch keys are for one layer, but this is a stack of {self._stack}. Take the layers one by "
                "one, and stack them with jax.tree.map"
            )

    def _sizes(self) -> dict[str, tuple[int, int]]:
        """Returns the input and output features of each projection, by its torch name."""
        projections = {name: getattr(self, key) for name, key in self._PROJECTIONS.items()}
        return {
            name: (math.prod(p.in_features), math.prod(p.out_features)) for name, p in projections.items()
        }

    def _torch_parameters(self) -> dict[str, Any]:
        """Maps each torch key to its parameter, and to its shape in torch."""
        self._refuse_stack()
        targets: dict[str, Any] = {}
        for name, (inputs, outputs) in self._sizes().items():
            projection = getattr(self, self._PROJECTIONS[name])
            targets[f"{name}.weight"] = projection.kernel, (outputs, inputs)
            if projection.use_bias:
                targets[f"{name}.bias"] = projection.bias, (outputs,)
        for name, gain in zip(self._GAINS, (self.q_gain, self.k_gain), strict=True):
            targets[f"{name}.weight"] = gain, (gain.size,)
        return targets

    @property
    def _options(self) -> dict[str, Any]:
        return {"backend": self.backend, "sharding": self.sharding, "reproducible": self.reproducible}

    def _check(self, x: Activations, positions: Positions) -> None:
        checks.require_array("x", x)
        if len(x.shape) != 3 or x.shape[2] != self.features:
            raise ValueError(f"x must be [batch, rows, {self.features}], got shape {x.shape}")
        check_positions(positions, *x.shape[:2], AXES)

    def _project(self, key: str, x: Array, out_sharding: NamedSharding | None = None) -> Array:
        with jax.numpy_dtype_promotion("standard"):  # This is what `dtype=None` asks for.
            y = getattr(self, key)(x, out_sharding=out_sharding)
        for name, multiplier in self._multipliers:
            if key in self.lora[name]:
                y = self.lora[name][key].added(x, y, multiplier)
        return y

    def _qkv(self, x: Activations) -> tuple[Queries, Keys, Keys]:
        raise NotImplementedError

    def _rotated_qkv(self, x: Activations, angles: Angles) -> tuple[Queries, Keys, Keys]:
        q, k, v = self._qkv(x)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        q, k = (
            _normed_and_rotated(self.rope, self._NORM_EPSILON, array, gain[...], cos, sin)
            for array, gain in ((q, self.q_gain), (k, self.k_gain))
        )
        return q, k, v

    def _output(self, attended: Queries, x: Activations) -> Activations:
        return self._project("out", attended, out_sharding=explicit_sharding(x))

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
