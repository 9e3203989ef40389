"""Separable resampling by tap tables: average pooling, upsampling, and folding padding back.

An output row is made in two steps. The input rows that it depends on are blended into one, with
vectors along the row. Then the taps of the last axis are applied, with vectors across the channels;
or, where channels are not contiguous, across several rows at once, transposed.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from nbconv.cpu.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.microkernel import lanes_of
from nbconv.cpu.operands import (
    Operand,
    address_in,
    operand,
    read_element,
    write_element,
)
from nbconv.cpu.records import Ints, Reals, Record, is_set, pointer_at
from nbconv.cpu.runtime import Regions, Workload
from nbconv.cpu.simd import lane_count, load, load_first, store, transpose, zeros
from nbconv.cpu.steps import Steps
from nbconv.shapes import Shape, ceil_div, round_up
from nbconv.tables import Taps
from nbconv.views import DType, View

_SEGMENT_ELEMENTS = 4096  # of a row, so that it stays in the L1 cache
_TASK_ELEMENTS = 32768
_ROWS_AT_ONCE = 8  # more streams than this defeat the prefetcher
_TAPS_PER_SUM = 256  # longer sums are done in pieces, to limit rounding error


class AxisTaps(Record):
    size: int
    starts: Ints  # unset along an axis that is only carried over
    sources: Ints
    weights: Reals


@lru_cache(maxsize=64)
def axis_taps(taps: Taps, real: DType) -> AxisTaps:
    return AxisTaps(taps.size, taps.starts, taps.sources, taps.weights.astype(real))


class Plan(Record):
    outer_rank: int
    outer: tuple[AxisTaps, ...]  # the axes that number the rows
    line: AxisTaps
    depth: int  # contiguous channels in a pixel; 1 if each channel has rows of its own
    rows: int
    task_rows: int
    segment: int
    segments: int
    segment_starts: Ints  # the inputs that each segment of a row reads
    segment_stops: Ints
    pitch: int
    blended_at: int
    finished_at: int
    columns_at: int
    results_at: int


class Job(Record):
    plan: Plan
    source: Operand
    target: Operand


@inlined
def extend_taps(axis: AxisTaps, position: int, stride: int, offsets: Ints, weights: Reals, count: int) -> int:
    """Pair each of `count` taps with each tap of one more axis, in place. Returns the new count."""
    first = axis.starts[position]
    added = axis.starts[position + 1] - first
    for tap in range(count - 1, -1, -1):
        offset, weight = offsets[tap], weights[tap]
        for entry in range(added):
            offsets[tap * added + entry] = offset + axis.sources[first + entry] * stride
            weights[tap * added + entry] = weight * axis.weights[first + entry]
    return int(count * added)


@inlined
def _is_dense(array: Operand, plan: Plan) -> bool:
    """Whether a row is one run of the kernel's own type."""
    return (
        array.native
        and array.strides[plan.outer_rank] == plan.depth * array.size
        and (plan.depth == 1 or array.channel_stride == array.size)
    )


@kernel
def _blend_rows(job: Job, offsets: Ints, weights: Reals, taps: int, pixels: int, blended: Reals) -> None:
    source, plan = job.source, job.plan
    length = pixels * plan.depth
    if _is_dense(source, plan):
        for first in range(0, max(taps, 1), _ROWS_AT_ONCE):
            stop = min(first + _ROWS_AT_ONCE, taps)
            for i in range(0, length, lane_count(blended)):
                total = zeros(blended)
                for tap in range(first, stop):
                    total += weights[tap] * load_first(pointer_at(offsets[tap], blended) + i, length - i)
                store(blended + i, total + load(blended + i) if first else total)
        return
    for pixel in range(pixels):
        for channel in range(plan.depth):
            offset = pixel * source.strides[plan.outer_rank] + channel * source.channel_stride
            value = 0.0
            for tap in range(taps):
                value += weights[tap] * read_element(source, offsets[tap] + offset)
            blended[pixel * plan.depth + channel] = value


@kernel
def _apply_line(
    line: AxisTaps, start: int, stop: int, first_source: int, depth: int, source: Reals, target: Reals
) -> None:
    """Both buffers hold pixels of `depth` elements. Unless that is whole vectors, they need a spare one."""
    for position in range(start, stop):
        first, last = line.starts[position], line.starts[position + 1]
        for c in range(0, depth, lane_count(source)):
            total, piece = zeros(source), zeros(source)
            for entry in range(first, last):
                piece += line.weights[entry] * load(source + ((line.sources[entry] - first_source) * depth + c))
                if entry % _TAPS_PER_SUM == 0:
                    total, piece = total + piece, zeros(source)
            store(target + c, total + piece)
        target += depth


@kernel
def _store_row(job: Job, address: int, pixels: int, row: Reals) -> None:
    target, plan, lanes = job.target, job.plan, lane_count(row)
    length = pixels * plan.depth
    if _is_dense(target, plan) and length >= lanes:
        place = pointer_at(address, row)
        for i in range(0, length - lanes, lanes):
            store(place + i, load(row + i))
        store(place + (length - lanes), load(row + (length - lanes)))
        return
    for pixel in range(pixels):
        for channel in range(plan.depth):
            offset = pixel * target.strides[plan.outer_rank] + channel * target.channel_stride
            write_element(target, address + offset, row[pixel * plan.depth + channel])


@Worker
def _resample(job: Job, thread: Thread, task: int) -> None:
    plan, source, target, weights, lanes = job.plan, job.source, job.target, thread.reals, lane_count(thread.reals)
    blended, finished = weights + plan.blended_at, weights + plan.finished_at
    columns, results = weights + plan.columns_at, weights + plan.results_at
    addresses = thread.ints
    positions = addresses + lanes
    offsets = positions + plan.outer_rank

    segment = task % plan.segments
    start = segment * plan.segment
    stop = min(start + plan.segment, plan.line.size)
    first_source = plan.segment_starts[segment]
    pixels = plan.segment_stops[segment] - first_source
    first_row = task // plan.segments * plan.task_rows
    last_row = min(first_row + plan.task_rows, plan.rows)
    rest = first_row
    for axis in range(plan.outer_rank - 1, -1, -1):
        positions[axis] = rest % plan.outer[axis].size
        rest //= plan.outer[axis].size

    together = lanes if plan.depth == 1 else 1
    for row in range(first_row, last_row, together):
        members = min(together, last_row - row)
        for member in range(members):
            offsets[0], weights[0] = (
                address_in(thread, source.place) + first_source * source.strides[plan.outer_rank],
                1,
            )
            addresses[member] = address_in(thread, target.place) + start * target.strides[plan.outer_rank]
            taps = 1
            for axis in range(plan.outer_rank):
                addresses[member] += positions[axis] * target.strides[axis]
                if is_set(plan.outer[axis].starts):
                    taps = extend_taps(plan.outer[axis], positions[axis], source.strides[axis], offsets, weights, taps)
                else:
                    offsets[0] += positions[axis] * source.strides[axis]
            _blend_rows(job, offsets, weights, taps, pixels, blended + member * plan.pitch)
            for axis in range(plan.outer_rank - 1, -1, -1):
                positions[axis] += 1
                if positions[axis] < plan.outer[axis].size:
                    break
                positions[axis] = 0

        if plan.depth == 1:
            for i in range(0, pixels, lanes):
                transpose(blended + i, plan.pitch, columns + i * lanes, lanes)
            _apply_line(plan.line, start, stop, first_source, lanes, columns, results)
            for i in range(0, stop - start, lanes):
                transpose(results + i * lanes, lanes, finished + i, plan.pitch)
        elif plan.depth % lanes == 0 and _is_dense(target, plan):
            _apply_line(plan.line, start, stop, first_source, plan.depth, blended, pointer_at(addresses[0], blended))
            continue
        else:
            _apply_line(plan.line, start, stop, first_source, plan.depth, blended, finished)
        for member in range(members):
            _store_row(job, addresses[member], stop - start, finished + member * plan.pitch)


@lru_cache(maxsize=64)
def _plan(carried: Shape, depth: int, taps: tuple[Taps, ...], real: DType) -> tuple[Plan, Workload]:
    *outer_taps, line = taps
    lanes = lanes_of(real)
    together = lanes if depth == 1 else 1
    outer = (*(AxisTaps(size, None, None, None) for size in carried), *(axis_taps(t, real) for t in outer_taps))
    rows = math.prod(axis.size for axis in outer)

    segments = min(line.size, ceil_div(max(line.length, line.size) * depth * together, _SEGMENT_ELEMENTS))
    segment = ceil_div(line.size, segments)
    edges = line.starts[[*range(0, line.size, segment), line.size]]
    reads = [line.sources[first:stop] if stop > first else np.zeros(1, np.int64) for first, stop in pairwise(edges)]
    starts, stops = np.array([part.min() for part in reads]), np.array([part.max() + 1 for part in reads])
    widest = max(segment, int((stops - starts).max()))

    most_taps = math.prod(max(t.most, 1) for t in outer_taps)
    pitch = round_up(widest * depth, lanes) + lanes
    regions = Regions()
    regions.reserve(most_taps)
    places = [regions.reserve(together * pitch) for _ in range(4 if depth == 1 else 2)] + [0, 0]
    row_elements = widest * depth * (most_taps + 1)
    task_rows = min(round_up(ceil_div(_TASK_ELEMENTS, row_elements), together), rows)
    plan = Plan(
        len(outer),
        outer,
        axis_taps(line, real),
        depth,
        rows,
        task_rows,
        segment,
        len(reads),
        starts,
        stops,
        pitch,
        *places[:4],
    )
    ints = lanes + len(outer) + most_taps
    return plan, Workload(ceil_div(rows, task_rows) * len(reads), task_rows * row_elements / 2, regions.size, ints)


def resample(steps: Steps, x: View, taps: Sequence[Taps], out: View) -> None:
    if out.is_complex:
        for imaginary in (False, True):
            resample(steps, x.part(imaginary), taps, out.part(imaginary))
        return
    batch, channels = x.shape[:2]
    if channels > 1 and abs(x.strides[1]) < abs(x.strides[-1]):
        plan, load = _plan((batch,), channels, tuple(taps), steps.real)
    else:
        plan, load = _plan((batch, channels), 1, tuple(taps), steps.real)
        x, out = x[:, None], out[:, None]
    steps.launch(_resample, Job(plan, operand(x, steps.real), operand(out, steps.real)), load)
