"""The dynamic persistent tile scheduler: which work tile each value of the atomic counter stands for.

Heads go in groups whose streamed arrays fit in L2, and each group's longest tile lists go first, as in
FlashAttention-3. Short documents go in the order of their rows instead, since only neighbours share tiles.
In the backward, a "head" here is a set of query heads that share a kv head.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from pallas_kernels.bits import namespace
from pallas_kernels.operands import Index
from pallas_kernels.tables import EMPTY, TileMap, count_tiles

_L2_BUDGET = 24 << 20  # CTAs that run together may share this many bytes of the 50 MB of L2.
_HEADS_BY_ROWS = 16  # With more, too few CTAs would share each tile of a long document.
_MAX_SPLITS = 32
_MIN_STEPS_PER_SPLIT = 4
_COMBINE_COST = 0.7  # Reading one split back takes as long as this many steps.
_MAX_HEAD_SET_BYTES = 1 << 30  # This bounds the partial sums, so that speed never costs much memory.
# The last L2 group has at least this many waves. With 2 the SMs finish more evenly, but lose more in L2.
_TAIL_WAVES = 1.4


class WorkCoord(NamedTuple):
    """Where a work tile is.

    Attributes:
        rank: its block's place in the order of `KernelTables`.
        split: which split of that list it takes.
        workspace_index: its block's number among the blocks that are split, or negative if it is not split.
    """

    sample: Index
    head: Index
    rank: Index
    split: Index
    workspace_index: Index


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """The order of one kernel's work tiles.

    Attributes:
        sms: how many the card has. Each runs one CTA.
        blocks: the query blocks (or key blocks) in each head.
        l2_heads: the heads in an L2 group, which run together. Heads are counted over the whole batch.
        num_split_blocks: how many blocks, at the end of the order, have their lists split.
        splits: into how many splits each of those goes.
        tail_l2_heads: the heads in the last L2 group, if they are more than `l2_heads`.
    """

    sms: int
    batch: int
    heads: int
    blocks: int
    l2_heads: int
    num_split_blocks: int = 0
    splits: int = 1
    tail_l2_heads: int = 0

    @classmethod
    def of(cls, sms: int, batch: int, heads: int, blocks: int, streamed_bytes: int) -> "TileScheduler":
        """Makes a scheduler with no splits. `streamed_bytes` is each head's share of what mainloops load."""
        return cls(sms, batch, heads, blocks, _largest_divisor(batch * heads, _L2_BUDGET // streamed_bytes))

    @property
    def total_blocks(self) -> int:
        return self.batch * self.heads * self.blocks

    @property
    def work_tiles(self) -> int:
        return self.total_blocks + self.num_split_blocks * (self.splits - 1)

    @property
    def ctas(self) -> int:
        return min(self.work_tiles, self.sms)

    def by_rows(self) -> "TileScheduler":
        """Groups the heads for blocks that go by their rows. A row's heads are adjacent in memory."""
        return dataclasses.replace(self, l2_heads=_largest_divisor(self.heads, _HEADS_BY_ROWS))

    def with_balanced_tail(self) -> "TileScheduler":
        """Joins the last L2 groups, so that a long list does not start when little else is left."""
        groups = count_tiles(int(_TAIL_WAVES * self.sms), self.l2_heads * self.blocks)
        return dataclasses.replace(self, tail_l2_heads=min(groups * self.l2_heads, self.batch * self.heads))

    def with_last_wave_split(self, steps: int, split_cost: float) -> "TileScheduler":
        """Splits the blocks of the last, partial wave, which would leave SMs idle."""
        return self._with_splits(self.total_blocks % self.sms, steps, split_cost)

    def with_splits_if_few(self, steps: int, split_cost: float) -> "TileScheduler":
        """Splits every block if they are few. With more, the idle tail is short and splits cost memory."""
        is_few = self.total_blocks < 4 * self.sms
        return self._with_splits(self.total_blocks, steps, split_cost) if is_few else self

    def _with_splits(self, last: int, steps: int, split_cost: float) -> "TileScheduler":
        """Splits the `last` blocks, of up to `steps` steps, into the number of splits that finishes soonest.

        Starting and storing a split takes as long as `split_cost` steps.
        """

        def duration(splits: int) -> float:
            waves = count_tiles(last * splits, self.sms)
            unsplit = (self.total_blocks - last) / self.sms * steps
            return unsplit + waves * (steps / splits + split_cost) + (splits > 1) * splits * _COMBINE_COST

        splits = min(range(1, min(max(steps // _MIN_STEPS_PER_SPLIT, 1), _MAX_SPLITS) + 1), key=duration)
        worthwhile = duration(splits) < 0.99 * duration(1)
        return dataclasses.replace(self, num_split_blocks=last, splits=splits) if worthwhile else self

    def coord(self, work_index: Index) -> WorkCoord:
        block, split, unsplit = work_index, jnp.int32(0), self.total_blocks - self.num_split_blocks
        if self.num_split_blocks:  # Splits with the same number read the same tiles, so they run together.
            split, rest = _divmod(jnp.maximum(work_index - unsplit, 0), self.num_split_blocks)
            block = jnp.minimum(work_index, unsplit) + rest
        group, rest = _divmod(block, self.l2_heads * self.blocks)
        rank, head_in_group = _divmod(rest, self.l2_heads)
        head = group * self.l2_heads + head_in_group
        if self.tail_l2_heads > self.l2_heads:
            before_tail = self.batch * self.heads - self.tail_l2_heads
            in_tail = head >= before_tail
            tail_rank, head_in_group = _divmod(block - before_tail * self.blocks, self.tail_l2_heads)
            head = jnp.where(in_tail, before_tail + head_in_group, head)
            rank = jnp.where(in_tail, tail_rank, rank)
        return WorkCoord(*_divmod(head, self.heads), rank, split, block - unsplit)

    def step_range(
        self, coord: WorkCoord, steps: Index, head_in_set: Index | int = 0
    ) -> tuple[Index, Index, Index]:
        """Returns a work tile's first step and end step in a list, and how many splits have any steps of it.

        Under GQA a work tile of the backward has a list for each head in its set. A short list uses only some
        of the splits, so the first split rotates with `head_in_set`, which spreads the work evenly.
        """
        if not self.num_split_blocks:
            return jnp.int32(0), steps, jnp.int32(1)
        # A mask may leave a block far fewer steps than its shape allows.
        is_unsplit = coord.workspace_index < 0
        splits = jnp.where(is_unsplit, 1, jnp.clip(lax.div(steps, _MIN_STEPS_PER_SPLIT), 1, self.splits))
        _, first_split = _divmod(head_in_set * splits, self.splits)
        _, split = _divmod(coord.split + self.splits - first_split, self.splits)
        first, end = (lax.div(steps * jnp.minimum(split + i, splits), splits) for i in range(2))
        return first, end, splits


def gqa_head_sets(
    group_size: int, tile_map: TileMap, step_bytes: int, partial_sum_bytes: int
) -> tuple[int, bool | Bool[Array, ""]]:
    """Says into how many sets the backward may divide the query heads of one kv head, and whether it should.

    CTAs with uneven lists drift apart from one query head to the next, and then share their loads only if all
    those heads fit in L2. On an H100, sets that fit make causal attention 1.1 to 1.45 times as fast. They do
    not pay if the lists are even (their mean is over 75% of the longest). Each set has its own work tiles,
    and needs `partial_sum_bytes` for its own dk and dv. A traced table does not show its lengths, so its sets
    are sized for the longest list there could be, and are used if it has one of half that length.
    """
    xp = namespace(tile_map.mask_index)
    if xp is not np and tile_map.mask_index.shape[1] > 1:  # Such lists come from top-k, and are short.
        return 1, False
    steps = (tile_map.mask_index != EMPTY).sum(3, dtype=xp.int32).astype(xp.float32)
    longest = steps.max()
    planned = max(int(longest), 1) if xp is np else tile_map.mask_index.shape[3]
    sets = group_size // _largest_divisor(group_size, _L2_BUDGET // (planned * step_bytes))
    if sets == 1 or sets * partial_sum_bytes > _MAX_HEAD_SET_BYTES:
        return 1, False
    return sets, (steps.sum() < 0.75 * longest * (steps > 0).sum(dtype=xp.float32)) & (2 * longest >= planned)


def _largest_divisor(number: int, limit: int) -> int:
    """Returns the largest divisor of `number` that is at most `limit`, or 1 for a limit of 0."""
    return next(n for n in range(min(max(limit, 1), number), 0, -1) if number % n == 0)


def _divmod(number: Index, by: int) -> tuple[Index, Index]:
    quotient = lax.div(number.astype(jnp.uint32), jnp.uint32(by)).astype(jnp.int32)
    return quotient, number - quotient * by
