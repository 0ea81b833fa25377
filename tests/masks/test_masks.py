"""The rule, the mask objects, and what they refuse."""

import dataclasses
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.masks.base import tile_map
from tests.helpers.attention import REAL_SPAN, TOY, TOY_SPAN, dense_span


def test_span_runs_skips_empty_runs_and_renumbers_only_video():
    geometry = rj.Geometry(frame_rows=2, chunk_frames=3, span_chunks=2)
    runs = [
        (0, 4, rj.STATIC, -1),
        (4, 5, rj.DUV, 0),
        (5, 6, rj.DUV, 1),
        (6, 12, rj.VIDEO, 7),
        (12, 18, rj.VIDEO, 8),
    ]
    assert rj.span_runs(4, 2, 0, 2, 7, geometry=geometry) == (runs, 18)


@pytest.mark.parametrize("sees_first", [False, True])
def test_df_allows_gives_plain_bools_by_the_rule(sees_first):
    runs, _ = rj.span_runs(37, 60, 5, 9, geometry=TOY)
    dense = dense_span(37, 60, 5, 9, sees_first=sees_first)
    for query, key in itertools.product(runs, runs):
        assert rj.df_allows(*query[2:], *key[2:], sees_first) is bool(dense[query[0], key[0]])


def test_the_real_span_has_its_known_tiles():
    full, partial = rj.df_mask(*REAL_SPAN).tiles()
    assert full.shape == (1, 1, 283, 283)
    assert (full.sum() + partial.sum(), partial.sum()) == (45405, 1040)


def test_static_masks_are_hashable_and_have_no_leaves():
    def make():
        return [
            rj.df_mask(*TOY_SPAN),
            rj.DenseDF(*TOY_SPAN),
            rj.run_mask(np.array([1, 2]), jnp.eye(2, dtype=bool)),
        ]

    assert jax.tree.leaves(make()) == []
    assert set(make()) == set(make()) and len(set(make())) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        make()[1].head_rows = 1


def test_with_a_capacity_every_length_and_flag_is_a_leaf():
    short, long = (rj.df_mask(head, 60, 5, 6, geometry=TOY, capacity=500) for head in (1, [37, 100]))
    assert [(leaf.dtype, leaf.shape) for leaf in jax.tree.leaves(short)] == [(np.int32, (1,))] * 6
    assert jax.tree.structure(short) == jax.tree.structure(long)
    assert long.shape == (2, 1, 500, 500)


def test_a_mask_keeps_its_own_copy_of_numpy_arguments():
    heads, allows, keep = np.array([5], np.int32), np.ones((1, 1), bool), np.ones((1, 1, 1, 1), bool)
    masks = [
        rj.df_mask(heads, 0, 0, 0, capacity=5),
        rj.run_mask(heads, allows, capacity=5),
        rj.BlockSelection(keep, 8, 8, 5, 5),
    ]
    heads[:] = allows[:] = keep[:] = 0
    assert all(mask.to_dense().all() for mask in masks)


def test_tables_of_a_span_ten_times_as_long_take_little_memory():
    mask = rj.df_mask(36550, 19800, 3400, 6, geometry=rj.Geometry(frame_rows=10080))
    tracemalloc.start()
    tiles = tile_map(mask, 128, 128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tiles.mask_index.shape == (1, 1, 2830, 2830)
    assert peak < 2**28


def test_traced_tables_are_per_tile_and_never_per_pair():
    mask = rj.df_mask([37, 300], *REAL_SPAN[1:], capacity=36224)
    memory = jax.jit(lambda mask: tile_map(mask, 128, 128)).lower(mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 36224**2 // 8 // 4


def test_a_batch_of_run_masks_maps_over_its_samples():
    masks = rj.run_mask([[1, 2], [3, 0]], np.tri(2, dtype=bool), capacity=4)
    np.testing.assert_array_equal(jax.lax.map(lambda mask: mask.to_dense()[0], masks), masks.to_dense())


def test_an_invalid_traced_layout_shows_as_seeing_nothing():
    mask = jax.jit(lambda heads: rj.df_mask(heads, 0, 0, 0, capacity=4))(np.array([4, 5]))
    for flags in (mask.to_dense(), mask.tiles()[0]):
        assert flags[0].all() and not flags[1].any()


@pytest.mark.parametrize("block", [1008, 5040])
def test_tables_of_frame_sized_blocks_are_not_per_pair(block):
    blocks = -(-36288 // block)
    mask = rj.BlockSelection(np.ones((1, 56, blocks, blocks), bool), block, block, 36288, 36288)
    partial_masks = jax.eval_shape(lambda mask: tile_map(mask, 128, 64), mask).partial_masks
    assert partial_masks.size * 4 < 2**23


def traced(build):
    return lambda: jax.make_jaxpr(build)(3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: rj.Geometry(frame_rows=0), ValueError, "frame_rows must be between 1 and .*got 0"),
        (lambda: rj.df_mask(-1, 0, 0, 1), ValueError, "head_rows must be between 0 and .*got -1"),
        (lambda: rj.df_mask(1.5, 0, 0, 1), TypeError, "head_rows must be an integer, got 1.5"),
        (lambda: rj.df_mask(1, 7, 0, 1), ValueError, "duv_rows must be a multiple of span_chunks=6, got 7"),
        (lambda: rj.df_mask(0, 0, 0, 0), ValueError, "span's rows must be between 1 and"),
        (lambda: rj.df_mask(1, 0, 0, 300), ValueError, "span's rows .* 1048576, got 1512001"),
        (lambda: rj.df_mask(1, 0, 0, 1, first_chunk=-1), ValueError, "first_chunk must be between 0"),
        (
            lambda: rj.df_mask(1, 0, 0, 1, geometry=(1, 2)),
            TypeError,
            "geometry must be a Geometry, got tuple",
        ),
        (lambda: rj.df_mask([1, 2], 0, 0, 1), ValueError, r"head_rows .*shape \(2,\); pass capacity="),
        (traced(lambda n: rj.df_mask(n, 0, 0, 1)), ValueError, "head_rows .*traced value; pass capacity="),
        (traced(lambda n: rj.df_mask(1, 0, 0, 0, capacity=n)), ValueError, "capacity must be one concrete"),
        (lambda: rj.df_mask([1, 9], 0, 0, 0, capacity=8), ValueError, "at most capacity=8, got 9"),
        (traced(lambda n: rj.df_mask(n, 0, 0, 1, capacity=8)), ValueError, "at most capacity=8, got 5040"),
        (lambda: rj.df_mask(1, [6, 7], 0, 0, capacity=99), ValueError, "multiple of span_chunks=6, got 7"),
        (
            lambda: rj.df_mask(np.int64(2**32 + 1), 0, 0, 0, capacity=8),
            ValueError,
            "head_rows .*got 4294967297",
        ),
        (
            lambda: rj.df_mask([1, 2], 0, [1, 2, 3], 0, capacity=8),
            ValueError,
            "same batch size.*'audio_rows': 3",
        ),
        (
            lambda: rj.df_mask([[1]], 0, 0, 0, capacity=8),
            ValueError,
            r"head_rows must be a scalar or \[batch\]",
        ),
        (lambda: rj.DenseDF(1, 0, 0, 7), ValueError, "n_chunks of a DenseDF must be between 1 and 6, got 7"),
        (lambda: rj.DenseDF(1, 0, 0, 0), ValueError, "n_chunks of a DenseDF"),
        (lambda: rj.run_mask([1, 2], [[True]]), ValueError, r"allows must be .*\(2, 2\).*got \(1, 1\)"),
        (lambda: rj.run_mask([1], [[0.5]]), TypeError, "allows must be boolean, got float64"),
        (lambda: rj.run_mask([[1], [2, 3]], [[1]]), ValueError, "lengths must be .*rectangular"),
        (
            lambda: rj.run_mask([1], [[1]], kv_lengths=[-2]),
            ValueError,
            "kv_lengths must be between 0 .*got -2",
        ),
        (lambda: rj.run_mask([9], [[1]], capacity=9, kv_capacity=8), ValueError, "kv_capacity=8, got 9"),
        (lambda: rj.run_mask([[1], [2]], [[1]]), ValueError, "lengths must be concrete .*pass capacity="),
        (
            traced(lambda n: rj.run_mask([1], [[n > 0]])),
            ValueError,
            "allows must be concrete.*pass capacity=",
        ),
        (lambda: rj.run_mask([1] * 20000, None), ValueError, "at most 16384 runs, got 20000"),
        (lambda: rj.BlockSelection(np.ones((2, 2)), 4, 4, 8, 8), ValueError, r"keep must be 4-D.*\(2, 2\)"),
        (lambda: rj.BlockSelection(np.ones((1, 1, 2, 2)), 4, 4, 8, 9), ValueError, "2 x 3 tiles.*got 2 x 2"),
        (lambda: rj.BlockSelection(np.full((1, 1, 1, 1), -np.inf), 4, 4, 4, 4), ValueError, "additive mask"),
        (lambda: rj.BlockSelection([[[[0, -10000]]]], 4, 2, 4, 4), ValueError, "keep .*additive mask"),
        (lambda: rj.BlockSelection([[[[None]]]], 4, 4, 4, 4), TypeError, "keep must hold .*got object"),
        (lambda: rj.run_mask([3, 4], [[0, -10000], [0, 0]]), ValueError, "allows .*additive mask"),
        (
            lambda: jax.jit(lambda allows: rj.run_mask([3], allows, capacity=4))(np.ones((1, 1), np.int32)),
            TypeError,
            "allows must be boolean when traced, got int32",
        ),
        (lambda: rj.df_mask(1, 0, 0, 0).tiles(0), ValueError, "block_q must be between 1"),
    ],
)
def test_a_layout_that_cannot_be_right_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
