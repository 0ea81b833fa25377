"""Block-sparse attention over tiles drawn at random for each head, with the tables built in every call."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import rtcwm_jax as rj
from benchmarks.harness import Case, Comparison, Contender
from benchmarks.jax_programs import JaxProgram, attention_flops, normal, oracle_check, with_backward
from benchmarks.records import FORWARD, TRAINING
from benchmarks.sizes import Sizes
from rtcwm_jax.demo.oracle import Visibility

BLOCK_Q, BLOCK_KV = 128, 64
HEADLINE_DENSITY = 0.3
OTHER_DENSITIES = (0.05, 0.15, 0.5, 0.75, 1.0)


def random_tiles(sizes: Sizes, peers: bool) -> Case:
    rows, heads = sizes.self_forcing_blocks * sizes.self_forcing_block_rows, sizes.self_forcing_heads
    arrays = [normal(seed, (1, rows, heads, sizes.dim)) for seed in range(4)]
    if peers:
        from benchmarks import flex_peer
        from benchmarks.torch_programs import unmasked_cudnn

        *flex_inputs, flex_dout = flex_peer.heads_first(arrays)
        dense_forward, dense_training = unmasked_cudnn("torch cuDNN, every tile", arrays)

    comparisons: list[Comparison] = []
    first = None
    for density in (HEADLINE_DENSITY, *OTHER_DENSITIES):
        selection, seen = _draw(rows, heads, density)
        pairs = sum(visibility.pairs() for visibility in seen)
        check = oracle_check(*arrays, visibility=lambda _sample, head, seen=seen: seen[head])

        ours = JaxProgram(rj.attention, *arrays[:3], selection, same_as=first)
        first = first or ours
        forward = [Contender("rtcwm_jax", "ours", ours, check)]
        if peers:
            flex = flex_peer.selection_program(selection, flex_inputs)
            forward.append(Contender("torch FlexAttention", "peer", flex, check))
        flops = attention_flops(pairs, sizes.dim, backward=False)
        if density != HEADLINE_DENSITY:
            comparisons.append(
                Comparison(f"{density:.0%} of tiles", forward, flops, rounds=3, density=density)
            )
            continue

        step = JaxProgram(with_backward(rj.attention), *arrays, selection)
        training = [Contender("rtcwm_jax", "ours", step, check)]
        if peers:
            forward.append(dense_forward)
            training.append(dense_training)
        if peers and flex_peer.HAS_BACKWARD:
            flex = flex_peer.selection_program(selection, flex_inputs, flex_dout)
            training.append(Contender("torch FlexAttention", "peer", flex, check))
        comparisons.append(Comparison(FORWARD, forward, flops, density=density))
        comparisons.append(Comparison(TRAINING, training, attention_flops(pairs, sizes.dim, backward=True)))
    shape = f"{rows} rows, {heads} heads x {sizes.dim}, {BLOCK_Q}x{BLOCK_KV} tiles, tables built in each call"
    return Case(f"Selection of {HEADLINE_DENSITY:.0%} of tiles", shape, comparisons)


def _draw(rows: int, heads: int, density: float) -> tuple[Any, list[Visibility]]:
    query_tile, key_tile = (np.arange(rows, dtype=np.int32) // block for block in (BLOCK_Q, BLOCK_KV))
    keep = np.random.default_rng(0).random((heads, query_tile[-1] + 1, key_tile[-1] + 1)) < density
    selection = rj.BlockSelection(jnp.asarray(keep[None]), BLOCK_Q, BLOCK_KV, rows, rows)
    return selection, [Visibility(query_tile, key_tile, tiles) for tiles in keep]
