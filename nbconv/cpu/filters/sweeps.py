"""The arithmetic of filters: `target[i]` from the taps `source[i + offsets[t]]`, for a run of neighbouring `i`.

An output's rounding depends neither on its place in a run nor on the direction of its taps. So neither tiles nor the
order of an array's memory change any bit.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbconv.core.filters import MAXIMUM, MEAN, MINIMUM, ORDERED_SUM, SLOPE, SUM
from nbconv.cpu.jit.compiler import Thread, inlined, on_demand
from nbconv.cpu.jit.records import Ints, Link, Reals, Record, item_size, on_the_stack
from nbconv.cpu.jit.simd import (
    WIDE,
    Vector,
    any_below,
    fill_wide,
    lane_count,
    larger,
    larger_bits,
    load_wide,
    magnitude,
    rounded_product,
    smaller,
    store,
    truncated,
    where_larger,
    where_nan,
    where_nonzero,
    wrapped,
)
from nbconv.cpu.staging.prefetch import fetch
from nbconv.cpu.staging.runs import copy_reals
from nbconv.cpu.tuning import VECTOR_BYTES

# Methods beside those of `core.filters`: extrema that pass over NaN, and those of 64-bit integers in a real's place.
PRESENT_MAXIMUM, PRESENT_MINIMUM, LARGEST_BITS = range(MINIMUM + 1, MINIMUM + 4)
PIECE_TAPS = 64  # A longer sum is added up in pieces, which keeps its rounding error small.
OVERRUN = WIDE * VECTOR_BYTES // 4  # reals that a sweep may read past the end of its run
# The entries of `Sweep.numbers`.
TOTAL, TOLERANCE, SIGN, DIVISOR, LEAST, COUNT = range(6)

_LARGEST_SINGLE, _TINY_SINGLE = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
_LARGEST_DOUBLE, _TINY_DOUBLE = float(np.finfo(float).max), float(np.finfo(float).tiny)


class Rows(NamedTuple):
    number: int
    length: int
    source_pitch: int
    target_pitch: int
    lines: int  # to fetch for each wide vector


class Sweep(Record):
    routine: Link  # its entry of `ROUTINES`
    taps: int
    offsets: Ints
    weights: Reals
    heaviest: int  # the offset of the tap with the largest weight
    span: int  # from the window's first element to its last
    flipped: int  # the bits that LARGEST_BITS inverts
    truncates: bool  # after dividing by the divisor
    wraps: bool  # into the `COUNT` whole numbers from `LEAST` on
    numbers: Reals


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
        if method == LARGEST_BITS:
            best = larger_bits(best, value, sweep.flipped)
        elif method == MAXIMUM or method == PRESENT_MAXIMUM:  # noqa: SIM109
            best = where_nan(value if method == MAXIMUM else best, value, larger(best, value))
        else:
            best = where_nan(value if method == MINIMUM else best, value, smaller(best, value))
    return best


@inlined
def _sum(sweep: Sweep, source: Reals) -> Vector:
    return _weighted_sum(sweep, source, fill_wide(0, source), False)


def _extremum_by(method: int) -> Callable[[Sweep, Reals], Vector]:
    return inlined(lambda sweep, source: _extremum(method, sweep, source))


@inlined
def _sweep_rows(
    result_at: Callable[[Sweep, Reals], Vector], sweep: Sweep, source: Reals, target: Reals, rows: Rows, thread: Thread
) -> None:
    (count, length, source_pitch, target_pitch, lines), width = rows, WIDE * lane_count(source)
    spare = on_the_stack(OVERRUN, source)
    for _ in range(count):
        for i in range(0, length, width):
            result = result_at(sweep, source + i)
            if sweep.truncates:
                result = truncated(result if sweep.numbers[DIVISOR] == 1 else result / sweep.numbers[DIVISOR])
                if sweep.wraps:
                    result = wrapped(result, sweep.numbers[LEAST], sweep.numbers[COUNT])
            if i + width <= length:
                store(target + i, result)
            else:
                store(spare, result)
                copy_reals(spare, length - i, target + i)
            if lines:
                fetch(thread, lines)
        source, target = source + source_pitch, target + target_pitch


def _routine(method: int, result_at: Callable[[Sweep, Reals], Vector]) -> on_demand:
    def sweep_rows(sweep: Sweep, source: Reals, target: Reals, rows: Rows, thread: Thread) -> None:
        _sweep_rows(result_at, sweep, source, target, rows, thread)

    sweep_rows.__name__ += f"_{method}"
    return on_demand(sweep_rows)


_RESULTS: dict[int, Callable[[Sweep, Reals], Vector]] = {
    SUM: _sum,
    MEAN: _mean,
    SLOPE: _sum_of_differences,
    ORDERED_SUM: _ordered_sum,
    **{method: _extremum_by(method) for method in range(MAXIMUM, LARGEST_BITS + 1)},
}
ROUTINES = {method: _routine(method, result_at) for method, result_at in _RESULTS.items()}
_any_routine = ROUTINES[SUM]


@inlined
def run_sweep(sweep: Sweep, source: Reals, target: Reals, rows: Rows, thread: Thread) -> None:
    """`target` may be where the first tap lies."""
    _any_routine(sweep.routine, sweep, source, target, rows, thread)
