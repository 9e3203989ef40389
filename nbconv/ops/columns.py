"""im2col and col2im, each the transpose of the other."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from nbconv.core import long_windows
from nbconv.core.program import Array, Program
from nbconv.core.shapes import Axis, Shape
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import Planner, call
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.options import Layout, Padding, PerAxis, integer, layout_named, per_axis, sizes_argument
from nbconv.ops.descriptions import documented
from nbconv.ops.separable import matching_parts, spatial_lengths
from nbconv.ops.windows import Window


class _Unrolling(NamedTuple):
    layout: Layout
    batch: int
    groups: int
    channels: int  # in each group
    axes: list[Axis]

    @property
    def image_shape(self) -> Shape:
        return self.layout.shape_out(
            (self.batch, self.groups * self.channels, *(axis.input_size for axis in self.axes))
        )

    @property
    def columns_shape(self) -> Shape:
        height = self.groups * self.channels * math.prod(axis.kernel for axis in self.axes)
        shape = (self.batch, height, *(axis.output_size for axis in self.axes))
        return shape[1:] if self.layout.bare else self.layout.shape_out(shape)

    def image(self, view: View) -> View:
        return self.layout.view_in(view).split(1, (self.groups, self.channels))

    def columns(self, view: View) -> View:
        kernel = [axis.kernel for axis in self.axes]
        if self.layout.channels_last:
            return (
                self.layout.view_in(view).split(1, (self.groups, *kernel, self.channels)).moveaxis(2 + len(kernel), 2)
            )
        return (view[None] if self.layout.bare else view).split(1, (self.groups, self.channels, *kernel))

    def unroll(self, program: Program, image: View, columns: View) -> None:
        for source, target in matching_parts(program, self.image(image), self.columns(columns)) if self.batch else ():
            long_windows.im2col(program, self.axes, source, target)

    def add_up(self, program: Program, columns: View, image: View) -> None:
        for source, target in matching_parts(program, self.columns(columns), self.image(image)) if self.batch else ():
            long_windows.col2im(program, self.axes, source, target)


def _unrolling(
    name: str,
    shape: Shape,
    kernel_size: Any,
    layout: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    padding_mode: Any,
) -> _Unrolling:
    """For an image of this shape."""
    order, groups = layout_named(layout), integer("groups", groups, 1, None)
    lengths, (batch, channels) = spatial_lengths(name, shape, order), order.shape_in(shape)[:2]
    window = Window.parse(per_axis("kernel_size", kernel_size, len(lengths)), stride, padding, dilation, padding_mode)
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels, got {groups}")
    return _Unrolling(
        order, batch, groups, channels // groups, [window.axis(name, *axis) for axis in enumerate(lengths)]
    )


def _rolling(cols: View, output_size: Any, kernel_size: Any, layout: Any, **options: Any) -> _Unrolling:
    """For the image that these columns came from."""
    order = layout_named(layout)
    rank = len(spatial_lengths("cols, less its first axis," if order.bare else "cols", cols.shape[order.bare :], order))
    batch, height = (1, cols.shape[0]) if order.bare else order.shape_in(cols.shape)[:2]
    taps = math.prod(per_axis("kernel_size", kernel_size, rank))
    if height % taps or not height:
        raise ValueError(f"cols must have a multiple of the kernel's {taps} taps in each column, got {height}")
    shape = order.shape_out((batch, height // taps, *sizes_argument("output_size", output_size, rank)))
    plan = _unrolling("output_size", shape, kernel_size, layout, **options)
    if plan.columns_shape != cols.shape:
        raise ValueError(f"cols must have shape {plan.columns_shape} for this output_size and kernel, got {cols.shape}")
    return plan


def _plan_im2col(program: Program, x: View, out: View | None, **options: Any) -> list[View]:
    plan = _unrolling("x", x.shape, **options)
    cols = arrays.result_or_out(program, out, plan.columns_shape, arrays.result_type(x))
    plan.unroll(program, x, cols)
    return [cols]


def _plan_im2col_backward(program: Program, x: View, dy: View, **options: Any) -> list[View]:
    plan = _unrolling("x", x.shape, **options)
    dy, dx = arrays.check_gradient("dy", dy, plan.columns_shape, arrays.result_type(x)), arrays.gradient_for(program, x)
    plan.add_up(program, dy, dx)
    return [dx]


def _plan_col2im(program: Program, cols: View, out: View | None, **options: Any) -> list[View]:
    plan = _rolling(cols, **options)
    image = arrays.result_or_out(program, out, plan.image_shape, arrays.result_type(cols))
    plan.add_up(program, cols, image)
    return [image]


def _plan_col2im_backward(program: Program, cols: View, dy: View, **options: Any) -> list[View]:
    plan = _rolling(cols, **options)
    dy, dcols = (
        arrays.check_gradient("dy", dy, plan.image_shape, arrays.result_type(cols)),
        arrays.gradient_for(program, cols),
    )
    plan.unroll(program, dy, dcols)
    return [dcols]


def _forward(planner: Planner, name: str, out: Array | None, **options: Any) -> Array:
    """`name` is that of the array that is read."""
    return call(planner, {name: options.pop(name), "out": out}, options)[0]


def _backward(planner: Planner, name: str, dy: Array, **options: Any) -> Array:
    return call(planner, {name: arrays.array_or_stand_in(name, options.pop(name), dy), "dy": dy}, options)[0]


@documented
def im2col(
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """Copy each window into a column, so that a convolution becomes a matrix product.

    Along each spatial axis, a length `L` gives `(L + before + after - dilation * (k - 1) - 1) // stride + 1` for a
    kernel of length `k`.

    Parameters
    ----------
    {x}
    {kernel_size}
    {stride}
    {padding}
    {dilation}
    {groups}
    {padding_mode}
    {layout}
    {out}

    Returns
    -------
    array
        With `K` elements in a window, it is `(N, C * K, *sizes)`, and a column is ordered as `(C, *kernel)`. With
        channels last it is `(N, *sizes, K * C)`, ordered as `(groups, *kernel, C / groups)`. A bare array gives `(K,
        *sizes)`.

    See Also
    --------
    col2im, im2col_backward, gemm

    Examples
    --------
    >>> nbconv.im2col([1.0, 2.0, 3.0, 4.0], 2, layout="spatial")
    array([[1., 2., 3.],
           [2., 3., 4.]])
    """
    return run(_IM2COL, x, kernel_size, stride, padding, dilation, groups, padding_mode, layout, out)


@documented
def im2col_backward(
    dy: Array,
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "channels_first",
) -> Array:
    """The gradient of `im2col`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    {x_or_shape}
    kernel_size, stride, padding, dilation, groups, padding_mode, layout
        As in `im2col`.

    Returns
    -------
    array
        The gradient of `x`, which has its shape.

    See Also
    --------
    im2col, col2im

    Examples
    --------
    >>> nbconv.im2col_backward(np.ones((2, 3)), (4,), 2, layout="spatial")
    array([1., 2., 2., 1.])
    """
    return run(_IM2COL_BACKWARD, dy, x, kernel_size, stride, padding, dilation, groups, padding_mode, layout)


@documented
def col2im(
    cols: Array,
    output_size: PerAxis,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """Add columns back into an image.

    This is the transpose of `im2col`, so elements that lie in several windows are summed.

    Parameters
    ----------
    cols : array
        Columns, laid out as `im2col` makes them with the same options.
    {output_size}
    {kernel_size}
    {stride}
    {padding}
    {dilation}
    {groups}
    {padding_mode}
    {layout}
    {out}

    Returns
    -------
    array
        `(N, C, *output_size)`, in the precision of `cols`.

    See Also
    --------
    im2col, col2im_backward

    Examples
    --------
    >>> nbconv.col2im([[1.0, 2.0, 3.0], [2.0, 3.0, 4.0]], 4, 2, layout="spatial")
    array([1., 4., 6., 4.])
    """
    return run(_COL2IM, cols, output_size, kernel_size, stride, padding, dilation, groups, padding_mode, layout, out)


@documented
def col2im_backward(
    dy: Array,
    cols: Array,
    output_size: PerAxis,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "channels_first",
) -> Array:
    """The gradient of `col2im`, given the gradient of its result.

    Parameters
    ----------
    {dy}
    cols : array or tuple of int
        The forward call's columns, or only their shape.
    output_size, kernel_size, stride, padding, dilation, groups, padding_mode, layout
        As in `col2im`.

    Returns
    -------
    array
        The gradient of `cols`, which has its shape.

    See Also
    --------
    col2im, im2col

    Examples
    --------
    >>> nbconv.col2im_backward([1.0, 2.0, 3.0, 4.0], (2, 3), 4, 2, layout="spatial")
    array([[1., 2., 3.],
           [2., 3., 4.]])
    """
    return run(
        _COL2IM_BACKWARD, dy, cols, output_size, kernel_size, stride, padding, dilation, groups, padding_mode, layout
    )


_IM2COL_BACKWARD = define(im2col_backward, partial(_backward, _plan_im2col_backward, "x"))
_IM2COL = define(im2col, partial(_forward, _plan_im2col, "x"), gradient=_IM2COL_BACKWARD)
_COL2IM_BACKWARD = define(col2im_backward, partial(_backward, _plan_col2im_backward, "cols"))
_COL2IM = define(col2im, partial(_forward, _plan_col2im, "cols"), gradient=_COL2IM_BACKWARD)
