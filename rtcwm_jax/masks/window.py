"""`window`: sliding-window attention."""

import dataclasses
from typing import Any

import jax
import numpy as np

from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.pictures.outline import Outline, outline_of
from rtcwm_jax.masks.tables.intervals import Edges, Intervals


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Window(Mask):
    _q_rows: int
    _kv_rows: int
    _left: int | None
    _right: int | None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, 1, self._q_rows, self._kv_rows

    def _edges(self) -> Edges:
        diagonal = np.arange(self._kv_rows - self._q_rows, self._kv_rows, dtype=np.int32)[None]
        far = self._q_rows + self._kv_rows
        left, right = (far if reach is None else min(reach, far) for reach in (self._left, self._right))
        return diagonal - left, diagonal + right + 1

    def _layout(self) -> Intervals:
        return Intervals(self._edges, self._q_rows, self._kv_rows)

    def _outline(self, sample: int, head: int) -> Outline:
        return outline_of(self._layout(), self.shape[2:])

    def __repr__(self) -> str:
        rows = f"{self._q_rows} x {self._kv_rows} rows"
        if (self._left, self._right) == (None, 0):
            return f"causal({rows})"
        return f"window(left={self._left}, right={self._right}; {rows})"


def reach_or_none(name: str, value: Any, lowest: int = 0) -> int | None:
    """Checks an optional bound. Other libraries write no bound as -1, which must not pass for a distance."""
    if value is None:
        return None
    reach = checks.static_int(name, value, -(2**63), 2**63)
    if reach < lowest:
        raise ValueError(f"{name} must be at least {lowest}, or None for no bound, got {reach}")
    return reach


def window(rows: int, left: int | None, right: int | None = 0, *, kv_rows: int | None = None) -> Mask:
    """Each query sees its own key, the `left` keys before it and the `right` keys after it.

    Args:
        rows: the rows of q.
        left, right: None for no bound.
        kv_rows: the rows of k and v, if they differ. The last query then meets the last key.
    """
    rows = checks.static_int("rows", rows, 1)
    kv_rows = rows if kv_rows is None else checks.static_int("kv_rows", kv_rows, 1)
    return Window(rows, kv_rows, reach_or_none("left", left), reach_or_none("right", right))
