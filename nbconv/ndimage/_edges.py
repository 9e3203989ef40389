"""Derivatives by differences of neighbours."""

from typing import Any

from nbconv.core.program import Array
from nbconv.ndimage._descriptions import documented
from nbconv.ops.filters import kinds
from nbconv.ops.filters.arguments import Axes, Modes
from nbconv.ops.filters.operator import filtered


@documented
def laplace(
    input: Array,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The sum of the second differences along the filtered axes.

    The arguments are those of `scipy.ndimage.laplace`.

    Parameters
    ----------
    {input}
    {output}
    {modes}
    {cval}
    {axes}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    gaussian_laplace, sobel

    Examples
    --------
    >>> nbconv.ndimage.laplace(np.array([0.0, 0.0, 1.0, 0.0, 0.0]))
    array([ 0.,  1., -2.,  1.,  0.])
    """
    return filtered(input, output, nan_policy, axes, {}, kinds.second_differences, (mode, cval))


@documented
def sobel(
    input: Array,
    axis: int | str = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """The central difference along one axis, smoothed by [1, 2, 1] along the others.

    The arguments are those of `scipy.ndimage.sobel`. The result is signed, so pass `output=np.float32` for an unsigned
    image.

    Parameters
    ----------
    {input}
    axis : int or str, optional
        The axis of the difference; by default, the last. A `DataArray`'s may be named.
    {output}
    {modes}
    {cval}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    prewitt, gaussian_gradient_magnitude

    Examples
    --------
    >>> nbconv.ndimage.sobel(np.array([[0, 0, 1, 1], [0, 0, 1, 1]]))
    array([[0, 4, 4, 0],
           [0, 4, 4, 0]])
    """
    return filtered(input, output, nan_policy, axis, {}, kinds.smoothed_difference, (2, mode, cval))


@documented
def prewitt(
    input: Array,
    axis: int | str = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """The central difference along one axis, smoothed by [1, 1, 1] along the others.

    The arguments are those of `scipy.ndimage.prewitt`. The result is signed, so pass `output=np.float32` for an
    unsigned image.

    Parameters
    ----------
    {input}
    axis : int or str, optional
        The axis of the difference; by default, the last. A `DataArray`'s may be named.
    {output}
    {modes}
    {cval}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    sobel, gaussian_gradient_magnitude

    Examples
    --------
    >>> nbconv.ndimage.prewitt(np.array([[0, 0, 1, 1], [0, 0, 1, 1]]))
    array([[0, 3, 3, 0],
           [0, 3, 3, 0]])
    """
    return filtered(input, output, nan_policy, axis, {}, kinds.smoothed_difference, (1, mode, cval))
