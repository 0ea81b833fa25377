"""The forward pass as a whole: its tables, launch and epilogue. `forward_mainloop.py` has the steps."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Accumulator, Ref
from pallas_kernels.hopper import eight_bit, pack_gqa, q_stationary, split_kv, wgmma
from pallas_kernels.hopper.forward_mainloop import Mainloop, is_far_from_overflow
from pallas_kernels.hopper.q_stationary import Consumer, Sources
from pallas_kernels.hopper.softmax import Softmax
from pallas_kernels.hopper.tiling import CallSizes, QStationaryTiling, forward_tiling, packed_heads
from pallas_kernels.hopper.tma import HeadsFirst, TmaSource
from pallas_kernels.operands import Operands, Residuals, TileSource
from pallas_kernels.tables import TileMap, count_tiles, join_keys

_SPLIT_COST = 3  # Starting a split and storing its accumulators takes as long as this many steps.


def _store_outputs(
    mainloop: Mainloop, softmax: Softmax, o: Accumulator, out: Ref, lse: Ref, *rounding_error: Ref
) -> None:
    consumer = mainloop.consumer
    o, consumer.rows_of(lse)[...] = mainloop.normalize(softmax, o)
    consumer.store(o, out, consumer.staging)
    for array in rounding_error:
        error = wgmma.materialize(o - o.astype(out.dtype).astype(jnp.float32))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # It is staged in the same tile.
        consumer.store(error, array, consumer.staging)


def _launch(
    operands: Operands,
    tile_map: TileMap,
    tiling: QStationaryTiling,
    sizes: CallSizes,
    heads_first: bool,
    for_backward: bool,
) -> Residuals:
    q, scales = operands.q, operands.quant_scales
    freezes_max = q.dtype != jnp.float16  # A float16 P lacks the range.
    batch, rows, heads, dim = q.shape
    steps = count_tiles(tile_map.mask_index.shape[3], tiling.tiles_per_step)
    scheduler, direction = q_stationary.scheduler_for(operands, tiling, sizes.sms), None
    if sizes.has_short_documents:  # Going backwards ends on a causal document's shortest lists.
        scheduler, direction = scheduler.by_rows(), -1
    scheduler = scheduler.with_last_wave_split(steps, _SPLIT_COST)
    # Packed q goes in as [batch, heads, rows, dim]. For a single query that is a reshape, and copies nothing.
    source, in_layout = (HeadsFirst, lambda x: x.swapaxes(1, 2)) if heads_first else (TmaSource, lambda x: x)
    out_type = jax.ShapeDtypeStruct(in_layout(q).shape, q.dtype if scales is None else scales.dtype)
    lse_type = jax.ShapeDtypeStruct((batch, heads, scheduler.blocks * tiling.block_q), jnp.float32)
    results = out_type, lse_type, *[out_type] * for_backward
    kv_scales, tile_scales = (None, None) if scales is None else eight_bit.scale_tables(operands, tiling)

    def consume(consumer: Consumer, tile_scales: Any, *refs: Any) -> Bool[Array, ""] | None:
        outputs, workspace = refs[: len(results)], refs[len(results) :]
        if tile_scales is None:
            mainloop = Mainloop(consumer, tiling, operands.soft_cap, for_backward)
        else:
            mainloop = eight_bit.EightBitMainloop(consumer, tiling, tile_scales)
        state = mainloop.run(freezes_max)

        def epilogue() -> None:
            if not scheduler.num_split_blocks:
                return _store_outputs(mainloop, state.softmax, state.o, *outputs)
            is_complete, softmax, o = split_kv.combine(consumer, rows, state.softmax, state.o, *workspace)
            return pl.when(is_complete)(lambda: _store_outputs(mainloop, softmax, o, *outputs))

        if not freezes_max:
            epilogue()
            return None
        # A recompute uses the online softmax, so it is always accepted.
        valid = is_far_from_overflow(state) | (ptx.uniform(consumer.work.recompute_mask) != 0)
        pl.when(valid)(epilogue)
        return ~valid

    # Only V needs its padding zeroed. Masking replaces a score, whether or not it is NaN.
    values = TmaSource.of(operands.v, operands.kv_rows if scales is None else None, tiling.block_kv)
    out, lse, *error = q_stationary.launch(
        "attention_forward",
        consume,
        Sources((source.of([in_layout(q)]),), (TmaSource.of(operands.k),), (values,), kv_scales),
        operands.scale,
        tile_map,
        tiling,
        scheduler,
        outputs=results + split_kv.workspace_types(scheduler, tiling, dim),
        extra=(tile_scales,),
        counters=scheduler.num_split_blocks * tiling.consumers,
        direction=direction,
    )[: len(results)]
    return Residuals(in_layout(out), lse.swapaxes(1, 2)[:, :rows], *map(in_layout, error))


def forward(
    operands: Operands, make_tile_maps: TileSource, sizes: CallSizes, *, for_backward: bool
) -> Residuals:
    """With `for_backward` it also returns O - round(O), so that delta comes from the unrounded O."""
    tiling = forward_tiling(sizes)
    pack = packed_heads(sizes, tiling)
    tile_map = join_keys(make_tile_maps(tiling.block_q // pack, tiling.block_kv))
    tile_map = pack_gqa.pack_tiles(tile_map, pack, tiling.block_q)
    scales = operands.quant_scales and operands.quant_scales._replace(
        q=pack_gqa.pack(operands.quant_scales.q[..., None], pack)[..., 0]
    )
    residuals = _launch(
        operands._replace(q=pack_gqa.pack(operands.q, pack), quant_scales=scales),
        tile_map,
        tiling,
        sizes,
        pack > 1,
        for_backward,
    )
    return jax.tree.map(lambda x: pack_gqa.unpack(x, pack), residuals)
