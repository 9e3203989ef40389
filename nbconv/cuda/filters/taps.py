"""The job that a pass's kernels share, and how a thread finds the values in its window."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbconv.core import tables
from nbconv.core.filters import (
    AS_IT_IS,
    VALUES,
)
from nbconv.cuda.conversions import converters
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import (
    Bytes,
    Element,
    Elements,
    Index,
    Longs,
    Unsigned,
    Variant,
)

# The columns of `Job.axes`. `FIRST` is where the first output's window starts, and `ORIGIN` where the source does.
SIZE, FIRST, WIDTH, LENGTH, MODE, ORIGIN, STRIDE, TAP_COLUMN, AXIS_COLUMNS = range(9)

_border_source = device_function(tables.border_source)


class Job(NamedTuple):
    source: Bytes
    source_type: Unsigned
    twin: Index  # bytes to the other part of a complex number, if a NaN there makes this part missing
    reading: Unsigned
    out: Elements  # C-ordered
    count: Index
    axes: Longs  # innermost first
    rank: Index
    # A row for each tap, and then for each one's mirror image: its offset from the window's start where the window
    # holds no padding, and then its position along each of the window's axes.
    taps: Longs
    tap_columns: Index
    tap_count: Index
    weights: Elements
    method: Unsigned
    omits: Unsigned
    heaviest: Index
    total: Element
    sign: Element  # as in `Weighing`; for a maximum or minimum, 1 if the weights are heights
    fill: Element
    divisor: Element
    truncates: Unsigned
    least: Element  # Results wrap into the `modulus` whole numbers from this one on, unless those are none.
    modulus: Element
    ranks: Longs  # for each number of values present
    flipped: Element  # the bits to invert, so that integers compare as signed ones


@device_function
def is_nan(value: Any) -> bool:
    return value != value  # type: ignore[no-any-return]


def readers(variant: Variant) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`locate` and `value_at`."""
    real, index, _ = variant
    read, is_floating = converters(real)[0], real is not np.int64
    nan = math.nan if is_floating else 0

    @device_function
    def locate(job: Job, output: Any, tap: int) -> tuple[Any, bool, bool]:
        """A tap's offset, or with -1, the window's; whether it is the fill; and whether the window is all inside."""
        offset, is_fill, is_inside = np.int64(0), False, True
        for row in range(0, job.rank * AXIS_COLUMNS, AXIS_COLUMNS):
            size, length, width = index(job.axes[row + SIZE]), job.axes[row + LENGTH], job.axes[row + WIDTH]
            outer = index(0) if output < size else index(output // size)
            position, output = job.axes[row + FIRST] + (output - outer * size), outer
            if width > 1:
                is_inside = is_inside and 0 <= position <= length - width
                position += job.taps[tap * job.tap_columns + job.axes[row + TAP_COLUMN]] if tap >= 0 else 0
            source = _border_source(position, length, job.axes[row + MODE])
            is_fill, source = is_fill or source < 0, source - job.axes[row + ORIGIN]
            offset += (source + (length if source < 0 else -length if source >= length else 0)) * job.axes[row + STRIDE]
        return offset, is_fill, is_inside

    @device_function
    def value_at(job: Job, output: Any, start: Any, is_inside: bool, tap: int) -> Any:
        offset, is_fill = start + job.taps[tap * job.tap_columns], False
        if not is_inside:
            offset, is_fill, _ = locate(job, output, tap)
        value = job.fill if is_fill else read(job.source, offset, job.source_type)
        if not is_floating:
            return value
        if job.twin != 0 and not is_fill and is_nan(read(job.source, offset + job.twin, job.source_type)):
            value = real(nan)
        if job.reading == AS_IT_IS:
            return value
        return real(0) if value != value else value if job.reading == VALUES else real(1)

    return locate, value_at
