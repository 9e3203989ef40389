"""`Activation`, as kernels apply it."""

import math

from nbconv.core.activation import IDENTITY, LEAKY_RELU, RELU, RELU6
from nbconv.cpu.jit.compiler import inlined, kernel
from nbconv.cpu.jit.records import Reals, item_size
from nbconv.cpu.jit.simd import Vector, larger, power_of_two, relu, smaller, where_larger, zeros

# The first part has so few bits that its multiples are exact.
_LOG_2_HIGH = 355 / 512
_LOG_2_LOW = -2.1219444005469058e-4


@kernel
def _silu(value: Vector, like: Reals) -> Vector:
    """`exp(-value)` is a power of two times a Taylor series."""
    is_single, zero = item_size(like) == 4, zeros(like)
    limit, shift = (87.0, 1.5 * 2.0**23) if is_single else (708.0, 1.5 * 2.0**52)
    exponent = larger(smaller(zero - value, zero + limit), zero - limit)
    shifted = exponent * (1 / math.log(2)) + shift
    rest = exponent - (shifted - shift) * _LOG_2_HIGH - (shifted - shift) * _LOG_2_LOW
    series = zero + 1.0
    for order in range(7 if is_single else 13, 0, -1):
        series = series * rest * (1 / order) + 1.0
    return where_larger(value, zero - limit, value / (series * power_of_two(shifted) + 1.0), zero)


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
