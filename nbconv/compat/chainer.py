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
    """Chainer's count of the windows along an axis.

    Parameters
    ----------
    size : int
        The length of an axis.
    k, s, p : int
        The window's length, the stride, and the padding at each end.
    cover_all : bool, optional
        Whether one more window is added if elements would otherwise be left out.
    d : int, optional
        The dilation.

    Returns
    -------
    int
        The number of windows.

    See Also
    --------
    get_deconv_outsize, nbconv.conv_shape

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.get_conv_outsize(7, 2, 2, 0), chainer.get_conv_outsize(7, 2, 2, 0, cover_all=True)
    (3, 4)
    """
    return (size + 2 * p - (d * (k - 1) + 1) + (s - 1 if cover_all else 0)) // s + 1


def get_deconv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """Chainer's length of an axis after unpooling or a transposed convolution.

    Parameters
    ----------
    size : int
        The length of an axis.
    k, s, p : int
        The window's length, the stride, and the padding at each end.
    cover_all : bool, optional
        Whether one more window is added if elements would otherwise be left out.
    d : int, optional
        The dilation.

    Returns
    -------
    int
        The least length that `get_conv_outsize` maps to `size`.

    See Also
    --------
    get_conv_outsize, nbconv.conv_transpose_shape

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.get_deconv_outsize(4, 2, 2, 0)
    8
    """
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
    """Chainer's unpooling, which adds each element to every position of its window.

    Parameters
    ----------
    x : array
        The data, `(N, C, *spatial)`.
    ksize : int or sequence of int
        The window's length: one for all spatial axes, or one for each.
    stride : int or sequence of int, optional
        The step from one window to the next; by default, `ksize`.
    pad : int or sequence of int, optional
        The padding at each end.
    outsize : int or sequence of int, optional
        The result's spatial size. It must pool back to that of `x`.
    cover_all : bool, optional
        Whether the pooling that is undone had a last window that hung over the end. It is on by default, so unpooling a
        length `L` by 2 gives `2 * L - 1`.

    Returns
    -------
    array
        What Chainer gives, as an array and not a `Variable`.

    See Also
    --------
    unpooling_nd_backward, nbconv.unpool

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.unpooling_nd(np.array([[[1.0, 2.0]]]), 2)
    array([[[1., 1., 2.]]])
    """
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
    """The gradient of `unpooling_nd`.

    Parameters
    ----------
    dy : array
        The gradient of the forward call's result.
    x : array or tuple of int
        The forward call's data, or only its shape.
    ksize, stride, pad, outsize, cover_all
        As in `unpooling_nd`.

    Returns
    -------
    array
        The gradient of `x`.

    See Also
    --------
    unpooling_nd

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.unpooling_nd_backward(np.ones((1, 1, 3)), (1, 1, 2), 2)
    array([[[2., 1.]]])
    """
    return nbconv.unpool_backward(dy, x, **_unpooling(x, ksize, stride, pad, outsize, cover_all))


def unpooling_1d(
    x: Array,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: PerAxis | None = None,
    cover_all: bool = True,
) -> Array:
    """Chainer's unpooling, on exactly one spatial axis.

    Parameters
    ----------
    x, ksize, stride, pad, outsize, cover_all
        As in `unpooling_nd`.

    Returns
    -------
    array
        What `unpooling_nd` gives.

    See Also
    --------
    unpooling_nd

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.unpooling_1d(np.ones((1, 1, 4)), 2).shape
    (1, 1, 7)
    """
    return nbconv.unpool(x, layout="NCW", **_unpooling(x, ksize, stride, pad, outsize, cover_all))


def unpooling_2d(
    x: Array,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: PerAxis | None = None,
    cover_all: bool = True,
) -> Array:
    """Chainer's unpooling, on exactly two spatial axes.

    Parameters
    ----------
    x, ksize, stride, pad, outsize, cover_all
        As in `unpooling_nd`.

    Returns
    -------
    array
        What `unpooling_nd` gives.

    See Also
    --------
    unpooling_nd

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.unpooling_2d(np.ones((1, 1, 4, 5)), 2).shape
    (1, 1, 7, 9)
    """
    return nbconv.unpool(x, layout="NCHW", **_unpooling(x, ksize, stride, pad, outsize, cover_all))


def unpooling_3d(
    x: Array,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: PerAxis | None = None,
    cover_all: bool = True,
) -> Array:
    """Chainer's unpooling, on exactly three spatial axes.

    Parameters
    ----------
    x, ksize, stride, pad, outsize, cover_all
        As in `unpooling_nd`.

    Returns
    -------
    array
        What `unpooling_nd` gives.

    See Also
    --------
    unpooling_nd

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.unpooling_3d(np.ones((1, 1, 4, 5, 6)), 2).shape
    (1, 1, 7, 9, 11)
    """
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
    """Chainer's mean of each window.

    Parameters
    ----------
    x : array
        The data, `(N, C, *spatial)`.
    ksize : int or sequence of int
        The window's length: one for all spatial axes, or one for each.
    stride : int or sequence of int, optional
        The step from one window to the next; by default, `ksize`.
    pad : int or sequence of int, optional
        The padding at each end.
    pad_value : {0, None}, optional
        With None, the padding does not count among the elements that are averaged.

    Returns
    -------
    array
        What Chainer gives, as an array and not a `Variable`.

    See Also
    --------
    average_pooling_nd_backward, nbconv.avg_pool

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.average_pooling_nd(np.array([[[2.0, 4.0]]]), 2, pad=1)
    array([[[1., 2.]]])
    """
    window, padding = _averaging(x, ksize, stride, pad, pad_value)
    if padding:  # The columns of a kernel of 1 are the padded array.
        x = nbconv.im2col(x, 1, padding=padding)
    return nbconv.avg_pool(x, count_include_pad=pad_value is not None, **window)


def average_pooling_nd_backward(
    dy: Array, x: Array, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, pad_value: int | None = 0
) -> Array:
    """The gradient of `average_pooling_nd`.

    Parameters
    ----------
    dy : array
        The gradient of the forward call's result.
    x : array or tuple of int
        The forward call's data, or only its shape.
    ksize, stride, pad, pad_value
        As in `average_pooling_nd`.

    Returns
    -------
    array
        The gradient of `x`.

    See Also
    --------
    average_pooling_nd

    Examples
    --------
    >>> from nbconv.compat import chainer
    >>> chainer.average_pooling_nd_backward(np.ones((1, 1, 1)), (1, 1, 2), 2)
    array([[[0.5, 0.5]]])
    """
    window, padding = _averaging(x, ksize, stride, pad, pad_value)
    if not padding:
        return nbconv.avg_pool_backward(dy, x, count_include_pad=pad_value is not None, **window)
    batch, channels, *lengths = shape_of(x)
    padded = (batch, channels, *(length + 2 * pad for length, pad in zip(lengths, padding, strict=True)))
    return nbconv.im2col_backward(nbconv.avg_pool_backward(dy, padded, **window), x, 1, padding=padding)
