"""Derivatives by differences of neighbours."""

from typing import Any

from nbconv.core.program import Array
from nbconv.ops.filters import kinds
from nbconv.ops.filters.arguments import Axes, Modes
from nbconv.ops.filters.operator import filtered


def laplace(
    input: Array,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The sum of the second differences along `axes`, as `scipy.ndimage.laplace` gives it."""
    return filtered(input, output, nan_policy, axes, {}, kinds.second_differences, (mode, cval))


def sobel(
    input: Array,
    axis: int | str = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """The central difference along `axis`, smoothed by [1, 2, 1] along the others, as in `scipy.ndimage.sobel`."""
    return filtered(input, output, nan_policy, axis, {}, kinds.smoothed_difference, (2, mode, cval))


def prewitt(
    input: Array,
    axis: int | str = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """The central difference along `axis`, smoothed by [1, 1, 1] along the others, as in `scipy.ndimage.prewitt`."""
    return filtered(input, output, nan_policy, axis, {}, kinds.smoothed_difference, (1, mode, cval))
