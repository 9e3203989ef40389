"""Fast convolution and its relatives for NumPy and CUDA arrays, compiled by Numba."""

from nbconv import interop as interop  # `torch.compile` finds the routes through it, and cannot import it itself.
from nbconv import ndimage as ndimage
from nbconv.api import *  # noqa: F403
from nbconv.api import __all__ as __all__

__version__ = "0.1.0"
