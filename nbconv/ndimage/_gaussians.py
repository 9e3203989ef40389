"""Smoothing by a Gaussian, and derivatives of the smoothed image."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._descriptions import documented
from nbconv.ops.filters import kinds
from nbconv.ops.filters.arguments import Axes, Modes
from nbconv.ops.filters.operator import filtered

Sigmas: TypeAlias = float | Sequence[float] | np.ndarray


def _reach(truncate: float = 4.0, radius: Any = None) -> tuple[float, Any]:
    return truncate, radius


@documented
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
    """Smooth by a Gaussian, or take a derivative of the smoothed array.

    The arguments are those of `scipy.ndimage.gaussian_filter`. An integer result is truncated after each axis, as in
    SciPy, so pass `output=np.float32` for such images.

    Parameters
    ----------
    {input}
    {sigma}
    order : int or sequence of int, optional
        Which derivative to take along each filtered axis, up to 100. With 0 it only smooths.
    {output}
    {modes}
    {cval}
    {truncate}
    {radius}
    {axes}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    gaussian_filter1d, gaussian_laplace, gaussian_gradient_magnitude, uniform_filter

    Examples
    --------
    >>> nbconv.ndimage.gaussian_filter(np.array([0.0, 0.0, 1.0, 0.0, 0.0]), 0.8).round(2)
    array([0.02, 0.23, 0.5 , 0.23, 0.02])
    """
    return filtered(input, output, nan_policy, axes, {}, kinds.gaussian, (sigma, order, mode, cval, truncate, radius))


@documented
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
    """Smooth by a Gaussian along one axis, or take a derivative of the smoothed array.

    The arguments are those of `scipy.ndimage.gaussian_filter1d`.

    Parameters
    ----------
    {input}
    sigma : float
        The standard deviation, in elements. It must be positive.
    {axis}
    order : int, optional
        Which derivative to take, up to 100. With 0 it only smooths.
    {output}
    {mode}
    {cval}
    {truncate}
    {radius}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    gaussian_filter

    Examples
    --------
    >>> nbconv.ndimage.gaussian_filter1d(3 * np.arange(20.0), 1, order=1)[8:11].round(2)
    array([3., 3., 3.])
    """
    return filtered(
        input, output, nan_policy, axis, {}, kinds.line_gaussian, (sigma, order, mode, cval, truncate, radius)
    )


@documented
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
    """The sum of the second derivatives of the array after it is smoothed by a Gaussian.

    The arguments are those of `scipy.ndimage.gaussian_laplace`. As there, each derivative uses the mode of its own axis
    along every axis.

    Parameters
    ----------
    {input}
    {sigma}
    {output}
    {modes}
    {cval}
    {axes}
    {nan_policy}
    **kwargs
        `truncate` and `radius`, as in `gaussian_filter`.

    Returns
    -------
    {result}

    See Also
    --------
    laplace, gaussian_filter

    Examples
    --------
    >>> nbconv.ndimage.gaussian_laplace(np.array([0.0, 0.0, 1.0, 0.0, 0.0]), 0.8).round(1)
    array([ 0.2,  0.2, -0.8,  0.2,  0.2])
    """
    return filtered(
        input, output, nan_policy, axes, {}, kinds.gaussian_laplacian, (sigma, mode, cval, *_reach(**kwargs))
    )


@documented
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
    """The length of the gradient of the array after it is smoothed by a Gaussian.

    The arguments are those of `scipy.ndimage.gaussian_gradient_magnitude`. The derivatives are taken along `axes`, but
    every axis is smoothed.

    Parameters
    ----------
    {input}
    sigma : float or sequence of float
        The standard deviation, in elements: one for all axes of `input`, or one for each.
    {output}
    {modes}
    {cval}
    {axes}
    {nan_policy}
    **kwargs
        `truncate` and `radius`, as in `gaussian_filter`.

    Returns
    -------
    {result}

    See Also
    --------
    gaussian_filter, sobel

    Examples
    --------
    >>> slope = 3 * np.arange(20.0)[:, None] + 4 * np.arange(20.0)
    >>> print(nbconv.ndimage.gaussian_gradient_magnitude(slope, 1)[10, 10].round(2))
    5.0
    """
    return filtered(
        input, output, nan_policy, axes, {}, kinds.gaussian_gradient, (sigma, mode, cval, *_reach(**kwargs))
    )
