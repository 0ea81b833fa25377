"""`documents`: several sequences packed into one, each of which sees only itself."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Int32, Shaped

from pallas_kernels.bits import AnyArray, namespace
from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask, brief
from rtcwm_jax.masks.pictures.outline import Outline, name_bands
from rtcwm_jax.masks.run_mask import checked_lengths
from rtcwm_jax.masks.tables.explicit_axes import on_any_mesh, split_of
from rtcwm_jax.masks.tables.intervals import Edges, Intervals, run_intervals
from rtcwm_jax.masks.tables.layout import prevent_folding


def _own_document(lengths: Int32[AnyArray, "batch documents"], rows: int) -> Intervals:
    return run_intervals(lengths, lengths, rows, rows)


def _outline(lengths: Int32[np.ndarray, " documents"], rows: int) -> Outline:
    bands = name_bands(lengths, rows, [("document", str(number)) for number in range(len(lengths))])
    pairs, real = int(np.square(lengths, dtype=np.int64).sum()), int(lengths.sum())
    return Outline(_own_document(lengths[None], rows), pairs, bands, bands, (real, real))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class StaticDocuments(Mask):
    _lengths: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, 1, sum(self._lengths), sum(self._lengths)

    def _layout(self) -> Intervals:
        return _own_document(np.array([self._lengths], np.int32), self.shape[2])

    def _outline(self, sample: int, head: int) -> Outline:
        return _outline(np.array(self._lengths, np.int32), self.shape[2])

    def __repr__(self) -> str:
        return f"documents({brief(np.array(self._lengths))}; {self.shape[2]} rows)"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PaddedDocuments(Mask):
    _lengths: Int32[AnyArray, "batch documents"]
    _capacity: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (1, *self._lengths.shape)[-2], 1, self._capacity, self._capacity

    def _with_batch_axis(self) -> "PaddedDocuments":
        return jax.tree.map(lambda lengths: lengths.reshape(-1, lengths.shape[-1]), self)

    def _layout(self) -> Intervals:
        return _own_document(jnp.asarray(self._lengths), self._capacity)

    def _outline(self, sample: int, head: int) -> Outline:
        return _outline(np.asarray(self._lengths)[sample], self._capacity)

    def __repr__(self) -> str:
        return f"documents({brief(self._lengths)}, capacity={self._capacity})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SegmentDocuments(Mask):
    _opens: Bool[AnyArray, "batch rows"]  # It is True where a document starts.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, rows = (1, *self._opens.shape)[-2:]
        return batch, 1, rows, rows

    def _with_batch_axis(self) -> "SegmentDocuments":
        return jax.tree.map(lambda opens: opens.reshape(-1, opens.shape[-1]), self)

    def _edges(self) -> Edges:
        rows, opens = self.shape[2], prevent_folding(jnp.asarray(self._opens))
        row, closes = jnp.arange(rows, dtype=jnp.int32)[None], jnp.roll(opens, -1, axis=1)
        first = lax.cummax(jnp.where(opens, row, 0), axis=1)
        return first, lax.cummin(jnp.where(closes, row + 1, rows), axis=1, reverse=True)

    def _layout(self) -> Intervals:
        return Intervals(self._edges, *self.shape[2:], is_static=False)

    def _outline(self, sample: int, head: int) -> Outline:
        starts = np.flatnonzero(np.asarray(self._opens)[sample])
        return _outline(np.diff(starts, append=self.shape[2]).astype(np.int32), self.shape[2])

    def __repr__(self) -> str:
        return f"documents(segment_ids of shape {list(np.shape(self._opens))})"


def _opens(ids: Shaped[AnyArray, "batch rows"]) -> Bool[AnyArray, "batch rows"]:
    return namespace(ids).pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)


def _from_segment_ids(segment_ids: Any) -> SegmentDocuments:
    ids = checks.as_array("segment_ids", segment_ids)
    if ids.ndim not in (1, 2) or ids.shape[-1] == 0:
        raise ValueError(f"segment_ids must be [rows] or [batch, rows], and not empty, got shape {ids.shape}")
    if ids.dtype.kind not in "iub":
        raise TypeError(f"segment_ids must hold integers, got {ids.dtype}")
    checks.static_int("the rows of segment_ids", ids.shape[-1], 1)
    ids = ids if ids.ndim == 2 else ids[None]
    opens = on_any_mesh(_opens, split_of(ids, 0), None, ids) if checks.is_traced(ids) else _opens(ids)
    return SegmentDocuments(opens)


def documents(lengths: Any = None, *, segment_ids: Any = None, capacity: int | None = None) -> Mask:
    """Rows see their own document. Give either `lengths` or `segment_ids`.

    Args:
        lengths: the rows in each document, [documents] or [batch, documents]. A document may be empty.
        segment_ids: [rows] or [batch, rows]. Each stretch of equal ids is a document, and there is no
            padding. They may be traced, and new values do not recompile.
        capacity: the rows of q, k and v: the documents, then padding. With it `lengths` may be traced or
            per sample, and new values do not recompile.
    """
    if (lengths is None) == (segment_ids is None):
        came = "neither" if lengths is None else "both"
        raise ValueError(f"documents takes either lengths or segment_ids, got {came}")
    if segment_ids is not None:
        if capacity is not None:
            raise ValueError("capacity goes with lengths; segment_ids already has an id for every row")
        return _from_segment_ids(segment_ids)
    leaf, rows = checked_lengths("lengths", lengths, "capacity", capacity)
    return StaticDocuments(tuple(leaf[0].tolist())) if capacity is None else PaddedDocuments(leaf, rows)
