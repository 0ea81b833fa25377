"""Combinations of masks: `a & b`, `a | b` and `~a`."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import TileMap
from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask, QueryGroup, layout_of
from rtcwm_jax.masks.block_selection import pair_mask
from rtcwm_jax.masks.pictures.outline import Outline, outline_of, with_padding
from rtcwm_jax.masks.query_padding import split_queries, tiles_of_groups
from rtcwm_jax.masks.tables.algebra import OPERATORS, Inverted, Joined, Sign
from rtcwm_jax.masks.tables.blocks import Blocks
from rtcwm_jax.masks.tables.intervals import Intervals, overlap
from rtcwm_jax.masks.tables.layout import Diagonal, Layout, RealLengths, TileFlags, unmasked_if_invalid
from rtcwm_jax.masks.tables.runs import Runs
from rtcwm_jax.masks.tables.segments import Segments

MAX_OPERANDS = 1024
MAX_DEPTH = 32


def _mask_padding(layout: Layout, real: Sequence[Int32[AnyArray, " batch"]], rows: tuple[int, int]) -> Layout:
    """Returns `layout` with all but the first `real` queries and keys masked."""
    one_run = Runs(real[0][:, None], real[1][:, None], namespace(*real).ones((1, 1, 1), bool), *rows)
    return Joined("&", [layout, one_run])


def _merge_blocks(sign: Sign, parts: list[Layout]) -> list[Layout]:
    """Combines grids of equal blocks directly. Two key paddings would take a bit for every pair."""
    grids: dict[tuple[int, int], Blocks] = {}
    for part in parts:
        if (
            type(part) is Blocks
            and (first := grids.setdefault((part.block_q, part.block_kv), part)) is not part
        ):
            keep = OPERATORS[sign](first.keep, part.keep)
            grids[part.block_q, part.block_kv] = dataclasses.replace(first, keep=keep)
    return [*(part for part in parts if type(part) is not Blocks), *grids.values()]


def _merge_intervals(parts: list[Layout]) -> list[Layout]:
    """Intersects intervals directly, so that causal & documents builds one table and not three."""
    intervals = [part for part in parts if isinstance(part, Intervals)]
    others = [part for part in parts if not isinstance(part, Intervals)]
    for index, part in enumerate(others):
        if isinstance(part, Segments) and intervals:
            others[index] = dataclasses.replace(part, outer=overlap([part.outer, *intervals]))
            return others
    return [overlap(intervals), *others] if len(intervals) > 1 else parts


@dataclasses.dataclass(frozen=True)
class _TracedExpression(Layout):
    """A traced combination. A row is padding, and a sample invalid, if it is so in any operand."""

    expression: Layout
    operands: Sequence[Layout]
    rows: tuple[int, int]
    may_allow_padding: bool

    def valid(self) -> Bool[AnyArray, " batch"]:
        return functools.reduce(operator.and_, (operand.valid() for operand in self.operands))

    def real_rows(self) -> RealLengths:
        padded = [real for operand in self.operands if (real := operand.real_rows())]
        if not padded:
            return None
        real_q, real_kv = (
            jnp.where(self.valid(), functools.reduce(jnp.minimum, counts), rows)
            for counts, rows in zip(zip(*padded, strict=True), self.rows, strict=True)
        )
        return real_q, real_kv

    def _with_padding_masked(self) -> Layout:
        real = self.may_allow_padding and self.real_rows()
        return _mask_padding(self.expression, real, self.rows) if real else self.expression

    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[Array, "batch heads queries keys"]:
        return self._with_padding_masked().allowed(queries, keys)

    def tile_map(self, block_q: int, block_kv: int) -> TileMap:
        return unmasked_if_invalid(self._with_padding_masked().tile_map(block_q, block_kv), self.valid())

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        layout = self._with_padding_masked()
        return unmasked_if_invalid(layout.exact_map(block_q, block_kv, kv_rows, diagonal), self.valid())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Combination(Mask):
    _operands: tuple[Mask, ...]  # None of them is a combination with the same operator.
    _sign: Literal["&", "|", "~"] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, heads, q_rows, kv_rows = map(checks.broadcast_size, *(x.shape for x in self._operands))
        return batch, heads, q_rows, kv_rows

    def _map_plain_masks(self, function: Callable[[Mask], Mask]) -> "Combination":
        return Combination(tuple(x._map_plain_masks(function) for x in self._operands), self._sign)

    def _with_batch_axis(self) -> "Combination":
        return self._map_plain_masks(lambda mask: mask._with_batch_axis())

    def _check_broadcast(self, batch: int, heads: int) -> None:
        for operand in self._operands:
            operand._check_broadcast(batch, heads)

    def _examined(self) -> "Combination":
        return self._map_plain_masks(lambda mask: mask._examined())

    def _query_groups(self) -> list[QueryGroup]:
        groups = split_queries(self._operands if self._sign == "&" else [self])
        return [(queries, Combination(tuple(operands), "&")) for queries, operands in groups]

    def _tile_flags(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        groups = self._query_groups()
        return (
            tiles_of_groups(groups, block_q, block_kv) if groups else super()._tile_flags(block_q, block_kv)
        )

    def _plain_masks(self) -> Iterator[tuple[Mask, int]]:
        return ((mask, depth + 1) for operand in self._operands for mask, depth in operand._plain_masks())

    def _expression(self, layout_for: Callable[[Mask], Layout]) -> Layout:
        parts = [
            x._expression(layout_for) if isinstance(x, Combination) else layout_for(x) for x in self._operands
        ]
        if self._sign == "~":
            (part,) = parts
            return dataclasses.replace(part, keep=~part.keep) if type(part) is Blocks else Inverted(part)
        parts = _merge_blocks(self._sign, parts)
        parts = _merge_intervals(parts) if self._sign == "&" else parts
        return parts[0] if len(parts) == 1 else Joined(self._sign, parts)

    def _layout(self) -> Layout:
        layouts = {id(mask): layout_of(mask) for mask, _ in self._plain_masks()}
        expression = self._expression(lambda mask: layouts[id(mask)])
        if expression.static:
            return expression
        nested = any(isinstance(x, Combination) and jax.tree.leaves(x) for x in self._operands)
        return _TracedExpression(
            expression, list(layouts.values()), self.shape[2:], nested or self._sign != "&"
        )

    @property
    def _blocks(self) -> tuple[int, int] | None:
        sparse_blocks = [blocks for operand in self._operands if (blocks := operand._blocks)]
        if not sparse_blocks:
            return None
        block_q, block_kv = (math.gcd(*sizes) for sizes in zip(*sparse_blocks, strict=True))
        return block_q, block_kv

    @property
    def _documents(self) -> int:
        return max(operand._documents for operand in self._operands) if self._sign == "&" else 1

    def _finite_keys(self) -> Bool[AnyArray, "batch kv_rows"] | None:
        if self._sign != "&":
            return None
        known = [keys for operand in self._operands if (keys := operand._finite_keys()) is not None]
        return functools.reduce(operator.and_, known) if known else None

    def _outline(self, sample: int, head: int) -> Outline:
        rows = self.shape[2:]
        outlines = {
            id(mask): mask._outline(sample % mask.shape[0], head % mask.shape[1])
            for mask, _ in self._plain_masks()
        }
        real = np.min([outline.real or rows for outline in outlines.values()], axis=0).astype(np.int32)
        layout = _mask_padding(
            self._expression(lambda mask: outlines[id(mask)].layout), list(real[:, None]), rows
        )
        named = next((x for x in outlines.values() if x.q_bands), None)
        if named is None:
            return outline_of(layout, rows)
        return outline_of(
            layout, rows, *map(with_padding, (named.q_bands, named.kv_bands), real.tolist(), rows)
        )

    def __repr__(self) -> str:
        texts = [f"({x!r})" if isinstance(x, Combination) else repr(x) for x in self._operands]
        return f"~{texts[0]}" if self._sign == "~" else f" {self._sign} ".join(texts)


def _as_masks(sign: str, operands: Sequence[Any]) -> list[Mask]:
    """Checks that the operands, at least one of which is a mask, agree in shape. Arrays become masks."""
    shapes = [x.shape for x in operands]
    rows = next(x.shape[2:] for x in operands if isinstance(x, Mask))
    for x in operands:
        broadcast = () if isinstance(x, Mask) else (1,)
        if len(x.shape) == 4 and any(
            n not in (m, *broadcast) for n, m in zip(x.shape[2:], rows, strict=True)
        ):
            sizes = " and ".join(f"{shape[2]} x {shape[3]}" for shape in shapes)
            raise ValueError(f"the operands of {sign} must be for the same rows, got {sizes}")
    masks = [
        x._with_batch_axis()
        if isinstance(x, Mask)
        else pair_mask(x.copy() if isinstance(x, np.ndarray) else x, *rows)
        for x in operands
    ]
    for axis, name in enumerate(("batch", "heads")):
        if len({shape[axis] for shape in shapes} - {1}) > 1:
            sizes = " and ".join(str(shape[axis]) for shape in shapes)
            raise ValueError(f"the operands of {sign} must have the same {name}, or 1, got {sizes}")
    batch, heads = (checks.broadcast_size(*(shape[axis] for shape in shapes)) for axis in (0, 1))
    for mask in masks:
        mask._check_broadcast(batch, heads)
    # With one batch size in all leaves, `vmap`, `scan` and `shard_map` can take the result apart.
    return jax.tree.map(lambda leaf: checks.with_batch(leaf, batch), masks)


def combine(sign: Literal["&", "|", "~"], *operands: Any) -> Mask:
    if not all(isinstance(x, Mask | np.ndarray | jax.Array) for x in operands):
        return NotImplemented  # type: ignore[no-any-return]
    for inner, outer in (operands, operands[::-1]) if sign == "&" else ():
        if isinstance(inner, Mask) and inner._is_inside(outer):
            return inner
    flat: list[Mask] = []
    for mask in _as_masks(sign, operands):
        if not isinstance(mask, Combination) or mask._sign != sign:
            flat.append(mask)
        elif sign == "~":
            return mask._operands[0]
        else:
            flat += mask._operands
    combination = Combination(tuple(flat), sign)
    depths = [depth for _, depth in combination._plain_masks()]
    if len(depths) > MAX_OPERANDS or max(depths) > MAX_DEPTH:
        raise ValueError(
            f"a combination takes up to {MAX_OPERANDS} masks, nested {MAX_DEPTH} deep, got {len(depths)} "
            f"nested {max(depths)} deep; write it as one rule for masks.from_function"
        )
    return combination
