"""Draws inputs and weights that are exact in bfloat16, which halves the fixtures."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def normal(*shape: int, deviation: float = 1.0) -> Tensor:
    return (torch.randn(shape) * deviation).bfloat16()


def random_weights(shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Draws every parameter, as a model's own zeros and ones would hide a misplaced gate or gain."""

    def draw(name: str, shape: Sequence[int]) -> Tensor:
        if name.endswith("weight") and len(shape) > 1:
            return normal(*shape, deviation=math.prod(shape[1:]) ** -0.5)
        return normal(*shape, deviation=0.3) + name.endswith("weight")

    return {name: draw(name, shape) for name, shape in shapes.items()}


def shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, Sequence[int]]:
    return {name: tensor.shape for name, tensor in tensors.items()}
