"""An array on a GPU, whichever library made it, as operators see it. Nothing here touches CUDA."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View


class Library(Protocol):
    """Allocates results and temporaries, so that they come from the caller's memory pool."""

    follows_stream: bool  # whether its own later work waits for what is launched on an array's `stream`

    def describe(self, array: Array) -> "DeviceArray": ...

    def empty(self, model: "DeviceArray", device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        """A new C-ordered array that is safe to write on `model`'s stream, and its address."""

    def scratch(self, model: "DeviceArray", device: int, size: int) -> tuple[Any, int]:
        """Likewise bytes for one call's temporaries, and what keeps them alive."""

    def finished(self, array: Array) -> Array:
        """A written array, as the caller should get it."""


@dataclass(slots=True)
class DeviceArray:
    address: int  # of the first element
    shape: Shape
    strides: Shape
    dtype: DType
    device: int | None  # None if it is empty, and its library does not say
    stream: int | None  # the handle of the stream that work on it must follow; None if it is ready
    writeable: bool
    library: Library
    owner: Array  # keeps the memory alive

    @property
    def view(self) -> View:
        """Its offset is the address."""
        steps = [stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        unit = self.dtype.itemsize // (2 if self.dtype.kind == "c" else 1) or 1
        aligned = not any(number % unit for number in (self.address, *steps))
        return View(0, self.address, self.shape, self.strides, self.dtype, aligned)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> "DeviceArray":
        part = self.view[index]
        return replace(self, address=part.offset, shape=part.shape, strides=part.strides)

    def outline(self) -> np.ndarray:
        """A NumPy array at the same addresses, to test for overlap. Reading it would crash."""
        interface = {
            "version": 3,
            "data": (self.address or 1, not self.writeable),
            "typestr": self.dtype.str,
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))
