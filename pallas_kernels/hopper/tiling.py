"""How each pass cuts a call into work. Every choice follows from the call's sizes. Times are an H200's."""

import dataclasses
import math
from typing import NamedTuple

import jax

from pallas_kernels.tables import count_tiles

WARPGROUP_ROWS = 64  # rows of a product that one warpgroup holds
# A backward step of 80 queries leaves no register spare. With the code that jax 0.12 writes, ptxas gives up
# and runs its products one at a time.
_TUNED_JAX = (0, 11)


class Sizes(NamedTuple):
    q_rows: int
    kv_rows: int  # of all the key arrays
    heads: int
    kv_heads: int
    dim: int
    mask_per_head: bool
    blocks: tuple[int, int] | None  # the (queries, keys) of the scattered blocks that the mask keeps

    @property
    def selective(self) -> bool:
        """Tiles that straddle the mask's blocks would add work."""
        return self.blocks is not None


@dataclasses.dataclass(frozen=True)
class QueryTiling:
    """For the passes in which a block keeps a tile of queries, and keys stream past it."""

    warpgroups: int  # that compute, each with 64 queries
    block_kv: int  # keys in a tile of the table
    per_step: int = 1  # tiles, from anywhere, that are gathered into one product
    query_stages: int = 2  # with 2, the next queries arrive while the last ones' output leaves
    key_stages: int = 2
    overlap: bool = False  # a step's softmax runs under the same warpgroup's earlier product
    holds_queries: bool = False  # in registers, so that no step reads them from shared memory
    keeps_pace: bool = False  # a warpgroup past the last query works on zeros, and does not stand by
    draws_early: bool = False  # the next job is looked up, and its queries reach L2, before a stage is free
    loader_registers: int = 40  # a thread; 24 leaves 240 for the others, and 40 leaves 232

    @property
    def block_q(self) -> int:
        return self.warpgroups * WARPGROUP_ROWS

    @property
    def step_keys(self) -> int:
        return self.block_kv * self.per_step


@dataclasses.dataclass(frozen=True)
class KeyTiling:
    """For the backward pass, in which a block keeps a tile of keys, and queries stream past it."""

    block_kv: int  # of 128, each of the two warpgroups takes half; of 64, each takes half of the queries
    block_q: int
    adds_dq: bool  # or else dq has a pass of its own

    @property
    def splits_queries(self) -> bool:
        return self.block_kv == WARPGROUP_ROWS


def forward_tiling(sizes: Sizes) -> QueryTiling:
    # With few keys most of the time goes to starting and ending a tile. Drawing early gains up to 6% there,
    # on an H100, but takes uniform registers that a long row's loop needs.
    few_keys = sizes.kv_rows <= 1024
    # A third warpgroup covers more of that time: 8% at 512 keys. It cannot overlap or hold its queries.
    if few_keys and sizes.q_rows >= 4 * sizes.kv_rows and not sizes.selective:
        # Steps no longer than the keys need gain 4% at 77 keys and 11% at 257, on an H100.
        step_keys = 16 * count_tiles(sizes.kv_rows, 16 * count_tiles(sizes.kv_rows, 128))
        return QueryTiling(3, max(step_keys, 64), draws_early=True, loader_registers=32)
    # At head dim 64 the softmax weighs twice as much, and three warpgroups have the registers to overlap it:
    # 8% to 14% faster on an H100. With few queries or short causal rows, the larger tile wastes as much.
    if sizes.dim == 64 and sizes.q_rows > 256 and not few_keys and not sizes.selective:
        # Four stages gain 9% at 2048 causal rows and 3% at 4096, but lose 2% at 18,000 unmasked ones.
        key_stages = 4 if sizes.kv_rows <= 4096 else 2
        return QueryTiling(3, 128, key_stages=key_stages, overlap=True, loader_registers=32)
    # Steps of 160 or 192 keys leave no registers for the queries, and are 3% to 8% slower.
    block_kv = 64 if sizes.selective else 128
    # Blocks that stay in step share their keys in L2, and one with a warpgroup less runs ahead, which costs
    # the streaming step 2%. With few queries, the work on zeros would be too large a share.
    keeps_pace = sizes.q_rows > 2048
    # At head dim 64 steps are short, and four stages hide more of the keys' way from memory. On an H100 they
    # gain 11% at 256 queries, and 4% for short causal rows or a selection. At 128 a third gains nothing.
    key_stages = 4 if sizes.dim == 64 else 2
    return QueryTiling(
        2,
        block_kv,
        128 // block_kv,
        key_stages=key_stages,
        overlap=True,
        holds_queries=True,
        keeps_pace=keeps_pace,
        draws_early=few_keys,
    )


def packed_heads(sizes: Sizes, tiling: QueryTiling) -> int:
    """How many query heads of one kv head share a tile."""
    heads = 1 if sizes.mask_per_head else sizes.heads // sizes.kv_heads
    if sizes.q_rows * heads > tiling.block_q:  # then each tile must start at a query's first head
        heads = math.gcd(heads, tiling.block_q)
    apart, packed = (count_tiles(sizes.q_rows * n, tiling.block_q) for n in (1, heads))
    # Packing copies q and the output, which pays only if it saves a good share of the tiles.
    return heads if packed <= 0.8 * apart * heads else 1


def dq_tiling(sizes: Sizes) -> QueryTiling:
    block_kv = 64 if sizes.selective else 128
    # At head dim 128, shared memory has room for only one tile of q and dout.
    return QueryTiling(2, block_kv, per_step=128 // block_kv, query_stages=128 // sizes.dim)


def tangent_tiling(sizes: Sizes) -> QueryTiling:
    # Two arrays of scores and two of sums fill the registers at 80 keys. With 64 it is 6% slower.
    block_kv = 64 if sizes.selective else 80
    return QueryTiling(2, block_kv, query_stages=128 // sizes.dim, loader_registers=24)


def backward_tiling(sizes: Sizes, reproducible: bool) -> KeyTiling:
    # 128 keys would visit the queries of either half: 1.7 times the work if 30% of the blocks are kept.
    # With 64, each product would add twice as much to dq's sum, which is costly, so dq has its own pass.
    if sizes.blocks and sizes.blocks[1] % 128:
        return KeyTiling(64, 128, adds_dq=False)
    # Shared memory's bandwidth is the limit, and K and V are read once a step, so steps are as long as the
    # registers allow. But 80 queries straddle a mask's blocks and diagonal, which costs short rows more.
    fits_80 = jax.__version_info__[:2] == _TUNED_JAX and not sizes.selective and sizes.q_rows > 2048
    block_q = 128 if sizes.dim == 64 else 80 if fits_80 else 64
    return KeyTiling(128, block_q, adds_dq=not reproducible)
