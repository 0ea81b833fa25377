"""Attention over block-index tables. Internal: the public API is `rtcwm_jax`."""
