"""Chainer's N-dimensional unpooling and average pooling, and its size rules."""

from typing import Any

import nbconv
from nbconv.compat._shapes import shape_of
from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis, layout_named, per_axis, sizes_argument

__all__ = [
    "average_pooling_nd",
    "average_pooling_nd_backward",
    "get_conv_outsize",
    "get_deconv_outsize",
    "unpooling_1d",
    "unpooling_2d",
    "unpooling_3d",
    "unpooling_nd",
    "unpooling_nd_backward",
]


def get_conv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """The number of windows. `cover_all` adds one if elements would otherwise be left out."""
    return (size + 2 * p - (d * (k - 1) + 1) + (s - 1 if cover_all else 0)) // s + 1


def get_deconv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """The least length that `get_conv_outsize` maps to `size`."""
    return s * (size - 1) + d * (k - 1) + 1 - 2 * p - (s - 1 if cover_all else 0)


def _window(x: Array, ksize: Any, stride: Any, pad: Any) -> dict[str, Any]:
    rank = layout_named("channels_first").rank_of("x", shape_of(x))
    return {
        "kernel_size": per_axis("ksize", ksize, rank),
        "stride": per_axis("stride", ksize if stride is None else stride, rank),
        "padding": per_axis("pad", pad, rank, least=0),
    }


def _unpooling(x: Array, ksize: Any, stride: Any, pad: Any, outsize: Any, cover_all: bool) -> dict[str, Any]:
    window, lengths = _window(x, ksize, stride, pad), shape_of(x)[2:]
    covering = [cover_all] * len(lengths)
    if outsize is None:
        outsize = list(map(get_deconv_outsize, lengths, *window.values(), covering))
    outsize = sizes_argument("outsize", outsize, len(lengths))
    pooled = tuple(map(get_conv_outsize, outsize, *window.values(), covering))
    if pooled != lengths:
        raise ValueError(f"outsize {outsize} would pool to {pooled}, but x has size {lengths}")
    return window | {"output_size": outsize}


def unpooling_nd(
    x: Array,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: PerAxis | None = None,
    cover_all: bool = True,
) -> Array:
    """Add each element to every position of its window. By default, unpooling by 2 gives `2L - 1`."""
    return nbconv.unpool(x, **_unpooling(x, ksize, stride, pad, outsize, cover_all))


def unpooling_nd_backward(
    dy: Array,
    x: Array,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: PerAxis | None = None,
    cover_all: bool = True,
) -> Array:
    """The gradient of `unpooling_nd`. `x` may be a shape tuple."""
    return nbconv.unpool_backward(dy, x, **_unpooling(x, ksize, stride, pad, outsize, cover_all))


def unpooling_1d(
    x: Array,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: PerAxis | None = None,
    cover_all: bool = True,
) -> Array:
    """`unpooling_nd` on exactly one spatial axis."""
    return nbconv.unpool(x, layout="NCW", **_unpooling(x, ksize, stride, pad, outsize, cover_all))


def unpooling_2d(
    x: Array,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: PerAxis | None = None,
    cover_all: bool = True,
) -> Array:
    """`unpooling_nd` on exactly two spatial axes."""
    return nbconv.unpool(x, layout="NCHW", **_unpooling(x, ksize, stride, pad, outsize, cover_all))


def unpooling_3d(
    x: Array,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: PerAxis | None = None,
    cover_all: bool = True,
) -> Array:
    """`unpooling_nd` on exactly three spatial axes."""
    return nbconv.unpool(x, layout="NCDHW", **_unpooling(x, ksize, stride, pad, outsize, cover_all))


def _averaging(x: Array, ksize: Any, stride: Any, pad: Any, pad_value: Any) -> tuple[dict[str, Any], Any]:
    """The window; and padding to add first, if a window may lie wholly in it, which `avg_pool` would refuse."""
    if pad_value is not None and pad_value != 0:
        raise ValueError(f"pad_value must be 0 or None, got {pad_value!r}")
    window = _window(x, ksize, stride, pad)
    if pad_value is None or all(p < k for p, k in zip(window["padding"], window["kernel_size"], strict=True)):
        return window, None
    return window | {"padding": 0}, window["padding"]


def average_pooling_nd(
    x: Array, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, pad_value: int | None = 0
) -> Array:
    """The mean of each window. With `pad_value=None`, padding is not counted in the divisor."""
    window, padding = _averaging(x, ksize, stride, pad, pad_value)
    if padding:  # The columns of a kernel of 1 are the padded array.
        x = nbconv.im2col(x, 1, padding=padding)
    return nbconv.avg_pool(x, count_include_pad=pad_value is not None, **window)


def average_pooling_nd_backward(
    dy: Array, x: Array, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, pad_value: int | None = 0
) -> Array:
    """The gradient of `average_pooling_nd`. `x` may be a shape tuple."""
    window, padding = _averaging(x, ksize, stride, pad, pad_value)
    if not padding:
        return nbconv.avg_pool_backward(dy, x, count_include_pad=pad_value is not None, **window)
    batch, channels, *lengths = shape_of(x)
    padded = (batch, channels, *(length + 2 * pad for length, pad in zip(lengths, padding, strict=True)))
    return nbconv.im2col_backward(nbconv.avg_pool_backward(dy, padded, **window), x, 1, padding=padding)
