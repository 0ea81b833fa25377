"""`attention_fn` inside Flax's own layers, against the same layers with Flax's attention."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import rtcwm_jax as rj
from tests.helpers.attention import dense_span

GEOMETRY = rj.Geometry(frame_rows=2, chunk_frames=2, span_chunks=2)
ROWS = 17
X = np.random.default_rng(0).standard_normal((3, 2, ROWS, 8), np.float32)
SPANS = rj.df_mask([3, 1], 4, [2, 4], 2, geometry=GEOMETRY, capacity=ROWS)
SPANS_DENSE = np.array([[dense_span(h, 4, 5 - h, 2, geometry=GEOMETRY)] for h in (3, 1)])
CAUSAL = np.tri(ROWS, dtype=np.float32)


def with_nnx(attention_fn, x, mask, call=None, **options):
    options = {"decode": False, "deterministic": True, **options}
    layer = nnx.MultiHeadAttention(2, 8, attention_fn=attention_fn, rngs=nnx.Rngs(0), **options)
    return layer(x, mask=mask, **call or {})


def with_linen(attention_fn, x, mask, call=None, **options):
    layer = linen.MultiHeadDotProductAttention(
        2, attention_fn=attention_fn, **{"deterministic": True, **options}
    )
    return layer.init_with_output(jax.random.key(0), x, mask=mask, **call or {})[0]


FLAX_OWN = {with_nnx: nnx.dot_product_attention, with_linen: linen.dot_product_attention}
both_layers = pytest.mark.parametrize("layer", FLAX_OWN)


@pytest.mark.parametrize(
    ("layer", "x", "ours", "theirs", "options"),
    [
        (with_linen, X, SPANS, SPANS_DENSE, {"force_fp32_for_softmax": True, "precision": "highest"}),
        (with_nnx, X[0], SPANS, SPANS_DENSE, {"dropout_rate": 0.1, "num_kv_heads": 1}),
        (with_linen, X[0, 0], CAUSAL, CAUSAL, {"dropout_rate": 0.1}),
        (with_linen, X, SPANS_DENSE, SPANS_DENSE, {}),
        (with_nnx, X[0], None, None, {"call": {"is_causal": True}}),
    ],
    ids=["two batch axes", "shared kv heads", "no batch axis, 0/1 mask", "broadcast array", "is_causal"],
)
def test_a_flax_layer_gives_what_it_gave_with_its_own_attention(layer, x, ours, theirs, options):
    @jax.jit
    def both(x):
        mine = functools.partial(rj.nn.attention_fn, backend="xla", reproducible=True)
        return layer(mine, x, ours, **options), layer(FLAX_OWN[layer], x, theirs, **options)

    with jax.default_matmul_precision("highest"):
        got, want = both(x)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize(("q_rows", "kv_rows"), [(4, 8), (1, 5), (8, 4)])
def test_is_causal_on_other_lengths_is_refused_and_names_a_mask_that_gives_flaxs_result(q_rows, kv_rows):
    q, k = X[0, :, :q_rows, None], X[1, :, :kv_rows, None]
    with pytest.raises(ValueError, match=rf"mask=np.tri\({q_rows}, {kv_rows}\)"):
        rj.nn.attention_fn(q, k, k, is_causal=True)
    if q_rows == 4:
        got = rj.nn.attention_fn(q, k, k, mask=np.tri(q_rows, kv_rows), backend="xla", precision="highest")
        with jax.default_matmul_precision("highest"):
            np.testing.assert_allclose(got, nnx.dot_product_attention(q, k, k, is_causal=True), atol=1e-5)


def test_is_causal_lines_up_the_first_rows_under_a_mask_with_more_real_keys_than_queries():
    mask = rj.run_mask([4], [[True]], kv_lengths=[9], capacity=ROWS, kv_capacity=ROWS)
    v = np.arange(ROWS, dtype=np.float32)[:, None, None]
    out = jax.jit(lambda mask: rj.nn.attention_fn(0 * v, v, v, mask=mask, is_causal=True, backend="xla"))(
        mask
    )
    np.testing.assert_allclose(out[:5, 0, 0], [0, 0.5, 1, 1.5, 0], atol=1e-5)


def test_dtype_is_what_it_computes_in():
    q = jax.ShapeDtypeStruct((4, 2, 64), jnp.float32)
    assert (
        jax.eval_shape(functools.partial(rj.nn.attention_fn, dtype=jnp.bfloat16), q, q, q).dtype
        == jnp.bfloat16
    )


def traced(layer, mask=None, attention_fn=rj.nn.attention_fn, **options):
    return jax.eval_shape(lambda: layer(attention_fn, X[0], mask, **options))


@both_layers
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_rate": 0.1, "deterministic": False}, "dropout"),
        ({"call": {"sow_weights": True}}, "sow_weights"),
        ({"precision": jax.lax.DotAlgorithmPreset.F32_F32_F32}, "dot algorithm"),
        (
            {"attention_fn": functools.partial(rj.nn.attention_fn, backend="prefix"), "mask": CAUSAL},
            "'prefix'",
        ),
    ],
)
def test_an_option_is_refused_rather_than_dropped(layer, options, message):
    with pytest.raises(NotImplementedError, match=message):
        traced(layer, **options)


@pytest.mark.parametrize("name", ["input_positions", "qk_attn_weights_einsum", "attn_weights_value_einsum"])
def test_options_that_only_one_layer_passes_are_refused_too(name):
    with pytest.raises(NotImplementedError, match=name):
        rj.nn.attention_fn(X, X, X, **{name: object()})


@both_layers
def test_a_mask_that_does_not_broadcast_is_named(layer):
    with pytest.raises(ValueError, match=r"mask must broadcast .* got shape \(3, 1, 17, 17\)"):
        traced(layer, np.ones((3, 1, ROWS, ROWS)))


def test_flax_cannot_combine_our_masks_so_they_are_never_lost_there():
    for combine_masks in (nnx.combine_masks, linen.combine_masks):
        np.testing.assert_array_equal(combine_masks(SPANS.to_dense(), SPANS_DENSE), SPANS_DENSE)
        for masks in ((SPANS, SPANS_DENSE), (SPANS_DENSE, SPANS), (SPANS, None)):
            with pytest.raises(AttributeError, match="'PaddedSpanMask' object has no attribute 'ndim'"):
                combine_masks(*masks)


@both_layers
def test_flaxs_precision_reaches_attention(layer):
    mine = functools.partial(rj.nn.attention_fn, backend="xla")
    traced = jax.jit(lambda x: layer(mine, x, None, precision="high")).trace(X[0])
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"precision = \[(\w+)", program)) == {"HIGH"}
