"""Every private JAX name that the project uses.

Each is imported when it is needed, so that one that moves breaks its backend and not `import rtcwm_jax`.
"""

from contextlib import AbstractContextManager


def interpreting() -> bool:
    """True under `plgpu.force_gpu_interpret_mode`."""
    from jax._src.config import pallas_tpu_interpret_mode_context_manager as mode

    return mode.value is not None


def check_varying_axes(enabled: bool) -> AbstractContextManager[None]:
    """Switches `shard_map`'s record of the mesh axes along which values vary, from inside it."""
    from jax._src.config import _check_vma

    return _check_vma(enabled)
