"""Flax layers."""

from rtcwm_jax.nn.adapter import attention_fn
from rtcwm_jax.nn.span_attention import SpanAttention

__all__ = ["SpanAttention", "attention_fn"]
