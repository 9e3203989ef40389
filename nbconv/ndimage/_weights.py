"""Correlation and convolution with the caller's weights."""

from typing import Any

from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._descriptions import documented
from nbconv.ops.filters import kinds
from nbconv.ops.filters.arguments import Axes
from nbconv.ops.filters.operator import filtered


@documented
def correlate(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The weighted sum of each window.

    The arguments are those of `scipy.ndimage.correlate`. Complex weights are conjugated. An integer result is
    truncated, and wraps round, as in SciPy. Large kernels go through an FFT.

    Parameters
    ----------
    {input}
    weights : array
        It has one axis for each filtered axis, in ascending order. A weight of zero passes on no NaN.
    {output}
    {mode}
    {cval}
    {origin}
    {axes}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    convolve, correlate1d, nbconv.conv

    Examples
    --------
    >>> nbconv.ndimage.correlate(np.array([0.0, 0.0, 1.0, 0.0, 0.0]), [1, 2, 3])
    array([0., 3., 2., 1., 0.])
    """
    return filtered(
        input, output, nan_policy, axes, {"weights": weights}, kinds.correlation, (mode, cval, origin, False)
    )


@documented
def convolve(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The weighted sum of each window, with the weights mirrored.

    The arguments are those of `scipy.ndimage.convolve`. `origin` is mirrored too, and nothing is conjugated. An integer
    result is truncated, and wraps round, as in SciPy. Large kernels go through an FFT.

    Parameters
    ----------
    {input}
    weights : array
        It has one axis for each filtered axis, in ascending order. A weight of zero passes on no NaN.
    {output}
    {mode}
    {cval}
    {origin}
    {axes}
    {nan_policy}

    Returns
    -------
    {result}

    See Also
    --------
    correlate, convolve1d, nbconv.conv

    Examples
    --------
    >>> nbconv.ndimage.convolve(np.array([0.0, 0.0, 1.0, 0.0, 0.0]), [1, 2, 3])
    array([0., 1., 2., 3., 0.])
    """
    return filtered(
        input, output, nan_policy, axes, {"weights": weights}, kinds.correlation, (mode, cval, origin, True)
    )


@documented
def correlate1d(
    input: Array,
    weights: Array,
    axis: int | str = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """The weighted sum of each window along one axis.

    The arguments are those of `scipy.ndimage.correlate1d`. An integer result is truncated, and wraps round, as in
    SciPy.

    Parameters
    ----------
    {input}
    weights : array
        It has one axis. Here a real weight of zero does pass on a NaN.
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
    convolve1d, correlate

    Examples
    --------
    >>> nbconv.ndimage.correlate1d(np.array([[1, 4, 9, 16]]), [-1, 1])
    array([[0, 3, 5, 7]])
    """
    return filtered(
        input, output, nan_policy, axis, {"weights": weights}, kinds.line_correlation, (mode, cval, origin, False)
    )


@documented
def convolve1d(
    input: Array,
    weights: Array,
    axis: int | str = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """The weighted sum of each window along one axis, with the weights mirrored.

    The arguments are those of `scipy.ndimage.convolve1d`. An integer result is truncated, and wraps round, as in SciPy.

    Parameters
    ----------
    {input}
    weights : array
        It has one axis. Here a real weight of zero does pass on a NaN.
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
    correlate1d, convolve

    Examples
    --------
    >>> nbconv.ndimage.convolve1d(np.array([0.0, 0.0, 1.0, 0.0, 0.0]), [1, 2, 3])
    array([0., 1., 2., 3., 0.])
    """
    return filtered(
        input, output, nan_policy, axis, {"weights": weights}, kinds.line_correlation, (mode, cval, origin, True)
    )
