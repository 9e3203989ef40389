"""ONNX's convolutions, pools and LRN."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

import nbconv
from nbconv.core.program import Array
from nbconv.onnx._table import Flag, translates

_AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_PerAxis: TypeAlias = Sequence[int] | None


def _shared(total: int, auto_pad: _AutoPad) -> tuple[int, int]:
    """Padding before and after. An odd unit goes before, except under SAME_UPPER."""
    half = int(total / 2)
    return (half, total - half) if auto_pad == "SAME_UPPER" or total < 0 else (total - half, half)


def _window(
    x: Array, kernel: Sequence[int], auto_pad: _AutoPad, dilations: _PerAxis, pads: _PerAxis, strides: _PerAxis
) -> dict[str, Any]:
    """As the options of our operators."""
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise ValueError(f"its kernel, strides, dilations and pads do not all suit an input of shape {x.shape}")
    if auto_pad != "NOTSET" and any(pads):
        raise ValueError(f"it has both pads and auto_pad={auto_pad!r}")
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
        overhangs = (dilation * (size - 1) - (length - 1) % stride for length, size, stride, dilation in axes)
        padding = [_shared(max(overhang, 0), auto_pad) for overhang in overhangs]
    return {"stride": strides, "dilation": dilations, "padding": padding}


def _kernel(w: Array, kernel_shape: _PerAxis) -> Any:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"its kernel_shape is {kernel_shape}, but its weights have shape {w.shape}")
    return w.shape[2:]


@translates("Conv")
def conv(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: _PerAxis = None,
    group: int = 1,
    kernel_shape: _PerAxis = None,
    pads: _PerAxis = None,
    strides: _PerAxis = None,
) -> Array:
    return nbconv.conv(
        x, w, bias, groups=group, **_window(x, _kernel(w, kernel_shape), auto_pad, dilations, pads, strides)
    )


@translates("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: _PerAxis = None,
    group: int = 1,
    kernel_shape: _PerAxis = None,
    output_padding: _PerAxis = None,
    output_shape: _PerAxis = None,
    pads: _PerAxis = None,
    strides: _PerAxis = None,
) -> Array:
    kernel, lengths = _kernel(w, kernel_shape), x.shape[2:]
    window = _window(x, kernel, auto_pad, dilations, pads, strides)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [length * stride for length, stride in zip(lengths, window["stride"], strict=True)]
    padding, extensions = [], []
    for axis, extra in enumerate(output_padding or [0] * len(kernel)):
        before, after = window["padding"][axis]
        if output_shape:
            whole = window["stride"][axis] * (lengths[axis] - 1) + window["dilation"][axis] * (kernel[axis] - 1) + 1
            before, after = _shared(whole + extra - output_shape[axis - len(kernel)], auto_pad)
        if before < 0:
            raise ValueError(f"its output of size {output_shape} would begin before its first window")
        padding.append((before, max(after - extra, 0)))
        extensions.append(max(extra - after, 0))
    window["padding"] = padding
    return nbconv.conv_transpose(x, w, bias, groups=group, output_padding=extensions, **window)


def _in_column_order(indices: Array, lengths: Sequence[int]) -> Array:
    places = (indices // math.prod(lengths[axis + 1 :]) % length for axis, length in enumerate(lengths))
    return sum(place * math.prod(lengths[:axis]) for axis, place in enumerate(places))


@translates("MaxPool", most_outputs=2)
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: _PerAxis = None,
    pads: _PerAxis = None,
    storage_order: Flag = 0,
    strides: _PerAxis = None,
    output_count: int,
) -> Array:
    window = _window(x, kernel_shape, auto_pad, dilations, pads, strides)
    window["ceil_mode"] = bool(ceil_mode)
    if output_count == 1:
        return nbconv.max_pool(x, kernel_shape, **window)
    y, indices = nbconv.max_pool(x, kernel_shape, return_indices=True, **window)
    # ONNX's indices count through the whole array, and ours through one channel.
    channels = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(kernel_shape))
    return y, (_in_column_order(indices, x.shape[2:]) if storage_order else indices) + channels * math.prod(x.shape[2:])


def _disputed_divisor(attributes: dict[str, Any]) -> str | None:
    """ONNX's own test of this counts a window's overhang, and ONNX Runtime does not."""
    is_dilated = np.any(np.not_equal(attributes.get("dilations", 1), 1))
    is_disputed = is_dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad")
    return "dilations, ceil_mode and count_include_pad together" if is_disputed else None


@translates("AveragePool", refusal=_disputed_divisor)
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: _PerAxis = None,
    pads: _PerAxis = None,
    strides: _PerAxis = None,
) -> Array:
    window = _window(x, kernel_shape, auto_pad, dilations, pads, strides)
    return nbconv.avg_pool(
        x, kernel_shape, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad), **window
    )


@translates("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return np.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@translates("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return np.max(x, tuple(range(2, x.ndim)), keepdims=True)


@translates("LRN")
def lrn(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    """ONNX's window of even size leans the other way than ours."""
    channels = slice(None, None, 1 if size % 2 else -1)
    return nbconv.lrn(x[:, channels], size, alpha=alpha, beta=beta, k=bias)[:, channels]
