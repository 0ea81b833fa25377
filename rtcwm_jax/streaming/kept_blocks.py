"""The mask of one key array under a budget. It equals `selection & within`, with cheaper tables."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from pallas_kernels.bits import AnyArray
from pallas_kernels.tables import EMPTY, TileMap
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.tables.algebra import Joined
from rtcwm_jax.masks.tables.blocks import Blocks
from rtcwm_jax.masks.tables.layout import Diagonal, RealLengths

BLOCK_Q, BLOCK_KV = 128, 64


class _KeptLayout(Joined):
    """Its parts are the kept blocks and the mask that they were chosen within."""

    def valid(self) -> Bool[AnyArray, " batch"]:
        return self.parts[1].valid()

    def real_rows(self) -> RealLengths:
        return self.parts[1].real_rows()

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        """Where each tile lies in one block, all heads share the partial masks of the mask around them."""
        blocks, within = self.parts
        if blocks.max_partial_tiles(block_q, block_kv):
            return super().exact_map(block_q, block_kv, kv_rows, diagonal)
        tiles, (kept, _) = (
            within.exact_map(block_q, block_kv, kv_rows, diagonal),
            blocks.tiles(block_q, block_kv),
        )
        return TileMap(jnp.where(kept, tiles.mask_index, EMPTY), jnp.asarray(tiles.partial_masks), block_kv)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KeptBlocks(Mask):
    keep: Bool[Array, "batch heads q_blocks key_blocks"]
    within: Mask

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.keep.shape[0], self.keep.shape[1], *self.within.shape[2:]

    @property
    def _blocks(self) -> tuple[int, int]:
        return BLOCK_Q, BLOCK_KV

    def _with_batch_axis(self) -> "KeptBlocks":
        return dataclasses.replace(self, within=self.within._with_batch_axis())

    def _layout(self) -> _KeptLayout:
        within = layout_of(self.within)
        # An invalid sample is left unmasked, so that NaN reaches all its results.
        keep = self.keep | ~within.valid()[:, None, None, None]
        return _KeptLayout("&", (Blocks(keep, *self._blocks, *self.shape[2:], np.ones(1, bool)), within))
