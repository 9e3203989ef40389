"""One planned launch: its variant, and its job with the addresses of each run filled in."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.views import View
from nbconv.cuda.runtime import driver, simulated
from nbconv.cuda.runtime.kernels import Kernel, Variant, is_record

# Short of 2 ** 31, so that a loop's counter may step past its end.
LARGEST_NARROW_INDEX = 2**31 - 2**24
MOST_BLOCKS = (2**31 - 1, 2**16 - 1)


class Place(NamedTuple):
    """Where a run's launches go, and the address in each of its slots."""

    device: int
    stream: int
    addresses: list[int]


def extent(view: View) -> range:
    """The offsets of the bytes that a view spans, from its first element."""
    if not view.size:
        return range(0)
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + view.dtype.itemsize)


def _magnitudes(record: Any, variant: Variant) -> Iterator[int]:
    """The largest indices that a job leads to."""
    for value, annotation in zip(record, type(record).__annotations__.values(), strict=True):
        if is_record(annotation):
            yield from _magnitudes(value, variant)
            continue
        is_pointer, scalar = variant.resolve(annotation)
        if isinstance(value, View):
            yield len(extent(value)) // np.dtype(scalar).itemsize
        elif is_pointer and value is not None:
            yield max(value.size, int(np.abs(value).max(initial=0)) if scalar is variant.index else 0)
        elif not is_pointer and scalar is variant.index:
            yield abs(value)


def fits_narrow_indices(job: Any, element: Any, blocks: int) -> bool:
    return max(blocks * driver.THREADS, *_magnitudes(job, Variant(element, np.int32))) <= LARGEST_NARROW_INDEX


class Launch:
    def __init__(
        self,
        kernel: Kernel,
        element: Any,
        option: Any,
        job: Any,
        grid: tuple[int, int],
        store: Callable[[np.ndarray], View],
    ) -> None:
        """`store` gives a table its place on the device."""
        if any(blocks > most for blocks, most in zip(grid, MOST_BLOCKS, strict=True)):
            raise ValueError(
                f"this call needs a grid of {grid} blocks, and a GPU allows {MOST_BLOCKS}; split the input"
            )
        narrow = Variant(element, np.int32, option)
        fits = narrow in kernel.variants and fits_narrow_indices(job, element, grid[0])
        self._kernel, self._grid, self._job_type = kernel, grid, type(job)
        self._variant = narrow if fits else Variant(element, np.int64, option)
        self._fields: list[Any] = []
        self._pointers: list[tuple[int, View, Any]] = []
        for position, (value, annotation) in enumerate(zip(job, type(job).__annotations__.values(), strict=True)):
            if isinstance(value, View | np.ndarray):
                scalar = self._variant.resolve(annotation)[1]
                view = value if isinstance(value, View) else store(value.astype(scalar))
                self._pointers.append((position, view, scalar))
                value = None
            self._fields.append(self._constant(value, annotation))

    def _constant(self, value: Any, annotation: Any) -> Any:
        if is_record(annotation):
            return annotation._make(map(self._constant, value, annotation.__annotations__.values()))
        if value is None:
            return 0
        with np.errstate(over="ignore"):
            number = self._variant.resolve(annotation)[1](value)
        return number if driver.SIMULATED else number.item()

    def __call__(self, place: Place) -> None:
        fields = self._fields.copy()
        for position, view, scalar in self._pointers:
            address = place.addresses[view.slot] + view.offset
            fields[position] = simulated.Pointer(address, extent(view), scalar) if driver.SIMULATED else address
        kernel = self._kernel.compiled(self._variant)
        driver.launch(kernel, self._grid, place.device, place.stream, self._job_type._make(fields))
