"""The order in which the Hopper kernels take their work."""

import heapq
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.hopper.order import CORES, Order, head_groups
from rtcwm_jax import masks, run_mask
from rtcwm_jax.masks.base import tile_map


def places(order):
    fields = np.broadcast_arrays(*order.place(jnp.arange(order.tickets)))
    return list(zip(*(field.tolist() for field in fields[:4]), strict=True))


@pytest.mark.parametrize("streamed_bytes", [1, 8 << 20, 100 << 20])
@pytest.mark.parametrize("shape", [(1, 4, 94), (4, 8, 32), (3, 5, 1), (2, 3, 300), (7, 9, 11)])
def test_tickets_cover_each_part_of_each_row_once(shape, streamed_bytes):
    whole = Order.of(*shape, streamed_bytes).ending_evenly()
    for order in (whole, whole.splitting_the_last(400, 3), whole.splitting_all(400, 8)):
        found = places(order)
        assert len(set(found)) == order.tickets
        assert {place[:3] for place in found} == set(itertools.product(*map(range, shape)))
        assert sum(place[3] > 0 for place in found) == order.split * (order.parts - 1)


@pytest.mark.parametrize("shape", [(1, 4, 94), (1, 8, 64), (1, 4, 64)])
def test_causal_rows_in_few_heads_keep_the_cores_busy_to_the_end(shape):
    ends = [0] * CORES
    for _, _, rank, _ in places(Order.of(*shape, 100 << 20).ending_evenly()):
        heapq.heapreplace(ends, ends[0] + shape[2] - rank)
    assert max(ends) < 1.12 * np.mean(ends)  # head by head it is 1.24 to 1.51


@pytest.mark.parametrize(
    ("mask", "groups"),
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
def test_only_long_uneven_lists_put_heads_in_groups(mask, groups):
    assert head_groups(8, tile_map(mask, 80, 128).transposed(), 80 * 1024, sum_bytes=1 << 20) == groups
