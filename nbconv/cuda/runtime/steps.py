"""A CUDA program's skeleton: its buffers, its tables, and a list of launches that use them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbconv.core.arena import Arena, check_size
from nbconv.core.program import Array, Kept
from nbconv.core.shapes import Shape, ceil_div
from nbconv.core.views import DType, View
from nbconv.cuda.runtime import driver
from nbconv.cuda.runtime.kernels import Kernel
from nbconv.cuda.runtime.launches import Launch, Place, Work
from nbconv.cuda.runtime.queues import Queue

_ALIGNMENT = 256
_BYTE = np.dtype(np.uint8)


class Steps(Arena):
    def __init__(self, arguments: int, real: DType) -> None:
        super().__init__(arguments, real, _ALIGNMENT)
        self._steps: list[Callable[[Place], None]] = []
        # After the arguments come all temporaries, as a stack; all tables; and the results.
        self._tables = arguments + 1
        self._results: list[View] = []
        self._table_bytes = bytearray()
        self._table_offsets: dict[bytes, int] = {}
        self._uploaded: dict[int, driver.Memory] = {}

    def result(self, shape: Shape, dtype: DType) -> View:
        check_size(shape, dtype)
        self._results.append(View.contiguous(self._tables + 1 + len(self._results), 0, shape, dtype))
        return self._results[-1]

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
            self._steps.append(Launch(kernel, element, option, batch, self._store))
            self.note(f"cuda: {kernel.build.__module__.removeprefix('nbconv.cuda.')}, {blocks} blocks")

    def launch_threads(self, kernel: Kernel, element: Any, job: Any, threads: int, option: Any = None) -> None:
        self.launch(kernel, element, [Work(job, ceil_div(threads, driver.THREADS))], option)

    def inspect(self, scalar: View, check: Callable[[Any], None]) -> None:
        """Wait for the steps so far, and hand one number to the host."""

        def fetch(place: Place) -> None:
            address = place.addresses[scalar.slot] + scalar.offset
            check(driver.download(address, scalar.dtype.itemsize, int(place.stream)).view(scalar.dtype)[0])

        self._steps.append(fetch)
        self.note("cuda: wait, and check a number on the host")

    def _tables_on(self, queue: Queue) -> int:
        if queue.device not in self._uploaded:
            tables = driver.upload(np.frombuffer(self._table_bytes, _BYTE), queue.device, queue.stream)
            self._uploaded.setdefault(queue.device, tables)
        return self._uploaded[queue.device].address

    def run(self, arguments: Sequence[Array | None], kept: Kept | None) -> list[Array]:
        """The arguments are `DeviceArray`s on one GPU. The results are of the first one's library."""
        with Queue(arguments) as queue:
            model, device, library = queue.model, queue.device, queue.model.library
            arena, arena_address = library.scratch(model, device, self._arena_size) if self._arena_size else (None, 0)
            addresses = [0 if array is None else array.address for array in arguments]
            addresses += arena_address, self._tables_on(queue) if self._table_bytes else 0
            results = []
            for view in self._results:
                result, address = library.empty(model, device, view.shape, view.dtype)
                results.append(result)
                addresses.append(address)
            place = Place(device, driver.Stream(queue.stream), addresses)
            for step in self._steps:
                step(place)
        return [*arguments, arena, None, *map(library.finished, results)]
