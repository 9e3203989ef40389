"""Stand-ins for arrays, used while a call is planned: where the elements lie, but not their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from nbconv.core.shapes import Shape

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

    @property
    def is_whole(self) -> bool:
        """Whether it holds bools or integers."""
        return self.dtype.kind in "biu"

    @property
    def has_channels_innermost(self) -> bool:
        """Whether axis 1 has the shortest steps through memory, as it has when channels are last."""
        steps = [abs(step) for step, size in zip(self.strides, self.shape, strict=True) if size > 1 and step]
        return self.shape[1] > 1 and abs(self.strides[1]) == min(steps, default=0)

    @property
    def order(self) -> Shape:
        """Its axes, from the one with the longest steps through memory to the one with the shortest."""
        return tuple(sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis])))

    def part(self, imaginary: bool) -> "View":
        """The real or the imaginary parts. A real view is its own real part."""
        if not self.is_complex:
            return self
        dtype = np.dtype(f"{self.dtype.byteorder}f{self.dtype.itemsize // 2}")
        return replace(self, offset=self.offset + imaginary * dtype.itemsize, dtype=dtype)

    def exact_parts(self) -> list["View"]:
        """Real views that float64 holds exactly: the halves of complex numbers, and of 64-bit integers."""
        if self.is_complex:
            return [self.part(False), self.part(True)]
        if self.dtype.kind == "f" or self.dtype.itemsize < 8:
            return [self]
        half = np.dtype(f"{self.dtype.byteorder}u4")
        return [
            replace(self, offset=self.offset + shift, dtype=half)
            for shift in ((4, 0) if half.str[0] == ">" else (0, 4))
        ]

    def broadcast(self, shape: Shape) -> "View":
        padded = self[(None,) * (len(shape) - self.ndim)]
        strides = tuple(0 if size == 1 else stride for size, stride in zip(padded.shape, padded.strides, strict=True))
        return replace(self, shape=shape, strides=strides)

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

    def flattened(self, axis: int) -> "View | None":
        """The axes from this one on as one, if their elements are evenly spaced."""
        size, step = 1, self.strides[-1]
        for length, stride in zip(self.shape[: axis - 1 : -1], self.strides[: axis - 1 : -1], strict=True):
            step = stride if size == 1 else step
            if length > 1 and stride != size * step:
                return None
            size *= length
        return replace(self, shape=(*self.shape[:axis], size), strides=(*self.strides[:axis], step))

    def reshaped(self, shape: Shape) -> "View | None":
        """As NumPy's `reshape`, unless that would need a copy."""
        outline = np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides)  # never read
        try:
            return replace(self, shape=shape, strides=outline.reshape(shape, copy=False).strides)
        except ValueError:
            return None

    def windows(self, axis: int, count: int, step: int, length: int) -> "View":
        """Make two axes of one: `count` stretches of `length` elements, which start `step` apart."""
        pair = self.split(axis, (count, step))
        return replace(pair, shape=(*self.shape[:axis], count, length, *self.shape[axis + 1 :]))

    def along(self, axis: int, part: slice) -> "View":
        return self[(*[slice(None)] * (axis % self.ndim), part)]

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


def stride_table(*views: View) -> np.ndarray:
    """How to walk over views of one shape: a row for each axis, of its size and then each view's stride.

    The rows follow the first view's memory, innermost first. Axes that are evenly spaced in all views share a row.
    """
    rows: list[list[int]] = []
    axes = zip(views[0].shape, *(view.strides for view in views), strict=True)
    for size, *strides in sorted(axes, key=lambda axis: abs(axis[1])):
        if rows and strides == [stride * rows[-1][0] for stride in rows[-1][1:]]:
            rows[-1][0] *= size
        elif size > 1:
            rows.append([size, *strides])
    return np.array(rows or [[1] + [0] * len(views)], np.int64)
