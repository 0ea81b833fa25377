"""Takes query padding out of a mask that also has key padding.

With both, any pair of a query tile and a key tile could need a partial mask of its own, which is a bit for
every pair. So the tables only skip the tiles with no real query, and the caller clears the other rows.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from pallas_kernels.bits import WORD
from pallas_kernels.tables import EMPTY, FULL, TileMap, count_tiles
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.block_selection import BlockSelection
from rtcwm_jax.masks.combination import Combination
from rtcwm_jax.masks.tables.blocks import Blocks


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


def _is_vector(mask: Mask, axis: int) -> bool:
    """Says whether a mask is a flag for each query (`axis` 2) or each key (3)."""
    if type(mask) is not BlockSelection or mask.keep.dtype != bool:
        return False
    return mask.keep.shape[axis] == mask.shape[axis] > 1 == mask.keep.shape[5 - axis]


def split_query_padding(mask: Mask) -> tuple[Mask, Bool[Array, "#batch #heads q_rows"] | None]:
    """Returns a mask that is right for the real queries, and which those are, or None for all."""
    if not isinstance(mask, Combination) or mask._sign != "&":
        return mask, None
    paddings = [x for x in mask._operands if isinstance(x, BlockSelection) and _is_vector(x, 2)]
    if not paddings or not any(_is_vector(x, 3) for x, _ in mask._plain_masks()):
        return mask, None
    real = functools.reduce(operator.and_, (jnp.asarray(x.keep) for x in paddings))
    rounded = QueryTiles.tree_unflatten(paddings[0].tree_flatten()[1], (real,))
    others = (x for x in mask._operands if not _is_vector(x, 2))
    return Combination((*others, rounded), "&"), real[..., 0]
