"""Imports numba-cuda, or says how to install it; and loads its compiler on every NumPy."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np

if find_spec("numba_cuda") is None:
    raise ImportError(
        "nbconv needs numba-cuda for CUDA arrays: pip install 'nbconv[cuda12]', or 'nbconv[cuda13]' for CUDA 13"
    )

from numba import cuda as cuda


def versions() -> str:
    """Of numba-cuda, and of the CUDA toolkit that it compiles with."""
    return f"{import_module('numba_cuda').__version__} {cuda.runtime.get_version()}"


def load_compiler() -> None:
    """numba-cuda 0.30 names `np.row_stack`, which NumPy 2.5 removed, as it loads. It is lent for that moment."""
    is_missing = "row_stack" not in vars(np)
    if is_missing:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        import numba.cuda.np.arrayobj  # noqa: F401
    finally:
        if is_missing:
            vars(np).pop("row_stack", None)
