"""Average pooling and unpooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from nbconv.core.program import Array
from nbconv.dispatch import arrays
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import (
    DEFAULT_LAYOUT,
    Axes,
    Padding,
    PerAxis,
    flag,
    layout_named,
)
from nbconv.ops import separable
from nbconv.ops.descriptions import documented
from nbconv.ops.omit.planner import resampling_omission
from nbconv.ops.pooling.windows import (
    adaptive_lines,
    adaptive_windows,
    checked_divisor,
    pool_axis,
    pool_lines,
    pool_window,
    pool_windows,
    unpooling,
)


@documented
def pool_shape(
    x_shape: Sequence[int | None],
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    padding_mode: str | Sequence[str] = "zeros",
    divisor: float | None = None,
    layout: str = "channels_first",
) -> tuple[int | None, ...]:
    """The shape of the result of `avg_pool` or `max_pool`, or the error that it would raise.

    Parameters
    ----------
    {x_shape}
    kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, padding_mode, divisor, layout
        As in `avg_pool`.

    Returns
    -------
    tuple
        The shape, with None where it is not known.

    See Also
    --------
    avg_pool, max_pool, conv_shape

    Examples
    --------
    >>> nbconv.pool_shape((None, 64, 112, 111), 3, stride=2, padding=1)
    (None, 64, 56, 56)
    """
    order, shape = layout_named(layout), arrays.partial_shape("x_shape", x_shape)
    lengths = separable.spatial_lengths("x", shape, order)
    window = pool_window(len(lengths), kernel_size, stride, padding, dilation, padding_mode)
    ceil_mode = flag("ceil_mode", ceil_mode)
    flag("count_include_pad", count_include_pad)
    checked_divisor(divisor)
    sizes = (
        None if length is None else pool_axis(window, i, length, ceil_mode).output_size
        for i, length in enumerate(lengths)
    )
    return order.shape_out((*order.shape_in(shape)[:2], *sizes))


@documented
def avg_pool(
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    padding_mode: str | Sequence[str] = "zeros",
    divisor: float | None = None,
    dtype: Any = None,
    layout: str = DEFAULT_LAYOUT,
    out: Array | None = None,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The mean of each window.

    Along each spatial axis, a length `L` gives `(L + before + after - dilation * (k - 1) - 1) // stride + 1` for a
    kernel of length `k`. The part of a window that `ceil_mode` lets hang over the end is never counted.

    Parameters
    ----------
    {x}
    {kernel_size}
    {pool_stride}
    {padding}
    {dilation}
    {ceil_mode}
    count_include_pad : bool, optional
        Whether zero padding counts among the elements that are averaged. Padding of any other mode always counts.
    {padding_mode}
    divisor : float, optional
        What to divide each sum by, in the place of its count. With 1, this is sum pooling.
    {dtype}
    {layout}
    {out}
    {axes}
    {nan_policy}

    Returns
    -------
    array
        The means. Unless `dtype` says otherwise, they are floats in the precision of `x`.

    See Also
    --------
    adaptive_avg_pool, avg_pool_backward, max_pool, pool_shape, unpool

    Examples
    --------
    >>> nbconv.avg_pool([1.0, 3.0, 5.0, 9.0], 2, layout="spatial")
    array([2., 7.])
    """
    return run(
        _AVG_POOL,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        count_include_pad,
        padding_mode,
        divisor,
        dtype,
        layout,
        out,
        axes,
        nan_policy,
    )


@documented
def avg_pool_backward(
    dy: Array,
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    padding_mode: str | Sequence[str] = "zeros",
    divisor: float | None = None,
    dtype: Any = None,
    layout: str = DEFAULT_LAYOUT,
    axes: Axes = None,
) -> Array:
    """The gradient of `avg_pool`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    {x_or_shape}
    kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, padding_mode, divisor, dtype, layout, axes
        As in `avg_pool`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    avg_pool

    Examples
    --------
    >>> nbconv.avg_pool_backward([2.0, 6.0], (4,), 2, layout="spatial")
    array([1., 1., 3., 3.])
    """
    return run(
        _AVG_POOL_BACKWARD,
        dy,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        count_include_pad,
        padding_mode,
        divisor,
        dtype,
        layout,
        axes,
    )


@documented
def adaptive_avg_pool(
    x: Array,
    output_size: PerAxis,
    *,
    dtype: Any = None,
    layout: str = DEFAULT_LAYOUT,
    out: Array | None = None,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The means of windows that share out each axis evenly.

    Output `o` of `n` pools the elements from `floor(o * L / n)` up to, but not including, `ceil((o + 1) * L / n)`. An
    `output_size` of 1 is global pooling.

    Parameters
    ----------
    {x}
    {output_size}
    {dtype}
    {layout}
    {out}
    {axes}
    {nan_policy}

    Returns
    -------
    array
        The means. Unless `dtype` says otherwise, they are floats in the precision of `x`.

    See Also
    --------
    adaptive_avg_pool_backward, adaptive_max_pool, avg_pool, interpolate

    Examples
    --------
    >>> nbconv.adaptive_avg_pool([1.0, 2.0, 3.0, 4.0, 8.0], 2, layout="spatial")
    array([2., 5.])
    """
    return run(_ADAPTIVE_AVG_POOL, x, output_size, dtype, layout, out, axes, nan_policy)


@documented
def adaptive_avg_pool_backward(
    dy: Array,
    x: Array,
    output_size: PerAxis,
    *,
    dtype: Any = None,
    layout: str = DEFAULT_LAYOUT,
    axes: Axes = None,
) -> Array:
    """The gradient of `adaptive_avg_pool`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    {x_or_shape}
    output_size, dtype, layout, axes
        As in `adaptive_avg_pool`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    adaptive_avg_pool

    Examples
    --------
    >>> nbconv.adaptive_avg_pool_backward([8.0], (4,), 1, layout="spatial")
    array([2., 2., 2., 2.])
    """
    return run(_ADAPTIVE_AVG_POOL_BACKWARD, dy, x, output_size, dtype, layout, axes)


@documented
def unpool(
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    layout: str = DEFAULT_LAYOUT,
    out: Array | None = None,
    axes: Axes = None,
) -> Array:
    """Add each element to every position of its window.

    This is the transpose of sum pooling. Along each spatial axis, a length `L` gives `stride * (L - 1) + k - before -
    after`.

    Parameters
    ----------
    {x}
    {kernel_size}
    {pool_stride}
    padding : int, sequence or str, optional
        That of the pooling which is being transposed. Here it is cut off the result.
    output_size : int or sequence of int, optional
        The result's spatial size. It may differ from the usual one by less than a stride, at the end.
    {layout}
    {out}
    {axes}

    Returns
    -------
    array
        Floats, in the precision of `x`.

    See Also
    --------
    unpool_backward, max_unpool, interpolate, conv_transpose

    Examples
    --------
    >>> nbconv.unpool([1.0, 2.0], 2, layout="spatial")
    array([1., 1., 2., 2.])
    """
    return run(_UNPOOL, x, kernel_size, stride, padding, output_size, layout, out, axes)


@documented
def unpool_backward(
    dy: Array,
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    layout: str = DEFAULT_LAYOUT,
    axes: Axes = None,
) -> Array:
    """The gradient of `unpool`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    {x_or_shape}
    kernel_size, stride, padding, output_size, layout, axes
        As in `unpool`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    unpool

    Examples
    --------
    >>> nbconv.unpool_backward([1.0, 2.0, 3.0, 4.0], (2,), 2, layout="spatial")
    array([3., 7.])
    """
    return run(_UNPOOL_BACKWARD, dy, x, kernel_size, stride, padding, output_size, layout, axes)


_AVG_POOL_BACKWARD = define(avg_pool_backward, partial(separable.backward, pool_windows))
_AVG_POOL = define(
    avg_pool,
    partial(separable.forward, pool_windows),
    gradient=_AVG_POOL_BACKWARD,
    omission=partial(resampling_omission, pool_lines),
    chunked="resampling:avg_pool",
)
_ADAPTIVE_AVG_POOL_BACKWARD = define(adaptive_avg_pool_backward, partial(separable.backward, adaptive_windows))
_ADAPTIVE_AVG_POOL = define(
    adaptive_avg_pool,
    partial(separable.forward, adaptive_windows),
    gradient=_ADAPTIVE_AVG_POOL_BACKWARD,
    omission=partial(resampling_omission, adaptive_lines),
    chunked="resampling:adaptive_avg_pool",
)
_UNPOOL_BACKWARD = define(unpool_backward, partial(separable.backward, unpooling))
_UNPOOL = define(unpool, partial(separable.forward, unpooling), gradient=_UNPOOL_BACKWARD, chunked="resampling:unpool")
