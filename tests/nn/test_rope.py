"""`Rope` against rotation by float64 angles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from tests.helpers import dense_models as dense

X = np.random.default_rng(0).standard_normal((2, 12, 2, 20), np.float32)
POSITIONS = np.random.default_rng(1).uniform(-50, 50, (1, 12, 3)).astype(np.float32)
PAIRS = (4, 2, 3)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("start", [(0, 1), (1_000_000, -1_000_000), (2**31 - 1, -(2**31))])
def test_any_start_rotates_as_float64_angles_do(interleaved, start):
    got = rj.nn.Rope(PAIRS, interleaved=interleaved)(X, POSITIONS, start=start)
    moved = POSITIONS + np.array(start)[:, None, None] * [1.0, 0, 0]
    dense.assert_close(got, dense.rotate(X, moved, PAIRS, interleaved), 2e-6)
    np.testing.assert_array_equal(got[..., 18:], X[..., 18:])


@pytest.mark.parametrize(("time", "dtype"), [(1_000_000.5, np.float32), (2**30 + 1, np.int32)])
def test_large_positions_rotate_exactly_too(time, dtype):
    positions = np.broadcast_to(np.array([time, 3, -7], dtype), POSITIONS.shape)
    dense.assert_close(rj.nn.Rope(PAIRS)(X, positions), dense.rotate(X, positions, PAIRS, False), 2e-6)


def test_own_frequencies_a_base_and_the_derivative_in_positions():
    rope = rj.nn.Rope((2, 0, 1), base=4.0)
    assert rope == rj.nn.Rope((2, 0, 1), frequencies=[[1, 0.5], [], [1]])
    x = np.array([1, 1, 1, 0, 0, 0], np.float32).reshape(1, 1, 1, 6)
    origin = np.zeros((1, 1, 3), np.float32)
    _, speed = jax.jit(lambda: jax.jvp(lambda at: rope(x, at), (origin,), (origin + 2,)))()
    assert speed.ravel().tolist() == [0, 0, 0, 2, 1, 2]


def test_frame_positions_count_frame_y_and_x():
    positions = rj.nn.frame_positions(2, (3, 4))
    assert positions.dtype == np.float32
    assert positions.tolist() == [[list(cell) for cell in np.ndindex(2, 3, 4)]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rope: rj.nn.Rope(64), ValueError, "pairs must be a count for each axis"),
        (lambda rope: rj.nn.Rope((2, -1)), ValueError, "each of pairs must be between"),
        (lambda rope: rj.nn.Rope((2,), base=0), ValueError, "base must be a positive"),
        (lambda rope: rj.nn.Rope((2,), frequencies=[1, 2]), ValueError, "one sequence for each axis"),
        (lambda rope: rj.nn.Rope((1,), frequencies=[[np.nan]]), ValueError, "must be finite"),
        (lambda rope: rj.nn.Rope((1,), frequencies=5), TypeError, "a sequence of numbers for each axis"),
        (lambda rope: rope(X[..., :16], POSITIONS), ValueError, "two channels for each of 9 pairs"),
        (lambda rope: rope(X, POSITIONS[..., :2]), ValueError, r"positions must be \[2 or 1, 12, 3\]"),
        (lambda rope: rope(X, POSITIONS.astype(jnp.bfloat16)), TypeError, "positions must be float32"),
        (lambda rope: rope(X, POSITIONS, start=0.5), TypeError, "start must hold integers"),
        (lambda rope: rope(X, POSITIONS, start=[1, 2, 3]), ValueError, r"\[batch\] = \[2\]"),
        (lambda rope: rope(X, POSITIONS, start=2**31), ValueError, "start must fit in int32"),
        (lambda rope: rj.nn.frame_positions(1, 6), ValueError, "grid must be a frame's"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(rj.nn.Rope(PAIRS))
