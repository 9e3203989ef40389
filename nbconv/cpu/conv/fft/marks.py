"""Sets of positions in a block, with a bit for each. They say which windows hold which values."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.cpu.jit.bits import count_ones
from nbconv.cpu.jit.compiler import inlined, kernel, routine
from nbconv.cpu.jit.records import Ints, Reals
from nbconv.cpu.jit.simd import lane_count, lanes_above, load, magnitude, zeros

WORD_BITS = 64


@intrinsic
def _lowest_bit(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


@routine
def mark_above(blocks: Reals, channels: int, pitch: int, bound: Reals, words: int, marks: Ints) -> None:
    """Where any channel is NaN, or larger in size than `bound[0]`."""
    limit = zeros(blocks) + bound[0]
    for c in range(channels):
        for word in range(words):
            bits, values = marks[word] if c else 0, blocks + (c * pitch + word * WORD_BITS)
            for i in range(0, WORD_BITS, lane_count(blocks)):
                bits |= lanes_above(magnitude(load(values + i)), limit) << i
            marks[word] = bits


@kernel
def shift_down(source: Ints, shift: int, keeps: bool, words: int, target: Ints) -> None:
    """Each position takes the mark that lies `shift` after it; and if it `keeps` its own, that too."""
    skipped, bits, own = min(shift // WORD_BITS, words), np.uint64(shift % WORD_BITS), -1 if keeps else 0
    later, rest = source + skipped, np.uint64(WORD_BITS - 1) - bits
    source[words] = 0
    for i in range(words - skipped):
        moved = np.uint64(later[i]) >> bits | np.uint64(later[i + 1]) << np.uint64(1) << rest
        target[i] = source[i] & own | np.int64(moved)
    for i in range(words - skipped, words):
        target[i] = source[i] & own


@kernel
def spread(marks: Ints, shifts: Ints, count: int, words: int) -> None:
    """Mark each position whose window holds a mark. Each shift about doubles the window along one axis.

    What runs over the end of a row reaches only positions at which no whole window starts.
    """
    for number in range(count):
        shift_down(marks, shifts[number], True, words, marks)


@kernel
def count_of(marks: Ints, words: int) -> int:
    count = 0
    for i in range(words):
        count += count_ones(marks[i])
    return count


@kernel
def covers(marks: Ints, wanted: Ints, words: int) -> bool:
    missing = 0
    for i in range(words):
        missing |= wanted[i] & ~marks[i]
    return missing == 0


@kernel
def move_marked(source: Ints, marks: Ints, words: int) -> None:
    """Take the marked positions out of `source`, and leave only those in `marks`."""
    for i in range(words):
        marks[i] &= source[i]
        source[i] &= ~marks[i]


@inlined
def is_marked(marks: Ints, position: int) -> bool:
    return bool(marks[position >> 6] >> (position & 63) & 1)


@inlined
def next_with(marks: Ints, is_set: bool, start: int, stop: int) -> int:
    """The first position from `start` on that is marked, or that is not; or else `stop`."""
    while start < stop:
        bits = (marks[start >> 6] ^ (0 if is_set else -1)) >> (start & 63)
        if bits:
            return min(start + _lowest_bit(bits), stop)
        start = (start | 63) + 1
    return stop


@inlined
def mark_run(marks: Ints, start: int, count: int, step: int) -> None:
    while count > 0:
        length = min(count, WORD_BITS - (start & 63)) if step == 1 else 1
        marks[start >> 6] |= (-1 if length == WORD_BITS else (1 << length) - 1) << (start & 63)
        start, count = start + length * step, count - length
