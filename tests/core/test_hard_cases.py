"""Long KV sequences and odd shapes, on every backend that takes any mask."""

import pytest

from tests.helpers import cases, hard_cases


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
