"""Where a call's work goes: one GPU and one stream, which are the first array's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType
from nbconv.cuda.runtime import driver
from nbconv.cuda.runtime.launches import extent
from nbconv.cuda.runtime.libraries import describe


class Queue(NamedTuple):
    model: DeviceArray
    device: int
    stream: int

    def empty(self, shape: Shape, dtype: DType) -> tuple[Array, int]:
        return self.model.library.empty(self.model, self.device, shape, dtype)


@contextmanager
def queue_for(arrays: Sequence[DeviceArray]) -> Iterator[Queue]:
    """Makes the GPU current. An array that follows another stream is waited for, and then waits for the call."""
    model = arrays[0]
    device = next((array.device for array in arrays if array.device is not None), None)
    queue = Queue(model, driver.current_device() if device is None else device, model.stream or driver.LEGACY_STREAM)
    foreign = {array.stream for array in arrays if array.stream and array.stream != queue.stream}
    with driver.activated(queue.device):
        for stream in foreign:
            driver.synchronize(queue.device, stream)
        try:
            yield queue
        finally:
            if foreign or not all(array.library.follows_stream for array in arrays):
                driver.synchronize(queue.device, queue.stream)


def uploaded(values: np.ndarray, model: DeviceArray) -> DeviceArray:
    """A copy on the model's GPU, ready for any stream."""
    with queue_for([model]) as queue:
        array = driver.upload(np.array(values, order="C"), queue.device, queue.stream)
        return replace(describe("weights", array), stream=None)


def downloaded(array: DeviceArray) -> np.ndarray:
    span = extent(array.view)
    if not span:
        return np.empty(array.shape, array.dtype)
    with queue_for([array]) as queue:
        memory = driver.download(array.address + span.start, len(span), queue.device, queue.stream)
    return np.ndarray(array.shape, array.dtype, memory, -span.start, array.view.strides).copy()
