"""Whether JAX's GPU interpreter will run the kernels being traced. Holds this package's one private name."""

from jax._src import config


def interpreting() -> bool:
    """True under `plgpu.force_gpu_interpret_mode`."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None
