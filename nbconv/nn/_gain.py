"""Where nbconv is worth calling in PyTorch's place. The rule follows the ratios in docs/performance.md."""

import math
from typing import Any

import torch

# Below these, a call's fixed cost outweighs what its kernel saves.
_LEAST_MULTIPLICATIONS = 1 << 20
_LEAST_ELEMENTS = 1 << 15
_LEAST_DEPTHWISE_ELEMENTS = 1 << 21


def _is_pytorch_as_fast(x: torch.Tensor, w: torch.Tensor, taps: int, is_strided: bool) -> bool:
    """Its 2-D float32 kernels are tuned for the layers of picture classifiers."""
    if x.ndim != 4 or x.dtype != torch.float32:
        return False
    if w.shape[1] == 1 < x.shape[1]:  # depthwise
        return bool(taps <= 9 and (x.numel() < _LEAST_DEPTHWISE_ELEMENTS or (is_strided and not x.is_contiguous())))
    return is_strided and not (w.requires_grad and torch.is_grad_enabled())


def gains(operator: str, x: torch.Tensor, arguments: dict[str, Any]) -> bool:
    if operator in ("conv", "conv_transpose"):
        w, phases = arguments["w"], math.prod(arguments["stride"])
        taps, multiplications = math.prod(w.shape[2:]), x.numel() // max(x.shape[1], 1) * w.numel()
        # Where no windows overlap, as in a 1x1 layer, both libraries run a plain matrix product.
        if operator == "conv_transpose":
            return bool(taps > phases and multiplications >= _LEAST_MULTIPLICATIONS)
        is_worth_a_call = bool(taps > 1 and multiplications >= _LEAST_MULTIPLICATIONS * phases)
        return is_worth_a_call and not _is_pytorch_as_fast(x, w, taps, phases > 1)
    if operator == "adaptive_avg_pool" and math.prod(arguments["output_size"]) == 1:
        return False  # PyTorch takes a plain mean.
    return bool(x.numel() >= _LEAST_ELEMENTS)
