"""Pointers and intrinsics for Numba's CUDA simulator, which has neither. They check what a GPU would not."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from nbconv.cuda.runtime.driver import cuda

_atomic = threading.Lock()


class Pointer:
    """Element 0 lies at `address`. Only the bytes at the offsets in `extent` may be touched."""

    def __init__(self, address: int, extent: range, dtype: Any) -> None:
        self.address, self.extent = address, extent
        memory = (ctypes.c_char * len(extent)).from_address(address + extent.start)
        self.elements = np.frombuffer(memoryview(memory), dtype)
        self.origin: int = -extent.start // self.elements.itemsize
        if address % self.elements.itemsize:
            raise ValueError(f"misaligned pointer to {self.elements.dtype}")

    def _position(self, index: int) -> int:
        position = self.origin + int(index)
        if position < 0:
            raise IndexError(f"index {index} lies before the array")
        return position

    def __getitem__(self, index: int) -> Any:
        return self.elements[self._position(index)]

    def __setitem__(self, index: int, value: Any) -> None:
        self.elements[self._position(index)] = value


def shared_memory(size: int, dtype: Any) -> Any:
    return cuda.jit(device=True)(lambda: cuda.shared.array(size, dtype))


def advanced(pointer: Pointer, count: int) -> Pointer:
    moved = object.__new__(Pointer)
    moved.elements, moved.origin = pointer.elements, pointer.origin + int(count)
    return moved


def load4(pointer: Any, start: int) -> tuple[Any, ...]:
    if start % 4 or start < 0 or getattr(pointer, "address", 0) % 16:
        raise ValueError(f"misaligned wide load at element {start}")
    return pointer[start], pointer[start + 1], pointer[start + 2], pointer[start + 3]


def typed(pointer: Pointer, offset: int, dtype: Any) -> Pointer:
    size = np.dtype(dtype).itemsize
    if offset < pointer.extent.start or offset + size > pointer.extent.stop:
        raise IndexError(f"byte {offset} lies outside the array")
    return Pointer(pointer.address + int(offset), range(size), dtype)


def multiply_high(first: Any, second: Any) -> Any:
    return type(first)(int(first) * int(second) >> 8 * first.itemsize)


def atomic_exchange(pointer: Pointer, index: int, value: int) -> Any:
    with _atomic:
        old, pointer[index] = pointer[index], value
    return old


def atomic_max(pointer: Pointer, index: int, value: int) -> None:
    with _atomic:
        pointer[index] = max(pointer[index], value)


def unrolled(count: int, body: Callable[..., None]) -> Callable[[tuple[Any, ...]], None]:
    def repeat(arguments: tuple[Any, ...]) -> None:
        for number in range(count):
            body(number, *arguments)

    return repeat
