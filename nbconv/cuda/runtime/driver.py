"""All that is asked of numba-cuda on the host: compiling, devices, streams, copies and launches."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import numpy as np

if find_spec("numba_cuda") is None:
    raise ImportError(
        "nbconv needs numba-cuda for CUDA arrays: pip install 'nbconv[cuda12]', or 'nbconv[cuda13]' for CUDA 13"
    )

from numba import cuda as cuda
from numba.cuda.core import config

Function = TypeVar("Function", bound=Callable[..., Any])

SIMULATED = bool(config.ENABLE_CUDASIM)
THREADS = 128  # in every block
LEGACY_STREAM = 1  # the handle of CUDA's default stream

_configuring = threading.Lock()


def device_function(function: Function) -> Function:
    """Let kernels call a function. It must not use `cuda`, since the simulator runs it as plain Python."""
    return function if SIMULATED else cast(Function, cuda.jit(device=True, forceinline=True)(function))


def compiled(function: Callable[..., None], signature: Any, blocks: int) -> Any:
    """So that at least `blocks` blocks fit on one multiprocessor."""
    if SIMULATED:
        return function
    return cuda.jit(signature, launch_bounds=(THREADS, blocks), lto=False)(function)


def activated(device: int) -> AbstractContextManager[None]:
    """Make a GPU the current one for this thread."""
    return cast(AbstractContextManager[None], cuda.gpus[device])


def device_of(address: int) -> int:
    if SIMULATED:
        return 0
    from numba.cuda.cudadrv.driver import binding, driver

    cuda.current_context()  # The driver must have been started.
    return int(driver.cuPointerGetAttribute(binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))


def current_device() -> int:
    return 0 if SIMULATED else int(cuda.current_context().device.id)


@lru_cache(maxsize=64)
def numba_stream(device: int, handle: int | None) -> Any:
    """A stream that someone else owns, as Numba takes it."""
    if not handle:
        return 0
    return cuda.stream() if SIMULATED else cuda.external_stream(handle)


def handle_of(stream: Any) -> int:
    """Of a Numba stream, or of the 0 that stands for the default one."""
    return int(getattr(stream, "handle", None) or 0) or LEGACY_STREAM


def synchronize(device: int, stream: int) -> None:
    numba_stream(device, stream).synchronize()


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], stream: Any) -> Any:
    """A Numba device array. `stream` is a Numba stream, or 0."""
    return cuda.device_array(shape, dtype, stream=stream)


def address_of(array: Any) -> int:
    """Where a Numba device array's first element lies."""
    return int(array.ctypes.data if SIMULATED else array.device_ctypes_pointer.value or 0)


def upload(values: np.ndarray, device: int, stream: int) -> Any:
    """A Numba device array that any stream may read at once."""
    array = cuda.to_device(values, stream=numba_stream(device, stream))
    synchronize(device, stream)
    return array.bind(0)


def download(address: int, size: int, device: int, stream: int) -> np.ndarray:
    """Some bytes, as they are once the stream's work is done."""
    interface = {"version": 3, "data": (address, False), "typestr": "|u1", "shape": (size,)}
    if SIMULATED:
        return np.array(type("Bytes", (), {"__array_interface__": interface})())
    values = cuda.from_cuda_array_interface(interface).copy_to_host(stream=numba_stream(device, stream))
    synchronize(device, stream)
    return cast(np.ndarray, values)


@lru_cache(maxsize=1024)
def _configured(kernel: Any, grid: tuple[int, int], device: int, stream: int) -> Any:
    # Numba warns of every small grid, which the caller of a small operator can do nothing about.
    with _configuring:
        warns, config.CUDA_LOW_OCCUPANCY_WARNINGS = config.CUDA_LOW_OCCUPANCY_WARNINGS, False
        try:
            return kernel[grid, THREADS, numba_stream(device, stream)]
        finally:
            config.CUDA_LOW_OCCUPANCY_WARNINGS = warns


def launch(kernel: Any, grid: tuple[int, int], device: int, stream: int, job: tuple[Any, ...]) -> None:
    if SIMULATED:
        with _configuring:  # The simulator runs one kernel at a time.
            cuda.jit(kernel)[grid, THREADS](job)
    else:
        _configured(kernel, grid, device, stream)(job)
