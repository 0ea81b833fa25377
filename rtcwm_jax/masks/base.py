"""The `Mask` base class, and the functions that turn any mask into tables, arrays and charts."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from pallas_kernels.bits import AnyArray
from pallas_kernels.tables import TileMap, count_tiles
from rtcwm_jax.checks import is_traced, static_int, usual_modes
from rtcwm_jax.masks.pictures.chart import MAX_CELLS, Chart, Range
from rtcwm_jax.masks.pictures.outline import Outline, chart_of, check_tile_count, checked_view
from rtcwm_jax.masks.tables.explicit_axes import on_any_mesh, split_of
from rtcwm_jax.masks.tables.layout import TILE, Layout, TileFlags

QueryFlags = Bool[Array, "#batch #heads q_rows"]
QueryGroup = tuple[QueryFlags, "Mask"]  # These are some of the queries, and a mask that is right for them.


class Mask(abc.ABC):
    """A frozen pytree that says which keys each query sees.

    `a & b`, `a | b` and `~a` are masks too, and one operand may be a 4-D bool array. Rows that are padding
    in any operand stay padding.

    Every leaf has the batch as its first axis. Leaves of four axes have the heads as their second.
    """

    __array_ufunc__ = None  # With this, NumPy leaves `array & mask` to the mask.

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of `to_dense()`, which is (batch or 1, heads or 1, q rows, kv rows)."""

    @abc.abstractmethod
    def _layout(self) -> Layout: ...

    def _outline(self, sample: int, head: int) -> Outline:
        """Returns what a picture shows of one sample and head. The mask must be concrete."""
        raise NotImplementedError(f"a {type(self).__name__} has no picture")

    @property
    def _blocks(self) -> tuple[int, int] | None:
        """The (queries, keys) in a block, if the mask keeps scattered blocks. Larger tiles would add work."""
        return None

    @property
    def _documents(self) -> int:
        """How many packed documents there are at most, each of which sees only itself, or 1 if unknown."""
        return 1

    def _finite_keys(self) -> Bool[AnyArray, "batch kv_rows"] | None:
        """Returns False for keys that may hold NaN although they precede the padding, or None if none can."""
        return None

    def _may_be_self_attention(self) -> Bool[AnyArray, " #batch"]:
        """Returns False where a plain mask shows that its keys are other tokens than its queries."""
        return np.ones(1, bool)

    def _plain_masks(self) -> "Iterator[tuple[Mask, int]]":
        """Yields the masks that this one combines, or itself, each with its depth in the expression."""
        yield self, 0

    def _map_plain_masks(self, function: "Callable[[Mask], Mask]") -> "Mask":
        return function(self)

    def _query_groups(self) -> list[QueryGroup]:
        """Returns groups with smaller tables than its own, if any. A query in none of them sees no key."""
        return []

    def _tile_flags(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        return layout_of(self).tiles(block_q, block_kv)

    def _is_inside(self, other: Any) -> bool:
        """Says whether `self & other` is known to be `self`, which saves building `other`'s tables twice."""
        return False

    def _check_broadcast(self, batch: int, heads: int) -> None:
        """Raises if it has one sample or head, which must not stand for this many."""
        return

    def _with_batch_axis(self) -> "Mask":
        """Restores the batch axis that `vmap` or `scan` over a mask takes off its leaves."""
        return self

    def _examined(self) -> "Mask":
        """Returns the same mask, with what its concrete values imply for its tables in static fields.

        The result lasts for one call and never reaches users, who may stack masks or swap their leaves.
        """
        return self

    def to_dense(self) -> Bool[Array, "batch heads q_rows kv_rows"]:
        """Returns the mask as a boolean array, for small cases and tests. Attention never builds this."""
        return _evaluate(_dense, self)

    def tiles(
        self, block_q: int = 128, block_kv: int = 128
    ) -> tuple[Bool[Array, "batch heads q_tiles kv_tiles"], Bool[Array, "batch heads q_tiles kv_tiles"]]:
        """Returns (full, partial): the tiles that allow all their pairs inside the array, and only some."""
        return _evaluate(_tiles, self, static_int("block_q", block_q, 1), static_int("block_kv", block_kv, 1))

    def __and__(self, other: "Mask | AnyArray") -> "Mask":
        return _combine("&", self, other)

    def __rand__(self, other: AnyArray) -> "Mask":
        return _combine("&", other, self)

    def __or__(self, other: "Mask | AnyArray") -> "Mask":
        return _combine("|", self, other)

    def __ror__(self, other: AnyArray) -> "Mask":
        return _combine("|", other, self)

    def __invert__(self) -> "Mask":
        return _combine("~", self)

    def __bool__(self) -> bool:
        raise ValueError(
            "a mask has no truth value, so `and`, `or`, `not` and `if` cannot take one. Combine masks with "
            "&, | and ~, and test for one with `mask is not None`"
        )

    def _repr_html_(self) -> str | None:
        if is_traced(self):
            return None
        from rtcwm_jax.masks.pictures.drawing import as_html  # matplotlib is slow to import.

        own = self._blocks or (TILE, TILE)
        too_fine = max(self.shape[2:]) > MAX_CELLS * min(own)
        return as_html(chart(self, (TILE, TILE) if too_fine else own), repr(self))


def _combine(sign: Literal["&", "|", "~"], *operands: Any) -> Mask:
    from rtcwm_jax.masks.combination import combine  # A combination is itself a `Mask`.

    return combine(sign, *operands)


@functools.lru_cache(maxsize=16)
def _static_layout(mask: Mask) -> Layout:
    """Caches layouts, so that equal static masks share their tables."""
    return mask._layout()


def layout_of(mask: Mask) -> Layout:
    return mask._with_batch_axis()._layout() if jax.tree.leaves(mask) else _static_layout(mask)


def tile_map(mask: Mask, block_q: int, block_kv: int, is_causal: bool = False) -> TileMap:
    """Builds the table that a kernel reads, in which the keys past the array's end are masked too."""
    layout = layout_of(mask)
    diagonal = None
    if is_causal:
        q_rows, kv_rows = layout.real_rows() or np.array(mask.shape[2:], np.int32)[:, None]
        diagonal = kv_rows - q_rows
    return layout.exact_map(block_q, block_kv, mask.shape[3], diagonal)


def chart(
    mask: Mask,
    blocks: Range,
    queries: Range | None = None,
    keys: Range | None = None,
    sample: int = 0,
    head: int = 0,
    head_dim: int = 128,
) -> Chart:
    """Returns what `plot_mask` draws for the same arguments."""
    if is_traced(mask):
        raise ValueError("mask must be concrete to be drawn, got a traced one; return it from jit first")
    batch, heads, q_rows, kv_rows = mask.shape
    blocks = static_int("block_q", blocks[0], 1), static_int("block_kv", blocks[1], 1)
    check_tile_count((q_rows, kv_rows), blocks)
    views = checked_view("queries", queries, q_rows), checked_view("keys", keys, kv_rows)
    sample, head = static_int("sample", sample, 0, batch - 1), static_int("head", head, 0, heads - 1)
    choices = (("sample", sample, batch), ("head", head, heads))
    which = "".join(f"{name} {index} of {count}, " for name, index, count in choices if count > 1)
    outline = mask._with_batch_axis()._outline(sample, head)
    return chart_of(outline, (q_rows, kv_rows), blocks, views, static_int("head_dim", head_dim, 1), which)


def _where_valid(layout: Layout, flags: Any) -> Any:
    """Clears the flags of invalid samples, since booleans have no NaN to mark them with."""
    return jax.tree.map(lambda x: x & layout.valid()[:, None, None, None], flags)


def _dense(mask: Mask) -> Any:
    if 0 in mask.shape:
        return np.zeros(mask.shape, bool)
    layout = layout_of(mask)
    return _where_valid(layout, layout.allowed(*(np.arange(rows, dtype=np.int32) for rows in mask.shape[2:])))


def _tiles(mask: Mask, block_q: int, block_kv: int) -> Any:
    batch, heads, q_rows, kv_rows = mask.shape
    if 0 in (batch, heads):
        grid = count_tiles(q_rows, block_q), count_tiles(kv_rows, block_kv)
        return (np.zeros((batch, heads, *grid), bool),) * 2
    # A tile larger than the array is as full as one that just fits, whose partial masks are smaller.
    return _where_valid(layout_of(mask), mask._tile_flags(min(block_q, q_rows), min(block_kv, kv_rows)))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _compiled(function: Any, mask: Mask, sizes: tuple[int, ...]) -> Any:
    leaves = jax.tree.leaves(mask)
    batch = next(filter(None, (split_of(leaf, 0) for leaf in leaves)), None)
    heads = next(filter(None, (split_of(leaf, 1) for leaf in leaves if leaf.ndim == 4)), None)
    return on_any_mesh(lambda mask: function(mask, *sizes), batch, heads, mask)


@usual_modes()
def _evaluate(function: Any, mask: Mask, *sizes: int) -> Any:
    if jax.tree.leaves(mask):
        return _compiled(function, mask._with_batch_axis()._examined(), sizes)
    return jax.tree.map(jnp.asarray, function(mask, *sizes))  # A static mask needs no compilation.


def brief(leaf: Any) -> str:
    """Formats a leaf's values for a repr. The leaf may also be a tracer, or one of JAX's placeholders."""
    if is_traced(leaf) or not isinstance(leaf, np.ndarray | jax.Array):
        return "traced" if is_traced(leaf) else str(leaf)
    return np.array2string(
        np.asarray(leaf).squeeze(), separator=", ", threshold=8, max_line_width=10**6
    ).replace("\n", "")
