"""A layout is what a mask means, as arrays, whichever way the user described it. It makes the tables."""

import abc

import numpy as np
from jaxtyping import Bool, Int32

from pallas_kernels.bits import AnyArray
from pallas_kernels.tables import FULL, TileMap, count_tiles

TileFlags = Bool[AnyArray, "batch heads q_tiles kv_tiles"]


class Layout(abc.ABC):
    @abc.abstractmethod
    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[AnyArray, "batch heads queries keys"]:
        """The mask at the given rows."""

    @abc.abstractmethod
    def tile_map(self, block_q: int, block_kv: int) -> TileMap: ...

    def tiles(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        """(full, partial)"""
        slots = self.tile_map(block_q, block_kv).slots
        return slots == FULL, slots > FULL

    def real_rows(self) -> tuple[Int32[AnyArray, " batch"], Int32[AnyArray, " batch"]] | None:
        """How many queries and keys come before the padding, if there can be any."""
        return None

    def sound(self) -> Bool[AnyArray, " batch"]:
        """False for a sample whose traced values cannot be right."""
        return np.ones(1, bool)


def tile_rows(rows: int, block: int, stride: int = 1) -> Int32[np.ndarray, "tiles rows_in_tile"]:
    """Each tile's row numbers. A ragged last tile repeats the last row, so it is as full as its inside."""
    starts = np.arange(0, count_tiles(rows, block) * block, stride, dtype=np.int32)
    return np.minimum(starts, rows - 1).reshape(-1, block // stride)
