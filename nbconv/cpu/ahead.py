"""Lists the cache lines that a thread will copy next, for the microkernel to fetch while it multiplies.

Copying and multiplying take turns, so otherwise the memory would idle during one, and the multipliers during the other.
"""

from nbconv.cpu.boxes import Footprint, Span, span_start
from nbconv.cpu.compiler import Thread, inlined, routine
from nbconv.cpu.operands import Operand, address_in, channel_offset
from nbconv.cpu.records import Reals
from nbconv.cpu.runtime import AHEAD_LINES, FETCHED, LISTED
from nbconv.cpu.simd import prefetch
from nbconv.cpu.target import CACHE_LINE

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


@routine
def expect(
    array: Operand, footprint: Footprint, box: int, first_channel: int, channels: int, _: Reals, thread: Thread
) -> None:
    """Add what `gather` or `scatter` would touch, less any border, if it lies in runs. Lines are only hints."""
    ahead, last = thread.ahead, footprint.rank - 1
    line, pixel_stride, count = footprint.spans[last], array.strides[last], ahead[LISTED]
    first, pixels = _inside(line, box)
    corner = address_in(thread, array.place) + channel_offset(array, first_channel) + first * pixel_stride
    lies_in_runs = pixels <= line.count and array.size in (pixel_stride, array.channel_stride)
    rows = footprint.pixels // line.count
    if last > 0 and array.strides[last - 1] == pixels * pixel_stride:
        first, height = _inside(footprint.spans[last - 1], box)
        if height <= footprint.spans[last - 1].count:  # Whole rows follow each other, and make one run.
            last -= 1
            corner, pixels, rows = (
                corner + first * array.strides[last],
                pixels * height,
                rows // footprint.spans[last].count,
            )
    if pixel_stride == array.size:
        runs, run_step, size = channels, array.channel_stride, pixels * array.size
    elif pixel_stride == channels * array.size:
        runs, run_step, size = 1, 0, pixels * pixel_stride
    else:
        runs, run_step, size = pixels, pixel_stride, channels * array.size
    if not (array.is_large and lies_in_runs) or size < _SHORTEST_RUN:
        return
    for row in range(rows):
        address, rest, is_inside = corner, row, True
        for axis in range(last - 1, -1, -1):
            span = footprint.spans[axis]
            position = span_start(span, box) + span.reach[rest % span.count]
            address += position * array.strides[axis]
            is_inside &= 0 <= position < span.length
            rest //= span.count
        for run in range(runs if is_inside else 0):
            start = address + run * run_step
            lines = min((start % CACHE_LINE + size + CACHE_LINE - 1) // CACHE_LINE, AHEAD_LINES - count)
            for i in range(lines):
                ahead[count + i] = start + i * CACHE_LINE
            count += lines
    ahead[LISTED] = count
