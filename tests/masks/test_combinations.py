"""`&`, `|` and `~` over every kind of mask, against the same expression on dense arrays."""

import functools
import operator

import chex
import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.masks.base import layout_of, tile_map
from tests.helpers import expressions as kinds
from tests.helpers.attention import assert_accurate, both_passes, random_inputs
from tests.helpers.expressions import BATCH, HEADS, ROWS, STATIC, TRACED, expression
from tests.helpers.tables import TILES, assert_exact, compiled_views, drawn


def test_static_expressions():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        spelled = expression(rng, rng.choice(STATIC, rng.integers(1, 5)))
        assert_exact(spelled.mask, spelled.dense, TILES[seed % len(TILES)])


def _random_expression(seed):
    rng = np.random.default_rng(seed)
    others = rng.choice(STATIC + TRACED, rng.integers(1, 3))
    return expression(rng, [TRACED[seed % len(TRACED)], *others])


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, *range(3, 12)))]
)
def test_traced_expressions(seed):
    spelled = _random_expression(seed)
    assert_exact(spelled.mask, spelled.dense, TILES[seed % len(TILES)])


@pytest.mark.parametrize(
    "kind", [kinds.padded_documents, kinds.segments, kinds.staircase_of_runs, kinds.few_seen_runs]
)
def test_new_lengths_give_exact_tables_from_one_compilation(kind):
    before = compiled_views._cache_size()
    for seed in range(40):
        spelled = kind(np.random.default_rng(seed))
        if kind is not kinds.few_seen_runs:
            spelled &= kinds.Spelled(
                rj.masks.window(ROWS, 50, 3), (kinds.Q - kinds.KV <= 50) & (kinds.KV - kinds.Q <= 3)
            )
        assert_exact(spelled.mask, spelled.dense, (16, 24))
    assert compiled_views._cache_size() - before <= (2 if kind is kinds.few_seen_runs else 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 5])
def test_both_passes_whatever_padding_holds(table_backend, seed):
    spelled = _random_expression(seed)
    inputs = random_inputs(ROWS, batch=BATCH, heads=HEADS)
    padding = (np.arange(ROWS) >= np.reshape(spelled.real, (-1, 1)))[:, :, None, None]
    spoiled = (np.where(padding, np.nan, x).astype(x.dtype) for x in inputs)
    results = both_passes(*spoiled, spelled.mask._examined(), backend=table_backend)
    assert_accurate(results, *inputs, spelled.dense, backend=table_backend)


@pytest.mark.parametrize("is_causal", [False, True])
def test_traced_documents_hide_later_keys_and_those_past_the_end(is_causal):
    build = jax.jit(tile_map, static_argnums=(1, 2, 3))
    for seed in range(20):
        spelled = kinds.padded_documents(np.random.default_rng(seed))
        pairs = drawn(build(spelled.mask, 16, 32, is_causal))
        np.testing.assert_array_equal(
            pairs[..., :ROWS, :ROWS], spelled.dense & (np.tri(ROWS, dtype=bool) | (not is_causal))
        )
        assert not pairs[..., ROWS:].any()


@pytest.mark.slow
def test_an_invalid_operand_spoils_its_own_sample_alone():
    inputs = random_inputs(8, batch=2, dim=8, dtype=np.float32)

    @jax.jit
    def run(lengths):
        documents, causal = rj.masks.documents(lengths, capacity=8), rj.masks.causal(8)
        return [
            both_passes(*inputs, mask, backend="xla") for mask in (documents & causal, ~documents | causal)
        ]

    for x in jax.tree.leaves(run(np.array([[3, 4], [5, 4]]))):
        assert np.isfinite(x[0]).all() and np.isnan(x[1]).all()


@pytest.mark.slow
def test_keys_that_an_array_hides_may_hold_nan_under_and():
    q, k, v, dout = random_inputs(8, batch=2, dim=8, dtype=np.float32)
    seen = np.arange(8) % np.array([[3], [4]]) != 1
    spoiled = (np.where(seen[:, :, None, None], x, np.nan) for x in (k, v))
    results = both_passes(q, *spoiled, dout, seen[:, None, None] & rj.masks.causal(8), backend="xla")
    assert_accurate(results, q, k, v, dout, seen[:, None, None] & np.tri(8, dtype=bool))


def test_a_combination_maps_over_its_samples_and_compiles_once():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def one_by_one(mask):
        return jax.lax.map(lambda mask: (~mask).to_dense()[0], mask)

    for seed in range(2):
        rng = np.random.default_rng(seed)
        spelled = kinds.span(rng) | kinds.segments(rng) & kinds.padded_documents(rng)
        np.testing.assert_array_equal(one_by_one(spelled.mask), (~spelled).dense)


def test_equal_static_masks_build_their_tables_once():
    first, second = (rj.masks.causal(300) & ~rj.masks.block_causal(10, [15, 15]) for _ in range(2))
    assert first == second and hash(first) == hash(second) and not jax.tree.leaves(first)
    assert layout_of(first).tile_map(64, 64) is layout_of(second).tile_map(64, 64)


def test_a_combination_keeps_its_own_copy_of_an_array():
    pairs = np.ones((1, 1, 4, 4), bool)
    mask = rj.masks.causal(4) | pairs
    pairs[:] = False
    assert mask.to_dense().all()


def test_the_blocks_of_a_selection_show_through():
    selection = rj.BlockSelection(np.ones((1, 1, 2, 4), bool), 128, 64, 256, 256)
    assert (~selection & rj.masks.causal(256))._blocks == (128, 64)
    assert (np.ones((1, 1, 256, 256), bool) & rj.masks.causal(256))._blocks is None


CAUSAL = rj.masks.causal(8)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: CAUSAL & rj.masks.causal(8, kv_rows=9), ValueError, "same rows, got 8 x 8 and 8 x 9"),
        (lambda: np.ones((1, 1, 1, 7), bool) | CAUSAL, ValueError, "same rows, got 1 x 7 and 8 x 8"),
        (lambda: CAUSAL & np.ones((8, 8), bool), ValueError, "must be 4-D"),
        (lambda: CAUSAL & np.ones((1, 1, 8, 8)), TypeError, "must be boolean, got float64"),
        (lambda: CAUSAL and CAUSAL, ValueError, "Combine masks with &"),
        (lambda: CAUSAL or None, ValueError, "mask is not None"),
        (lambda: not CAUSAL, ValueError, "no truth value"),
        (lambda: CAUSAL & None, TypeError, "unsupported operand"),
        (
            lambda: CAUSAL & np.ones((2, 1, 1, 8), bool) & np.ones((3, 1, 1, 8), bool),
            ValueError,
            "batch.* 2 and 3",
        ),
        (
            lambda: CAUSAL & np.ones((1, 2, 1, 8), bool) | np.ones((1, 3, 1, 8), bool),
            ValueError,
            "heads.* 2 and 3",
        ),
        (lambda: functools.reduce(lambda a, _: a & a, range(99), CAUSAL), ValueError, "up to 1024 masks"),
        (
            lambda: functools.reduce(lambda a, b: ~operator.or_(a, b), [CAUSAL] * 99),
            ValueError,
            "nested 33 deep",
        ),
    ],
)
def test_bad_operands_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
