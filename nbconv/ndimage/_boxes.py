"""The mean of a box around each element, and the mean, maximum and minimum of a line."""

from typing import Any

from nbconv.core.filters import MAXIMUM, MEAN, MINIMUM
from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._descriptions import documented
from nbconv.ops.filters import kinds
from nbconv.ops.filters.arguments import Axes, Modes
from nbconv.ops.filters.operator import filtered


@documented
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
    """The mean of a box around each element.

    The arguments are those of `scipy.ndimage.uniform_filter`. Unlike there, a NaN reaches only the windows that hold
    it.

    Parameters
    ----------
    {input}
    {size}
    {output}
    {modes}
    {cval}
    {origin}
    {axes}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    uniform_filter1d, gaussian_filter, nbconv.avg_pool

    Examples
    --------
    >>> nbconv.ndimage.uniform_filter(np.array([0.0, 0.0, 6.0, 0.0, 0.0]), 3)
    array([0., 2., 2., 2., 0.])
    """
    return filtered(input, output, nan_policy, axes, {}, kinds.box, (MEAN, size, mode, cval, origin))


@documented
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
    """The mean of each window along one axis.

    The arguments are those of `scipy.ndimage.uniform_filter1d`.

    Parameters
    ----------
    {input}
    size : int
        The window's length.
    {axis}
    {output}
    {mode}
    {cval}
    {origin}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    uniform_filter

    Examples
    --------
    >>> nbconv.ndimage.uniform_filter1d(np.array([[3.0, 6.0, 0.0, 3.0]]), 3)
    array([[4., 3., 3., 2.]])
    """
    return filtered(input, output, nan_policy, axis, {}, kinds.line_box, (MEAN, size, mode, cval, origin))


@documented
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
    """The largest value of each window along one axis.

    The arguments are those of `scipy.ndimage.maximum_filter1d`.

    Parameters
    ----------
    {input}
    size : int
        The window's length.
    {axis}
    {output}
    {mode}
    {cval}
    {origin}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    maximum_filter

    Examples
    --------
    >>> nbconv.ndimage.maximum_filter1d(np.array([2, 8, 0, 4, 1, 9]), 3)
    array([8, 8, 8, 4, 9, 9])
    """
    return filtered(input, output, nan_policy, axis, {}, kinds.line_box, (MAXIMUM, size, mode, cval, origin))


@documented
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
    """The smallest value of each window along one axis.

    The arguments are those of `scipy.ndimage.minimum_filter1d`.

    Parameters
    ----------
    {input}
    size : int
        The window's length.
    {axis}
    {output}
    {mode}
    {cval}
    {origin}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    minimum_filter

    Examples
    --------
    >>> nbconv.ndimage.minimum_filter1d(np.array([2, 8, 0, 4, 1, 9]), 3)
    array([2, 0, 0, 0, 1, 1])
    """
    return filtered(input, output, nan_policy, axis, {}, kinds.line_box, (MINIMUM, size, mode, cval, origin))
