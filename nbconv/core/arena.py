"""A program's temporaries: a stack in one buffer, laid out while the program is planned."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nbconv.core.shapes import Shape, round_up
from nbconv.core.views import DType, View

_LARGEST_RESULT = 1 << 46


def check_size(shape: Shape, dtype: DType) -> None:
    if math.prod(shape) * dtype.itemsize > _LARGEST_RESULT:
        raise ValueError(f"the result would have shape {shape}, which no memory can hold")


class Arena:
    """The base of each back end's programs."""

    def __init__(self, slot: int, real: DType, alignment: int) -> None:
        self.real, self._arena, self._alignment = real, slot, alignment
        self._arena_used = self._arena_size = 0
        self._notes: list[str] = []
        self.memory = 0

    def note(self, line: str) -> None:
        self._notes.append(line)

    def add_to_note(self, remarks: dict[str, bool]) -> None:
        """Those that hold."""
        self._notes[-1] += "".join(f", {remark}" for remark, holds in remarks.items() if holds)

    def describe(self) -> list[str]:
        return self._notes + [f"temporaries: {self._arena_size / 1024:,.0f} KiB"] * (self._arena_size > 0)

    def temporary(
        self, shape: Shape, is_complex: bool = False, channels_last: bool = False, dtype: DType | None = None
    ) -> View:
        if dtype is None:
            dtype = np.dtype(self.real.char.upper()) if is_complex else self.real
        if channels_last:
            return self.temporary((shape[0], *shape[2:], shape[1]), dtype=dtype).moveaxis(-1, 1)
        view = View.contiguous(self._arena, self._arena_used, shape, dtype)
        self._arena_used += round_up(view.size * dtype.itemsize, self._alignment)
        self._arena_size = max(self._arena_size, self._arena_used)
        return view

    @contextmanager
    def scope(self) -> Iterator[None]:
        used = self._arena_used
        yield
        self._arena_used = used
