"""Launching blocks whose warpgroups either load or compute, as in FlashAttention-3."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.gpu.launch import run_blocks

_REGISTERS = 65536 // 128  # in a core, for one thread of each warpgroup


def launch(
    name: str,
    load: Callable[..., None],
    compute: Callable[..., None],
    *,
    warpgroups: int,
    loader_registers: int,
    **rest: Any,
) -> tuple[Array, ...]:
    """Runs blocks of one loading and `warpgroups` computing warpgroups.

    They call `load(inputs, scratch)` and `compute(warpgroup, inputs, outputs, scratch)`.
    """
    compute_registers = (_REGISTERS - loader_registers) // warpgroups // 8 * 8

    def kernel(inputs: Any, *refs: Any) -> None:
        *outputs, scratch = refs
        warpgroup = lax.axis_index("warpgroup")

        def loader() -> None:
            plgpu.set_max_registers(loader_registers, action="decrease")
            load(inputs, scratch)

        def worker() -> None:
            plgpu.set_max_registers(compute_registers, action="increase")
            compute(warpgroup, inputs, outputs, scratch)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        pl.when(warpgroup == warpgroups)(loader)
        pl.when(warpgroup < warpgroups)(worker)

    return run_blocks(name, kernel, warpgroups=warpgroups + 1, **rest)
