"""What a backend receives, which is a `Call`, and what it offers, which is the passes of a `Backend`."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.operands import Gradients, Keys, Operands, Outputs, Queries, Residuals
from pallas_kernels.tables import TileMap
from rtcwm_jax.backends.eight_bit import Calibration
from rtcwm_jax.masks.base import Mask, layout_of, tile_map

Tangents = Gradients  # The tangents of q, k and v have the same form as their gradients.


class Segment(NamedTuple):
    """Keys and values, and what the queries see of them. A cache is several segments; a plain call is one."""

    k: Keys
    v: Keys
    mask: Mask


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    """The static part of a call.

    Attributes:
        known_scale: `Call.scale`, or None if it is traced. It is infinite where only its sign matters.
        is_causal: applies to the last segment, since all earlier ones are the past.
        precision: that of matmuls on float32 input, on an accelerator. A CPU always has the highest.
        has_sinks: `core` will apply sinks to the results, which takes the LSE and its gradient.
        keeps_rounding_error: a backward pass will follow, and needs that field of `Residuals`.
        gpu: the compute capability to compile for, if the platform is CUDA.
        platform: the one that runs the call. It is known in a branch of `auto`, and in every pass.
        finite_lse: keeps -inf out of the residuals, for `jax_debug_infs`.
        effects: the JAX effects of the passes, which an interpreter's callbacks have.
    """

    known_scale: float | None
    is_causal: bool
    return_lse: bool
    reproducible: bool
    precision: lax.Precision = lax.Precision.HIGHEST
    soft_cap: float | None = None
    has_sinks: bool = False
    keeps_rounding_error: bool = False
    gpu: tuple[int, int] | None = None
    platform: str | None = None
    finite_lse: bool = False
    effects: frozenset[Any] = frozenset()


class Call(NamedTuple):
    """One attention call whose arguments have been checked."""

    q: Queries
    segments: tuple[Segment, ...]
    scale: Float32[Array, " batch"]  # It is positive, or NaN for a sample whose traced mask is invalid.
    options: Options
    # With this, the keys and values of a cache's segments are `EightBit`s. Only `reads_8_bits` lets them in.
    calibration: Calibration | None = None

    def with_options(self, **changes: Any) -> "Call":
        return self._replace(options=dataclasses.replace(self.options, **changes))

    def map_kv(self, function: Callable[[Array], Array]) -> "Call":
        """Maps every array whose third axis is the kv heads."""
        segments = tuple(
            Segment(jax.tree.map(function, k), jax.tree.map(function, v), mask)
            for k, v, mask in self.segments
        )
        return self._replace(segments=segments, calibration=jax.tree.map(function, self.calibration))

    def with_repeated_kv_heads(self, times: int) -> "Call":
        """Returns the same attention with each kv head shared by fewer query heads."""

        def repeat(x: Keys) -> Keys:  # In float32, so that the copies' gradients add up in float32.
            return x.astype(jnp.float32).repeat(times, axis=2).astype(x.dtype)

        return self.map_kv(repeat)

    def arrays(self) -> Gradients:
        """Returns q, k and v in the pytree structure of their gradients."""
        k, v, _ = zip(*self.segments, strict=True)
        return Gradients(self.q, k, v)

    def with_arrays(self, arrays: Gradients) -> "Call":
        masks = (segment.mask for segment in self.segments)
        return self._replace(q=arrays.dq, segments=tuple(map(Segment, arrays.dk, arrays.dv, masks)))

    def operands(self) -> Operands:
        """Returns the arrays that a kernel takes, with the lengths that come before their padding."""
        k, v, masks = zip(*self.segments, strict=True)
        q_rows, kv_rows = zip(*(layout_of(mask).real_rows() or (None, None) for mask in masks), strict=True)
        return Operands(self.q, k, v, self.scale, q_rows[-1], kv_rows, self.options.soft_cap)

    def tile_maps(self, block_q: int, block_kv: int) -> tuple[TileMap, ...]:
        """Builds each segment's table at a kernel's tile size."""
        *earlier, last = (segment.mask for segment in self.segments)
        return (
            *(tile_map(mask, block_q, block_kv) for mask in earlier),
            tile_map(last, block_q, block_kv, self.options.is_causal),
        )


class Passes(Protocol):
    """A backend's own passes, or ones that scale the arrays around those."""

    def forward(self, call: Call) -> Residuals: ...

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients: ...

    def tangent(self, call: Call, tangents: Tangents) -> tuple[Outputs, Outputs]: ...


class Backend(abc.ABC):
    """One way to compute attention. `core` builds `grad`, `jvp`, `vmap` and sharding on its passes.

    A pass is traced only when it is compiled, on one device's share of a call that `adapt` has returned.

    Attributes:
        needs_rounding_error: whether `backward` wants that field of `Residuals`.
        has_tangent: whether `tangent` is a kernel of its own. If not, forward mode runs on `xla`.
    """

    name: str
    needs_rounding_error = False
    has_tangent = False

    def refusal(self, call: Call) -> str | None:
        """Says why it cannot take the call on the GPU that `call.options.gpu` names, or returns None."""
        return None

    def platform_refusal(self, platform: str) -> str | None:
        """Says why it cannot run on this platform at all, or returns None."""
        return None

    def auto_refusal(self, call: Call) -> str | None:
        """Says why `auto` should pass over it although it takes the call, or returns None."""
        return None

    def refuse(self, reason: str | None) -> None:
        """Raises if one of the refusals has given a reason."""
        if reason:
            raise NotImplementedError(f"backend {self.name!r} cannot take this call: {reason}")

    def is_interpreted(self) -> bool:
        """Whether its passes now run through host callbacks, whose effects JAX must see while it traces."""
        return False

    def reads_8_bits(self, call: Call) -> bool:
        """Whether `forward` takes this call on an 8-bit cache as it is. If not, `core` widens the cache."""
        return False

    def adapt(self, call: Call) -> Call:
        """Returns an equivalent call that suits the passes. It may pad the head dim."""
        return call

    def passes_for(self, call: Call) -> Passes:
        """Returns the passes that `core` runs for the call's dtype."""
        return self

    @abc.abstractmethod
    def forward(self, call: Call) -> Residuals: ...

    @abc.abstractmethod
    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients: ...

    def tangent(self, call: Call, tangents: Tangents) -> tuple[Outputs, Outputs]:
        """Computes the outputs and their tangents in one pass."""
        raise NotImplementedError
