"""The sweeps that make sums, maxima and minima.

An output's rounding depends neither on its place in a run nor on the direction of its taps. So neither tiles nor the
order of an array's memory change any bit.
"""

import math
from collections.abc import Callable

import numpy as np

from nbconv.core.filters import MAXIMUM, MEAN, MINIMUM, ORDERED_SUM, RANK, SLOPE, SUM
from nbconv.cpu.filters.rows import Result, Rows, Sweep, routine_of
from nbconv.cpu.jit import bits
from nbconv.cpu.jit.compiler import Thread, inlined, on_demand
from nbconv.cpu.jit.records import Reals, item_size
from nbconv.cpu.jit.simd import (
    Vector,
    any_below,
    fill_wide,
    larger,
    load_wide,
    magnitude,
    rounded_product,
    smaller,
    truncated,
    where_larger,
    where_nan,
    where_nonzero,
    wrapped,
)

# Methods beside those of `core.filters`: extrema that pass over NaN; maxima with heights, which keep NaN or pass over
# it; and the extrema of integers as they are stored.
PRESENT_MAXIMUM, PRESENT_MINIMUM, RAISED, PRESENT_RAISED, STORED_EXTREMUM = range(RANK + 1, RANK + 6)
PIECE_TAPS = 64  # A longer sum is added up in pieces, which keeps its rounding error small.
# The entries of `Sweep.numbers`.
TOTAL, TOLERANCE, SIGN, DIVISOR, LEAST, COUNT = range(6)

_LARGEST_SINGLE, _TINY_SINGLE = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
_LARGEST_DOUBLE, _TINY_DOUBLE = float(np.finfo(float).max), float(np.finfo(float).tiny)


@inlined
def _weighted(sweep: Sweep, tap: int, source: Reals, base: Vector, has_base: bool) -> Vector:
    value = load_wide(source + sweep.offsets[tap])
    return (value - base if has_base else value) * sweep.weights[tap]


@inlined
def _weighted_sum(sweep: Sweep, source: Reals, base: Vector, has_base: bool) -> Vector:
    """The even and the odd taps are added up side by side, since each addition waits for the one before it."""
    total, tap = fill_wide(0, source), sweep.taps & 1
    if tap:
        total = _weighted(sweep, 0, source, base, has_base)
    while tap < sweep.taps:
        even, odd = _weighted(sweep, tap, source, base, has_base), _weighted(sweep, tap + 1, source, base, has_base)
        tap += 2
        while tap < sweep.taps and tap & (PIECE_TAPS - 2):
            even += _weighted(sweep, tap, source, base, has_base)
            odd += _weighted(sweep, tap + 1, source, base, has_base)
            tap += 2
        total += even + odd
    return total


@inlined
def _sum_of_differences(sweep: Sweep, source: Reals) -> Vector:
    """Exact where the window is flat. An infinite base would turn every difference into NaN, so it counts as zero."""
    base = load_wide(source + sweep.heaviest)
    base = where_nan(base - base, fill_wide(0, source), base)
    return _weighted_sum(sweep, source, base, True) + base * sweep.numbers[TOTAL]


@inlined
def _mean(sweep: Sweep, source: Reals) -> Vector:
    """A sum can round to a value outside its window's range only if it is very near the value under the largest weight.

    There it is made again from differences, which is slower, and less accurate anywhere else.
    """
    is_single = item_size(source) == 4
    largest, tiny = (_LARGEST_SINGLE, _TINY_SINGLE) if is_single else (_LARGEST_DOUBLE, _TINY_DOUBLE)
    base = load_wide(source + sweep.heaviest)
    mean = _weighted_sum(sweep, source, base, False)
    gap = smaller(magnitude(mean), fill_wide(largest, source)) - magnitude(base)  # The sum may have overflowed.
    gap = where_nonzero(mean - base, magnitude(gap), fill_wide(math.inf, source))
    limit = magnitude(base) * sweep.numbers[TOLERANCE] + tiny
    if not any_below(gap, limit):
        return mean
    again = _sum_of_differences(sweep, source)
    return where_larger(limit, gap, where_nan(again - again, mean, again), mean)


@inlined
def _ordered_sum(sweep: Sweep, source: Reals) -> Vector:
    total, sign = fill_wide(0, source), sweep.numbers[SIGN]
    for tap in range(min(sweep.taps, 1) if sign else sweep.taps):
        total += rounded_product(load_wide(source + sweep.offsets[tap]), fill_wide(sweep.weights[tap], source))
    for tap in range(1, sweep.taps if sign else 0):
        pair = load_wide(source + sweep.offsets[tap]) + load_wide(source + (sweep.span - sweep.offsets[tap])) * sign
        total += rounded_product(pair, fill_wide(sweep.weights[tap], source))
    return total


@inlined
def _extremum(method: int, sweep: Sweep, source: Reals) -> Vector:
    best = load_wide(source + sweep.offsets[0])
    for tap in range(1, sweep.taps):
        value = load_wide(source + sweep.offsets[tap])
        if method == MAXIMUM or method == PRESENT_MAXIMUM:  # noqa: SIM109
            best = where_nan(value if method == MAXIMUM else best, value, larger(best, value))
        else:
            best = where_nan(value if method == MINIMUM else best, value, smaller(best, value))
    return best


@inlined
def _sum(sweep: Sweep, source: Reals) -> Vector:
    return _weighted_sum(sweep, source, fill_wide(0, source), False)


@inlined
def _raised(method: int, sweep: Sweep, source: Reals) -> Vector:
    """A minimum is found as the maximum of the negated values."""
    sign = sweep.numbers[SIGN]
    best = load_wide(source + sweep.offsets[0]) * sign + sweep.weights[0]
    for tap in range(1, sweep.taps):
        value = load_wide(source + sweep.offsets[tap]) * sign + sweep.weights[tap]
        best = where_nan(value if method == RAISED else best, value, larger(best, value))
    return best * sign + 0.0  # The addition turns -0 into 0.


@inlined
def _stored_extremum(sweep: Sweep, source: Reals) -> Vector:
    best = bits.flip(load_wide(source + sweep.offsets[0]), sweep.flipped)
    for tap in range(1, sweep.taps):
        best = bits.larger(best, bits.flip(load_wide(source + sweep.offsets[tap]), sweep.flipped))
    return bits.flip(best, sweep.flipped)


def _by(function: Callable[[int, Sweep, Reals], Vector], method: int) -> Result:
    return inlined(lambda sweep, source: function(method, sweep, source))


def _floating(name: str, result_at: Result) -> on_demand:
    @inlined
    def finished(sweep: Sweep, source: Reals) -> Vector:
        result = result_at(sweep, source)
        if sweep.truncates:
            result = truncated(result if sweep.numbers[DIVISOR] == 1 else result / sweep.numbers[DIVISOR])
            if sweep.wraps:
                result = wrapped(result, sweep.numbers[LEAST], sweep.numbers[COUNT])
        return result

    return routine_of(name, finished)


ROUTINES = {
    SUM: _floating("sum", _sum),
    MEAN: _floating("mean", _mean),
    SLOPE: _floating("slope", _sum_of_differences),
    ORDERED_SUM: _floating("ordered_sum", _ordered_sum),
    MAXIMUM: _floating("maximum", _by(_extremum, MAXIMUM)),
    MINIMUM: _floating("minimum", _by(_extremum, MINIMUM)),
    PRESENT_MAXIMUM: _floating("present_maximum", _by(_extremum, PRESENT_MAXIMUM)),
    PRESENT_MINIMUM: _floating("present_minimum", _by(_extremum, PRESENT_MINIMUM)),
    RAISED: routine_of("raised", _by(_raised, RAISED)),
    PRESENT_RAISED: routine_of("present_raised", _by(_raised, PRESENT_RAISED)),
    STORED_EXTREMUM: routine_of("stored_extremum", _stored_extremum, is_any_size=True),
}
_any_routine = ROUTINES[SUM]


@inlined
def run_sweep(sweep: Sweep, source: Reals, target: Reals, rows: Rows, thread: Thread) -> None:
    """`target` may be where the first tap lies."""
    _any_routine(sweep.routine, sweep, source, target, rows, thread)
