"""Derivatives by differences of neighbours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbconv.core.program import Array
from nbconv.ndimage._arguments import Axes, Modes, fill_value, padding_modes
from nbconv.ndimage._datasets import takes_datasets
from nbconv.ndimage._image import Image
from nbconv.ndimage._passes import Pass
from nbconv.ndimage._separable import Chain, Combination


@takes_datasets
def laplace(
    input: Array,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    nan_policy: str = "propagate",
) -> Array:
    """The sum of the second differences along `axes`, as `scipy.ndimage.laplace` gives it."""
    image = Image(input, nan_policy)
    listed, fill = image.axes(axes), fill_value(cval, image.dtype)
    terms = [
        Chain(image.rank, [_three_taps(image, axis, [1, -2, 1], border, fill)])
        for axis, border in zip(listed, padding_modes(mode, len(listed)), strict=True)
    ]
    return image.filtered(Combination(terms) if terms else Chain(image.rank, []), output)


@takes_datasets
def sobel(
    input: Array,
    axis: int | str = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """The central difference along `axis`, smoothed by [1, 2, 1] along the others, as in `scipy.ndimage.sobel`."""
    return _smoothed_difference(Image(input, nan_policy), axis, [1, 2, 1], output, mode, cval)


@takes_datasets
def prewitt(
    input: Array,
    axis: int | str = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    nan_policy: str = "propagate",
) -> Array:
    """The central difference along `axis`, smoothed by [1, 1, 1] along the others, as in `scipy.ndimage.prewitt`."""
    return _smoothed_difference(Image(input, nan_policy), axis, [1, 1, 1], output, mode, cval)


def _smoothed_difference(image: Image, axis: Any, smoothing: Sequence[int], output: Any, mode: Any, cval: Any) -> Array:
    axis, modes, fill = image.axis(axis), padding_modes(mode, image.rank), fill_value(cval, image.dtype)
    passes = [_three_taps(image, axis, [-1, 0, 1], modes[axis], fill)]
    passes += [_three_taps(image, other, smoothing, modes[other], fill) for other in range(image.rank) if other != axis]
    return image.filtered(Chain(image.rank, passes), output)


def _three_taps(image: Image, axis: int, weights: Sequence[int], mode: str, fill: complex) -> Pass:
    return Pass.along(axis, image.rank, np.array(weights, float), (1, 1), mode, fill)
