"""Lets a kernel read and write elements whose type it is told when it runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbconv.core.views import DType, View
from nbconv.cuda.runtime.intrinsics import device_function, typed

_TYPES = ("b1", "u1", "i1", "u2", "i2", "f2", "f4", "u4", "i4", "u8", "i8", "f8")
_B1, _U1, _I1, _U2, _I2, _F2, _F4, _U4, _I4, _U8, _I8, _F8 = range(len(_TYPES))


def type_code(view: View) -> int:
    """Of a real view, which must be aligned and in the machine's byte order."""
    return _TYPES.index(view.dtype.str[1:])


def floating_carrier(real: DType, *views: View) -> Any:
    """float32 kernels know only the types that float32 holds."""
    return np.float32 if real == np.float32 and max(map(type_code, views)) <= _F4 else np.float64


def converters(carrier: Any) -> tuple[Callable[..., Any], Callable[..., None]]:
    """`read(bytes, offset, code)` and `write(bytes, offset, code, value)`, for values of the type `carrier`."""
    has_floats, has_wide, has_doubles = carrier is not np.int64, carrier is not np.float32, carrier is np.float64

    @device_function
    def read(array: Any, offset: int, code: int) -> Any:
        if has_floats and code == _F4:
            return carrier(typed(array, offset, np.float32)[0])
        if has_floats and code == _F2:
            return carrier(np.float32(typed(array, offset, np.float16)[0]))
        if has_doubles and code == _F8:
            return carrier(typed(array, offset, np.float64)[0])
        if has_wide and code == _I8:
            return carrier(typed(array, offset, np.int64)[0])
        if has_wide and code == _U8:
            return carrier(typed(array, offset, np.uint64)[0])
        if has_wide and code == _I4:
            return carrier(typed(array, offset, np.int32)[0])
        if has_wide and code == _U4:
            return carrier(typed(array, offset, np.uint32)[0])
        if code == _I2:
            return carrier(typed(array, offset, np.int16)[0])
        if code == _U2:
            return carrier(typed(array, offset, np.uint16)[0])
        return carrier(typed(array, offset, np.int8)[0]) if code == _I1 else carrier(array[offset])

    @device_function
    def write(array: Any, offset: int, code: int, value: Any) -> None:
        if has_floats and code == _F4:
            typed(array, offset, np.float32)[0] = value
        elif has_floats and code == _F2:
            typed(array, offset, np.float16)[0] = np.float16(value)
        elif has_doubles and code == _F8:
            typed(array, offset, np.float64)[0] = value
        elif has_doubles and code == _U8 and value >= 2.0**63:
            typed(array, offset, np.uint64)[0] = np.uint64(value)
        elif has_wide and code >= _U8:
            typed(array, offset, np.int64)[0] = np.int64(value)
        elif has_wide and code >= _U4:
            typed(array, offset, np.int32)[0] = np.int32(np.int64(value))
        elif code >= _U2:
            typed(array, offset, np.int16)[0] = np.int16(np.int64(value))
        else:
            array[offset] = np.uint8(value != carrier(0)) if code == _B1 else np.uint8(np.int64(value))

    return read, write
