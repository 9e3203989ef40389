"""What the kernels for wide windows share: an array as lines along one axis, and the windows' arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nbconv.core.views import View
from nbconv.core.windows import Ranges
from nbconv.cpu.jit.compiler import Thread, inlined
from nbconv.cpu.jit.records import Ints, Record
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in


class Clipped(Record):
    """`Ranges`, each cut to `range(low, high)`."""

    step: int
    start: int
    stop: int
    scale: int
    low: int
    high: int


def clipped(ranges: Ranges, low: int, high: int) -> Clipped:
    return Clipped(**ranges._asdict(), low=low, high=high)


@inlined
def _edge(ranges: Clipped, scaled: int) -> int:
    return min(max(scaled if ranges.scale == 1 else scaled // ranges.scale, ranges.low), ranges.high)


@inlined
def first_of(ranges: Clipped, number: int) -> int:
    return _edge(ranges, number * ranges.step + ranges.start)


@inlined
def end_of(ranges: Clipped, number: int) -> int:
    return _edge(ranges, number * ranges.step + ranges.stop)


@inlined
def sharing_a_pivot(ranges: Clipped, number: int, stop: int) -> int:
    """The end of the ranges from this one on, short of `stop`, that all begin before this one ends."""
    pivot, end = end_of(ranges, number), number + 1
    while end < stop and first_of(ranges, end) < pivot:
        end += 1
    return end


class Lines(Record):
    """Numbers the lines of arrays whose first two axes are taken whole."""

    rank: int
    sizes: Ints


def lines_of(view: View) -> tuple[Lines, int]:
    """And how many there are."""
    return Lines(rank=view.ndim - 2, sizes=view.shape[2:]), math.prod(view.shape[2:])


@inlined
def line_address(lines: Lines, array: Operand, number: int, thread: Thread) -> int:
    address = address_in(thread, array.place)
    for axis in range(lines.rank - 1, 0, -1):
        address += number % lines.sizes[axis] * array.strides[1 + axis]
        number //= lines.sizes[axis]
    return int(address + number * array.strides[1] if lines.rank else address)


def as_lines(views: Sequence[View], axis: int) -> list[View]:
    """With that axis first. The others follow, closest in the first view's memory first, and merged where all allow."""
    others: list[list[int]] = []  # the size, then each view's stride
    described = (
        list(each)
        for number, each in enumerate(zip(views[0].shape, *(view.strides for view in views), strict=True))
        if number != axis
    )
    for size, *strides in sorted(described, key=lambda each: abs(each[1])):
        if others and strides == [stride * others[-1][0] for stride in others[-1][1:]]:
            others[-1][0] *= size
        elif size > 1:
            others.append([size, *strides])
    sizes, *all_strides = zip(*others or [[1, *[0] * len(views)]], strict=True)
    return [
        replace(view, shape=(view.shape[axis], *sizes), strides=(view.strides[axis], *strides))
        for view, strides in zip(views, all_strides, strict=True)
    ]
