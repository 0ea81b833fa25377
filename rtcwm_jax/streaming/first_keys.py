"""The mask of a partly filled key buffer. A `run_mask` can say the same, but its tables cost more to build.

Every query block has full tiles, then at most one partial tile, then empty tiles.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from pallas_kernels import bits
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.tables.layout import Diagonal, Layout, RunStructure, equal_runs


@dataclasses.dataclass(frozen=True)
class KeyCount(Layout):
    count: Int32[Array, " batch"]
    q_rows: int
    kv_rows: int

    def valid(self) -> Bool[Array, " batch"]:
        return (self.count >= 0) & (self.count <= self.kv_rows)

    def real_rows(self) -> tuple[Int32[Array, " batch"], Int32[Array, " batch"]]:
        """Gives an invalid sample every key, so that NaN reaches all of its output."""
        return jnp.full_like(self.count, self.q_rows), jnp.where(self.valid(), self.count, self.kv_rows)

    def runs(self) -> RunStructure:
        return equal_runs(self, 1, self.q_rows, self.kv_rows)

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[Array, "batch 1 queries keys"]:
        seen = self.real_rows()[1][:, None, None, None] > keys[None, None, None]
        return seen.repeat(len(queries), axis=2)

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        return self._map(block_q, block_kv, last_end=self.kv_rows)

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        if diagonal is not None:
            return super().exact_map(block_q, block_kv, kv_rows, diagonal)
        return self._map(block_q, block_kv, last_end=kv_rows + -kv_rows % block_kv)

    def _map(self, block_q: int, block_kv: int, last_end: int) -> TileMap:
        """Builds the table, in which the last tile is full if the count reaches `last_end`."""
        count = self.real_rows()[1][:, None, None, None]
        starts = np.arange(0, self.kv_rows, block_kv, dtype=np.int32)[None, None, None]
        full = np.minimum(starts + block_kv, last_end) <= count
        mask_index = jnp.where(full, FULL, jnp.where(starts < count, FIRST_PARTIAL, EMPTY))
        partial_mask = bits.leading_ones(count[..., 0] % block_kv, count_tiles(block_kv, bits.WORD))
        q_tiles = count_tiles(self.q_rows, block_q)
        return TileMap.of(mask_index.repeat(q_tiles, axis=2), partial_mask.repeat(block_q, axis=2), block_kv)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FirstKeys(Mask):
    """Every query sees the first `count` keys. The rest are padding."""

    count: Int32[Array, " batch"]
    q_rows: int = dataclasses.field(metadata={"static": True})
    kv_rows: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.count.size, 1, self.q_rows, self.kv_rows

    def _with_batch_axis(self) -> "FirstKeys":
        return dataclasses.replace(self, count=self.count.reshape(-1))

    def _layout(self) -> KeyCount:
        return KeyCount(self.count, self.q_rows, self.kv_rows)
