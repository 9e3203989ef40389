"""Correlation and convolution with the caller's weights."""

from typing import Any

from nbconv.core.program import Array
from nbconv.dispatch.options import PerAxis
from nbconv.ops.filters import kinds
from nbconv.ops.filters.arguments import Axes
from nbconv.ops.filters.operator import filtered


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
    """Correlate an image or volume with `weights`, as `scipy.ndimage.correlate` does.

    Args:
        weights: Has one axis for each filtered axis, in ascending order. Zeros are skipped, so they pass on no NaN.
            Complex weights are conjugated.
        output: An array to write, which may be `input` itself; or the result's dtype, by default that of `input`.
            An integer result is summed in float64 and truncated.
        mode: What lies beyond the edges: "reflect", "constant", "nearest", "mirror" or "wrap";
            or "grid-mirror", "grid-constant" or "grid-wrap".
        cval: The value beyond the edges in mode "constant".
        origin: Shifts the window towards the start; one integer, or one for each filtered axis.
        axes: The axes to filter; by default, all. A DataArray's may be named.
        nan_policy: "omit" leaves out NaN and masked values, and gives their weight to the others.
    """
    return filtered(
        input, output, nan_policy, axes, {"weights": weights}, kinds.correlation, (mode, cval, origin, False)
    )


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
    """Convolve an image or volume with `weights`, as `scipy.ndimage.convolve` does.

    The arguments are those of `correlate`. The window is mirrored, `origin` with it, and nothing is conjugated.
    """
    return filtered(
        input, output, nan_policy, axes, {"weights": weights}, kinds.correlation, (mode, cval, origin, True)
    )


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
    """`correlate` along one axis, as in `scipy.ndimage.correlate1d`. Here real weights of zero do pass on a NaN."""
    return filtered(
        input, output, nan_policy, axis, {"weights": weights}, kinds.line_correlation, (mode, cval, origin, False)
    )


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
    """`convolve` along one axis, as in `scipy.ndimage.convolve1d`. Here real weights of zero do pass on a NaN."""
    return filtered(
        input, output, nan_policy, axis, {"weights": weights}, kinds.line_correlation, (mode, cval, origin, True)
    )
