"""Every mask. Any two combine by `&` and `|`, and `~` inverts one."""

from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.block_causal import block_causal
from rtcwm_jax.masks.block_selection import BlockSelection
from rtcwm_jax.masks.causal import causal
from rtcwm_jax.masks.df_mask import DenseDF, df_mask
from rtcwm_jax.masks.documents import documents
from rtcwm_jax.masks.from_function import from_function
from rtcwm_jax.masks.run_mask import run_mask
from rtcwm_jax.masks.select_blocks import select_blocks
from rtcwm_jax.masks.teacher_forcing import teacher_forcing
from rtcwm_jax.masks.window import window

__all__ = [
    "BlockSelection",
    "DenseDF",
    "Mask",
    "block_causal",
    "causal",
    "df_mask",
    "documents",
    "from_function",
    "run_mask",
    "select_blocks",
    "teacher_forcing",
    "window",
]
