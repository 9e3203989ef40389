"""A CPU program's skeleton: its buffers, its temporaries, and a list of steps that use them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from types import SimpleNamespace

import numpy as np

from nbconv.core.arena import Arena, check_size
from nbconv.core.program import Array, Kept
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Job, Worker
from nbconv.cpu.jit.records import memory_of
from nbconv.cpu.runtime.tasks import Frame, Launch, Scratch, Workload, aligned_empty
from nbconv.cpu.tuning import CACHE_LINE

Step = Callable[[Frame], None]

_BYTE = np.dtype(np.uint8)
_MOST_KEPT_SCRATCH = 40 << 20
_temporaries = Scratch()


class Steps(Arena):
    def __init__(self, arguments: int, real: DType) -> None:
        super().__init__(arguments, real, CACHE_LINE)
        self._steps: list[Step] = []
        self._slots = arguments + 1
        self._is_sequel = False

    def _new_slot(self) -> int:
        self._slots += 1
        return self._slots - 1

    def result(self, shape: Shape, dtype: DType) -> View:
        check_size(shape, dtype)
        np.empty(shape, dtype)  # Touches no page. If it fails, it spares planning work that could never run.
        slot = self._new_slot()
        # First, so that running out of memory leaves nothing half done.
        self._steps.insert(0, lambda frame: frame.place(slot, aligned_empty(shape, dtype)))
        return View.contiguous(slot, 0, shape, dtype)

    def launch(self, worker: Worker[Job], job: Job, load: Workload) -> None:
        launch = Launch(worker, job, load, self.real)
        self._steps.append(launch.run)
        self.memory += memory_of(job)
        self.note(f"cpu: {worker.name}, {load.tasks} tasks, {launch.pitch / 1024:,.0f} KiB of scratch for each thread")

    def on_host(self, function: Callable[..., bool | None], *views: View) -> None:
        """Call a NumPy function on the views' arrays. By returning True, it raises the alarm."""

        def call(frame: Frame) -> None:
            if function(*(_as_array(view, frame) for view in views)):
                frame.raise_alarm()

        self._steps.append(call)
        self.note(
            f"cpu: {function.__module__.removeprefix('nbconv.cpu.')}.{function.__name__.lstrip('_')}, through NumPy"
        )

    def computed_once(self, key: Hashable | None, shape: Shape, fill: Callable[[View], None]) -> View:
        """Reals written by the steps that `fill` adds. With a key, they are kept from run to run."""
        if key is None:
            view = self.temporary(shape)
            fill(view)
            return view
        key = key, self.real
        view, start = View.contiguous(self._new_slot(), 0, shape, self.real), len(self._steps)
        fill(view)
        filling = self._steps[start:]

        def fetch(frame: Frame) -> None:
            known = frame.kept.get(key)
            frame.place(view.slot, aligned_empty(shape, view.dtype) if known is None else known)
            if known is None:
                for step in filling:
                    step(frame)
                frame.kept[key] = frame.buffers[view.slot]

        self._steps[start:] = [fetch]
        return view

    def _sequel(self, plan: Callable[..., None], *arguments: int) -> "Steps":
        """A program on this one's buffers, with temporaries of its own."""
        steps = type(self)(self._slots, self.real)
        steps._is_sequel = True
        plan(steps, *arguments)
        return steps

    def on_alarm(self, plan: Callable[["Steps"], None]) -> None:
        """If a step before this raises the alarm, run the steps that `plan` adds. They are planned only then."""
        fallback = cache(lambda: self._sequel(plan))

        def check(frame: Frame) -> None:
            if frame.take_alarm():
                fallback().run(frame.buffers, frame.kept)

        self._steps.append(check)

    def afresh(self, plan: Callable[["Steps", int], None], numbers: range) -> None:
        """For each number, plan steps, run them and drop them: for plans too large to keep."""

        def each(frame: Frame) -> None:
            for number in numbers:
                self._sequel(plan, number).run(frame.buffers, frame.kept)

        self._steps.append(each)
        self.note(f"cpu: {len(numbers)} sections, each planned as it is run")

    def run(self, arguments: Sequence[Array | None], kept: Kept | None) -> list[Array]:
        frame = Frame(arguments, self._slots, {} if kept is None else kept)
        if self._is_sequel or self._arena_size > _MOST_KEPT_SCRATCH:
            frame.place(self._arena, aligned_empty((self._arena_size,), _BYTE))
        elif self._arena_size:
            frame.place(self._arena, _temporaries.reserve(self._arena_size))
        for step in self._steps:
            step(frame)
        return frame.buffers


def _as_array(view: View, frame: Frame) -> np.ndarray:
    address = frame.address(view.slot) + view.offset
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": view.dtype.str,
        "shape": view.shape,
        "strides": view.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
