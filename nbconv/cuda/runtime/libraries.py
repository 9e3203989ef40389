"""How each library's device arrays are described and allocated, and which stream they follow."""

import sys
import threading
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_jax_array, is_torch_array

from nbconv.core.devices import DeviceArray, Library
from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.cuda.runtime import driver
from nbconv.cuda.runtime.toolkit import cuda

_BYTE = np.dtype(np.uint8)
_MOST_SCRATCHES = 4  # that a thread keeps


def _described(array: Array, library: Library, device: int | None) -> DeviceArray:
    """From the CUDA Array Interface. The driver is asked for a device that is given as None."""
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it has a mask, which would be ignored")
    (address, is_read_only), shape, dtype = interface["data"], tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = tuple(interface.get("strides") or View.contiguous(0, 0, shape, dtype).strides)
    if device is None and all(shape):
        device = driver.device_of(address)
    stream = interface.get("stream")
    return DeviceArray(address or 0, shape, strides, dtype, device, stream, not is_read_only, library, array)


class _Pooled:
    """A library whose allocator is a pool, so that temporaries cost nothing from the driver."""

    follows_stream = True

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        raise NotImplementedError

    def scratch(self, model: DeviceArray, device: int, size: int) -> tuple[Any, int]:
        return self.empty(model, device, (size,), _BYTE)

    def finished(self, array: Array) -> Array:
        return array


class _Numba(threading.local):
    """Also stands for any library that offers nothing but the CUDA Array Interface."""

    follows_stream = True

    def __init__(self) -> None:
        self._scratches: dict[tuple[int, int | None], driver.Memory] = {}

    def describe(self, array: Array) -> DeviceArray:
        if not hasattr(array, "__cuda_ndarray__"):
            return _described(array, self, None)
        # Its interface leaves out the strides of a broadcast array.
        address, stream = array.device_ctypes_pointer.value or 0, int(array.stream) or driver.LEGACY_STREAM
        device = driver.device_of(address) if array.size else None
        return DeviceArray(address, array.shape, array.strides, array.dtype, device, stream, True, self, array)

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        if hasattr(model.owner, "__cuda_ndarray__") and int(model.owner.stream):
            stream = model.owner.stream
        elif model.stream in (None, 0, driver.LEGACY_STREAM):
            stream = cuda.legacy_default_stream()  # With Numba's 0, the result would claim to be ready.
        else:
            stream = cuda.external_stream(model.stream)
            stream.lender = model.owner  # The interface promises a stream only for as long as its array lives.
        array = cuda.device_array(shape, dtype, stream=stream)
        return array, array.device_ctypes_pointer.value or 0

    def scratch(self, model: DeviceArray, device: int, size: int) -> tuple[Any, int]:
        """Numba has no pool. One thread's calls on one stream run in turn, so they can share a buffer."""
        memory = self._scratches.pop((device, model.stream), None)
        if memory is None or memory.size < size:
            del memory
            for oldest in list(self._scratches)[: 1 - _MOST_SCRATCHES]:
                del self._scratches[oldest]
            memory = driver.Memory(device, size)
        self._scratches[device, model.stream] = memory
        return memory, memory.address

    def finished(self, array: Array) -> Array:
        return array


class _CuPy(_Pooled):
    def describe(self, array: Array) -> DeviceArray:
        data = array.data
        device = data.device_id
        stream = sys.modules["cupy"].cuda.get_current_stream(device).ptr or driver.LEGACY_STREAM
        return DeviceArray(data.ptr, array.shape, array.strides, array.dtype, device, stream, True, self, array)

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        array = sys.modules["cupy"].ndarray(shape, dtype)  # CuPy's current device is the driver's.
        return array, array.data.ptr


@cache
def _numpy_type(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(name if name in np.sctypeDict and name != "bfloat16" else f"V{dtype.itemsize}")


class _Torch(_Pooled):
    def describe(self, array: Array) -> DeviceArray:
        # Its interface is slow, names no stream, and is refused for a tensor that requires grad.
        torch, dtype, device = sys.modules["torch"], _numpy_type(array.dtype), array.device.index
        if array.layout != torch.strided:
            raise TypeError(f"its layout is {array.layout}")
        if array.is_conj() or array.is_neg():
            array = array.detach().resolve_conj().resolve_neg()
        try:
            address, strides = array.data_ptr(), tuple([stride * dtype.itemsize for stride in array.stride()])
        except RuntimeError as error:  # It has no storage, as under torch.func.
            raise TypeError(error) from None
        if not address and array.numel():
            raise TypeError("it has no memory")
        stream = torch.cuda.current_stream(device).cuda_stream or driver.LEGACY_STREAM
        return DeviceArray(address, tuple(array.shape), strides, dtype, device, stream, True, self, array)

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        torch = sys.modules["torch"]
        array = torch.empty(shape, dtype=getattr(torch, dtype.name), device=model.owner.device)
        return array, array.data_ptr()


class _Jax(_Pooled):
    """JAX lends no stream, so a call waits for its inputs, and for its own work."""

    follows_stream = False

    def describe(self, array: Array) -> DeviceArray:
        described = _described(array.block_until_ready(), self, array.__dlpack_device__()[1])
        return replace(described, stream=None, writeable=False)

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        # Unless told otherwise, JAX would fill the array on its default GPU, and make a 64-bit one half as large.
        jax, (placed,) = sys.modules["jax"], model.owner.devices()
        with jax.ensure_compile_time_eval(), jax.enable_x64(True), jax.default_device(placed):
            array = jax.numpy.empty(shape, dtype, device=placed).block_until_ready()
        return array, array.unsafe_buffer_pointer()

    def finished(self, array: Array) -> Array:
        dtype = sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype)
        return array if array.dtype == dtype else array.astype(dtype)


NUMBA, _CUPY, _TORCH, _JAX = _Numba(), _CuPy(), _Torch(), _Jax()


def describe(name: str, array: Array) -> DeviceArray:
    library: Library = (
        _CUPY if is_cupy_array(array) else _TORCH if is_torch_array(array) else _JAX if is_jax_array(array) else NUMBA
    )
    try:
        return library.describe(array)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TypeError(f"{name}, a {type(array).__name__}, cannot be used on the GPU: {error}") from None
