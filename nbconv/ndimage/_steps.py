"""Calls on host tiles that no public operator makes."""

import math

import numpy as np

from nbconv.core.program import Program
from nbconv.core.reaches import Reach
from nbconv.core.views import DType, View
from nbconv.dispatch.calls import call
from nbconv.dispatch.missing import missing_steps
from nbconv.ndimage._numbers import mirror_sign


def _plan_ordered_sums(program: Program, x: View, w: View, out: View, sign: int, divisor: int) -> list[View]:
    # Imported late, and Numba with them.
    from nbconv.cpu.ordered_sums import ordered_sums
    from nbconv.cpu.program import CpuProgram

    assert isinstance(program, CpuProgram)
    program.real = w.dtype
    ordered_sums(program, x, w, sign, divisor, out)
    return []


def sum_as_scipy_does(x: np.ndarray, w: np.ndarray, axis: int, divisor: int, out: np.ndarray) -> None:
    """In float64, with its roundings. Both arrays are C-ordered, and `x` holds its padding."""
    x, out = (each.reshape(math.prod(each.shape[:axis]), each.shape[axis], -1) for each in (x, out))
    call(_plan_ordered_sums, {"x": x, "w": np.ascontiguousarray(w, float), "out": out}, (mirror_sign(w), divisor))


def _plan_separation(program: Program, x: View, mask: View | None, out: View, neutral: float) -> list[View]:
    program.real, reaches = out.dtype, [Reach.whole(size) for size in x.shape]
    for imaginary in (False, True)[: 1 + x.is_complex]:
        part = x.part(imaginary)
        twin = x.part(not imaginary).offset - part.offset
        missing_steps(program).separate(program, part, twin, mask, reaches, neutral, out[1 + imaginary], out[0])
    return []


def separated(x: np.ndarray, mask: np.ndarray | None, neutral: float, real: DType) -> tuple[np.ndarray, np.ndarray]:
    """The values, with `neutral` for those that are missing; and ones where they are present, among zeros."""
    is_complex = x.dtype.kind == "c"
    planes = np.empty((2 + is_complex, 1, *x.shape), real)
    call(_plan_separation, {"x": x[None], "mask": None if mask is None else mask[None], "out": planes}, (neutral,))
    presence, *parts = planes[:, 0]
    if not is_complex:
        return parts[0], presence
    values = np.empty(x.shape, np.result_type(real, np.complex64))
    values.real, values.imag = parts
    return values, presence
