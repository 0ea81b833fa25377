"""Launching a Mosaic GPU kernel with the settings that all of ours need."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array


def launch_kernel(
    name: str,
    kernel: Callable[..., None],
    *,
    ctas: int,
    warpgroups: int,
    inputs: Any,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    smem: Any,
) -> tuple[Array, ...]:
    """Runs `kernel(inputs, *outputs, smem)` in each warpgroup. It can read the axes "cta" and "warpgroup"."""
    call = plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=[smem],
        grid=(ctas,),
        grid_names=("cta",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        # The kernels order all their shared-memory traffic with barriers of their own.
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )
    # Python numbers in the kernels are 32 bits wide, and their arithmetic is not the caller's to restrict.
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        return call(inputs)
