"""A mask's tables and constants grow no faster than its operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import rtcwm_jax as rj
from rtcwm_jax.masks import block_causal, causal, query_padding, window
from tests.helpers.attention import assert_accurate, both_passes, dense_runs, random_inputs
from tests.helpers.tables import as_tiles

ROWS = 144_000
X = jax.ShapeDtypeStruct((1, ROWS, 1, 8), jnp.bfloat16)
REAL = jax.ShapeDtypeStruct((1, 1, 1, ROWS), bool)


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def assert_tiles(tiles, dense, *tile):
    inside = as_tiles(dense, *tile, mode="edge")
    full = inside.all((4, 5))
    np.testing.assert_array_equal(tiles, (full, inside.any((4, 5)) & ~full))


@pytest.mark.parametrize(
    "combine",
    [
        lambda past, queries, keys: queries & past & keys,
        pytest.param(lambda past, queries, keys: ~past | ~(past & keys & queries), marks=pytest.mark.slow),
        pytest.param(lambda past, _, keys: ~(~past | keys | keys[..., ::-1]), marks=pytest.mark.slow),
    ],
)
def test_padding_vectors_take_memory_linear_in_the_rows(combine):
    def attend(x, real):
        return rj.attention(x, x, x, combine(causal(x.shape[1]), real.swapaxes(2, 3), real), backend="xla")

    used = temporaries(attend, X, REAL)
    if jax.default_backend() == "cpu":
        assert used < 1000 * ROWS
    else:  # Compiled for an H100, these take 1010 to 1390 bytes a row. A bit for each pair would be 18,000.
        assert used < 2000 * ROWS
        doubled = X.update(shape=(1, 2 * ROWS, 1, 8)), REAL.update(shape=(1, 1, 1, 2 * ROWS))
        assert temporaries(attend, *doubled) < 2.1 * used


@pytest.mark.slow
@pytest.mark.parametrize("padding_sees_itself", [False, True])
def test_selecting_within_padding_vectors_takes_no_bit_for_every_pair(padding_sees_itself):
    def select(x, real):
        past, queries = causal(ROWS) & real, real.swapaxes(2, 3)
        within = past | ~queries & window(ROWS, 0) if padding_sees_itself else past & queries
        return rj.select_blocks(x, x, block_kv=256, within=within).keep

    assert temporaries(select, X, REAL) < ROWS**2 / 8 / 4


@pytest.mark.slow
def test_query_and_key_padding_of_any_pattern(table_backend):
    inputs, rng = random_inputs(300, batch=2, heads=2, kv_heads=1), np.random.default_rng(0)
    queries, keys = rng.random((2, 2, 300, 1)) < 0.7, rng.random((2, 1, 1, 300)) < 0.7
    queries[0, :, 256:] = False
    spoiled = np.where(queries.swapaxes(1, 2), inputs[0], np.nan).astype(inputs[0].dtype)
    results = both_passes(spoiled, *inputs[1:], causal(300) & keys & queries, backend=table_backend)
    assert_accurate(results, *inputs, np.tri(300, dtype=bool) & keys & queries, backend=table_backend)


@pytest.mark.slow
def test_the_tiles_of_padding_vectors_take_no_bit_for_every_pair():
    def tiles(real):
        return (causal(ROWS) & real & real.swapaxes(2, 3)).tiles()

    assert temporaries(tiles, REAL) < ROWS**2 / 8 / 4


@pytest.mark.parametrize(
    "combine",
    [
        lambda past, keys, queries, others: past & keys & queries | ~past & ~keys,
        pytest.param(
            lambda past, keys, queries, others: others & (~(past & queries) | keys), marks=pytest.mark.slow
        ),
    ],
)
def test_query_padding_under_any_operator(combine, monkeypatch):
    monkeypatch.setattr(query_padding, "_FEW_PAIRS", 0)
    inputs, rng = random_inputs(77, batch=2, dim=8, dtype=np.float32), np.random.default_rng(0)
    flags = [rng.random(shape) < 0.8 for shape in ((2, 1, 1, 77), (2, 2, 77, 1), (1, 1, 77, 1))]
    mask, dense = combine(causal(77), *flags), combine(np.tri(77, dtype=bool), *flags)
    assert len(mask._query_groups()) == 2
    assert_accurate(both_passes(*inputs, mask, backend="xla"), *inputs, dense)
    assert_tiles(mask.tiles(3, 2), dense, 3, 2)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the sizes are those of a CPU's programs")
def test_layers_share_a_static_masks_tables():
    mask = block_causal(1500, [3] * 32)

    def size(layers):
        def model(x):
            for _ in range(layers):
                x = rj.attention(x, x, x, mask)
            return x

        return len(serialize(jax.jit(model).lower(X).compile())[0])

    assert size(3) < 1.3 * size(1)


@pytest.mark.slow
def test_the_tiles_of_many_traced_runs_take_6_bytes_for_each_pair_of_runs():
    lengths, allows = jax.ShapeDtypeStruct((8192,), np.int32), jax.ShapeDtypeStruct((8192, 8192), bool)
    assert temporaries(lambda *x: rj.run_mask(*x, capacity=2**20).tiles(), lengths, allows) <= 6 * 8192**2


@pytest.mark.slow
def test_the_tiles_of_many_traced_runs_are_exact():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 3, (2, 2100)) * (rng.random((2, 2100)) < [[0.9], [0.3]])
    lengths[:, 700] = 100
    allows = np.kron(rng.random((30, 30)) < 0.5, np.ones((70, 70), bool)) ^ (rng.random((2100, 2100)) < 1e-3)
    tiles = jax.jit(lambda *x: rj.run_mask(*x, capacity=2300).tiles(16, 24))(lengths, allows)
    assert_tiles(tiles, np.stack([dense_runs(x, x, allows, 2300, 2300) for x in lengths])[:, None], 16, 24)
