"""Read torch files without torch, and compare rtcwm_jax with the PyTorch originals (`pytest parity/`)."""

from parity.files import load
from parity.placeholder import Placeholder

__all__ = ["Placeholder", "load"]
