"""Fast, exact attention for streaming video world models."""

from rtcwm_jax import compat, predictor_data
from rtcwm_jax.dispatch import attention, backend_for
from rtcwm_jax.geometry import DUV, STATIC, VIDEO, Geometry, df_allows, span_runs
from rtcwm_jax.masks.blocks import BlockSelection
from rtcwm_jax.masks.runs import run_mask
from rtcwm_jax.masks.span import DenseDF, df_mask
from rtcwm_jax.patches import patchify
from rtcwm_jax.selection import select_blocks

__all__ = [
    "DUV",
    "STATIC",
    "VIDEO",
    "BlockSelection",
    "DenseDF",
    "Geometry",
    "attention",
    "backend_for",
    "compat",
    "df_allows",
    "df_mask",
    "patchify",
    "predictor_data",
    "run_mask",
    "select_blocks",
    "span_runs",
]
