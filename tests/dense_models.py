"""The real models' attention in dense float64 NumPy, from their descriptions and not from our code."""

import numpy as np


def attend(q, k, v, allowed=True):
    """One sample's [rows, heads, dim]. `allowed` is [q rows, kv rows]."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.where(allowed, np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def rotate(x, positions, pairs, interleaved):
    """[..., rows, heads, dim] at [..., rows, axes], as complex numbers."""
    x, positions, count = np.array(x, np.float64), np.asarray(positions, np.float64), sum(pairs)
    angles = [positions[..., axis, None] * 10_000.0 ** (-np.arange(n) / n) for axis, n in enumerate(pairs)]
    real, imaginary = np.s_[0 : 2 * count : 2], np.s_[1 : 2 * count : 2]
    if not interleaved:
        real, imaginary = np.s_[:count], np.s_[count : 2 * count]
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * np.concatenate(angles, -1))[..., None, :]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def rms_norm(x, gain, epsilon):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * gain


def frames_seen(first, end, window, sink):
    """The frames that the chunk [first, end) sees."""
    return [f for f in range(end) if f >= first or f < sink or f >= end - (window - sink)]


def assert_close(got, wanted, share=1e-5):
    """Within a share of the largest value: the contract's tolerance for float32."""
    np.testing.assert_allclose(got, wanted, rtol=0, atol=share * np.abs(wanted).max(), equal_nan=False)


class Wan:
    """Wan 2.1's self-attention for one sample, with random weights under their torch names."""

    def __init__(self, features, heads, grid, seed=0):
        rng, self.heads, self.grid = np.random.default_rng(seed), heads, grid
        shapes = {f"{name}.weight": (features, features) for name in "qkvo"}
        shapes |= dict.fromkeys(
            ("norm_q.weight", "norm_k.weight", *map("{}.bias".format, "qkvo")), (features,)
        )
        self.weights = {
            name: rng.normal("norm" in name, features**-0.5, shape).astype(np.float32)
            for name, shape in shapes.items()
        }

    def linear(self, name, x):
        return np.float64(x) @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def project(self, x, times):
        """q, k and v of frames at these times."""
        q, k = (rms_norm(self.linear(n, x), self.weights[f"norm_{n}.weight"], 1e-6) for n in "qk")
        q, k, v = (array.reshape(len(x), self.heads, -1) for array in (q, k, self.linear("v", x)))
        positions = [(time, *cell) for time in times for cell in np.ndindex(self.grid)]
        space = q.shape[-1] // 6
        pairs = (q.shape[-1] // 2 - 2 * space, space, space)
        return rotate(q, positions, pairs, True), rotate(k, positions, pairs, True), v

    def __call__(self, x, times, context, context_times, allowed=True):
        """The output for `x`, which attends to `context`."""
        out = attend(self.project(x, times)[0], *self.project(context, context_times)[1:], allowed)
        return self.linear("o", out.reshape(len(x), -1))
