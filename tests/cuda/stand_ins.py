"""Arrays in host memory that describe themselves as each library's CUDA arrays do. The simulator can run on them."""

from contextlib import contextmanager
from types import SimpleNamespace

import jax
import numpy as np
import torch


def interface(values, **fields):
    """Version 3 of the CUDA Array Interface has the fields of NumPy's, and a stream."""
    return values.__array_interface__ | fields


def cupy_module(stream_of):
    """`stream_of` maps a device's number to its current stream."""
    current = [0]

    class ndarray:
        def __init__(self, values, device):
            self.values, self.device = values, SimpleNamespace(id=device)
            self.data = SimpleNamespace(ptr=values.ctypes.data)

        @property
        def __cuda_array_interface__(self):
            # CuPy exports the stream of the current device, which need not be the array's.
            return interface(self.values, stream=stream_of[current[-1]] or 1)

    @contextmanager
    def device(number):
        current.append(number)
        yield
        current.pop()

    def get_current_stream():
        return SimpleNamespace(ptr=stream_of[current[-1]])

    return SimpleNamespace(
        ndarray=ndarray,
        empty=lambda shape, dtype: ndarray(np.empty(shape, dtype), current[-1]),
        cuda=SimpleNamespace(Device=device, get_current_stream=get_current_stream),
    )


class Tensor(torch.Tensor):
    """A real tensor, with PyTorch's own `__cuda_array_interface__`, that claims to be on the second GPU."""

    is_cuda, device = True, torch.device("cuda", 1)


class JaxArray(jax.Array):
    """Its work is pending until it is waited for."""

    def __init__(self, values, device):
        self.values, self.placed, self.is_ready = values, device, False

    @property
    def dtype(self):
        return self.values.dtype

    @property
    def __cuda_array_interface__(self):
        return interface(self.values, version=2, data=(self.unsafe_buffer_pointer(), True))

    def __dlpack_device__(self):
        return 2, self.placed.local_hardware_id

    def devices(self):
        return {self.placed}

    def block_until_ready(self):
        self.is_ready = True
        return self

    def unsafe_buffer_pointer(self):
        assert self.is_ready
        return self.values.ctypes.data

    def astype(self, dtype):
        return JaxArray(self.values.astype(dtype), self.placed)


def jax_empty(shape, dtype, device):
    return JaxArray(np.empty(shape, jax.dtypes.canonicalize_dtype(dtype)), device)
