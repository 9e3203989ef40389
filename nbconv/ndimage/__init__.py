"""`convolve` and `correlate`, with the signatures and results of `scipy.ndimage`, for 1 to 5 axes."""

from nbconv.ndimage._filters import convolve, correlate

__all__ = ["convolve", "correlate"]

# Pickles name a function by its module, and only this one's name is promised to last.
convolve.__module__ = correlate.__module__ = __name__
