"""`python -m benchmarks` times rtcwm_jax beside its peers, and `benchmarks.report` writes the tables."""
