"""Fast convolution and its relatives for NumPy arrays, compiled by Numba."""

from nbconv.api import *  # noqa: F403
from nbconv.api import __all__ as __all__

__version__ = "0.1.0"
