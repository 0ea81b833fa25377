"""Rotary positions over several axes, with angles that stay exact in an endless stream."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Float64, Int32, Real

from rtcwm_jax import checks
from rtcwm_jax.sharding.placement import sharded_like
from rtcwm_jax.span.positions import checked_grid, frame_cells

_FULL_CIRCLE = 2**32  # A phase is a uint32, so that overflow reduces it modulo 2 pi exactly.

Angles = Float32[Array, "#batch #rows pairs"]
Heads = Float[Array, "batch rows heads dim"]
Pieces = list[Float32[Array, "batch rows heads channels"]]


def _wrapped_angles(
    steps: Int32[Array, "batch rows #pairs"], radians: Float64[np.ndarray, " pairs"]
) -> Angles:
    """Returns steps * radians modulo 2 pi, to 1e-6 for any int32. Plain float32 is 0.03 off at a million."""
    phase = radians / (2 * np.pi) % 1 * _FULL_CIRCLE
    whole = np.round(phase)
    wrapped = steps.astype(jnp.uint32) * whole.astype(np.uint64).astype(np.uint32)[None, None]
    rest = steps.astype(jnp.float32) * (phase - whole).astype(np.float32)[None, None]
    signed = wrapped.astype(jnp.int32).astype(jnp.float32)
    return (signed + rest) * np.float32(2 * np.pi / _FULL_CIRCLE)


def check_positions(positions: Any, batch: int, rows: int, axes: int) -> None:
    checks.require_array("positions", positions)
    if positions.shape not in ((1, rows, axes), (batch, rows, axes)):
        raise ValueError(f"positions must be [{batch} or 1, {rows}, {axes}], got shape {positions.shape}")
    if positions.dtype in (jnp.bfloat16, jnp.float16):
        raise TypeError(f"positions must be float32, got {positions.dtype}, which merges nearby rows")
    if np.dtype(positions.dtype).kind not in "fiu":
        raise TypeError(f"positions must be float32 or integers, got {positions.dtype}")


def checked_start(start: Any, batch: int) -> Int32[Array, " #batch"]:
    start = checks.as_array("start", start)
    if start.dtype.kind not in "iu":
        raise TypeError(f"start must hold integers, got {start.dtype}; put a fraction in positions")
    if start.shape not in ((), (1,), (batch,)):
        raise ValueError(f"start must be one integer or [batch] = [{batch}], got shape {start.shape}")
    if not checks.is_traced(start) and (start != start.astype(np.int32)).any():
        raise ValueError(f"start must fit in int32, got {start}")
    return start.astype(np.int32)


def _checked_frequencies(frequencies: Any, pairs: tuple[int, ...]) -> tuple[tuple[float, ...], ...]:
    try:
        axes = [np.asarray(axis, np.float64) for axis in frequencies]
    except (TypeError, ValueError):
        raise TypeError(
            f"frequencies must be a sequence of numbers for each axis, got {frequencies!r}"
        ) from None
    if [axis.shape for axis in axes] != [(count,) for count in pairs]:
        raise ValueError(
            f"frequencies must be one sequence for each axis, of the lengths {pairs}, "
            f"got shapes {[axis.shape for axis in axes][:8]}"
        )
    if not all(np.isfinite(axis).all() for axis in axes):
        raise ValueError(f"frequencies must be finite, got {axes}")
    return tuple(tuple(axis.tolist()) for axis in axes)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Rope:
    """Rotary position embedding over several axes, such as time, height and width.

    It rotates the first `2 * sum(pairs)` channels of each head, and leaves the others as they are.

    Args:
        pairs: how many pairs of channels follow each axis, such as (22, 21, 21).
        interleaved: channel 2p pairs with 2p + 1, as in Wan. Otherwise c pairs with c + sum(pairs).
        base: pair n of an axis's N rotates by base^(-n/N) radians for each unit of position.
        frequencies: those radians themselves, as one sequence for each axis.
    """

    pairs: tuple[int, ...]
    interleaved: bool
    _radians: tuple[tuple[float, ...], ...]

    def __init__(
        self,
        pairs: Sequence[int],
        *,
        interleaved: bool = False,
        base: float = 10_000.0,
        frequencies: Sequence[Sequence[float]] | None = None,
    ) -> None:
        if np.ndim(pairs) != 1 or not len(pairs):
            raise ValueError(f"pairs must be a count for each axis, such as (22, 21, 21), got {pairs!r}")
        pairs = tuple(checks.static_int("each of pairs", count) for count in pairs)
        if not (isinstance(base, numbers.Real) and 0 < float(base) < math.inf):
            raise ValueError(f"base must be a positive, finite number, got {base!r}")
        if frequencies is None:
            frequencies = [[float(base) ** -(pair / count) for pair in range(count)] for count in pairs]
        object.__setattr__(self, "pairs", pairs)
        object.__setattr__(self, "interleaved", bool(interleaved))
        object.__setattr__(self, "_radians", _checked_frequencies(frequencies, pairs))

    @property
    def frequencies(self) -> tuple[tuple[float, ...], ...]:
        """The radians for each unit of position, as one tuple for each axis."""
        return self._radians

    def __call__(self, x: Heads, positions: Real[Array, "#batch rows axes"], *, start: Any = 0) -> Heads:
        """Returns `x`, rotated in float32 and rounded once.

        Args:
            x: [batch, rows, heads, dim].
            positions: [batch or 1, rows, axes], in float32 or integers.
            start: int32, one or [batch], traced or not. It is added exactly to the first axis.
        """
        checks.check_array("x", x)
        if x.shape[3] < 2 * sum(self.pairs):
            raise ValueError(f"x must have two channels for each of {sum(self.pairs)} pairs, got {x.shape}")
        check_positions(positions, x.shape[0], x.shape[1], len(self.pairs))
        return self._apply(x, positions, checked_start(start, x.shape[0]))

    @functools.partial(jax.jit, static_argnums=0)
    def _apply(self, x: Heads, positions: Array, start: Array) -> Heads:
        return self._rotate(x, self._angles(positions) + self._time_angles(start))

    def _angles(self, positions: Real[Array, "batch rows axes"]) -> Angles:
        """Returns each pair's angle. The integer part of a position is exact, however large it is."""
        by_axis = zip(jnp.unstack(jnp.asarray(positions)[..., None], axis=2), self.pairs, strict=True)
        position = jnp.concatenate([jnp.repeat(axis, count, axis=2) for axis, count in by_axis], axis=2)
        radians, whole = np.concatenate(self._radians), jnp.round(position).astype(jnp.int32)
        fraction = (position - whole.astype(position.dtype)).astype(jnp.float32)
        return _wrapped_angles(whole, radians) + fraction * radians.astype(np.float32)[None, None]

    def _time_angles(self, steps: Int32[Array, " *batch"], step_time: float = 1.0) -> Angles:
        """Returns the angles that `steps` steps of `step_time` along the first axis add."""
        radians = np.pad(np.array(self._radians[0]) * step_time, (0, sum(self.pairs[1:])))
        return _wrapped_angles(jnp.reshape(steps, (-1, 1, 1)), radians)

    def _rotate(self, x: Heads, angles: Angles) -> Heads:
        return self._rotate_and_join(self._split_channels(x), jnp.cos(angles), jnp.sin(angles), x.dtype)

    def _split_channels(self, x: Heads) -> Pieces:
        """Returns the pairs' first channels, their second ones, and the channels that do not rotate.

        If interleaved, the first two are all the rotating channels and each one's partner, since on a GPU
        de-interleaving and interleaving again is over twice as slow. The split comes before the cast to
        float32, or XLA would materialise the whole float32 array.
        """
        pairs = sum(self.pairs)
        if self.interleaved:
            rotating, rest = jnp.split(x, [2 * pairs], axis=-1)
            pieces = [
                rotating,
                jnp.flip(rotating.reshape(*x.shape[:-1], pairs, 2), -1).reshape(rotating.shape),
                rest,
            ]
        else:
            pieces = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        return [piece.astype(jnp.float32) for piece in pieces]

    def _rotate_and_join(self, pieces: Pieces, cos: Angles, sin: Angles, dtype: DTypeLike) -> Heads:
        """Rotates and concatenates the pieces from `_split_channels`."""
        (first, second, rest), cos, sin = pieces, cos[:, :, None], sin[:, :, None]
        if self.interleaved:
            rotated = [first * cos.repeat(2, -1) + second * lax.collapse(jnp.stack([-sin, sin], -1), 3)]
        else:
            rotated = [first * cos - second * sin, second * cos + first * sin]
        rest = sharded_like(rest, rotated[0])  # Angles that are split by sample split the rotated channels.
        return jnp.concatenate([piece.astype(dtype) for piece in (*rotated, rest)], axis=-1)

    def __repr__(self) -> str:
        return f"Rope({self.pairs}, interleaved={self.interleaved})"


def frame_positions(frames: int, grid: tuple[int, int]) -> Float32[Array, "1 rows 3"]:
    """Returns each row's (frame, y, x) for `frames` frames, from 0. `grid` is a frame's (height, width)."""
    height, width = checked_grid("grid", grid)
    frames = checks.static_int("frames", frames, 0, checks.MAX_ROWS // (height * width))
    return jnp.asarray(frame_cells(np.arange(frames), np.arange(height), np.arange(width)))
