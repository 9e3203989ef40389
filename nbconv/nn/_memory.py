"""The memory format that PyTorch gives a result. Code that calls `view` on the result depends on it."""

import torch

from nbconv.nn._outline import Outline


def is_channels_last(tensor: Outline) -> bool:
    """PyTorch's test: the strides grow from the channels, through the spatial axes backwards, to the batch."""
    shape, strides = tensor.shape, tensor.strides
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    extent = 0
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < extent:
            return False
        extent = strides[axis] * shape[axis]
    # A sample of one element suits both formats, and then counts as contiguous.
    return strides[0] >= extent != strides[1]


def gives_channels_last(operator: str, x: Outline, w: Outline | None) -> bool:
    if w is None:
        return is_channels_last(x)
    if len(x.shape) == 5 and x.dtype is torch.float64:
        return False
    return is_channels_last(x) or is_channels_last(w)
