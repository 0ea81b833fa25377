"""`run_mask`: runs of consecutive rows, and a matrix that says which run sees which."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Int32

from pallas_kernels.bits import AnyArray
from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask, brief
from rtcwm_jax.masks.pictures.outline import Outline, name_bands
from rtcwm_jax.masks.tables.intervals import run_intervals
from rtcwm_jax.masks.tables.layout import Layout, prevent_folding
from rtcwm_jax.masks.tables.runs import Runs

_NEEDS_CAPACITY = "; pass capacity= to use traced or per-sample values"
# Up to this many runs on an axis the tables are small anyway, so no program is specialised to `allows`.
_FEW_RUNS = 16

Labels = tuple[str, ...] | None


def outline_runs(
    mask: Mask,
    q_lengths: Int[np.ndarray, " q_runs"],
    kv_lengths: Int[np.ndarray, " kv_runs"],
    allows: Bool[np.ndarray, "q_runs kv_runs"],
    names: tuple[list[tuple[str, str]], ...] | None = None,
) -> Outline:
    """Returns the outline of one sample's runs. `names` has each run's (kind, number), for each axis."""
    lengths, rows = (q_lengths, kv_lengths), mask.shape[2:]
    q_bands, kv_bands = map(name_bands, lengths, rows, names) if names else ([], [])
    runs = Runs(q_lengths.astype(np.int32)[None], kv_lengths.astype(np.int32)[None], allows[None], *rows)
    pairs = int(np.einsum("q,qk,k->", q_lengths, allows, kv_lengths, dtype=np.int64))
    return Outline(runs, pairs, q_bands, kv_bands, (int(q_lengths.sum()), int(kv_lengths.sum())))


def _labelled_outline(mask: "StaticRunMask | PaddedRunMask", leaves: Any, sample: int) -> Outline:
    q_lengths, kv_lengths, allows = (np.asarray(leaf)[sample % len(leaf)] for leaf in leaves)
    names = tuple(
        [(label, "") for label in labels] if labels else [("run", str(run)) for run in range(count)]
        for labels, count in zip(mask._labels, allows.shape, strict=True)
    )
    return outline_runs(mask, q_lengths, kv_lengths, allows, names)


def _is_staircase(allows: Bool[np.ndarray, "q_runs kv_runs"]) -> bool:
    """Says whether each run sees one interval of runs, whose two ends never decrease from run to run."""
    first, end = allows.argmax(1), allows.shape[1] - allows[:, ::-1].argmax(1)
    return bool((allows.sum(1) == end - first).all() and (np.diff([first, end]) >= 0).all())


def _max_partial_masks(allows: Bool[np.ndarray, "batch q_runs kv_runs"]) -> int | None:
    """Returns a bound on the number of partial masks for any lengths, or None if it would save little.

    A partial tile holds a place where neighbouring entries of `allows` differ. On one axis that place is a
    boundary, which lies in one tile. On the other it is a run, which touches at most three kinds of tile (see
    `tables/runs.py`). The bound is rounded up to a power of two, so that recompiling is rare.
    """
    padded = (np.pad(sample, (0, 1)) for sample in allows)
    changes = max(sum(np.count_nonzero(np.diff(x, axis=axis)) for axis in (0, 1)) for x in padded)
    return None if 3 * changes > allows[0].size else 1 << int(3 * changes).bit_length()


def _are_same_runs(
    q_lengths: Int[AnyArray, "batch q_runs"], kv_lengths: Int[AnyArray, "batch kv_runs"]
) -> Bool[AnyArray, " #batch"]:
    """A single run of queries, as in a mask that only pads the keys, says nothing of what they are."""
    if q_lengths.shape[1] == 1 or q_lengths.shape[1] != kv_lengths.shape[1]:
        return np.array([q_lengths.shape[1] == 1])
    return (q_lengths == kv_lengths).all(1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class StaticRunMask(Mask):
    _q_lengths: tuple[int, ...]
    _kv_lengths: tuple[int, ...]
    _allows: bytes
    _labels: tuple[Labels, Labels] = (None, None)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, 1, sum(self._q_lengths), sum(self._kv_lengths)

    def _layout(self) -> Runs:
        q_lengths, kv_lengths = (np.array([x], np.int32) for x in (self._q_lengths, self._kv_lengths))
        allows = np.frombuffer(self._allows, bool).reshape(1, q_lengths.size, kv_lengths.size)
        return Runs(q_lengths, kv_lengths, allows, *self.shape[2:])

    def _may_be_self_attention(self) -> Bool[AnyArray, " #batch"]:
        return _are_same_runs(np.array([self._q_lengths]), np.array([self._kv_lengths]))

    def _outline(self, sample: int, head: int) -> Outline:
        runs = self._layout()
        return _labelled_outline(self, (runs.q_lengths, runs.kv_lengths, runs.allows), sample)

    def __repr__(self) -> str:
        q_lengths, kv_lengths = (brief(np.array(x)) for x in (self._q_lengths, self._kv_lengths))
        return (
            f"run_mask(lengths={q_lengths}, kv_lengths={kv_lengths}; {self.shape[2]} x {self.shape[3]} rows)"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PaddedRunMask(Mask):
    _q_lengths: Int32[AnyArray, "batch q_runs"]
    _kv_lengths: Int32[AnyArray, "batch kv_runs"]
    _allows: Bool[AnyArray, "batch q_runs kv_runs"]
    _capacities: tuple[int, int] = dataclasses.field(metadata={"static": True})
    _labels: tuple[Labels, Labels] = dataclasses.field(metadata={"static": True})
    # These describe a concrete `allows` of many runs, and keep the tables small. Only `_examined` sets them.
    _staircase: bool = dataclasses.field(default=False, metadata={"static": True})
    _max_partial_masks: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batches = (leaf.shape[0] for leaf in jax.tree.leaves(self._with_batch_axis()))
        return checks.broadcast_size(*batches), 1, *self._capacities

    def _with_batch_axis(self) -> "PaddedRunMask":
        q_lengths, kv_lengths = (x.reshape(-1, x.shape[-1]) for x in (self._q_lengths, self._kv_lengths))
        allows = self._allows.reshape(-1, *self._allows.shape[-2:])
        return dataclasses.replace(self, _q_lengths=q_lengths, _kv_lengths=kv_lengths, _allows=allows)

    def _examined(self) -> "PaddedRunMask":
        allows = self._allows
        if not isinstance(allows, np.ndarray) or min(allows.shape[1:]) <= _FEW_RUNS or not len(allows):
            return self
        if all(map(_is_staircase, allows)):
            return dataclasses.replace(self, _staircase=True)
        return dataclasses.replace(self, _max_partial_masks=_max_partial_masks(allows))

    def _layout(self) -> Layout:
        q_lengths, kv_lengths, allows = map(jnp.asarray, jax.tree.leaves(self))
        runs = Runs(q_lengths, kv_lengths, allows, *self._capacities, self._max_partial_masks)
        if not self._staircase:
            return runs
        allows = prevent_folding(allows)
        first = allows.argmax(2).astype(jnp.int32)
        end = first + allows.astype(jnp.int32).sum(2, dtype=jnp.int32)
        intervals = run_intervals(q_lengths, kv_lengths, *self._capacities, (first, end))
        return dataclasses.replace(intervals, run_structure=runs.runs())

    def _may_be_self_attention(self) -> Bool[AnyArray, " #batch"]:
        return _are_same_runs(self._q_lengths, self._kv_lengths)

    def _outline(self, sample: int, head: int) -> Outline:
        return _labelled_outline(self, (self._q_lengths, self._kv_lengths, self._allows), sample)

    def __repr__(self) -> str:
        lengths = f"lengths={brief(self._q_lengths)}, kv_lengths={brief(self._kv_lengths)}"
        return f"run_mask({lengths}; capacity {self._capacities[0]} x {self._capacities[1]} rows)"


def everything(q_rows: int, kv_rows: int) -> StaticRunMask:
    """Returns the mask that allows every pair."""
    return StaticRunMask((q_rows,), (kv_rows,), np.ones(1, bool).tobytes())


def checked_lengths(name: str, lengths: Any, capacity_name: str, capacity: Any) -> tuple[AnyArray, int]:
    """Checks run lengths, and returns them as a leaf with the sequence length of their arrays."""
    leaf = checks.int_leaf(name, lengths, rank=1)
    if leaf.shape[1] > checks.MAX_RUNS:
        raise ValueError(f"{name} must have at most {checks.MAX_RUNS} runs, got {leaf.shape[1]}")
    if capacity is None:
        if checks.is_traced(leaf) or len(leaf) > 1:
            raise ValueError(f"{name} must be concrete and [runs], got {brief(leaf)}{_NEEDS_CAPACITY}")
        return leaf, checks.static_int(f"the sum of {name}", leaf.sum(), 1)
    capacity = checks.static_int(capacity_name, capacity, 1)
    total = leaf.sum(1)
    checks.refuse_known(
        total > capacity, f"the sum of {name} must be at most {capacity_name}={capacity}", total
    )
    return leaf, capacity


def _checked_labels(name: str, labels: Any, runs: int) -> Labels:
    if labels is None:
        return None
    if isinstance(labels, str) or not np.iterable(labels):
        raise TypeError(f"{name} must be a list with a string for each run, got {labels!r}")
    labels = tuple(map(str, labels))
    if len(labels) != runs:
        raise ValueError(f"{name} must name each of {runs} runs, got {len(labels)} names")
    return labels


def run_mask(
    lengths: Any,
    allows: Any,
    *,
    kv_lengths: Any = None,
    capacity: int | None = None,
    kv_capacity: int | None = None,
    labels: Sequence[str] | None = None,
    kv_labels: Sequence[str] | None = None,
) -> Mask:
    """A mask over consecutive runs of rows.

    Args:
        lengths: the rows in each run of queries, [runs] or [batch, runs]. A run may be empty.
        allows: bool [q runs, kv runs] or [batch, q runs, kv runs]: whether that run sees that one.
        kv_lengths: the runs of keys, if they are not the same.
        capacity: the rows of q: the runs, then padding. With it the other arguments may be traced or
            per sample, and new values do not recompile.
        kv_capacity: the rows of k and v. Defaults to `capacity`.
        labels: a name for each run, for pictures.
        kv_labels: the same for the runs of keys. Without `kv_lengths` they default to `labels`.
    """
    q_leaf, q_rows = checked_lengths("lengths", lengths, "capacity", capacity)
    kv_leaf, kv_rows = checked_lengths(
        *(("lengths", lengths) if kv_lengths is None else ("kv_lengths", kv_lengths)),
        *(("capacity", capacity) if kv_capacity is None else ("kv_capacity", kv_capacity)),
    )
    allows = checks.as_array("allows", allows)
    runs = (q_leaf.shape[1], kv_leaf.shape[1])
    if allows.ndim not in (2, 3) or allows.shape[-2:] != runs or allows.size == 0:
        raise ValueError(f"allows must be [q runs, kv runs] = {runs}, or a batch of that, got {allows.shape}")
    if allows.dtype.kind not in "biu":
        raise TypeError(f"allows must be boolean, got {allows.dtype}")
    allows = checks.flags("allows", allows).astype(bool).reshape(-1, *runs)
    kv_labels = labels if kv_labels is None and kv_lengths is None else kv_labels
    names = _checked_labels("labels", labels, runs[0]), _checked_labels("kv_labels", kv_labels, runs[1])
    q_leaf, kv_leaf, allows = checks.with_common_batch(lengths=q_leaf, kv_lengths=kv_leaf, allows=allows)

    if capacity is not None or kv_capacity is not None:
        return PaddedRunMask(q_leaf, kv_leaf, allows, (q_rows, kv_rows), names)
    if checks.is_traced(allows) or len(allows) > 1:
        came = "a traced value" if len(allows) == 1 else f"a batch of {len(allows)}"
        raise ValueError(f"allows must be concrete and [q runs, kv runs], got {came}{_NEEDS_CAPACITY}")
    return StaticRunMask(tuple(q_leaf[0].tolist()), tuple(kv_leaf[0].tolist()), allows.tobytes(), names)
