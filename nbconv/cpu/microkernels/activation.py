"""`Activation`, as kernels apply it."""

from nbconv.core.activation import IDENTITY, LEAKY_RELU, RELU, RELU6
from nbconv.cpu.jit.compiler import inlined, kernel
from nbconv.cpu.jit.records import Reals
from nbconv.cpu.jit.simd import Vector, relu, smaller, where_larger, zeros
from nbconv.cpu.microkernels.functions import over_one_plus_exp


@kernel
def _silu(value: Vector, like: Reals) -> Vector:
    return over_one_plus_exp(value, value, like)


@inlined
def activated(kind: int, slope: Reals, value: Vector) -> Vector:
    if kind == RELU:
        return relu(value)
    if kind == IDENTITY:
        return value
    if kind == RELU6:
        return smaller(relu(value), zeros(slope) + 6.0)
    if kind == LEAKY_RELU:
        return where_larger(zeros(slope), value, slope[0] * value, value)
    return _silu(value, slope)
