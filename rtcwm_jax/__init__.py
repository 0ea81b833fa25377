"""Fast, exact attention for streaming video world models."""

import importlib
from typing import TYPE_CHECKING, Any

from rtcwm_jax import compat, devices, export_names, masks, predictor_data
from rtcwm_jax.core.attention import attention, backend_for
from rtcwm_jax.geometry import DUV, STATIC, VIDEO, Geometry, df_allows, span_runs
from rtcwm_jax.images.patches import patchify
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.block_selection import BlockSelection
from rtcwm_jax.masks.df_mask import DenseDF, df_mask
from rtcwm_jax.masks.plot import plot_mask
from rtcwm_jax.masks.run_mask import run_mask
from rtcwm_jax.masks.select_blocks import select_blocks
from rtcwm_jax.span.packing import PackedSpan, pack_span
from rtcwm_jax.streaming.kv_cache import KVCache
from rtcwm_jax.streaming.rolling_cache import RollingCache

if TYPE_CHECKING:
    from rtcwm_jax import models, nn

__version__ = "0.3.0"

__all__ = [
    "DUV",
    "STATIC",
    "VIDEO",
    "BlockSelection",
    "DenseDF",
    "Geometry",
    "KVCache",
    "Mask",
    "PackedSpan",
    "RollingCache",
    "attention",
    "backend_for",
    "compat",
    "df_allows",
    "df_mask",
    "masks",
    "models",
    "nn",
    "pack_span",
    "patchify",
    "plot_mask",
    "predictor_data",
    "run_mask",
    "select_blocks",
    "span_runs",
]

export_names.register_all()
devices.load_gpu_runtime()


def __getattr__(name: str) -> Any:
    """Flax is slow to import, so it waits until it is needed."""
    if name in ("models", "nn"):
        return importlib.import_module(f"rtcwm_jax.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
