"""Stand-ins for arrays, used while a call is planned: where the elements lie, but not their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from nbconv.shapes import Shape

DType: TypeAlias = np.dtype[Any]


@dataclass(frozen=True)
class View:
    """Part of the buffer that a program is given in some `slot`. Offset and strides are in bytes."""

    slot: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType
    aligned: bool = True

    @classmethod
    def contiguous(cls, slot: int, offset: int, shape: Shape, dtype: DType) -> "View":
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(slot, offset, shape, strides, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    def part(self, imaginary: bool) -> "View":
        """The real or the imaginary parts. A real view is its own real part."""
        if not self.is_complex:
            return self
        dtype = np.dtype(f"{self.dtype.byteorder}f{self.dtype.itemsize // 2}")
        return replace(self, offset=self.offset + imaginary * dtype.itemsize, dtype=dtype)

    def transpose(self, *order: int) -> "View":
        return replace(self, shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def moveaxis(self, source: int, target: int) -> "View":
        order = list(range(self.ndim))
        order.insert(target % self.ndim, order.pop(source))
        return self.transpose(*order)

    def split(self, axis: int, sizes: Sequence[int]) -> "View":
        """Make several axes of one."""
        steps = (self.strides[axis] * math.prod(sizes[i + 1 :]) for i in range(len(sizes)))
        shape = (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])
        return replace(self, shape=shape, strides=(*self.strides[:axis], *steps, *self.strides[axis + 1 :]))

    def __getitem__(self, index: Any) -> "View":
        """Index the leading axes by slices, by integers that are in range, or by None."""
        offset, shape, strides = self.offset, [], []
        axes = zip(self.shape, self.strides, strict=True)
        for entry in index if isinstance(index, tuple) else (index,):
            size, stride = (1, 0) if entry is None else next(axes)
            kept = range(size)[slice(None) if entry is None else entry]
            if isinstance(kept, range):
                shape.append(len(kept))
                strides.append(stride * kept.step)
            offset += stride * (kept.start if isinstance(kept, range) else kept)
        for size, stride in axes:
            shape.append(size)
            strides.append(stride)
        return replace(self, offset=offset, shape=tuple(shape), strides=tuple(strides))


def any_complex(*views: View | None) -> bool:
    return any(view is not None and view.is_complex for view in views)
