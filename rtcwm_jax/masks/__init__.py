"""What is visible: each kind of mask beside its way to tiles and its picture.

The six functions in `__all__` are public. Their masks combine with any other by `&`, `|` and `~`.
"""

from rtcwm_jax.masks import combination  # noqa: F401  (it gives `Mask` its operators)
from rtcwm_jax.masks.frames import block_causal, teacher_forcing
from rtcwm_jax.masks.packed import documents
from rtcwm_jax.masks.rules import from_function
from rtcwm_jax.masks.windows import causal, window

__all__ = ["block_causal", "causal", "documents", "from_function", "teacher_forcing", "window"]
