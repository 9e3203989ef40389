"""What both back ends' programs share: numbered buffers, loops, and one arena for all temporaries.

Each temporary has a slot of its own, and lives from the first step that uses it to the last. Once a program is planned,
temporaries whose lives do not overlap are given the same part of the arena.
"""

import heapq
import math
from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nbconv.core.shapes import Shape, round_up
from nbconv.core.views import DType, View

Step = TypeVar("Step")
_LARGEST_RESULT = 1 << 46


def check_size(shape: Shape, dtype: DType) -> None:
    if math.prod(shape) * dtype.itemsize > _LARGEST_RESULT:
        raise ValueError(f"the result would have shape {shape}, which no memory can hold")


class Cursor(NamedTuple):
    """In round `n` of a loop, the buffer in `slot` starts `n * stride` bytes past the one in `base`."""

    slot: int
    base: int
    stride: int


class Loop(NamedTuple):
    rounds: int
    cursors: Sequence[Cursor]
    steps: list[object]


class Arena(Generic[Step]):
    """The first slots hold the caller's arrays."""

    def __init__(self, arguments: int, real: DType, alignment: int) -> None:
        self.real, self.memory, self.is_native = real, 0, False
        self._slots, self._alignment = arguments, alignment
        self._steps: list[Step | Loop] = []
        self._results: list[View] = []
        self._offered: list[View] = []
        self._notes: list[str] = []
        self._step_count = 0
        # By slot: the bytes of each temporary, its first and last step, and the buffer that each cursor moves in.
        self._sizes: dict[int, int] = {}
        self._lives: dict[int, tuple[int, int]] = {}
        self._bases: dict[int, int] = {}

    def _new_slot(self) -> int:
        self._slots += 1
        return self._slots - 1

    def _add(self, step: Step, slots: Iterable[int]) -> None:
        """Add a step, which uses the buffers in these slots."""
        self._steps.append(step)
        now = self._step_count = self._step_count + 1
        for slot in slots:
            if (base := self._bases.get(slot, slot)) in self._sizes:
                self._lives[base] = self._lives.get(base, (now,))[0], now

    def note(self, line: str) -> None:
        self._notes.append(line)

    def add_to_note(self, remarks: dict[str, bool]) -> None:
        """Add the remarks that hold to the last note."""
        self._notes[-1] += "".join(f", {remark}" for remark, holds in remarks.items() if holds)

    def describe(self) -> list[str]:
        size = self._layout[1]
        return self._notes + [f"temporaries: {size / 1024:,.0f} KiB"] * (size > 0)

    def result(self, shape: Shape, dtype: DType) -> View:
        if self._offered:
            return self._offered.pop(0)
        check_size(shape, dtype)
        self._results.append(View.contiguous(self._new_slot(), 0, shape, dtype))
        return self._results[-1]

    @contextmanager
    def results_in(self, views: Sequence[View]) -> Iterator[None]:
        self._offered = list(views)
        yield
        assert not self._offered

    def temporary(
        self, shape: Shape, is_complex: bool = False, channels_last: bool = False, dtype: DType | None = None
    ) -> View:
        if dtype is None:
            dtype = np.dtype(self.real.char.upper()) if is_complex else self.real
        if channels_last:
            return self.temporary((shape[0], *shape[2:], shape[1]), dtype=dtype).moveaxis(-1, 1)
        view = View.contiguous(self._new_slot(), 0, shape, dtype)
        self._sizes[view.slot] = round_up(view.size * dtype.itemsize, self._alignment)
        return view

    @contextmanager
    def computing_in(self, real: DType) -> Iterator[None]:
        usual, self.real = self.real, real
        yield
        self.real = usual

    @contextmanager
    def repeated(
        self, rounds: int, views: Sequence[View | None], strides: Sequence[int]
    ) -> Iterator[list[View | None]]:
        if rounds == 1:
            yield list(views)
            return
        older_slots, first_step, first_note = self._slots, self._step_count + 1, len(self._notes)
        # Views of one buffer that move together share a cursor, so that equal views stay equal.
        moves = {(view.slot, stride): None for view, stride in zip(views, strides, strict=True) if view and stride}
        cursors = {move: Cursor(self._new_slot(), *move) for move in moves}
        self._bases |= {cursor.slot: self._bases.get(cursor.base, cursor.base) for cursor in cursors.values()}
        outer_steps, self._steps = self._steps, []
        yield [
            replace(view, slot=cursors[view.slot, stride].slot) if view and stride else view
            for view, stride in zip(views, strides, strict=True)
        ]
        self._steps = [*outer_steps, Loop(rounds, list(cursors.values()), list(self._steps))]
        for slot, (first, last) in self._lives.items():
            if slot < older_slots and last >= first_step:  # Every round needs what was made before the loop.
                self._lives[slot] = min(first, first_step), self._step_count
        self._notes[first_note:] = [f"{rounds} times:", *(f"  {line}" for line in self._notes[first_note:])]

    @cached_property
    def _layout(self) -> tuple[dict[int, int], int]:
        """Where each temporary starts in the arena, and the arena's size. Each takes the first gap that holds it."""
        offsets, size = {}, 0
        taken: list[tuple[int, int]] = []
        endings: list[tuple[int, tuple[int, int]]] = []
        for slot, (first, last) in sorted(self._lives.items(), key=lambda life: life[1][0]):
            while endings and endings[0][0] < first:
                taken.remove(heapq.heappop(endings)[1])
            offset = 0
            for start, stop in taken:
                if start - offset >= self._sizes[slot]:
                    break
                offset = stop
            offsets[slot], part = offset, (offset, offset + self._sizes[slot])
            insort(taken, part)
            heapq.heappush(endings, (last, part))
            size = max(size, part[1])
        return offsets, size
