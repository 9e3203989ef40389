"""Fast convolution and its relatives for NumPy arrays, compiled by Numba."""

import importlib as _importlib

from nbconv.api import *  # noqa: F403
from nbconv.api import __all__ as __all__

__version__ = "0.1.0"

# By name, or import-linter would hold that all who import the package depend on this part of it.
_importlib.import_module("nbconv.ndimage")
