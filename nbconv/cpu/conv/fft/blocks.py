"""A convolution's blocks: how they cover the arrays, and copying them in and out.

A block is C-ordered. Each output lies at the position where its window starts.
"""

import math
from collections.abc import Iterator

import numpy as np

from nbconv.core.shapes import ConvGeometry, Shape, ceil_div
from nbconv.cpu.conv.fft import marks
from nbconv.cpu.conv.fft.marks import WORD_BITS
from nbconv.cpu.conv.fft.sizes import outputs_in
from nbconv.cpu.jit.compiler import Thread, inlined, kernel, routine
from nbconv.cpu.jit.records import Ints, Reals, Record, item_size
from nbconv.cpu.jit.simd import (
    any_nan,
    is_at_most,
    lane_count,
    larger,
    load,
    magnitude,
    prefetch,
    smaller,
    store,
    store_first,
    where_nonzero,
    zeros,
)
from nbconv.cpu.staging.boxes import border_position, outer_sum
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, channel_offset
from nbconv.cpu.staging.runs import move_run
from nbconv.cpu.tuning import CACHE_LINE

SPARE = 64  # reals after each block
_GAP = 8  # So many zeros in a row are taken for a mask, and not for chance.
_LARGEST_SINGLE, _LARGEST_DOUBLE = (float(np.finfo(real).max) for real in (np.float32, np.float64))
_ROWS_AHEAD, _MOST_FETCHED_BYTES = 4, 1024


class Cut(Record):
    """Along one axis."""

    length: int  # of a block
    outputs: int  # of a whole block
    blocks: int
    period: int  # in the blocks' numbers, from one to the next along this axis
    input_size: int
    output_size: int
    stride: int
    window: int
    before: int
    mode: int


class Blocks(Record):
    rank: int
    axes: tuple[Cut, ...]
    count: int  # for each group
    size: int
    pitch: int  # from one channel's block to the next
    words: int  # in a set of marks, which needs room for one more
    rows: int
    output_steps: Ints  # along each axis, from one output's position to the next
    shifts: Ints  # for `marks.spread`; those along the last axis come first
    shift_count: int
    row_shift_count: int
    gap_start: int  # in a window: of some positions around its centre, along its longest axis
    gap_shifts: Ints
    gap_shift_count: int
    tap_rows: Ints  # where each run of neighbouring taps lies in a window
    tap_row_count: int
    tap_row_length: int


def _doublings(taps: int) -> Iterator[int]:
    covered = 1
    while covered < taps:
        yield min(covered, taps - covered)
        covered *= 2


def blocks_for(geometry: ConvGeometry, shape: Shape) -> Blocks:
    axes, size = geometry.axes, math.prod(shape)
    steps = [math.prod(shape[number + 1 :]) for number in range(len(shape))]
    counts = [ceil_div(axis.output_size, outputs_in(axis, n)) for axis, n in zip(axes, shape, strict=True)]
    cuts = tuple(
        Cut(
            length=shape[number],
            outputs=outputs_in(axis, shape[number]),
            blocks=counts[number],
            period=math.prod(counts[number + 1 :]),
            input_size=axis.input_size,
            output_size=axis.output_size,
            stride=axis.stride,
            window=axis.window,
            before=axis.before,
            mode=axis.mode,
        )
        for number, axis in enumerate(axes)
    )
    along, line = list(zip(axes, steps, strict=True)), axes[-1]
    shifts = [taps * axis.dilation * step for axis, step in along[::-1] for taps in _doublings(axis.kernel)]
    row_length = line.kernel if line.dilation == 1 else 1
    tap_rows = outer_sum(np.arange(axis.kernel) * axis.dilation * step for axis, step in along)[::row_length].copy()
    longest, gap_step = max(along[::-1], key=lambda pair: pair[0].window)
    gap = min(_GAP, longest.window)
    return Blocks(
        rank=len(axes),
        axes=cuts,
        count=geometry.batch * math.prod(counts),
        size=size,
        pitch=size + SPARE,
        words=size // WORD_BITS,
        rows=size // shape[-1],
        output_steps=tuple(axis.stride * step for axis, step in along),
        shifts=tuple(shifts),
        shift_count=len(shifts),
        row_shift_count=len(list(_doublings(row_length))),
        gap_start=sum((axis.window - 1) // 2 * step for axis, step in along) - (gap - 1) // 2 * gap_step,
        gap_shifts=tuple(taps * gap_step for taps in _doublings(gap)),
        gap_shift_count=len(list(_doublings(gap))),
        tap_rows=tap_rows,
        tap_row_count=len(tap_rows),
        tap_row_length=row_length,
    )


@inlined
def _first_output(cut: Cut, number: int) -> int:
    return number // cut.period % cut.blocks * cut.outputs


@inlined
def output_count(cut: Cut, number: int) -> int:
    return min(cut.outputs, cut.output_size - _first_output(cut, number))


@inlined
def _channel_address(blocks: Blocks, array: Operand, number: int, channel: int, thread: Thread) -> int:
    sample = number // (blocks.axes[0].period * blocks.axes[0].blocks)
    return int(address_in(thread, array.place) + sample * array.strides[0] + channel_offset(array, channel))


@inlined
def fetch_row(rows: Ints, row: int, count: int, offset: int, size: int) -> None:
    """The processor does not foresee short rows."""
    if row + _ROWS_AHEAD < count and rows[row + _ROWS_AHEAD]:
        for line in range(0, min(size, _MOST_FETCHED_BYTES), CACHE_LINE):
            prefetch(rows[row + _ROWS_AHEAD] + offset + line)


@inlined
def fill(reals: Reals, count: int, value: float) -> None:
    """Exactly so many."""
    lanes, vector = lane_count(reals), zeros(reals) + value
    for i in range(0, count - lanes + 1, lanes):
        store(reals + i, vector)
    if count % lanes:
        store_first(reals + (count - count % lanes), vector, count % lanes)


@routine
def gather(blocks: Blocks, x: Operand, number: int, channel: int, block: Reals, thread: Thread) -> None:
    """With its padding. What none of the block's windows reads is zero."""
    rows, count = thread.ints, 1  # the address of each, or 0 for zeros
    rows[0] = _channel_address(blocks, x, number, channel, thread)
    for axis in range(blocks.rank):
        cut, step = blocks.axes[axis], x.strides[axis + 1]
        origin = _first_output(cut, number) * cut.stride - cut.before
        span = (output_count(cut, number) - 1) * cut.stride + cut.window
        for row in range(count - 1 if axis < blocks.rank - 1 else -1, -1, -1):
            address = rows[row]
            for i in range(cut.length):
                source = border_position(origin + i, cut.input_size, cut.mode) if i < span and address else -1
                rows[row * cut.length + i] = address + source * step if source >= 0 else 0
        count *= cut.length
    first = min(max(-origin, 0), span)
    stop = max(min(cut.input_size - origin, span), first)
    for row in range(blocks.rows):
        target = block + row * cut.length
        fetch_row(rows, row, blocks.rows, (origin + first) * step, (stop - first) * step)
        if not rows[row] or first or stop < cut.length:
            fill(target, first if rows[row] else cut.length, 0.0)
        if rows[row]:
            fill(target + stop, cut.length - stop, 0.0)
            if stop > first:
                move_run(IN, x, rows[row] + (origin + first) * step, step, stop - first, target + first)
            for border in range(first + span - stop if cut.mode else 0):
                i = border if border < first else border - first + stop
                source = border_position(origin + i, cut.input_size, cut.mode)
                move_run(IN, x, rows[row] + source * step, step, 1, target + i)


@kernel
def list_output_rows(blocks: Blocks, number: int, start: int, steps: Ints, rows: Ints) -> int:
    """Where each row of a block's outputs begins, given the first and a step for each axis. Returns how many."""
    rows[0], count = start, 1
    for axis in range(blocks.rank - 1):
        length = output_count(blocks.axes[axis], number)
        for row in range(count - 1, -1, -1):
            first = rows[row]
            for i in range(length):
                rows[row * length + i] = first + i * steps[axis]
        count *= length
    return count


@kernel
def list_array_rows(blocks: Blocks, array: Operand, number: int, channel: int, rows: Ints, thread: Thread) -> None:
    """As `list_output_rows`, for their addresses in an array of the output's shape."""
    start = _channel_address(blocks, array, number, channel, thread)
    for axis in range(blocks.rank):
        start += _first_output(blocks.axes[axis], number) * array.strides[axis + 1]
    list_output_rows(blocks, number, start, array.strides + 1, rows)


@kernel
def mark_outputs(blocks: Blocks, number: int, marked: Ints, thread: Thread) -> None:
    line = blocks.axes[blocks.rank - 1]
    for word in range(blocks.words):
        marked[word] = 0
    count = output_count(line, number)
    for row in range(list_output_rows(blocks, number, 0, blocks.output_steps, thread.ints)):
        marks.mark_run(marked, thread.ints[row], count, line.stride)


@kernel
def mark_without_gaps(blocks: Blocks, nonzero: Ints, marked: Ints) -> None:
    """The windows whose centre lies in no run of zeros."""
    marks.shift_down(nonzero, blocks.gap_start, False, blocks.words, marked)
    marks.spread(marked, blocks.gap_shifts, blocks.gap_shift_count, blocks.words)


@routine
def find_extremes(blocks: Reals, channels: int, pitch: int, size: int, found: Reals) -> None:
    """The least value and the largest, with zero counted in; and the largest size, which is NaN if any value is.

    `found` needs room for two vectors.
    """
    lanes = lane_count(blocks)
    low = high = other_low = other_high = zeros(blocks)
    has_nan = False
    for c in range(channels):
        for i in range(c * pitch, c * pitch + size, 2 * lanes):
            first, second = load(blocks + i), load(blocks + (i + lanes))
            low, other_low = smaller(low, first), smaller(other_low, second)
            high, other_high = larger(high, first), larger(other_high, second)
            has_nan |= any_nan(first) | any_nan(second)
    store(found, smaller(low, other_low))
    store(found + lanes, larger(high, other_high))
    least, most = found[0], found[lanes]
    for lane in range(1, lanes):
        least, most = min(least, found[lane]), max(most, found[lanes + lane])
    found[0], found[1], found[2] = least, most, math.nan if has_nan else max(most, -least)


@inlined
def error_bound(like: Reals) -> float:
    """Of a block's outputs, as a share of its largest value times the total size of the weights."""
    return 8 * 2.0**-23 if item_size(like) == 4 else 8 * 2.0**-52


@inlined
def is_in_range(top: float, size: float, like: Reals) -> bool:
    """Whether nothing in a transform overflows or vanishes, given the largest value and the weights' total size."""
    limit = 1e25 if item_size(like) == 4 else 1e280
    return bool(1 / limit < min(min(top, size), top * size) and top < limit and size < limit and top * size < limit)


@inlined
def level_bound(top: float, ratio: float, like: Reals) -> float:
    """A level's windows hold a value above this. NaN has a level of its own, and so has infinity."""
    largest = _LARGEST_SINGLE if item_size(like) == 4 else _LARGEST_DOUBLE
    return math.inf if top != top else largest if top == math.inf else top / ratio


@inlined
def widest_ratio(like: Reals) -> float:
    """How far a window's largest value may lie below the block's, if its error is to stay within the rules."""
    return (1e-4 if item_size(like) == 4 else 1e-12) / error_bound(like)


@kernel
def clear_above(block: Reals, size: int, ceiling: float) -> None:
    """The values that are NaN or larger in size. A ceiling of NaN clears nothing."""
    for i in range(0, size if ceiling >= 0 else 0, lane_count(block)):
        is_kept = is_at_most(magnitude(load(block + i)), zeros(block) + ceiling)
        store(block + i, where_nonzero(is_kept, load(block + i), is_kept))
