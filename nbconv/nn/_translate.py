"""PyTorch's modules as calls of nbconv's operators.

A translator gives the call's options, or None if nbconv would not compute just what the module does. It reads the
module on every call, so nothing is ever stale.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nbconv.ops.interpolate import NEAREST_MODES

Options = dict[str, Any] | None

_SMOOTH_MODES = {1: ("linear",), 2: ("bilinear", "bicubic"), 3: ("trilinear",)}


def _each_axis(value: Any, x: torch.Tensor) -> tuple[Any, ...]:
    """PyTorch also takes one entry for all axes."""
    entries = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return entries * (x.dim() - 2) if len(entries) == 1 else entries


def _conv(module: Any, x: torch.Tensor) -> Options:
    if module.padding_mode != "zeros":  # PyTorch then reads only this list, in which the last axis comes first.
        pads = module._reversed_padding_repeated_twice
        padding: Any = tuple([(pads[-2 * axis - 2], pads[-2 * axis - 1]) for axis in range(x.dim() - 2)])
    else:
        padding = module.padding if isinstance(module.padding, str) else _each_axis(module.padding, x)
    return {
        "stride": _each_axis(module.stride, x),
        "padding": padding,
        "dilation": _each_axis(module.dilation, x),
        "groups": module.groups,
        "padding_mode": module.padding_mode,
    }


def _conv_transpose(module: Any, x: torch.Tensor) -> Options:
    return {
        "stride": _each_axis(module.stride, x),
        "padding": _each_axis(module.padding, x),
        "dilation": _each_axis(module.dilation, x),
        "groups": module.groups,
    }


def _window(module: Any, x: torch.Tensor) -> dict[str, Any]:
    return {
        "kernel_size": _each_axis(module.kernel_size, x),
        "stride": _each_axis(module.stride or module.kernel_size, x),
        "padding": _each_axis(module.padding, x),
        "ceil_mode": module.ceil_mode,
    }


def _max_pool(module: Any, x: torch.Tensor) -> Options:
    # A dilated window may hold nothing but padding, which nbconv refuses; and among NaNs, the indices differ.
    return None if module.return_indices or max(_each_axis(module.dilation, x)) > 1 else _window(module, x)


def _avg_pool(module: Any, x: torch.Tensor) -> Options:
    if getattr(module, "divisor_override", None) is not None:
        return None
    return _window(module, x) | {"count_include_pad": module.count_include_pad}


def _adaptive_pool(module: Any, x: torch.Tensor) -> Options:
    sizes = _each_axis(module.output_size, x)
    if getattr(module, "return_indices", False) or len(sizes) != x.dim() - 2 or 0 in sizes:
        return None
    return {"output_size": tuple([x.shape[2 + axis] if size is None else size for axis, size in enumerate(sizes)])}


def _upsample(module: Any, x: torch.Tensor) -> Options:
    lengths, asked = x.shape[2:], _each_axis(module.scale_factor if module.size is None else module.size, x)
    # Unless a factor is whole, PyTorch's coordinates come from it, and not from the two sizes.
    is_whole = all(entry == math.floor(entry) for entry in asked if entry is not None)
    if (module.size is None) == (module.scale_factor is None) or len(asked) != len(lengths) or not is_whole:
        return None
    options = {"scale_factor" if module.size is None else "size": asked, "mode": module.mode}
    if module.mode in _SMOOTH_MODES[len(lengths)]:
        return options | {"align_corners": bool(module.align_corners)}
    return options if module.mode in NEAREST_MODES and module.align_corners is None else None


class Translation(NamedTuple):
    operator: str
    ranks: tuple[int, ...]  # the numbers of spatial axes that the module takes
    options: Callable[[Any, torch.Tensor], Options]


TRANSLATIONS = {
    getattr(torch.nn, f"{family}{rank}d"): Translation(operator, (rank,), options)
    for family, operator, options in (
        ("Conv", "conv", _conv),
        ("ConvTranspose", "conv_transpose", _conv_transpose),
        ("MaxPool", "max_pool", _max_pool),
        ("AvgPool", "avg_pool", _avg_pool),
        ("AdaptiveMaxPool", "adaptive_max_pool", _adaptive_pool),
        ("AdaptiveAvgPool", "adaptive_avg_pool", _adaptive_pool),
    )
    for rank in (1, 2, 3)
} | {
    module: Translation("interpolate", (1, 2, 3), _upsample)
    for module in (torch.nn.Upsample, torch.nn.UpsamplingNearest2d, torch.nn.UpsamplingBilinear2d)
}
