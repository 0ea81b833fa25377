"""Launching CTAs of one producer warpgroup and several consumers, which get most of the registers."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.gpu.launch import launch_kernel

_REGISTERS = 65536 // 128  # An SM has this many to share out among one thread of each warpgroup.


def launch(
    name: str,
    producer: Callable[..., None],
    consumer: Callable[..., None],
    *,
    consumers: int,
    producer_registers: int,
    **rest: Any,
) -> tuple[Array, ...]:
    """Runs `producer(inputs, smem)` and `consumer(warpgroup, inputs, outputs, smem)` in each CTA."""
    consumer_registers = (_REGISTERS - producer_registers) // consumers // 8 * 8

    def kernel(inputs: Any, *refs: Any) -> None:
        *outputs, smem = refs
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == consumers)
        def _() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            producer(inputs, smem)

        @pl.when(warpgroup < consumers)
        def _() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            consumer(warpgroup, inputs, outputs, smem)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return launch_kernel(name, kernel, warpgroups=consumers + 1, **rest)
