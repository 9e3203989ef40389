"""Decides whether PyTorch or nbconv runs a converted module's call."""

from typing import Any

import torch

from nbconv.nn._gain import gains
from nbconv.nn._memory import gives_channels_last
from nbconv.nn._outline import outline_of
from nbconv.ops.interpolate import NEAREST_MODES

ON_PYTORCH, CHANNELS_FIRST, CHANNELS_LAST = range(3)

# PyTorch finds the nearest element by a float32 product, which is off by one at some other ratios.
_EXACT_NEAREST_FACTORS = (1, 2, 3, 4, 8, 16)


def _is_symbolic(option: Any) -> bool:
    return any(map(_is_symbolic, option)) if isinstance(option, tuple | list) else isinstance(option, torch.SymInt)


def _picks_other_elements(x: torch.Tensor, options: dict[str, Any]) -> bool:
    """Whether PyTorch's nearest mode may copy other elements than nbconv's. Symbolic lengths cannot rule that out."""
    if "scale_factor" in options:
        return any(factor not in _EXACT_NEAREST_FACTORS for factor in options["scale_factor"])
    lengths = tuple(x.shape[2:])
    return _is_symbolic(lengths) or any(
        size not in [length * factor for factor in _EXACT_NEAREST_FACTORS]
        for size, length in zip(options["size"], lengths, strict=True)
    )


def verdict(operator: str, x: torch.Tensor, w: torch.Tensor | None, options: dict[str, Any]) -> int:
    """`ON_PYTORCH`, or the memory format of nbconv's result. It fixes no symbolic size."""
    data, weights = outline_of(x), None if w is None else outline_of(w)
    # nbconv's options are constants, so it would fix any size that one is made from.
    if data is None or (type(x.numel()) is not int and _is_symbolic(list(options.values()))):
        return ON_PYTORCH
    if (w is not None and type(w.numel()) is not int) or not gains(operator, data, weights, options):
        return ON_PYTORCH
    if options.get("mode") in NEAREST_MODES and _picks_other_elements(x, options):
        return ON_PYTORCH
    return CHANNELS_LAST if gives_channels_last(operator, data, weights, options) else CHANNELS_FIRST
