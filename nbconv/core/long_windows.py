"""Sliding windows along a very long axis, such as a signal's, without tables of that length.

The middle is folded into rows that share one table. The two ends are joined into one short axis, on which the padding
means what it does on the long one.
"""

from collections.abc import Callable, Sequence

from nbconv.core.program import Program
from nbconv.core.shapes import ZEROS, Axis, ceil_div, narrowed
from nbconv.core.views import View
from nbconv.core.windows import Windows

_MOST_TAPS = 1 << 17  # in an axis' table
_ROW_TAPS = 1 << 13


def _border(axis: Axis) -> int:
    """How many inputs at each end the padding may stand for."""
    return max(axis.before, axis.span - axis.before - axis.input_size, 0) + 1


def _end_windows(axis: Axis) -> int:
    return ceil_div(2 * (_border(axis) + axis.window), axis.stride) + 2


def ends_length(axis: Axis) -> int:
    """About how many inputs the two ends have together."""
    return 2 * _end_windows(axis) * axis.stride


def _row_windows(axis: Axis) -> int:
    """At least two, or else the axis that numbers the rows could be as long as the one that it replaces."""
    return max(_ROW_TAPS // max(axis.kernel, axis.stride), 2)


def long_axis(axes: Sequence[Axis]) -> int | None:
    """The number of one, if there is any."""
    for number, axis in enumerate(axes):
        is_large = axis.output_size * max(axis.kernel, axis.stride) > _MOST_TAPS
        if is_large and axis.output_size > 4 * _end_windows(axis) + 2 * _row_windows(axis):
            return number
    return None


def _with(axes: Sequence[Axis], number: int, *new: Axis) -> tuple[Axis, ...]:
    return (*axes[:number], *new, *axes[number + 1 :])


def transpose_ends(
    program: Program,
    axes: Sequence[Axis],
    number: int,
    windows: View,
    out: View,
    transpose: Callable[[tuple[Axis, ...], View, View], None],
) -> tuple[tuple[Axis, ...], slice]:
    """Apply a transpose of windows to both ends of a long axis. Returns the axes of the middle, and where it lies.

    The views' last axes are the spatial ones. The middle has no border, and is left to the caller.
    """
    axis, place = axes[number], number - len(axes)
    border, kept = _border(axis), _end_windows(axis)
    short = axis._replace(
        input_size=axis.input_size - (axis.output_size - 2 * kept) * axis.stride, output_size=2 * kept
    )
    joined = program.temporary(windows.along(place, slice(2 * kept)).shape, windows.is_complex)
    result = program.temporary(out.along(place, slice(short.input_size)).shape, out.is_complex)
    for end in (slice(kept), slice(-kept, None)):
        program.combine(joined.along(place, end), [(1, windows.along(place, end))])
    transpose(_with(axes, number, short), joined, result)
    for end in (slice(border), slice(-border, None)):
        program.combine(out.along(place, end), [(1, result.along(place, end))])
    middle = axis._replace(input_size=axis.input_size - 2 * border, before=axis.before + border, mode=ZEROS)
    return _with(axes, number, middle), slice(border, -border)


def _in_rows(
    axes: Sequence[Axis], number: int, row: Axis, rows: int, advance: int, x: View, columns: View
) -> tuple[tuple[Axis, ...], View, View]:
    """Views that start at the first row, with one more axis. Each row starts `advance` windows after the last."""
    x = x.windows(3 + number, rows, advance * row.stride, row.input_size)
    columns = columns.windows(3 + len(axes) + number, rows, advance, row.output_size)
    return _with(axes, number, Axis(rows, rows), row), x, columns[(*[slice(None)] * (3 + number), None)]


def im2col(program: Program, axes: Sequence[Axis], x: View, columns: View) -> None:
    """As `Program.im2col`, for axes of any length."""
    if (number := long_axis(axes)) is None:
        program.im2col(axes, x, columns)
        return
    axis, place = axes[number], number - len(axes)
    first, step = _end_windows(axis), _row_windows(axis)
    rows = (axis.output_size - 2 * first) // step
    for end in (slice(0, first), slice(first + rows * step, axis.output_size)):
        local, read = narrowed(axis, end)
        im2col(program, _with(axes, number, local), x.along(place, read), columns.along(place, end))
    row = axis._replace(output_size=step).unpadded
    x, columns = (
        x.along(place, slice(first * axis.stride - axis.before, None)),
        columns.along(place, slice(first, None)),
    )
    im2col(program, *_in_rows(axes, number, row, rows, step, x, columns))


def col2im(program: Program, axes: Sequence[Axis], columns: View, x: View) -> None:
    """As `Program.col2im`, for axes of any length."""
    if (number := long_axis(axes)) is None:
        program.col2im(axes, columns, x)
        return
    place = number - len(axes)
    if axes[number].reads_border:
        axes, middle = transpose_ends(program, axes, number, columns, x, lambda *ends: col2im(program, *ends))
        x = x.along(place, middle)
    axis = axes[number]

    def part(inputs: slice) -> tuple[Axis, slice]:
        read = Windows.sliding(axis)._replace(is_transposed=True).stretch(inputs)
        before = axis.before + inputs.start - read.start * axis.stride
        return Axis(
            inputs.stop - inputs.start, read.stop - read.start, axis.kernel, axis.stride, axis.dilation, before
        ), read

    first, step = axis.window + abs(axis.before), _row_windows(axis)
    stop = min(axis.input_size, (axis.output_size - 1) * axis.stride - axis.before)
    rows = (stop - first) // (step * axis.stride)
    for end in (slice(0, first), slice(first + rows * step * axis.stride, axis.input_size)):
        if end.start < end.stop:
            local, read = part(end)
            col2im(program, _with(axes, number, local), columns.along(place, read), x.along(place, end))
    row, read = part(slice(first, first + step * axis.stride))
    axes, x, columns = _in_rows(
        axes, number, row, rows, step, x.along(place, slice(first, None)), columns.along(place, slice(read.start, None))
    )
    col2im(program, axes, columns, x)
