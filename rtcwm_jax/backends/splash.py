"""`backend="splash"`: JAX's TPU kernels over our tables, interpreted on any other platform."""

import math

# This import changes `jit`'s cache key, so doing it during a call would recompile the caller once.
import jax.experimental.pallas.tpu  # noqa: F401
import jax.numpy as jnp
from jax import lax

from pallas_kernels.operands import Gradients, Outputs, Residuals
from pallas_kernels.splash.plan import LANES, MAX_DIM, MAX_STEPS, Plan, Tile, fit_rows, largest_tile
from rtcwm_jax import devices
from rtcwm_jax.backends.interface import Backend, Call
from rtcwm_jax.masks.block_selection import BlockSelection
from rtcwm_jax.masks.tables.blocks import MAX_CELLS

# Under this size a step's fixed cost outweighs its matmuls.
_MIN_FAST_TILE = 256
# This bounds a block selection that lines up with no tile, and so needs a bit for every pair.
_MAX_BITS = 2**33


def _tile_aligned_to(blocks: tuple[int, int], largest: Tile) -> Tile | None:
    """Returns a tile made of a few of a mask's blocks, which needs few partial masks, or None."""
    cell = [math.gcd(*pair) for pair in zip(blocks, largest, strict=True)]
    for smallest in (_MIN_FAST_TILE, LANES):
        tile = Tile(*(min(max(side, smallest), most) for side, most in zip(cell, largest, strict=True)))
        if math.prod(tile) <= MAX_CELLS * math.prod(cell):
            return tile
    return None


def plan_for(call: Call) -> Plan:
    from pallas_kernels.splash import passes  # It needs private JAX names, so it is imported late.

    _, q_rows, heads, dim = call.q.shape
    kv_rows = tuple(segment.k.shape[1] for segment in call.segments)
    itemsize = passes.kernel_dtype(call.q.dtype).itemsize
    largest = largest_tile(devices.kind_traced_for(), dim, itemsize)
    tile = Tile(fit_rows(largest.q, q_rows), fit_rows(largest.kv, sum(kv_rows) // len(kv_rows)))
    if blocks := call.segments[-1].mask._blocks:
        tile = _tile_aligned_to(blocks, tile) or tile
    per_head = any(segment.mask.shape[1] > 1 for segment in call.segments)
    # Pallas has no matmul between a TPU's default precision and its highest.
    is_fast = call.options.platform == "tpu" and call.options.precision == lax.Precision.DEFAULT
    in_bfloat16 = call.q.dtype == jnp.bfloat16 or (call.q.dtype == jnp.float32 and is_fast)
    return Plan(
        tile,
        q_rows,
        kv_rows,
        heads,
        call.segments[0].k.shape[2],
        max(dim, LANES) * itemsize,
        per_head,
        in_bfloat16,
    )


class Splash(Backend):
    name = "splash"
    needs_rounding_error = True

    def refusal(self, call: Call) -> str | None:
        if call.q.shape[3] > MAX_DIM:
            return f"it takes head dims up to {MAX_DIM}, got {call.q.shape[3]}"
        plan = plan_for(call)
        if plan.steps > MAX_STEPS:
            return (
                f"a TPU's scalar memory holds a table of at most {MAX_STEPS} tiles, and these rows make "
                f"{plan.grid.q} x {plan.grid.kv} tiles of {plan.tile.q} x {plan.tile.kv}, "
                f"padded to {plan.steps}"
            )
        for mask in (mask for segment in call.segments for mask, _ in segment.mask._plain_masks()):
            if not isinstance(mask, BlockSelection) or _tile_aligned_to(
                (mask.block_q, mask.block_kv), plan.tile
            ):
                continue
            pairs = math.prod(
                rows for rows, given in zip(mask.shape, mask.keep.shape, strict=True) if given > 1
            )
            if pairs > max(_MAX_BITS, 8 * mask.keep.size):
                return (
                    f"blocks of {mask.block_q} x {mask.block_kv} do not line up with its tiles, so it needs "
                    f"a bit for each of {pairs} pairs, past its limit of {_MAX_BITS}; "
                    "use multiples of 64 rows"
                )
        return None

    def adapt(self, call: Call) -> Call:
        plan = plan_for(call)
        if plan.tables_fit(kv_heads=1):
            return call
        # The query heads of one kv head share a kernel, and their tables do not fit together.
        return call.with_repeated_kv_heads(plan.heads // plan.kv_heads)

    def forward(self, call: Call) -> Residuals:
        from pallas_kernels.splash import passes

        plan, interpret = plan_for(call), call.options.platform != "tpu"
        return passes.forward(
            call.operands(), call.tile_maps(*plan.tile), plan, interpret, call.options.keeps_rounding_error
        )

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        from pallas_kernels.splash import passes

        plan, interpret = plan_for(call), call.options.platform != "tpu"
        maps = call.tile_maps(*plan.tile)
        return passes.backward(call.operands(), maps, plan, interpret, residuals, cotangents)
