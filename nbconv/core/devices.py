"""An array on a GPU, whichever library made it, as operators see it. Nothing here touches CUDA."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View


class Library(Protocol):
    """Allocates results and temporaries, so that they come from the caller's memory pool."""

    follows_stream: bool  # whether its own later work waits for what is launched on an array's `stream`

    def empty(self, model: "DeviceArray", device: int, shape: Shape, dtype: DType) -> tuple[Array, int]:
        """A new C-ordered array that is safe to write on `model`'s stream, and its address."""

    def finished(self, array: Array) -> Array:
        """A written array, as the caller should get it."""


@dataclass(frozen=True)
class DeviceArray:
    view: View  # its offset is the first element's address
    device: int | None  # None if it is empty, and its library does not say
    stream: int | None  # the handle of the stream that work on it must follow; None if it is ready
    writeable: bool
    library: Library
    owner: Array  # keeps the memory alive

    @property
    def address(self) -> int:
        return self.view.offset

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return self.view.ndim

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    def __getitem__(self, index: Any) -> "DeviceArray":
        return replace(self, view=self.view[index])

    def outline(self) -> np.ndarray:
        """A NumPy array at the same addresses, to test for overlap. Reading it would crash."""
        interface = {
            "version": 3,
            "data": (self.address or 1, not self.writeable),
            "typestr": self.dtype.str,
            "shape": self.shape,
            "strides": self.view.strides,
        }
        return np.asarray(type("Outline", (), {"__array_interface__": interface})())
