"""`backend="xla"`: plain JAX over the tables. It takes every call, and `jax.jvp` can differentiate it."""

import jax
from jax import lax

from pallas_kernels.operands import Gradients, Operands, Outputs, Residuals
from pallas_kernels.tables import TileMap
from pallas_kernels.xla import passes
from rtcwm_jax.backends.interface import Backend, Call, Tangents
from rtcwm_jax.devices import ACCELERATORS

# This is large enough to hide the loop's overhead, and small enough for a tile to stay in a CPU's cache.
_BLOCK = 256
# A GPU gathers the keys of each step, and a larger tile of queries does so less often.
_GPU_BLOCK = 512
_GPUS = ("cuda", "rocm")
# Below this size, using a block selection's own blocks as tiles makes too many steps.
_SMALLEST_BLOCK = 16


def _arguments(call: Call) -> tuple[Operands, tuple[TileMap, ...], bool, lax.Precision]:
    on_gpu = call.options.platform in _GPUS
    largest = _GPU_BLOCK if on_gpu else _BLOCK
    blocks = call.segments[-1].mask._blocks or (largest, largest)
    rows = call.q.shape[1], max(segment.k.shape[1] for segment in call.segments)
    block_q, block_kv = (
        min(block if _SMALLEST_BLOCK <= block <= largest else largest, length)
        for block, length in zip(blocks, rows, strict=True)
    )
    precision = call.options.precision if call.options.platform in ACCELERATORS else lax.Precision.HIGHEST
    return call.operands(), call.tile_maps(block_q, block_kv), on_gpu, precision


class Xla(Backend):
    name = "xla"

    def forward(self, call: Call) -> Residuals:
        return passes.forward(*_arguments(call))

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        return passes.backward(*_arguments(call), residuals, cotangents)

    def tangent(self, call: Call, tangents: Tangents) -> tuple[Outputs, Outputs]:
        return jax.jvp(
            lambda x: Outputs(*self.forward(call.with_arrays(x))[:2]), (call.arrays(),), (tangents,)
        )


XLA = Xla()
