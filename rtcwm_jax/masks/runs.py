"""`run_mask`: any runs of rows, and a matrix of which sees which.

Runs of rows to tables, without looking at single pairs.

Along each axis, neighbouring tiles that lie inside one run are of one *kind*, so r runs make at most
2r + 1 kinds of tile however long they are. States and patterns are worked out for pairs of kinds.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Int32

from pallas_kernels import bits
from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles
from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask, brief
from rtcwm_jax.masks.layout import Layout, TileFlags
from rtcwm_jax.masks.outline import Outline, name_bands

_NEEDS_CAPACITY = "; pass capacity= to use traced or per-sample values"


Lengths = Int32[AnyArray, " runs"]
Allows = Bool[AnyArray, "q_runs kv_runs"]


def _rank(ascending: Int32[AnyArray, " items"], values: AnyArray) -> AnyArray:
    """How many of `ascending` are at most each value."""
    if isinstance(ascending, np.ndarray):
        return np.searchsorted(ascending, values, side="right")
    return jnp.searchsorted(ascending, values, side="right", method="scan_unrolled")


class _Axis(NamedTuple):
    """One sample's queries or keys, cut into tiles. The last run is the padding."""

    lengths: Lengths
    kind_of_tile: Int32[AnyArray, " tiles"]
    run_of_row: Int32[AnyArray, "kinds block"]

    @classmethod
    def cut(cls, lengths: Lengths, rows: int, block: int) -> "_Axis":
        xp = namespace(lengths)
        ends = xp.cumsum(lengths)
        starts = np.arange(count_tiles(rows, block), dtype=np.int32) * block
        first, last = _rank(ends, starts), _rank(ends, np.minimum(starts + block, rows) - 1)
        kind_of_tile = xp.cumsum(xp.pad(first[:-1] != last[1:], (1, 0)), dtype=xp.int32)
        kinds = kind_of_tile[-1] + 1 if xp is np else min(len(starts), 2 * len(lengths) - 1)
        example = _rank(kind_of_tile, np.arange(kinds, dtype=np.int32) - 1)
        example_rows = example[:, None] * block + np.arange(block, dtype=np.int32)
        return cls(lengths, kind_of_tile, _rank(ends, xp.minimum(example_rows, rows - 1)))

    def any_in_kind(self, flags: Bool[AnyArray, "runs other"]) -> Bool[AnyArray, "kinds other"]:
        """For each kind of tile, whether any of the runs that it touches is flagged."""
        xp = namespace(flags)
        so_far = xp.cumsum(xp.pad(flags & (self.lengths > 0)[:, None], [(1, 0), (0, 0)]), 0, dtype=xp.int32)
        return so_far[self.run_of_row[:, -1] + 1] > so_far[self.run_of_row[:, 0]]


def _states(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[Bool[AnyArray, "q_kinds kv_kinds"], ...]:
    """(full, partial)"""
    some_seen, some_hidden = (keys.any_in_kind(queries.any_in_kind(flags).T).T for flags in (allows, ~allows))
    return ~some_hidden, some_seen & some_hidden


def _on_grid(queries: _Axis, keys: _Axis, by_kind: AnyArray) -> AnyArray:
    """[q kinds, kv kinds] -> [1 head, q tiles, kv tiles]"""
    return by_kind[queries.kind_of_tile][None, :, keys.kind_of_tile]


def _slots_and_patterns(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[AnyArray, AnyArray]:
    xp = namespace(allows)
    full, partial = _states(queries, keys, allows)
    # With traced lengths any pair of kinds may turn out partial, so each gets a slot.
    stored = partial if xp is np else np.ones(partial.shape, bool)
    own = (FIRST_PARTIAL - 1 + np.cumsum(stored, dtype=np.int32)).reshape(stored.shape)
    slots = xp.where(partial, own, xp.where(full, FULL, EMPTY)).astype(xp.int32)
    seen_by_run = bits.pack(allows[:, keys.run_of_row])
    if xp is np:
        q_kind, kv_kind = np.nonzero(stored)
        patterns = seen_by_run[queries.run_of_row[q_kind], kv_kind[:, None]]
    else:  # the same for all pairs, in a few long reads: a TPU gathers short ones slowly
        by_row = seen_by_run.reshape(len(allows), -1)[queries.run_of_row]
        by_kinds = by_row.reshape(*by_row.shape[:2], *seen_by_run.shape[1:]).swapaxes(1, 2)
        patterns = by_kinds.reshape(-1, *by_kinds.shape[2:])
    return _on_grid(queries, keys, slots), patterns


@dataclasses.dataclass(frozen=True)
class Runs(Layout):
    """NumPy arrays describe one static span that fills its rows; JAX arrays may leave padding."""

    q_lengths: Int32[AnyArray, "batch q_runs"]
    kv_lengths: Int32[AnyArray, "batch kv_runs"]
    allows: Bool[AnyArray, "batch q_runs kv_runs"]
    q_rows: int
    kv_rows: int

    @property
    def static(self) -> bool:
        return isinstance(self.allows, np.ndarray)

    def sound(self) -> Bool[AnyArray, " batch"]:
        def fits(lengths: AnyArray, rows: int) -> AnyArray:
            # Checking every partial sum catches an excess before it can wrap round.
            return ((lengths >= 0) & (lengths <= rows) & (lengths.cumsum(1) <= rows)).all(1)

        return fits(self.q_lengths, self.q_rows) & fits(self.kv_lengths, self.kv_rows)

    def _repaired(self) -> tuple[AnyArray, AnyArray, AnyArray]:
        """The runs with one batch size. An unsound sample is all visible, so that NaN reaches all of it."""
        xp, sound = namespace(self.allows), self.sound()
        (batch,) = np.broadcast_shapes(sound.shape, self.allows.shape[:1])
        sound = xp.broadcast_to(sound, (batch,))[:, None]
        q_lengths, kv_lengths = (
            xp.where(sound, lengths, np.int32(rows) * (np.arange(lengths.shape[1]) == 0))
            for lengths, rows in ((self.q_lengths, self.q_rows), (self.kv_lengths, self.kv_rows))
        )
        return q_lengths, kv_lengths, self.allows | ~sound[..., None]

    def real_rows(self) -> tuple[Int32[AnyArray, " batch"], Int32[AnyArray, " batch"]] | None:
        if self.static:
            return None
        q_lengths, kv_lengths, _ = self._repaired()
        return q_lengths.sum(1, dtype=jnp.int32), kv_lengths.sum(1, dtype=jnp.int32)

    def _each_sample(self, function: Callable[[Lengths, Lengths, Allows], Any]) -> Any:
        """Maps `function` over the samples, each with a last run of padding that nothing sees."""
        xp = namespace(self.allows)

        def padded(q_lengths: Lengths, kv_lengths: Lengths, allows: Allows) -> Any:
            return function(
                xp.append(q_lengths, self.q_rows - q_lengths.sum()),
                xp.append(kv_lengths, self.kv_rows - kv_lengths.sum()),
                xp.pad(allows, (0, 1)),
            )

        if self.static:
            return jax.tree.map(lambda x: x[None], padded(*(x[0] for x in self._repaired())))
        return jax.vmap(padded)(*self._repaired())

    def _each_grid(self, block_q: int, block_kv: int, function: Callable[[_Axis, _Axis, Allows], Any]) -> Any:
        return self._each_sample(
            lambda q_lengths, kv_lengths, allows: function(
                _Axis.cut(q_lengths, self.q_rows, block_q),
                _Axis.cut(kv_lengths, self.kv_rows, block_kv),
                allows,
            )
        )

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[AnyArray, "batch 1 queries keys"]:
        def look_up(q_lengths: Lengths, kv_lengths: Lengths, allows: Allows) -> AnyArray:
            return allows[:, _rank(kv_lengths.cumsum(), keys)][None, _rank(q_lengths.cumsum(), queries)]

        return self._each_sample(look_up)

    def tiles(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        def states(queries: _Axis, keys: _Axis, allows: Allows) -> tuple[AnyArray, ...]:
            return tuple(_on_grid(queries, keys, flags) for flags in _states(queries, keys, allows))

        return self._each_grid(block_q, block_kv, states)

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        slots, patterns = self._each_grid(block_q, block_kv, _slots_and_patterns)
        return TileMap.of(slots, patterns, block_kv)


def outline_runs(
    mask: Mask,
    q_lengths: Int[np.ndarray, " q_runs"],
    kv_lengths: Int[np.ndarray, " kv_runs"],
    allows: Bool[np.ndarray, "q_runs kv_runs"],
    names: tuple[list[tuple[str, str]], ...] | None = None,
) -> Outline:
    """One sample's runs, with the padding as a last one. `names` has each axis's kinds and numbers."""
    axes = []
    for lengths, rows in zip((q_lengths, kv_lengths), mask.shape[2:], strict=True):
        if (lengths < 0).any() or lengths.sum() > rows:
            raise ValueError(f"mask's lengths must be at least 0 and fit in {rows} rows, got {lengths}")
        axes.append(np.append(lengths, rows - lengths.sum()).astype(np.int32)[None])
    runs = Runs(axes[0], axes[1], np.pad(allows, (0, 1))[None], *mask.shape[2:])
    pairs = int(np.einsum("q,qk,k->", q_lengths, allows, kv_lengths, dtype=np.int64))
    return Outline(runs, pairs, *(map(name_bands, axes, names) if names else ([], [])))


def _numbered_outline(mask: Mask, leaves: Any, sample: int) -> Outline:
    q_lengths, kv_lengths, allows = (np.asarray(leaf)[sample % len(leaf)] for leaf in leaves)
    names = tuple([("run", str(run)) for run in range(count)] for count in allows.shape)
    return outline_runs(mask, q_lengths, kv_lengths, allows, names)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class StaticRunMask(Mask):
    _q_lengths: tuple[int, ...]
    _kv_lengths: tuple[int, ...]
    _allows: bytes

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, 1, sum(self._q_lengths), sum(self._kv_lengths)

    def _layout(self) -> Runs:
        q_lengths, kv_lengths = (np.array([x], np.int32) for x in (self._q_lengths, self._kv_lengths))
        allows = np.frombuffer(self._allows, bool).reshape(1, q_lengths.size, kv_lengths.size)
        return Runs(q_lengths, kv_lengths, allows, *self.shape[2:])

    def _outline(self, sample: int, head: int) -> Outline:
        runs = self._layout()
        return _numbered_outline(self, (runs.q_lengths, runs.kv_lengths, runs.allows), sample)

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

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return max(len(leaf) for leaf in jax.tree.leaves(self._with_batch_axis())), 1, *self._capacities

    def _with_batch_axis(self) -> "PaddedRunMask":
        q_lengths, kv_lengths = (x.reshape(-1, x.shape[-1]) for x in (self._q_lengths, self._kv_lengths))
        allows = self._allows.reshape(-1, *self._allows.shape[-2:])
        return PaddedRunMask(q_lengths, kv_lengths, allows, self._capacities)

    def _layout(self) -> Runs:
        q_lengths, kv_lengths, allows = map(jnp.asarray, jax.tree.leaves(self))
        return Runs(q_lengths, kv_lengths, allows, *self._capacities)

    def _outline(self, sample: int, head: int) -> Outline:
        return _numbered_outline(self, (self._q_lengths, self._kv_lengths, self._allows), sample)

    def __repr__(self) -> str:
        lengths = f"lengths={brief(self._q_lengths)}, kv_lengths={brief(self._kv_lengths)}"
        return f"run_mask({lengths}; capacity {self._capacities[0]} x {self._capacities[1]} rows)"


def everything(q_rows: int, kv_rows: int) -> StaticRunMask:
    """No mask, as a mask."""
    return StaticRunMask((q_rows,), (kv_rows,), np.ones(1, bool).tobytes())


def _checked_lengths(name: str, lengths: Any, capacity_name: str, capacity: Any) -> tuple[AnyArray, int]:
    """The lengths as a leaf, and the rows of the arrays they describe."""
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


def run_mask(
    lengths: Any,
    allows: Any,
    *,
    kv_lengths: Any = None,
    capacity: int | None = None,
    kv_capacity: int | None = None,
) -> Mask:
    """A mask over consecutive runs of rows.

    Args:
        lengths: the rows in each run of queries, [runs] or [batch, runs]. A run may be empty.
        allows: bool [q runs, kv runs] or [batch, q runs, kv runs]: whether that run sees that one.
        kv_lengths: the runs of keys, if they are not the same.
        capacity: the rows of q: the runs, then padding. With it the other arguments may be traced or
            per sample, and new values do not recompile.
        kv_capacity: the rows of k and v. Defaults to `capacity`.
    """
    q_leaf, q_rows = _checked_lengths("lengths", lengths, "capacity", capacity)
    kv_leaf, kv_rows = _checked_lengths(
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
    q_leaf, kv_leaf, allows = checks.with_common_batch(lengths=q_leaf, kv_lengths=kv_leaf, allows=allows)

    if capacity is not None or kv_capacity is not None:
        return PaddedRunMask(q_leaf, kv_leaf, allows, (q_rows, kv_rows))
    if checks.is_traced(allows) or len(allows) > 1:
        came = "a traced value" if len(allows) == 1 else f"a batch of {len(allows)}"
        raise ValueError(f"allows must be concrete and [q runs, kv runs], got {came}{_NEEDS_CAPACITY}")
    return StaticRunMask(tuple(q_leaf[0].tolist()), tuple(kv_leaf[0].tolist()), allows.tobytes())
