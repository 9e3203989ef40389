"""One planned launch: its variant, and its parameters, packed once. A run fills in only the addresses."""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.views import View
from nbconv.cuda.runtime import driver
from nbconv.cuda.runtime.kernels import Kernel, Variant, is_record

# Short of 2 ** 31, so that a loop's counter may step past its end.
LARGEST_NARROW_INDEX = 2**31 - 2**24
MOST_BLOCKS = (2**31 - 1, 2**16 - 1, 2**16 - 1)
_BUFFER, _BUFFER_SIZE, _END = 1, 2, 0  # the driver's names for the parts of a launch's `extra`


class Place(NamedTuple):
    """Where a run's launches go, and the address in each of its slots."""

    device: int
    stream: Any  # a `driver.Stream`
    addresses: list[int]


class Work(NamedTuple):
    """A job, and the grid that does it."""

    job: Any
    blocks: int
    parts: int = 1


class Field(NamedTuple):
    value: Any
    is_pointer: bool
    scalar: Any


def extent(view: View) -> range:
    """The offsets of the bytes that a view spans, from its first element."""
    if not view.size:
        return range(0)
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + view.dtype.itemsize)


def fields(record: Any, variant: Variant) -> Iterator[Field]:
    """Flattened, as a kernel's parameters are."""
    for value, annotation in zip(record, type(record).__annotations__.values(), strict=True):
        if is_record(annotation):
            yield from fields(value, variant)
        else:
            yield Field(value, *variant.resolve(annotation))


def _magnitudes(job: Any, variant: Variant) -> Iterator[int]:
    """The largest indices that a job leads to."""
    for value, is_pointer, scalar in fields(job, variant):
        if isinstance(value, View):
            yield len(extent(value)) // np.dtype(scalar).itemsize
        elif is_pointer and value is not None:
            yield max(value.size, int(np.abs(value).max(initial=0)) if scalar is variant.index else 0)
        elif not is_pointer and scalar is variant.index:
            yield abs(value)


def fits_narrow_indices(work: Work, element: Any) -> bool:
    return max(work.blocks * driver.THREADS, *_magnitudes(work.job, Variant(element, np.int32))) <= LARGEST_NARROW_INDEX


def _differences(field: Sequence[Field]) -> list[int]:
    """One field of each job of a batch, as `intrinsics.job_of_block` reads it."""
    first = field[0].value
    if isinstance(first, View):
        assert all(each.value.slot == first.slot for each in field)
        return [(each.value.offset - first.offset) // np.dtype(each.scalar).itemsize for each in field]
    if first is None or np.dtype(field[0].scalar).kind == "f":
        assert all(each.value == first for each in field)
        return [0] * len(field)
    return [int(each.value) % 2**64 for each in field]


class Launch:
    def __init__(
        self, kernel: Kernel, element: Any, option: Any, batch: Sequence[Work], store: Callable[[np.ndarray], View]
    ) -> None:
        """The jobs of a batch run side by side, and must be independent. `store` places a table on the device."""
        self.grid = max(work.blocks for work in batch), max(work.parts for work in batch), len(batch)
        if any(blocks > most for blocks, most in zip(self.grid, MOST_BLOCKS, strict=True)):
            raise ValueError(
                f"this call needs a grid of {self.grid} blocks, and a GPU allows {MOST_BLOCKS}; split the input"
            )
        narrow = Variant(element, np.int32, option)
        fits = kernel.has(narrow) and all(fits_narrow_indices(work, element) for work in batch)
        self.kernel, self.variant = kernel, narrow if fits else Variant(element, np.int64, option)

        def placed(field: Field) -> Field:
            is_table = isinstance(field.value, np.ndarray)
            return field._replace(value=store(field.value.astype(field.scalar))) if is_table else field

        jobs = [list(map(placed, fields(work.job, self.variant))) for work in batch]
        if len(batch) > 1:
            grids = [work.blocks for work in batch], [work.parts for work in batch]
            words = [[word % 2**64 for word in _differences(field)] for field in zip(*jobs, strict=True)]
            jobs[0].append(Field(store(np.array([*grids, *words], np.uint64).T), True, np.int64))
        self._pack(jobs[0])
        self._functions: dict[int, Any] = {}
        self._filling = threading.Lock()

    def _pack(self, parameters: Sequence[Field]) -> None:
        packed, pointers = bytearray(), []
        for value, is_pointer, scalar in parameters:
            with np.errstate(over="ignore"):
                content = bytes(8) if is_pointer else scalar(value).tobytes()
            packed += bytes(-len(packed) % len(content))
            if isinstance(value, View):
                pointers.append((len(packed) // 8, value.slot, value.offset))
            packed += content
        self._pointers, self.parameter_bytes = pointers, len(packed)
        self.slots = [slot for _, slot, _ in pointers]
        # One allocation holds the parameters, their size, and the list that names those two.
        size_at = len(packed) + -len(packed) % 8
        memory = (ctypes.c_uint64 * (size_at // 8 + 6))()
        start = ctypes.addressof(memory)
        content = packed, len(packed), _BUFFER, start, _BUFFER_SIZE, start + size_at, _END
        struct.pack_into(f"={size_at}s6Q", memory, 0, *content)
        self._words, self._extra = memoryview(memory).cast("B").cast("Q"), start + size_at + 8

    def __call__(self, place: Place) -> None:
        device, stream, addresses = place
        if device not in self._functions:
            self._functions[device] = self.kernel.loaded(self.variant, self.grid[2] > 1, device)
        words = self._words
        with self._filling:  # The driver has copied the parameters by the time that it returns.
            for word, slot, offset in self._pointers:
                words[word] = addresses[slot] + offset
            driver.launch(self._functions[device], self.grid, stream, self._extra)
