"""Fast convolution and its relatives for NumPy and CUDA arrays, compiled by Numba."""

import importlib as _importlib
import typing as _typing

from nbconv import interop as interop  # `torch.compile` finds the routes through it, and cannot import it itself.
from nbconv import ndimage as ndimage
from nbconv.api import *  # noqa: F403
from nbconv.api import __all__ as __all__

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from nbconv import onnx as onnx
else:

    def __getattr__(name: str) -> _typing.Any:
        """`nbconv.onnx` needs an optional library, and so is imported on first use."""
        if name != "onnx":
            raise AttributeError(f"module 'nbconv' has no attribute {name!r}")
        return _importlib.import_module("nbconv.onnx")
