"""The real models' attention in dense float64 NumPy, from their descriptions and not from our code."""

import numpy as np

from rtcwm_jax.reference.dense import exact
from rtcwm_jax.reference.tolerance import FLOAT32_TOLERANCE


def attend(q, k, v, allowed=True):
    """Attends within one sample of [rows, heads, dim]. `allowed` is [q rows, kv rows]."""
    return exact(*(np.asarray(x)[None] for x in (q, k, v)), None, allowed)[0][0]


def rotate(x, positions, pairs, interleaved):
    """Applies RoPE to [..., rows, heads, dim] at positions [..., rows, axes], as complex numbers."""
    x, positions, count = np.array(x, np.float64), np.asarray(positions, np.float64), sum(pairs)
    angles = [positions[..., axis, None] * 10_000.0 ** (-np.arange(n) / n) for axis, n in enumerate(pairs)]
    real, imaginary = np.s_[0 : 2 * count : 2], np.s_[1 : 2 * count : 2]
    if not interleaved:
        real, imaginary = np.s_[:count], np.s_[count : 2 * count]
    rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * np.concatenate(angles, -1))[..., None, :]
    x[..., real], x[..., imaginary] = rotated.real, rotated.imag
    return x


def rms_norm(x, gain, epsilon):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * gain


def frames_seen(first, end, window, sink):
    """Returns the frames that the chunk [first, end) sees."""
    return [f for f in range(end) if f >= first or f < sink or f >= end - (window - sink)]


def assert_close(got, wanted, share=FLOAT32_TOLERANCE):
    """Allows an error of `share` times the largest value, by default float32's tolerance."""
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
        """Returns q, k and v of frames at these times."""
        q, k = (rms_norm(self.linear(n, x), self.weights[f"norm_{n}.weight"], 1e-6) for n in "qk")
        q, k, v = (array.reshape(len(x), self.heads, -1) for array in (q, k, self.linear("v", x)))
        positions = [(time, *cell) for time in times for cell in np.ndindex(self.grid)]
        space = q.shape[-1] // 6
        pairs = (q.shape[-1] // 2 - 2 * space, space, space)
        return rotate(q, positions, pairs, True), rotate(k, positions, pairs, True), v

    def __call__(self, x, times, context, context_times, allowed=True):
        """Returns the output for `x`, which attends to `context`."""
        out = attend(self.project(x, times)[0], *self.project(context, context_times)[1:], allowed)
        return self.linear("o", out.reshape(len(x), -1))


def h3_time(frame):
    return 5 / 3 * (17 * (frame // 5) + (0, 1, 5, 9, 13)[frame % 5])


def h3_positions(text_rows, picture, proxy, audio_steps, video, video_frames, proxy_frames=30):
    """Returns the released model's (t, y, x) for the head, proxy, audio and video. Grids may be None."""

    def cells(grid):
        (h, w), root = grid, np.sqrt(np.prod(grid))
        return [(16 + 32 * (i - h / 2) / root, 16 + 32 * (j - w / 2) / root) for i, j in np.ndindex(grid)]

    proxy_start = text_rows + bool(picture)
    video_start = proxy_start + h3_time(proxy_frames)
    sides = cells(video)[0][1], cells(video)[-1][1]
    parts = (
        [(n, 0, 0) for n in range(text_rows)]
        + [(text_rows, *cell) for cell in (cells(picture) if picture else [])],
        [(proxy_start + h3_time(f), *cell) for f in range(proxy_frames) for cell in cells(proxy)],
        [(video_start + a, 0, side) for side in sides for a in range(audio_steps)],
        [(video_start + h3_time(f), *cell) for f in range(video_frames) for cell in cells(video)],
    )
    return [np.reshape(part, (-1, 3)) for part in parts]


class H3:
    """The released model's attention for one sample, with random weights under their torch names."""

    def __init__(self, features, heads, dim, seed=0):
        rng, self.heads, self.pairs = np.random.default_rng(seed), heads, (dim // 8,) * 3
        shapes = {"qkv_proj": (3 * heads * dim, features), "out_proj": (features, heads * dim)}
        self.weights = {
            f"{name}.weight": rng.normal("norm" in name, features**-0.5, shape).astype(np.float32)
            for name, shape in (shapes | {"q_norm": dim, "k_norm": dim}).items()
        }

    def rotate(self, x, positions):
        return rotate(x, positions, self.pairs, False)

    def __call__(self, x, positions, past=(), allowed=True):
        """Returns the output and (k, v) of rows that see all of `past`, and each other where `allowed`."""
        q, k, v = (
            (np.float64(x) @ self.weights["qkv_proj.weight"].T)
            .reshape(len(x), 3, self.heads, -1)
            .swapaxes(0, 1)
        )
        q, k = (
            self.rotate(rms_norm(array, self.weights[f"{name}_norm.weight"], 1e-5), positions)
            for name, array in (("q", q), ("k", k))
        )
        out = attend(q, *map(np.concatenate, zip(*past, (k, v), strict=True)), allowed)
        return out.reshape(len(x), -1) @ self.weights["out_proj.weight"].T, (k, v)
