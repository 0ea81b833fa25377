"""Tables against dense masks: they visit exactly the tiles with an allowed pair, and say which pairs."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcwm_jax as rj
from pallas_kernels import tables
from rtcwm_jax.masks.base import tile_map
from rtcwm_jax.masks.block_selection import pair_mask
from tests.helpers.attention import TOY, dense_causal, dense_runs, dense_span
from tests.helpers.tables import as_tiles, drawn

quick = settings(derandomize=True, deadline=None, database=None, max_examples=120)
compiled_map = jax.jit(tile_map, static_argnums=(1, 2, 3))
compiled_lists = jax.jit(tables.list_tiles, static_argnums=1)


def check(mask, dense, block_q, block_kv, causal=None):
    q_rows, kv_rows = dense.shape[2:]
    np.testing.assert_array_equal(mask.to_dense(), dense, strict=True)
    inside = as_tiles(dense, block_q, block_kv, mode="edge")
    full, partial = mask.tiles(block_q, block_kv)
    np.testing.assert_array_equal(full, inside.all((4, 5)), strict=True)
    np.testing.assert_array_equal(partial, inside.any((4, 5)) & ~inside.all((4, 5)), strict=True)

    build = compiled_map if jax.tree.leaves(mask) else tile_map
    plain = build(mask, block_q, block_kv, False)
    np.testing.assert_array_equal(plain.mask_index != tables.EMPTY, full | partial)
    whole = slice(kv_rows // block_kv)
    np.testing.assert_array_equal(plain.mask_index[..., whole] == tables.FULL, full[..., whole])
    tiles = plain if causal is None else build(mask, block_q, block_kv, True)
    pairs = drawn(tiles)
    np.testing.assert_array_equal(pairs[:, :, :q_rows, :kv_rows], dense if causal is None else dense & causal)
    assert not pairs[..., kv_rows:].any()


lengths = st.lists(st.sampled_from([0, 0, 1, 2, 7, 31, 32, 33, 64, 100]), min_size=1, max_size=6).filter(sum)
blocks = st.sampled_from([1, 5, 32, 48, 64, 128])
seeds = st.integers(0, 2**16)


@quick
@given(lengths, lengths, blocks, blocks, seeds)
def test_static_runs(q_lengths, kv_lengths, block_q, block_kv, seed):
    allows = np.random.default_rng(seed).random((len(q_lengths), len(kv_lengths))) < 0.6
    dense = dense_runs(q_lengths, kv_lengths, allows)
    mask = rj.run_mask(q_lengths, allows, kv_lengths=kv_lengths)
    check(mask, dense[None, None], block_q, block_kv, dense_causal(*dense.shape))


@quick
@given(seeds)
def test_traced_runs(seed):
    rng = np.random.default_rng(seed)
    q_lengths, kv_lengths = rng.choice([0, 1, 16, 31, 90], (2, 3)), rng.choice([0, 2, 32, 33, 110], (2, 4))
    allows = rng.random((2, 3, 4)) < 0.6
    dense = np.stack(
        [dense_runs(*sample, 270, 443) for sample in zip(q_lengths, kv_lengths, allows, strict=True)]
    )
    causal = np.stack([dense_causal(270, 443, d) for d in kv_lengths.sum(1) - q_lengths.sum(1)])
    mask = rj.run_mask(q_lengths, allows, kv_lengths=kv_lengths, capacity=270, kv_capacity=443)
    check(mask, dense[:, None], 16, 32, causal[:, None])


@quick
@given(
    st.integers(1, 140),
    st.sampled_from([0, 6, 60]),
    st.integers(0, 9),
    st.integers(0, 9),
    st.sampled_from([0, 1, 4, 5, 7, 2**31 - 1]),
    st.booleans(),
    st.sampled_from([None, 659]),
)
def test_spans(head, duv, audio, n_chunks, first_chunk, sees_first, capacity):
    options = {"first_chunk": first_chunk, "static_sees_first": sees_first, "capacity": capacity}
    mask = rj.df_mask(head, duv, audio, n_chunks, geometry=TOY, **options)
    dense = dense_span(head, duv, audio, n_chunks, first_chunk, sees_first, capacity=capacity)
    check(mask, dense[None, None], 32, 64)


@pytest.mark.parametrize(
    "block",
    [(64, 32), (32, 32), (32, 16), (128, 96), (72, 48), (100, 33), (50, 7), (1, 1), (500, 1), (1, 500)],
)
def test_selections(block):
    keep = np.random.default_rng(0).random((2, 3, -(-150 // block[0]), -(-203 // block[1]))) < 0.6
    dense = keep.repeat(block[0], 2).repeat(block[1], 3)[:, :, :150, :203]
    check(rj.BlockSelection(keep * 2, *block, 150, 203), dense, 64, 32, dense_causal(150, 203))


def test_blocks_larger_than_tiles_that_they_do_not_line_up_with():
    keep = np.random.default_rng(0).random((2, 9, 13, 11)) < 0.6
    dense = keep.repeat(24, 2).repeat(48, 3)[:, :, :301, :500]
    mask = rj.BlockSelection(keep, 24, 48, 301, 500)
    tiles = tile_map(mask, 16, 32)
    # Many tiles share each partial mask.
    assert tiles.partial_masks.shape[1] < tiles.mask_index[0].size // 10
    check(mask, dense, 16, 32)


def test_a_key_padding_mask_is_not_expanded():
    mask = pair_mask(np.ones((2, 1, 1, 4096), bool), 4096, 4096)
    partial_masks = jax.eval_shape(lambda mask: tile_map(mask, 128, 128), mask).partial_masks
    assert partial_masks.shape == (2, tables.FIRST_PARTIAL + 32, 128, 4)


@pytest.mark.parametrize("tile", [(64, 128), (80, 176), (16, 40)])
def test_transposing_and_joining(tile):
    masks = [
        rj.df_mask(37, 60, 5, 6, geometry=TOY),
        rj.run_mask([300, 102], [[1, 0], [1, 1]], kv_lengths=[9, 70]),
    ]
    maps = [tile_map(mask, *tile) for mask in masks]
    joined = tables.join_keys(maps)
    np.testing.assert_array_equal(drawn(joined), np.concatenate([drawn(tiles) for tiles in maps], 3))
    for transposed in (joined.transposed(), jax.jit(tables.TileMap.transposed)(joined)):
        np.testing.assert_array_equal(drawn(transposed), drawn(joined).mT)
        np.testing.assert_array_equal(transposed.transposed().partial_masks, joined.partial_masks)


@pytest.mark.parametrize("build", [tables.list_tiles, compiled_lists])
def test_lists_hold_full_then_partial_tiles(build):
    mask_index = np.array(list(itertools.product([0, 1, 5], repeat=3)), np.int32)
    lists = build(tables.TileMap(mask_index[None, None], np.zeros((1, 6, 1, 1), np.uint32), 32), 2)
    for row, full, active, tiles, listed in zip(
        mask_index, *(np.asarray(x)[0, 0] for x in lists[:4]), strict=True
    ):
        assert list(tiles[:full]) == list(np.flatnonzero(row == 1))
        assert list(tiles[full:active]) == list(np.flatnonzero(row == 5))
        assert list(listed) == [1] * full + [5] * (active - full) + [0] * (4 - active)
        assert set(tiles[active:]) == {tiles[0]}
