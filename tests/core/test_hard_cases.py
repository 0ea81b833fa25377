"""Long KV sequences and odd shapes, on every backend that takes any mask."""

import jax
import numpy as np
import pytest

from tests.helpers import cases, hard_cases
from tests.helpers.attention import assert_accurate, both_passes, random_inputs


@pytest.mark.slow
@pytest.mark.parametrize("make", hard_cases.LONG_KV + hard_cases.ODD_SHAPES)
def test_values_and_gradients(make, table_backend):
    case = make()
    hard_cases.check_forward(case, table_backend)
    case.check(table_backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [cases.two_captions_causal, cases.peaked_rows, cases.offset_channels, hard_cases.masked_ends]
)
def test_tangents(make, table_backend):
    hard_cases.check_tangent(make(), table_backend)


@pytest.mark.slow
def test_a_cotangent_that_is_cast_in_the_same_program(table_backend):
    """A loss in float32 does this. On peaked rows, dq is far off if only dP sees the rounding."""
    q, k, v, _ = cases.peaked_rows().inputs
    dout = random_inputs(256, dtype=np.float32)[3]
    results = jax.jit(lambda q, k, v, dout: both_passes(q, k, v, dout.astype(q.dtype), backend=table_backend))
    assert_accurate(results(q, k, v, dout), q, k, v, dout.astype(q.dtype), backend=table_backend)
