"""What each filter is: its windows along each axis, and how their results are joined.

Each public function here takes an `Image`, the caller's axes, any weights, and the filter's own options.
It checks them all. How the sums are then made is for the planner to say.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from nbconv.core.filters import MAXIMUM, MEAN, SUM, Pass, are_light
from nbconv.core.shapes import ZEROS
from nbconv.dispatch import options
from nbconv.ops.filters.arguments import Image, padding_mode, padding_modes, window_pad, window_size

# How the results of a filter's chains are joined: they are added up; or their squares are, and the root is taken; or
# they are those of the real and the imaginary parts of complex weights; or the second is taken from the first.
ADDED, MAGNITUDE, COMPLEX, DIFFERENCE = range(4)

_LEAST_SIGMA = 1e-15  # An axis whose sigma is no larger is left alone.
_LARGEST_RADIUS = options.LARGEST_OPTION // 2 - 1
_LARGEST_ORDER = 100

Chain = tuple[Pass, ...]  # in SciPy's order


class Description(NamedTuple):
    chains: tuple[Chain, ...]
    joining: int = ADDED

    @property
    def is_light(self) -> bool:
        return are_light(each for chain in self.chains for each in chain)


def _line(method: int, axis: int, pad: tuple[int, int], mode: int, fill: complex, weights: bytes = b"") -> Pass:
    return Pass(method, (axis,), (pad,), mode, fill if mode == ZEROS else 0.0, weights)


def _checked_weights(weights: np.ndarray, count: int) -> np.ndarray:
    if weights.ndim != count or not weights.size:
        raise ValueError(f"weights must have {count} axes, one for each filtered axis, none empty; got {weights.shape}")
    return weights.astype(complex if weights.dtype.kind == "c" else float)


def correlation(
    image: Image, axes: Any, weights: np.ndarray, mode: Any, cval: Any, origin: Any, is_mirrored: bool
) -> Description:
    listed = image.axes(axes)
    w = np.nan_to_num(_checked_weights(weights, len(listed)), nan=0, posinf=np.inf, neginf=-np.inf)
    pads = image.pads(listed, w.shape, origin, is_mirrored)
    w, mode, fill = np.flip(w) if is_mirrored else w.conj(), padding_mode(mode), image.fill(cval)
    chains = tuple(
        (Pass(SUM, tuple(pads), tuple(pads.values()), mode, fill if mode == ZEROS else 0.0, part.tobytes(), True),)
        for part in ([w.real, w.imag] if w.dtype.kind == "c" else [w])
    )
    return Description(chains, COMPLEX if len(chains) > 1 else ADDED)


def line_correlation(
    image: Image, axis: Any, weights: np.ndarray, mode: Any, cval: Any, origin: Any, is_mirrored: bool
) -> Description:
    axis, w = image.axis(axis), _checked_weights(weights, 1)
    if w.dtype.kind == "c":
        return correlation(image, axis, w, mode, cval, origin, is_mirrored)
    w, pad = w[::-1] if is_mirrored else w, window_pad(len(w), origin, axis, is_mirrored)
    return Description(((_line(SUM, axis, pad, padding_mode(mode), image.fill(cval), w.tobytes()),),))


def box(
    image: Image, axes: Any, method: int, size: Any, mode: Any, cval: Any, origin: Any, is_mirrored: bool = False
) -> Description:
    if method != MEAN and image.dtype.kind == "c":
        raise TypeError(
            f"input must be real to have a {'maximum' if method == MAXIMUM else 'minimum'}, got {image.dtype}"
        )
    listed, fill = image.axes(axes), image.fill(cval)
    sizes = [window_size(each, 0) for each in options.each_axis("size", size, len(listed))]
    origins = options.each_axis("origin", origin, len(listed))
    chain = tuple(
        _line(method, axis, window_pad(length, shift, axis, is_mirrored), border, fill)
        for axis, length, shift, border in zip(listed, sizes, origins, padding_modes(mode, len(listed)), strict=True)
        if length > 1
    )
    return Description((chain,))


def line_box(image: Image, axis: Any, method: int, size: Any, mode: Any, cval: Any, origin: Any) -> Description:
    return box(image, image.axis(axis), method, window_size(size, 1), mode, cval, origin)


def _three_taps(axis: int, weights: Sequence[int], mode: int, fill: complex) -> Pass:
    return _line(SUM, axis, (1, 1), mode, fill, np.array(weights, float).tobytes())


def second_differences(image: Image, axes: Any, mode: Any, cval: Any) -> Description:
    listed, fill = image.axes(axes), image.fill(cval)
    along = zip(listed, padding_modes(mode, len(listed)), strict=True)
    return Description(tuple((_three_taps(axis, [1, -2, 1], border, fill),) for axis, border in along) or ((),))


def smoothed_difference(image: Image, axis: Any, middle_weight: int, mode: Any, cval: Any) -> Description:
    axis, modes, fill = image.axis(axis), padding_modes(mode, image.rank), image.fill(cval)
    others = (other for other in range(image.rank) if other != axis)
    smoothing = (_three_taps(other, [1, middle_weight, 1], modes[other], fill) for other in others)
    return Description(((_three_taps(axis, [-1, 0, 1], modes[axis], fill), *smoothing),))


def _number(name: str, value: Any) -> float:
    return options.real_number(name, value[()] if isinstance(value, np.ndarray) else value)


def _gaussian_weights(sigma: float, order: int, radius: int) -> bytes:
    """For correlation. A Gaussian's derivative is that Gaussian times a Hermite polynomial."""
    offsets = np.arange(-radius, radius + 1)
    with np.errstate(all="ignore"):
        bell = np.exp(np.float64(-0.5) / (sigma * sigma) * offsets**2)
        weights = bell / bell.sum() * (hermeval(offsets / sigma, [0] * order + [1]) / np.float64(sigma) ** order)
    if not np.isfinite(weights).all():
        raise ValueError(f"sigma {sigma} is too small for order {order}: the weights overflow")
    return bytes(weights.tobytes())


def _gaussian_line(axis: int, sigma: float, order: Any, mode: int, fill: complex, truncate: Any, radius: Any) -> Pass:
    if sigma <= 0:
        raise ValueError(f"sigma must be positive, got {sigma}")
    if radius is None:
        reach = _number("truncate", truncate) * sigma + 0.5
        if not -1 < reach < _LARGEST_RADIUS + 1:
            raise ValueError(f"truncate * sigma must be from 0 to {_LARGEST_RADIUS}, got {truncate} * {sigma}")
        radius = int(reach)
    radius = options.integer("radius", radius, 0, _LARGEST_RADIUS)
    order = options.integer("order", order, 0, _LARGEST_ORDER)
    weights = _gaussian_weights(sigma, order, radius)
    return _line(SUM, axis, (radius, radius), mode, fill, weights)


def gaussian(
    image: Image, axes: Any, sigma: Any, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any
) -> Description:
    listed, fill = image.axes(axes), image.fill(cval)
    given = {"sigma": sigma, "order": order, "radius": radius}
    sigmas, orders, radii = (options.each_axis(name, value, len(listed)) for name, value in given.items())
    sigmas, modes = [_number("sigma", each) for each in sigmas], padding_modes(mode, len(listed))
    chain = tuple(
        _gaussian_line(axis, sigmas[i], orders[i], modes[i], fill, truncate, radii[i])
        for i, axis in enumerate(listed)
        if sigmas[i] > _LEAST_SIGMA
    )
    return Description((chain,))


def line_gaussian(
    image: Image, axis: Any, sigma: Any, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any
) -> Description:
    sigma, mode = _number("sigma", sigma), padding_mode(mode)
    return Description(((_gaussian_line(image.axis(axis), sigma, order, mode, image.fill(cval), truncate, radius),),))


def _derivatives(image: Image, axes: list[int], order: int, sigma: Any, mode: Any, *settings: Any) -> tuple[Chain, ...]:
    """Each uses its own axis's mode along every axis."""
    return tuple(
        gaussian(
            image, None, sigma, [order * (other == axis) for other in range(image.rank)], border, *settings
        ).chains[0]
        for axis, border in zip(axes, options.each_axis("mode", mode, len(axes)), strict=True)
    )


def gaussian_laplacian(image: Image, axes: Any, sigma: Any, *settings: Any) -> Description:
    listed = image.axes(axes)
    given = options.each_axis("sigma", sigma, len(listed))
    # SciPy follows the order of `axes` only when some axis is left out.
    by_axis = dict(zip(listed if len(listed) < image.rank else sorted(listed), given, strict=True))
    sigmas = [by_axis.get(axis, 0) for axis in range(image.rank)]
    return Description(_derivatives(image, listed, 2, sigmas, *settings) or ((),))


def gaussian_gradient(image: Image, axes: Any, *settings: Any) -> Description:
    chains = _derivatives(image, image.axes(axes), 1, *settings)
    return Description(chains, MAGNITUDE) if chains else Description(((),))
