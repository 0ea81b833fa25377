"""JAX's debugging and strict modes, and large logits. CI also runs other files in the strict modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.reference.dense import exact
from tests.helpers import kinds
from tests.helpers.attention import assert_accurate, both_passes, dense_runs, random_inputs

PADDED = rj.run_mask([20, 18], np.tri(2, dtype=bool), capacity=44)
ALLOWED = dense_runs([20, 18], [20, 18], np.tri(2), 44, 44)


def test_every_call_is_traced_alike_in_the_strict_modes():
    arguments = np.ones((2, 72, 2, 16), jnp.bfloat16), np.ones(2, np.int32)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = jax.eval_shape(kinds.every_call, *arguments)
    assert {name for name, y in results.items() if y.dtype != jnp.bfloat16} <= {
        "SpanAttention",
        "WanAttention",
    }
    assert all(y.dtype.itemsize <= 4 for y in results.values())


def test_rows_with_no_key_trip_no_alarm_even_without_jit(backend):
    inputs = random_inputs(44, dim=8)
    with jax.debug_infs(True), jax.debug_nans(True), jax.disable_jit():
        out, pull_back = jax.vjp(functools.partial(rj.attention, mask=PADDED, backend=backend), *inputs[:3])
        results = out, *pull_back(inputs[3])
    assert_accurate(results, *inputs, ALLOWED, backend=backend)


def test_the_lse_of_a_row_with_no_key_is_still_minus_infinity_under_debug_infs():
    @jax.jit
    def fully_masked_rows(q):
        return jnp.isneginf(rj.attention(q, q, q, PADDED, return_lse=True)[1][0, :, 0])

    with jax.debug_infs(True):
        np.testing.assert_array_equal(fully_masked_rows(random_inputs(44, dim=8)[0]), ~ALLOWED.any(1))


def with_logits_near(size, dtype):
    """The inputs are whole numbers, so that the logits are exact."""
    _, _, v, dout = random_inputs(200, dtype=dtype)
    q, k = np.random.default_rng(0).integers(-2, 3, (2, *v.shape)).astype(dtype)
    q[..., 0], k[..., 0] = 8 * size, 1
    return q, k, v, dout


@pytest.mark.parametrize("size", [2**12, -(2**12), 2**20])
def test_float32_keeps_its_accuracy_at_large_logits(size):
    inputs = with_logits_near(size, np.float32)
    assert_accurate(both_passes(*inputs, backend="xla"), *inputs)


def test_gradients_are_right_up_to_logits_of_4096_and_never_wrong_beyond(table_backend):
    q, k, v, dout = random_inputs(200)
    for inputs, must_be_finite in [
        (with_logits_near(2**12, jnp.bfloat16), True),
        (with_logits_near(-(2**12), jnp.bfloat16), True),
        (with_logits_near(2**20, jnp.bfloat16), table_backend == "xla"),
        ((q * 2**13, k * 2**13, v, dout), table_backend == "xla"),
        ((q * 2**17, k * 2**17, v, dout), table_backend == "xla"),
    ]:
        inputs = [x.astype(jnp.bfloat16) for x in inputs]
        results, wanted = both_passes(*inputs, backend=table_backend), exact(*inputs)
        assert not must_be_finite or all(np.isfinite(x).all() for x in results)
        for index in (0, 3):  # These are out and dv.
            error = np.abs(np.asarray(results[index], float) - wanted[index])
            assert not (error > 2**-6 * np.abs(wanted[index]).max()).any()


@pytest.mark.slow
def test_flags_of_64_bits_keep_their_meaning():
    inputs = random_inputs(32, dim=8, dtype=np.float32)
    with jax.enable_x64(True):
        mask = rj.BlockSelection(np.array([[[[1e-60, 0], [0, 1]]]]), 16, 16, 32, 32)
        results = both_passes(*inputs, mask, backend="xla")
    assert_accurate(results, *inputs, dense_runs([16, 16], [16, 16], np.eye(2)))


def test_no_tracer_leaks_from_a_traced_mask_or_a_cache(backend):
    x, n = jnp.ones((2, kinds.FRAMES * 2, 2, 64), jnp.bfloat16), np.int32([1, 2])
    masks, chunk = kinds.sample_masks(2), x[:, :10]

    def attend(n):
        names = "df_mask in a capacity", "run_mask in a capacity"
        outs = [rj.attention(x, x, x, masks[name](n), backend=backend) for name in names]
        caches = (make(chunk) for make in kinds.caches(2).values())
        return outs, [cache.attend(chunk, chunk, chunk, backend=backend) for cache in caches]

    with jax.checking_leaks():
        assert jax.eval_shape(attend, n)[0][0].shape == x.shape
