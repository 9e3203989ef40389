"""One thread for each patch of neighbouring outputs, for kernels whose windows are unrolled. No index is tabled.

A patch lies in one plane of `(N, C, layers, rows, columns)`. Neighbouring threads follow the result's memory.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import advanced, device_function, load_if_below, unrolled
from nbconv.cuda.runtime.kernels import Divisor, Elements, Index, Variant, divider

# Each shape of window is compiled on its own, which small arrays would never repay.
LEAST_OUTPUTS = 1 << 14
_LEAST_FILL = 0.5


def _with_three_axes(view: View) -> View:
    return view[(slice(None), slice(None), *[None] * (5 - view.ndim))]


class Volume(NamedTuple):
    """Strides are in elements."""

    data: Elements
    sample: Index
    channel: Index
    layer: Index
    row: Index
    column: Index
    depth: Index
    height: Index
    width: Index

    @classmethod
    def of(cls, view: View) -> "Volume":
        view = _with_three_axes(view)
        strides = [
            stride // view.dtype.itemsize * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)
        ]
        sample, channel, layer, row, column = strides
        depth, height, width = view.shape[2:]
        return cls(view, sample, channel, layer, row, column, depth, height, width)


class Patches(NamedTuple):
    threads: Index
    inner_channels: Divisor  # all of them if they are last in memory, and otherwise one
    columns: Divisor
    rows: Divisor
    layers: Divisor
    outer_channels: Divisor

    @classmethod
    def over(cls, out: View, rows: int, columns: int) -> "Patches":
        out = _with_three_axes(out)
        inner = out.shape[1] if out.has_channels_innermost else 1
        across = ceil_div(out.shape[-1], columns), ceil_div(out.shape[-2], rows)
        counts = inner, *across, out.shape[2], out.shape[1] // inner
        return cls(out.shape[0] * math.prod(counts), *map(Divisor.of, counts))


def suit(x: View, out: View, rows: int, columns: int) -> bool:
    """Whether the arrays are real images or volumes, large enough, and mostly fill their patches."""
    if x.is_complex or out.is_complex or out.ndim not in (4, 5) or out.size < LEAST_OUTPUTS:
        return False
    return bool(out.size >= _LEAST_FILL * Patches.over(out, rows, columns).threads * rows * columns)


def locator(variant: Variant) -> Callable[..., Any]:
    """For kernels: a thread's sample (-1 if it has no patch), channel and layer, and its patch's row and column."""
    divide, index = divider(variant), variant.index

    @device_function
    def locate(patches: Patches, block: Any, thread: Any) -> Any:
        number = index(block * index(THREADS) + thread)
        rest, inner = divide(number, patches.inner_channels)
        rest, column = divide(rest, patches.columns)
        rest, row = divide(rest, patches.rows)
        rest, layer = divide(rest, patches.layers)
        sample, outer = divide(rest, patches.outer_channels)
        return sample if number < patches.threads else index(-1), index(inner + outer), layer, row, column

    return locate


def row_reader(variant: Variant, count: int, outside: Any) -> Callable[..., None]:
    """For kernels: reads `count` neighbours in a row of a plane. Those that lie beyond its edges are `outside`."""
    index = variant.index

    @device_function
    def read(j: int, x: Volume, start: Any, row: Any, left: Any, values: Any) -> None:
        # A column that is outside has no rows, so that one comparison tests both.
        height = x.height if (index(left + j) >= 0) & (index(left + j) < x.width) else index(0)
        values[j] = load_if_below(advanced(start, index((left + j) * x.column)), row, height, outside)

    read_all = unrolled(count, read)

    @device_function
    def read_row(x: Volume, plane: Any, row: Any, left: Any, values: Any) -> None:
        read_all((x, advanced(plane, index(row * x.row)), index(row), left, values))

    return read_row


def writer(variant: Variant, rows: int, columns: int) -> Callable[..., None]:
    """For kernels: stores as much of a patch as lies in the result."""
    index = variant.index

    @device_function
    def write_row(i: int, out: Volume, corner: Any, rows_left: Any, columns_left: Any, values: Any) -> None:
        if i < rows_left:
            start = advanced(corner, index(i * out.row))
            for j in range(columns):
                if j == 0 or j < columns_left:
                    advanced(start, index(j * out.column))[0] = values[i * columns + j]

    write_rows = unrolled(rows, write_row)

    @device_function
    def write(out: Volume, place: Any, values: Any) -> None:
        sample, channel, layer, row, column = place
        top, left = index(row * rows), index(column * columns)
        offset = sample * out.sample + channel * out.channel + layer * out.layer + top * out.row + left * out.column
        write_rows((out, advanced(out.data, index(offset)), index(out.height - top), index(out.width - left), values))

    return write
