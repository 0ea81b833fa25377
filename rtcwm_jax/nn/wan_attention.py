"""`WanAttention`: the self-attention of Wan 2.1, and of the streaming models that are built on it."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax import checks
from rtcwm_jax.checkpoints import diffusers_names
from rtcwm_jax.nn.layer import DEFAULT_INIT, Activations, AttentionLayer, Positions
from rtcwm_jax.nn.rope import Rope, checked_start
from rtcwm_jax.sharding.placement import explicit_sharding
from rtcwm_jax.streaming.budget import Budget
from rtcwm_jax.streaming.rolling_cache import RollingCache, Sees

_COUNTED_TWICE = (
    "step adds cache.frames or start= to the time, so pass frame_positions of the step alone, or start=0 "
    "with absolute positions. They must start in frame 0"
)


class HeadsLinear(nnx.LinearGeneral):
    """A linear into [heads, head_dim] whose bias cuBLAS can add.

    XLA folds a bias into a matmul only if it has one axis. Otherwise it writes a copy of it for every row.
    """

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        if explicit_sharding(inputs) or explicit_sharding(self.kernel[...]):
            return super().__call__(inputs, out_sharding=out_sharding)
        assert self.bias is not None
        x, kernel, bias = self.promote_dtype((inputs, self.kernel[...], self.bias[...]), dtype=self.dtype)
        y = jnp.dot(x, kernel.reshape(len(kernel), -1), precision=self.precision)
        return (y + lax.expand_dims(bias.ravel(), range(x.ndim - 1))).reshape(*x.shape[:-1], *bias.shape)


class WanAttention(AttentionLayer):
    """Self-attention as in Wan 2.1 and Self-Forcing: biases, RMSNorm across all heads, interleaved RoPE.

    Its torch keys are `q`, `k`, `v` and `o`, each with `.weight` and `.bias`, and `norm_q.weight` and
    `norm_k.weight`.

    Args:
        features: the width of the input and the output: `heads` times an even head dim.
        heads: the attention heads.
        dtype: what the layer computes in. By default the promotion of the input and the parameters.
        param_dtype: what it stores.
        kernel_init: for the projections' weights.
        backend, sharding, reproducible, soft_cap: passed to `attention`.
        precision: for the projections, and for `attention`.
        sinks: [heads], the first values of learned sinks. They are the parameter and torch key `sinks`.
        rngs: for the initial weights.

    Attributes:
        rope: its `Rope`.
    """

    # Version 1: q, k and v have a kernel [features, heads, head_dim] and a bias [heads, head_dim], q_gain and
    # k_gain are [heads, head_dim], and out has a kernel [heads, head_dim, features] and a bias [features].
    CHECKPOINT_VERSION = 1

    _NORM_EPSILON = 1e-6
    TORCH_NAMES: ClassVar = {
        **{"q": "q", "k": "k", "v": "v", "o": "out"},
        **{"norm_q.weight": "q_gain", "norm_k.weight": "k_gain", "sinks": "sinks"},
    }
    DIFFUSERS_NAMES = diffusers_names.WAN

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        backend: str = "auto",
        sharding: NamedSharding | None = None,
        reproducible: bool = False,
        precision: Any = None,
        soft_cap: float | None = None,
        sinks: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        features, heads = checks.static_int("features", features, 1), checks.static_int("heads", heads, 1)
        if features % (2 * heads):
            raise ValueError(f"features must be heads={heads} times an even head dim, got {features}")
        head_dim = features // heads
        spatial_pairs = head_dim // 6
        rope = Rope((head_dim // 2 - 2 * spatial_pairs, spatial_pairs, spatial_pairs), interleaved=True)
        super().__init__(features, rope, backend, sharding, reproducible, precision, soft_cap)
        self._add_sinks(sinks, heads, param_dtype)
        self.heads, self.head_dim = heads, head_dim

        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "kernel_init": kernel_init}
        common["precision"] = precision
        per_row = (heads, head_dim)
        self.q, self.k, self.v = (HeadsLinear(features, per_row, **common, rngs=rngs) for _ in "qkv")
        self.q_gain = nnx.Param(jnp.ones(per_row, param_dtype))
        self.k_gain = nnx.Param(jnp.ones(per_row, param_dtype))
        self.out = nnx.LinearGeneral(per_row, features, axis=(-2, -1), **common, rngs=rngs)

    def step(
        self,
        x: Activations,
        cache: RollingCache,
        positions: Positions,
        *,
        sees: Sees | None = None,
        start: Any = None,
        budget: Budget = None,
    ) -> tuple[Activations, tuple[Keys, Keys]]:
        """Returns the next frames' output, and the `(k, v)` to push if they are final.

        Args:
            x: [batch, the rows of one or more frames, features].
            cache: it is only read.
            positions: counted from the step's first frame, as `frame_positions` gives them. The layer adds
                each sample's `cache.frames` to their time. If both count the past, it raises, or gives
                NaN under `jit`.
            sees, budget: as for `RollingCache.attend`.
            start: int32, one or [batch], traced or not: the time of the step's first frame, in place of
                `cache.frames`. It changes only the rotation.
        """
        if not isinstance(cache, RollingCache):
            raise TypeError(f"cache must be a RollingCache, got {type(cache).__name__}")
        self._check(x, positions)
        if x.shape[:1] != cache.frames.shape or x.shape[1] % cache.frame_rows:
            raise ValueError(
                f"x must have the cache's batch {cache.frames.shape} and whole frames of {cache.frame_rows} "
                f"rows, got shape {x.shape}"
            )
        start = cache.frames if start is None else checked_start(start, len(x))
        time = positions[..., 0].min(1)
        counted_twice = (time >= 1) & (start != 0)
        checks.refuse_known(counted_twice, _COUNTED_TWICE, time)
        shift = jnp.where(counted_twice[:, None, None], np.nan, self.rope._time_angles(start))
        # XLA joins small matmuls that share an operand. It would copy the kernels in, and v back out.
        q, k, v = map(self.linear, "qkv", lax.optimization_barrier((x, x, x)))
        q, k = self._rotated(q, k, self.rope._angles(positions) + shift)
        return self._output(cache.attend(q, k, v, sees=sees, budget=budget, **self._options), x), (k, v)

    def _qkv(self, x: Activations) -> tuple[Queries, Keys, Keys]:
        return self.linear("q", x), self.linear("k", x), self.linear("v", x)
