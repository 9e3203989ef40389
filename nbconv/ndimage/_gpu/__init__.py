"""Filters on CUDA arrays. A whole call, with all its tiles and passes, is one planned program."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array
from nbconv.core.views import DType, View
from nbconv.dispatch.arrays import result_or_out
from nbconv.dispatch.calls import call
from nbconv.ndimage._gpu.filters import Operation, add_combination, add_filter, precision
from nbconv.ndimage._separable import Combination


def check(operation: Operation, dtype: DType) -> None:
    """Refuse a new result that only the host can make."""
    if not dtype.isnative:
        raise TypeError(f"output must be in the machine's byte order, as input is on a GPU; got {dtype}")
    _check_magnitude(operation, dtype)


def _check_magnitude(operation: Operation, dtype: DType) -> None:
    if isinstance(operation, Combination) and operation.is_magnitude and dtype.kind == "c":
        raise TypeError(f"a gradient's magnitude must be real on a GPU, but input or output makes it {dtype}")


@dataclass(frozen=True)
class _Planner:
    """Equal filters make equal planners, so that they find their program in the cache."""

    operation: Operation = field(compare=False)
    pickled: bytes

    def __call__(self, program: Any, x: View, out: View | None, code: str) -> list[View]:
        y = result_or_out(program, out, x.shape, np.dtype(code))
        if x.size:
            program.real = precision(self.operation, x.dtype, y.dtype)
            add_filter(program, self.operation, x, y)
        return [y]


def _run(operation: Operation, x: Array, out: Array | None, dtype: DType) -> Array:
    planner = _Planner(operation, pickle.dumps(operation))
    with np.errstate(all="ignore"):
        return call(planner, {"input": x, "out": out}, [dtype.newbyteorder("=").str])[0]


def filtered(operation: Operation, x: Array, dtype: DType) -> Array:
    """A new array of the library of `x`."""
    check(operation, dtype)
    return _run(operation, x, None, dtype)


def write(operation: Operation, x: DeviceArray, out: DeviceArray) -> None:
    """`out` may overlap `x`."""
    _check_magnitude(operation, out.dtype)
    overlaps = np.may_share_memory(x.outline(), out.outline())
    _run(operation, call(_plan_copy, {"input": x}, ())[0] if overlaps else x, out, out.dtype)


def _plan_copy(program: Any, x: View) -> list[View]:
    y = program.result(x.shape, x.dtype.newbyteorder("="))
    program.combine(y, [(1, x)])
    return [y]


def _plan_combination(program: Any, *arguments: Any) -> list[View]:
    *parts, is_magnitude, code = arguments
    y: View = program.result(parts[0].shape, np.dtype(code))
    add_combination(program, parts, is_magnitude, y)
    return [y]


def combined(operation: Combination, parts: Sequence[Array], dtype: DType) -> Array:
    """From the results of its terms."""
    arrays = {f"term {number}": part for number, part in enumerate(parts)}
    return call(_plan_combination, arrays, (operation.is_magnitude, dtype.str))[0]
