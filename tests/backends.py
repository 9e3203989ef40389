"""The back ends that operator tests run on. Each looks like `nbconv`, and takes and returns NumPy arrays.

CUDA runs once for each array library: under tests/softgpu, or on a GPU if NBCONV_TEST_GPU is set.
"""

import os
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings

import nbconv

ON_A_GPU = bool(os.environ.get("NBCONV_TEST_GPU"))
ON_SOFTGPU = "SOFTGPU_MODE" in os.environ


def mapped(function, value):
    """Apply to whatever is not a container."""
    if isinstance(value, dict):
        return {key: mapped(function, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [mapped(function, part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    return function(value)


class Host:
    is_cuda = False

    def __getattr__(self, name):
        return getattr(nbconv, name)

    @property
    def examples(self):
        return settings.default.max_examples

    def wrap(self, function):
        return function


class Cuda(Host):
    """Uploads every array that it is given, and insists on getting the same library's arrays back."""

    is_cuda, examples = True, 25

    def __init__(self, place, fetch):
        self._place, self.fetch = place, fetch
        self._array_type = type(place(np.zeros(1)))

    def __getattr__(self, name):
        return self.wrap(getattr(nbconv, name))

    def place(self, value):
        if not isinstance(value, np.ndarray):
            return value
        return self._place(np.array(value, value.dtype.newbyteorder("="), order="C"))

    def _returned(self, value):
        assert type(value) is not np.ndarray, "a result came back on the host"
        if isinstance(value, self._array_type):
            return self.fetch(value)
        return self.wrap(value) if callable(value) else value

    def wrap(self, function):
        return lambda *args, **kwargs: mapped(
            self._returned, function(*mapped(self.place, args), **mapped(self.place, kwargs))
        )


def _numba():
    from numba import cuda

    def place(array):
        return cuda.to_device(array) if array.size and array.ndim else _filled(cuda, array)

    return Cuda(place, lambda array: array.copy_to_host())


def _filled(cuda, array):
    placed = cuda.device_array(array.shape, array.dtype)
    if array.size:
        placed.copy_to_device(array)
    return placed


def _cupy():
    import cupy

    return Cuda(cupy.asarray, cupy.asnumpy) if cupy.cuda.is_available() else None


def _torch():
    import torch

    return (
        Cuda(lambda array: torch.from_numpy(array).cuda(), lambda t: t.cpu().numpy())
        if torch.cuda.is_available()
        else None
    )


def _jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    return Cuda(jax.device_put, np.array) if jax.default_backend() == "gpu" else None


@cache
def backend_named(name):
    if name == "cpu":
        return Host()
    make = {"numba": _numba, "cupy": _cupy, "torch": _torch, "jax": _jax}[name]
    if find_spec(name) is None or (backend := make()) is None:
        pytest.skip(f"{name} is not installed with CUDA")
    return backend


# The precompiled kernels of PyTorch and JAX do not run under softgpu.
_LIBRARIES = ("numba", "cupy", "torch", "jax") if ON_A_GPU and not ON_SOFTGPU else ("numba", "cupy")
CUDA = [pytest.param(name, marks=pytest.mark.cuda) for name in _LIBRARIES]
# The CPU's vector width is nothing to CUDA.
ALL = ["cpu"] if "NBCONV_VECTOR_BYTES" in os.environ else ["cpu", *CUDA]


def sampled(*strategies, **named):
    """As `given`, for a test whose first argument is the back end, which says how many examples it can afford."""

    def decorate(test):
        def run(backend):
            settings(max_examples=backend.examples)(given(*strategies, **named)(test))(backend)

        return run

    return decorate
