"""Runs one streaming step of Wan's attention layer in eager torch, and stores its new keys."""

from collections.abc import Callable, Mapping, Sequence

import torch
from jaxtyping import Array, Complex, Float
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from benchmarks.harness import Program
from benchmarks.peers.torch_programs import DEVICE, TorchProgram, to_torch

NORM_EPSILON = 1e-6


def _rope_table(frames: range, grid: Sequence[int], dim: int) -> Complex[Tensor, "rows 1 pairs"]:
    places = torch.cartesian_prod(*(torch.tensor(axis) for axis in (frames, *map(range, grid)))).double()
    pairs = (dim // 2 - 2 * (dim // 6), dim // 6, dim // 6)
    angles = [places[:, [axis]] * 1e4 ** -(torch.arange(n).double() / n) for axis, n in enumerate(pairs)]
    return torch.exp(1j * torch.cat(angles, 1))[:, None].to(DEVICE)


def step_program(
    attend: Callable[..., Tensor],
    x: Float[Array, "1 rows width"],
    weights: Mapping[str, Array],
    history: Sequence[Float[Array, "1 window_rows heads dim"]],
    first_frame: int,
    grid: Sequence[int],
    *,
    lean: bool,
) -> Program:
    """Self-Forcing normalises in float32, rotates in float64 and moves its whole cache up at each step.

    `lean` has torch's fused norm, rotates in float32 and overwrites the oldest frames. Both get their
    rotation's table ready-made.
    """
    named = {name: to_torch(array) for name, array in weights.items()}
    past = [to_torch(array) for array in history]
    windows = [each.clone() for each in past]
    rows, (heads, dim) = x.shape[1], history[0].shape[2:]
    rope = _rope_table(range(first_frame, first_frame + rows // (grid[0] * grid[1])), grid, dim)
    rope = rope.to(torch.complex64 if lean else torch.complex128)

    def project(name: str, x: Tensor) -> Tensor:
        return linear(x, named[f"{name}.weight"], named[f"{name}.bias"])

    def normalise_and_rotate(x: Tensor, gain: Tensor) -> Tensor:
        if lean:
            x = rms_norm(x, gain.shape, gain, NORM_EPSILON)
        else:
            wide = x.float()
            x = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + NORM_EPSILON)).to(x.dtype) * gain
        numbers = torch.view_as_complex(x.to(rope.real.dtype).view(1, rows, heads, -1, 2))
        return torch.view_as_real(numbers * rope).flatten(3).to(x.dtype)

    def step(x: Tensor) -> Tensor:
        q, k = (normalise_and_rotate(project(name, x), named[f"norm_{name}.weight"]) for name in "qk")
        for window, old, new in zip(windows, past, (k, project("v", x).view(k.shape)), strict=True):
            if lean:
                window[:, :rows] = new
            else:
                # Read from `old`, so that every call does the same step.
                window[:, :-rows] = old[:, rows:].clone()
                window[:, -rows:] = new
        return project("o", attend(q, *windows).flatten(2))

    return TorchProgram(step, [to_torch(x)])
