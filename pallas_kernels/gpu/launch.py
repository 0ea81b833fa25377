"""Launching a kernel."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array


def run_blocks(
    name: str,
    kernel: Callable[..., None],
    *,
    blocks: int,
    warpgroups: int,
    inputs: Any,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    scratch: Any,
) -> tuple[Array, ...]:
    """Calls `kernel(inputs, *outputs, scratch)` along the axes "block" and "warpgroup"."""
    call = plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=[scratch],
        grid=(blocks,),
        grid_names=("block",),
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
