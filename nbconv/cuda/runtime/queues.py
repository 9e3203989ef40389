"""Where a call's work goes: one GPU and one stream, which are the first array's."""

from collections.abc import Sequence

import numpy as np

from nbconv.core.devices import DeviceArray
from nbconv.cuda.runtime import driver
from nbconv.cuda.runtime.launches import extent
from nbconv.cuda.runtime.libraries import NUMBA


class Queue:
    """As a context, makes the GPU current. The call follows other arrays' streams, and they then follow the call."""

    __slots__ = "_foreign", "_has_entered", "_must_wait", "device", "model", "stream"

    def __init__(self, arrays: Sequence[DeviceArray | None]) -> None:
        given = [array for array in arrays if array is not None]
        self.model, device, must_wait = given[0], None, False
        self.stream = stream = self.model.stream or driver.LEGACY_STREAM
        self._foreign = set()
        for array in given:
            if device is None:
                device = array.device
            if array.stream and array.stream != stream:
                self._foreign.add(array.stream)
            must_wait |= not array.library.follows_stream
        self.device, self._must_wait = driver.current_device() if device is None else device, must_wait

    def __enter__(self) -> "Queue":
        self._has_entered = driver.enter(self.device)
        try:
            if driver.is_capturing(self.stream) or any(map(driver.is_capturing, self._foreign)):
                raise RuntimeError(
                    "nbconv cannot be captured in a CUDA graph, because a replay could read tables that have since "
                    "been freed; call it before or after the capture"
                )
            for stream in self._foreign:
                driver.order(stream, self.stream)
        except BaseException:
            if self._has_entered:
                driver.leave()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for stream in self._foreign:
                driver.order(self.stream, stream)
            if self._must_wait:
                driver.synchronize(self.stream)
        finally:
            if self._has_entered:
                driver.leave()


def uploaded(values: np.ndarray, model: DeviceArray) -> DeviceArray:
    """A copy on the model's GPU, ready for any stream."""
    values = np.array(values, order="C")
    with Queue([model]) as queue:
        memory = driver.upload(values, queue.device, queue.stream)
    layout = memory.address, values.shape, values.strides, values.dtype
    return DeviceArray(*layout, queue.device, None, False, NUMBA, memory)


def downloaded(array: DeviceArray) -> np.ndarray:
    span = extent(array.view)
    if not span:
        return np.empty(array.shape, array.dtype)
    with Queue([array]) as queue:
        memory = driver.download(array.address + span.start, len(span), queue.stream)
    return np.ndarray(array.shape, array.dtype, memory, -span.start, array.strides).copy()
