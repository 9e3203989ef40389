"""Filters with the signatures and results of `scipy.ndimage`, along up to 5 axes of an array."""

from nbconv.ndimage._boxes import (
    maximum_filter1d,
    minimum_filter1d,
    uniform_filter,
    uniform_filter1d,
)
from nbconv.ndimage._edges import laplace, prewitt, sobel
from nbconv.ndimage._gaussians import gaussian_filter, gaussian_filter1d, gaussian_gradient_magnitude, gaussian_laplace
from nbconv.ndimage._morphology import (
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    maximum_filter,
    minimum_filter,
    morphological_gradient,
    white_tophat,
)
from nbconv.ndimage._ranks import median_filter, percentile_filter, rank_filter
from nbconv.ndimage._weights import convolve, convolve1d, correlate, correlate1d

__all__ = [
    "black_tophat",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
    "white_tophat",
]

# Pickles name a function by its module, and only this one's name is promised to last.
for _name in __all__:
    globals()[_name].__module__ = __name__
