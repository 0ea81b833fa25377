"""Whole video transformers, with their training forwards and their streams."""

from rtcwm_jax.models.h3 import H3
from rtcwm_jax.models.h3_block import H3Block, H3Config, H3Context
from rtcwm_jax.models.sampling import SIGMAS
from rtcwm_jax.models.streams import H3Stream, WanStream
from rtcwm_jax.models.wan import Wan
from rtcwm_jax.models.wan_block import WanBlock, WanConfig, WanContext

__all__ = [
    "H3",
    "SIGMAS",
    "H3Block",
    "H3Config",
    "H3Context",
    "H3Stream",
    "Wan",
    "WanBlock",
    "WanConfig",
    "WanContext",
    "WanStream",
]
