"""Checks `attention`'s arguments, and brings them into the form that every backend relies on."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from pallas_kernels.operands import Keys, Queries, zero_padding
from rtcwm_jax import checks
from rtcwm_jax.backends.interface import Call, Options, Segment
from rtcwm_jax.checks import check_array, check_keys
from rtcwm_jax.masks.base import layout_of
from rtcwm_jax.masks.block_selection import checked_mask

# Within these, a cap, its reciprocal and a logit over it stay in float32's range.
_SOFT_CAPS = 1e-10, 1e10


def _checked_segment(q: Queries, k: Keys, v: Keys, mask: Any) -> Segment:
    check_keys(q, k)
    check_keys(q, v, "v", own_dim=True)
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have k's shape {k.shape}, got {v.shape}; only its head dim may differ")
    return Segment(k, v, checked_mask("mask", mask, q.shape[:3], k.shape[1]))


def _is_real(x: Any) -> bool:
    return jnp.isdtype(x.dtype if x.dtype.kind not in "OUS" else bool, ("integral", "real floating"))


def _checked_soft_cap(soft_cap: Any) -> float | None:
    if soft_cap is None:
        return None
    if checks.is_traced(soft_cap):
        raise TypeError(
            "soft_cap must be a Python number, got a traced value; make it a static argument of jit"
        )
    cap = checks.as_array("soft_cap", soft_cap)
    if cap.shape != () or not _is_real(cap):
        raise TypeError(f"soft_cap must be one real number or None, got {soft_cap!r}")
    if not _SOFT_CAPS[0] <= float(cap) <= _SOFT_CAPS[1]:
        raise ValueError(
            f"soft_cap must be between {_SOFT_CAPS[0]:g} and {_SOFT_CAPS[1]:g}, or None for no cap, got {cap}"
        )
    return float(cap)


def _checked_precision(precision: Any) -> lax.Precision:
    """Reads `precision` as `jnp.matmul` does. A pair gives its higher one."""
    if precision is None:
        precision = jax.default_matmul_precision.value
        if precision in lax.DotAlgorithmPreset.__members__.keys() - {"DEFAULT"}:
            return lax.Precision.HIGHEST  # The setting is for all matmuls, so a more accurate one must do.
    if precision in (lax.DotAlgorithmPreset.DEFAULT, "DEFAULT"):
        return lax.Precision.DEFAULT
    pair = precision if isinstance(precision, tuple | list) and len(precision) == 2 else [precision]
    try:
        return max(map(lax.Precision, pair), key=lambda each: each.value)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest' or a jax.lax.Precision, got {precision!r}"
        ) from None


def checked_sinks(sinks: Any, heads: int) -> Any:
    if sinks is None:
        return None
    if not isinstance(sinks, jax.Array | jax.ShapeDtypeStruct):
        sinks = checks.as_array("sinks", sinks)
    if not _is_real(sinks):
        raise TypeError(f"sinks must hold real numbers, got {sinks.dtype}")
    if sinks.shape != (heads,):
        raise ValueError(
            f"sinks must have one logit for each of the {heads} query heads, got shape {sinks.shape}"
        )
    return sinks


def check_call(
    q: Queries,
    segments: tuple[tuple[Keys, Keys, Any], ...],
    scale: Any,
    soft_cap: Any = None,
    precision: Any = None,
    **flags: Any,
) -> Call:
    """Validates the arguments. The result still needs `prepare`, since its `scale` is still a scalar."""
    check_array("q", q)
    scale = checks.as_array("scale", q.shape[3] ** -0.5 if scale is None else scale)
    if scale.shape != () or not _is_real(scale):
        raise TypeError(f"scale must be one real number, got {scale.dtype} of shape {scale.shape}")
    known_scale = None if checks.is_traced(scale) else float(scale)
    if known_scale is not None and not abs(known_scale) <= float(np.finfo(np.float32).max):
        raise ValueError(f"scale must be finite, got {known_scale}")
    if known_scale is not None and abs(known_scale) < float(np.finfo(np.float32).tiny):
        known_scale, scale = 0.0, np.zeros((), np.float32)  # A device flushes a subnormal to zero too.
    checked: dict[str, Any] = {name: checks.static_bool(name, value) for name, value in flags.items()}
    precision = _checked_precision(precision)
    if q.dtype.itemsize > 2:  # For 16 bits it changes nothing, and so must not compile again.
        checked["precision"] = precision
    options = Options(
        known_scale, soft_cap=_checked_soft_cap(soft_cap), finite_lse=jax.debug_infs.value, **checked
    )
    return Call(
        q, tuple(_checked_segment(q, *segment) for segment in segments), scale.astype(np.float32), options
    )


def _zero_masked_keys(segment: Segment) -> Segment:
    """Zeroes the masked keys and values that may hold NaN although they are not trailing padding."""
    k, v, mask = segment
    if (finite := mask._finite_keys()) is None:
        return segment
    seen = finite[:, :, None, None]
    return Segment(jnp.where(seen, k, 0), jnp.where(seen, v, 0), mask)


def _in_32_bits(leaf: Array) -> Array:
    """Narrows a 64-bit leaf, since passes run without 64-bit mode.

    Only a block selection's flags can be that wide, and only their sign matters.
    """
    return jnp.sign(leaf).astype(jnp.float32) if leaf.dtype.itemsize > 4 else leaf


def prepare(call: Call) -> Call:
    """Gives a checked call the positive, per-sample scale that kernels rely on."""
    q, segments, scale, options, calibration = jax.tree.map(_in_32_bits, call)
    layouts = [layout_of(segment.mask) for segment in segments]
    if options.known_scale is None or options.known_scale <= 0:
        # Moving the sign into q is exact, and the same factor carries a traced scale's gradient.
        magnitude = lax.stop_gradient(jnp.where(scale == 0, 1, abs(scale)))
        real_rows = layouts[-1].real_rows()
        q = (zero_padding(q, real_rows and real_rows[0]) * (scale / magnitude)).astype(q.dtype)
        scale = magnitude
        if options.known_scale is not None:
            options = dataclasses.replace(options, known_scale=abs(options.known_scale) or 1.0)
    scale = jnp.broadcast_to(scale, q.shape[:1])
    for layout in layouts:
        scale = jnp.where(layout.valid(), scale, jnp.nan)
    return Call(q, tuple(map(_zero_masked_keys, segments)), scale, options, calibration)
