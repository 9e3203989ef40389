"""Sums, means and maxima of wide windows along one axis, at a cost that does not depend on their width.

Windows that overlap a lot are taken in sets that share a position, the *pivot*. One scan runs back from it, another
on, and each window joins one value from each (van Herk's method). Unlike a running sum, that keeps a NaN, and
the rounding of a huge value, inside its windows. A sum is kept in two parts, the second for the first's rounding error.
"""

import math

import numpy as np

from nbconv.core.shapes import ceil_div, even_chunk, round_up
from nbconv.core.tables import EXACT_TAPS
from nbconv.core.views import View
from nbconv.core.windows import Windows
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.jit.records import Reals, Record, as_item, is_set, item_size, pointer_at
from nbconv.cpu.jit.simd import (
    Vector,
    lane_count,
    load,
    load_first,
    maximum,
    store,
    sum_of_lanes,
    where_larger,
    where_nonzero,
    zeros,
)
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.resample.lines import (
    Clipped,
    Lines,
    as_lines,
    clipped,
    end_of,
    first_of,
    line_address,
    lines_of,
    sharing_a_pivot,
)
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.convert import IN, OUT
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand, set_element
from nbconv.cpu.staging.transfer import transfer
from nbconv.cpu.tuning import WANTED_TASKS

_STAGED = 64  # positions that are copied at a time
_MOST_VECTORS = 4  # of lines that are scanned side by side
_SAVED_BYTES = 4 << 20
_MOST_READS = 4  # of each input, for windows to be summed one by one
_TASK_ELEMENTS = 32768


class Reduction(Record):
    take_max: bool
    reads: Clipped
    counted: tuple[Clipped, ...]  # a mean's windows, or none
    is_transposed: bool  # so that it is the inputs that are divided
    factors: Reals  # a power of two that keeps a mean's sum from overflowing; and the divisor if nothing is counted
    outputs: int


class ScanJob(Record):
    """The arrays' channels are lines that lie side by side."""

    reduction: Reduction
    x: Operand
    out: Operand
    lines: Lines
    width: int
    chunk: int
    chunks: int
    pitch: int
    segment: int
    segments: int
    most_saved: int
    staged_at: int
    results_at: int
    saved_at: int


class ReduceJob(Record):
    """The channels of `x` are the positions along the axis."""

    reduction: Reduction
    x: Operand
    out: Operand
    lines: Lines
    windows: int
    task_windows: int
    has_short_means: bool  # one for each line, which can be read where it lies


@inlined
def _divisor(reduction: Reduction, window: int) -> float:
    if not is_set(reduction.counted):
        return float(np.float64(reduction.factors[1]))
    return float(end_of(reduction.counted[0], window) - first_of(reduction.counted[0], window))


@inlined
def _nothing(reduction: Reduction, like: Reals) -> Vector:
    return zeros(like) - math.inf if reduction.take_max else zeros(like)


@inlined
def _added(high: Vector, low: Vector, value: Vector) -> tuple[Vector, Vector]:
    """Knuth's sum, whose rounding error is found exactly."""
    total = high + value
    taken = total - high
    return total, low + ((high - (total - taken)) + (value - taken))


@inlined
def _without_nan(low: Vector, like: Reals) -> Vector:
    """An infinite sum has no rounding error to keep."""
    return where_larger(low, zeros(like) + math.inf, zeros(like), low)


@inlined
def _carried(high: Vector, low: Vector, like: Reals) -> tuple[Vector, Vector]:
    """Move into the first part what it can hold, so that the second stays small enough to be exact."""
    return _added(high, zeros(like), _without_nan(low, like))


@inlined
def _start_scan(job: ScanJob, sums: Reals) -> None:
    for c in range(0, job.pitch, lane_count(sums)):
        store(sums + c, _nothing(job.reduction, sums))
        store(sums + (job.pitch + c), zeros(sums))


@kernel
def _move(
    direction: int,
    array: Operand,
    address: int,
    first: int,
    count: int,
    width: int,
    block: Reals,
    pitch: int,
    thread: Thread,
) -> None:
    offsets, slots = thread.ints, thread.ints + _STAGED
    for i in range(count):
        offsets[i], slots[i] = (first + i) * array.strides[0], i * pitch
    transfer(direction, array, address, 0, width, block, offsets, slots, count, slots + _STAGED)


@inlined
def _take(job: ScanJob, source: int, width: int, position: int, staged: int, thread: Thread) -> int:
    """Join one position to the scan. `staged` is the first position in scratch, and is returned as it is afterwards."""
    reduction, high, low, block = job.reduction, thread.reals, thread.reals + job.pitch, thread.reals + job.staged_at
    lanes = lane_count(high)
    if position & -_STAGED != staged:
        staged = position & -_STAGED
        _move(IN, job.x, source, staged, min(_STAGED, reduction.reads.high - staged), width, block, job.pitch, thread)
        for c in range(0, width, lanes):
            total, error = _carried(load(high + c), load(low + c), high)
            store(high + c, load(high + c) if reduction.take_max else total)
            store(low + c, zeros(high) if reduction.take_max else error)
    values = block + (position - staged) * job.pitch
    if reduction.take_max:
        for c in range(0, width, lanes):
            store(high + c, maximum(load(high + c), load(values + c)))
        return staged
    weight = zeros(high) + (1 / _divisor(reduction, position) if reduction.is_transposed else reduction.factors[0])
    for c in range(0, width, lanes):
        total, error = _added(load(high + c), load(low + c), weight * load(values + c))
        store(high + c, total)
        store(low + c, error)
    return staged


@inlined
def _join(job: ScanJob, output: int, width: int, saved: Reals, saved_low: Reals, result: Reals, sums: Reals) -> None:
    reduction, lanes, spare = job.reduction, lane_count(sums), sums + 2 * job.pitch
    if reduction.take_max:
        for c in range(0, width, lanes):
            store(result + c, maximum(load(saved + c), load(sums + c)))
        return
    for c in range(0, width, lanes):
        total, error = _added(load(saved + c), load(saved_low + c) + load(sums + (job.pitch + c)), load(sums + c))
        store(result + c, total)
        store(spare + c, _without_nan(error, sums))
    divisor = 1.0 if reduction.is_transposed else _divisor(reduction, output) * reduction.factors[0]
    for c in range(width):
        result[c] = (np.float64(result[c]) + spare[c]) / divisor


@Worker
def _scan(job: ScanJob, thread: Thread, task: int) -> None:
    reads, sums, results, lanes = (
        job.reduction.reads,
        thread.reals,
        thread.reals + job.results_at,
        lane_count(thread.reals),
    )
    line, first_lane = task // (job.segments * job.chunks), task % job.chunks * job.chunk
    width, start = min(job.chunk, job.width - first_lane), task // job.chunks % job.segments * job.segment
    source = line_address(job.lines, job.x, line, thread) + first_lane * job.x.channel_stride
    target = line_address(job.lines, job.out, line, thread) + first_lane * job.out.channel_stride
    stop, first, staged = min(start + job.segment, job.reduction.outputs), start, -1
    saved = thread.reals + job.saved_at
    saved_low = saved + (job.most_saved * job.chunk + lanes)

    while first < stop:
        pivot, end = end_of(reads, first), sharing_a_pivot(reads, first, min(first + job.most_saved, stop))
        _start_scan(job, sums)
        position = pivot
        for output in range(end - 1, first - 1, -1):
            while position > first_of(reads, output):
                position -= 1
                staged = _take(job, source, width, position, staged, thread)
            place = (end - 1 - output) * job.chunk  # Ascending, since a last vector may run into the next place.
            for c in range(0, width, lanes):
                store(saved + (place + c), load(sums + c))
                store(saved_low + (place + c), load(sums + (job.pitch + c)))
        _start_scan(job, sums)
        position = pivot
        for output in range(first, end):
            while position < end_of(reads, output):
                staged = _take(job, source, width, position, staged, thread)
                position += 1
            place, held = (end - 1 - output) * job.chunk, (output - start) % _STAGED
            _join(job, output, width, saved + place, saved_low + place, results + held * job.pitch, sums)
            if held == _STAGED - 1 or output == stop - 1:
                _move(OUT, job.out, target, output - held, held + 1, width, results, job.pitch, thread)
        first = end


@inlined
def _reduce_run(reduction: Reduction, values: Reals, count: int, ones: Reals) -> Vector:
    lanes, nothing, weight = lane_count(values), _nothing(reduction, values), reduction.factors[0]
    whole = count - count % lanes
    total = where_nonzero(load_first(ones, count - whole), weight * load_first(values + whole, count - whole), nothing)
    if reduction.take_max:
        for i in range(0, whole, lanes):
            total = maximum(total, load(values + i))
    else:
        for i in range(0, whole, lanes):
            total += weight * load(values + i)
    return total


@inlined
def _reduce_window(job: ReduceJob, source: int, first: int, end: int, thread: Thread) -> float:
    reduction, ones, lanes = job.reduction, thread.reals, lane_count(thread.reals)
    spare, high, low = ones + lanes, _nothing(job.reduction, ones), zeros(ones)
    for start in range(first, end, EXACT_TAPS):
        count, values = min(EXACT_TAPS, end - start), pointer_at(source + start * job.x.channel_stride, ones)
        if not (job.x.native and job.x.channel_stride == item_size(ones)):
            values, thread.ints[0] = spare, 0
            transfer(IN, job.x, source, start, count, spare, thread.ints, thread.ints, 1, thread.ints + 1)
        piece = _reduce_run(reduction, values, count, ones)
        if reduction.take_max:
            high = maximum(high, piece)
        elif end - first <= EXACT_TAPS:
            return float(np.float64(sum_of_lanes(piece)))
        else:
            high, low = _added(high, low, piece)
            if (start - first) % (_STAGED * EXACT_TAPS) == 0:
                high, low = _carried(high, low, ones)
    store(spare, high)
    store(spare + lanes, _without_nan(low, ones))
    total = -math.inf if reduction.take_max else 0.0
    for lane in range(lanes):
        if not reduction.take_max:
            total += np.float64(spare[lane]) + spare[lanes + lane]
        elif spare[lane] > total or spare[lane] != spare[lane]:
            total = spare[lane]
    return total


@kernel
def _take_short_means(job: ReduceJob, first: int, count: int, like: Reals, thread: Thread) -> None:
    """So little work for each window that finding it and its divisor would take longer."""
    reduction, lanes, start = job.reduction, lane_count(like), first_of(job.reduction.reads, 0)
    length, weight = end_of(reduction.reads, 0) - start, reduction.factors[0]
    source, source_step = line_address(job.lines, job.x, first, thread), job.x.strides[1]
    target, target_step = line_address(job.lines, job.out, first, thread), job.out.strides[1]
    divisor, whole = as_item(_divisor(reduction, 0) * weight, like), length - length % lanes
    for line in range(count):
        values = pointer_at(source + line * source_step, like) + start
        total = weight * load_first(values + whole, length - whole)
        for i in range(0, whole, lanes):
            total += weight * load(values + i)
        pointer_at(target + line * target_step, like)[0] = sum_of_lanes(total) / divisor


@Worker
def _reduce(job: ReduceJob, thread: Thread, task: int) -> None:
    reduction, first = job.reduction, task * job.task_windows
    line, output = divmod(first, reduction.outputs)
    if job.has_short_means:
        _take_short_means(job, first, min(job.task_windows, job.windows - first), thread.reals, thread)
        return
    store(thread.reals, zeros(thread.reals) + 1.0)
    for _ in range(min(job.task_windows, job.windows - first)):
        source = line_address(job.lines, job.x, line, thread)
        value = _reduce_window(job, source, first_of(reduction.reads, output), end_of(reduction.reads, output), thread)
        if not reduction.take_max:
            value /= _divisor(reduction, output) * reduction.factors[0]
        target = line_address(job.lines, job.out, line, thread) + output * job.out.channel_stride
        set_element(job.out, target, value, thread.reals)
        line, output = (line, output + 1) if output + 1 < reduction.outputs else (line + 1, 0)


def _reduction(steps: Steps, windows: Windows, take_max: bool) -> Reduction:
    is_mean = not take_max and (windows.counted or windows.divisor > 1)
    return Reduction(
        take_max=take_max,
        reads=clipped(windows.reads, 0, windows.sizes[0]),
        counted=(clipped(windows.ranges, *windows.counted),) if windows.counted else (),
        is_transposed=windows.is_transposed,
        factors=np.array([2.0 ** -windows.longest.bit_length() if is_mean else 1, windows.divisor], steps.real),
        outputs=windows.sizes[1],
    )


def _launch_reduce(steps: Steps, reduction: Reduction, longest: int, x: View, out: View) -> None:
    x, out = x[None], out[None]
    lines, count = lines_of(x)
    windows, task_windows = count * reduction.outputs, ceil_div(_TASK_ELEMENTS, longest)
    source, target = operand(x, steps.real), operand(out, steps.real)
    is_in_place = source.native and target.native and source.channel_stride == steps.real.itemsize and lines.rank == 1
    job = ReduceJob(
        reduction=reduction,
        x=source,
        out=target,
        lines=lines,
        windows=windows,
        task_windows=task_windows,
        has_short_means=is_in_place and not reduction.take_max and reduction.outputs == 1 and longest <= EXACT_TAPS,
    )
    cycles = task_windows * (30 + longest / 4)
    steps.launch(_reduce, job, Workload(ceil_div(windows, task_windows), cycles, 2 * EXACT_TAPS, 2))


def _launch_scan(steps: Steps, reduction: Reduction, windows: Windows, x: View, out: View) -> None:
    lanes, size, (inputs, outputs) = lanes_of(steps.real), steps.real.itemsize, windows.sizes
    if x.shape[1] < lanes:
        widest = max(range(1, x.ndim), key=x.shape.__getitem__)
        x, out = x.moveaxis(widest, 1), out.moveaxis(widest, 1)
    (lines, count), width = lines_of(x), x.shape[1]
    sharing = min(ceil_div(windows.longest * windows.reads.scale, windows.reads.step), outputs)
    most_lanes = min(max(_SAVED_BYTES // (2 * size * sharing), 1), _MOST_VECTORS * lanes)
    chunk = min(even_chunk(width, most_lanes, lanes if most_lanes >= lanes else 1), width)
    most_saved, pitch = min(sharing, ceil_div(_SAVED_BYTES, 2 * size * chunk)), round_up(chunk, lanes)
    chunks, regions = ceil_div(width, chunk), Regions()
    segment = sharing * ceil_div(outputs, sharing * ceil_div(WANTED_TASKS, count * chunks))
    regions.reserve(3 * pitch)
    job = ScanJob(
        reduction=reduction,
        x=operand(x, steps.real),
        out=operand(out, steps.real),
        lines=lines,
        width=width,
        chunk=chunk,
        chunks=chunks,
        pitch=pitch,
        segment=segment,
        segments=ceil_div(outputs, segment),
        most_saved=most_saved,
        staged_at=regions.reserve(_STAGED * pitch),
        results_at=regions.reserve(_STAGED * pitch),
        saved_at=regions.reserve(2 * (most_saved * chunk + lanes)),
    )
    cycles = 2 * (inputs + outputs) / job.segments * (4 + pitch / 4)
    steps.launch(_scan, job, Workload(count * chunks * job.segments, cycles, regions.size, 3 * _STAGED))


def scan(steps: Steps, x: View, axis: int, windows: Windows, out: View, take_max: bool) -> None:
    """Apply undilated windows along one axis."""
    (x, out), reduction = as_lines([x, out], axis), _reduction(steps, windows, take_max)
    is_innermost = x.shape[1] == 1 or abs(x.strides[0]) <= abs(x.strides[1])
    is_sparse = windows.longest * windows.window_count <= _MOST_READS * windows.length
    if is_innermost and is_sparse and not windows.is_transposed:
        _launch_reduce(steps, reduction, windows.longest, x, out)
    else:
        _launch_scan(steps, reduction, windows, x, out)
