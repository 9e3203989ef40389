"""Average pooling and unpooling, and the windows that all pools share."""

from collections.abc import Sequence
from typing import Any

from nbconv.core import tables
from nbconv.core.program import Array
from nbconv.core.shapes import Axis, Shape, has_empty_window
from nbconv.core.tables import Taps
from nbconv.dispatch import arrays
from nbconv.dispatch.options import Padding, PerAxis, flag, layout_named, per_axis, sizes_argument
from nbconv.ops import separable
from nbconv.ops.windows import Window


def pool_window(rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    kernel = per_axis("kernel_size", kernel_size, rank)
    return Window.parse(kernel, kernel if stride is None else stride, padding, dilation)


def pool_axis(window: Window, number: int, length: int, ceil_mode: bool) -> Axis:
    axis = window.axis("x", number, length, ceil_mode)
    if has_empty_window(axis):
        raise ValueError(
            f"along spatial axis {number}, a window holds no element of x (length {length}, kernel {axis.kernel}, "
            f"dilation {axis.dilation}, padding {window.pads(number, length)}); use less padding"
        )
    return axis


def pool_windows(
    lengths: Shape,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    count_include_pad: Any = False,
) -> list[Taps]:
    window = pool_window(len(lengths), kernel_size, stride, padding, dilation)
    ceil_mode, include = flag("ceil_mode", ceil_mode), flag("count_include_pad", count_include_pad)
    axes = [pool_axis(window, number, length, ceil_mode) for number, length in enumerate(lengths)]
    return [
        tables.window_means(axis, window.pads(i, axis.input_size) if include else (0, 0)) for i, axis in enumerate(axes)
    ]


def adaptive_windows(lengths: Shape, output_size: Any) -> list[Taps]:
    return list(map(tables.adaptive_means, lengths, sizes_argument("output_size", output_size, len(lengths))))


def unpooling(lengths: Shape, kernel_size: Any, stride: Any, padding: Any, output_size: Any) -> list[Taps]:
    window = pool_window(len(lengths), kernel_size, stride, padding, 1)
    defaults = [window.transposed_size(number, length) for number, length in enumerate(lengths)]
    sizes = defaults if output_size is None else sizes_argument("output_size", output_size, len(lengths))
    axes = []
    for number, (length, size, default, step) in enumerate(zip(lengths, sizes, defaults, window.stride, strict=True)):
        allowed = range(default - step + 1, default + (1 if window.padding == "same" else step))
        axes.append(window.transposed_axis(number, length, size, allowed))
    return [tables.window_sums(axis).transposed for axis in axes]


def pool_shape(
    x_shape: Sequence[int | None],
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "channels_first",
) -> tuple[int | None, ...]:
    """The shape of `max_pool`'s or `avg_pool`'s result, or the error that it would raise. An unknown size is None."""
    order, shape = layout_named(layout), arrays.partial_shape("x_shape", x_shape)
    lengths = separable.spatial_lengths("x", shape, order)
    window, ceil_mode = pool_window(len(lengths), kernel_size, stride, padding, dilation), flag("ceil_mode", ceil_mode)
    flag("count_include_pad", count_include_pad)
    sizes = (
        None if length is None else pool_axis(window, i, length, ceil_mode).output_size
        for i, length in enumerate(lengths)
    )
    return order.shape_out((*order.shape_in(shape)[:2], *sizes))


def avg_pool(
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """The mean of each window. `stride` defaults to the kernel.

    `count_include_pad` counts padding in the divisor. `ceil_mode` adds a last window that hangs over
    the end, if it starts inside the input; the overhang is never counted.
    """
    return separable.forward(
        x, out, pool_windows, layout, kernel_size, stride, padding, dilation, ceil_mode, count_include_pad
    )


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
    layout: str = "channels_first",
) -> Array:
    """The gradient of `avg_pool`. `x` may be a shape tuple."""
    return separable.backward(
        dy, x, pool_windows, layout, kernel_size, stride, padding, dilation, ceil_mode, count_include_pad
    )


def adaptive_avg_pool(
    x: Array, output_size: PerAxis, *, layout: str = "channels_first", out: Array | None = None
) -> Array:
    """Means of windows that share out the input evenly. `output_size=1` is global pooling."""
    return separable.forward(x, out, adaptive_windows, layout, output_size)


def adaptive_avg_pool_backward(dy: Array, x: Array, output_size: PerAxis, *, layout: str = "channels_first") -> Array:
    """The gradient of `adaptive_avg_pool`. `x` may be a shape tuple."""
    return separable.backward(dy, x, adaptive_windows, layout, output_size)


def unpool(
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """Add each element to every position of its window: the transpose of sum pooling.

    The size is `stride * (L - 1) + k - before - after`; `output_size` may differ from it by less than a stride.
    """
    return separable.forward(x, out, unpooling, layout, kernel_size, stride, padding, output_size)


def unpool_backward(
    dy: Array,
    x: Array,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    layout: str = "channels_first",
) -> Array:
    """The gradient of `unpool`. `x` may be a shape tuple."""
    return separable.backward(dy, x, unpooling, layout, kernel_size, stride, padding, output_size)
