"""Where nbconv is worth calling in PyTorch's place. The rule follows the ratios in docs/performance.md."""

import math
from typing import Any

import torch

from nbconv.nn._outline import Outline

# Below these, a call's fixed cost outweighs what its kernel saves.
_LEAST_MULTIPLICATIONS = 1 << 20
_LEAST_ELEMENTS = 1 << 15
_LEAST_DEPTHWISE_ELEMENTS = 1 << 21
_FEW_CHANNELS = 8


def _gains_on_depthwise(x: Outline, taps: int, is_strided: bool, is_training: bool) -> bool:
    is_strided_last = is_strided and x.strides[1] == 1
    if is_training and taps > 9:  # PyTorch has a quick weight gradient only up to 3x3.
        return not is_strided or x.size >= _LEAST_DEPTHWISE_ELEMENTS // 8
    if x.shape[1] < _FEW_CHANNELS and not is_strided_last:  # PyTorch pads these to a whole vector.
        return True
    return x.size >= _LEAST_DEPTHWISE_ELEMENTS and not is_strided_last


def _is_pytorch_as_fast(x: Outline, w: Outline, taps: int, is_strided: bool) -> bool:
    """Its 2-D float32 kernels are tuned for the layers of picture classifiers."""
    if len(x.shape) != 4 or x.dtype != torch.float32:
        return False
    is_training = w.requires_grad and torch.is_grad_enabled()
    if w.shape[1] == 1 < x.shape[1]:
        return not _gains_on_depthwise(x, taps, is_strided, is_training)
    return is_strided and not is_training


def gains(operator: str, x: Outline, w: Outline | None, options: dict[str, Any]) -> bool:
    if w is not None:
        phases, taps = math.prod(options["stride"]), math.prod(w.shape[2:])
        multiplications = x.size // max(x.shape[1], 1) * w.size
        # Where no windows overlap, as in a 1x1 layer, both libraries run a plain matrix product.
        if operator == "conv_transpose":
            return bool(taps > phases and multiplications >= _LEAST_MULTIPLICATIONS)
        is_worth_a_call = bool(taps > 1 and multiplications >= _LEAST_MULTIPLICATIONS * phases)
        return is_worth_a_call and not _is_pytorch_as_fast(x, w, taps, phases > 1)
    if operator == "adaptive_avg_pool" and math.prod(options["output_size"]) == 1:
        return False  # PyTorch takes a plain mean.
    return x.size >= _LEAST_ELEMENTS
