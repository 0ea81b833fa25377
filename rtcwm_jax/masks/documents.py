"""`documents`: several sequences packed into one, each of which sees only itself."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Shaped

from pallas_kernels.bits import AnyArray
from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask, brief, layout_of
from rtcwm_jax.masks.pictures.outline import Outline, name_bands
from rtcwm_jax.masks.run_mask import checked_lengths, outline_runs
from rtcwm_jax.masks.tables.explicit_axes import on_any_mesh, split_of
from rtcwm_jax.masks.tables.intervals import Edges, Intervals, run_intervals
from rtcwm_jax.masks.tables.layout import prevent_folding
from rtcwm_jax.masks.tables.scans import running
from rtcwm_jax.masks.tables.segments import Returns, Segments, opens_stretch
from rtcwm_jax.masks.window import window


def _own_document(lengths: Int32[AnyArray, "batch documents"], rows: int) -> Intervals:
    return run_intervals(lengths, lengths, rows, rows)


def _own_stretch(opens: Bool[Array, "batch rows"]) -> Edges:
    rows, opens = opens.shape[1], prevent_folding(opens)
    row, closes = jnp.arange(rows, dtype=jnp.int32)[None], jnp.roll(opens, -1, axis=1)
    first, to_end = running("max", jnp.where(jnp.stack([opens, closes[:, ::-1]]), row, 0))
    return first, rows - to_end[:, ::-1]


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

    @property
    def _documents(self) -> int:
        return len(self._lengths)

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

    @property
    def _documents(self) -> int:
        return self._lengths.shape[-1]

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
    """Concrete ids, none of which comes back."""

    _opens: Bool[AnyArray, "batch rows"]  # It is True where a document starts.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, rows = (1, *self._opens.shape)[-2:]
        return batch, 1, rows, rows

    def _with_batch_axis(self) -> "SegmentDocuments":
        return jax.tree.map(lambda opens: opens.reshape(-1, opens.shape[-1]), self)

    def _layout(self) -> Intervals:
        return Intervals(lambda: _own_stretch(jnp.asarray(self._opens)), *self.shape[2:], is_static=False)

    def _outline(self, sample: int, head: int) -> Outline:
        starts = np.flatnonzero(np.asarray(self._opens)[sample])
        return _outline(np.diff(starts, append=self.shape[2]).astype(np.int32), self.shape[2])

    def __repr__(self) -> str:
        return f"documents(segment_ids of shape {list(np.shape(self._opens))})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SegmentIds(Mask):
    """Ids that are traced or come back. The other fields are those of `Returns`."""

    _ids: Int32[AnyArray, "batch rows"]
    _returns: Int32[AnyArray, "batch ids"]
    _cost: Int32[AnyArray, "batch 1"]
    _limit: int | None = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, rows = (1, *self._ids.shape)[-2:]
        return batch, 1, rows, rows

    def _with_batch_axis(self) -> "SegmentIds":
        return jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]), self)

    def _layout(self) -> Segments:
        ids, returns, cost = map(jnp.asarray, jax.tree.leaves(self))
        everything = cast(Intervals, layout_of(window(self.shape[2], None, None)))
        return Segments(ids, Returns(returns, cost, self._limit), everything)

    def _outline(self, sample: int, head: int) -> Outline:
        ids = np.asarray(self._ids)[sample]
        starts = np.flatnonzero(opens_stretch(ids[None]))
        checks.static_int("the stretches of equal segment_ids in a picture", len(starts), 1, checks.MAX_RUNS)
        lengths, ids = np.diff(starts, append=len(ids)), ids[starts]
        names = [("id", str(x)) for x in ids]
        return outline_runs(self, lengths, lengths, ids[:, None] == ids, (names, names))

    def __repr__(self) -> str:
        return f"documents(segment_ids of shape {list(np.shape(self._ids))})"


def _of_ids(ids: Shaped[AnyArray, "batch rows"]) -> SegmentIds:
    if isinstance(ids, np.ndarray) and (ids != ids.astype(np.int32)).any():
        ids = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
    elif not isinstance(ids, np.ndarray) and ids.dtype.itemsize > 4:  # All 64 bits count.
        ids = jax.vmap(jnp.searchsorted)(jnp.sort(ids), ids)
    ids = ids.astype(np.int32)
    return SegmentIds(ids, *Returns.of(ids))


@jax.jit
def _of_traced_ids(ids: Shaped[Array, "batch rows"]) -> SegmentIds:
    return on_any_mesh(_of_ids, split_of(ids, 0), None, ids)


@checks.usual_modes()
def _from_segment_ids(segment_ids: Any) -> Mask:
    ids = checks.as_array("segment_ids", segment_ids)
    if ids.ndim not in (1, 2) or ids.shape[-1] == 0:
        raise ValueError(f"segment_ids must be [rows] or [batch, rows], and not empty, got shape {ids.shape}")
    if ids.dtype.kind not in "iub":
        raise TypeError(f"segment_ids must hold integers, got {ids.dtype}")
    checks.static_int("the rows of segment_ids", ids.shape[-1], 1)
    ids = ids if ids.ndim == 2 else ids[None]
    if checks.is_traced(ids):
        return _of_traced_ids(ids)
    opens = opens_stretch(ids)
    comes_back = any(len(np.unique(x[first])) < first.sum() for x, first in zip(ids, opens, strict=True))
    return _of_ids(ids) if comes_back else SegmentDocuments(opens)


def documents(lengths: Any = None, *, segment_ids: Any = None, capacity: int | None = None) -> Mask:
    """Rows see their own document. Give either `lengths` or `segment_ids`.

    Args:
        lengths: the rows in each document, [documents] or [batch, documents]. A document may be empty.
        segment_ids: [rows] or [batch, rows]. Rows with equal ids see each other, wherever they are, and there
            is no padding. They may be traced, and new values do not recompile. Above 2048 rows, traced ids
            may come back only so often, or their sample is NaN: s (s + 1), summed over the ids that lie in
            s > 1 stretches, may be up to rows // 128, which counts as at least 72 and at most 1024.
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
