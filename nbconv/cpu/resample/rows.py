"""The kernels of separable resampling.

An output row is made in two steps. The input rows that it depends on are blended into one, with
vectors along the row. Then the taps of the last axis are applied, with vectors across the channels;
or, where channels are not contiguous, across a bundle of rows, transposed.
"""

import math

from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel, on_demand
from nbconv.cpu.jit.records import Ints, Link, Reals, Record, address_value, is_set, item_size, on_the_stack, pointer_at
from nbconv.cpu.jit.simd import (
    WIDE,
    fill_wide,
    lane_count,
    larger,
    load,
    nearest,
    smaller,
    store,
    transpose,
    where_nan,
    zeros,
)
from nbconv.cpu.microkernels.blend import (
    BLEND_VECTORS,
    MAXIMUM,
    MEAN,
    STREAMED_SUM,
    SUM,
    AxisTaps,
    blend,
    extend_taps,
    merge,
)
from nbconv.cpu.resample.along_rows import RowTaps, stretch_rows
from nbconv.cpu.staging.convert import IN, OUT, convert_run, load_unsigned
from nbconv.cpu.staging.elements import FLOAT, UNSIGNED, Operand
from nbconv.cpu.staging.operands import address_in, get_element
from nbconv.cpu.tuning import CACHE_LINE, VECTOR_BYTES

_BUNDLE_REALS = BLEND_VECTORS * VECTOR_BYTES // 4


class Rows(Record):
    """An array as rows of pixels, each of `Job.depth` channels."""

    array: Operand
    pixel_stride: int
    contiguous: bool  # a row is one run of elements
    has_vectors: bool  # each pixel's channels are a run of a vector or more, as in a slice of the channels


class Job(Record):
    source: Rows
    target: Rows
    take_max: bool
    divides: bool
    outer_rank: int
    outer: tuple[AxisTaps, ...]  # the axes that number the rows
    line: AxisTaps
    depth: int  # 1 if each channel has rows of its own
    rows: int
    task_rows: int
    bundle: int
    most_taps: int
    segment: int
    segments: int
    segment_starts: Ints  # the pixels that each segment of a row reads
    segment_stops: Ints
    pitch: int
    divisors_at: int  # one for each row of a bundle
    blended_at: int
    columns_at: int
    results_at: int
    streams: bool  # whether the result is too large to be worth caching, and its pixels are whole cache lines
    picks: bool  # whether each output is a copy of one input, and rows are dense and of one channel
    stretch: tuple[RowTaps, ...]  # if there is one, it takes the place of `line`
    blend_rows: Link  # `blend_rows`, or `blend_elements`
    stretch_rows: Link
    finish_rows: Link
    limits: Reals  # of an integer target, if results are rounded into it


@inlined
def is_dense(rows: Rows) -> bool:
    """Whether vectors can be loaded and stored along a row."""
    return rows.contiguous and rows.array.native


@inlined
def _blend_unsigned(size: int, job: Job, offsets: Ints, weights: Reals, taps: int, length: int, blended: Reals) -> None:
    """A camera's integers are converted as they are loaded."""
    width = WIDE * lane_count(blended)
    for start in range(0, length, width):
        i, total = min(start, length - width), fill_wide(-math.inf if job.take_max else 0, blended)
        for tap in range(taps):
            address = offsets[tap] + i * size
            value = load_unsigned(address, 1, blended) if size == 1 else load_unsigned(address, 2, blended)
            total = merge(job.take_max, total, weights[tap], value)
        store(blended + i, total)


@on_demand
def blend_elements(job: Job, offsets: Ints, weights: Reals, taps: int, pixels: int, blended: Reals) -> None:
    """As `blend`, and with the same rounding, for a source that must first be copied."""
    array, row, length = job.source.array, blended + (job.results_at - job.blended_at), pixels * job.depth
    if job.source.contiguous and array.kind == UNSIGNED and not array.swapped and length >= WIDE * lane_count(row):
        if array.size == 1:
            _blend_unsigned(1, job, offsets, weights, taps, length, blended)
            return
        if array.size == 2:
            _blend_unsigned(2, job, offsets, weights, taps, length, blended)
            return
    for i in range(0, length, lane_count(row)):
        store(blended + i, zeros(row) - math.inf if job.take_max else zeros(row))
    for tap in range(taps):
        if job.source.contiguous or (job.depth == 1 and array.kind != FLOAT):
            convert_run(IN, array, offsets[tap], job.source.pixel_stride // job.depth, length, row)
        else:
            for channel in range(job.depth):
                for pixel in range(pixels):
                    address = offsets[tap] + pixel * job.source.pixel_stride + channel * array.channel_stride
                    row[pixel * job.depth + channel] = get_element(array, address, row)
        for i in range(0, length, lane_count(row)):
            store(blended + i, merge(job.take_max, load(blended + i), weights[tap], load(row + i)))


@on_demand
def blend_rows(job: Job, offsets: Ints, weights: Reals, taps: int, pixels: int, blended: Reals) -> None:
    runs, length = (1, pixels * job.depth) if job.source.contiguous else (pixels, job.depth)
    for run in range(runs):
        if job.take_max:
            blend(MAXIMUM, run * job.source.pixel_stride, offsets, weights, taps, length, blended, weights)
        else:
            blend(SUM, run * job.source.pixel_stride, offsets, weights, taps, length, blended, weights)
        blended += length


@kernel
def _apply_line(
    job: Job, start: int, stop: int, first_pixel: int, source: Reals, target: Reals, step: int, row_divisors: Reals
) -> None:
    """The target's pixels are `step` bytes apart. If they are less than a vector, both buffers need a spare one."""
    depth = job.depth * job.bundle
    line, address = job.line, address_value(source) - first_pixel * depth * item_size(source)
    streams = job.streams and address_value(target) % CACHE_LINE == 0
    divisors, lanes = on_the_stack(_BUNDLE_REALS, source), lane_count(source)
    for position in range(start, stop):
        first = line.starts[position]
        offsets, weights, taps = line.offsets + first, line.weights + first, line.starts[position + 1] - first
        if job.take_max:
            blend(MAXIMUM, address, offsets, weights, taps, depth, target, divisors)
        elif job.divides:
            if position == start or line.divisors[position] != line.divisors[position - 1]:
                for i in range(0, BLEND_VECTORS * lanes, lanes):
                    rows = load(row_divisors + i) if job.bundle > 1 else zeros(source) + row_divisors[0]
                    store(divisors + i, rows * line.divisors[position])
            blend(MEAN, address, offsets, weights, taps, depth, target, divisors)
        elif streams:
            blend(STREAMED_SUM, address, offsets, weights, taps, depth, target, divisors)
        else:
            blend(SUM, address, offsets, weights, taps, depth, target, divisors)
        target = pointer_at(address_value(target) + step, target)


@kernel
def _store_run(job: Job, address: int, stride: int, count: int, run: Reals) -> None:
    """Into a target that is not native. Up to a vector past the run's end may be rounded too."""
    if is_set(job.limits):
        least, most = zeros(run) + job.limits[0], zeros(run) + job.limits[1]
        for i in range(0, count, lane_count(run)):
            value = load(run + i)
            store(run + i, where_nan(value, zeros(run), smaller(larger(nearest(value), least), most)))
    convert_run(OUT, job.target.array, address, stride, count, run)


@kernel
def _store_row(job: Job, address: int, pixels: int, row: Reals, pixel_step: int, spent: Reals) -> None:
    array = job.target.array
    if job.target.contiguous and not array.native:
        if pixel_step > job.depth:  # The blended rows are spent, so one of them can take this row.
            for pixel in range(pixels):
                spent[pixel] = row[pixel * pixel_step]
        _store_run(job, address, array.size, pixels * job.depth, spent if pixel_step > job.depth else row)
    elif pixel_step == 1 and not array.native:
        _store_run(job, address, job.target.pixel_stride, pixels, row)
    else:
        for pixel in range(pixels):
            start, values = address + pixel * job.target.pixel_stride, row + pixel * pixel_step
            if not array.native:
                _store_run(job, start, array.channel_stride, job.depth, values)
                continue
            for channel in range(job.depth):
                pointer_at(start + channel * array.channel_stride, row)[0] = values[channel]


@on_demand
def finish_rows(
    job: Job, reals: Reals, addresses: Ints, members: int, start: int, stop: int, first_pixel: int, pixels: int
) -> None:
    """Apply the last axis' taps to the blended rows, and store them at `addresses`."""
    blended, columns, results = (reals + job.blended_at, reals + job.columns_at, reals + job.results_at)
    lanes, count, depth = lane_count(blended), stop - start, job.depth * job.bundle
    in_place = job.target.has_vectors
    if job.bundle > 1:
        for member in range(0, members, lanes):
            for i in range(0, pixels, lanes):
                transpose(blended + (member * job.pitch + i), job.pitch, columns + (i * depth + member), depth)
    source = columns if job.bundle > 1 else blended
    target = pointer_at(addresses[0], results) if in_place else results
    step = job.target.pixel_stride if in_place else depth * item_size(results)
    _apply_line(job, start, stop, first_pixel, source, target, step, reals + job.divisors_at)
    if in_place:
        return
    squares = members // lanes * lanes if job.target.contiguous and count >= lanes else 0
    # Rows that must be converted are first put together in the place of the blended ones.
    is_direct, rows = job.target.array.native, addresses + job.bundle
    first_row = pointer_at(addresses[0], results) if is_direct else blended
    for member in range(squares):
        rows[member] = (
            (addresses[member] - addresses[0]) // item_size(results) if is_direct else member % lanes * job.pitch
        )
    for first in range(0, squares, lanes):
        for i in range(0, count, lanes):
            pixel = min(i, count - lanes)
            transpose(results + (pixel * depth + first), depth, first_row + pixel, rows + first)
        for member in range(first, first if is_direct else first + lanes):
            _store_run(job, addresses[member], job.target.array.size, count, blended + rows[member])
    for member in range(squares, members):
        _store_row(job, addresses[member], count, results + member, depth, blended)


@inlined
def _stretch(job: Job, reals: Reals, addresses: Ints, members: int, first_pixel: int) -> None:
    """In place of `finish_rows`."""
    source, results, plan = reals + (job.blended_at - first_pixel), reals + job.results_at, job.stretch[0]
    targets, divisors = addresses + job.bundle, reals + job.divisors_at
    for member in range(members):
        targets[member] = addresses[member] if job.target.array.native else address_value(results + member * job.pitch)
    stretch_rows(job.stretch_rows, plan, job.take_max, source, job.pitch, targets, members, job.line.divisors, divisors)
    for member in range(0 if job.target.array.native else members):
        _store_run(job, addresses[member], job.target.array.size, plan.size, results + member * job.pitch)


@Worker
def make_rows(job: Job, thread: Thread, task: int) -> None:
    weights, addresses = thread.reals, thread.ints
    offsets, last = addresses + 2 * job.bundle, job.outer[job.outer_rank - 1]
    start = task % job.segments * job.segment
    stop = min(start + job.segment, job.line.size)
    first_pixel = job.segment_starts[task % job.segments]
    pixels = job.segment_stops[task % job.segments] - first_pixel
    first_row = task // job.segments * job.task_rows
    last_row = min(first_row + job.task_rows, job.rows)

    members = plane = plane_taps = 0
    divisors, plane_divisor = thread.reals + job.divisors_at, 1.0
    position = first_row % last.size
    for row in range(first_row, last_row):
        if position == 0 or row == first_row:
            # The taps along all outer axes but the last serve a whole plane of rows.
            offsets[0] = address_in(thread, job.source.array.place) + first_pixel * job.source.pixel_stride
            plane = address_in(thread, job.target.array.place) + start * job.target.pixel_stride
            weights[0], plane_taps, plane_divisor, rest = 1, 1, 1.0, row // last.size
            for axis in range(job.outer_rank - 2, -1, -1):
                along = job.outer[axis]
                plane += rest % along.size * job.target.array.strides[axis]
                plane_taps = extend_taps(along, rest % along.size, offsets, weights, 0, plane_taps, 0)
                plane_divisor *= along.divisors[rest % along.size]
                rest //= along.size
        taps = extend_taps(last, position, offsets, weights, 0, plane_taps, job.most_taps)
        blended = thread.reals + (job.blended_at + members * job.pitch)
        addresses[members] = plane + position * job.target.array.strides[job.outer_rank - 1]
        divisors[members] = plane_divisor * last.divisors[position]
        position = position + 1 if position + 1 < last.size else 0
        if job.picks:
            row_start = offsets[job.most_taps] - first_pixel * item_size(blended)
            target = pointer_at(addresses[0], blended)
            for i in range(stop - start):
                target[i] = pointer_at(row_start + job.line.offsets[start + i], blended)[0]
            continue
        blend_rows(job.blend_rows, job, offsets + job.most_taps, weights + job.most_taps, taps, pixels, blended)
        members += 1
        if members < job.bundle and row < last_row - 1:
            continue
        if is_set(job.stretch):
            _stretch(job, thread.reals, addresses, members, first_pixel)
        else:
            finish_rows(job.finish_rows, job, thread.reals, addresses, members, start, stop, first_pixel, pixels)
        members = 0
