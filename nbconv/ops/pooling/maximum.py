"""Max pooling, its indices, and unpooling by them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nbconv.core import lowering, tiling
from nbconv.core.program import Array, Move, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import DEFAULT_LAYOUT, Axes, Layout, Padding, PerAxis, flag, layout_named, sizes_argument
from nbconv.ops import borders, tiles
from nbconv.ops.descriptions import documented
from nbconv.ops.omit.planner import maximum_omission
from nbconv.ops.pooling.windows import adaptive_lines, adaptive_windows, pool_lines, pool_windows
from nbconv.ops.separable import Build, fitted, matching_parts, spatial_lengths

_INDEX = np.dtype(np.int64)


def _plan_forward(
    program: Program, x: View, out: View | None, return_indices: Any, build: Build, layout: Any, **options: Any
) -> list[View]:
    arrays.require_real("x", x)
    order, windows, shape = fitted(x, layout, build, options)
    results = [arrays.result_or_out(program, out, shape, x.dtype.newbyteorder("="))]
    x, y = order.view_in(x), order.view_in(results[0])
    if flag("return_indices", return_indices):
        results.append(program.result(shape, _INDEX))
        borders.argmax(program, x, windows, order.view_in(results[1]))
    tiles.resample(program, x, windows, y, take_max=True)
    return results


def _checked_indices(program: Program, indices: View | None, shape: Shape, plane: Shape, layout: Layout) -> View:
    indices = arrays.required("indices", indices)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    if indices.shape != shape:
        raise ValueError(f"indices must have the pooled shape {shape}, got {indices.shape}")
    program.check_indices(indices, math.prod(plane))
    return layout.view_in(indices)


def _add_at(program: Program, dy: View, indices: View, dx: View) -> None:
    # A float16 gradient is summed in float32, and rounded once.
    sums = dx if dx.dtype == program.real else program.temporary(dx.shape, False, dx.has_channels_innermost)
    program.move_indexed(Move.ADD, dy, indices, sums)
    if sums is not dx:
        program.combine(dx, [(1, sums)])


def _plan_backward(
    program: Program, x: View, dy: View, indices: View | None, build: Build, layout: Any, **options: Any
) -> list[View]:
    arrays.require_real("x", x)
    order, windows, shape = fitted(x, layout, build, options)
    dy, result = (
        order.view_in(arrays.check_gradient("dy", dy, shape, arrays.result_type(x))),
        arrays.gradient_for(program, x),
    )
    x, dx = order.view_in(x), order.view_in(result)
    given = _checked_indices(program, indices, shape, x.shape[2:], order) if indices else None
    if given:
        # Only a sum that is rounded at the end needs a temporary.
        parts = [[dy, given, dx]] if dx.dtype == program.real and dy.size else tiling.planes(program, dy, given, dx)
        for part in parts:
            _add_at(program, *part)
        return [result]
    taps = borders.as_taps(windows, x.shape[1])
    if taps and dy.size and program.maxima_gradient(x, taps, dy, dx):
        return [result]
    if not taps or tiles.has_large_planes(dy):
        tiles.maxima_gradient(program, x, windows, dy, dx)
        return [result]
    for shares, source, target in tiling.planes(program, dy, x, dx):
        _add_at(program, shares, lowering.found_maxima(program, source, taps), target)
    return [result]


def _unpooled(
    program: Program, x: View, indices: View | None, output_size: Any, layout: Any
) -> tuple[Layout, View, Shape]:
    order = layout_named(layout)
    sizes = sizes_argument("output_size", output_size, len(spatial_lengths("x", x.shape, order)))
    shape = order.shape_out((*order.shape_in(x.shape)[:2], *sizes))
    return order, _checked_indices(program, indices, x.shape, sizes, order), shape


def _plan_unpool(program: Program, x: View, indices: View, out: View | None, **options: Any) -> list[View]:
    order, indices, shape = _unpooled(program, x, indices, **options)
    y = arrays.result_or_out(program, out, shape, arrays.result_type(x))
    for source, target in matching_parts(program, order.view_in(x), order.view_in(y)):
        program.move_indexed(Move.PUT, source, indices, target)
    return [y]


def _plan_unpool_backward(program: Program, x: View, dy: View, indices: View, **options: Any) -> list[View]:
    order, indices, shape = _unpooled(program, x, indices, **options)
    dy, dx = arrays.check_gradient("dy", dy, shape, arrays.result_type(x)), arrays.gradient_for(program, x)
    for source, target in matching_parts(program, order.view_in(dy), order.view_in(dx)):
        program.move_indexed(Move.TAKE_ONCE, target, indices, source)
    return [dx]


def _forward(build: Build, x: Array, out: Array | None, **options: Any) -> Array:
    results = call(_plan_forward, {"x": x, "out": out}, options | {"build": build})
    return tuple(results) if len(results) > 1 else results[0]


def _backward(build: Build, dy: Array, x: Array, indices: Array | None, **options: Any) -> Array:
    if indices is None and arrays.is_shape(x):
        raise TypeError("finding the maxima needs the array x, not its shape")
    operands = {"x": arrays.array_or_stand_in("x", x, dy), "dy": dy, "indices": indices}
    return call(_plan_backward, operands, options | {"build": build})[0]


def _unpool(x: Array, indices: Array, out: Array | None, **options: Any) -> Array:
    return call(_plan_unpool, {"x": x, "indices": indices, "out": out}, options)[0]


def _unpool_backward(dy: Array, x: Array, indices: Array, **options: Any) -> Array:
    operands = {"x": arrays.array_or_stand_in("x", x, dy), "dy": dy, "indices": indices}
    return call(_plan_unpool_backward, operands, options)[0]


@documented
def max_pool(
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: str | Sequence[str] = "zeros",
    return_indices: bool = False,
    layout: str = DEFAULT_LAYOUT,
    out: Array | None = None,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The largest element of each window.

    Along each spatial axis, a length `L` gives `(L + before + after - dilation * (k - 1) - 1) // stride + 1` for a
    kernel of length `k`. Zero padding is never chosen. Padding of another mode may be, and then has the index of the
    element that it copies.

    Parameters
    ----------
    {x}
    {kernel_size}
    {pool_stride}
    {padding}
    {dilation}
    {ceil_mode}
    {padding_mode}
    {return_indices}
    {layout}
    {out}
    {axes}
    {nan_policy}

    Returns
    -------
    y : array
        The maxima, in the type of `x`.
    indices : array
        Only with `return_indices`. They are int64, and count through the elements of one channel in C order.

    See Also
    --------
    adaptive_max_pool, avg_pool, max_pool_backward, max_unpool, nbconv.ndimage.maximum_filter

    Examples
    --------
    >>> nbconv.max_pool([3, 7, 7, 1, 5], 2, ceil_mode=True, return_indices=True, layout="spatial")
    (array([7, 7, 5]), array([1, 2, 4]))
    """
    return run(
        _MAX_POOL,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        padding_mode,
        return_indices,
        layout,
        out,
        axes,
        nan_policy,
    )


@documented
def max_pool_backward(
    dy: Array,
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = DEFAULT_LAYOUT,
    indices: Array | None = None,
    axes: Axes = None,
) -> Array:
    """The gradient of `max_pool`, given the gradient of its result.

    Each window's gradient goes to its first maximum alone.

    Parameters
    ----------
    {dy}
    x : array or tuple of int
        The forward call's data. With `indices`, its shape will do.
    kernel_size, stride, padding, dilation, ceil_mode, padding_mode, layout
        As in `max_pool`.
    {indices}
    axes
        As in `max_pool`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    max_pool

    Examples
    --------
    >>> nbconv.max_pool_backward([10.0, 20.0], [3.0, 7.0, 5.0, 5.0], 2, layout="spatial")
    array([ 0., 10., 20.,  0.])
    """
    return run(
        _MAX_POOL_BACKWARD,
        dy,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        padding_mode,
        layout,
        indices,
        axes,
    )


@documented
def adaptive_max_pool(
    x: Array,
    output_size: PerAxis,
    *,
    return_indices: bool = False,
    layout: str = DEFAULT_LAYOUT,
    out: Array | None = None,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The maxima of windows that share out each axis evenly.

    Output `o` of `n` pools the elements from `floor(o * L / n)` up to, but not including, `ceil((o + 1) * L / n)`. An
    `output_size` of 1 is global pooling.

    Parameters
    ----------
    {x}
    {output_size}
    {return_indices}
    {layout}
    {out}
    {axes}
    {nan_policy}

    Returns
    -------
    y : array
        The maxima, in the type of `x`.
    indices : array
        Only with `return_indices`. They are int64, and count through the elements of one channel in C order.

    See Also
    --------
    adaptive_max_pool_backward, adaptive_avg_pool, max_pool

    Examples
    --------
    >>> nbconv.adaptive_max_pool([1, 5, 3, 4, 2], 2, layout="spatial")
    array([5, 4])
    """
    return run(_ADAPTIVE_MAX_POOL, x, output_size, return_indices, layout, out, axes, nan_policy)


@documented
def adaptive_max_pool_backward(
    dy: Array,
    x: Array,
    output_size: PerAxis,
    *,
    layout: str = DEFAULT_LAYOUT,
    indices: Array | None = None,
    axes: Axes = None,
) -> Array:
    """The gradient of `adaptive_max_pool`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    x : array or tuple of int
        The forward call's data. With `indices`, its shape will do.
    output_size, layout
        As in `adaptive_max_pool`.
    {indices}
    axes
        As in `adaptive_max_pool`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    adaptive_max_pool

    Examples
    --------
    >>> nbconv.adaptive_max_pool_backward([10.0], [1.0, 5.0, 3.0], 1, layout="spatial")
    array([ 0., 10.,  0.])
    """
    return run(_ADAPTIVE_MAX_POOL_BACKWARD, dy, x, output_size, layout, indices, axes)


@documented
def max_unpool(
    x: Array, indices: Array, output_size: PerAxis, *, layout: str = "channels_first", out: Array | None = None
) -> Array:
    """Put each element at its index, among zeros.

    If an index is repeated, the last element wins.

    Parameters
    ----------
    {x}
    indices : array
        A position for each element of `x`, as `max_pool` returns them. One that is out of range is a `ValueError`.
    {output_size}
    {layout}
    {out}

    Returns
    -------
    array
        Floats, in the precision of `x`.

    See Also
    --------
    max_pool, max_unpool_backward, unpool

    Examples
    --------
    >>> nbconv.max_unpool([7.0, 5.0], [1, 3], 4, layout="spatial")
    array([0., 7., 0., 5.])
    """
    return run(_MAX_UNPOOL, x, indices, output_size, layout, out)


@documented
def max_unpool_backward(
    dy: Array, x: Array, indices: Array, output_size: PerAxis, *, layout: str = "channels_first"
) -> Array:
    """The gradient of `max_unpool`, given the gradient of its result.

    If an index is repeated, only the last element gets a gradient.

    Parameters
    ----------
    {dy}
    {x_or_shape}
    indices : array
        A position for each element of `x`, as `max_pool` returns them. One that is out of range is a `ValueError`.
    output_size, layout
        As in `max_unpool`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    max_unpool

    Examples
    --------
    >>> nbconv.max_unpool_backward([1.0, 2.0, 3.0, 4.0], (2,), [1, 3], 4, layout="spatial")
    array([2., 4.])
    """
    return run(_MAX_UNPOOL_BACKWARD, dy, x, indices, output_size, layout)


_MAX_POOL_BACKWARD = define(max_pool_backward, partial(_backward, pool_windows))
_MAX_POOL = define(
    max_pool,
    partial(_forward, pool_windows),
    gradient=_MAX_POOL_BACKWARD,
    omission=partial(maximum_omission, pool_lines),
    chunked="resampling:max_pool",
    tangent="maxima_derivatives:max_pool_tangent",
)
_ADAPTIVE_MAX_POOL_BACKWARD = define(adaptive_max_pool_backward, partial(_backward, adaptive_windows))
_ADAPTIVE_MAX_POOL = define(
    adaptive_max_pool,
    partial(_forward, adaptive_windows),
    gradient=_ADAPTIVE_MAX_POOL_BACKWARD,
    omission=partial(maximum_omission, adaptive_lines),
    chunked="resampling:adaptive_max_pool",
    tangent="maxima_derivatives:adaptive_max_pool_tangent",
)
_MAX_UNPOOL_BACKWARD = define(max_unpool_backward, _unpool_backward)
_MAX_UNPOOL = define(max_unpool, _unpool, gradient=_MAX_UNPOOL_BACKWARD)
