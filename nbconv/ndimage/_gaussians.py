"""Smoothing by a Gaussian, and derivatives of the smoothed image."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from nbconv.core.program import Array
from nbconv.dispatch import options
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._arguments import Axes, Modes, fill_value, padding_mode, padding_modes
from nbconv.ndimage._datasets import takes_datasets
from nbconv.ndimage._image import Image
from nbconv.ndimage._passes import Pass
from nbconv.ndimage._separable import Chain, Combination

Sigmas: TypeAlias = float | Sequence[float] | np.ndarray

_LEAST_SIGMA = 1e-15  # An axis whose sigma is no larger is left alone.


@takes_datasets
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
    image = Image(input, nan_policy)
    return image.filtered(_chain(image, image.axes(axes), sigma, order, mode, cval, truncate, radius), output)


@takes_datasets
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
    image = Image(input, nan_policy)
    only = _gaussian_pass(image, image.axis(axis), _number("sigma", sigma), order, mode, cval, truncate, radius)
    return image.filtered(Chain(image.rank, [only]), output)


@takes_datasets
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
    image = Image(input, nan_policy)
    listed = image.axes(axes)
    given = options.each_axis("sigma", sigma, len(listed))
    # SciPy follows the order of `axes` only when some axis is left out.
    by_axis = dict(zip(listed if len(listed) < image.rank else sorted(listed), given, strict=True))
    sigmas = [by_axis.get(axis, 0) for axis in range(image.rank)]
    terms = _derivatives(image, listed, sigmas, 2, mode, cval, **kwargs)
    return image.filtered(Combination(terms) if terms else Chain(image.rank, []), output)


@takes_datasets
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
    image = Image(input, nan_policy)
    terms = _derivatives(image, image.axes(axes), sigma, 1, mode, cval, **kwargs)
    return image.filtered(Combination(terms, is_magnitude=True) if terms else Chain(image.rank, []), output)


def _derivatives(
    image: Image, axes: list[int], sigma: Any, order: int, mode: Any, cval: Any, truncate: Any = 4.0, radius: Any = None
) -> list[Chain]:
    every = list(range(image.rank))
    return [
        _chain(image, every, sigma, [order * (other == axis) for other in every], border, cval, truncate, radius)
        for axis, border in zip(axes, options.each_axis("mode", mode, len(axes)), strict=True)
    ]


def _chain(
    image: Image, axes: list[int], sigma: Any, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any
) -> Chain:
    padding_modes(mode, len(axes))  # Checks those of axes that are left alone, too.
    given = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    sigmas, orders, modes, radii = (options.each_axis(name, value, len(axes)) for name, value in given.items())
    passes = [
        _gaussian_pass(image, axis, _number("sigma", sigmas[i]), orders[i], modes[i], cval, truncate, radii[i])
        for i, axis in enumerate(axes)
        if _number("sigma", sigmas[i]) > _LEAST_SIGMA
    ]
    return Chain(image.rank, passes)


def _gaussian_pass(
    image: Image, axis: int, sigma: float, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any
) -> Pass:
    if sigma <= 0:
        raise ValueError(f"sigma must be positive, got {sigma}")
    if radius is None:
        radius = int(_number("truncate", truncate) * sigma + 0.5)
    radius = options.integer("radius, or truncate * sigma,", radius, 0, options.LARGEST_OPTION // 2 - 1)
    weights = _weights(sigma, options.integer("order", order, 0), radius)
    return Pass.along(axis, image.rank, weights, (radius, radius), padding_mode(mode), fill_value(cval, image.dtype))


def _weights(sigma: float, order: int, radius: int) -> np.ndarray:
    """For correlation. A Gaussian's derivative is that Gaussian times a Hermite polynomial."""
    offsets = np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / (sigma * sigma) * offsets**2)
    return np.asarray(bell / bell.sum() * (hermeval(offsets / sigma, [0] * order + [1]) / sigma**order))


def _number(name: str, value: Any) -> float:
    return options.real_number(name, value[()] if isinstance(value, np.ndarray) else value)
