"""The mask of a step over the frames of a `RollingCache`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from pallas_kernels.tables import TileMap, count_tiles
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.tables.blocks import Blocks
from rtcwm_jax.masks.tables.layout import Diagonal, RunStructure, equal_runs


@dataclasses.dataclass(frozen=True)
class _PartlyWritten(Blocks):
    written_rows: Int32[Array, " batch"] | None

    def runs(self) -> RunStructure:
        return equal_runs(self, self.keep.shape[2], self.q_rows, self.kv_rows)

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        """Fills the last tile with frames that nobody sees, so that its partial masks are constants too."""
        if diagonal is not None:
            return super().exact_map(block_q, block_kv, kv_rows, diagonal)
        padding = -kv_rows % block_kv
        keep = jnp.pad(self.keep, [(0, 0)] * 3 + [(0, count_tiles(padding, self.block_kv))])
        return dataclasses.replace(self, keep=keep, kv_rows=kv_rows + padding).tile_map(block_q, block_kv)

    def real_rows(self) -> tuple[Int32[Array, " batch"], Int32[Array, " batch"]] | None:
        if self.written_rows is None:
            return None
        return jnp.full_like(self.written_rows, self.q_rows), self.written_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SeenFrames(Mask):
    """Which frames of an array each new frame sees. Those from `written` on are padding, and are not seen.

    Frames never move, so the partial masks are constants and a step computes only each tile's mask index.
    """

    seen: Bool[Array, "batch #new_frames frames"]
    written: Int32[Array, " batch"] | None
    q_rows: int = dataclasses.field(metadata={"static": True})
    frame_rows: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.seen.shape[0], 1, self.q_rows, self.seen.shape[2] * self.frame_rows

    def _layout(self) -> Blocks:
        return _PartlyWritten(
            self.seen[:, None],
            self.q_rows // self.seen.shape[1],
            self.frame_rows,
            *self.shape[2:],
            np.ones(1, bool),
            None if self.written is None else self.written * self.frame_rows,
        )
