"""How large a block's values are in each window. A transform's error is in proportion to the block's largest."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbconv.core.shapes import Axis, Shape
from nbconv.core.views import DType

_SAMPLES = 16  # in a window, for a quick look
_TAIL = 0.1  # of the weights' size, at each end of an axis


def error_bound(real: DType) -> float:
    """Of a block's outputs, as a share of its largest input times the weights' total size."""
    return 8 * float(np.finfo(real).eps)


def largest_ratio(transformed: DType, real: DType) -> float:
    """How far a window's largest value may be below the block's, for results in `real` to be within their bound."""
    return (1e-4 if real.itemsize == 4 else 1e-12) / error_bound(transformed)


def _cut(axis: int, start: int | None, stop: int | None, step: int | None = None) -> Any:
    """Along an axis that is counted from the end."""
    return ..., slice(start, stop, step), *[slice(None)] * (-axis - 1)


def _sliding_maxima(values: np.ndarray, axis: int, taps: int, step: int) -> np.ndarray:
    """Each pass doubles the window."""
    covered = 1
    while covered < taps:
        shift = min(covered, taps - covered)
        values = np.maximum(values[_cut(axis, None, -shift * step)], values[_cut(axis, shift * step, None)])
        covered += shift
    return values


def window_maxima(magnitudes: np.ndarray, axes: Sequence[Axis], sizes: Shape) -> np.ndarray:
    """For each of so many outputs. NaN is kept."""
    for number, (axis, size) in enumerate(zip(axes, sizes, strict=True), -len(axes)):
        used = magnitudes[_cut(number, None, axis._replace(output_size=size).span)]
        magnitudes = _sliding_maxima(used, number, axis.kernel, axis.dilation)[_cut(number, None, None, axis.stride)]
    return magnitudes


def core_of(weights: np.ndarray, rank: int) -> list[range]:
    """Along each axis, the taps that hold all but the tails of the weights."""
    sizes, core = np.abs(weights), []
    for axis in range(weights.ndim - rank, weights.ndim):
        totals = sizes.sum(tuple(other for other in range(weights.ndim) if other != axis), np.float64).cumsum()
        first, last = np.searchsorted(totals, [_TAIL * totals[-1], (1 - _TAIL) * totals[-1]]).clip(0, len(totals) - 1)
        core.append(range(first, last + 1))
    return core


def faint_windows(
    values: np.ndarray, least: np.ndarray, axes: Sequence[Axis], sizes: Shape, taps: Sequence[range]
) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
    """Which groups have a window that may hold no value as large as their `least` under these taps; and a function
    that says which windows.

    It looks at only a sample of `(groups, channels, *shape)`, so is quick, but may doubt a window that is sound.
    """
    rank = len(axes)
    per_axis = math.ceil(_SAMPLES ** (1 / rank))
    gaps = [max(len(used) // per_axis, 1) if axis.dilation == 1 else 1 for axis, used in zip(axes, taps, strict=True)]
    sample: Any = (..., *(slice(None, None, gap) for gap in gaps))
    largest, places = np.abs(values[sample]).max(1), []
    for number, (axis, size, used, gap) in enumerate(zip(axes, sizes, taps, gaps, strict=True), -rank):
        first, last = (-(-(output * axis.stride + used.start * axis.dilation) // gap) for output in (0, size - 1))
        largest = _sliding_maxima(largest, number, len(used) // gap, axis.dilation)[_cut(number, first, last + 1)]
        places.append((axis.stride, used.start * axis.dilation, gap, first))
    is_faint = largest < least.reshape(-1, *[1] * rank)

    def by_output() -> np.ndarray:
        spread = is_faint
        for number in range(-1, -rank - 1, -1):  # The last axis is slowest to take along, so goes while it is small.
            stride, shift, gap, first = places[number]
            spread = spread.take(-(-(np.arange(sizes[number]) * stride + shift) // gap) - first, number)
        return np.asarray(spread)

    return is_faint.reshape(len(values), -1).any(1), by_output


def extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's least value, and its largest magnitude. Both are NaN if any value is."""
    flat = values.reshape(len(values), -1)
    lowest = flat.min(1)
    return lowest, np.maximum(flat.max(1), -lowest)
