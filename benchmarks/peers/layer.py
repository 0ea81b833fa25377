"""Runs H3's attention layer in torch, with cuBLAS, a compiled norm and rotation, and prefix calls."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Array, Float
from torch import Tensor
from torch.nn.functional import linear

from benchmarks.harness import Program
from benchmarks.peers.torch_programs import TorchProgram, to_torch, trainable

NORM_EPSILON = 1e-5


def _normalise_and_rotate(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    wide = x.float()
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + NORM_EPSILON) * gain
    pairs = cos.shape[-1]
    first, second, rest = wide.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


# Run eagerly, these few lines would make a dozen float32 passes over q and k.
_compiled = torch.compile(_normalise_and_rotate, dynamic=False)


def training_program(
    attend: Callable[..., Tensor],
    x: Float[Array, "1 rows features"],
    weights: Sequence[Array],
    angles: Float[Array, "1 rows pairs"],
    dy: Float[Array, "1 rows features"],
) -> Program:
    """Gives y and the gradients of x and `weights`: qkv, the gains of q and k, and the output projection."""
    theta = to_torch(angles)[:, :, None]
    cos, sin = theta.cos(), theta.sin()

    def layer(x: Tensor, qkv: Tensor, q_gain: Tensor, k_gain: Tensor, projection: Tensor) -> Tensor:
        q, k, v = linear(x, qkv).unflatten(-1, (3, -1, len(q_gain))).unbind(2)
        out = attend(_compiled(q, q_gain, cos, sin), _compiled(k, k_gain, cos, sin), v)
        return linear(out.flatten(2), projection)

    return TorchProgram(layer, trainable([to_torch(array) for array in (x, *weights)]), [to_torch(dy)])
