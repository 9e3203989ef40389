"""Kernels, their variants, and the records that they take.

A kernel's only argument is a *job*: a named tuple, whose annotations give the compiled signature. While a call is
planned, a pointer in it is a `View`, a NumPy table that is to be uploaded, or None.
"""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args

import numpy as np

from nbconv.cuda.runtime import cubins, driver
from nbconv.cuda.runtime.intrinsics import advanced, device_function, job_of_block, multiply_high
from nbconv.cuda.runtime.toolkit import cuda, load_compiler

Elements: TypeAlias = Annotated[Any, "pointer", "element"]
Indices: TypeAlias = Annotated[Any, "pointer", "index"]
Longs: TypeAlias = Annotated[Any, "pointer", np.int64]
Doubles: TypeAlias = Annotated[Any, "pointer", np.float64]
Bytes: TypeAlias = Annotated[Any, "pointer", np.uint8]
Element: TypeAlias = Annotated[Any, "value", "element"]
Index: TypeAlias = Annotated[Any, "value", "index"]
Unsigned: TypeAlias = Annotated[Any, "value", np.uint32]

FLOATS = (np.float32, np.float64)
WIDTHS = (np.int32, np.int64)

_loading = threading.Lock()


class Variant(NamedTuple):
    """What a kernel is compiled for. Numba widens integer arithmetic, so kernels cast their sums back to `index`."""

    element: Any
    index: Any
    option: Any = None

    def resolve(self, annotation: Any) -> tuple[bool, Any]:
        """Whether a field is a pointer, and its scalar type."""
        _, kind, scalar = get_args(annotation)
        return kind == "pointer", getattr(self, scalar) if isinstance(scalar, str) else scalar


def variants(elements: Sequence[Any], options: Sequence[Hashable] = (None,)) -> list[Variant]:
    return list(itertools.starmap(Variant, itertools.product(elements, WIDTHS, options)))


def is_record(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple)


class Kernel:
    """`build(variant)` returns a function of one job. Only the listed variants can be launched.

    An open-ended kernel takes any option, and lists examples. One that takes batches can run several jobs in a launch.
    """

    def __init__(
        self,
        build: Callable[[Variant], Callable[[Any], None]],
        listed: Sequence[Variant],
        is_open_ended: bool = False,
        takes_batches: bool = False,
        blocks: int = 3,
    ) -> None:
        """`blocks` must fit on a multiprocessor. Three leave each thread 168 registers."""
        self._blocks = blocks
        self.build, self.variants, self.takes_batches, self._is_open_ended = build, listed, takes_batches, is_open_ended
        self._loaded: dict[tuple[Variant, bool, int], Any] = {}

    def has(self, variant: Variant) -> bool:
        return variant in self.variants or (self._is_open_ended and variant[:2] in [each[:2] for each in self.variants])

    def compiled(self, variant: Variant, is_batch: bool) -> Any:
        """Numba's kernel, for the current GPU."""
        assert self.has(variant), variant
        load_compiler()
        # NumPy's long and long long are equal as types of arrays, but not as scalars.
        variant = variant._replace(element=getattr(np, np.dtype(variant.element).name))
        function: Any = self.build(variant)
        signature = [_numba_type(function.__annotations__["job"], variant)]
        if is_batch:
            function = _batched(function, _field_count(function.__annotations__["job"]))
            signature.append(cuda.types.CPointer(cuda.types.int64))
        # Long indices and batches need more registers.
        bounds = driver.THREADS, self._blocks if variant.index is np.int32 and not is_batch else 2
        (kernel,) = cuda.jit(tuple(signature), launch_bounds=bounds, lto=False)(function).overloads.values()
        return kernel

    def loaded(self, variant: Variant, is_batch: bool, device: int) -> Any:
        """The driver's function, on a GPU that is current."""

        def compile_it() -> tuple[bytes, str]:
            kernel = self.compiled(variant, is_batch)
            return bytes(kernel.library.get_cubin().code), kernel.entry_name

        with _loading:
            if (variant, is_batch, device) not in self._loaded:
                key = repr((self.build.__module__, self.build.__name__, variant, is_batch, driver.target(device)))
                self._loaded[variant, is_batch, device] = driver.load(*cubins.cached(key, compile_it))
        return self._loaded[variant, is_batch, device]


def _field_count(annotation: Any) -> int:
    return sum(map(_field_count, annotation.__annotations__.values())) if is_record(annotation) else 1


def _batched(function: Callable[[Any], None], field_count: int) -> Callable[[Any, Any], None]:
    """Each layer of the grid has a row in a table: the size of its own grid, and then its job."""
    run = device_function(function)

    def batch(job: Any, table: Any) -> None:
        row = advanced(table, np.int32(cuda.blockIdx.z * (2 + field_count)))
        if cuda.blockIdx.x < row[0] and cuda.blockIdx.y < row[1]:
            run(job_of_block(job, advanced(row, 2)))

    batch.__qualname__ = f"{function.__qualname__}_batch"
    return batch


def _numba_type(annotation: Any, variant: Variant) -> Any:
    types = cuda.types
    if is_record(annotation):
        return types.NamedTuple(
            [_numba_type(field, variant) for field in annotation.__annotations__.values()], annotation
        )
    is_pointer, scalar = variant.resolve(annotation)
    number = getattr(types, scalar.__name__)
    return types.CPointer(number) if is_pointer else number


class Divisor(NamedTuple):
    """A GPU has no instruction to divide, so kernels multiply by a reciprocal, rounded up, and shift."""

    value: Index
    reciprocal: Annotated[Any, "value", np.uint64]
    shift: Unsigned

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return cls(value, (1 << (63 + shift)) // value + 1, shift)


@device_function
def _divide_narrow(number: Any, divisor: Divisor) -> tuple[Any, Any]:
    reciprocal = np.uint32((divisor.reciprocal >> np.uint64(32)) + np.uint64(1))
    quotient = np.int32(multiply_high(np.uint32(2 * np.int64(number)), reciprocal) >> divisor.shift)
    return quotient, np.int32(number - quotient * divisor.value)


@device_function
def _divide_wide(number: Any, divisor: Divisor) -> tuple[Any, Any]:
    quotient = np.int64(multiply_high(np.uint64(number) << np.uint64(1), divisor.reciprocal) >> divisor.shift)
    return quotient, np.int64(number - quotient * divisor.value)


def divider(variant: Variant) -> Callable[[Any, Divisor], tuple[Any, Any]]:
    """`divmod` for kernels, exact for every index that is not negative."""
    return _divide_narrow if variant.index is np.int32 else _divide_wide
