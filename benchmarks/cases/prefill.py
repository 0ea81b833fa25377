"""A language model's prefill: shared kv heads, with causality and four lengths in one boolean mask."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import rtcwm_jax as rj
from benchmarks import libraries
from benchmarks.harness import Case, from_peer
from benchmarks.oracle import Visibility
from benchmarks.race import Race, random_arrays
from benchmarks.sizes import Sizes


def padded_batch(sizes: Sizes, peers: bool) -> Case:
    rows, heads, kv_heads = sizes.prefill_rows, sizes.prefill_heads, sizes.prefill_kv_heads
    lengths = [rows * quarters // 4 for quarters in (4, 3, 2, 1)]
    row = np.arange(rows, dtype=np.int32)
    allowed = np.stack([np.tri(rows, dtype=bool) & (row < length) for length in lengths])
    mask = jnp.asarray(allowed[:, None])
    arrays = random_arrays(len(lengths), rows, rows, heads, kv_heads, sizes.dim)
    race = Race(arrays, [[Visibility(row, row, each)] for each in allowed])
    race.add("rtcwm_jax", "ours", race.in_jax(mask, rj.compat.attn_prefill))
    if peers:
        flex = from_peer("flex_peer", lambda flex: flex.programs(flex.array_mask(mask), arrays))
        race.add("FlexAttention, mask built in the call", "peer", flex)
        cudnn = libraries.cudnn()
        race.add(
            cudnn.name(), "peer", cudnn.both_passes(partial(cudnn.attend, mask=cudnn.adopt(mask)), arrays)
        )
    shape = (
        f"{len(lengths)} x {rows} rows, {heads}:{kv_heads} heads x {sizes.dim}, causal, "
        f"lengths {'/'.join(map(str, lengths))} as one 4-D boolean mask"
    )
    return race.case("Masked prefill", shape)
