"""Tile sizes, stages and other options of each kernel, by rules over the call's shape.

The gains and losses in the comments were measured on an H200, unless they name an H100.
"""

import dataclasses
import math
from typing import NamedTuple

import jax

from pallas_kernels.tables import count_tiles

WGMMA_M = 64  # Each consumer warpgroup holds this many rows of a matmul's result.
# Only this jax gets backward steps of 80 queries. On 0.12, ptxas runs out of registers for them and
# serialises the wgmmas.
_TUNED_JAX = (0, 11)


class CallSizes(NamedTuple):
    """What the rules know of a call.

    Attributes:
        q_rows, kv_rows: the sequence lengths. `kv_rows` counts all the key arrays.
        mask_block_shape: the (queries, keys) in a block, if the mask keeps scattered blocks.
        sms: how many the card has.
        documents: how many are packed into the sequence at most, or 1 if that is not known.
    """

    q_rows: int
    kv_rows: int
    heads: int
    kv_heads: int
    dim: int
    mask_per_head: bool
    mask_block_shape: tuple[int, int] | None
    sms: int
    has_soft_cap: bool = False  # Its slope takes registers in the derivatives.
    is_8_bit: bool = False
    documents: int = 1

    @property
    def has_scattered_blocks(self) -> bool:
        """Whether the mask keeps scattered blocks, with which tiles should line up."""
        return self.mask_block_shape is not None

    @property
    def has_short_documents(self) -> bool:
        """Whether lists are likely to be short, and to share their tiles only with their neighbours."""
        return self.documents >= 4 and self.kv_rows <= 2048 * self.documents


@dataclasses.dataclass(frozen=True)
class QStationaryTiling:
    """The options of the forward, tangent and dq kernels.

    Attributes:
        consumers: the consumer warpgroups, each of which has 64 queries.
        block_kv: the keys in a tile of the mask's table.
        tiles_per_step: how many such tiles, from anywhere in the sequence, are gathered into one matmul.
        kv_stages: K and V have this many each. With Q's, they must fit in 227 KiB of shared memory.
        q_stages: with 2, the next Q arrives while the previous output is being stored.
        overlap: in the forward, a step's softmax runs under the same warpgroup's previous P V.
        q_in_registers: in the forward, no step reads Q from shared memory.
        computes_past_end: a consumer whose rows are all past the last query computes on zeros anyway.
        prefetches_work: the next work tile is looked up, and its Q brought into L2, before a stage is empty.
        producer_registers: for each thread. 24 leaves 240 for each of two consumers, and 40 leaves 232.
    """

    consumers: int
    block_kv: int
    tiles_per_step: int = 1
    q_stages: int = 2
    kv_stages: int = 2
    overlap: bool = False
    q_in_registers: bool = False
    computes_past_end: bool = False
    prefetches_work: bool = False
    producer_registers: int = 40

    @property
    def block_q(self) -> int:
        return self.consumers * WGMMA_M

    @property
    def keys_per_step(self) -> int:
        return self.block_kv * self.tiles_per_step


@dataclasses.dataclass(frozen=True)
class KvStationaryTiling:
    """The options of the dk and dv kernel.

    Attributes:
        block_kv: with 128, each of the two consumers takes half of the keys, and with 64 half of the queries.
        block_q: the queries in a step. It must be a multiple of 16, of 32 with a fused dq at head dim 64, and
            of 64 if the consumers halve them.
        fuses_dq: this kernel also adds up dq. Otherwise dq has a kernel of its own.
    """

    block_kv: int
    block_q: int
    fuses_dq: bool

    @property
    def halves_queries(self) -> bool:
        return self.block_kv == WGMMA_M


def forward_tiling(sizes: CallSizes) -> QStationaryTiling:
    # In 8 bits a step's latency is the limit. A third consumer gains 8%, and overlap nothing.
    if sizes.is_8_bit:
        if sizes.has_scattered_blocks or sizes.q_rows <= 256:
            block_kv = 64 if sizes.has_scattered_blocks else 128
            return QStationaryTiling(2, block_kv, 128 // block_kv, kv_stages=3, q_in_registers=True)
        return QStationaryTiling(3, 128, q_stages=1, producer_registers=32)
    # With few keys most of the time goes to prologues and epilogues. Prefetching the next work tile gains up
    # to 6% there on an H100, but takes uniform registers that a long mainloop needs.
    few_keys = sizes.kv_rows <= 1024
    # A third consumer hides more of that time, 8% at 512 keys. It leaves no registers for overlap or for Q.
    if few_keys and sizes.q_rows >= 4 * sizes.kv_rows and not sizes.has_scattered_blocks:
        # The keys go into equal steps, rounded up to 16. That gains 4% at 77 keys and 11% at 257, on an H100.
        keys_per_step = 16 * count_tiles(sizes.kv_rows, 16 * count_tiles(sizes.kv_rows, 128))
        return QStationaryTiling(3, max(keys_per_step, 64), prefetches_work=True, producer_registers=32)
    # At head dim 64 the softmax weighs twice as much, and three consumers have the registers to overlap it:
    # 8% to 14% on an H100. With few queries or short causal sequences, 192 queries waste what the overlap
    # gains.
    if sizes.dim == 64 and sizes.q_rows > 256 and not few_keys and not sizes.has_scattered_blocks:
        # Four stages gain 9% at 2048 causal tokens and 3% at 4096, but lose 2% at 18,000 unmasked ones.
        kv_stages = 4 if sizes.kv_rows <= 4096 else 2
        return QStationaryTiling(3, 128, kv_stages=kv_stages, overlap=True, producer_registers=32)
    # Steps of 160 or 192 keys leave no registers for Q, and are 3% to 8% slower.
    block_kv = 64 if sizes.has_scattered_blocks else 128
    # If a consumer with no queries skips, its CTA runs ahead and stops sharing K and V in L2, which costs 2%
    # at 5040 queries x 36,215 keys. So it computes on zeros, unless that would be a large share of the work.
    computes_past_end = sizes.q_rows > 2048
    # At head dim 64 steps are short, and four stages hide more of the loads' latency. On an H100 they gain
    # 11% at 256 queries, and 4% for short causal sequences or a block-sparse mask. At 128 a third gains
    # nothing.
    kv_stages = 4 if sizes.dim == 64 else 2
    return QStationaryTiling(
        2,
        block_kv,
        128 // block_kv,
        kv_stages=kv_stages,
        overlap=True,
        q_in_registers=True,
        computes_past_end=computes_past_end,
        prefetches_work=few_keys or sizes.has_short_documents,
    )


def packed_heads(sizes: CallSizes, tiling: QStationaryTiling) -> int:
    """Says how many query heads of one kv head `pack_gqa` puts in one tile."""
    heads = 1 if sizes.mask_per_head else sizes.heads // sizes.kv_heads
    if sizes.q_rows * heads > tiling.block_q:  # Each tile must then start at a query's first head.
        heads = math.gcd(heads, tiling.block_q)
    unpacked, packed = (count_tiles(sizes.q_rows * n, tiling.block_q) for n in (1, heads))
    # Packing copies q and the output, which pays only if it saves a good share of the tiles.
    return heads if packed <= 0.8 * unpacked * heads else 1


def dq_tiling(sizes: CallSizes) -> QStationaryTiling:
    block_kv = 64 if sizes.has_scattered_blocks else 128
    # At head dim 128, shared memory has room for only one stage of Q and dO.
    return QStationaryTiling(2, block_kv, tiles_per_step=128 // block_kv, q_stages=128 // sizes.dim)


def tangent_tiling(sizes: CallSizes) -> QStationaryTiling:
    # S, dS, O and dO fill the registers at 80 keys. With 64 it is 6% slower.
    block_kv = 64 if sizes.has_scattered_blocks or sizes.has_soft_cap else 80
    return QStationaryTiling(2, block_kv, q_stages=128 // sizes.dim, producer_registers=24)


def backward_tiling(sizes: CallSizes, reproducible: bool) -> KvStationaryTiling:
    # With mask blocks of 64 keys, a block of 128 visits the union of two lists: 1.7 times the work at 30%
    # density. Blocks of 64 would double dq's atomic adds, so dq then gets its own kernel.
    if sizes.mask_block_shape and sizes.mask_block_shape[1] % 128:
        return KvStationaryTiling(64, 128, fuses_dq=False)
    # Shared memory's bandwidth is the limit, and K and V are read once a step, so steps are as long as the
    # registers allow. But 80 queries straddle a mask's blocks and diagonal, which costs short sequences more.
    is_short = sizes.q_rows <= 2048 or sizes.has_short_documents
    use_80 = jax.__version_info__[:2] == _TUNED_JAX and not sizes.has_scattered_blocks and not is_short
    block_q = 64 if sizes.has_soft_cap else 128 if sizes.dim == 64 else 80 if use_80 else 64
    return KvStationaryTiling(128, block_q, fuses_dq=not reproducible)
