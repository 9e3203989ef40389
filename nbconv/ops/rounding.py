"""The option `dtype`: which types a result may be given, and how sums become integers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from nbconv.core.program import Program
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays

_NAMES = frozenset(np.dtype(code).name for code in "?bBhHiIqQefdFD")


@runtime_checkable
class _Rounds(Protocol):
    def round_into(self, out: View, sums: View) -> None:
        """As `_round`. `sums` is a whole temporary."""


class _RunsNumPy(Protocol):
    def on_host(self, function: Callable[..., None], *views: View) -> None: ...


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


def working_type(data: DType, result: DType) -> DType:
    """As precise as either asks."""
    return np.result_type(arrays.real_type(data), arrays.real_type(result))


def _round(out: np.ndarray, sums: np.ndarray) -> None:
    """To the nearest integer that `out` can hold. A tie goes to the even one, and NaN to zero. It spoils `sums`."""
    limits = np.iinfo(out.dtype)
    np.copyto(sums, 0, where=np.isnan(sums))
    np.rint(sums, out=sums)
    if out.itemsize < 8:
        np.clip(sums, limits.min, limits.max, out=out, casting="unsafe")
        return
    # As a float, the largest 64-bit integer is rounded up and out of range.
    is_beyond = sums >= float(limits.max)
    np.clip(sums, limits.min, np.nextafter(float(limits.max), 0), out=out, casting="unsafe")
    np.copyto(out, limits.max, where=is_beyond)


@contextmanager
def rounded_into(program: Program, out: View) -> Iterator[View]:
    """Where to write sums that are meant for `out`. The program's precision must be a `working_type`."""
    if not out.is_whole:
        yield out
        return
    with program.scope():
        sums = program.temporary(out.shape, channels_last=out.has_channels_innermost)
        yield sums
        if isinstance(program, _Rounds):
            program.round_into(out, sums)
        else:
            cast(_RunsNumPy, program).on_host(_round, out, sums)
