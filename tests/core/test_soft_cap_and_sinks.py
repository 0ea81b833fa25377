"""`soft_cap=` and `sinks=`, against the float64 reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import rtcwm_jax as rj
from rtcwm_jax.reference.dense import exact
from rtcwm_jax.reference.tolerance import FLOAT32_TOLERANCE
from tests.helpers import cases
from tests.helpers.attention import TOY, assert_accurate, dense_span, random_inputs

CAP = 1.5
SINKS = np.float32([2, -np.inf, -1, 6])
MASK = rj.df_mask([3, 20], 12, 0, 1, geometry=TOY, capacity=90)
ALLOWED = np.stack([dense_span(head, 12, 0, 1, capacity=90) for head in (3, 20)])[:, None]
SIZES = {"batch": 2, "heads": 4, "kv_heads": 2, "dim": 8}
INPUTS = random_inputs(90, dtype=np.float32, **SIZES)
DLSE = INPUTS[3][..., 0]


def attend(q, k, v, sinks, **options):
    return rj.attention(q, k, v, MASK, soft_cap=CAP, sinks=sinks, return_lse=True, **options)


def passes(q, k, v, dout, sinks=SINKS, **options):
    """Returns what `exact` does."""
    (out, lse), pull_back = jax.vjp(functools.partial(attend, **options), q, k, v, sinks)
    *gradients, dsinks = pull_back((dout, DLSE))
    return out, *gradients, lse, dsinks


def expected(q, k, v, dout, sinks=SINKS):
    return exact(q, k, v, dout, ALLOWED, dlse=DLSE, soft_cap=CAP, sinks=sinks)


def assert_close(got, wanted, share=FLOAT32_TOLERANCE):
    for x, y in zip(got, wanted, strict=True):
        largest = np.abs(y[np.isfinite(y)]).max()
        np.testing.assert_allclose(np.asarray(x, float), y, rtol=0, atol=share * largest)


def slopes(inputs, direction):
    """Returns the derivatives of `expected` along a direction in q, k, v and the sinks."""

    def at(step):
        point = *inputs[:3], SINKS
        *qkv, sinks = (
            x.astype(float) + step * dx.astype(float) for x, dx in zip(point, direction, strict=True)
        )
        return [np.nan_to_num(x) for x in expected(*qkv, inputs[3], sinks)]

    return [(above - below) / 2e-6 for above, below in zip(at(1e-6), at(-1e-6), strict=True)]


def test_the_reference_has_the_formula_and_its_gradients():
    q, k, v, dout = (x.astype(float) for x in INPUTS)
    logits = np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2)) / 8**0.5
    weights = np.exp(CAP * np.tanh(logits / CAP)) * ALLOWED
    total = weights.sum(3, keepdims=True) + np.exp(SINKS.astype(float))[None, :, None, None]
    out, *gradients, _, dsinks = expected(*INPUTS)
    assert_close([out], [np.einsum("bhqk,bkhd->bqhd", weights / (total + 1e-300), v.repeat(2, 2))], 1e-12)
    direction = *random_inputs(90, dtype=float, seed=1, **SIZES)[:3], np.arange(4.0)
    out_slope, *_, lse_slope, _ = slopes(INPUTS, direction)
    along = sum((x * dx).sum() for x, dx in zip((*gradients, dsinks), direction, strict=True))
    np.testing.assert_allclose(along, (out_slope * dout).sum() + (lse_slope * DLSE).sum(), rtol=1e-6)


def test_results_and_gradients_with_nan_in_the_padding(table_backend):
    """The padding's rows see no key, and one head has no sink either."""
    dtype, share = (
        (np.float32, FLOAT32_TOLERANCE) if table_backend in ("xla", "splash") else (np.float16, 2**-8)
    )
    inputs = [x.astype(dtype) for x in INPUTS]
    spoilt = [np.where(ALLOWED.any(2).mT[..., None], x, np.nan) for x in inputs]
    assert_close(jax.jit(functools.partial(passes, backend=table_backend))(*spoilt), expected(*inputs), share)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "soft_cap", "sink"),
    [
        (cases.span, 2.0, 5),
        (cases.peaked_rows, None, 18),
        (cases.peaked_rows, 30.0, None),
        (cases.causal_with_fully_masked_rows, 5.0, 0),
        (cases.selection_128x64, 2.0, 3),
        (cases.no_mask_in_float16, 50.0, 1),
    ],
)
def test_16_bits_meet_the_accuracy_bound(make, soft_cap, sink, table_backend):
    case = make()
    sinks = None if sink is None else sink + np.arange(case.inputs[0].shape[2], dtype=np.float32)
    case.check(table_backend, soft_cap=soft_cap, sinks=sinks)


def test_a_sink_of_almost_no_weight_has_an_accurate_gradient():
    sinks = np.full(4, -20, np.float32)
    gradient = jax.jit(
        jax.grad(lambda sinks: (attend(*INPUTS[:3], sinks, backend="xla")[0] * INPUTS[3]).sum())
    )
    assert_close([gradient(sinks)], exact(*INPUTS, ALLOWED, soft_cap=CAP, sinks=sinks)[5:])


def test_forward_mode(table_backend):
    inputs, direction = random_inputs(90, **SIZES), (*random_inputs(90, seed=1, **SIZES)[:3], DLSE[0, 0])
    tangents = jax.jit(lambda *x: jax.jvp(functools.partial(attend, backend=table_backend), *x)[1])
    assert_close(tangents((*inputs[:3], SINKS), direction), slopes(inputs, direction)[::4], 2**-6)


@pytest.mark.slow
def test_second_derivatives():
    direction = *random_inputs(90, dtype=np.float32, seed=1, **SIZES)[:3], DLSE[0, 0]

    def first(q, k, v, sinks):
        return passes(q, k, v, INPUTS[3], sinks, backend="xla")

    got = jax.jit(lambda *x: jax.jvp(first, *x)[1])((*INPUTS[:3], SINKS), direction)
    assert_close(got, slopes(INPUTS, direction), 3e-5)


def test_vmap_over_the_sinks_in_an_export():
    stacked = np.stack([SINKS, SINKS[::-1]])
    mapped = jax.jit(jax.vmap(functools.partial(attend, *INPUTS[:3], backend="xla")))
    outs, lses = jax.export.export(mapped)(stacked).call(stacked)
    for out, lse, sinks in zip(outs, lses, stacked, strict=True):
        assert_close((out, lse), expected(*INPUTS, sinks)[::4])


@pytest.mark.parametrize("kind", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit])
def test_sharding(kind):
    mesh = jax.make_mesh((2, 2, 2), tuple("abc"), (kind,) * 3, devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, jax.P(*"abc"))
    sinks, dlse = jax.device_put((SINKS, DLSE), (NamedSharding(mesh, jax.P("a")), sharding))

    @jax.jit
    def run(q, k, v, dout, sinks, dlse):
        (out, lse), pull_back = jax.vjp(functools.partial(attend, sharding=sharding), q, k, v, sinks)
        *gradients, dsinks = pull_back((dout, dlse))
        return out, *gradients, lse, dsinks

    results = run(*jax.device_put(INPUTS, sharding), sinks, dlse)
    assert_close(results, expected(*INPUTS))
    assert results[0].sharding.is_equivalent_to(sharding, 4)


def test_a_cache_counts_the_sinks_once(table_backend):
    q, k, v, _ = random_inputs(8, 24, **SIZES)

    @jax.jit
    def step(q, k, v):
        cache = rj.RollingCache.create(2, 2, 8, q.dtype, frame_rows=8, window=4).push(k[:, :16], v[:, :16])
        return cache.attend(q, k[:, 16:], v[:, 16:], soft_cap=CAP, sinks=SINKS, backend=table_backend)

    assert_accurate([step(q, k, v)], q, k, v, None, backend=table_backend, soft_cap=CAP, sinks=SINKS)


def test_without_keys_the_lse_is_the_sink():
    q, k, v, _ = INPUTS
    out, lse = rj.attention(q, k[:, :0], v[:, :0], sinks=SINKS, return_lse=True)
    assert not out.any()
    np.testing.assert_array_equal(lse, np.broadcast_to(SINKS, lse.shape))


def test_both_passes_lower_for_a_tpu():
    inputs = [jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in INPUTS]
    program = jax.jit(passes).trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()
    assert program.count("@tpu_custom_call") == 3
