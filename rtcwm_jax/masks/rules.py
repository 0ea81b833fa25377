"""`from_function`: a rule over row numbers, evaluated once into a table.

The rule runs on the default device, a stripe of tiles at a time. Only a fingerprint of each tile comes back
to the host, and then the bits of one tile for each distinct fingerprint.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt32

from pallas_kernels import bits
from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, TileMap, count_tiles, number_tiles
from rtcwm_jax import checks
from rtcwm_jax.masks.bank import distinct, number_items
from rtcwm_jax.masks.base import Mask, layout_of
from rtcwm_jax.masks.outline import TILE, Outline, outline_of
from rtcwm_jax.masks.stored import Chosen, Stored

Rule = Callable[[Any, Any, Any, Any], Any]
Shape = tuple[int, int, int, int]
# Tiles, numbered through [batch, heads, q tiles, kv tiles].
Stripe = Int32[AnyArray, " tiles"]
# Their patterns, and for each its state followed by its fingerprint.
Evaluated = tuple[UInt32[Array, "tiles rows words"], UInt32[Array, "tiles 5"]]

# An int32 for each pair of a stripe takes 128 MiB.
_STRIPE_TILES = 2048
# These take 512 MiB each, and are constants of every program that uses the mask.
MAX_TILES = 2**27
MAX_PATTERNS = 2**18
_WORDS = TILE // bits.WORD
# Fine tiles pay where they leave out a tenth of what tiles three times as wide would visit.
_FINE_KEYS, _WORTH_FOLLOWING = 64, 0.9
_TRACED = (
    "from_function's rule closes over a traced value, but it is evaluated once, before any call. Build "
    "the mask outside jit, and combine it by & or | with masks that may be traced: masks.documents, "
    "run_mask and df_mask with a capacity, a BlockSelection or a bool array"
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class StaticRuleMask(Mask):
    """Inside a `RuleMask`, its heads are that mask's distinct tables."""

    _shape: Shape
    _slots: bytes
    _patterns: bytes

    @property
    def shape(self) -> Shape:
        return self._shape

    def _layout(self) -> Stored:
        slots = np.frombuffer(self._slots, np.int32).reshape(_grid(self._shape))
        patterns = np.frombuffer(self._patterns, np.uint32).reshape(1, -1, TILE, _WORDS)
        return Stored(TileMap(slots, patterns, TILE), *self._shape[2:])

    @property
    def _blocks(self) -> tuple[int, int] | None:
        live = layout_of(self).tile_map(TILE, _FINE_KEYS).slots != EMPTY
        starts = np.arange(0, live.shape[3], 3)
        coarse = np.logical_or.reduceat(live, starts, axis=3).sum((0, 1, 2)) @ np.diff(
            starts, append=live.shape[3]
        )
        return (TILE, _FINE_KEYS) if live.sum() < _WORTH_FOLLOWING * coarse else None

    def _outline(self, sample: int, head: int) -> Outline:
        stored = self._layout()
        table = dataclasses.replace(stored.table, slots=stored.table.slots[:, head, None])
        return outline_of(dataclasses.replace(stored, table=table), self._shape[2:])

    def __repr__(self) -> str:
        return f"from_function({self._shape[2]} x {self._shape[3]} rows)"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RuleMask(Mask):
    """A rule with several samples or heads. Its leaf lets `vmap` and devices take those apart."""

    _choice: Int32[AnyArray, "batch heads 1 1"]
    _tables: StaticRuleMask = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        batch, heads = (1, *self._choice.shape)[-4:-2]
        return batch, heads, *self._tables.shape[2:]

    def _with_batch_axis(self) -> "RuleMask":
        return jax.tree.map(lambda choice: choice[None] if choice.ndim == 3 else choice, self)

    def _layout(self) -> Chosen:
        return Chosen(layout_of(self._tables), jnp.asarray(self._choice)[:, :, 0, 0])

    @property
    def _blocks(self) -> tuple[int, int] | None:
        return self._tables._blocks

    def _outline(self, sample: int, head: int) -> Outline:
        return self._tables._outline(0, np.asarray(self._choice)[sample, head].item())

    def __repr__(self) -> str:
        return f"{repr(self._tables)[:-1]}; batch and heads {list(np.shape(self._choice)[:-2])})"


def _grid(shape: Shape) -> Shape:
    return *shape[:2], count_tiles(shape[2], TILE), count_tiles(shape[3], TILE)


def _allowed(rule: Rule, shape: Shape, stripe: Stripe) -> Bool[AnyArray, "#tiles #rows #columns"]:
    """The rule's checked answer. It is never asked about a row past the end."""
    xp, inside = namespace(stripe), np.arange(TILE, dtype=np.int32)
    sample, head, q_tile, kv_tile = (
        x.astype(np.int32)[:, None, None] for x in xp.unravel_index(stripe, _grid(shape))
    )
    queries = xp.minimum(q_tile * TILE + inside[None, :, None], shape[2] - 1)
    keys = xp.minimum(kv_tile * TILE + inside[None, None, :], shape[3] - 1)
    answer = rule(sample, head, queries, keys)
    dtype = getattr(answer, "dtype", type(answer).__name__)
    if dtype != "bool":
        raise TypeError(f"rule must return booleans, got {dtype}; compare, as in `x != 0` or `bias == 0`")
    whole, given = (len(stripe), TILE, TILE), np.shape(answer)
    if len(given) not in (0, 3) or any(n not in (1, m) for n, m in zip(given, whole, strict=False)):
        raise ValueError(
            f"rule must return one boolean for each pair, in the shape {whole} that its arguments "
            f"broadcast to, got shape {given}"
        )
    return answer


def _scramble(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """One to one, and each bit of x changes about half of the result's. MurmurHash3's constants."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


@functools.partial(jax.jit, static_argnums=1)
def _summarize(allowed: Bool[Array, "#tiles #rows #columns"], tiles: int) -> Evaluated:
    patterns = bits.pack(jnp.broadcast_to(allowed, (tiles, TILE, TILE)))
    state = jnp.minimum(number_tiles(patterns[None], TILE, FIRST_PARTIAL)[0], FIRST_PARTIAL)
    salts = np.random.default_rng(0).integers(2**32, size=(2, 1, 4, TILE * _WORDS), dtype=np.uint32)
    mixed = _scramble(_scramble(patterns.reshape(tiles, 1, -1) ^ salts[0]) + salts[1])
    return patterns, jnp.column_stack([state.astype(jnp.uint32), mixed.sum(2, dtype=jnp.uint32)])


def _evaluator(rule: Rule, shape: Shape, tiles: int) -> Callable[[Stripe], Evaluated]:
    def eagerly(stripe: Stripe) -> Evaluated:
        if checks.is_traced(allowed := _allowed(rule, shape, stripe)):
            raise ValueError(_TRACED)
        return _summarize(allowed, tiles)

    try:
        traced = jax.make_jaxpr(lambda stripe: _summarize(_allowed(rule, shape, stripe), tiles))(
            jax.ShapeDtypeStruct((tiles,), np.int32)
        )
    except jax.errors.TracerArrayConversionError:  # it indexes a NumPy array, so it gets NumPy's indices
        return eagerly
    except (jax.errors.TracerBoolConversionError, ValueError) as error:
        if isinstance(error, ValueError) and "truth value" not in str(error):
            raise
        raise TypeError(
            "rule gets arrays: use &, |, ~ and jnp.where in place of and, or, not, if and a < b < c"
        ) from error
    if checks.is_traced(traced.consts):
        raise ValueError(_TRACED)
    # The arrays that it closes over are arguments, so that the compiler does not copy or fold them.
    compiled = jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
    return functools.partial(compiled, jax.device_put(traced.consts))


def _tabulate(rule: Rule, shape: Shape) -> TileMap:
    total = math.prod(_grid(shape))
    size = min(_STRIPE_TILES, count_tiles(total, 8))
    evaluate = _evaluator(rule, shape, size)

    def in_stripes(tiles: Stripe, part: int) -> np.ndarray:
        """One `part` of `Evaluated`, for up to a stripe of tiles."""
        return np.asarray(evaluate(np.pad(tiles, (0, size - len(tiles)), mode="edge"))[part])[: len(tiles)]

    slots = np.empty(total, np.int32)
    fingerprints: dict[bytes, int] = {}
    examples = np.empty(min(total, MAX_PATTERNS), np.int32)
    for start in range(0, total, size):
        stripe = np.arange(start, min(start + size, total), dtype=np.int32)
        summary = in_stripes(stripe, 1)
        partial = summary[:, 0] == FIRST_PARTIAL
        numbers = number_items(summary[partial, 1:], fingerprints)
        if len(fingerprints) > MAX_PATTERNS:
            raise ValueError(
                f"rule makes more than {MAX_PATTERNS:,} different partial tiles of {TILE} x {TILE}, which is "
                "too irregular to store; keep whole tiles, or combine simpler masks by & and |"
            )
        slots[stripe] = summary[:, 0]
        slots[stripe[partial]] += numbers
        examples[numbers] = stripe[partial]

    patterns = np.empty((len(fingerprints), TILE, _WORDS), np.uint32)
    for start in range(0, len(patterns), size):
        patterns[start : start + size] = in_stripes(examples[: len(patterns)][start : start + size], 0)
    return TileMap.of(slots.reshape(_grid(shape)), patterns[None], TILE)


def from_function(
    rule: Rule, rows: int, *, kv_rows: int | None = None, batch: int = 1, heads: int = 1
) -> Mask:
    """The mask of a rule, like FlexAttention's `mask_mod`. The rule is evaluated now, and never in a call.

    Args:
        rule: `rule(sample, head, query, key)` gets int32 arrays that broadcast, and returns whether each
            query sees each key. It may index arrays that it closes over, unless they are traced. A rule that
            indexes NumPy arrays runs in NumPy, which is slower.
        rows: the rows of q.
        kv_rows: the rows of k and v, if they differ.
        batch, heads: how many samples and heads the rule tells apart.
    """
    if not callable(rule):
        raise TypeError(f"rule must be a function of (sample, head, query, key), got {type(rule).__name__}")
    sizes = {"batch": batch, "heads": heads, "rows": rows, "kv_rows": rows if kv_rows is None else kv_rows}
    batch, heads, rows, kv_rows = (checks.static_int(name, size, 1) for name, size in sizes.items())
    if (total := math.prod(_grid((batch, heads, rows, kv_rows)))) > MAX_TILES:
        raise ValueError(
            f"from_function stores up to {MAX_TILES:,} tiles of {TILE} x {TILE}, and {batch} samples of "
            f"{heads} heads of {rows} x {kv_rows} rows have {total:,}"
        )
    with jax.ensure_compile_time_eval(), jax.numpy_rank_promotion("allow"):
        table = _tabulate(rule, (batch, heads, rows, kv_rows))
    slots, choice = distinct(table.slots.reshape(batch * heads, -1))
    tables = StaticRuleMask((1, len(slots), rows, kv_rows), slots.tobytes(), table.patterns.tobytes())
    return tables if batch == heads == 1 else RuleMask(choice.reshape(batch, heads, 1, 1), tables)
