"""Steps over an 8-bit cache or under a budget, with a check of a GPU kernel against the `xla` backend."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import rtcwm_jax as rj
from tests.helpers.attention import random_inputs

# e4m3 rounds a number by 2.7% on average. A kernel rounds the weights so, and the queries by about 1%.
KERNEL_ERROR = 0.04


def relative_error(got, wanted, axis=None):
    got, wanted = (np.asarray(x, np.float64) for x in (got, wanted))
    return np.sqrt(np.square(got - wanted).sum(axis) / np.square(wanted).sum(axis))


@dataclasses.dataclass
class StreamCase:
    """The last `new` frames attend, after the others were pushed. Sample 1, if any, has only two of those."""

    frame_rows: int = 150
    frames: int = 9
    new: int = 2
    window: int = 6
    sink: int = 1
    batch: int = 2
    heads: int = 2
    kv_heads: int = 2
    dtype: type = jnp.bfloat16
    quantize: bool = True
    change: object = lambda q, k, v: (q, k, v)
    options: dict = dataclasses.field(default_factory=dict)

    def arguments(self):
        rows, sizes = self.frame_rows, {"batch": self.batch, "heads": self.heads, "kv_heads": self.kv_heads}
        arrays = random_inputs(self.new * rows, self.frames * rows, **sizes, dim=128, dtype=np.float32)
        q, k, v = (x.astype(self.dtype) for x in self.change(*arrays[:3]))
        ends = (self.frames - self.new - 2) * rows, (self.frames - self.new) * rows
        old, recent, own = zip(np.split(k, ends, 1), np.split(v, ends, 1), strict=True)

        @jax.jit
        def fill(old, recent):
            sizes = {"frame_rows": rows, "window": self.window, "sink": self.sink, "quantize": self.quantize}
            cache = rj.RollingCache.create(self.batch, self.kv_heads, 128, self.dtype, **sizes)
            return cache.push(*old, where=np.arange(self.batch) != 1).push(*recent)

        return fill(old, recent), q, *own

    def step(self, backend):
        return jax.jit(lambda cache, *x: cache.attend(*x, **self.options, backend=backend, return_lse=True))

    def check(self, backend, arguments=None):
        arguments = arguments or self.arguments()
        (out, lse), (wanted, wanted_lse) = (
            jax.device_get(self.step(x)(*arguments)) for x in (backend, "xla")
        )
        np.testing.assert_array_equal(np.isnan(np.float32(out)), np.isnan(np.float32(wanted)))
        out, wanted = (np.nan_to_num(np.float32(x), nan=1) for x in (out, wanted))
        bound = KERNEL_ERROR if self.quantize else 0.005
        assert relative_error(out, wanted, (1, 3)).max() < bound
        assert relative_error(out, wanted, 3).max() < 8 * bound
        np.testing.assert_allclose(lse, wanted_lse, atol=bound * max(1, np.nanstd(wanted_lse) / 4), rtol=0.01)


def _sees(q_frame, k_frame):
    return (k_frame <= q_frame) & ((q_frame + k_frame) % 3 != 1) | (q_frame == k_frame)


def _odd_rows(q, k, v):
    v[0, -400, 0] *= 100
    v[0, -5::-7, 1] /= 1000
    return q, k, v


def _not_finite(q, k, v):
    """Frame 2 of sample 0 is held and no longer seen, and only the last frame sees the last."""
    k[0, 310], v[0, 320], v[1, -1, 0, 3], q[0, 7, 1, 0] = np.nan, np.inf, np.nan, np.nan
    return q, k, v


def _peaked(q, k, v):
    """Each query matches one key, which may come long after the kernel has fixed its maximum."""
    return k[:, -2 * q.shape[1] : -q.shape[1]] * np.linspace(0.3, 3, q.shape[1])[:, None, None], k, v


_OFFSET = 8 * np.random.default_rng(1).standard_normal(128, np.float32)
STREAM_CASES = {
    "8_bit_ragged": StreamCase(),
    "8_bit_few_queries": StreamCase(frame_rows=19, new=1, heads=8, dtype=jnp.float16),
    "8_bit_sees": StreamCase(heads=6, options={"sees": _sees}),
    "8_bit_causal": StreamCase(options={"is_causal": True, "scale": -0.1, "sinks": np.array([0.0, 7.0])}),
    "8_bit_budget": StreamCase(frame_rows=390, heads=4, options={"budget": 0.25}),
    "8_bit_own_v_scales": StreamCase(change=_odd_rows),
    "8_bit_not_finite": StreamCase(change=_not_finite, options={"sees": lambda q, k: (k <= q) & (k != 2)}),
    "8_bit_key_offset": StreamCase(change=lambda q, k, v: (q, k + _OFFSET, v)),
    "8_bit_peaked": StreamCase(change=_peaked),
    "16_bit_budget": StreamCase(frame_rows=390, quantize=False, options={"budget": 0.25, "sees": _sees}),
}
