"""What the two back ends' steps for missing values share: the positions that a tile reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbconv.core.shapes import ZEROS
from nbconv.core.views import View

# The columns of `reading_table`.
SIZE, FIRST, LENGTH, MODE, LOW, HIGH, STRIDE, MASK_STRIDE = range(8)
READING_COLUMNS = 8


class Reach(NamedTuple):
    """`size` positions from `first` on, along an axis of `length` elements that is padded by `mode`.

    Positions outside `range(low, high)` are missing. Within it, a zero of the padding is a value that is present.
    """

    size: int
    first: int
    length: int
    mode: int
    low: int
    high: int

    @classmethod
    def whole(cls, length: int) -> "Reach":
        return cls(length, 0, length, ZEROS, 0, length)

    def part(self, positions: slice) -> "Reach":
        return self._replace(size=positions.stop - positions.start, first=self.first + positions.start)


def _innermost_first(view: View) -> list[int]:
    return sorted(range(view.ndim), key=lambda axis: (view.shape[axis] == 1, abs(view.strides[axis])))


def reading_table(x: View, mask: View | None, reaches: Sequence[Reach], tile: View) -> np.ndarray:
    """A row for each axis, in the order of the contiguous `tile`'s memory, innermost first. Strides are in bytes."""
    rows = [(*reaches[axis], x.strides[axis], mask.strides[axis] if mask else 0) for axis in _innermost_first(tile)]
    return np.array(rows, np.int64)
