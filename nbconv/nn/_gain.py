"""Where nbconv is worth calling in PyTorch's place.

Each rule gives the least work from which nbconv wins, as a power of two. Below that, its greater fixed cost outweighs
what its kernel saves. `make bench ARGS=converted-modules` times typical modules.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nbconv.nn._outline import Outline

_NEVER = 1000
_FEW_CHANNELS = 8  # Fewer do not fill one of PyTorch's vectors.
_FEW_POSITIONS = 256  # With fewer, packing the weights anew for each call takes too much of its time.


def _suits_vectors(x: Outline) -> bool:
    """Whether PyTorch can take the channels a vector at a time, as they lie."""
    return x.strides[1] == 1 and x.shape[1] >= _FEW_CHANNELS


def _least_for_depthwise(x: Outline, taps: int, is_training: bool) -> int:
    rank = len(x.shape) - 2
    if is_training and (rank != 2 or taps > 9):  # PyTorch has a quick weight gradient only up to 3x3.
        return 22
    if rank == 1:
        return 20 if taps > 7 else _NEVER
    return 21 if x.size >= 1 << 21 and not _suits_vectors(x) else _NEVER


def _is_mostly_border(x: Outline, w: Outline, dilations: Sequence[int]) -> bool:
    """PyTorch skips the taps that lie in the padding, and those are many if a window spans much of the input."""
    axes = zip(w.shape[2:], dilations, x.shape[2:], strict=True)
    return any(5 * (size - 1) * dilation > length for size, dilation, length in axes)


def _least_for_convolution(operator: str, x: Outline, w: Outline, options: dict[str, Any], is_training: bool) -> int:
    """In multiplications."""
    rank, groups, dilations = len(x.shape) - 2, options["groups"], options["dilation"]
    taps, phases = math.prod(w.shape[2:]), math.prod(options["stride"])
    if taps <= phases:  # No windows overlap, as in a 1x1 layer, so both libraries run a plain matrix product.
        return _NEVER
    if x.dtype is torch.float64:  # PyTorch has no tuned kernel, and loops over groups.
        return 20 if groups > 1 else 22
    fewer, more = sorted((w.shape[0] // groups, w.shape[1]))  # of a group's channels and filters
    has_tuned_dilation = max(dilations) == 1 or (rank == 2 and not is_training)
    if operator == "conv" and w.shape[1] == 1 and groups >= _FEW_CHANNELS and has_tuned_dilation:
        return _least_for_depthwise(x, taps, is_training)
    if more < _FEW_CHANNELS:
        return 21
    if fewer < _FEW_CHANNELS:
        is_first_layer = rank == 2 and w.shape[1] == fewer and (x.strides[1] == 1 or phases > 1)
        return _NEVER if is_first_layer and not is_training else 23
    positions = x.shape[0] * math.prod(x.shape[2:]) // (phases if operator == "conv" else 1)
    if positions < _FEW_POSITIONS or (_is_mostly_border(x, w, dilations) and taps * max(dilations) > 3**rank):
        return _NEVER
    if operator == "conv_transpose":
        return 27 if is_training else 24
    if phases > 1:
        return 28 if is_training or rank != 2 else _NEVER
    return 26 if is_training or _suits_vectors(x) else 25


def _least_for_resampling(operator: str, x: Outline, options: dict[str, Any], is_training: bool) -> int:
    """In elements of the input."""
    rank = len(x.shape) - 2
    # PyTorch has vector kernels for channels last, but not for the means of volumes.
    if _suits_vectors(x) and not (operator == "avg_pool" and rank == 3):
        return _NEVER
    if operator == "interpolate" and options["mode"].startswith("nearest"):
        return 17 if rank > 1 and not is_training else _NEVER
    if operator == "interpolate":
        return 17 if rank == 1 else 15
    if operator == "avg_pool":
        overlaps = math.prod(options["kernel_size"]) > 2 * math.prod(options["stride"])
        return 16 if overlaps else 18 if max(options["kernel_size"]) <= 4 else _NEVER
    if operator == "max_pool" and is_training:
        return {1: 17, 2: 19, 3: _NEVER}[rank]
    if operator == "max_pool":
        return _NEVER if rank == 1 else 17  # In 1-D, PyTorch has a quick kernel that finds no indices.
    return 18 if operator == "adaptive_max_pool" and x.strides[-1] == 1 and not is_training else _NEVER


def gains(operator: str, x: Outline, w: Outline | None, options: dict[str, Any]) -> bool:
    is_training = (x if w is None else w).requires_grad and torch.is_grad_enabled()
    if w is None:
        return x.size >= 1 << _least_for_resampling(operator, x, options, is_training)
    multiplications = (
        x.size // max(x.shape[1], 1) * w.size // (math.prod(options["stride"]) if operator == "conv" else 1)
    )
    return multiplications >= 1 << _least_for_convolution(operator, x, w, options, is_training)
