"""The exponential, the logarithm and their relatives, on vectors. Each is right to a few units of its last place."""

import math

from nbconv.cpu.jit.compiler import inlined
from nbconv.cpu.jit.records import Reals, item_size
from nbconv.cpu.jit.simd import (
    Vector,
    exponent_of,
    larger,
    power_of_two,
    smaller,
    sqrt,
    where_larger,
    where_nonzero,
    zeros,
)

# The first part has so few bits that its multiples are exact.
_LOG_2_HIGH = 355 / 512
_LOG_2_LOW = -2.1219444005469058e-4
_LOG_2, _ROOT_2 = math.log(2), math.sqrt(2)
_TAYLOR = tuple(1 / math.factorial(order) for order in range(14))
# Up to this limit, erf(x) / x is a ratio of two polynomials in x squared, to 2e-8. They were fitted by least squares.
_ERF_LIMIT = 3.92
_ERF_ABOVE = 2.050119258e-06, 0.0002848784717, 0.003765433461, 0.05274816246, 0.1904022044, 1.128379146
_ERF_BELOW = 3.809182195e-05, 0.001162490644, 0.01496885158, 0.1141073515, 0.5020723027, 1.0


@inlined
def _clipped(value: Vector, limit: float, like: Reals) -> Vector:
    return larger(smaller(value, zeros(like) + limit), zeros(like) - limit)


@inlined
def _shift(like: Reals) -> float:
    """Adding this rounds to a whole number, which then lies in the mantissa's last bits."""
    return 1.5 * 2.0**23 if item_size(like) == 4 else 1.5 * 2.0**52


@inlined
def _split(value: Vector, like: Reals) -> tuple[Vector, Vector]:
    """A whole `n` and a small `r`, such that `exp(value) = 2**n * (1 + r)`."""
    whole = value * (1 / _LOG_2) + _shift(like) - _shift(like)
    rest, last = value - whole * _LOG_2_HIGH - whole * _LOG_2_LOW, 7 if item_size(like) == 4 else 13
    series = zeros(like) + _TAYLOR[last]
    for order in range(last - 1, 0, -1):
        series = series * rest + _TAYLOR[order]
    return whole, series * rest


@inlined
def exp(value: Vector, like: Reals) -> Vector:
    whole, rest = _split(_clipped(value, 105.0 if item_size(like) == 4 else 746.0, like), like)
    half = whole * 0.5 + _shift(like)  # The power is applied in two halves, since it may be out of range alone.
    return (rest + 1.0) * power_of_two(half) * power_of_two(whole - (half - _shift(like)) + _shift(like))


@inlined
def over_one_plus_exp(numerator: Vector, value: Vector, like: Reals) -> Vector:
    """`numerator * expit(value)`. It is zero where `expit` is too small for a normal number."""
    limit = 87.0 if item_size(like) == 4 else 708.0
    whole, rest = _split(_clipped(zeros(like) - value, limit, like), like)
    scale = power_of_two(whole + _shift(like))
    return where_larger(value, zeros(like) - limit, numerator / (rest * scale + (scale + 1.0)), zeros(like))


@inlined
def tanh(value: Vector, like: Reals) -> Vector:
    whole, rest = _split(_clipped(value, 20.0, like) * 2.0, like)
    scale = power_of_two(whole + _shift(like))
    less_one = rest * scale + (scale - 1.0)
    return less_one / (less_one + 2.0)


@inlined
def log(value: Vector, like: Reals) -> Vector:
    zero = zeros(like)
    # Bring it toward 1, so that neither it nor the power of two that scales it is too small for a normal number.
    moved = where_larger(value, zero + 1.0, zero - 60.0, zero + 60.0)
    normal = value * power_of_two(moved + _shift(like))
    exponent = exponent_of(normal * _ROOT_2)
    mantissa = normal * power_of_two(_shift(like) - exponent)
    ratio, series = (mantissa - 1.0) / (mantissa + 1.0), zero
    for order in range(9 if item_size(like) == 4 else 21, 0, -2):
        series = series * (ratio * ratio) + 2 / order
    result = (exponent - moved) * _LOG_2_HIGH + (series * ratio + (exponent - moved) * _LOG_2_LOW)
    # The square root is right for infinity, NaN and negative numbers.
    result = where_larger(zero + math.inf, value, where_larger(value, zero, result, zero + math.nan), sqrt(value))
    return where_nonzero(value, result, zero - math.inf)


@inlined
def single_erf(value: Vector, like: Reals) -> Vector:
    """To the precision of float32."""
    near, above, below = _clipped(value, _ERF_LIMIT, like), zeros(like) + _ERF_ABOVE[0], zeros(like) + _ERF_BELOW[0]
    for order in range(1, len(_ERF_ABOVE)):
        above, below = above * (near * near) + _ERF_ABOVE[order], below * (near * near) + _ERF_BELOW[order]
    return _clipped(where_nonzero(value - near, value, near * above / below), 1.0, like)
