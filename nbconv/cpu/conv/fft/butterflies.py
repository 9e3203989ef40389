"""The transform's arithmetic. A complex vector is a pair of vectors, which lie in two planes.

Swapping the planes turns a transform into its inverse. So an inverse step is the forward one on swapped planes, with
its factors applied after the sums and not before them.
"""

import math
from typing import Any, TypeAlias

from nbconv.cpu.jit.compiler import inlined, routine
from nbconv.cpu.jit.records import Reals, Record
from nbconv.cpu.jit.simd import Vector, exchanged, lane_count, load, store

Complex: TypeAlias = tuple[Vector, Vector]

_SIN_THIRD = math.sin(2 * math.pi / 3)
_COS_FIFTH, _COS_TWO_FIFTHS = math.cos(2 * math.pi / 5), math.cos(4 * math.pi / 5)
_SIN_FIFTH, _SIN_TWO_FIFTHS = math.sin(2 * math.pi / 5), math.sin(4 * math.pi / 5)


class Stage(Record):
    """It splits each stretch of `size` elements into `radix` parts, which are then independent of each other."""

    radix: int
    size: int
    period: int  # in stretches, after which the factors repeat
    factors: Reals  # `[stretch, part - 1, real or imaginary]`


class Lanes(Record):
    """The last stage, which works inside each vector."""

    period: int  # in vectors
    twists: Reals  # `[vector, real or imaginary, lane]`
    factors: Reals  # `[log2 of the distance between lanes, real or imaginary, lane]`


@inlined
def times(z: Complex, re: Any, im: Any) -> Complex:
    return z[0] * re - z[1] * im, z[0] * im + z[1] * re


@inlined
def _both_ways(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    """`a + b` and `a - b`."""
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


@inlined
def _both_ways_turned(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    """`a + ib` and `a - ib`."""
    return (a[0] - b[1], a[1] + b[0]), (a[0] + b[1], a[1] - b[0])


@inlined
def _plus_scaled(a: Complex, b: Complex, factor: float) -> Complex:
    return a[0] + b[0] * factor, a[1] + b[1] * factor


@inlined
def _taken(re: Reals, im: Reals, at: int, factor: Reals, applies: bool) -> Complex:
    z = load(re + at), load(im + at)
    return times(z, factor[0], factor[1]) if applies else z


@inlined
def _put(re: Reals, im: Reals, at: int, z: Complex, factor: Reals, applies: bool) -> None:
    z = times(z, factor[0], factor[1]) if applies else z
    store(re + at, z[0])
    store(im + at, z[1])


@inlined
def _split(radix: int, re: Reals, im: Reals, step: int, factors: Reals, is_forward: bool) -> None:
    """One vector from each part of a stretch."""
    is_inverse = not is_forward
    a, b = _taken(re, im, 0, factors, False), _taken(re, im, step, factors, is_forward)
    if radix == 2:
        a, b = _both_ways(a, b)
    elif radix == 3:
        total, difference = _both_ways(b, _taken(re, im, 2 * step, factors + 2, is_forward))
        turned = difference[0] * _SIN_THIRD, difference[1] * _SIN_THIRD
        b, c = _both_ways_turned(_plus_scaled(a, total, -0.5), turned)
        a = _both_ways(a, total)[0]
        _put(re, im, 2 * step, c, factors + 2, is_inverse)
    elif radix == 4:
        evens, even_difference = _both_ways(a, _taken(re, im, 2 * step, factors + 2, is_forward))
        odds, odd_difference = _both_ways(b, _taken(re, im, 3 * step, factors + 4, is_forward))
        (a, c), (b, d) = _both_ways(evens, odds), _both_ways_turned(even_difference, odd_difference)
        _put(re, im, 2 * step, c, factors + 2, is_inverse)
        _put(re, im, 3 * step, d, factors + 4, is_inverse)
    else:
        outer, outer_difference = _both_ways(b, _taken(re, im, 4 * step, factors + 6, is_forward))
        c, d = _taken(re, im, 2 * step, factors + 2, is_forward), _taken(re, im, 3 * step, factors + 4, is_forward)
        inner, inner_difference = _both_ways(c, d)
        near = outer_difference[0] * _SIN_FIFTH, outer_difference[1] * _SIN_FIFTH
        far = outer_difference[0] * _SIN_TWO_FIFTHS, outer_difference[1] * _SIN_TWO_FIFTHS
        b, e = _both_ways_turned(
            _plus_scaled(_plus_scaled(a, outer, _COS_FIFTH), inner, _COS_TWO_FIFTHS),
            _plus_scaled(near, inner_difference, _SIN_TWO_FIFTHS),
        )
        c, d = _both_ways_turned(
            _plus_scaled(_plus_scaled(a, outer, _COS_TWO_FIFTHS), inner, _COS_FIFTH),
            _plus_scaled(far, inner_difference, -_SIN_FIFTH),
        )
        a = _both_ways(a, _both_ways(outer, inner)[0])[0]
        _put(re, im, 2 * step, c, factors + 2, is_inverse)
        _put(re, im, 3 * step, d, factors + 4, is_inverse)
        _put(re, im, 4 * step, e, factors + 6, is_inverse)
    _put(re, im, 0, a, factors, False)
    _put(re, im, step, b, factors, is_inverse)


@inlined
def _split_stretches(radix: int, stage: Stage, re: Reals, im: Reals, first: int, count: int, is_forward: bool) -> None:
    step, number = stage.size // radix, first // stage.size % stage.period
    for start in range(first, first + count, stage.size):
        factors = stage.factors + number * (2 * radix - 2)
        for i in range(start, start + step, lane_count(re)):
            _split(radix, re + i, im + i, step, factors, is_forward)
        number = number + 1 if number + 1 < stage.period else 0


@inlined
def _for_its_radix(stage: Stage, re: Reals, im: Reals, first: int, count: int, is_forward: bool) -> None:
    """A constant takes the choice out of the loops."""
    if stage.radix == 4:
        _split_stretches(4, stage, re, im, first, count, is_forward)
    elif stage.radix == 2:
        _split_stretches(2, stage, re, im, first, count, is_forward)
    elif stage.radix == 3:
        _split_stretches(3, stage, re, im, first, count, is_forward)
    else:
        _split_stretches(5, stage, re, im, first, count, is_forward)


@routine
def run_stage(stage: Stage, re: Reals, im: Reals, first: int, count: int, is_forward: bool) -> None:
    """On whole stretches, which hold so many elements from `first` on."""
    if is_forward:
        _for_its_radix(stage, re, im, first, count, True)
    else:
        _for_its_radix(stage, im, re, first, count, False)


@inlined
def _exchanged(level: int, a: Complex, b: Complex) -> tuple[Complex, Complex]:
    re, im = exchanged(level, a[0], b[0]), exchanged(level, a[1], b[1])
    return (re[0], im[0]), (re[1], im[1])


@inlined
def _turned(level: int, z: Complex, factors: Reals) -> Complex:
    lanes = lane_count(factors)
    return times(z, load(factors + 2 * level * lanes), load(factors + (2 * level + 1) * lanes)) if level else z


@inlined
def _halved(level: int, a: Complex, b: Complex, factors: Reals) -> tuple[Complex, Complex]:
    """Add and subtract the lanes that lie `2**level` apart, in each of two vectors."""
    if 1 << level < lane_count(factors):
        a, b = _exchanged(level, a, b)
        a, b = _both_ways(a, b)
        b = _turned(level, b, factors)
    return a, b


@inlined
def _unhalved(level: int, a: Complex, b: Complex, factors: Reals) -> tuple[Complex, Complex]:
    if 1 << level < lane_count(factors):
        a, b = _both_ways(a, _turned(level, b, factors))
        a, b = _exchanged(level, a, b)
    return a, b


@routine
def run_lanes(stage: Lanes, re: Reals, im: Reals, first: int, count: int, is_forward: bool) -> None:
    """Two vectors at a time. Their results are left mixed, in an order that only the inverse knows."""
    lanes, factors = lane_count(re), stage.factors
    number = first // lanes % stage.period
    for i in range(first, first + count, 2 * lanes):
        twists = stage.twists + 2 * number * lanes
        number = number + 2 if number + 2 < stage.period else 0
        if is_forward:
            a = times((load(re + i), load(im + i)), load(twists), load(twists + lanes))
            b = (load(re + (i + lanes)), load(im + (i + lanes)))
            a, b = _halved(3, a, times(b, load(twists + 2 * lanes), load(twists + 3 * lanes)), factors)
            a, b = _halved(2, a, b, factors)
            a, b = _halved(1, a, b, factors)
            a, b = _halved(0, a, b, factors)
            _put(re, im, i, a, factors, False)
            _put(re, im, i + lanes, b, factors, False)
        else:
            a, b = _unhalved(0, (load(im + i), load(re + i)), (load(im + (i + lanes)), load(re + (i + lanes))), factors)
            a, b = _unhalved(1, a, b, factors)
            a, b = _unhalved(2, a, b, factors)
            a, b = _unhalved(3, a, b, factors)
            _put(im, re, i, times(a, load(twists), load(twists + lanes)), factors, False)
            _put(im, re, i + lanes, times(b, load(twists + 2 * lanes), load(twists + 3 * lanes)), factors, False)
