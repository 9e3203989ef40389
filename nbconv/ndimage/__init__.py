"""Filters with the signatures and results of `scipy.ndimage`, along up to 5 axes of an array."""

from nbconv.ndimage._boxes import (
    maximum_filter,
    maximum_filter1d,
    minimum_filter,
    minimum_filter1d,
    uniform_filter,
    uniform_filter1d,
)
from nbconv.ndimage._edges import laplace, prewitt, sobel
from nbconv.ndimage._gaussians import gaussian_filter, gaussian_filter1d, gaussian_gradient_magnitude, gaussian_laplace
from nbconv.ndimage._weights import convolve, convolve1d, correlate, correlate1d

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "minimum_filter",
    "minimum_filter1d",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

# Pickles name a function by its module, and only this one's name is promised to last.
for _name in __all__:
    globals()[_name].__module__ = __name__
