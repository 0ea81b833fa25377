"""Evaluates a rule into a table, in memory proportional to the number of tiles and not of pairs.

The rule runs on the default device, on one batch of tiles (a stripe) at a time. Only a 128-bit fingerprint of
each tile comes back to the host, and then the bits of one tile for each distinct fingerprint.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array, Bool, Int32, UInt32

from pallas_kernels.bits import WORD, AnyArray, namespace
from pallas_kernels.tables import EMPTY, FIRST_PARTIAL, FULL, TileMap, count_tiles
from rtcwm_jax import checks
from rtcwm_jax.masks.tables.layout import TILE
from rtcwm_jax.masks.tables.partial_masks import number_items

MaskMod = Callable[[Any, Any, Any, Any], Any]
Shape = tuple[int, int, int, int]
# It holds flat indices into [batch, heads, q tiles, kv tiles].
Stripe = Int32[AnyArray, " tiles"]
# These are a stripe's bit-packed masks, and for each tile `EMPTY`, `FULL` or `FIRST_PARTIAL` followed by its
# fingerprint.
Evaluated = tuple[UInt32[Array, "tiles words queries"], UInt32[Array, "tiles 5"]]

# An int32 for each pair of a stripe takes 128 MiB.
_STRIPE_TILES = 2048
_STRIPES_IN_FLIGHT = 16  # With several in flight, the device does not wait for the host after each.
# This many partial masks take 512 MiB, and are constants of every program that uses the mask.
MAX_PARTIAL_MASKS = 2**18
# From Hopper on, NVIDIA's assembler fuses two integer maxima or minima and loses a negation in them. A rule
# like `(abs(a) <= 3) & (abs(b) <= 3)` then lets through every negative b. Only its -O0 is free of that.
# Seen with ptxas 13.0; https://github.com/pytorch/pytorch/issues/190973 reports it for 12.8 to 13.3.
_UNOPTIMISED = {"xla_gpu_disable_gpuasm_optimizations": True}
_TRACED = (
    "from_function's rule closes over a traced value, but it is evaluated once, before any call. Build "
    "the mask outside jit, and combine it by & or | with masks that may be traced: masks.documents, "
    "run_mask and df_mask with a capacity, a BlockSelection or a bool array"
)


def tile_grid(shape: Shape) -> Shape:
    return *shape[:2], count_tiles(shape[2], TILE), count_tiles(shape[3], TILE)


def _call_rule(rule: MaskMod, *numbers: AnyArray) -> Any:
    """Calls the rule, and explains the failures of one that was written for scalars."""
    try:
        return rule(*numbers)
    except Exception as error:
        if isinstance(error, jax.errors.TracerBoolConversionError) or "truth value" in str(error):
            raise TypeError(
                "rule gets arrays: use &, |, ~ and jnp.where in place of and, or, not, if and a < b < c"
            ) from error
        error.add_note(
            "from_function calls rule(sample, head, query, key) with int32 arrays that broadcast, not with "
            "single numbers: index arrays and not lists, and choose with jnp.where"
        )
        raise


def _numbers(shape: Shape, stripe: Stripe) -> tuple[AnyArray, ...]:
    """Returns the rule's arguments for a stripe. They hold no row past the end."""
    xp = namespace(stripe)
    inside = xp.arange(TILE, dtype=np.int32)
    sample, head, q_tile, kv_tile = (
        x.astype(np.int32)[:, None, None] for x in xp.unravel_index(stripe, tile_grid(shape))
    )
    queries = xp.minimum(q_tile * TILE + inside[None, None, :], shape[2] - 1)
    return sample, head, queries, xp.minimum(kv_tile * TILE + inside[None, :, None], shape[3] - 1)


def _allowed(rule: MaskMod, shape: Shape, stripe: Stripe) -> Bool[AnyArray, "#tiles #keys #queries"]:
    """Evaluates the rule on a stripe and checks its result."""
    answer = _call_rule(rule, *_numbers(shape, stripe))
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


def _mix_bits(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Hashes one-to-one, with MurmurHash3's constants. Each bit of x changes about half of the result's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


@functools.partial(jax.jit, static_argnums=1)
def _summarize(allowed: Bool[Array, "#tiles #keys #queries"], tiles: int) -> Evaluated:
    """Packs and fingerprints tiles. With the queries last, packing vectorises: 4 times as fast on a CPU."""
    flags = jnp.broadcast_to(allowed, (tiles, TILE, TILE)).reshape(tiles, -1, WORD, TILE).astype(jnp.uint32)
    partial_masks = (flags << jnp.arange(WORD, dtype=np.uint32)[:, None]).sum(2, dtype=jnp.uint32)
    state = jnp.where(
        (~partial_masks == 0).all((1, 2)), FULL, jnp.where(partial_masks.any((1, 2)), FIRST_PARTIAL, EMPTY)
    )
    salts = _mix_bits(jnp.arange(2 * 4 * TILE * TILE // WORD, dtype=jnp.uint32)).reshape(2, 4, -1)
    mixed = _mix_bits(_mix_bits(partial_masks.reshape(tiles, 1, -1) ^ salts[0]) + salts[1])
    return partial_masks, jnp.column_stack([state.astype(jnp.uint32), mixed.sum(2, dtype=jnp.uint32)])


@dataclasses.dataclass(frozen=True)
class _Program:
    """A cache key that compares lowered text, since what a rule closes over may change between calls."""

    text: str
    lowered: jax.stages.Lowered = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=16)
def _compile_once(program: _Program) -> jax.stages.Compiled:
    return program.lowered.compile(_UNOPTIMISED)


def _compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    text = lowered.as_text()
    # Callbacks and hoisted constants refer to things outside the text.
    self_contained = "callback" not in text and "jax.const" not in text
    return _compile_once(_Program(text, lowered)) if self_contained else lowered.compile(_UNOPTIMISED)


def _evaluator(rule: MaskMod, shape: Shape, tiles: int) -> Callable[[Stripe], Evaluated]:
    def evaluate(stripe: Stripe) -> Evaluated:
        return _summarize(_allowed(rule, shape, stripe), tiles)

    @jax.ensure_compile_time_eval()
    def in_numpy(stripe: Stripe) -> Evaluated:
        if checks.is_traced(evaluated := evaluate(stripe)):
            raise ValueError(_TRACED)
        return jax.block_until_ready(evaluated)

    example = np.zeros(tiles, np.int32)
    try:
        traced = jax.make_jaxpr(evaluate)(example)
    except jax.errors.TracerArrayConversionError:  # The rule indexes a NumPy array, which takes no tracer.
        return in_numpy
    if checks.is_traced(traced.consts):
        raise ValueError(_TRACED)
    # The arrays that the rule closes over become arguments, so that new values do not recompile.
    with jax.core.eval_context():
        arrays = jax.device_put(traced.consts)
    program = jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
    return functools.partial(_compile(program.lower(arrays, example)), arrays)


@contextlib.contextmanager
def _on_default_device() -> Iterator[None]:
    # The current mesh may be of devices that are only being compiled for.
    with checks.usual_modes(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


@_on_default_device()
def reads(rule: MaskMod, argument: int) -> bool:
    """Says whether a rule's result depends on one of its arguments, whatever values it is tried on."""
    numbers = _numbers((1, 1, 1, 1), np.zeros(1, np.int32))

    @jax.ensure_compile_time_eval()
    def with_numpy_others(number: Array) -> Any:
        return rule(*(number if index == argument else x for index, x in enumerate(numbers)))

    try:
        jaxpr, at = jax.make_jaxpr(functools.partial(_call_rule, rule))(*numbers).jaxpr, argument
    except jax.errors.TracerArrayConversionError:  # The rule runs in NumPy, so only this argument is traced.
        _call_rule(rule, *numbers)
        try:
            jaxpr, at = jax.make_jaxpr(with_numpy_others)(numbers[argument]).jaxpr, 0
        except TypeError:  # It handed the argument to NumPy.
            return True
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][at]


@_on_default_device()
def tabulate(rule: MaskMod, shape: Shape) -> TileMap:
    """Builds the rule's table, with each distinct partial mask stored once. It runs eagerly even in `jit`."""
    total = math.prod(tile_grid(shape))
    size = min(_STRIPE_TILES, count_tiles(total, 8))
    evaluate = _evaluator(rule, shape, size)

    def fetch(tiles: Stripe, part: int) -> np.ndarray:
        """Evaluates any number of tiles, and brings one `part` of `Evaluated` to the host."""
        stripes = np.pad(tiles, (0, -len(tiles) % size), mode="edge").reshape(-1, size)
        return np.concatenate(jax.device_get([evaluate(stripe)[part] for stripe in stripes]))[: len(tiles)]

    mask_index = np.empty(total, np.int32)
    fingerprints: dict[bytes, int] = {}
    examples = np.empty(min(total, MAX_PARTIAL_MASKS), np.int32)
    step = size * _STRIPES_IN_FLIGHT
    for start in range(0, total, step):
        tiles = np.arange(start, min(start + step, total), dtype=np.int32)
        summary = fetch(tiles, 1)
        partial = summary[:, 0] == FIRST_PARTIAL
        numbers = number_items(summary[partial, 1:], fingerprints)
        if len(fingerprints) > MAX_PARTIAL_MASKS:
            raise ValueError(
                f"rule makes more than {MAX_PARTIAL_MASKS:,} different partial tiles of {TILE} x {TILE}, "
                "which is too irregular to store; keep whole tiles, or combine simpler masks by & and |"
            )
        mask_index[tiles] = summary[:, 0]
        mask_index[tiles[partial]] += numbers
        examples[numbers] = tiles[partial]

    examples = examples[: len(fingerprints)]
    partial_masks = np.empty((len(examples), TILE, TILE // WORD), np.uint32)
    for start in range(0, len(examples), step):
        partial_masks[start : start + step] = fetch(examples[start : start + step], 0).swapaxes(1, 2)
    return TileMap.of(mask_index.reshape(tile_grid(shape)), partial_masks[None], TILE)
