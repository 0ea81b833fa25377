"""`backend="xla"`: plain JAX over the tables. It takes everything."""

from pallas_kernels import plain
from pallas_kernels.operands import Gradients, Kept, Outputs
from pallas_kernels.tables import TileMap
from rtcwm_jax.backends import tabled
from rtcwm_jax.backends.call import Call

# Large enough to hide the loop's overhead, small enough for a tile of scores to stay in a CPU's cache.
_BLOCK = 256
# Below this a selection's own blocks make too many steps to be worth following.
_SMALLEST_BLOCK = 16


def refusal(call: Call) -> str | None:
    return None


def _maps(call: Call) -> tuple[TileMap, ...]:
    blocks = call.segments[-1].mask._blocks or (_BLOCK, _BLOCK)
    rows = call.q.shape[1], max(segment.k.shape[1] for segment in call.segments)
    block_q, block_kv = (
        min(block if _SMALLEST_BLOCK <= block <= _BLOCK else _BLOCK, length)
        for block, length in zip(blocks, rows, strict=True)
    )
    return tabled.tile_maps(call, block_q, block_kv)


def _forward(call: Call) -> Kept:
    return plain.forward(tabled.operands(call), _maps(call))


def _backward(call: Call, kept: Kept, cotangents: Outputs) -> Gradients:
    return plain.backward(tabled.operands(call), _maps(call), kept, cotangents)


attend = tabled.differentiable(_forward, _backward)
