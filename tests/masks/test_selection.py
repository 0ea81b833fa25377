"""`select_blocks`, and the two calls that keep the originals' conventions."""

import functools
import math
from fractions import Fraction

import chex
import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.masks import query_padding
from tests.helpers import expressions
from tests.helpers.attention import assert_accurate, both_passes, dense_causal, random_inputs
from tests.helpers.expressions import BATCH, HEADS, KV, ROWS


def chosen_one_by_one(q, k, budget, block_q, block_kv, pins=False, pairs=True, same_tokens=None):
    q, k = np.float64(q), np.float64(k).repeat(q.shape[2] // k.shape[2], 2)
    (batch, q_rows, heads, _), kv_rows = q.shape, k.shape[1]
    pairs = np.broadcast_to(pairs, (batch, heads, q_rows, kv_rows))
    offset = kv_rows - q_rows
    same_tokens = offset == 0 if same_tokens is None else same_tokens
    keep = np.zeros((batch, heads, -(-q_rows // block_q), -(-kv_rows // block_kv)), bool)
    key_tile, pins = np.arange(kv_rows) // block_kv, np.broadcast_to(pins, keep.shape)
    for sample, head, tile in np.ndindex(keep.shape[:3]):
        sees, real_keys = pairs[sample, head], pairs[sample].any((0, 1))
        queries = np.arange(q_rows)[tile * block_q :][:block_q]
        real = queries[sees[queries].any(1)]
        row, shared = keep[sample, head, tile], sees[real].all(0)
        row[key_tile[sees[real].any(0)]] = True
        counted = [i for i in real if i + offset < 0 or shared[i + offset]]
        if not (counted := [i for i in counted if same_tokens or (sees[i] == shared).all()]):
            continue
        mean = q[sample, counted, head].mean(0)
        scores = {
            j: mean @ k[sample, real_keys & (key_tile == j), head].mean(0)
            for j in np.flatnonzero(row & ~pins[sample, head, tile])
            if (shared == real_keys)[key_tile == j].all() and j not in (queries + offset) // block_kv
        }
        row[sorted(scores, key=lambda j: -scores[j])[math.ceil(Fraction(budget) * len(scores)) :]] = False
    return keep


@pytest.mark.parametrize(
    ("q_rows", "kv_rows", "budget"),
    [(101, 101, "0.3"), (30, 107, "0.5"), (90, 41, "0"), (44, 44, "1"), (1, 808, "0.07")],
)
def test_selection_matches_a_plain_loop(q_rows, kv_rows, budget):
    q, k, *_ = random_inputs(q_rows, kv_rows, batch=2, heads=4, kv_heads=2, dim=8)
    pins = (np.arange(-(-kv_rows // 8)) == 1) & (q_rows > 1)
    selection = rj.select_blocks(q, k, budget=float(budget), block_q=16, block_kv=8, pins=pins)
    assert (selection.block_q, selection.block_kv, selection.seq_q, selection.seq_kv) == (
        16,
        8,
        q_rows,
        kv_rows,
    )
    np.testing.assert_array_equal(selection.keep, chosen_one_by_one(q, k, budget, 16, 8, pins))


select_small = jax.jit(functools.partial(rj.select_blocks, budget=0.3, block_q=12, block_kv=8))


@pytest.mark.parametrize(
    "kinds",
    [
        [expressions.frames, expressions.window],
        [expressions.padded_documents],
        *(pytest.param([x], marks=pytest.mark.slow) for x in expressions.TRACED[1:]),
    ],
    ids=lambda kinds: kinds[0].__name__,
)
def test_selecting_within_a_mask_matches_a_plain_loop(kinds):
    q, k, *_ = random_inputs(ROWS, batch=BATCH, heads=HEADS, kv_heads=1, dim=8, dtype=np.float32)
    spelled = expressions.expression(np.random.default_rng(1), kinds)
    padding = (np.arange(ROWS) >= np.reshape(spelled.real, (-1, 1)))[:, :, None, None]
    pins = np.arange(23) % 6 == 0
    selection = select_small(*(np.where(padding, np.nan, x) for x in (q, k)), pins=pins, within=spelled.mask)
    keep = chosen_one_by_one(q, k, "0.3", 12, 8, pins, spelled.dense)
    np.testing.assert_array_equal(selection.keep, keep)
    np.testing.assert_array_equal(
        selection.to_dense(), spelled.dense & keep[:, :, expressions.Q // 12, KV // 8]
    )


@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths", "capacity"),
    [
        ([50, 43], [30, 21], None),
        ([17, 20], [60, 55], None),
        ([17, 76], [60, 33], None),
        ([17, 76], [60, 33], 93),
    ],
)
def test_later_queries_have_no_say_in_cross_attention(q_lengths, kv_lengths, capacity):
    q, k, *_ = random_inputs(sum(q_lengths), sum(kv_lengths), dim=8, dtype=np.float32)
    within = rj.run_mask(q_lengths, np.tri(2, dtype=bool), kv_lengths=kv_lengths, capacity=capacity)
    later = (np.arange(q.shape[1]) >= q_lengths[0])[:, None, None]
    first, second = (select_small(x, k, within=within).keep for x in (q, np.where(later, -99 * q, q)))
    wanted = chosen_one_by_one(q, k, "0.3", 12, 8, pairs=within.to_dense(), same_tokens=False)
    np.testing.assert_array_equal(first, wanted)
    earlier = np.s_[:, :, : -(-q_lengths[0] // 12)]
    np.testing.assert_array_equal(first[earlier], second[earlier])


@pytest.mark.parametrize("kv_rows", [96, 104])
def test_selecting_within_groups_of_queries_matches_a_plain_loop(kv_rows, monkeypatch):
    monkeypatch.setattr(query_padding, "_FEW_PAIRS", 0)
    q, k, *_ = random_inputs(96, kv_rows, batch=2, dim=8, dtype=np.float32)
    rng = np.random.default_rng(0)
    queries, keys = rng.random((2, 1, 96, 1)) < 0.9, rng.random((2, 1, 1, kv_rows)) < 0.9
    early = rj.run_mask([96], [[1, 0]], kv_lengths=[40, kv_rows - 40])
    within = keys & (rj.masks.causal(96, kv_rows=kv_rows) & queries | early)
    assert len(within._query_groups()) == 2
    keep = select_small(q, k, within=within).keep
    np.testing.assert_array_equal(keep, chosen_one_by_one(q, k, "0.3", 12, 8, pairs=within.to_dense()))


def test_a_selection_holds_its_mask_once():
    x, causal = np.ones((2, 8, 1, 4), np.float32), rj.masks.causal(8)

    def check(lengths):
        for within in (causal & ~rj.masks.window(8, 2), rj.masks.documents(lengths, capacity=8)):
            selection = rj.select_blocks(x, x, within=within)
            assert isinstance(selection, rj.BlockSelection) and (selection.block_q, selection.seq_kv) == (
                128,
                8,
            )
            assert selection & within is selection and within & selection is selection
            assert selection & ~within is not selection and selection | within is not selection
        rebuilt = jax.tree.map(lambda x: x, rj.select_blocks(x, x, within=causal))
        assert rebuilt & rj.masks.causal(8) is rebuilt

    jax.eval_shape(check, np.array([3, 4]))


def test_keys_that_an_array_hides_have_no_say_in_a_selection():
    q, k, *_ = random_inputs(64, dim=8, dtype=np.float32)
    seen = np.arange(64) % 3 > 0
    first, second = (
        rj.select_blocks(
            q, np.where(seen[:, None, None], k, x), block_q=8, block_kv=8, within=seen[None, None, None]
        ).keep
        for x in (np.nan, 100 * k)
    )
    np.testing.assert_array_equal(first, second)


def test_ties_go_to_the_earlier_tile():
    x = np.zeros((1, 6, 1, 8), np.float32)
    keep = rj.select_blocks(x, x, budget=0.4, block_q=1, block_kv=1).keep
    np.testing.assert_array_equal(keep[0, 0, 4], [1, 1, 0, 0, 1, 0])


def test_selecting_inside_a_training_step_compiles_once(table_backend):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(q, k, v, dout):
        def attend(q, k, v):
            selection = rj.select_blocks(q, k)
            heads_first = (x.swapaxes(1, 2) for x in (q, k, v))
            out = rj.compat.attend(*heads_first, selection, 0.25, enable_gqa=True, backend=table_backend)
            return out.swapaxes(1, 2), selection.to_dense()

        out, pull_back, allowed = jax.vjp(attend, q, k, v, has_aux=True)
        return (out, *pull_back(dout)), allowed

    for seed in range(2):
        inputs = random_inputs(200, 400, kv_heads=1, seed=seed)
        results, allowed = step(*inputs)
        assert not allowed.all()
        assert_accurate(results, *inputs, np.asarray(allowed), 0.25, table_backend)


@pytest.mark.parametrize(
    ("shape", "as_4d"),
    [
        ((8, 8), (8, 1, 1, 8)),
        ((8, 8, 8), (8, 1, 8, 8)),
        ((8, 4, 8, 8), (8, 4, 8, 8)),
        ((1, 1, 8, 1), (1, 1, 8, 1)),
    ],
)
def test_prefill_masks_start_with_the_batch_even_when_all_sizes_agree(table_backend, shape, as_4d):
    inputs = random_inputs(8, batch=8, heads=4, kv_heads=1)
    mask = np.random.default_rng(0).random(shape) < 0.6
    out = rj.compat.attn_prefill(*inputs[:3], mask, is_causal=True, backend=table_backend)
    assert_accurate([out], *inputs, mask.reshape(as_4d) & dense_causal(8, 8), backend=table_backend)


@pytest.mark.parametrize("hidden", [-np.inf, np.nan, -10000])
def test_a_traced_additive_keep_spoils_its_own_sample_alone(table_backend, hidden):
    inputs = random_inputs(8, batch=2)
    keep = np.array([[0, 3], [0, hidden]]).reshape(2, 1, 1, 2)

    def run(keep):
        return both_passes(*inputs, rj.BlockSelection(keep, 8, 4, 8, 8), backend=table_backend)

    results = jax.jit(run)(keep)
    assert all(np.isnan(np.float32(x[1])).all() for x in results)
    allowed = np.broadcast_to(np.arange(8) >= 4, (1, 1, 8, 8))
    assert_accurate([x[:1] for x in results], *(x[:1] for x in inputs), allowed, backend=table_backend)


Q, K, *_ = random_inputs(8, heads=4, kv_heads=2)
ALL = rj.BlockSelection(np.ones((1, 1, 1, 1)), 128, 64, 8, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rj.select_blocks(Q, K, budget=30), ValueError, "budget must be .* 0 to 1, got 30"),
        (lambda: rj.select_blocks(Q, K, pins=-np.inf), ValueError, "pins .*additive mask"),
        (lambda: rj.select_blocks(Q, K, within=rj.masks.causal(9)), ValueError, "within is for 9 x 9 rows"),
        (lambda: rj.select_blocks(Q, K, pins="a"), TypeError, "pins must hold booleans or real numbers"),
        (lambda: rj.select_blocks(Q, K, pins=np.ones(2)), ValueError, r"pins must broadcast .*got \(2,\)"),
        (
            lambda: rj.compat.attend(Q.swapaxes(1, 2), *[K.swapaxes(1, 2)] * 2, ALL),
            ValueError,
            "4 heads .* 2; pass enable_gqa",
        ),
        (lambda: rj.compat.attend(Q, Q, Q, ALL), ValueError, "for 8 x 8 rows, but q has 4"),
        (lambda: rj.compat.attend(Q, Q, Q, None), TypeError, "selection must be a BlockSelection"),
        (lambda: rj.compat.attn_prefill(Q, K, K, np.ones((1, 8))), TypeError, "0/1 and additive"),
        (
            lambda: rj.compat.attn_prefill(Q, K, K, np.ones(8, bool)),
            ValueError,
            r"mask must be \[batch, kv\]",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
