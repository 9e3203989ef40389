"""The memory format that PyTorch gives a result. Code that calls `view` on the result depends on it."""

from operator import ge
from typing import Any

import torch

from nbconv.nn._outline import Outline

_MOST_WITHOUT_ONEDNN = 20480  # PyTorch's limit on the product of an input's first four sizes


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


def _as_picture(signal: Outline) -> Outline:
    """PyTorch runs a 1-D layer as a 2-D one, on a picture of one row."""
    (*outer, length), (*outer_strides, step) = signal.shape, signal.strides
    return signal._replace(shape=(*outer, 1, length), strides=(*outer_strides, length * step, step))


def _runs_on_onednn(x: Outline, w: Outline, options: dict[str, Any]) -> bool:
    """For a 3-D convolution. PyTorch's other kernels for those make only contiguous results."""
    if x.dtype is not torch.float32 or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    strides, dilations, (batch, channels, *lengths) = options["stride"], options["dilation"], x.shape
    if any(map(ge, options.get("output_padding", ()), strides)):
        return False
    # Padding that PyTorch adds by a copy counts towards the size.
    if options.get("padding_mode", "zeros") != "zeros":
        lengths = [length + sum(pad) for length, pad in zip(lengths, options["padding"], strict=True)]
    elif options["padding"] == "same":
        lengths = [length + (k - 1) * d % 2 for length, k, d in zip(lengths, w.shape[2:], dilations, strict=True)]
    is_plain_product = max(*strides, *dilations, *w.shape[-2:], torch.get_num_threads()) == 1 and batch < 16
    is_large = batch > 1 or min(w.shape[-2:]) > 3 or channels * lengths[0] * lengths[1] > _MOST_WITHOUT_ONEDNN
    return not is_plain_product and bool(is_large or options["groups"] > 1)


def _convolves_to_channels_last(x: Outline, w: Outline, options: dict[str, Any]) -> bool:
    if len(x.shape) == 3:  # The input is made contiguous first.
        return is_channels_last(_as_picture(w))
    is_copied = options.get("padding_mode") == "circular"
    if not (is_channels_last(w) or (is_channels_last(x) and not is_copied)):
        return False
    return len(x.shape) == 4 or _runs_on_onednn(x, w, options)


def gives_channels_last(operator: str, x: Outline, w: Outline | None, options: dict[str, Any]) -> bool:
    """Whether PyTorch's result on the CPU has its channels last. Otherwise it is contiguous."""
    if w is not None:
        return _convolves_to_channels_last(x, w, options)
    if len(x.shape) == 3:
        has_own_kernel = operator == "max_pool" and not (x.requires_grad and torch.is_grad_enabled())
        return operator != "interpolate" and not has_own_kernel and is_channels_last(_as_picture(x))
    return is_channels_last(x) and (len(x.shape) == 4 or operator in ("max_pool", "interpolate"))
