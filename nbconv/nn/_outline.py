"""What the rules for converted modules know of a tensor."""

import math
from typing import Any, NamedTuple

import torch

from nbconv.core.shapes import Shape
from nbconv.dispatch.torch_internals import example_of


class Outline(NamedTuple):
    """Sizes are plain numbers, so that comparing them puts no condition on a compiled or exported graph."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    requires_grad: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def outline_of(tensor: torch.Tensor) -> Outline | None:
    """A symbolic size counts as the one that was traced. None if there is no such size, as after `nonzero`."""
    shape: Any = tensor.shape
    strides: Any = tensor.stride()
    if type(tensor.numel()) is not int or type(sum(strides)) is not int:
        shape, strides = tuple(map(example_of, shape)), tuple(map(example_of, strides))
        if None in shape or None in strides:
            return None
    return Outline(shape, strides, tensor.dtype, tensor.requires_grad)
