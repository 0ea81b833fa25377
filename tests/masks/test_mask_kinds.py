"""`rj.masks`: the masks that papers draw, each in a line, against their pairs spelled out another way."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax import masks
from rtcwm_jax.masks.base import layout_of
from rtcwm_jax.masks.block_selection import checked_mask
from rtcwm_jax.masks.tables import tabulate
from rtcwm_jax.masks.tables.scans import rank, running
from tests.helpers.expressions import dense_frames
from tests.helpers.tables import TILES, assert_exact

GRID = (5, 7, 12)
ROWS = 420
Q, KV = np.ogrid[:ROWS, :ROWS]
LENGTHS = [100, 0, 1, 191, 128]
DOCUMENT = np.repeat(range(5), LENGTHS)
SAME_DOCUMENT, PAST = DOCUMENT[Q] == DOCUMENT[KV], np.tri(ROWS, dtype=bool)


def band(left):
    return PAST & ~np.tri(ROWS, k=-left - 1, dtype=bool)


def near(grid, reach, tile=(1, 1, 1)):
    """Returns the rule that on each axis the key's tile is within `reach` of the query's."""

    def rule(b, h, q, kv):
        axes = zip(jnp.unravel_index(q, grid), jnp.unravel_index(kv, grid), reach, tile, strict=False)
        return jnp.stack([abs(i // size - j // size) <= most for i, j, most, size in axes]).all(0)

    return rule


def dense_near(grid, reach, tile=(1, 1, 1)):
    dense = np.ones((1, 1), bool)
    for length, most, size in zip(grid, reach, tile, strict=False):
        dense = np.kron(dense, abs(np.subtract.outer(*[np.arange(length) // size] * 2)) <= most)
    return dense


def dense_block_diffusion(block):
    noisy, number = np.divmod(np.arange(ROWS), ROWS // 2)
    q, kv = number[Q] // block, number[KV] // block
    return np.where(noisy[KV], (noisy[Q] == 1) & (q == kv), kv <= q - noisy[Q])


FIRST_FOUR = rj.run_mask([ROWS], [[1, 0]], kv_lengths=[4, ROWS - 4])
GALLERY = {
    "causal": (lambda: masks.causal(ROWS), PAST),
    "causal, fewer keys": (lambda: masks.causal(ROWS, kv_rows=50), np.tri(ROWS, 50, 50 - ROWS, bool)),
    "sliding window": (lambda: masks.window(ROWS, 150), band(150)),
    "two-sided window, more keys": (
        lambda: masks.window(99, 9, 40, kv_rows=ROWS),
        (band(9) | band(40).T)[-99:],
    ),
    "dilated window": (
        lambda: masks.window(ROWS, 200) & masks.from_function(lambda b, h, q, kv: (q - kv) % 3 == 0, ROWS),
        band(200) & (Q % 3 == KV % 3),
    ),
    "prefix-LM": (lambda: masks.causal(ROWS) | rj.run_mask([130, 290], [[1, 0], [1, 0]]), PAST | (KV < 130)),
    "documents": (lambda: masks.documents(LENGTHS), SAME_DOCUMENT),
    "documents, causal, window": (
        lambda: masks.documents(LENGTHS) & masks.window(ROWS, 60),
        SAME_DOCUMENT & band(60),
    ),
    "2-D neighbourhood": (
        lambda: masks.from_function(near((20, 21), (2, 3)), ROWS),
        dense_near((20, 21), (2, 3)),
    ),
    "3-D neighbourhood": (
        lambda: masks.from_function(near(GRID, (1, 2, 3)), ROWS),
        dense_near(GRID, (1, 2, 3)),
    ),
    "sliding tiles": (
        lambda: masks.from_function(near(GRID, (0, 1, 1), (2, 2, 4)), ROWS),
        dense_near(GRID, (0, 1, 1), (2, 2, 4)),
    ),
    "sinks": (lambda: masks.window(ROWS, 70) | masks.causal(ROWS) & FIRST_FOUR, band(70) | PAST & (KV < 4)),
    "block-causal with a sink": (
        lambda: masks.block_causal(42, [1, 3, 3, 3], window=5, sink=1),
        dense_frames(42, [1, 3, 3, 3], 5, 1),
    ),
    "block diffusion": (lambda: masks.teacher_forcing(6, [1] * 35), dense_block_diffusion(6)),
    "teacher forcing": (
        lambda: masks.teacher_forcing(21, [1, 3, 3, 3], window=6, sink=2),
        dense_frames(21, [1, 3, 3, 3], 6, 2, forced=True),
    ),
    "a window for each head": (
        lambda: masks.from_function(lambda b, h, q, kv: (kv <= q) & (q - kv <= 50 << h), ROWS, heads=3),
        np.stack([band(50), band(100), band(200)]),
    ),
}


@pytest.mark.parametrize("name", GALLERY)
def test_gallery(name):
    build, dense = GALLERY[name]
    mask, dense = build(), dense.reshape(1, -1, *dense.shape[-2:])
    for tile in TILES[:1] if jax.tree.leaves(mask) else [*TILES, (128, 128), (256, 512)]:
        assert_exact(mask, dense, tile)
    assert mask._outline(0, len(dense[0]) - 1).pairs == dense[0, -1].sum()


DISTANCES = {
    "a square": lambda y, x: (abs(y) <= 3) & (abs(x) <= 3),
    "the larger distance": lambda y, x: jnp.maximum(abs(y), abs(x)) <= 3,
    "the nearest edge": lambda y, x: jnp.minimum(jnp.minimum(y, -y), jnp.minimum(x, -x)) >= -3,
}


@pytest.mark.parametrize("height, width", [(128, 32), (64, 64), (30, 52)])
@pytest.mark.parametrize("name", DISTANCES)
def test_a_rule_keeps_the_signs_of_its_distances(name, height, width):
    """An optimising assembler for Hopper loses one, though not in pictures of only 1024 rows."""

    def rule(b, h, q, kv):
        return DISTANCES[name](q // width - kv // width, q % width - kv % width)

    seen = masks.from_function(rule, height * width).to_dense()[0, 0]
    np.testing.assert_array_equal(seen, dense_near((height, width), (3, 3)))


def test_the_frame_rule_counts_the_sink_and_the_chunk():
    seen = np.asarray(masks.block_causal(1, [1, 3, 3, 3], window=6, sink=2).to_dense()[0, 0])
    assert [np.flatnonzero(seen[frame]).tolist() for frame in (0, 1, 4, 9)] == [
        [0],
        [0, 1, 2, 3],
        [0, 1, 3, 4, 5, 6],
        [0, 1, 6, 7, 8, 9],
    ]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_rule_indexes_arrays_once_and_only_inside_them(convert):
    colours, asked = np.random.default_rng(0).integers(3, size=ROWS), []
    table = convert(colours)

    def rule(b, h, q, kv):
        asked.append(np.broadcast_shapes(q.shape, kv.shape))
        assert {x.dtype for x in (b, h, q, kv)} == {np.dtype(np.int32)}
        return table[q] == table[kv]

    made = []
    # A jitted model builds its mask like this.
    jax.eval_shape(lambda: made.append(masks.from_function(rule, ROWS, kv_rows=300)))
    assert max(map(np.prod, asked)) < ROWS * 300 / 2
    asked.clear()
    assert_exact(made[0], (colours[:, None] == colours[:300])[None, None], (80, 160))
    assert not asked


def test_a_rule_stores_equal_partial_masks_once_and_says_if_fine_tiles_pay():
    strided, scattered = (
        masks.from_function(rule, 1024)
        for rule in (
            lambda b, h, q, kv: (q - kv) % 2 == 0,
            lambda b, h, q, kv: (q // 128 + kv // 64) % 3 == 0,
        )
    )
    # The four are the empty one, the full one, a whole tile's and a ragged tile's.
    assert layout_of(strided).tile_map(64, 192).partial_masks.shape[1] == 4
    assert (strided._blocks, scattered._blocks) == (None, (128, 64))


def test_a_rule_compiles_once_but_never_goes_stale():
    held = {}

    def rule(b, h, q, kv):
        return (q - kv < held["reach"]) & (held["ids"] is None or held["ids"][q] == held["ids"][kv])

    before = tabulate._compile_once.cache_info().hits
    for reach, ids in ((3, None), (3, None), (5, None), (5, np.arange(40) % 2), (5, np.arange(40) % 3)):
        held.update(reach=reach, ids=ids)
        dense = rule(0, 0, *np.ogrid[:40, :40])
        held.update(ids=jax.device_put(ids))
        np.testing.assert_array_equal(masks.from_function(rule, 40).to_dense()[0, 0], dense)
    assert tabulate._compile_once.cache_info().hits > before


def test_a_rule_is_evaluated_in_any_mode():
    with (
        jax.disable_jit(),
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        mask = masks.from_function(lambda b, h, q, kv: kv <= q + b, 8, batch=1)
    np.testing.assert_array_equal(mask.to_dense()[0, 0], PAST[:8, :8])


@pytest.mark.parametrize(
    ("rule", "missing"),
    [
        (lambda b, h, q, kv: kv < np.array([3, 3, 5])[b], "batch="),
        (lambda b, h, q, kv: kv < jnp.array([3, 3, 5])[b], "batch="),
        (lambda b, h, q, kv: (kv <= q) | (h == 77), "heads="),
        (lambda b, h, q, kv: DOCUMENT[kv] <= h, "heads="),
        (lambda b, h, q, kv: np.where(b > 1, DOCUMENT[kv], 0) == 0, "batch="),
        (jax.jit(lambda b, h, q, kv: q - kv < 2 << h), "heads="),
        (jax.jit(lambda b, h, q, kv: kv <= q), None),
        (lambda b, h, q, kv: jnp.broadcast_arrays(b, h, kv <= q)[2], None),
        (lambda b, h, q, kv: DOCUMENT[jnp.minimum(q, 5)] == DOCUMENT[kv], None),
    ],
)
def test_a_rule_that_reads_the_sample_or_the_head_needs_their_number(rule, missing):
    with pytest.raises(ValueError, match=f"needs {missing}") if missing else contextlib.nullcontext():
        masks.from_function(rule, 8)


@pytest.mark.parametrize("name", ["batch", "heads"])
def test_a_rule_for_one_sample_or_head_does_not_serve_more(name):
    x = jax.ShapeDtypeStruct((3, 8, 3, 4), np.float32)
    mask = masks.from_function(lambda b, h, q, kv: kv <= b + h, 8, **{"batch": 3, "heads": 3, name: 1})
    for use in (
        lambda x, mask: rj.attention(x, x, x, mask),
        lambda x, mask: rj.attention(x, x, x, ~mask | masks.causal(8)),
        lambda x, mask: rj.select_blocks(x, x, within=mask),
        lambda _, mask: mask & np.ones((3, 3, 1, 8), bool),
    ):
        with pytest.raises(ValueError, match=f"Pass {name}=3"):
            jax.eval_shape(use, x, mask)
    shared = masks.from_function(lambda b, h, q, kv: kv <= q, 8, batch=1, heads=1)
    assert jax.eval_shape(rj.attention, x, x, x, shared).shape == x.shape


def test_a_rule_too_irregular_to_store_is_refused(monkeypatch):
    monkeypatch.setattr(tabulate, "MAX_PARTIAL_MASKS", 3)
    with pytest.raises(ValueError, match="more than 3 different partial tiles"):
        masks.from_function(lambda b, h, q, kv: q * kv % 11 == 1, ROWS)


def test_a_mask_of_no_samples_gives_empty_results():
    none, x = np.zeros((0, 8), int), np.zeros((0, 8, 1, 4), np.float32)
    for mask in (masks.documents(segment_ids=none), ~masks.documents(none, capacity=8)):
        assert mask.to_dense().shape == (0, 1, 8, 8)
        assert [flags.shape for flags in mask.tiles(4, 3)] == [(0, 1, 2, 3)] * 2
        assert rj.attention(x, x, x, mask).shape == x.shape


def test_tiles_may_be_far_larger_than_the_mask():
    full, partial = masks.causal(8).tiles(2**20, 2**20)
    assert (full.tolist(), partial.tolist()) == ([[[[False]]]], [[[[True]]]])


@pytest.mark.parametrize("items", [7, 2100, 200_000])
def test_running_totals_and_searches_of_any_length(items):
    steps = np.random.default_rng(0).integers(3, size=(2, items), dtype=np.int32)
    values = np.arange(-1, 10_000, dtype=np.int32) * (1 + items // 9000)

    @jax.jit
    @jax.vmap
    def scans(steps):
        total = running("sum", steps)
        return total, running("max", total * (steps > 1)), rank(total, values)

    total, highest, found = scans(steps)
    np.testing.assert_array_equal(total, steps.cumsum(1))
    np.testing.assert_array_equal(highest, np.maximum.accumulate(total * (steps > 1), 1))
    np.testing.assert_array_equal(found, [x.searchsorted(values, "right") for x in steps.cumsum(1)])


def test_many_traced_documents_in_fine_tiles():
    """At these sizes the table is found by searching, and not by brute force."""
    lengths = np.random.default_rng(0).integers(3, size=2100)
    document = np.repeat(np.arange(2100), lengths)
    dense = np.pad(document[:, None] == document, (0, 2200 - len(document)))
    assert_exact(masks.documents(lengths, capacity=2200), dense[None, None], (1, 8))


def test_lengths_whose_sum_wraps_round_are_invalid():
    def valid(lengths):
        return layout_of(masks.documents(lengths, capacity=2**20)).valid()

    assert jax.jit(valid)(np.int32([[2**20] * 4096, [256] * 4096])).tolist() == [False, True]


@pytest.mark.parametrize(
    "mask",
    [
        np.tri(1024, dtype=bool)[None, None],
        rj.BlockSelection(np.tri(8, 16, dtype=bool)[None, None], 128, 64, 1024, 1024),
        rj.BlockSelection(np.tri(8, 16)[None, None], 128, 64, 1024, 1024),
    ],
    ids=["array", "selection", "numbers"],
)
def test_the_compiler_does_not_work_out_the_tables_of_a_known_array(mask):
    """At real sizes it would take minutes."""
    x = jnp.ones((1, 1024, 1, 8))
    compiled = jax.jit(lambda x: rj.attention(x, x, x, mask, backend="xla")).lower(x).compile()
    (array,) = jax.tree.leaves(mask)
    constants = re.findall(r"(?:pred|f32)\[([\d,]+)\]\S* constant\(", compiled.as_text())
    assert ",".join(map(str, array.shape)) in constants


def _table_bytes(build, documents, tile):
    def table(lengths):
        return layout_of(checked_mask("mask", build(lengths), (1, 36_000, 1), 36_000)).tile_map(*tile)

    tiles = jax.eval_shape(table, jax.ShapeDtypeStruct((documents,), np.int32))
    return 4 * (tiles.mask_index.size + tiles.partial_masks.size)


@pytest.mark.parametrize(
    "build",
    [
        lambda lengths: masks.documents(lengths, capacity=36_000),
        lambda lengths: masks.documents(lengths, capacity=36_000) & masks.window(36_000, 500),
        lambda lengths: rj.run_mask(lengths, np.eye(100, dtype=bool), capacity=36_000),
        lambda lengths: rj.run_mask(lengths, np.tri(100, dtype=bool), capacity=36_000) & masks.causal(36_000),
        lambda lengths: rj.run_mask(
            lengths, np.eye(100, dtype=bool) | (np.arange(100) == 0), capacity=36_000
        ),
    ],
)
def test_a_hundred_traced_documents_take_small_tables(build):
    assert _table_bytes(build, 100, (128, 128)) < 5e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda lengths: masks.documents(lengths, capacity=362_000),
        lambda lengths: rj.run_mask(lengths, np.eye(1000, dtype=bool), capacity=362_000),
        lambda lengths: rj.run_mask(
            lengths, np.eye(1000, dtype=bool) | (np.arange(1000) == 0), capacity=362_000
        ),
    ],
)
def test_a_thousand_traced_documents_take_little_memory(build):
    x, lengths = (
        jax.ShapeDtypeStruct((1, 362_000, 1, 64), jnp.bfloat16),
        jax.ShapeDtypeStruct((1000,), np.int32),
    )
    attend = jax.jit(lambda x, lengths: rj.attention(x, x, x, build(lengths), backend="xla"))
    assert attend.lower(x, lengths).compile().memory_analysis().temp_size_in_bytes < 1e9


def test_masks_of_many_runs_have_one_structure_whatever_they_allow():
    """They can therefore stack, share a compilation, and take each other's leaves, as from a checkpoint."""
    own = np.eye(20, dtype=bool)
    forms = np.stack([own, own[::-1], own & (np.arange(20) == 3), np.indices(own.shape).sum(0) % 2 == 0])
    each = [rj.run_mask([2] * 20, allows, capacity=40) for allows in forms]
    dense = forms.repeat(2, 1).repeat(2, 2)[:, None]
    stacked = jax.tree.map(lambda *leaves: np.concatenate(leaves), *each)
    np.testing.assert_array_equal(stacked.to_dense(), dense)
    restored = jax.tree.unflatten(jax.tree.structure(each[0]), jax.tree.leaves(each[3]))
    np.testing.assert_array_equal(restored.to_dense(), dense[3:])
    assert len({jax.tree.structure(~mask) for mask in each}) == 1


def test_tables_that_cannot_fit_are_refused():
    x = jax.ShapeDtypeStruct((1, 2**20, 1, 64), jnp.bfloat16)
    lengths, allows = jax.ShapeDtypeStruct((4096,), np.int32), jax.ShapeDtypeStruct((4096, 4096), bool)

    def attend(x, lengths, allows):
        return rj.attention(x, x, x, rj.run_mask(lengths, allows, capacity=2**20), backend="xla")

    with pytest.raises(ValueError, match=r"128 GiB, past the limit .* use masks\.documents"):
        jax.jit(attend).lower(x, lengths, allows)


def _closing_over_a_tracer(rule):
    return lambda: jax.make_jaxpr(lambda n: masks.from_function(lambda b, h, q, kv: rule(q, n), 8))(3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: masks.window(8, -1), ValueError, "left must be at least 0, or None for no bound, got -1"),
        (lambda: masks.window(8, 2, 0.5), TypeError, "right must be an integer"),
        (lambda: masks.causal(0), ValueError, "rows must be between 1 and"),
        (lambda: masks.documents(), ValueError, "lengths or segment_ids, got neither"),
        (lambda: masks.documents([1], segment_ids=[1]), ValueError, "got both"),
        (lambda: masks.documents(segment_ids=[1], capacity=4), ValueError, "capacity goes with lengths"),
        (lambda: masks.documents(segment_ids=[0.5]), TypeError, "segment_ids must hold integers"),
        (lambda: masks.documents(segment_ids=[[[1]]]), ValueError, r"segment_ids must be \[rows\] or"),
        (lambda: masks.documents([5, 4], capacity=8), ValueError, "at most capacity=8, got 9"),
        (lambda: jax.make_jaxpr(masks.documents)(np.ones(2, int)), ValueError, "pass capacity="),
        (
            lambda: masks.block_causal(4, [3, 3], window=3, sink=3),
            ValueError,
            "sink=3 leaves nothing of window=3",
        ),
        (lambda: masks.block_causal(4, [3], window=-1), ValueError, "window must be at least 1, or None"),
        (lambda: masks.block_causal(4, 7), ValueError, "chunks must list the frames in each chunk"),
        (lambda: masks.block_causal(4, [3, 0]), ValueError, "each of chunks must be between 1"),
        (lambda: masks.teacher_forcing(2**19, [2]), ValueError, "rows of all chunks .*got 2097152"),
        (
            lambda: masks.from_function(lambda b, h, q, kv: (q - kv) / 2, 8),
            TypeError,
            "booleans, got float32",
        ),
        (lambda: masks.from_function(lambda b, h, q, kv: None, 8), TypeError, "booleans, got NoneType"),
        (
            lambda: masks.from_function(lambda b, h, q, kv: (q > kv).any(-1), 8),
            ValueError,
            r"got shape \(1, 128\)",
        ),
        (
            lambda: masks.from_function(lambda b, h, q, kv: q[0, 0, 0] > 1 and kv > 1, 8),
            TypeError,
            "in place of and",
        ),
        (lambda: masks.from_function(lambda b, h, q, kv: q > 1 and kv > 1, 8), TypeError, "in place of and"),
        (
            lambda: masks.from_function(lambda b, h, q, kv: DOCUMENT[q] > 1 and kv > 1, 8),
            TypeError,
            "in place of and",
        ),
        (
            lambda: masks.from_function(lambda b, h, q, kv: q < [1, 2][h], 8),
            TypeError,
            "arrays and not lists",
        ),
        (lambda: masks.from_function(np.ones((8, 8), bool), 8), TypeError, "rule must be a function"),
        (lambda: masks.from_function(print, 2**20, heads=8), ValueError, "stores up to 134,217,728 tiles"),
        (_closing_over_a_tracer(lambda q, n: q < n), ValueError, "traced value.* masks.documents"),
        (_closing_over_a_tracer(lambda q, n: n > DOCUMENT[q]), ValueError, "traced value.* masks.documents"),
        (
            lambda: rj.run_mask([1, 2], np.eye(2, dtype=bool), labels=["a"]),
            ValueError,
            "each of 2 runs, got 1",
        ),
        (
            lambda: rj.run_mask([1, 2], np.eye(2, dtype=bool), kv_labels="ab"),
            TypeError,
            "kv_labels must be a list",
        ),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
