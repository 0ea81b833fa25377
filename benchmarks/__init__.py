"""rtcwm_jax beside its peers: `python -m benchmarks` measures, `python -m benchmarks.report` draws."""
