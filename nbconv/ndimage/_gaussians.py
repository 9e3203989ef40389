"""Smoothing by a Gaussian, and derivatives of the smoothed image."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis
from nbconv.ops.filters import kinds
from nbconv.ops.filters.arguments import Axes, Modes
from nbconv.ops.filters.operator import filtered

Sigmas: TypeAlias = float | Sequence[float] | np.ndarray


def _reach(truncate: float = 4.0, radius: Any = None) -> tuple[float, Any]:
    return truncate, radius


def gaussian_filter(
    input: Array,
    sigma: Sigmas,
    order: PerAxis = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Smooth by a Gaussian, as `scipy.ndimage.gaussian_filter` does.

    `sigma`, `order`, `mode` and `radius` are each one value, or one for each of `axes`. The rest is as in `correlate`.

    Args:
        sigma: The standard deviation, in elements. Zero leaves an axis alone.
        order: Which derivative to take; 0 only smooths.
        truncate: How far the window reaches on each side, in standard deviations.
        radius: The same in elements. If given, it takes the place of `truncate`.
    """
    return filtered(input, output, nan_policy, axes, {}, kinds.gaussian, (sigma, order, mode, cval, truncate, radius))


def gaussian_filter1d(
    input: Array,
    sigma: float,
    axis: int | str = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    nan_policy: str = "propagate",
) -> Array:
    """`gaussian_filter` along one axis. `sigma` must be positive."""
    return filtered(
        input, output, nan_policy, axis, {}, kinds.line_gaussian, (sigma, order, mode, cval, truncate, radius)
    )


def gaussian_laplace(
    input: Array,
    sigma: Sigmas,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
    **kwargs: Any,
) -> Array:
    """The sum of the smoothed second derivatives along `axes`, as `scipy.ndimage.gaussian_laplace` gives it.

    Each derivative uses its own axis's mode along every axis. `kwargs` may hold `truncate` and `radius`.
    """
    return filtered(
        input, output, nan_policy, axes, {}, kinds.gaussian_laplacian, (sigma, mode, cval, *_reach(**kwargs))
    )


def gaussian_gradient_magnitude(
    input: Array,
    sigma: Sigmas,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
    **kwargs: Any,
) -> Array:
    """The length of the smoothed gradient along `axes`, as `scipy.ndimage.gaussian_gradient_magnitude` gives it.

    Every axis is smoothed, so `sigma` is one value or one for each axis of `input`. The rest is as in
    `gaussian_laplace`.
    """
    return filtered(
        input, output, nan_policy, axes, {}, kinds.gaussian_gradient, (sigma, mode, cval, *_reach(**kwargs))
    )
