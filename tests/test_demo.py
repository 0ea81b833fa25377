"""The demo, and the sampled oracle by which it judges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax import __main__ as demo
from rtcwm_jax.demo.oracle import Visibility, sample_attention, span_visibility

TOY = rj.Geometry(frame_rows=10)
SPAN = (37, 60, 5, 6)
ROWS, CAPACITY = 402, 410


@pytest.fixture(scope="module")
def grouped():
    """Two samples, two query heads a kv head, another caption for each query head, and dense gradients."""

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


def test_the_oracle_equals_dense_attention_whatever_padding_holds(grouped):
    expected, results = grouped
    errors = expected.errors(results)
    assert list(errors) == ["out", "dq", "dk", "dv"]
    assert all(error < 1e-5 for error in errors.values()), errors
    assert all(values.dtype == np.float64 for values in expected.values)


@pytest.mark.parametrize("fault", [0.0, np.nan])
@pytest.mark.parametrize("index", range(4))
def test_the_oracle_sees_one_wrong_row_at_the_edge_of_a_run(grouped, index, fault):
    expected, results = grouped
    faulty = [np.array(result) for result in results]
    first_proxy_row = SPAN[0] - 4
    faulty[index][1, first_proxy_row, 0] = fault
    wrong = [not error < 1e-2 for error in expected.errors(faulty).values()]
    assert wrong == [position == index for position in range(4)]


def test_the_oracle_refuses_some_gradients_without_the_others(grouped):
    expected, results = grouped
    with pytest.raises(ValueError, match="arrays must be out alone or"):
        expected.errors(results[:3])


def test_one_query_averages_the_values_it_sees():
    v = jnp.arange(5.0).reshape(1, 5, 1, 1)
    first_three = Visibility(np.array([0]), np.array([0, 0, 0, 1, 1]), np.array([[True, False]]))
    (out,) = sample_attention(v[:, :1], v, v, visibility=first_three).values
    np.testing.assert_allclose(out, [[[1.0]]], rtol=1e-12)


def test_the_demo_runs_the_real_span():
    seen = span_visibility(demo.HEAD_ROWS, demo.DUV_ROWS, demo.AUDIO_ROWS, demo.CHUNKS)
    assert (len(seen.query_group), seen.pairs()) == (36215, 736_779_775)


def test_the_demo_prints_backend_speed_and_error(capsys):
    assert demo.demonstrate(SPAN, TOY, heads=1, calls=1)
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    q = jnp.zeros((1, ROWS, 1, demo.DIM), jnp.bfloat16)
    assert lines["backend"] == rj.backend_for(q, q, q, rj.df_mask(*SPAN, geometry=TOY))
    assert "TFLOP/s" in lines["speed"]
    assert lines["error"].split()[::2] == ["out", "dq", "dk", "dv"]
    assert lines["check"].startswith("OK")


def test_the_demo_fails_when_the_library_and_the_oracle_disagree(capsys, monkeypatch):
    other_rule = span_visibility(*SPAN, static_sees_first=False, geometry=TOY)
    monkeypatch.setattr(demo, "span_visibility", lambda *_, **__: other_rule)
    assert not demo.demonstrate(SPAN, TOY, heads=1, calls=1)
    assert "WRONG" in capsys.readouterr().out


def test_the_demo_refuses_no_heads(capsys):
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--heads", "0"])
    assert "--heads must be at least 1, got 0" in capsys.readouterr().err
