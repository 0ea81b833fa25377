"""`from_function`: a mask given by a rule like FlexAttention's `mask_mod`, and stored as a table."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32

from pallas_kernels.bits import WORD, AnyArray
from pallas_kernels.tables import EMPTY, TileMap
from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.pictures.outline import Outline, outline_of
from rtcwm_jax.masks.tables.layout import TILE
from rtcwm_jax.masks.tables.partial_masks import distinct
from rtcwm_jax.masks.tables.stored import ChosenTable, StoredTable
from rtcwm_jax.masks.tables.tabulate import MaskMod, Shape, reads, tabulate, tile_grid

# The mask index of this many tiles takes 512 MiB, and is a constant of every program that uses the mask.
MAX_TILES = 2**27
# Narrow tiles pay if they skip a tenth of the work that tiles three times as wide would do.
_FINE_BLOCK_KV, _MAX_FINE_SHARE = 64, 0.9
_ARGUMENTS = {"batch": "sample", "heads": "head"}  # These counts go with the rule's first two arguments.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class StaticRuleMask(Mask):
    """A rule's table. Inside a `RuleMask`, its head axis runs over that mask's distinct tables."""

    _shape: Shape
    _mask_index: bytes
    _partial_masks: bytes

    @property
    def shape(self) -> Shape:
        return self._shape

    def _layout(self) -> StoredTable:
        mask_index = np.frombuffer(self._mask_index, np.int32).reshape(tile_grid(self._shape))
        partial_masks = np.frombuffer(self._partial_masks, np.uint32).reshape(1, -1, TILE, TILE // WORD)
        return StoredTable(TileMap(mask_index, partial_masks, TILE), *self._shape[2:])

    @property
    def _blocks(self) -> tuple[int, int] | None:
        active = layout_of(self).tile_map(TILE, _FINE_BLOCK_KV).mask_index != EMPTY
        starts = np.arange(0, active.shape[3], 3)
        coarse = np.logical_or.reduceat(active, starts, axis=3).sum((0, 1, 2)) @ np.diff(
            starts, append=active.shape[3]
        )
        return (TILE, _FINE_BLOCK_KV) if active.sum() < _MAX_FINE_SHARE * coarse else None

    def _outline(self, sample: int, head: int) -> Outline:
        stored = self._layout()
        table = dataclasses.replace(stored.table, mask_index=stored.table.mask_index[:, head, None])
        return outline_of(dataclasses.replace(stored, table=table), self._shape[2:])

    def __repr__(self) -> str:
        return f"from_function({self._shape[2]} x {self._shape[3]} rows)"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RuleMask(Mask):
    """A rule with several samples or heads. A leaf picks their tables, so it can be mapped or sharded."""

    _choice: Int32[AnyArray, "batch heads 1 1"]
    _tables: StaticRuleMask = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        batch, heads = (1, *self._choice.shape)[-4:-2]
        return batch, heads, *self._tables.shape[2:]

    def _with_batch_axis(self) -> "RuleMask":
        return jax.tree.map(lambda choice: choice[None] if choice.ndim == 3 else choice, self)

    def _layout(self) -> ChosenTable:
        return ChosenTable(layout_of(self._tables), jnp.asarray(self._choice)[:, :, 0, 0])

    @property
    def _blocks(self) -> tuple[int, int] | None:
        return self._tables._blocks

    def _outline(self, sample: int, head: int) -> Outline:
        return self._tables._outline(0, np.asarray(self._choice)[sample, head].item())

    def __repr__(self) -> str:
        return f"{repr(self._tables)[:-1]}; batch and heads {list(np.shape(self._choice)[:-2])})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class UnsharedRuleMask(RuleMask):
    """A rule that reads the sample or the head, and was evaluated for only one."""

    _single: tuple[str, ...] = dataclasses.field(metadata={"static": True})  # "batch", "heads" or both.

    def _check_broadcast(self, batch: int, heads: int) -> None:
        for name, count in (("batch", batch), ("heads", heads)):
            if name in self._single and count not in (0, 1):
                raise ValueError(
                    f"from_function was given {name}=1, and its rule reads the {_ARGUMENTS[name]}, so its "
                    f"mask cannot serve {count}. Pass {name}={count}, or a rule that ignores that argument"
                )


def from_function(
    rule: MaskMod,
    rows: int,
    *,
    kv_rows: int | None = None,
    batch: int | None = None,
    heads: int | None = None,
) -> Mask:
    """The mask of a rule, like FlexAttention's `mask_mod`. The rule is evaluated now, and never in a call.

    Args:
        rule: `rule(sample, head, query, key)` gets int32 arrays that broadcast, and returns whether each
            query sees each key. It may index arrays that it closes over, unless they are traced. A rule that
            indexes NumPy arrays runs in NumPy, which is slower.
        rows: the rows of q.
        kv_rows: the rows of k and v, if they differ.
        batch, heads: how many samples and heads there are. A rule that reads one needs its count, and its
            mask then serves only that many.
    """
    if not callable(rule):
        raise TypeError(f"rule must be a function of (sample, head, query, key), got {type(rule).__name__}")
    given = {"batch": batch, "heads": heads}
    batch, heads = (1 if count is None else count for count in (batch, heads))
    sizes = {"batch": batch, "heads": heads, "rows": rows, "kv_rows": rows if kv_rows is None else kv_rows}
    batch, heads, rows, kv_rows = (checks.static_int(name, size, 1) for name, size in sizes.items())
    if (total := math.prod(tile_grid((batch, heads, rows, kv_rows)))) > MAX_TILES:
        raise ValueError(
            f"from_function stores up to {MAX_TILES:,} tiles of {TILE} x {TILE}, and {batch} samples of "
            f"{heads} heads of {rows} x {kv_rows} rows have {total:,}"
        )
    single = tuple(name for at, name in enumerate(given) if sizes[name] == 1 and reads(rule, at))
    for name in single:
        if given[name] is None:
            raise ValueError(
                f"rule reads the {_ARGUMENTS[name]}, so from_function needs {name}=, their number in the call"
            )
    table = tabulate(rule, (batch, heads, rows, kv_rows))
    mask_index, choice = distinct(table.mask_index.reshape(batch * heads, -1))
    tables = StaticRuleMask(
        (1, len(mask_index), rows, kv_rows), mask_index.tobytes(), table.partial_masks.tobytes()
    )
    choice = choice.reshape(batch, heads, 1, 1)
    if single:
        return UnsharedRuleMask(choice, tables, single)
    return tables if batch == heads == 1 else RuleMask(choice, tables)
