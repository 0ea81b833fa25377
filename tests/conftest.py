"""Fixtures for the whole suite. The settings here must be made before JAX starts."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share one GPU

import jax
import pytest

from rtcwm_jax.backends import devices

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(params=["xla", "prefix", "splash", "hopper"])
def backend(request):
    """Each backend that runs on this machine."""
    if request.param == "hopper" and devices.gpu_generation() != devices.HOPPER:
        pytest.skip("needs an H100 or H200")
    return request.param
