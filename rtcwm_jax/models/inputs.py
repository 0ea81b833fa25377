"""Checks what the models are given, and turns latents into rows of patches and back."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32

from rtcwm_jax import checks
from rtcwm_jax.span.positions import Grid

PATCH = 2  # A row is a patch of this many latent pixels on each side.
_ROUNDING = 1e-6  # A noise level that is computed in float32 may leave its range by this much.

Latents = Float[Array, "batch channels frames height width"]
Patches = Float[Array, "batch rows patch"]
Sigma = Float32[Array, "#batch #frames"]
Text = Float[Array, "#batch rows text_features"]


def check_floats(name: str, x: Any, **axes: int | tuple[int, ...] | None) -> None:
    """Raises unless `x` holds floats and has these axes. Each has a size, a choice of sizes, or any but 0."""
    checks.require_array(name, x)
    allowed = {axis: (size,) if isinstance(size, int) else size for axis, size in axes.items()}
    fits = (own in sizes if sizes else own > 0 for own, sizes in zip(x.shape, allowed.values(), strict=False))
    if len(x.shape) != len(axes) or not all(fits):
        wanted = (
            f"{axis}={' or '.join(map(str, sorted(set(sizes))))}" if sizes else axis
            for axis, sizes in allowed.items()
        )
        raise ValueError(f"{name} must be [{', '.join(wanted)}], got shape {x.shape}")
    if not isinstance(x.dtype, np.dtype) or not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must be a JAX or NumPy array of floats, got {x.dtype}")


def checked_size(name: str, size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise ValueError(f"{name} must be the latents' (height, width), got {size!r}")
    height, width = (checks.static_int(f"each side of {name}", side, 1) for side in size)
    if height % PATCH or width % PATCH:
        raise ValueError(f"{name} must have an even height and width, got {height} x {width}; pad with zeros")
    return height, width


def check_latents(
    name: str, x: Any, channels: int, batch: Any = None, frames: int | None = None, size: Any = (None, None)
) -> None:
    check_floats(name, x, batch=batch, channels=channels, frames=frames, height=size[0], width=size[1])
    checked_size(name, x.shape[3:])


def checked_levels(name: str, value: Any) -> Any:
    """Returns noise levels in float32. One that is out of range raises, or is NaN if it is traced."""
    levels = checks.as_array(name, value)
    if levels.dtype in (jnp.bfloat16, jnp.float16):
        raise TypeError(f"{name} must be float32, got {levels.dtype}, which is too coarse for a timestep")
    if levels.dtype.kind not in "fiu":
        raise TypeError(f"{name} must hold real numbers, got {levels.dtype}")
    levels = levels.astype(np.float32)
    in_range = (levels >= -_ROUNDING) & (levels <= 1 + _ROUNDING)
    if checks.is_traced(levels):
        return jnp.where(in_range, levels, np.nan)
    if not in_range.all():
        raise ValueError(f"{name} must be from 0 (clean) to 1 (noise), and is not a timestep, got {levels}")
    return levels


def checked_sigma(sigma: Any, latents: Latents) -> Sigma:
    sigma, (batch, _, frames) = checked_levels("sigma", sigma), latents.shape[:3]
    if sigma.ndim == 0:
        return sigma.reshape(1, 1)
    if sigma.ndim != 2 or sigma.shape[0] not in (1, batch) or sigma.shape[1] not in (1, frames):
        raise ValueError(
            f"sigma must be a scalar or [batch, frames] = [{batch} or 1, {frames} or 1], got shape "
            f"{sigma.shape}; pass sigma[:, None] for each sample, or sigma[None] for each frame"
        )
    return sigma


def checked_where(where: Any, batch: int) -> Bool[Array, " batch"]:
    where = checks.as_array("where", where)
    if where.dtype != bool:
        raise TypeError(f"where must hold a boolean for each sample, got {where.dtype}")
    if where.shape != (batch,):
        raise ValueError(f"where must be [batch] = [{batch}], got shape {where.shape}")
    return where


def with_batch(x: Array, batch: int) -> Array:
    return jnp.broadcast_to(x, (batch, *x.shape[1:]))


def grid_of(shape: tuple[int, ...]) -> Grid:
    """Returns a frame's height and width in rows, from a shape that ends in the latents' own."""
    return shape[-2] // PATCH, shape[-1] // PATCH


def to_patches(latents: Latents) -> Patches:
    """Returns the patches in (frame, y, x) order, each flattened as (channel, y, x)."""
    (batch, channels, frames), (height, width) = latents.shape[:3], grid_of(latents.shape)
    cells = latents.reshape(batch, channels, frames, height, PATCH, width, PATCH)
    return cells.transpose(0, 2, 3, 5, 1, 4, 6).reshape(batch, frames * height * width, -1)


def from_patches(patches: Patches, shape: tuple[int, ...], *, channels_last: bool = False) -> Latents:
    """Undoes `to_patches`. With `channels_last`, a patch is flattened as (y, x, channel)."""
    batch, channels, frames = shape[:3]
    cells = patches.reshape(batch, frames, *grid_of(shape), -1)
    if channels_last:
        cells = cells.reshape(*cells.shape[:4], -1, channels).swapaxes(4, 5)
    cells = cells.reshape(*cells.shape[:4], channels, PATCH, PATCH)
    return cells.transpose(0, 4, 1, 2, 5, 3, 6).reshape(shape)
