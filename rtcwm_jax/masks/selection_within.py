"""What `select_blocks(within=mask)` returns: `selection & mask`, which also answers as the selection."""

import dataclasses
from typing import Any, cast

import jax
import numpy as np

from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.block_selection import BlockSelection
from rtcwm_jax.masks.combination import Combination


def _of_selection(name: str) -> property:
    return property(lambda self: getattr(self._operands[0], name))


@BlockSelection.register
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SelectionWithin(Combination):
    """Its first operand is the selection, and the others are the mask that it was made within."""

    keep, block_q, block_kv, seq_q, seq_kv = map(
        _of_selection, ("keep", "block_q", "block_kv", "seq_q", "seq_kv")
    )
    __eq__, __hash__ = object.__eq__, object.__hash__

    @classmethod
    def of(cls, selection: BlockSelection, within: Any) -> "SelectionWithin":
        result = cls(cast(Combination, selection & within)._operands, "&")
        if not isinstance(within, np.ndarray):  # A NumPy array may change later.
            vars(result)["_within"] = within
        return result

    def _is_inside(self, other: Any) -> bool:
        """Knows a traced mask by its identity, until a transformation rebuilds the selection."""
        if not isinstance(other, Mask) or jax.tree.leaves(other):
            return other is vars(self).get("_within")
        parts = other._operands if isinstance(other, Combination) and other._sign == "&" else (other,)
        return all(part in self._operands for part in parts)
