"""All that is asked of the CUDA driver: contexts, streams, memory, modules and launches."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from nbconv.cuda.runtime import toolkit  # noqa: F401  (It says what to install, if need be.)

# isort: split
from cuda.bindings import driver as api

THREADS = 128  # in every block
LEGACY_STREAM = 1  # the handle of CUDA's default stream

Stream = api.CUstream


def _checked(returned: tuple[Any, ...]) -> Any:
    """The last value that a call of the driver returned, after its status."""
    if returned[0]:
        kind = MemoryError if returned[0] == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise kind(f"the CUDA driver reported {returned[0].name}")
    return returned[-1]


@cache
def _start() -> None:
    _checked(api.cuInit(0))


@cache
def _context(device: int) -> int:
    """The primary one, which all the array libraries share."""
    _start()
    return int(_checked(api.cuDevicePrimaryCtxRetain(_checked(api.cuDeviceGet(device)))))


def enter(device: int) -> bool:
    """Make a GPU current for this thread. If it was not, returns True, and `leave` must follow."""
    context = _context(device)
    if int(api.cuCtxGetCurrent()[1]) == context:
        return False
    _checked(api.cuCtxPushCurrent(context))
    return True


def leave() -> None:
    _checked(api.cuCtxPopCurrent())


@contextmanager
def activated(device: int) -> Iterator[None]:
    has_entered = enter(device)
    try:
        yield
    finally:
        if has_entered:
            leave()


def device_of(address: int) -> int:
    """This needs no context, so it starts none on a GPU that the caller does not use."""
    _start()
    status, device = api.cuPointerGetAttribute(api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        raise ValueError(f"its address is unknown to CUDA ({status.name})")
    return int(device)


def current_device() -> int:
    _start()
    status, device = api.cuCtxGetDevice()
    return 0 if status else int(device)


def target(device: int) -> tuple[int, ...]:
    """What machine code must suit: the GPU's compute capability, and the driver's version."""
    names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    capability = (_checked(api.cuDeviceGetAttribute(getattr(api.CUdevice_attribute, name), device)) for name in names)
    return *capability, _checked(api.cuDriverGetVersion())


def synchronize(stream: int) -> None:
    _checked(api.cuStreamSynchronize(stream))


def is_capturing(stream: int) -> bool:
    """Whether the stream records its work into a CUDA graph. The default stream never does."""
    return stream != LEGACY_STREAM and bool(_checked(api.cuStreamIsCapturing(stream)))


def order(earlier: int, later: int) -> None:
    """Make one stream's future work follow another's work so far. The host does not wait."""
    event = _checked(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        _checked(api.cuEventRecord(event, earlier))
        _checked(api.cuStreamWaitEvent(later, event, 0))
    finally:
        api.cuEventDestroy(event)


def _free(device: int, address: int) -> None:
    with activated(device):
        # Any stream may still have work that uses it. Errors are left for a call that can raise them.
        api.cuCtxSynchronize()
        api.cuMemFree(address)


class Memory:
    """Bytes on the current GPU, which outlast all work that was launched while this object lived."""

    def __init__(self, device: int, size: int) -> None:
        self.size, self.address = size, int(_checked(api.cuMemAlloc(max(size, 1))))
        weakref.finalize(self, _free, device, self.address).atexit = False


def upload(values: np.ndarray, device: int, stream: int) -> Memory:
    """A copy of a C-ordered array, which any stream may read at once."""
    memory = Memory(device, values.nbytes)
    if values.size:
        _checked(api.cuMemcpyHtoDAsync(memory.address, values.ctypes.data, values.nbytes, stream))
        synchronize(stream)
    return memory


def download(address: int, size: int, stream: int) -> np.ndarray:
    """Some bytes, as they are once the stream's work is done."""
    values = np.empty(size, np.uint8)
    _checked(api.cuMemcpyDtoHAsync(values.ctypes.data, address, size, stream))
    synchronize(stream)
    return values


def load(cubin: bytes, name: str) -> Any:
    """A kernel on the current GPU. It stays there until the process ends."""
    return _checked(api.cuModuleGetFunction(_checked(api.cuModuleLoadData(cubin)), name.encode()))


def launch(function: Any, grid: tuple[int, int, int], stream: Any, extra: int) -> None:
    """`extra` is the address of the driver's description of the packed parameters."""
    returned = api.cuLaunchKernel(function, *grid, THREADS, 1, 1, 0, stream, 0, extra)
    if returned[0]:
        _checked(returned)
