"""Read torch files without torch, and compare rtcwm_jax with the PyTorch originals (`pytest parity/`)."""

from rtcwm_jax.checkpoints.folders import load
from rtcwm_jax.checkpoints.placeholder import Placeholder

__all__ = ["Placeholder", "load"]
