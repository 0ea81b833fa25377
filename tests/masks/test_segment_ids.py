"""`documents(segment_ids=)` means `ids[q] == ids[kv]`, also where an id comes back and when it is traced."""

import chex
import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.masks.base import layout_of, tile_map
from tests.helpers.attention import assert_accurate, both_passes, random_inputs
from tests.helpers.tables import assert_exact, drawn

ROWS = 2100  # Traced ids have a limit from 2049 rows on, which here is 72.
PAST = np.tri(ROWS, dtype=bool)
traced = jax.jit(lambda ids: rj.masks.documents(segment_ids=ids))


def spread(stretches, seed=0, rows=ROWS):
    """Gives the ids in `stretches` random lengths."""
    cuts = np.sort(np.random.default_rng(seed).choice(np.arange(1, rows), len(stretches) - 1, replace=False))
    return np.repeat(np.int32(stretches), np.diff(cuts, prepend=0, append=rows))


def between(padding, documents):
    return [x for document in range(1, documents + 1) for x in (document, padding)]


def same(ids):
    return (ids[..., :, None] == ids[..., None, :]).reshape(-1, 1, ids.shape[-1], ids.shape[-1])


AT_THE_LIMIT = [
    between(0, 8),
    between(2**31 - 1, 8),
    [*range(12), *range(12)],
    [*range(6), *range(5, -1, -1), 99, *range(6)][::-1],
    np.random.default_rng(0).permutation(ROWS),
    [5],
    [*range(1, 300), 0],
    [3, 4, 5, 1, 2, 3],
    [1, 0, 1, *range(2, 300)],
]


@pytest.mark.parametrize(
    ("tile", "left"), [((32, 48), None), pytest.param((80, 32), 500, marks=pytest.mark.slow)]
)
def test_traced_ids_give_exact_tables_up_to_the_limit(tile, left):
    for seed, stretches in enumerate(AT_THE_LIMIT):
        ids = spread(stretches, seed)
        mask, dense = traced(ids), same(ids)
        if left:
            mask, dense = (
                mask & rj.masks.window(ROWS, left),
                dense & PAST & ~np.tri(ROWS, k=-left - 1, dtype=bool),
            )
        assert_exact(mask, dense, tile)


@pytest.mark.parametrize(
    "other",
    [
        None,
        pytest.param(lambda: rj.masks.documents([700, 1300], capacity=ROWS), marks=pytest.mark.slow),
        pytest.param(lambda: (np.arange(ROWS) % 5 > 0)[None, None, None], marks=pytest.mark.slow),
    ],
)
def test_the_table_that_kernels_read(other):
    build = jax.jit(lambda mask: tile_map(mask & other() if other else mask, 16, 32, True))
    seen = (other() & rj.masks.causal(ROWS)).to_dense() if other else PAST
    for batch in (AT_THE_LIMIT[3:5], AT_THE_LIMIT[5:7]):
        ids = np.stack([spread(x) for x in batch])
        pairs = drawn(build(traced(ids)))
        np.testing.assert_array_equal(pairs[..., :ROWS, :ROWS], same(ids) & seen)
        assert not pairs[..., ROWS:].any()


def test_past_the_limit_only_that_sample_is_invalid():
    past = [between(0, 9), [*range(13), *range(13)], [*between(0, 8), 1], np.arange(ROWS) % 2]
    ids = np.stack([spread(x) for x in (AT_THE_LIMIT[0], *past)])
    assert layout_of(traced(ids)).valid().tolist() == [True] + [False] * len(past)


@pytest.mark.slow
def test_both_passes_are_right_or_nan():
    ids, inputs = (
        np.stack([spread(between(0, n)) for n in (8, 9)]),
        random_inputs(ROWS, batch=2, heads=1, kv_heads=1),
    )
    results = both_passes(*inputs, traced(ids), backend="xla")
    assert all(np.isnan(np.float32(x[1])).all() for x in results)
    assert_accurate([x[:1] for x in results], *(x[:1] for x in inputs), same(ids[0]), backend="xla")


@pytest.mark.parametrize(("stretches", "rows"), [(np.arange(ROWS) % 3, ROWS), (between(0, 9), 4200)])
def test_concrete_ids_have_no_limit(stretches, rows):
    ids = spread(stretches, rows=rows)
    assert_exact(rj.masks.documents(segment_ids=ids), same(ids), (128, 64))


def test_few_traced_rows_have_no_limit_and_compile_once():
    inputs = random_inputs(40, batch=2, dim=8, dtype=np.float32)

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(ids):
        return both_passes(*inputs, rj.masks.documents(segment_ids=ids), backend="xla")

    for ids in (np.random.default_rng(0).integers(-2, 2, (2, 40)), np.arange(80).reshape(2, 40) // 7):
        assert_accurate(run(ids), *inputs, same(ids))


def test_all_64_bits_of_a_traced_id_count():
    ids = np.array([1, 0, 1, 2, 0]) << 32
    with jax.enable_x64(True):
        np.testing.assert_array_equal(traced(ids).to_dense(), same(ids))


def test_traced_tables_are_linear_in_the_rows():
    def masks(rows):
        table = jax.eval_shape(lambda ids: tile_map(traced(ids), 128, 128, True), np.zeros(rows, np.int32))
        return table.partial_masks.shape[1]

    assert masks(32_768) < 2400 and masks(131_072) < 4 * 2400
