"""Weighted sums and maxima of equally long runs of reals, and the tap tables that list such runs."""

import math

import numpy as np

from nbconv.core.tables import Taps
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import inlined
from nbconv.cpu.jit.records import Ints, Reals, Record, pointer_at
from nbconv.cpu.jit.simd import Vector, lane_count, load, load_first, maximum, store, stream, zeros

# Vectors at a time: enough to hide the cost of the loop over taps.
BLEND_VECTORS = 4
# What `blend` makes. A streamed sum's target is whole, aligned cache lines.
SUM, STREAMED_SUM, MEAN, MAXIMUM = range(4)
_TAPS_PER_SUM = 256  # longer sums are done in pieces, to limit rounding error


class AxisTaps(Record):
    """`Taps`, with each source as an offset in bytes."""

    size: int
    starts: Ints
    offsets: Ints
    weights: Reals
    divisors: Reals  # ones, if it has none


def axis_taps(taps: Taps, stride: int, real: DType) -> AxisTaps:
    return AxisTaps(
        size=taps.output_size,
        starts=taps.starts,
        offsets=taps.sources * stride,
        weights=taps.weights.astype(real),
        divisors=np.ones(taps.output_size, real) if taps.divisors is None else taps.divisors.astype(real),
    )


@inlined
def extend_taps(
    axis: AxisTaps, position: int, offsets: Ints, weights: Reals, first: int, count: int, target: int
) -> int:
    """Pair `count` listed taps with each tap of one more axis. Returns how many it lists, from `target` on.

    `target` may be `first` itself.
    """
    start = axis.starts[position]
    added = axis.starts[position + 1] - start
    for tap in range(count - 1, -1, -1):
        offset, weight = offsets[first + tap], weights[first + tap]
        for entry in range(added):
            offsets[target + tap * added + entry] = offset + axis.offsets[start + entry]
            weights[target + tap * added + entry] = weight * axis.weights[start + entry]
    return int(count * added)


@inlined
def merge(take_max: bool, total: Vector, weight: float, value: Vector) -> Vector:
    return maximum(total, value) if take_max else total + weight * value


@inlined
def _put(mode: int, target: Reals, value: Vector, divisors: Reals) -> None:
    if mode == STREAMED_SUM:
        stream(target, value)
    else:
        store(target, value / load(divisors) if mode == MEAN else value)


@inlined
def blend(
    mode: int, address: int, offsets: Ints, weights: Reals, taps: int, length: int, target: Reals, divisors: Reals
) -> None:
    """Merge the runs that start at `address + offsets[:taps]`. A run shorter than a vector is stored as a whole one.

    Only a mean reads `divisors`: BLEND_VECTORS vectors, which repeat along the run.
    """
    take_max = mode == MAXIMUM
    lanes = lane_count(target)
    start = zeros(target) - math.inf if take_max else zeros(target)
    last = length - lanes
    if last < 0:
        total = start
        for first in range(0, taps, _TAPS_PER_SUM):
            piece = start
            for tap in range(first, min(first + _TAPS_PER_SUM, taps)):
                piece = merge(
                    take_max, piece, weights[tap], load_first(pointer_at(address + offsets[tap], target), length)
                )
            total = maximum(total, piece) if take_max else total + piece
        _put(mode, target, total, divisors)
        return
    for i in range(0, length, BLEND_VECTORS * lanes):
        # At the end of a run the vectors overlap, rather than pass it.
        i0, i1, i2, i3 = min(i, last), min(i + lanes, last), min(i + 2 * lanes, last), min(i + 3 * lanes, last)
        v0 = v1 = v2 = v3 = done0 = done1 = done2 = done3 = start
        for tap in range(taps):
            source, weight = pointer_at(address + offsets[tap], target), weights[tap]
            v0, v1 = merge(take_max, v0, weight, load(source + i0)), merge(take_max, v1, weight, load(source + i1))
            v2, v3 = merge(take_max, v2, weight, load(source + i2)), merge(take_max, v3, weight, load(source + i3))
            if tap & _TAPS_PER_SUM - 1 == _TAPS_PER_SUM - 1 and not take_max:
                done0, done1, done2, done3 = done0 + v0, done1 + v1, done2 + v2, done3 + v3
                v0 = v1 = v2 = v3 = start
        if taps >= _TAPS_PER_SUM and not take_max:
            v0, v1, v2, v3 = done0 + v0, done1 + v1, done2 + v2, done3 + v3
        _put(mode, target + i0, v0, divisors)
        _put(mode, target + i1, v1, divisors + lanes)
        _put(mode, target + i2, v2, divisors + 2 * lanes)
        _put(mode, target + i3, v3, divisors + 3 * lanes)
