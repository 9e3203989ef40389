"""Where nbconv is worth calling in PyTorch's place. The rule follows the ratios in docs/performance.md."""

import math
from typing import Any

import torch

# Below these, a call's fixed cost outweighs what its kernel saves.
_LEAST_MULTIPLICATIONS = 1 << 20
_LEAST_ELEMENTS = 1 << 15


def gains(operator: str, x: torch.Tensor, arguments: dict[str, Any]) -> bool:
    if operator in ("conv", "conv_transpose"):
        w, phases = arguments["w"], math.prod(arguments["stride"])
        taps, multiplications = math.prod(w.shape[2:]), x.numel() // max(x.shape[1], 1) * w.numel()
        # Where no windows overlap, as in a 1x1 layer, both libraries run a plain matrix product.
        if operator == "conv_transpose":
            return bool(taps > phases and multiplications >= _LEAST_MULTIPLICATIONS)
        return bool(taps > 1 and multiplications >= _LEAST_MULTIPLICATIONS * phases)
    if operator == "adaptive_avg_pool" and math.prod(arguments["output_size"]) == 1:
        return False  # PyTorch takes a plain mean.
    return bool(x.numel() >= _LEAST_ELEMENTS)
