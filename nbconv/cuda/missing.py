"""The steps on either side of an operator that omits missing values. `dispatch.missing` says what they do."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
    stride_table,
)
from nbconv.core.views import View
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import device_function, typed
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

TILE_ELEMENTS = 1 << 30  # as many as memory allows, since each tile costs three launches

_OUT, _SUMS, _SCALE, _BIAS, _STRIDE_COLUMNS = 1, 2, 3, 4, 5

_border_source = device_function(tables.border_source)


class Separation(NamedTuple):
    x: Bytes
    values: Elements
    presence: Elements
    axes: Longs
    rank: Index
    elements: Index
    twin: Index
    item_size: Unsigned
    neutral: Element


def _build_separation(variant: Variant) -> Callable[[Separation], None]:
    element, index, _ = variant

    @device_function
    def read(job: Separation, offset: Any) -> Any:
        if job.item_size == 4:
            return element(typed(job.x, offset, np.float32)[0])
        if job.item_size == 2:
            return element(np.float32(typed(job.x, offset, np.float16)[0]))
        return element(typed(job.x, offset, np.float64)[0])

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
            value = read(job, offset)
            is_present = not (math.isnan(value) or (job.twin != 0 and math.isnan(read(job, offset + job.twin))))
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
    values: View,
    presence: View,
) -> None:
    """No library has masked arrays on a GPU."""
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
        item_size=x.dtype.itemsize,
        neutral=neutral,
    )
    steps.launch_threads(SEPARATION, steps.real.type, job, values.size)


class Division(NamedTuple):
    out: Elements
    sums: Elements
    weights: Elements
    scale: Elements
    bias: Elements
    axes: Longs
    rank: Index
    elements: Index
    has_scale: Unsigned
    has_bias: Unsigned
    factor: Element


def _build_division(variant: Variant) -> Callable[[Division], None]:
    element, index, _ = variant

    def divide(job: Division) -> None:
        rest = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if rest >= job.elements:
            return
        out = sums = scale = bias = np.int64(0)
        for row in range(0, job.rank * _STRIDE_COLUMNS, _STRIDE_COLUMNS):
            size = index(job.axes[row])
            outer = index(0) if rest < size else index(rest // size)
            position, rest = rest - outer * size, outer
            out += position * job.axes[row + _OUT]
            sums += position * job.axes[row + _SUMS]
            scale += position * job.axes[row + _SCALE]
            bias += position * job.axes[row + _BIAS]
        weight = job.weights[sums]
        result = job.sums[sums] / weight * (job.factor * job.scale[scale] if job.has_scale else job.factor)
        if job.has_bias:
            result += job.bias[bias]
        job.out[out] = result if weight > 0 else element(math.nan)

    return divide


DIVISION = Kernel(_build_division, variants(FLOATS))


def divide(
    steps: Steps, sums: View, weights: View, factor: float, scale: View | None, bias: View | None, out: View
) -> None:
    axes = stride_table(out, sums, scale or sums, bias or sums)
    job = Division(
        out=out,
        sums=sums,
        weights=weights,
        scale=scale or sums,
        bias=bias or sums,
        axes=axes,
        rank=len(axes),
        elements=out.size,
        has_scale=scale is not None,
        has_bias=bias is not None,
        factor=factor,
    )
    steps.launch_threads(DIVISION, steps.real.type, job, out.size)
