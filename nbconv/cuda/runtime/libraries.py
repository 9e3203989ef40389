"""How each library's device arrays are described and allocated, and which stream they follow."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_jax_array, is_torch_array

from nbconv.core.devices import DeviceArray, Library
from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.cuda.runtime import driver


def _view(address: int, shape: Any, strides: Any, dtype: DType) -> View:
    view = View.contiguous(0, address, tuple(shape), dtype)
    strides = view.strides if strides is None else tuple(strides)
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    aligned = not any(number % (view.part(False).dtype.itemsize or 1) for number in (address, *steps))
    return replace(view, strides=strides, aligned=aligned)


def _described(array: Array, library: Library, device: int | None, stream: int | None) -> DeviceArray:
    """From the CUDA Array Interface, which also decides a device or stream that is given as None."""
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it has a mask, which would be ignored")
    address, is_read_only = interface["data"]
    view = _view(address or 0, interface["shape"], interface.get("strides"), np.dtype(interface["typestr"]))
    if device is None and view.size:
        device = driver.device_of(address)
    stream = interface.get("stream") if stream is None else stream or driver.LEGACY_STREAM
    return DeviceArray(view, device, stream, not is_read_only, library, array)


class _StreamOrdered:
    follows_stream = True

    def finished(self, array: Array) -> Array:
        return array


class _Numba(_StreamOrdered):
    """Also stands for any library that offers nothing but the CUDA Array Interface."""

    def describe(self, array: Array) -> DeviceArray:
        if not hasattr(array, "__cuda_ndarray__"):
            return _described(array, self, None, None)
        # Its interface leaves out the strides of a broadcast array, and the simulator's arrays have none.
        view = _view(driver.address_of(array), array.shape, array.strides, array.dtype)
        device = driver.device_of(view.offset) if view.size else None
        return DeviceArray(view, device, driver.handle_of(array.stream), True, self, array)

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        # The model's own stream object, which may not outlive its last reference.
        is_ours = hasattr(model.owner, "__cuda_ndarray__")
        array = driver.empty(shape, dtype, model.owner.stream if is_ours else driver.numba_stream(device, model.stream))
        return array, driver.address_of(array)


class _CuPy(_StreamOrdered):
    def describe(self, array: Array) -> DeviceArray:
        cuda, device = sys.modules["cupy"].cuda, array.device.id
        with cuda.Device(device):  # Each device has its own current stream.
            return _described(array, self, device, cuda.get_current_stream().ptr)

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device):
            array = cupy.empty(shape, dtype)
        return array, array.data.ptr


class _Torch(_StreamOrdered):
    def describe(self, array: Array) -> DeviceArray:
        # Its interface names no stream, and is refused for a tensor that requires grad.
        stream = sys.modules["torch"].cuda.current_stream(array.device).cuda_stream
        return _described(array.detach().resolve_conj().resolve_neg(), self, array.device.index, stream)

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        torch = sys.modules["torch"]
        array = torch.empty(shape, dtype=getattr(torch, dtype.name), device=model.owner.device)
        return array, array.data_ptr()


class _Jax:
    """JAX lends no stream, so a call waits for its inputs, and for its own work."""

    follows_stream = False

    def describe(self, array: Array) -> DeviceArray:
        described = _described(array.block_until_ready(), self, array.__dlpack_device__()[1], None)
        return replace(described, stream=None, writeable=False)

    def empty(self, model: DeviceArray, device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        # Unless told otherwise, JAX would make a 64-bit array half as large as the kernels expect.
        jax, (placed,) = sys.modules["jax"], model.owner.devices()
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            array = jax.numpy.empty(shape, dtype, device=placed).block_until_ready()
        return array, array.unsafe_buffer_pointer()

    def finished(self, array: Array) -> Array:
        dtype = sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype)
        return array if array.dtype == dtype else array.astype(dtype)


_NUMBA, _CUPY, _TORCH, _JAX = _Numba(), _CuPy(), _Torch(), _Jax()


def describe(name: str, array: Array) -> DeviceArray:
    library = (
        _TORCH if is_torch_array(array) else _CUPY if is_cupy_array(array) else _JAX if is_jax_array(array) else _NUMBA
    )
    try:
        return library.describe(array)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TypeError(f"{name}, a {type(array).__name__}, cannot be used on the GPU: {error}") from None
