"""What a step's tasks need: their number and cost, and scratch memory."""

import math
import threading
from typing import NamedTuple

import numpy as np

from nbconv.core.shapes import Shape, round_up
from nbconv.core.views import DType
from nbconv.cpu.jit.records import address_of
from nbconv.cpu.tuning import CACHE_LINE

# Each thread returns to Python after about this much work, so that Ctrl-C is heard.
SLICE_CYCLES = 400_000_000
_SMALL_BYTES = 1 << 15


class Workload(NamedTuple):
    """A job's number of tasks, and the cycles and scratch that one of them needs."""

    tasks: int
    cycles: float
    reals: int
    ints: int


class Regions:
    """Divides a worker's scratch of reals into aligned regions."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, count: int) -> int:
        start = self.size
        self.size += round_up(count, CACHE_LINE // 4)
        return start


def aligned_empty(shape: Shape, dtype: DType) -> np.ndarray:
    """An uninitialised array that, unless it is small, starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES:
        return np.empty(shape, dtype)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % CACHE_LINE)


class Scratch(threading.local):
    """Kept between calls, one for each Python thread: fresh pages would cost more than small jobs do."""

    kept = np.empty(0, np.uint8), 0

    def reserve(self, size: int) -> int:
        """The address of at least so many bytes."""
        if size > len(self.kept[0]):
            buffer = aligned_empty((max(size, _SMALL_BYTES),), self.kept[0].dtype)
            self.kept = buffer, address_of(buffer)
        return self.kept[1]
