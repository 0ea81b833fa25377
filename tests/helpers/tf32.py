"""The accuracy bound for float32 at JAX's default precision, and a stand-in for the GPU kernels on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.operands import Gradients, Outputs, Residuals, lse_and_delta, split_rows, zero_padding
from rtcwm_jax.backends.mosaic_gpu import MosaicGpu
from rtcwm_jax.masks.base import layout_of
from rtcwm_jax.reference.dense import NAMES, exact
from rtcwm_jax.reference.tolerance import baseline, max_error, tolerance


def _tf32_matmul(subscripts, left, right):
    """Multiplies as a GPU does at the default precision, in both passes."""
    rounded = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=10)
    # The derivative of `reduce_precision` rounds too, so the last term rounds the cotangent and adds zero.
    left, right = (x + lax.stop_gradient(rounded(x) - x) for x in (left, right))
    product = jnp.einsum(subscripts, left, right)
    return lax.stop_gradient(product) + rounded(product - lax.stop_gradient(product))


def tf32_baseline(q, k, v, allowed, scale=None, soft_cap=None, simulated=False):
    """Runs `jax.nn` at the default precision, or on a CPU or if `simulated` repeats a GPU's arithmetic."""
    if jax.default_backend() != "cpu" and not simulated:
        with jax.default_matmul_precision("default"):
            return baseline(q, k, v, allowed, scale, soft_cap=soft_cap)
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = _tf32_matmul("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores
    return _tf32_matmul("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=allowed), v)


@functools.partial(jax.jit, static_argnames=("soft_cap", "simulated"))
def _baseline_passes(q, k, v, dout, allowed, scale, soft_cap, simulated):
    out, pull_back = jax.vjp(lambda *qkv: tf32_baseline(*qkv, allowed, scale, soft_cap, simulated), q, k, v)
    return out, *pull_back(dout)


def assert_within_bound(name, got, want, usual):
    """Allows twice the error of `usual`, plus one ulp of the matmuls' format, which has float16's bits."""
    narrow = jnp.bfloat16 if jax.default_backend() == "tpu" else jnp.float16
    error, bound = max_error(got, want), tolerance(narrow, np.abs(want).max(), max_error(usual, want))
    assert error <= bound < np.inf, f"{name} is off by {error:.3g}; the contract allows {bound:.3g}"


def assert_as_accurate_as_tf32(
    results, q, k, v, dout, allowed=True, scale=None, soft_cap=None, simulated=False
):
    wanted = exact(q, k, v, dout, allowed, scale, soft_cap=soft_cap)
    pairs = np.broadcast_to(allowed, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    usual = _baseline_passes(q, k, v, dout, pairs, scale, soft_cap, simulated)
    for name, got, want, plain in zip(NAMES, results, wanted, usual, strict=False):
        assert (got.shape, got.dtype) == (want.shape, np.float32), name
        assert_within_bound(name, got, want, plain)


def _rounded(x):
    return lax.optimization_barrier(x.astype(jnp.float16)).astype(jnp.float32)


class DenseKernels(MosaicGpu):
    """Dense attention that rounds to float16 wherever the GPU kernels do, and compiles in a moment."""

    name, has_tangent = "dense", True

    def refusal(self, call):
        return None

    def platform_refusal(self, platform):
        return None

    def adapt(self, call):
        return call

    def _widened(self, call, q, k, v):
        operands, group = call.operands(), q.shape[2] // k[0].shape[2]
        assert q.dtype == jnp.float16
        k, v = (
            jnp.concatenate(list(map(zero_padding, x, operands.kv_rows)), 1).repeat(group, 2) for x in (k, v)
        )
        return [x.astype(jnp.float32).swapaxes(1, 2) for x in (zero_padding(q, operands.q_rows), k, v)]

    def _scores(self, call, q, k):
        """Returns the masked logits, and their derivative in q . k."""
        allowed = [layout_of(mask).allowed(*map(np.arange, mask.shape[2:])) for _, _, mask in call.segments]
        if call.options.is_causal:
            rows, keys = allowed[-1].shape[2:]
            allowed[-1] = allowed[-1] & np.tri(rows, keys, keys - rows, bool)[None, None]
        allowed = jnp.concatenate([jnp.broadcast_to(x, (*q.shape[:3], x.shape[3])) for x in allowed], 3)
        slope = call.scale[:, None, None, None]
        scores = q @ k.mT * slope
        if cap := call.options.soft_cap:
            scores, slope = cap * jnp.tanh(scores / cap), slope * (1 - jnp.tanh(scores / cap) ** 2)
        return jnp.where(allowed, scores, -jnp.inf), slope / call.scale[:, None, None, None]

    def _softmax(self, scores):
        """Returns P with a largest entry of 1, 1 / its sum, and the LSE."""
        top = jnp.maximum(scores.max(3, keepdims=True), -1e30)
        total = (p := jnp.exp(scores - top)).sum(3, keepdims=True)
        return p, 1 / jnp.where(total == 0, 1, total), (top + jnp.log(total))[..., 0].mT

    def forward(self, call):
        q, k, v = self._widened(call, *call.arrays())
        p, inverse, lse = self._softmax(self._scores(call, q, k)[0])
        out = (_rounded(p) @ v * inverse).swapaxes(1, 2)
        error = (out - _rounded(out)).astype(jnp.float16) if call.options.keeps_rounding_error else None
        return Residuals(_rounded(out).astype(jnp.float16), lse, error)

    def backward(self, call, residuals, cotangents):
        q, k, v = self._widened(call, *call.arrays())
        dout = zero_padding(cotangents.out, call.operands().q_rows).astype(jnp.float32).swapaxes(1, 2)
        lse, delta = (x.mT[..., None] for x in lse_and_delta(residuals, cotangents))
        scores, slope = self._scores(call, q, k)
        p, scale, keys = jnp.exp(scores - lse), call.scale[:, None, None, None], call.arrays().dk
        ds = _rounded(p * (dout @ v.mT - delta) * slope)
        dk, dv = (
            _rounded(x.reshape(len(x), keys[0].shape[2], -1, *x.shape[2:]).sum(2).swapaxes(1, 2))
            for x in (ds.mT @ q * scale, _rounded(p).mT @ dout)
        )
        dq = _rounded(ds @ k * scale).swapaxes(1, 2).astype(jnp.float16)
        return Gradients(dq, split_rows(dk, keys, 1), split_rows(dv, keys, 1))

    def tangent(self, call, tangents):
        (q, k, v), (dq, dk, dv) = (self._widened(call, *x) for x in (call.arrays(), tangents))
        scores, slope = self._scores(call, q, k)
        p, inverse, lse = self._softmax(scores)
        p_ds = _rounded(p * (dq @ k.mT + q @ dk.mT) * call.scale[:, None, None, None] * slope)
        out, dlse = _rounded(p) @ v * inverse, p_ds.sum(3, keepdims=True) * inverse
        dout = (p_ds @ v + _rounded(p) @ dv) * inverse - dlse * out
        out, dout = (_rounded(x).swapaxes(1, 2).astype(jnp.float16) for x in (out, dout))
        return Outputs(out, lse), Outputs(dout, dlse[..., 0].mT)
