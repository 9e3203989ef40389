"""What ports need between operators, for host and device arrays alike. None of it is public."""

import math
from typing import Any

import numpy as np

from nbconv.core.activation import NO_ACTIVATION, RELU, Activation
from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.dispatch.arrays import real_type
from nbconv.dispatch.calls import call


def _plan_copy(
    program: Program, x: View, plus: View | None, dtype: DType | None, shape: Any, activation: Activation
) -> list[View]:
    dtype = (x.dtype if dtype is None else dtype).newbyteorder("=")
    y, terms = program.result(x.shape if shape is None else shape, dtype), [(1, term) for term in (x, plus) if term]
    with program.computing_in(real_type(dtype)):
        program.combine(View.contiguous(y.slot, 0, x.shape, dtype), terms, activation)
    return [y]


def copied(
    x: Array,
    *,
    plus: Array | None = None,
    dtype: DType | None = None,
    shape: Shape | None = None,
    activation: Activation = NO_ACTIVATION,
) -> Array:
    """A C-ordered copy in the library of `x`, with each of the given changes."""
    return call(_plan_copy, {"x": x, "plus": plus}, {"dtype": dtype, "shape": shape, "activation": activation})[0]


def reshaped(x: Array, shape: Shape) -> Array:
    return x.reshape(shape) if isinstance(x, np.ndarray) else copied(x, shape=shape)


def relu(x: Array) -> Array:
    return copied(x, activation=Activation(RELU))


def _plan_softmax(program: Program, x: View) -> list[View]:
    x = x.moveaxis(-1, 1)
    y = program.result((x.shape[0], math.prod(x.shape[1:])), x.dtype)
    program.softmax(x, View.contiguous(y.slot, 0, x.shape, x.dtype))
    return [y]


def softmax(x: Array) -> Array:
    """Over all but the batch axis of a floating, channels-last array. The result's columns are channels first."""
    return call(_plan_softmax, {"x": x}, {})[0]
