"""A CPU program's skeleton: the kinds of step that can be added to it, and the buffers of a run."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy as np

from nbconv.core.arena import Arena
from nbconv.core.program import Array, Kept
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Job, Worker
from nbconv.cpu.jit.records import address_of, memory_of, slots_in
from nbconv.cpu.runtime.driver import ALARM, HEADER_WORDS
from nbconv.cpu.runtime.table import Frame, Launch, Pause, Table
from nbconv.cpu.runtime.tasks import Scratch, Workload, aligned_empty
from nbconv.cpu.tuning import CACHE_LINE

_BYTE = np.dtype(np.uint8)
_MOST_KEPT_SCRATCH = 40 << 20
# A fused function keeps a larger arena with its weights, since fresh pages would cost it a tenth of its time.
_ARENA, _MOST_KEPT_ARENA = "arena", 512 << 20
_MANY_WEIGHTS = 16
_OWNER = "owner"  # the key of an object that tells one holder of packed weights from another
_temporaries = Scratch()


class _Last(NamedTuple):
    """A run's frame. It holds only addresses, and so keeps no weights alive."""

    owner: object
    table: Table
    frame: Frame
    changing: list[int]  # the slots of arguments and results


def _with_addresses(model: Frame, buffers: Sequence[Array], slots: Iterable[int]) -> Frame:
    frame = model[:]
    for slot in slots:
        if buffers[slot] is not None:
            frame[HEADER_WORDS + slot] = address_of(buffers[slot])
    return frame


class Steps(Arena[Launch | Pause]):
    def __init__(self, arguments: int, real: DType) -> None:
        super().__init__(arguments, real, CACHE_LINE)
        self._packed: dict[Hashable, View] = {}
        self._constants: dict[int, np.ndarray] = {}
        self._is_packing = False
        self._inherited = 0  # how many slots a sequel takes over
        self._tables: dict[bool, Table] = {}
        self._arguments = arguments
        self._last: _Last | None = None

    def result(self, shape: Shape, dtype: DType) -> View:
        view = super().result(shape, dtype)
        np.empty(shape, dtype)  # Touches no page. If it fails, it spares planning work that could never run.
        return view

    def constant(self, values: np.ndarray) -> View:
        view = View.contiguous(self._new_slot(), 0, values.shape, values.dtype)
        self._constants[view.slot] = np.array(values, order="C", copy=values.flags.writeable or None)
        self.memory += values.nbytes * values.flags.writeable
        return view

    def launch(self, worker: Worker[Job], job: Job, load: Workload) -> None:
        launch = Launch(worker, job, load, self.real, self._is_packing)
        self._add(launch, slots_in(job))
        self.memory += memory_of(job)
        scratch = f"{launch.scratch_bytes / 1024:,.0f} KiB of scratch for each thread"
        self.note(f"cpu: {worker.name}, {load.tasks} tasks, {scratch}")

    def in_python(self, function: Callable[..., bool | None], *views: View) -> None:
        """Call a function on the views' arrays. By returning True, it raises the alarm. It is for BLAS."""

        def call(frame: Frame) -> None:
            if function(*(_as_array(view, frame) for view in views)):
                frame[HEADER_WORDS + ALARM] = 1

        self._add(Pause(call), [view.slot for view in views])
        name = f"{function.__module__.removeprefix('nbconv.cpu.')}.{function.__name__.lstrip('_')}"
        self.note(f"cpu: {name}, through NumPy")

    def computed_once(self, key: Hashable | None, shape: Shape, fill: Callable[[View], None]) -> View:
        """Reals written by the launches that `fill` adds. With a key, a prepared layer keeps them from run to run."""
        if key is None:
            view = self.temporary(shape)
            fill(view)
            return view
        if (key, self.real) not in self._packed:
            self._packed[key, self.real] = View.contiguous(self._new_slot(), 0, shape, self.real)
            self._is_packing = True
            fill(self._packed[key, self.real])
            self._is_packing = False
        return self._packed[key, self.real]

    def on_alarm(self, plan: Callable[[Self], None], views: Sequence[View | None]) -> None:
        """If an earlier step has raised the alarm, plan steps on these views, and run them."""
        real = self.real
        fallback = cache(lambda: self._sequel(real, plan))

        def check(frame: Frame) -> None:
            if frame[HEADER_WORDS + ALARM]:
                frame[HEADER_WORDS + ALARM] = 0
                fallback()._run_within(frame)

        self._add(Pause(check), [view.slot for view in views if view])

    def with_fallback(
        self, quick: Callable[[Self], None], careful: Callable[[Self], None], views: Sequence[View | None]
    ) -> None:
        if self.is_native:
            careful(self)
            return
        quick(self)
        self.on_alarm(careful, views)

    def unkept(self, plan: Callable[[Self, int], None], numbers: range, views: Sequence[View | None]) -> None:
        if self.is_native:
            for number in numbers:
                plan(self, number)
            return
        real = self.real

        def each(frame: Frame) -> None:
            for number in numbers:
                self._sequel(real, plan, number)._run_within(frame)

        self._add(Pause(each), [view.slot for view in views if view])
        self.note(f"cpu: {len(numbers)} sections, each planned as it is run")

    def _sequel(self, real: DType, plan: Callable[..., None], *arguments: int) -> Self:
        """A program whose arguments are all of this one's buffers."""
        sequel = type(self)(self._slots, real)
        sequel._inherited = self._slots
        plan(sequel, *arguments)
        return sequel

    def run(self, arguments: Sequence[Array | None], kept: Kept | None) -> list[Array]:
        buffers = [*arguments, *[None] * (self._slots - len(arguments))]
        for view in self._results:
            buffers[view.slot] = aligned_empty(view.shape, view.dtype)
        self._run(buffers, kept, None)
        return buffers

    def blank_buffers(self) -> list[Array]:
        return [None] * self._slots

    def _run_within(self, outer: Frame) -> None:
        self._run(self.blank_buffers(), None, outer)

    def framed(self, buffers: list[Array], kept: Kept | None) -> tuple[Table, Frame]:
        """A table, and a frame that lacks only the arena. The constants and packed weights are put into `buffers`."""
        is_packed = not self._packed or (kept is not None and all(key in kept for key in self._packed))
        for key, view in self._packed.items():
            buffers[view.slot] = kept[key] if is_packed and kept else aligned_empty(view.shape, view.dtype)
        for slot, values in self._constants.items():
            buffers[slot] = values
        if (table := self._tables.get(is_packed)) is None:
            table = self._tables[is_packed] = Table(self._steps, self._slots, self._layout, is_packed)
        return table, _with_addresses(table.blank_frame, buffers, range(len(buffers)))

    def _framed_again(self, buffers: list[Array], kept: Kept | None) -> tuple[Table, Frame]:
        """As `framed`. A network has hundreds of weights, so their addresses are remembered from the last run."""
        if kept is None or len(self._packed) + len(self._constants) < _MANY_WEIGHTS:
            return self.framed(buffers, kept)
        if (last := self._last) and last.owner is kept.get(_OWNER):
            return last.table, _with_addresses(last.frame, buffers, last.changing)
        changing = [*range(self._arguments), *(view.slot for view in self._results)]
        table, frame = self.framed(buffers, kept)
        if table.skips_packing:
            self._last = _Last(kept.setdefault(_OWNER, object()), table, frame[:], changing)
        return table, frame

    def _run(self, buffers: list[Array], kept: Kept | None, outer: "Frame | None") -> None:
        table, frame = self._framed_again(buffers, kept)
        size, arena = table.arena_bytes, None
        if outer:
            inherited = slice(HEADER_WORDS, HEADER_WORDS + self._inherited)
            frame[inherited] = outer[inherited]
        if outer or size > _MOST_KEPT_SCRATCH:
            arena = kept.pop(_ARENA, None) if kept else None  # Taking it out keeps other threads off it.
            arena = aligned_empty((size,), _BYTE) if arena is None or len(arena) < size else arena
            frame[HEADER_WORDS + table.arena_slot] = address_of(arena)
        elif size:
            frame[HEADER_WORDS + table.arena_slot] = _temporaries.reserve(size)
        table.run(frame)
        if outer:
            outer[HEADER_WORDS + ALARM] |= frame[HEADER_WORDS + ALARM]
        if kept is not None and not table.skips_packing:
            for key, view in self._packed.items():
                kept.setdefault(key, buffers[view.slot])  # Another program may have remembered the older one.
        if kept is not None and arena is not None and size <= _MOST_KEPT_ARENA:
            kept[_ARENA] = arena


def _as_array(view: View, frame: Frame) -> np.ndarray:
    interface = {
        "version": 3,
        "data": (frame[HEADER_WORDS + view.slot] + view.offset, False),
        "typestr": view.dtype.str,
        "shape": view.shape,
        "strides": view.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
