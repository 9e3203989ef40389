"""The mean of a box around each element, and the mean, maximum and minimum of a line."""

from typing import Any

from nbconv.core.filters import MAXIMUM, MEAN, MINIMUM
from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis
from nbconv.ops.filters import kinds
from nbconv.ops.filters.arguments import Axes, Modes
from nbconv.ops.filters.operator import filtered


def uniform_filter(
    input: Array,
    size: PerAxis = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The mean of a box, as `scipy.ndimage.uniform_filter` gives it.

    `size`, `mode` and `origin` are each one value, or one for each of `axes`. The rest is as in `correlate`.
    """
    return filtered(input, output, nan_policy, axes, {}, kinds.box, (MEAN, size, mode, cval, origin))


def uniform_filter1d(
    input: Array,
    size: int,
    axis: int | str = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """`uniform_filter` along one axis."""
    return filtered(input, output, nan_policy, axis, {}, kinds.line_box, (MEAN, size, mode, cval, origin))


def maximum_filter1d(
    input: Array,
    size: int,
    axis: int | str = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """`maximum_filter` along one axis."""
    return filtered(input, output, nan_policy, axis, {}, kinds.line_box, (MAXIMUM, size, mode, cval, origin))


def minimum_filter1d(
    input: Array,
    size: int,
    axis: int | str = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """`minimum_filter` along one axis."""
    return filtered(input, output, nan_policy, axis, {}, kinds.line_box, (MINIMUM, size, mode, cval, origin))
