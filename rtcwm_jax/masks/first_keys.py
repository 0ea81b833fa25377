"""The mask of a partly filled array of keys. A `run_mask` says the same, but its tables cost more."""

import dataclasses

import jax
from jaxtyping import Array, Int32

from rtcwm_jax.layouts.first_keys import KeyCount
from rtcwm_jax.masks.base import Mask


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
