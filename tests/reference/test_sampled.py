"""The float64 reference, in the form that reaches the real size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax.reference.dense import exact
from rtcwm_jax.reference.sampled import sample_attention
from rtcwm_jax.reference.visibility import Visibility, full_visibility, span_visibility

TOY = rj.Geometry(frame_rows=10)
SPAN = (37, 60, 5, 6)
ROWS, CAPACITY = 402, 410


@pytest.fixture(scope="module")
def grouped():
    """Gives the reference and dense results for two samples, with GQA and a caption for each query head."""

    def visibility(sample, head):
        return span_visibility(SPAN[0] - 4 * sample - head, *SPAN[1:], geometry=TOY, capacity=CAPACITY)

    seen = [[visibility(sample, head) for head in range(4)] for sample in range(2)]
    mask = np.array([[each.allows[np.ix_(each.query_group, each.key_group)] for each in row] for row in seen])
    random = np.random.default_rng(0)
    q, k, v, dout = (random.normal(size=(2, CAPACITY, heads, 8)).astype(np.float32) for heads in (4, 2, 2, 4))

    @jax.jit
    def dense(q, k, v):
        def attend(*qkv):
            return jax.nn.dot_product_attention(*qkv, mask=mask, scale=0.7) * mask.any(-1).mT[..., None]

        out, pullback = jax.vjp(attend, q, k, v)
        return [out, *pullback(dout)]

    with jax.default_matmul_precision("highest"):
        results = dense(q, k, v)
    poisoned = [jnp.asarray(array).at[:, ROWS:].set(jnp.nan) for array in (q, k, v, dout)]
    return sample_attention(*poisoned, visibility=visibility, scale=0.7), results


def test_the_reference_equals_dense_attention_whatever_padding_holds(grouped):
    expected, results = grouped
    errors = expected.errors(results)
    assert list(errors) == ["out", "dq", "dk", "dv"]
    assert all(error < 1e-5 for error in errors.values()), errors


@pytest.mark.parametrize("fault", [0.0, np.nan])
@pytest.mark.parametrize("index", range(4))
def test_the_reference_sees_one_wrong_row_at_the_edge_of_a_run(grouped, index, fault):
    expected, results = grouped
    faulty = [np.array(result) for result in results]
    first_proxy_row = SPAN[0] - 4
    faulty[index][1, first_proxy_row, 0] = fault
    wrong = [not error < 1e-2 for error in expected.errors(faulty).values()]
    assert wrong == [position == index for position in range(4)]


def test_the_reference_refuses_some_gradients_without_the_others(grouped):
    expected, results = grouped
    with pytest.raises(ValueError, match="arrays must be out alone or"):
        expected.errors(results[:3])


def test_one_query_averages_the_values_it_sees():
    v = jnp.arange(5.0).reshape(1, 5, 1, 1)
    first_three = Visibility(np.array([0]), np.array([0, 0, 0, 1, 1]), np.array([[True, False]]))
    out = sample_attention(v[:, :1], v, v, visibility=first_three).values["out"]
    np.testing.assert_allclose(out, [[[1.0]]], rtol=1e-7)


def test_several_stripes_under_a_rule_give_the_dense_gradients_and_tangent():
    rows = 600
    q, k, v, dout, *tangents = np.random.default_rng(0).normal(size=(7, 1, rows, 1, 4)).astype(np.float32)
    seen, allowed = full_visibility(rows, rows, lambda query, key: key <= query), np.tri(rows, dtype=bool)
    assert seen.pairs() == allowed.sum()
    wanted = exact(q, k, v, dout, allowed)[:4]
    above, below = (
        exact(*(x + step * np.float64(dx) for x, dx in zip((q, k, v), tangents, strict=True)), dout, allowed)[
            0
        ]
        for step in (1e-6, -1e-6)
    )
    primals = [jnp.asarray(x) for x in (q, k, v)]
    errors = sample_attention(*primals, dout, visibility=seen).errors(wanted)
    errors |= sample_attention(*primals, visibility=seen, tangents=tangents).errors(
        [wanted[0], (above - below) / 2e-6]
    )
    assert len(errors) == 5 and max(errors.values()) < 1e-6, errors
