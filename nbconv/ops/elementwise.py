"""Copies of host and device arrays alike. They are not public."""

from typing import Any

from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.dispatch.arrays import real_type
from nbconv.dispatch.calls import call


def _plan_copy(program: Program, x: View, plus: View | None, dtype: DType | None, shape: Any) -> list[View]:
    dtype = (x.dtype if dtype is None else dtype).newbyteorder("=")
    y, terms = program.result(x.shape if shape is None else shape, dtype), [(1, term) for term in (x, plus) if term]
    with program.computing_in(real_type(dtype)):
        program.combine(View.contiguous(y.slot, y.offset, x.shape, dtype), terms)
    return [y]


def copied(x: Array, *, plus: Array | None = None, dtype: DType | None = None, shape: Shape | None = None) -> Array:
    """A C-ordered copy in the library of `x`, with each of the given changes."""
    return call(_plan_copy, {"x": x, "plus": plus}, {"dtype": dtype, "shape": shape})[0]
