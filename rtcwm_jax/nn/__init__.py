"""Flax layers."""

from rtcwm_jax.nn.attention_fn import attention_fn
from rtcwm_jax.nn.rope import Rope, frame_positions
from rtcwm_jax.nn.span_attention import SpanAttention
from rtcwm_jax.nn.torch_module import TorchModule
from rtcwm_jax.nn.wan_attention import WanAttention

__all__ = ["Rope", "SpanAttention", "TorchModule", "WanAttention", "attention_fn", "frame_positions"]
