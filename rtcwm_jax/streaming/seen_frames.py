"""The mask of a step over the frames of a `RollingCache`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.tables.blocks import Blocks
from rtcwm_jax.masks.tables.layout import RunStructure, equal_runs


@dataclasses.dataclass(frozen=True)
class _PartlyWritten(Blocks):
    written_rows: Int32[Array, " batch"] | None

    def runs(self) -> RunStructure:
        return equal_runs(self, self.keep.shape[2], self.q_rows, self.kv_rows)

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
