"""Forward mode and second derivatives, against differences of the float64 reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import rtcwm_jax as rj
from rtcwm_jax.backends import registry
from rtcwm_jax.backends.interface import Backend
from rtcwm_jax.backends.xla import XLA
from rtcwm_jax.reference.dense import exact
from rtcwm_jax.reference.tolerance import FLOAT32_TOLERANCE
from tests.helpers.attention import TOY, dense_span, random_inputs

MASK = rj.df_mask([3, 20], 12, 0, 1, geometry=TOY, capacity=90)
ALLOWED = np.stack([dense_span(head, 12, 0, 1, capacity=90) for head in (3, 20)])[:, None]
SIZES = {"batch": 2, "kv_heads": 1, "dim": 8}
*POINT, DOUT = random_inputs(90, dtype=np.float32, **SIZES)
DIRECTION = random_inputs(90, dtype=np.float32, seed=1, **SIZES)[:3]
POINT = tuple(POINT)


def slopes(point=POINT, direction=DIRECTION, dout=DOUT, allowed=ALLOWED, scale=8**-0.5, dscale=0.0):
    """Returns the derivatives of (out, dq, dk, dv, lse) along `direction`."""

    def at(step):
        moved = (x.astype(float) + step * dx.astype(float) for x, dx in zip(point, direction, strict=True))
        return [np.nan_to_num(x) for x in exact(*moved, dout, allowed, scale + step * dscale)]

    return [(above - below) / 2e-6 for above, below in zip(at(1e-6), at(-1e-6), strict=True)]


def assert_close(got, wanted, share=FLOAT32_TOLERANCE):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(np.asarray(x, float), y, rtol=0, atol=share * np.abs(y).max())


def test_jvp_has_tangents_for_the_arrays_and_the_scale(table_backend):
    point, direction = ([x.astype(jnp.bfloat16) for x in arrays] for arrays in (POINT, DIRECTION))
    real = ALLOWED.any(2).mT[..., None]
    spoilt = [[np.where(real, x, np.nan).astype(x.dtype) for x in arrays] for arrays in (point, direction)]

    def attend(arrays, scale):
        return rj.attention(*arrays, MASK, scale=scale, return_lse=True, backend=table_backend)

    (out, _), tangents = jax.jit(functools.partial(jax.jvp, attend))((spoilt[0], -0.25), (spoilt[1], 0.5))
    assert_close(out, exact(*point, DOUT, ALLOWED, -0.25)[0], 2**-7)
    assert_close(tangents, slopes(point, direction, scale=-0.25, dscale=0.5)[::4], 2**-6)
    assert not any(np.asarray(x)[~real[..., 0, 0]].any() for x in tangents)


@pytest.mark.slow
def test_prefix_has_forward_mode_beside_its_own_gradient():
    def loss(arrays, direction):
        out, tangent = jax.jvp(
            functools.partial(rj.attention, mask=MASK, backend="prefix"), arrays, direction
        )
        return (out * lax.stop_gradient(tangent)).sum()

    assert_close(jax.jit(jax.grad(loss))(POINT, DIRECTION), exact(*POINT, slopes()[0], ALLOWED)[1:4])


class Fused(Backend):
    """A backend that has a tangent pass, and whose passes can be found in a program."""

    name, has_tangent = "fused", True
    forward = staticmethod(jax.named_scope("own_forward")(XLA.forward))
    backward = staticmethod(jax.named_scope("own_backward")(XLA.backward))
    tangent = staticmethod(jax.named_scope("own_tangent")(XLA.tangent))


@pytest.fixture
def fused(monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, "fused", Fused())
    with jax.default_device(jax.devices("cpu")[0]):  # On a CPU the loops stay as they are written.
        yield functools.partial(rj.attention, mask=MASK, backend="fused")


def run_and_list_passes(function, *arguments):
    """Returns the result, and each pass that the compiled program runs. A pass is one loop around others."""
    compiled = jax.jit(function).lower(*arguments).compile()
    names = (
        line.split('op_name="')[1].split('"')[0]
        for line in compiled.as_text().splitlines()
        if " while(" in line
    )
    passes = [name.split("own_")[-1].split("/") for name in names if "own_" in name]
    return compiled(*arguments), sorted(parts[0] for parts in passes if parts.count("while") == 1)


def test_jvp_alone_runs_only_the_tangent_pass(fused):
    results, passes = run_and_list_passes(functools.partial(jax.jvp, fused), POINT, DIRECTION)
    assert passes == ["tangent"]
    assert_close(results, (exact(*POINT, DOUT, ALLOWED)[0], slopes()[0]))


def test_jacfwd_maps_the_tangents_alone(fused):
    def attend(weights):
        return fused(*(x + weights[i] * dx for i, (x, dx) in enumerate(zip(POINT, DIRECTION, strict=True))))

    assert_close(jax.jit(jax.jacfwd(attend))(jnp.zeros(3)).sum(-1), slopes()[0])


def in_scan(function):
    return lambda q, k, v: lax.scan(lambda q, _: (function(q, k, v), None), q, length=1)[0]


SAVED = jax.checkpoint_policies.save_only_these_names("rtcwm_attention")


@pytest.mark.parametrize(
    ("wrap", "forwards"),
    [
        (lambda function: function, 1),
        pytest.param(jax.checkpoint, 2, marks=pytest.mark.slow),
        pytest.param(
            lambda function: in_scan(jax.checkpoint(function, policy=SAVED)), 1, marks=pytest.mark.slow
        ),
    ],
    ids=["plain", "checkpoint", "scan"],
)
def test_grad_of_a_loss_that_holds_a_stopped_jvp(fused, wrap, forwards):
    def loss(arrays, direction):
        out, tangent = jax.jvp(wrap(fused), arrays, direction)
        return (out * lax.stop_gradient(tangent)).sum()

    (_, gradients), passes = run_and_list_passes(jax.value_and_grad(loss), POINT, DIRECTION)
    assert passes == ["backward", *["forward"] * forwards, "tangent"]
    assert_close(gradients, exact(*POINT, slopes()[0], ALLOWED)[1:4])


@pytest.mark.slow
def test_an_accelerator_warns_only_of_derivatives_that_it_hands_to_xla(recwarn):
    def warned_of(function):
        recwarn.clear()
        jax.jit(function).trace(POINT[0]).lower(lowering_platforms=("tpu",))
        return {str(x.message).split(" for ")[1].split(",")[0] for x in recwarn if "'xla'" in str(x.message)}

    def loss(q):
        return rj.attention(q, q, q).sum()

    def distilled(q):
        value, slope = jax.jvp(loss, (q,), (q,))
        return value * lax.stop_gradient(slope)

    assert warned_of(jax.grad(distilled)) == {"forward mode"}
    assert warned_of(jax.grad(lambda q: jax.grad(loss)(q).sum())) == {"second derivatives"}


def test_the_saved_name_spares_the_attention(fused):
    def loss(arrays):
        return (jax.checkpoint(fused, policy=SAVED)(*arrays) * DOUT).sum()

    assert run_and_list_passes(jax.value_and_grad(loss), POINT)[1] == ["backward", "forward"]


def dot(left, right):
    return sum((x * y).sum() for x, y in zip(left, right, strict=True))


HESSIAN_PRODUCTS = {
    "jvp of grad": lambda f, x, t: jax.jvp(jax.grad(f), (x,), (t,))[1],
    "grad of grad": lambda f, x, t: jax.grad(lambda x: dot(jax.grad(f)(x), t))(x),
    "grad of jvp": lambda f, x, t: jax.grad(lambda x: jax.jvp(f, (x,), (t,))[1])(x),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("grad of grad", "auto"),
        pytest.param("jvp of grad", "splash", marks=pytest.mark.slow),
        pytest.param("grad of grad", "prefix", marks=pytest.mark.slow),
        pytest.param("grad of jvp", "fused", marks=pytest.mark.slow),
    ],
)
def test_hessian_vector_products(name, backend, fused):
    def loss(arrays):
        return jnp.square(rj.attention(*arrays, MASK, backend=backend)).sum() / 2

    # The loss's cotangent is the output, which moves too.
    at_rest, moving = slopes(dout=exact(*POINT, DOUT, ALLOWED)[0]), exact(*POINT, slopes()[0], ALLOWED)
    got = jax.jit(functools.partial(HESSIAN_PRODUCTS[name], loss))(POINT, DIRECTION)
    assert_close(got, [at_rest[i] + moving[i] for i in (1, 2, 3)], 3e-5)


def test_attention_is_transposed_in_v_alone():
    q, k, v = POINT

    def transposed(function, x):
        return jax.jit(lambda dout: jax.linear_transpose(function, x)(dout))(DOUT)

    assert_close(transposed(lambda v: rj.attention(q, k, v, MASK), v), exact(*POINT, DOUT, ALLOWED)[3:4])
    with pytest.raises(TypeError, match="linear only in v"):
        transposed(lambda k: rj.attention(q, k, v), k)
