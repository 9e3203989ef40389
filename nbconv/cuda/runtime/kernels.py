"""Kernels, their variants, and the records that they take.

A kernel's only argument is a *job*: a named tuple, whose annotations give the compiled signature. While a call is
planned, a pointer in it is a `View`, a NumPy table that is to be uploaded, or None.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args

import numpy as np

from nbconv.cuda.runtime import driver
from nbconv.cuda.runtime.intrinsics import multiply_high

Elements: TypeAlias = Annotated[Any, "pointer", "element"]
Indices: TypeAlias = Annotated[Any, "pointer", "index"]
Longs: TypeAlias = Annotated[Any, "pointer", np.int64]
Bytes: TypeAlias = Annotated[Any, "pointer", np.uint8]
Element: TypeAlias = Annotated[Any, "value", "element"]
Index: TypeAlias = Annotated[Any, "value", "index"]
Unsigned: TypeAlias = Annotated[Any, "value", np.uint32]

FLOATS = (np.float32, np.float64)
WIDTHS = (np.int32, np.int64)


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
    """`build(variant)` returns a function of one job. Only the listed variants can be launched."""

    def __init__(self, build: Callable[[Variant], Callable[[Any], None]], listed: Sequence[Variant]) -> None:
        self.build, self.variants = build, listed
        self._compiled: dict[Variant, Any] = {}

    def compiled(self, variant: Variant) -> Any:
        if variant not in self._compiled:
            function = self.build(self.variants[self.variants.index(variant)])
            signature = None if driver.SIMULATED else (_numba_type(function.__annotations__["job"], variant),)
            # Three blocks leave each thread 168 registers, which long indices can overrun.
            self._compiled[variant] = driver.compiled(function, signature, 3 if variant.index is np.int32 else 2)
        return self._compiled[variant]


def _numba_type(annotation: Any, variant: Variant) -> Any:
    types = driver.cuda.types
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


@driver.device_function
def _divide_narrow(number: Any, divisor: Divisor) -> tuple[Any, Any]:
    reciprocal = np.uint32((divisor.reciprocal >> np.uint64(32)) + np.uint64(1))
    quotient = np.int32(multiply_high(np.uint32(2 * np.int64(number)), reciprocal) >> divisor.shift)
    return quotient, np.int32(number - quotient * divisor.value)


@driver.device_function
def _divide_wide(number: Any, divisor: Divisor) -> tuple[Any, Any]:
    quotient = np.int64(multiply_high(np.uint64(number) << np.uint64(1), divisor.reciprocal) >> divisor.shift)
    return quotient, np.int64(number - quotient * divisor.value)


def divider(variant: Variant) -> Callable[[Any, Divisor], tuple[Any, Any]]:
    """`divmod` for kernels, exact for every index that is not negative."""
    return _divide_narrow if variant.index is np.int32 else _divide_wide
