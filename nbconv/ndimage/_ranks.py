"""Medians, and other values of the sorted window."""

from typing import Any

from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._descriptions import documented
from nbconv.ndimage._footprints import warn_if_both
from nbconv.ops.filters.arguments import Axes
from nbconv.ops.filters.operator import filtered, omits
from nbconv.ops.filters.selection import ranked


def _apply(name: str, value: Any, input: Array, size: Any, footprint: Array, *others: Any) -> Array:
    warn_if_both(size, footprint)
    output, *borders, axes, policy = others
    return filtered(input, output, policy, axes, {"footprint": footprint}, ranked, (name, value, size, *borders))


@documented
def median_filter(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The median of each window.

    Of an even number of values, it is the larger of the middle two.
    The arguments are those of `scipy.ndimage.median_filter`.

    Parameters
    ----------
    {input}
    {size}
    {footprint}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    percentile_filter, rank_filter

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.median_filter(row, 3)
    array([1, 1, 1, 5, 5, 5, 5, 5, 5], dtype=uint8)
    """
    return _apply("percentile", 50, input, size, footprint, output, mode, cval, origin, axes, nan_policy)


@documented
def percentile_filter(
    input: Array,
    percentile: float,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """A percentile of each window.

    Of `n` values, it is the one of rank `int(n * percentile / 100)`, or at most the largest.
    The arguments are those of `scipy.ndimage.percentile_filter`.

    Parameters
    ----------
    {input}
    percentile : float
        From 0 to 100. A negative one counts back from 100.
    {size}
    {footprint}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    median_filter, rank_filter

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.percentile_filter(row, 25, 5)
    array([1, 1, 1, 1, 5, 1, 5, 5, 0], dtype=uint8)
    """
    return _apply("percentile", percentile, input, size, footprint, output, mode, cval, origin, axes, nan_policy)


@documented
def rank_filter(
    input: Array,
    rank: int,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The value at one place in each sorted window.

    It refuses `nan_policy="omit"`, since a fixed rank has no meaning among fewer values.
    The arguments are those of `scipy.ndimage.rank_filter`.

    Parameters
    ----------
    {input}
    rank : int
        0 is the smallest value, and -1 the largest.
    {size}
    {footprint}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    median_filter, percentile_filter

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.rank_filter(row, -2, 5)
    array([1, 1, 5, 5, 5, 5, 5, 5, 5], dtype=uint8)
    """
    if omits(nan_policy):
        raise ValueError('rank_filter cannot take nan_policy="omit"; use percentile_filter')
    return _apply("rank", rank, input, size, footprint, output, mode, cval, origin, axes, nan_policy)
