"""The order in which the card takes a pass's work, and how it is split so that no core idles.

An *item* is one row of tiles of one head: a list of steps. A *ticket* numbers an item, or a part of one.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.operands import Index
from pallas_kernels.tables import EMPTY, TileMap, count_tiles

# An H100 SXM's or H200's. It is not read from the card, so that every Hopper gives the same bits.
CORES = 132
_SHARED_BYTES = 24 << 20  # what blocks that run together may share in the 50 MB of L2
_MAX_PARTS = 32
_MAX_GROUP_BYTES = 1 << 30  # for all the groups' sums, so that speed never costs a step much memory
_MERGE_COST = 0.7  # in steps, for reading one part back
_SHORTEST_PART = 4  # steps
# Rows for each core in the last bundle. With 2 the cores end more evenly, but lose more than that in L2.
_LAST_ROUNDS = 1.4


class Place(NamedTuple):
    sample: Index
    head: Index
    rank: Index  # among the head's rows, the longest first
    part: Index
    split_item: Index  # its number among the items that are split; negative if it is whole


@dataclasses.dataclass(frozen=True)
class Order:
    """Heads go in bundles that fit in L2, and each bundle's longest rows first, as in FlashAttention-3."""

    batch: int
    heads: int
    rows: int
    bundle: int
    split: int = 0  # the last items, which are taken in parts
    parts: int = 1
    last_bundle: int = 0  # its heads, if they are more than the others'

    @classmethod
    def of(cls, batch: int, heads: int, rows: int, streamed_bytes: int) -> "Order":
        """`streamed_bytes` is what each head adds to the arrays that stream past the blocks."""
        return cls(batch, heads, rows, _largest_divisor(batch * heads, _SHARED_BYTES // streamed_bytes))

    @property
    def items(self) -> int:
        return self.batch * self.heads * self.rows

    @property
    def tickets(self) -> int:
        return self.items + self.split * (self.parts - 1)

    @property
    def blocks(self) -> int:
        """For a pass whose blocks stay, and draw one ticket after another."""
        return min(self.tickets, CORES)

    def ending_evenly(self) -> "Order":
        """Joins the last bundles, so that a long row does not start when little else is left."""
        bundles = count_tiles(int(_LAST_ROUNDS * CORES), self.bundle * self.rows)
        return dataclasses.replace(self, last_bundle=min(bundles * self.bundle, self.batch * self.heads))

    def splitting_the_last(self, steps: int, part_cost: float) -> "Order":
        """Splits the items that would leave cores idle at the end."""
        return self._splitting(self.items % CORES, steps, part_cost)

    def splitting_all(self, steps: int, part_cost: float) -> "Order":
        """Splits every item if they are few. With more, the idle end is short, and parts take much memory."""
        return self._splitting(self.items, steps, part_cost) if self.items < 4 * CORES else self

    def _splitting(self, last: int, steps: int, part_cost: float) -> "Order":
        """With the `last` items, of up to `steps` steps, in the number of parts that ends soonest.

        Starting and storing a part takes as long as `part_cost` steps.
        """

        def duration(parts: int) -> float:
            rounds = count_tiles(last * parts, CORES)
            whole = (self.items - last) / CORES * steps
            return whole + rounds * (steps / parts + part_cost) + (parts > 1) * parts * _MERGE_COST

        parts = min(range(1, min(max(steps // _SHORTEST_PART, 1), _MAX_PARTS) + 1), key=duration)
        worthwhile = duration(parts) < 0.99 * duration(1)
        return dataclasses.replace(self, split=last, parts=parts) if worthwhile else self

    def place(self, ticket: Index) -> Place:
        item, part, whole = ticket, jnp.int32(0), self.items - self.split
        if self.split:  # parts that read the same tiles run together
            part, rest = _divide(jnp.maximum(ticket - whole, 0), self.split)
            item = jnp.minimum(ticket, whole) + rest
        bundle, rest = _divide(item, self.bundle * self.rows)
        rank, member = _divide(rest, self.bundle)
        head = bundle * self.bundle + member
        if self.last_bundle > self.bundle:
            earlier = self.batch * self.heads - self.last_bundle
            last = head >= earlier
            last_rank, member = _divide(item - earlier * self.rows, self.last_bundle)
            head, rank = jnp.where(last, earlier + member, head), jnp.where(last, last_rank, rank)
        return Place(*_divide(head, self.heads), rank, part, item - whole)

    def share(self, place: Place, steps: Index, earlier: Index | int = 0) -> tuple[Index, Index, Index]:
        """The (first, end) of a ticket's steps in a list, and how many parts of its item have any.

        An item may have several lists. One that follows `earlier` others starts where they would end.
        """
        if not self.split:
            return jnp.int32(0), steps, jnp.int32(1)
        # A mask may leave an item far fewer steps than its shape allows.
        parts = jnp.where(place.split_item < 0, 1, jnp.clip(lax.div(steps, _SHORTEST_PART), 1, self.parts))
        _, taken = _divide(earlier * parts, self.parts)
        _, own = _divide(place.part + self.parts - taken, self.parts)
        first, end = (lax.div(steps * jnp.minimum(own + i, parts), parts) for i in range(2))
        return first, end, parts


def head_groups(members: int, tiles: TileMap, step_bytes: int, sum_bytes: int) -> int:
    """Into how many items a row of `tiles` is cut, where `members` heads each walk its list.

    Blocks with uneven lists drift apart from head to head, and then share only what all fits in L2. On an
    H100, groups that fit make causal attention 1.1 to 1.45 times as fast. Short lists would lose by them,
    and a traced table does not tell. Each group needs `sum_bytes` of memory.
    """
    if not isinstance(tiles.slots, np.ndarray):
        return 1
    steps = (tiles.slots != EMPTY).sum(3)
    longest = int(steps.max())
    if steps.sum() >= 0.75 * longest * np.count_nonzero(steps):
        return 1
    groups = members // _largest_divisor(members, _SHARED_BYTES // (longest * step_bytes))
    return groups if groups * sum_bytes <= _MAX_GROUP_BYTES else 1


def _largest_divisor(number: int, limit: int) -> int:
    """It is 1 for a limit of 0."""
    return next(n for n in range(min(max(limit, 1), number), 0, -1) if number % n == 0)


def _divide(number: Index, by: int) -> tuple[Index, Index]:
    quotient = lax.div(number.astype(jnp.uint32), jnp.uint32(by)).astype(jnp.int32)
    return quotient, number - quotient * by
