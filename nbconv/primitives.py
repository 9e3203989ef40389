"""The types that operators and back ends pass between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbconv.tables import Taps

Array: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]


def is_complex(*arrays: Array | None) -> bool:
    return "c" in [array.dtype.kind for array in arrays if array is not None]


def working_type(real: DType, *arrays: Array | None) -> DType:
    """`real`, or its complex counterpart if any of the arrays is complex."""
    return np.dtype(real.char.upper()) if is_complex(*arrays) else real


class Addend(NamedTuple):
    """An array from `Backend.empty`, channels last and in working precision, resampled as it is added."""

    array: Array
    taps: Sequence[Taps]


class Epilogue(NamedTuple):
    """What is done to a result, in this order, before it is stored."""

    bias: Array | None = None  # contiguous, in working precision
    addend: Addend | None = None
    relu: bool = False
