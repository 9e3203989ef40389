"""The option `dtype`: which types a result may be given, and how sums become integers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbconv.core import formulas
from nbconv.core.program import Program
from nbconv.core.tables import EXACT_TAPS, Overlaps, Taps
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays

_NAMES = frozenset(np.dtype(code).name for code in "?bBhHiIqQefdFD")


def dtype_named(value: Any) -> DType:
    """From the spelling of NumPy, PyTorch or JAX. The byte order is the machine's."""
    try:
        dtype = np.dtype(str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.name not in _NAMES or isinstance(value, np.generic):
        raise TypeError(
            f"dtype must be one of NumPy's integer, floating or complex types of up to 64 bits, got {value!r}"
        )
    return np.dtype(dtype.name)


def is_kept(data: DType, dtype: Any) -> bool:
    return bool(dtype_named(dtype) == data.newbyteorder("="))


def result_type(data: DType, dtype: Any) -> DType:
    """Of sums of data of this type."""
    if dtype is None:
        return arrays.floating(data)
    wanted = dtype_named(dtype)
    if wanted.kind not in ("c" if data.kind == "c" else "iuf"):
        kinds = "a complex" if data.kind == "c" else "an integer or floating"
        raise TypeError(f"dtype must be {kinds} type for x of {data}, got {wanted}")
    return wanted


def working_type(data: DType, result: DType, maps: Sequence[object] = ()) -> DType:
    """As precise as either type asks, and enough that the maps' mean of equal whole numbers is exact."""
    if any(isinstance(along, Overlaps) for along in maps):  # Programs see to that only for plain windows.
        counts = (along.exact_count for along in maps if isinstance(along, Taps))
        data = np.dtype(float) if math.prod(counts) > EXACT_TAPS else data
    return np.result_type(arrays.real_type(data), arrays.real_type(result))


@contextmanager
def rounded_into(program: Program, out: View) -> Iterator[View]:
    """Where to write sums that are meant for `out`. The program's precision must be a `working_type`."""
    if not out.is_whole:
        yield out
        return
    sums = program.temporary(out.shape, channels_last=out.has_channels_innermost)
    yield sums
    program.evaluate(out, formulas.rounded(formulas.read(0), out.dtype), [sums])
