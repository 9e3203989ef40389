"""A CUDA program's skeleton: its buffers, its tables, and a list of launches that use them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from nbconv.core.arena import Arena, Loop
from nbconv.core.program import Array, Kept
from nbconv.core.shapes import ceil_div
from nbconv.core.views import DType, View
from nbconv.cuda.runtime import driver
from nbconv.cuda.runtime.kernels import Kernel
from nbconv.cuda.runtime.launches import Launch, Place, Work
from nbconv.cuda.runtime.queues import Queue

_ALIGNMENT = 256
_BYTE = np.dtype(np.uint8)


class Steps(Arena[Callable[[Place], None]]):
    def __init__(self, arguments: int, real: DType) -> None:
        super().__init__(arguments, real, _ALIGNMENT)
        self._tables = self._new_slot()
        self._table_bytes = bytearray()
        self._table_offsets: dict[bytes, int] = {}
        self._uploaded: dict[int, driver.Memory] = {}

    def _store(self, table: np.ndarray) -> View:
        content = table.tobytes()
        if content not in self._table_offsets:
            self._table_offsets[content] = len(self._table_bytes)
            self._table_bytes += content + bytes(-len(content) % _ALIGNMENT)
            self.memory = 2 * len(self._table_bytes)  # Each is a key too.
        return View.contiguous(self._tables, self._table_offsets[content], (table.size,), table.dtype)

    def constant(self, values: np.ndarray) -> View:
        """An array that is uploaded with the tables."""
        table = self._store(values)
        return View.contiguous(table.slot, table.offset, values.shape, values.dtype)

    def launch(self, kernel: Kernel, element: Any, batch: Sequence[Work], option: Any = None) -> None:
        if blocks := sum(work.blocks * work.parts for work in batch):
            launch = Launch(kernel, element, option, batch, self._store)
            self._add(launch, launch.slots)
            self.note(f"cuda: {kernel.build.__module__.removeprefix('nbconv.cuda.')}, {blocks} blocks")

    def launch_threads(self, kernel: Kernel, element: Any, job: Any, threads: int, option: Any = None) -> None:
        self.launch(kernel, element, [Work(job, ceil_div(threads, driver.THREADS))], option)

    def inspect(self, scalar: View, check: Callable[[Any], None]) -> None:
        """Wait for the steps so far, and hand one number to the host."""

        def fetch(place: Place) -> None:
            address = place.addresses[scalar.slot] + scalar.offset
            check(driver.download(address, scalar.dtype.itemsize, int(place.stream)).view(scalar.dtype)[0])

        self._add(fetch, [scalar.slot])
        self.note("cuda: wait, and check a number on the host")

    def with_fallback(
        self, quick: Callable[[Self], None], careful: Callable[[Self], None], views: Sequence[View | None]
    ) -> None:
        """Looking for an alarm would mean waiting for the GPU, so the careful steps are always taken."""
        careful(self)

    def unkept(self, plan: Callable[[Self, int], None], numbers: range, views: Sequence[View | None]) -> None:
        """Tables are uploaded once for the whole program, so here these steps are kept too."""
        for number in numbers:
            plan(self, number)

    def _tables_on(self, queue: Queue) -> int:
        if queue.device not in self._uploaded:
            tables = driver.upload(np.frombuffer(self._table_bytes, _BYTE), queue.device, queue.stream)
            self._uploaded.setdefault(queue.device, tables)
        return self._uploaded[queue.device].address

    def run(self, arguments: Sequence[Array | None], kept: Kept | None) -> list[Array]:
        """The arguments are `DeviceArray`s on one GPU. The results are of the first one's library."""
        with Queue(arguments) as queue:
            model, device, library = queue.model, queue.device, queue.model.library
            offsets, size = self._layout
            _arena, arena_address = library.scratch(model, device, size) if size else (None, 0)
            buffers, addresses = [*arguments, *[None] * (self._slots - len(arguments))], [0] * self._slots
            addresses[: len(arguments)] = [0 if array is None else array.address for array in arguments]
            addresses[self._tables] = self._tables_on(queue) if self._table_bytes else 0
            for slot, offset in offsets.items():
                addresses[slot] = arena_address + offset
            for view in self._results:
                buffers[view.slot], addresses[view.slot] = library.empty(model, device, view.shape, view.dtype)
            _launch_all(self._steps, Place(device, driver.Stream(queue.stream), addresses))
        for view in self._results:
            buffers[view.slot] = library.finished(buffers[view.slot])
        return buffers


def _launch_all(steps: Iterable[Any], place: Place) -> None:
    for step in steps:
        if not isinstance(step, Loop):
            step(place)
            continue
        for number in range(step.rounds):
            for slot, base, stride in step.cursors:
                place.addresses[slot] = place.addresses[base] + number * stride
            _launch_all(step.steps, place)
