"""What `python -m rtcwm_jax` needs beyond the library."""
