"""Correlation and convolution with the caller's weights."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType
from nbconv.dispatch import options
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._arguments import Axes, fill_value, padding_mode, window_pad
from nbconv.ndimage._datasets import takes_datasets
from nbconv.ndimage._image import Image
from nbconv.ndimage._passes import Pass
from nbconv.ndimage._separable import Chain
from nbconv.ndimage._stencil import Stencil

_MOST_REMEMBERED_WEIGHTS = 4096
_SCALARS = frozenset((int, float, str, type(None)))


@takes_datasets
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
    """Correlate an image or volume of 1 to 5 axes with `weights`, as `scipy.ndimage.correlate` does.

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
    return _filter(input, weights, output, mode, cval, origin, axes, nan_policy, flipped=False)


@takes_datasets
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
    """Convolve an image or volume of 1 to 5 axes with `weights`, as `scipy.ndimage.convolve` does.

    The arguments are those of `correlate`. The window is mirrored, `origin` with it, and nothing is conjugated.
    """
    return _filter(input, weights, output, mode, cval, origin, axes, nan_policy, flipped=True)


@takes_datasets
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
    return _filter_line(Image(input, nan_policy), weights, axis, output, mode, cval, origin, flipped=False)


@takes_datasets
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
    return _filter_line(Image(input, nan_policy), weights, axis, output, mode, cval, origin, flipped=True)


def _filter(
    input: Array,
    weights: Array,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    nan_policy: Any,
    flipped: bool,
) -> Array:
    is_plain = (
        type(input) is type(weights) is np.ndarray
        and weights.size <= _MOST_REMEMBERED_WEIGHTS
        and weights.dtype.kind in "biuf"
        and _SCALARS.issuperset(map(type, (mode, cval, origin, axes, nan_policy)))
    )
    if not is_plain:
        image = Image(input, nan_policy)
        return image.filtered(_stencil(image, weights, mode, cval, origin, axes, flipped), output)
    stencil = _remembered(
        input.ndim, input.dtype, weights.tobytes(), weights.shape, weights.dtype, mode, cval, origin, axes, flipped
    )
    if output is None and nan_policy == "propagate" and (result := stencil.in_one_call(input)) is not None:
        return result
    return Image(input, nan_policy).filtered(stencil, output)


@lru_cache(maxsize=64, typed=True)
def _remembered(rank: int, data: DType, values: bytes, shape: Shape, dtype: DType, *arguments: Any) -> Stencil:
    """Checking the arguments takes longer than filtering a small image."""
    image = Image(np.empty((0,) * rank, data), "propagate")
    return _stencil(image, np.frombuffer(values, dtype).reshape(shape), *arguments)


def _stencil(image: Image, weights: Array, mode: Any, cval: Any, origin: Any, axes: Any, flipped: bool) -> Stencil:
    axes = image.axes(axes)
    w = np.expand_dims(image.weights(weights, axes), tuple(axis for axis in range(image.rank) if axis not in axes))
    pads = _pads(w.shape, origin, axes)
    w = np.nan_to_num(w.astype(complex if w.dtype.kind == "c" else float), nan=0, posinf=np.inf, neginf=-np.inf)
    w, pads = (np.flip(w), [(after, before) for before, after in pads]) if flipped else (w.conj(), pads)
    mode, fill = padding_mode(mode), fill_value(cval, image.dtype)
    return Stencil(w.copy(), pads, mode, fill if mode == "zeros" else 0.0)


def _pads(kernel: Shape, origin: Any, axes: list[int]) -> Sequence[tuple[int, int]]:
    # SciPy follows the order of `axes` only when some axis is left out.
    ordered = axes if len(axes) < len(kernel) else sorted(axes)
    origins = dict(zip(ordered, options.each_axis("origin", origin, len(axes)), strict=True))
    return [window_pad(size, origins.get(axis, 0), axis) for axis, size in enumerate(kernel)]


def _filter_line(
    image: Image, weights: Array, axis: Any, output: Any, mode: Any, cval: Any, origin: Any, flipped: bool
) -> Array:
    axis = image.axis(axis)
    w = image.weights(weights, [axis])
    if w.dtype.kind == "c":
        return image.filtered(_stencil(image, w, mode, cval, origin, axis, flipped), output)
    before, after = window_pad(len(w), origin, axis)
    w, pad = (w[::-1], (after, before)) if flipped else (w, (before, after))
    only = Pass.along(axis, image.rank, w.astype(float), pad, padding_mode(mode), fill_value(cval, image.dtype))
    return image.filtered(Chain(image.rank, [only]), output)
