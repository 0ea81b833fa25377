"""Pictures of masks."""

from rtcwm_jax.pictures.drawing import mask_html, plot_mask

__all__ = ["mask_html", "plot_mask"]
