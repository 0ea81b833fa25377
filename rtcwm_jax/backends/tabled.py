"""What table-driven backends share: a call's tables, and plain passes for what they have no kernel for."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from pallas_kernels.operands import Gradients, Kept, Operands, Outputs
from pallas_kernels.plain import passes as plain
from pallas_kernels.private_jax import outside_effects
from pallas_kernels.tables import TileMap
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.core import derivatives
from rtcwm_jax.core.primitive import Backward, Forward, Passes, Tangent
from rtcwm_jax.masks.base import Mask, layout_of

# Large enough to hide the loop's overhead, small enough for a tile of scores to stay in a CPU's cache.
_BLOCK = 256
# A GPU gathers the keys of each step, and a larger tile of queries does so less often.
_GPU_BLOCK = 512
_GPUS = ("cuda", "rocm")
# Below this a selection's own blocks make too many steps to be worth following.
_SMALLEST_BLOCK = 16


def tile_map(mask: Mask, block_q: int, block_kv: int, is_causal: bool = False) -> TileMap:
    """The mask's table, exact to the pair: keys past the array's end are hidden."""
    layout = layout_of(mask)
    diagonal = None
    if is_causal:
        q_rows, kv_rows = layout.real_rows() or np.array(mask.shape[2:], np.int32)[:, None]
        diagonal = kv_rows - q_rows
    return layout.exact_map(block_q, block_kv, mask.shape[3], diagonal)


def tile_maps(call: Call, block_q: int, block_kv: int) -> tuple[TileMap, ...]:
    *earlier, last = (segment.mask for segment in call.segments)
    return (
        *(tile_map(mask, block_q, block_kv) for mask in earlier),
        tile_map(last, block_q, block_kv, call.options.is_causal),
    )


def operands(call: Call) -> Operands:
    k, v, masks = zip(*call.segments, strict=True)
    q_rows, kv_rows = zip(*(layout_of(mask).real_rows() or (None, None) for mask in masks), strict=True)
    return Operands(call.q, k, v, call.scale, q_rows[-1], kv_rows)


def _plain_walk(call: Call) -> tuple[Operands, tuple[TileMap, ...], bool]:
    on_gpu = call.options.platform in _GPUS
    largest = _GPU_BLOCK if on_gpu else _BLOCK
    blocks = call.segments[-1].mask._blocks or (largest, largest)
    rows = call.q.shape[1], max(segment.k.shape[1] for segment in call.segments)
    block_q, block_kv = (
        min(block if _SMALLEST_BLOCK <= block <= largest else largest, length)
        for block, length in zip(blocks, rows, strict=True)
    )
    return operands(call), tile_maps(call, block_q, block_kv), on_gpu


def _plain_forward(call: Call) -> Kept:
    return plain.forward(*_plain_walk(call))


def _plain_backward(call: Call, kept: Kept, cotangents: Outputs) -> Gradients:
    return plain.backward(*_plain_walk(call), kept, cotangents)


PLAIN = Passes(_plain_forward, _plain_backward)


def differentiable(
    forward: Forward,
    backward: Backward,
    lazy: bool = False,
    needs_remainder: bool = False,
    tangent: Tangent | None = None,
) -> Callable[[Call], Outputs]:
    """Joins a backend's passes into one function that JAX can transform in every way.

    `tangent(call, (dq, dk, dv))` gives the results and their tangents in one pass. Without it forward mode
    takes the plain passes, as higher derivatives always do. Passes are traced when they are compiled; unless
    `lazy`, `forward` is also traced at once, to show JAX its effects, such as an interpreter's callbacks.
    """
    passes = Passes(forward, backward, tangent, PLAIN, needs_remainder)

    def attend_with_effects(call: Call) -> Outputs:
        effects = outside_effects(jax.make_jaxpr(forward)(call).effects)
        return derivatives.attend(dataclasses.replace(passes, effects=effects), call)

    return functools.partial(derivatives.attend, passes) if lazy else attend_with_effects
