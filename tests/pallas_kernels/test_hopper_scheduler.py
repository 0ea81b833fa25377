"""The order in which the Hopper kernels' tile scheduler hands out work tiles."""

import dataclasses
import heapq
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.hopper.scheduler import TileScheduler, gqa_head_sets
from rtcwm_jax import masks, run_mask
from rtcwm_jax.masks.base import tile_map

SMS = 132


def coords(scheduler):
    fields = np.broadcast_arrays(*scheduler.coord(jnp.arange(scheduler.work_tiles)))
    return list(zip(*(field.tolist() for field in fields[:4]), strict=True))


@pytest.mark.parametrize("streamed_bytes", [1, 8 << 20, 100 << 20])
@pytest.mark.parametrize("shape", [(1, 4, 94), (4, 8, 32), (3, 5, 1), (2, 3, 300), (7, 9, 11)])
def test_work_tiles_cover_each_split_of_each_block_once(shape, streamed_bytes):
    whole = TileScheduler.of(SMS, *shape, streamed_bytes).with_balanced_tail()
    by_rows = TileScheduler.of(SMS, *shape, streamed_bytes).by_rows()
    for scheduler in (whole, by_rows, whole.with_last_wave_split(400, 3), whole.with_splits_if_few(400, 8)):
        found = coords(scheduler)
        assert len(set(found)) == scheduler.work_tiles
        assert {coord[:3] for coord in found} == set(itertools.product(*map(range, shape)))
        assert sum(coord[3] > 0 for coord in found) == scheduler.num_split_blocks * (scheduler.splits - 1)


@pytest.mark.parametrize("shape", [(1, 4, 94), (1, 8, 64), (1, 4, 64)])
def test_causal_blocks_in_few_heads_keep_the_sms_busy_to_the_end(shape):
    ends = [0] * SMS
    for _, _, rank, _ in coords(TileScheduler.of(SMS, *shape, 100 << 20).with_balanced_tail()):
        heapq.heapreplace(ends, ends[0] + shape[2] - rank)
    assert max(ends) < 1.12 * np.mean(ends)  # Head by head it is 1.24 to 1.51.


@pytest.mark.parametrize(
    ("mask", "splits"),
    [
        (masks.causal(2048), 1),
        (masks.causal(4096), 2),
        (masks.causal(12000), 4),
        (masks.causal(32768), 8),
        (masks.block_causal(frame_rows=1000, chunks=[12]), 1),
        (run_mask([8192], [[True, False]], kv_lengths=[8000, 5000]), 1),
        (masks.documents([1000, 100, 100, 100] * 20), 1),
    ],
)
def test_only_long_uneven_lists_split_the_query_heads(mask, splits):
    table = tile_map(mask, 80, 128).transposed()
    for mask_index in (table.mask_index, jnp.asarray(table.mask_index)):  # The second is as if traced.
        sets, pay = gqa_head_sets(8, dataclasses.replace(table, mask_index=mask_index), 80 * 1024, 1 << 20)
        assert (sets if pay else 1) == splits
