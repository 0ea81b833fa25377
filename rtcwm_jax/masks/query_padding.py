"""Takes query padding out of a mask that also has key padding.

With both, any pair of a query tile and a key tile could need a partial mask of its own, which is a bit for
every pair. But among the queries whose flags agree, the flags are constants. So each such group of queries
gets a mask without them, whose tables skip the tiles that hold none of the group.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from pallas_kernels import bits
from pallas_kernels.bits import WORD, AnyArray
from pallas_kernels.tables import EMPTY, FULL, TileMap, count_tiles
from rtcwm_jax.masks.base import Mask, QueryFlags, QueryGroup, layout_of
from rtcwm_jax.masks.block_selection import BlockSelection, pair_mask
from rtcwm_jax.masks.tables.blocks import Blocks
from rtcwm_jax.masks.tables.layout import TileFlags, tile_rows

# Each padding under `|` or `~` doubles the calls. For few pairs, a bit for each is cheaper.
_MAX_NESTED, _FEW_PAIRS = 3, 2**22


class _RoundedBlocks(Blocks):
    """It treats every tile that it touches as full."""

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        return 0

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        no_masks = np.zeros((1, 0, block_q, count_tiles(block_kv, WORD)), np.uint32)
        return TileMap.of(
            jnp.where(operator.or_(*self.tiles(block_q, block_kv)), FULL, EMPTY), no_masks, block_kv
        )


@jax.tree_util.register_pytree_node_class
class QueryTiles(BlockSelection):
    """Query padding, rounded to whatever tiles its table has."""

    def _layout(self) -> Blocks:
        return _RoundedBlocks(**vars(super()._layout()))


def _vectors(masks: Iterable[Mask], axis: int) -> list[BlockSelection]:
    """Picks the masks that are a flag for each query (`axis` 2) or for each key (3)."""
    arrays = (x for x in masks if type(x) is BlockSelection and x.keep.dtype == bool)
    return [x for x in arrays if x.keep.shape[axis] == x.shape[axis] > 1 == x.keep.shape[5 - axis]]


def used_rows(mask: Mask) -> Bool[AnyArray, "#batch rows"] | None:
    """Returns False for rows that a mask's vectors hide both as queries and as keys, or None for all True."""
    groups, keys = mask._query_groups(), mask._finite_keys()
    if not groups or keys is None:
        return None
    return functools.reduce(operator.or_, (queries.any(1) for queries, _ in groups), keys)


def split_queries(operands: Sequence[Mask]) -> list[tuple[QueryFlags, list[Mask]]]:
    """Splits the queries of the `&` of `operands` by their flags, and gives each group its own operands."""
    plain, rows = [x for operand in operands for x, _ in operand._plain_masks()], operands[0].shape[2:]
    required = {id(x): x for x in _vectors(operands, 2)}
    nested = {id(x): x for x in _vectors(plain, 2) if id(x) not in required}
    if len(nested) > _MAX_NESTED or math.prod(rows) <= _FEW_PAIRS:
        nested = {}
    if not (vectors := required | nested) or not _vectors(plain, 3):
        return []

    def group(values: dict[int, bool]) -> tuple[QueryFlags, list[Mask]]:
        def constant(x: Mask) -> Mask:
            return pair_mask(np.full((1, 1, 1, 1), values[id(x)]), *rows) if id(x) in values else x

        flags = (jnp.asarray(x.keep) == values[key] for key, x in vectors.items())
        queries = functools.reduce(operator.and_, flags)
        others = [x._map_plain_masks(constant) for x in operands if id(x) not in required]
        rounded = QueryTiles.tree_unflatten((1, rows[1], *rows), (queries,))
        return queries[..., 0], [*others, rounded]

    cases = itertools.product((True, False), repeat=len(nested))
    return [group(dict.fromkeys(required, True) | dict(zip(nested, case, strict=True))) for case in cases]


def tiles_of_groups(groups: list[QueryGroup], block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
    """Flags the full tiles and the partial ones, from a bit for each row of each tile."""
    some, full = False, np.uint32(0)
    for queries, mask in groups:
        table, members = layout_of(mask).tile_map(block_q, block_kv), tile_rows(mask.shape[2], block_q)
        masks, members = jnp.asarray(table.partial_masks), bits.pack(queries[..., members])[:, :, :, None]
        sees_any, sees_all = (
            bits.pack(by_row)[np.arange(len(masks))[:, None, None, None], table.mask_index] & members
            for by_row in ((masks != 0).any(3), (masks == masks[:, FULL, None]).all(3))
        )
        some, full = some | (sees_any != 0).any(4), full | sees_all
    full = (full == bits.pack(np.ones(block_q, bool))).all(4)
    return full, some & ~full
