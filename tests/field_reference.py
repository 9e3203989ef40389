"""`axes=` and `nan_policy="omit"`, plainly and in float64. They share no code with nbconv."""

import itertools
import math

import numpy as np

from tests import reference


def along(axes, function, x):
    """`function` takes and returns `(N, 1, *spatial)`."""
    last = range(x.ndim - len(axes), x.ndim)
    moved = np.moveaxis(x, axes, last)
    batch = moved.shape[: last.start]
    y = function(moved.reshape(math.prod(batch), 1, *moved.shape[last.start :]))
    return np.moveaxis(y.reshape(*batch, *y.shape[2:]), last, axes)


def _padded(x, padding, padding_mode):
    for axis, (pad, mode) in enumerate(zip(padding, reference.each(padding_mode, x.ndim - 2), strict=True), 2):
        x = np.pad(
            x, [pad if each == axis else (0, 0) for each in range(x.ndim)], reference.NUMPY_MODES.get(mode, mode)
        )
    return x


def renormalised(linear, x, whole=1):
    """For a linear function without padding."""
    is_present = ~np.isnan(x)
    weight = linear(is_present.astype(float))
    return linear(np.where(is_present, reference.wide(x), 0)) * whole / np.where(weight > 0, weight, np.nan)


def conv(x, w, bias, padding, padding_mode="zeros", **options):
    shape = (-1, *[1] * (x.ndim - 2))
    whole = reference.wide(w).reshape(len(w), -1).sum(1).reshape(shape)
    with np.errstate(invalid="ignore"):
        y = renormalised(lambda a: reference.conv(a, w, **options), _padded(x, padding, padding_mode), whole)
    return y if bias is None else y + np.reshape(bias, shape)


def _reduced(x, positions, take_max, divisor=None):
    """`positions` lists, for each axis and output, the elements of its window."""
    y = np.empty((*x.shape[:2], *map(len, positions)))
    for place in itertools.product(*(range(len(each)) for each in positions)):
        window = x[(..., *np.ix_(*(each[o] for each, o in zip(positions, place, strict=True))))]
        window = window.reshape(*x.shape[:2], -1).astype(float)
        count = (~np.isnan(window)).sum(-1)
        mean = np.nansum(window, -1) / np.where(count, count, np.nan)
        mean = mean if divisor is None else mean * window.shape[-1] / divisor
        y[(..., *place)] = np.fmax.reduce(window, -1) if take_max else mean
    return y


def pool(x, take_max, kernel_size, stride, padding, dilation, ceil_mode, padding_mode="zeros", **average):
    positions, modes = [], reference.each(padding_mode, x.ndim - 2)
    for n, k, s, (before, after), d, mode in zip(
        x.shape[2:], kernel_size, stride, padding, dilation, modes, strict=True
    ):
        counts_padding = mode != "zeros" or (not take_max and average.get("count_include_pad", True))
        counted = range(before + n + after) if counts_padding else range(before, before + n)
        origins = list(range(0, before + n + after - d * (k - 1) + (s - 1) * ceil_mode, s))
        origins = origins[:-1] if ceil_mode and origins[-1] >= before + n else origins
        positions.append([[p for p in range(origin, origin + k * d, d) if p in counted] for origin in origins])
    return _reduced(_padded(x, padding, padding_mode), positions, take_max, average.get("divisor"))


def adaptive_pool(x, take_max, sizes):
    pairs = zip(x.shape[2:], sizes, strict=True)
    return _reduced(x, [[range(o * n // m, -(-(o + 1) * n // m)) for o in range(m)] for n, m in pairs], take_max)


def assert_matches(got, want, dtype):
    """NaN in the same places, and every other element close."""
    assert got.dtype == dtype
    assert got.shape == want.shape
    tolerance = {2: 2e-3, 4: 1e-5, 8: 1e-12}[got.real.itemsize]
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def gappy(rng, shape, dtype, share=0.4):
    return np.where(rng.random(shape) < share, np.nan, rng.standard_normal(shape)).astype(dtype)
