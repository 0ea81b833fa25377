"""Rotary positions over time, height and width, with angles that stay exact in an endless stream."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from rtcwm_jax import checks

AXES = 3
_BASE = 10_000.0
_TURN = 2**32  # a phase is a uint32, so that its overflow drops whole turns and nothing else

Angles = Float32[Array, "#batch #rows pairs"]


class Rope(NamedTuple):
    """Channel i pairs with channel i + pairs. The pairs belong to time, height and width, a third each."""

    frequencies: tuple[float, ...]

    @classmethod
    def checked(cls, head_dim: int, rope_dims: int | None, frequencies: Sequence[float] | None) -> "Rope":
        group = 2 * AXES
        if rope_dims is None:
            rope_dims = head_dim * 3 // 4 // group * group
        count, spare = divmod(checks.static_int("rope_dims", rope_dims, 0, head_dim), group)
        if spare:
            raise ValueError(
                f"rope_dims must be a multiple of {group}, for pairs on three axes, got {rope_dims}"
            )
        if frequencies is None:
            return cls(tuple(_BASE ** -(index / count) for index in range(count)))
        values = np.asarray(frequencies, np.float64)
        if values.shape != (count,) or not np.isfinite(values).all():
            raise ValueError(
                f"rope_frequencies must be rope_dims / {group} = {count} finite numbers, got {values}"
            )
        return cls(tuple(values.tolist()))

    def angles(self, positions: Float32[Array, "batch rows 3"]) -> Angles:
        by_axis = positions[..., None] * np.array(self.frequencies, np.float32)
        return by_axis.reshape(*positions.shape[:2], AXES * len(self.frequencies))

    def delay(self, chunks: Int32[Array, ""], chunk_time: float) -> Angles:
        """The angles that `chunks` chunks of time add, between -pi and pi.

        In float32, time * frequency is off by 0.002 at chunk 10,000 and by whole turns later. Here the
        difference between two chunks' angles depends only on how far apart they are.
        """
        turns = np.array(self.frequencies) * chunk_time / (2 * np.pi) % 1
        per_chunk = np.round(turns * _TURN).astype(np.uint64).astype(np.uint32)
        phase = chunks.astype(jnp.uint32) * np.pad(per_chunk, (0, (AXES - 1) * len(per_chunk)))
        signed = lax.bitcast_convert_type(phase, jnp.int32).astype(jnp.float32)
        return signed[None, None] * np.float32(2 * np.pi / _TURN)


def widened(x: Float[Array, "*rest dim"], pairs: int) -> list[Float32[Array, "*rest channels"]]:
    """The pairs' first channels, their second ones, and the channels that do not turn.

    Splitting before widening matters: XLA would write out a whole float32 array that is split afterwards.
    """
    return [piece.astype(jnp.float32) for piece in jnp.split(x, [pairs, 2 * pairs], axis=-1)]


def rotated(
    pieces: Sequence[Float32[Array, "batch rows heads channels"]], cos: Angles, sin: Angles, dtype: DTypeLike
) -> Float[Array, "batch rows heads dim"]:
    """Turns and joins what `widened` gave."""
    (first, second, rest), cos, sin = pieces, cos[:, :, None], sin[:, :, None]
    turned = first * cos - second * sin, second * cos + first * sin, rest
    return jnp.concatenate([piece.astype(dtype) for piece in turned], axis=-1)
