"""A mask's tables and constants grow no faster than its operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import rtcwm_jax as rj
from rtcwm_jax.masks import block_causal, causal
from tests.helpers.attention import assert_accurate, both_passes, random_inputs

ROWS = 144_000
X = jax.ShapeDtypeStruct((1, ROWS, 1, 8), jnp.bfloat16)
REAL = jax.ShapeDtypeStruct((1, 1, 1, ROWS), bool)


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "combine",
    [
        lambda queries, keys: queries & causal(ROWS) & keys,
        pytest.param(lambda _, keys: ~(~causal(ROWS) | keys | keys[..., ::-1]), marks=pytest.mark.slow),
    ],
)
def test_padding_vectors_take_memory_linear_in_the_rows(combine):
    def attend(x, real):
        return rj.attention(x, x, x, combine(real.swapaxes(2, 3), real), backend="xla")

    assert temporaries(attend, X, REAL) < 1000 * ROWS


@pytest.mark.slow
def test_selecting_within_padding_vectors_takes_no_bit_for_every_pair():
    def select(x, real):
        return rj.select_blocks(x, x, block_kv=256, within=causal(ROWS) & real & real.swapaxes(2, 3)).keep

    assert temporaries(select, X, REAL) < ROWS**2 / 8 / 4


@pytest.mark.slow
def test_query_and_key_padding_of_any_pattern(table_backend):
    inputs, rng = random_inputs(300, batch=2, heads=2, kv_heads=1), np.random.default_rng(0)
    queries, keys = rng.random((2, 2, 300, 1)) < 0.7, rng.random((2, 1, 1, 300)) < 0.7
    queries[0, :, 256:] = False
    spoiled = np.where(queries.swapaxes(1, 2), inputs[0], np.nan).astype(inputs[0].dtype)
    results = both_passes(spoiled, *inputs[1:], causal(300) & keys & queries, backend=table_backend)
    assert_accurate(results, *inputs, np.tri(300, dtype=bool) & keys & queries, backend=table_backend)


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
    assert temporaries(lambda *x: rj.run_mask(*x, capacity=32_768).tiles(), lengths, allows) <= 6 * 8192**2
