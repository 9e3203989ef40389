"""Separable resampling by tap tables: pooling, unpooling, interpolation, and folding padding back.

An output row is made in two steps. The input rows that it depends on are blended into one, with
vectors along the row. Then the taps of the last axis are applied, with vectors across the channels;
or, where channels are not contiguous, across a bundle of rows, transposed.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from nbconv.core.shapes import ceil_div, round_up
from nbconv.core.tables import Taps, identity, joined
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel, on_demand
from nbconv.cpu.jit.records import Ints, Link, Reals, Record, address_value, is_set, item_size, on_the_stack, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, store, transpose, zeros
from nbconv.cpu.microkernels.blend import (
    BLEND_VECTORS,
    MAXIMUM,
    MEAN,
    STREAMED_SUM,
    SUM,
    AxisTaps,
    axis_taps,
    blend,
    extend_taps,
    merge,
)
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.resample.along_rows import RowTaps, plan_stretch, stretch_row
from nbconv.cpu.resample.long_axes import in_pieces
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.convert import IN, OUT, convert_run
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, get_element, operand
from nbconv.cpu.tuning import CACHE_LINE, TUNING, VECTOR_BYTES

_TASK_ELEMENTS = 32768
_SHORT_ROW = 16
_LONGEST_JOINED_ROW, _MOST_JOINED_TAPS = 1 << 13, 1 << 16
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
    blend_rows: Link  # `_blend_rows`, or `_blend_elements`
    stretch_row: Link
    finish_rows: Link


@inlined
def _is_dense(rows: Rows) -> bool:
    """Whether vectors can be loaded and stored along a row."""
    return rows.contiguous and rows.array.native


@on_demand
def _blend_elements(job: Job, offsets: Ints, weights: Reals, taps: int, pixels: int, blended: Reals) -> None:
    """As `blend`, and with the same rounding, for a source that must first be copied."""
    array, row, length = job.source.array, blended + (job.results_at - job.blended_at), pixels * job.depth
    for i in range(0, length, lane_count(row)):
        store(blended + i, zeros(row) - math.inf if job.take_max else zeros(row))
    for tap in range(taps):
        if job.source.contiguous:
            convert_run(IN, array, offsets[tap], array.size, length, row)
        else:
            for channel in range(job.depth):
                for pixel in range(pixels):
                    address = offsets[tap] + pixel * job.source.pixel_stride + channel * array.channel_stride
                    row[pixel * job.depth + channel] = get_element(array, address, row)
        for i in range(0, length, lane_count(row)):
            store(blended + i, merge(job.take_max, load(blended + i), weights[tap], load(row + i)))


@on_demand
def _blend_rows(job: Job, offsets: Ints, weights: Reals, taps: int, pixels: int, blended: Reals) -> None:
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
def _store_row(job: Job, address: int, pixels: int, row: Reals, pixel_step: int, spent: Reals) -> None:
    array = job.target.array
    if job.target.contiguous and not array.native:
        if pixel_step > job.depth:  # The blended rows are spent, so one of them can take this row.
            for pixel in range(pixels):
                spent[pixel] = row[pixel * pixel_step]
        convert_run(OUT, array, address, array.size, pixels * job.depth, spent if pixel_step > job.depth else row)
    elif pixel_step == 1 and not array.native:
        convert_run(OUT, array, address, job.target.pixel_stride, pixels, row)
    else:
        for pixel in range(pixels):
            start, values = address + pixel * job.target.pixel_stride, row + pixel * pixel_step
            if not array.native:
                convert_run(OUT, array, start, array.channel_stride, job.depth, values)
                continue
            for channel in range(job.depth):
                pointer_at(start + channel * array.channel_stride, row)[0] = values[channel]


@on_demand
def _finish_rows(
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
    squares = members // lanes * lanes if _is_dense(job.target) and count >= lanes else 0
    first_row, rows = pointer_at(addresses[0], results), addresses + job.bundle
    for member in range(squares):
        rows[member] = (addresses[member] - addresses[0]) // item_size(results)
    for member in range(0, squares, lanes):
        for i in range(0, count, lanes):
            pixel = min(i, count - lanes)
            transpose(results + (pixel * depth + member), depth, first_row + pixel, rows + member)
    for member in range(squares, members):
        _store_row(job, addresses[member], count, results + member, depth, blended)


@Worker
def _resample(job: Job, thread: Thread, task: int) -> None:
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
        _blend_rows(job.blend_rows, job, offsets + job.most_taps, weights + job.most_taps, taps, pixels, blended)
        if is_set(job.stretch):
            target = pointer_at(addresses[0], blended)
            source = blended + -first_pixel
            stretch_row(job.stretch_row, job.stretch[0], job.take_max, source, target, job.line.divisors, divisors)
            continue
        members += 1
        if members == job.bundle or row == last_row - 1:
            _finish_rows(job.finish_rows, job, thread.reals, addresses, members, start, stop, first_pixel, pixels)
            members = 0


def _rows(view: View, steps: Steps) -> Rows:
    array, depth = operand(view, steps.real), view.shape[1]
    contiguous = view.strides[-1] == depth * array.size and (depth == 1 or array.channel_stride == array.size)
    has_vectors = array.native and array.channel_stride == array.size and depth >= lanes_of(steps.real)
    return Rows(array=array, pixel_stride=view.strides[-1], contiguous=contiguous, has_vectors=has_vectors)


def _segment_reads(line: Taps, segment: int) -> tuple[np.ndarray, np.ndarray]:
    edges = line.starts[[*range(0, line.output_size, segment), line.output_size]]
    reads = [line.sources[first:stop] for first, stop in pairwise(edges)]
    bounds = np.array([(part.min(), part.max() + 1) if len(part) else (0, 0) for part in reads], np.int64)
    return bounds[:, 0].copy(), bounds[:, 1].copy()


def resample(steps: Steps, x: View, taps: Sequence[Taps], out: View, take_max: bool = False) -> None:
    """On real views that are not empty."""
    in_pieces(partial(_launch, take_max), steps, [x], taps, out)


def _lengthened(x: View, taps: Sequence[Taps], out: View) -> tuple[View, Sequence[Taps], View]:
    """Join the last axes while rows are too short to repay their start, and enough of them remain for a bundle."""
    while len(taps) > 1 and max(x.shape[-1], out.shape[-1]) < _SHORT_ROW:
        source, target = x.flattened(x.ndim - 2), out.flattened(out.ndim - 2)
        entries = math.prod(max(len(axis.sources), axis.output_size) for axis in taps[-2:])
        is_small = entries <= _MOST_JOINED_TAPS and math.prod(x.shape[-2:]) <= _LONGEST_JOINED_ROW
        if not (source and target and is_small) or math.prod(out.shape[:-2]) < _SHORT_ROW:
            break
        x, taps, out = source, [*taps[:-2], joined(*taps[-2:])], target
    return x, taps, out


def _picks_one(taps: Taps) -> bool:
    return taps.divisors is None and bool((np.diff(taps.starts) == 1).all() and (taps.weights == 1).all())


def _launch(take_max: bool, steps: Steps, inputs: Sequence[View], taps: Sequence[Taps], out: View) -> None:
    (x,) = inputs
    real, lanes = steps.real, lanes_of(steps.real)
    # One pixel is in either layout, and its channels pay as vectors only if they are many.
    follows_out = math.prod(x.shape[2:]) == 1 and x.shape[1] < BLEND_VECTORS * lanes
    if not (out if follows_out else x).has_channels_innermost:
        x, taps, out = _lengthened(x, taps, out)
        x, out, taps = x[:, None], out[:, None], [identity(x.shape[1]), *taps]
    *outer, line = identity(x.shape[0]), *taps
    depth, rows = x.shape[1], math.prod(axis.output_size for axis in outer)
    source, target = _rows(x, steps), _rows(out, steps)
    divides = not take_max and any(axis.divisors is not None for axis in taps)
    can_stretch = depth == 1 and _is_dense(target) and max(line.input_size, line.output_size) <= TUNING.row_elements
    stretch = plan_stretch(line, real, take_max, divides) if can_stretch else ()
    picks = depth == 1 and _is_dense(source) and _is_dense(target) and not stretch and all(map(_picks_one, taps))
    bundle = BLEND_VECTORS * lanes if depth == 1 and rows > 1 and not (stretch or picks) else 1

    segments = min(
        line.output_size, ceil_div(max(line.input_size, line.output_size) * depth * bundle, TUNING.row_elements)
    )
    segment = ceil_div(line.output_size, segments)
    starts, stops = _segment_reads(line, segment)
    widest, most_taps = max(segment, int((stops - starts).max())), math.prod(max(axis.most, 1) for axis in outer)
    pitch, regions = round_up(widest * depth, lanes) + lanes, Regions()
    regions.reserve(2 * most_taps)
    row_elements = widest * depth * (most_taps + 1)
    task_rows = min(round_up(ceil_div(_TASK_ELEMENTS, row_elements), bundle), rows)

    strides = (x.strides[0], *x.strides[2:-1])
    outer_taps = tuple(axis_taps(axis, stride, real) for axis, stride in zip(outer, strides, strict=True))
    line_taps = axis_taps(line, depth * bundle * real.itemsize, real)
    streams = (
        _is_dense(target) and depth % (BLEND_VECTORS * lanes) == 0 and out.size * real.itemsize > TUNING.streamed_bytes
    )
    job = Job(
        source=source,
        target=target,
        take_max=take_max,
        divides=divides,
        outer_rank=len(outer),
        outer=outer_taps,
        line=line_taps,
        depth=depth,
        rows=rows,
        task_rows=task_rows,
        bundle=bundle,
        most_taps=most_taps,
        segment=segment,
        segments=len(starts),
        segment_starts=starts,
        segment_stops=stops,
        pitch=pitch,
        divisors_at=regions.reserve(bundle),
        blended_at=regions.reserve(bundle * pitch),
        columns_at=regions.reserve(bundle * pitch * (bundle > 1)),
        results_at=regions.reserve(bundle * pitch),
        streams=streams,
        picks=picks,
        stretch=stretch,
        blend_rows=None if picks else _blend_rows if _is_dense(source) or source.has_vectors else _blend_elements,
        stretch_row=stretch_row if stretch else None,
        finish_rows=None if stretch or picks else _finish_rows,
    )
    tasks = ceil_div(rows, task_rows) * len(starts)
    steps.launch(_resample, job, Workload(tasks, task_rows * row_elements / 2, regions.size, 2 * (bundle + most_taps)))
