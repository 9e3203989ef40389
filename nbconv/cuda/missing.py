"""Separates a tile's values from their presence, for an operator that omits missing values."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbconv.core import tables
from nbconv.core.reaches import (
    FIRST,
    HIGH,
    LENGTH,
    LOW,
    MODE,
    READING_COLUMNS,
    SIZE,
    STRIDE,
    Reach,
    reading_table,
)
from nbconv.core.views import View
from nbconv.cuda.conversions import converters, type_code
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import (
    FLOATS,
    Bytes,
    Element,
    Elements,
    Index,
    Kernel,
    Longs,
    Unsigned,
    Variant,
    variants,
)
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

_border_source = device_function(tables.border_source)


class Separation(NamedTuple):
    x: Bytes
    values: Elements
    presence: Elements
    axes: Longs
    rank: Index
    elements: Index
    twin: Index
    x_type: Unsigned
    neutral: Element


def _build_separation(variant: Variant) -> Callable[[Separation], None]:
    element, index, _ = variant

    read = converters(element)[0]

    def separate(job: Separation) -> None:
        at = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if at >= job.elements:
            return
        rest, offset, is_present, is_zero = at, np.int64(0), True, False
        for row in range(0, job.rank * READING_COLUMNS, READING_COLUMNS):
            size = index(job.axes[row + SIZE])
            outer = index(0) if rest < size else index(rest // size)
            position, rest = job.axes[row + FIRST] + (rest - outer * size), outer
            source = _border_source(position, job.axes[row + LENGTH], job.axes[row + MODE])
            is_present = is_present and job.axes[row + LOW] <= position < job.axes[row + HIGH]
            is_zero = is_zero or source < 0
            offset += source * job.axes[row + STRIDE]
        value = element(0)
        if is_present and not is_zero:
            value = read(job.x, offset, job.x_type)
            is_present = not (
                math.isnan(value) or (job.twin != 0 and math.isnan(read(job.x, offset + job.twin, job.x_type)))
            )
        job.values[at] = value if is_present else job.neutral
        job.presence[at] = element(1) if is_present else element(0)

    return separate


SEPARATION = Kernel(_build_separation, variants(FLOATS))


def separate(
    steps: Steps,
    x: View,
    twin: int,
    mask: View | None,
    reaches: Sequence[Reach],
    neutral: float,
    faint: float,
    values: View,
    presence: View,
) -> None:
    """No library has masked arrays on a GPU, and no step here raises an alarm."""
    if not (x.aligned and x.dtype.isnative):
        raise TypeError('on a GPU, nan_policy="omit" needs x to be aligned and in the native byte order; pass a copy')
    job = Separation(
        x=x,
        values=values,
        presence=presence,
        axes=reading_table(x, mask, reaches, values),
        rank=x.ndim,
        elements=values.size,
        twin=twin,
        x_type=type_code(x),
        neutral=neutral,
    )
    steps.launch_threads(SEPARATION, steps.real.type, job, values.size)
