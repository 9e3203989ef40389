"""Stand-ins for the CUDA arrays of PyTorch and JAX, whose own kernels softgpu cannot run. Their memory is CuPy's."""

import ctypes

import jax
import torch


class Tensor(torch.Tensor):
    """A real tensor, that claims to be on the second GPU."""

    is_cuda, device = True, torch.device("cuda", 1)


def tensor_over(values):
    """Only its description may be used: the host cannot read that address."""
    memory = (ctypes.c_char * values.data.mem.size).from_address(values.data.ptr)
    flat = torch.frombuffer(memory, dtype=getattr(torch, values.dtype.name))
    return flat.as_strided(values.shape, [stride // values.itemsize for stride in values.strides]).as_subclass(Tensor)


class JaxArray(jax.Array):
    """Its work is pending until it is waited for."""

    def __init__(self, values, device):
        self.values, self.placed, self.is_ready = values, device, False

    @property
    def dtype(self):
        return self.values.dtype

    @property
    def __cuda_array_interface__(self):
        return self.values.__cuda_array_interface__ | {"data": (self.unsafe_buffer_pointer(), True), "stream": None}

    def __dlpack_device__(self):
        return 2, self.placed.local_hardware_id

    def devices(self):
        return {self.placed}

    def block_until_ready(self):
        self.is_ready = True
        return self

    def unsafe_buffer_pointer(self):
        assert self.is_ready
        return self.values.data.ptr

    def astype(self, dtype):
        with self.values.device:
            return JaxArray(self.values.astype(dtype), self.placed)
