"""Max pooling, its indices, and unpooling by them."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from nbconv.core import lowering
from nbconv.core.program import Array, Move, Program
from nbconv.core.shapes import Shape
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import call
from nbconv.dispatch.options import Layout, Padding, PerAxis, flag, layout_named, sizes_argument
from nbconv.ops import borders, tiles
from nbconv.ops.pooling.average import adaptive_windows, pool_windows
from nbconv.ops.separable import Build, fitted, matching_parts, spatial_lengths

_INDEX = np.dtype(np.int64)


@runtime_checkable
class _RoutesGradients(Protocol):
    """A back end for which many small steps cost more than a temporary for the whole batch."""

    def maxima_gradient(self, x: View, taps: Sequence[Taps], dy: View, dx: View) -> bool:
        """Give each window's gradient to its first maximum. Or decline, and add no step."""


def _plan_forward(
    program: Program, x: View, out: View | None, return_indices: Any, build: Build, layout: Any, *options: Any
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


def _plan_backward(
    program: Program, x: View, dy: View, indices: View | None, build: Build, layout: Any, *options: Any
) -> list[View]:
    arrays.require_real("x", x)
    order, windows, shape = fitted(x, layout, build, options)
    dy, result = (
        order.view_in(arrays.check_gradient("dy", dy, shape, arrays.result_type(x))),
        arrays.gradient_for(program, x),
    )
    x, dx = order.view_in(x), order.view_in(result)
    given = _checked_indices(program, indices, shape, x.shape[2:], order) if indices else None
    parts = lowering.plane_chunks(dy)
    if isinstance(program, _RoutesGradients) and dy.size:
        is_plain = not (given or borders.any_bordered(windows))
        if is_plain and program.maxima_gradient(x, cast(Sequence[Taps], windows), dy, dx):
            return [result]
        parts = [(slice(None), slice(None))] if given and dx.dtype == program.real else parts
    for part in parts:
        with program.scope():
            found = given[part] if given else program.temporary(dy[part].shape, False, x.has_channels_innermost, _INDEX)
            if not given:
                borders.argmax(program, x[part], windows, found)
            # A float16 gradient is summed in float32, and rounded once.
            sums = (
                dx[part] if dx.dtype == program.real else program.temporary(dx[part].shape, False, order.channels_last)
            )
            program.move_indexed(Move.ADD, dy[part], found, sums)
            if dx.dtype != program.real:
                program.combine(dx[part], [(1, sums)])
    return [result]


def _unpooled(
    program: Program, x: View, indices: View | None, output_size: Any, layout: Any
) -> tuple[Layout, View, Shape]:
    order = layout_named(layout)
    sizes = sizes_argument("output_size", output_size, len(spatial_lengths("x", x.shape, order)))
    shape = order.shape_out((*order.shape_in(x.shape)[:2], *sizes))
    return order, _checked_indices(program, indices, x.shape, sizes, order), shape


def _plan_unpool(program: Program, x: View, indices: View, out: View | None, *options: Any) -> list[View]:
    order, indices, shape = _unpooled(program, x, indices, *options)
    y = arrays.result_or_out(program, out, shape, arrays.result_type(x))
    for source, target in matching_parts(program, order.view_in(x), order.view_in(y)):
        program.move_indexed(Move.PUT, source, indices, target)
    return [y]


def _plan_unpool_backward(program: Program, x: View, dy: View, indices: View, *options: Any) -> list[View]:
    order, indices, shape = _unpooled(program, x, indices, *options)
    dy, dx = arrays.check_gradient("dy", dy, shape, arrays.result_type(x)), arrays.gradient_for(program, x)
    for source, target in matching_parts(program, order.view_in(dy), order.view_in(dx)):
        program.move_indexed(Move.TAKE_ONCE, target, indices, source)
    return [dx]


def _backward(dy: Array, x: Array, indices: Array | None, *options: Any) -> Array:
    if indices is None and arrays.is_shape(x):
        raise TypeError("finding the maxima needs the array x, not its shape")
    return call(_plan_backward, {"x": arrays.array_or_stand_in("x", x, dy), "dy": dy, "indices": indices}, options)[0]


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
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """The largest element of each window, in the type of `x`. `stride` defaults to the kernel.

    With `return_indices`, returns `(y, indices)`: int64 positions, flat within one channel. The
    first maximum wins a tie, and the first NaN is the maximum. Zero padding is never chosen; the index
    of a copy that another `padding_mode` made is that of its original.
    """
    options = (return_indices, pool_windows, layout, kernel_size, stride, padding, dilation, ceil_mode, padding_mode)
    results = call(_plan_forward, {"x": x, "out": out}, options)
    return tuple(results) if return_indices else results[0]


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
    layout: str = "channels_first",
    indices: Array | None = None,
) -> Array:
    """The gradient of `max_pool`. Its `indices` spare the search, and then `x` may be a shape tuple."""
    return _backward(
        dy, x, indices, pool_windows, layout, kernel_size, stride, padding, dilation, ceil_mode, padding_mode
    )


def adaptive_max_pool(
    x: Array,
    output_size: PerAxis,
    *,
    return_indices: bool = False,
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """Maxima of windows that share out the input evenly. `output_size=1` is global pooling.

    With `return_indices`, returns `(y, indices)`, as `max_pool` does.
    """
    results = call(_plan_forward, {"x": x, "out": out}, (return_indices, adaptive_windows, layout, output_size))
    return tuple(results) if return_indices else results[0]


def adaptive_max_pool_backward(
    dy: Array, x: Array, output_size: PerAxis, *, layout: str = "channels_first", indices: Array | None = None
) -> Array:
    """The gradient of `adaptive_max_pool`. Its `indices` spare the search, and then `x` may be a shape tuple."""
    return _backward(dy, x, indices, adaptive_windows, layout, output_size)


def max_unpool(
    x: Array, indices: Array, output_size: PerAxis, *, layout: str = "channels_first", out: Array | None = None
) -> Array:
    """Put each element at its index, among zeros of size `output_size`. Of repeated indices the last wins."""
    return call(_plan_unpool, {"x": x, "indices": indices, "out": out}, (output_size, layout))[0]


def max_unpool_backward(
    dy: Array, x: Array, indices: Array, output_size: PerAxis, *, layout: str = "channels_first"
) -> Array:
    """The gradient of `max_unpool`. `x` may be a shape tuple."""
    operands = {"x": arrays.array_or_stand_in("x", x, dy), "dy": dy, "indices": indices}
    return call(_plan_unpool_backward, operands, (output_size, layout))[0]
