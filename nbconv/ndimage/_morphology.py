"""Maxima and minima over any footprint, and the grey morphology that is made of them."""

from typing import Any

from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._descriptions import documented
from nbconv.ndimage._footprints import warn_if_both
from nbconv.ops.filters.arguments import Axes, Modes
from nbconv.ops.filters.operator import filtered
from nbconv.ops.filters.selection import box_morphology, morphology


def _apply(name: str, input: Array, size: Any, footprint: Array, structure: Array, *others: Any) -> Array:
    warn_if_both(size, footprint)
    output, *borders, axes, policy = others
    if footprint is None and structure is None:  # With no arrays to take in, a call is quicker.
        return filtered(input, output, policy, axes, {}, box_morphology, (name, size, *borders))
    windows = {"footprint": footprint, "structure": structure}
    return filtered(input, output, policy, axes, windows, morphology, (name, size, *borders))


@documented
def maximum_filter(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The largest value in each window.

    The arguments are those of `scipy.ndimage.maximum_filter`.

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
    minimum_filter, grey_dilation, maximum_filter1d

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.maximum_filter(row, 3)
    array([1, 9, 9, 9, 5, 5, 5, 5, 5], dtype=uint8)
    """
    return _apply("maximum", input, size, footprint, None, output, mode, cval, origin, axes, nan_policy)


@documented
def minimum_filter(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The smallest value in each window.

    The arguments are those of `scipy.ndimage.minimum_filter`.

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
    maximum_filter, grey_erosion, minimum_filter1d

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.minimum_filter(row, 3)
    array([1, 1, 1, 1, 1, 5, 0, 0, 0], dtype=uint8)
    """
    return _apply("erosion", input, size, footprint, None, output, mode, cval, origin, axes, nan_policy)


@documented
def grey_dilation(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    structure: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Spread bright regions: the largest value under the mirrored window.

    The arguments are those of `scipy.ndimage.grey_dilation`.

    Parameters
    ----------
    {input}
    {size}
    {footprint}
    {structure}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    grey_erosion, grey_closing, maximum_filter

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.grey_dilation(row, 3)
    array([1, 9, 9, 9, 5, 5, 5, 5, 5], dtype=uint8)
    """
    return _apply("dilation", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@documented
def grey_erosion(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    structure: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Shrink bright regions: the smallest value under the window.

    The arguments are those of `scipy.ndimage.grey_erosion`.

    Parameters
    ----------
    {input}
    {size}
    {footprint}
    {structure}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    grey_dilation, grey_opening, minimum_filter

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.grey_erosion(row, 3)
    array([1, 1, 1, 1, 1, 5, 0, 0, 0], dtype=uint8)
    """
    return _apply("erosion", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@documented
def grey_opening(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    structure: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Remove bright details that the window does not fit into.

    It is an erosion, and then a dilation. The arguments are those of `scipy.ndimage.grey_opening`.

    Parameters
    ----------
    {input}
    {size}
    {footprint}
    {structure}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    grey_closing, white_tophat

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.grey_opening(row, 3)
    array([1, 1, 1, 1, 5, 5, 5, 0, 0], dtype=uint8)
    """
    return _apply("opening", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@documented
def grey_closing(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    structure: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Fill dark details that the window does not fit into.

    It is a dilation, and then an erosion. The arguments are those of `scipy.ndimage.grey_closing`.

    Parameters
    ----------
    {input}
    {size}
    {footprint}
    {structure}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    grey_opening, black_tophat

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.grey_closing(row, 3)
    array([1, 1, 9, 5, 5, 5, 5, 5, 5], dtype=uint8)
    """
    return _apply("closing", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@documented
def white_tophat(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    structure: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Keep only the bright details that the window does not fit into.

    It is the input less its opening, and so removes an uneven background.
    The arguments are those of `scipy.ndimage.white_tophat`.

    Parameters
    ----------
    {input}
    {size}
    {footprint}
    {structure}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    black_tophat, grey_opening

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.white_tophat(row, 3)
    array([0, 0, 8, 0, 0, 0, 0, 0, 5], dtype=uint8)
    """
    return _apply("white top-hat", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@documented
def black_tophat(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    structure: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Turn the dark details that the window does not fit into bright, and drop all else.

    It is the input's closing less the input. The arguments are those of `scipy.ndimage.black_tophat`.

    Parameters
    ----------
    {input}
    {size}
    {footprint}
    {structure}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    white_tophat, grey_closing

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.black_tophat(row, 3)
    array([0, 0, 0, 4, 0, 0, 0, 5, 0], dtype=uint8)
    """
    return _apply("black top-hat", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)


@documented
def morphological_gradient(
    input: Array,
    size: PerAxis | None = None,
    footprint: Array | None = None,
    structure: Array | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """Outline regions: the dilation less the erosion.

    The arguments are those of `scipy.ndimage.morphological_gradient`.

    Parameters
    ----------
    {input}
    {size}
    {footprint}
    {structure}
    {others}

    Returns
    -------
    {result}

    See Also
    --------
    grey_dilation, grey_erosion

    Examples
    --------
    >>> row = np.array([1, 1, 9, 1, 5, 5, 5, 0, 5], np.uint8)
    >>> nbconv.ndimage.morphological_gradient(row, 3)
    array([0, 8, 8, 8, 4, 0, 5, 5, 5], dtype=uint8)
    """
    return _apply("gradient", input, size, footprint, structure, output, mode, cval, origin, axes, nan_policy)
