"""Lists the cache lines that a thread will copy next, for the microkernel to fetch while it multiplies.

Copying and multiplying take turns, so otherwise the memory would idle during one, and the multipliers during the other.
"""

from nbconv.cpu.jit.compiler import Thread, inlined, routine
from nbconv.cpu.jit.records import Ints, Reals
from nbconv.cpu.jit.simd import prefetch
from nbconv.cpu.runtime.driver import AHEAD_LINES, FETCHED, LINES_AT_ONCE, LISTED
from nbconv.cpu.staging.boxes import Footprint, Span, span_start
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, channel_offset
from nbconv.cpu.tuning import CACHE_LINE

_SHORTEST_RUN = 3 * CACHE_LINE  # or listing it costs more than it saves


@inlined
def expect_nothing(thread: Thread) -> None:
    thread.ahead[FETCHED] = thread.ahead[LISTED] = 0


@inlined
def fetch(thread: Thread, count: int) -> None:
    """For kernels other than the microkernel to call as they go."""
    ahead = thread.ahead
    stop = min(ahead[FETCHED] + count, ahead[LISTED])
    for line in range(ahead[FETCHED], stop):
        prefetch(ahead[line])
    ahead[FETCHED] = stop


@inlined
def _inside(span: Span, box: int) -> tuple[int, int]:
    """The first position that a box reads inside the array, and how many lie from there to its last."""
    first = max(span_start(span, box), 0)
    return first, max(min(span_start(span, box) + span.reach[span.count - 1] + 1, span.length) - first, 0)


@inlined
def list_run(ahead: Ints, count: int, start: int, size: int) -> int:
    lines = min(((start & CACHE_LINE - 1) + size + CACHE_LINE - 1) // CACHE_LINE, AHEAD_LINES - count)
    for i in range(0, lines, LINES_AT_ONCE):
        for j in range(LINES_AT_ONCE):
            ahead[count + i + j] = start + (i + j) * CACHE_LINE
    return count + lines


@routine
def expect(
    array: Operand, footprint: Footprint, box: int, first_channel: int, channels: int, _: Reals, thread: Thread
) -> None:
    """Add what `gather` or `scatter` would touch, less any border, if it lies in runs. Lines are only hints."""
    ahead, last = thread.ahead, footprint.rank - 1
    line, pixel_stride, count = footprint.spans[last], array.strides[last], ahead[LISTED]
    first, pixels = _inside(line, box)
    lies_in_runs = pixel_stride == array.size or array.channel_stride == array.size
    if not (array.is_large and pixels <= line.count and lies_in_runs):
        return
    corner = address_in(thread, array.place) + channel_offset(array, first_channel) + first * pixel_stride
    rows, row_step, planes = 1, 0, footprint.pixels // line.count
    if last > 0:
        last -= 1
        (first, rows), row_step = _inside(footprint.spans[last], box), array.strides[last]
        if rows > footprint.spans[last].count:
            return
        corner, planes = corner + first * row_step, planes // footprint.spans[last].count
    if row_step == pixels * pixel_stride:
        rows, pixels = 1, pixels * rows
    if pixel_stride == array.size:
        runs, run_step, size = channels, array.channel_stride, pixels * array.size
    elif pixel_stride == channels * array.size:
        runs, run_step, size = 1, 0, pixels * pixel_stride
    else:
        runs, run_step, size = pixels, pixel_stride, channels * array.size
    if size < _SHORTEST_RUN:
        return
    for plane in range(planes):
        address, rest, is_inside = corner, plane, True
        for axis in range(last - 1, -1, -1):
            span = footprint.spans[axis]
            position = span_start(span, box) + span.reach[rest % span.count]
            address += position * array.strides[axis]
            is_inside &= 0 <= position < span.length
            rest //= span.count
        if is_inside and count < AHEAD_LINES:
            for row in range(rows):
                for run in range(runs):
                    count = list_run(ahead, count, address + row * row_step + run * run_step, size)
    ahead[LISTED] = count
