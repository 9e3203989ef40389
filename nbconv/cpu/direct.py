"""Direct convolution and its weight gradient: gather a box, and multiply through offset tables."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbconv.backend import Epilogue, Filter
from nbconv.cpu import narrow, panels
from nbconv.cpu.boxes import (
    Footprint,
    Tiling,
    box_axes,
    choose_extents,
    copy_cycles,
    gather,
    inputs_per_output,
    make_footprint,
    outer_sum,
    reach,
    reach_length,
    shape_number,
    whole_span,
    widened,
)
from nbconv.cpu.compiler import Thread, Worker
from nbconv.cpu.epilogue import SPARE, Output, finish, output
from nbconv.cpu.microkernel import WEIGHT_ROWS, block_pitch, lanes_of, multiply, multiply_cycles, panel_of, panel_width
from nbconv.cpu.narrow import Terms, multiply_narrow
from nbconv.cpu.operands import Operand, Place, ints_in, operand, place, reals_in
from nbconv.cpu.records import Ints, Record, is_set
from nbconv.cpu.runtime import Regions, Workload
from nbconv.cpu.split import (
    WANTED_TASKS,
    Round,
    Split,
    even_chunk,
    expect_forward,
    expect_gradient,
    filter_chunk,
    forward_split,
    gradient_split,
    needs_staging,
    partial_sums,
    partition_boxes,
    rounds,
    task_channels,
    task_filters,
    task_partition,
)
from nbconv.cpu.steps import Steps
from nbconv.cpu.thin_tiles import TILE_WIDTHS
from nbconv.shapes import ConvGeometry, Shape, ceil_div
from nbconv.views import DType, View

_BLOCK_BYTES = 256 << 10  # a box's input and output, to stay in the L2 cache
_LEAST_PIXELS = 96  # or the weights are read too often
_MOST_PIXELS = 1024
_GRADIENT_CHANNELS = 128
_SHALLOW = 128
_MOST_SHALLOW_FILTERS = 256


class Interleaving(NamedTuple):
    """Several filters whose results alternate along the last axis, which has `length` elements in all.

    Each uses its own `taps` of the last axis' window. The output may have more axes before its batch,
    of sizes `sets`: then there is such a set of filters for each place along them.
    """

    length: int
    taps: tuple[range, ...]
    sets: Shape = ()


class Box(Record):
    source: Footprint
    result: Footprint
    rows: Ints  # where each output's window starts in the source block
    columns: Ints  # where each channel and tap lies within a window, for one part after another
    terms: tuple[Terms, ...]  # the same for each part, if the product is narrow


class Plan(Record):
    split: Split
    boxes: tuple[Box, ...]
    parts: int  # interleaved filters
    taps: Ints  # of each
    sets: int
    result_at: int


class ForwardJob(Record):
    plan: Plan
    x: Operand
    packed: tuple[Place, ...]
    out: Output
    only: tuple[Place, ...]  # if there is one, a flag for each task that is to be done


class GradientJob(Record):
    plan: Plan
    x: Operand
    dy: Operand
    partials: Place
    round: Round


@Worker
def _forward(job: ForwardJob, thread: Thread, task: int) -> None:
    if is_set(job.only) and not ints_in(thread, job.only[0])[task]:
        return
    plan, split, source, panel = job.plan, job.plan.split, thread.reals, panel_width(thread.reals)
    number, group = task_partition(split, task)
    first_filter, filters = task_filters(split, task)
    box = plan.boxes[shape_number(split.grid, number)]
    result, pitch, pixels = source + plan.result_at, box.result.pitch, box.result.pixels // (plan.sets * plan.parts)

    if needs_staging(split, task, thread):
        gather(job.x, box.source, number, group * split.channels, split.channels, source, thread)
    expect_forward(split, task, job.x, plan.boxes[0].source, job.out.array, box.result, thread)
    for filter_set in range(plan.sets):
        columns = box.columns
        for part in range(plan.parts):
            depth, packed = split.channels * plan.taps[part], job.packed[filter_set * plan.parts + part]
            target, step = result + (filter_set * pixels * plan.parts + part) * pitch, plan.parts * pitch
            if is_set(box.terms):
                weights = reals_in(thread, packed) + group * box.terms[part].group_step
                multiply_narrow(source, box.rows, pixels, box.terms[part], weights, filters, target, step, thread)
                continue
            weights = reals_in(thread, packed) + (group * split.panels * panel + first_filter) * depth
            for m in range(0, filters, panel):
                right = weights + m * depth
                multiply(source, box.rows, pixels, columns, depth, right, target + m, step, False, thread.ahead)
            columns += depth
    finish(job.out, box.result, number, group * split.filters + first_filter, filters, result, thread)


@Worker
def _weight_gradient(job: GradientJob, thread: Thread, task: int) -> None:
    plan, split, source, panel = job.plan, job.plan.split, thread.reals, panel_width(thread.reals)
    partition, group = task_partition(split, task)
    first_channel, channels = task_channels(split, task)
    first_filter, filters = task_filters(split, task)
    first_box, last_box = partition_boxes(split, partition)
    dy, taps, depth = source + plan.result_at, plan.taps[0], split.channels * plan.taps[0]
    partial = (
        reals_in(thread, job.partials)
        + ((partition * split.groups + group) * split.panels * panel + first_filter) * depth
    )
    partial += first_channel * taps * panel

    for number in range(first_box + job.round.start, min(first_box + job.round.stop, last_box)):
        box = plan.boxes[shape_number(split.grid, number)]
        gather(job.x, box.source, number, group * split.channels + first_channel, channels, source, thread)
        first, pixels = plan.boxes[0], box.result.pixels
        expect_gradient(split, task, number + 1, job.x, first.source, job.dy, first.result, thread)
        for m in range(0, filters, panel):
            gather(
                job.dy,
                box.result,
                number,
                group * split.filters + first_filter + m,
                min(panel, filters - m),
                dy,
                thread,
            )
            sums, add = partial + m * depth, number > first_box
            multiply(source, box.columns, channels * taps, box.rows, pixels, dy, sums, panel, add, thread.ahead)


def _source_pitch(channels: int, real: DType) -> int:
    """The microkernel reads inputs one by one, so a few channels can lie close."""
    return channels if channels < lanes_of(real) else block_pitch(channels, real)


def _tiling(geometry: ConvGeometry, real: DType, channels: int, filters: int) -> Tiling:
    axes = box_axes(geometry)
    all_pixels = math.prod(axis.size for axis in axes)
    for_balance = all_pixels * geometry.groups * ceil_div(geometry.filters, filters) // WANTED_TASKS
    most_pixels = min(_MOST_PIXELS, max(2 * _LEAST_PIXELS, for_balance))

    def fits(extents: Shape) -> bool:
        pixels = math.prod(extents)
        inputs = math.prod(reach_length(axis, extent) for axis, extent in zip(axes, extents, strict=True))
        size = (inputs * _source_pitch(channels, real) + pixels * filters) * real.itemsize
        return pixels <= most_pixels and size <= _BLOCK_BYTES * (16 if pixels < 2 * _LEAST_PIXELS else 1)

    return Tiling(axes, choose_extents(axes, [1] * len(axes), fits))


def _plan(
    geometry: ConvGeometry,
    real: DType,
    tiling: Tiling,
    split: Split,
    pitch: int,
    is_narrow: bool = False,
    interleaving: Interleaving | None = None,
) -> tuple[Plan, Workload]:
    line = geometry.axes[-1]
    length, line_taps, sets = interleaving or Interleaving(line.size, (range(line.kernel),))

    def box(shape: Shape) -> Box:
        reaches = [reach(axis, extent) for axis, extent in zip(tiling.axes, shape, strict=True)]
        source = tiling.input_footprint(reaches, _source_pitch(split.channel_chunk, real))
        along = list(zip(tiling.axes, shape, reaches, source.steps, strict=True))
        rows = outer_sum(np.arange(extent) * part.output_step * step for _, extent, part, step in along)
        *outer_taps, taps = (np.arange(axis.kernel) * part.tap_step * step for axis, _, part, step in along)
        windows = [outer_sum([*outer_taps, taps[used]]) for used in line_taps]
        columns = np.concatenate([outer_sum([np.arange(split.channel_chunk), window]) for window in windows])
        terms = tuple(narrow.list_terms(split.channels, window, split.filters, real) for window in windows if is_narrow)
        batch, *spans, last = tiling.output_footprint(shape, 1).spans
        spans = [*map(whole_span, sets), batch, *spans]
        result = make_footprint([*spans, widened(last, len(line_taps), length)], pitch)
        return Box(source, result, np.pad(rows, (0, max(TILE_WIDTHS))) if is_narrow else rows, columns, terms)

    boxes = tuple(map(box, tiling.shapes))
    source, result = boxes[0].source, boxes[0].result
    regions = Regions()
    regions.reserve(source.pixels * source.pitch + lanes_of(real))
    taps = tuple(geometry.taps // line.kernel * len(used) for used in line_taps)
    plan = Plan(split, boxes, len(taps), taps, math.prod(sets), regions.reserve(result.pixels * result.pitch + SPARE))
    chunk = geometry._replace(channels=split.channel_chunk, filters=min(split.filter_chunk, split.filters))
    box_cycles = result.pixels * _pixel_cycles(chunk, real, is_narrow, len(taps))
    ints = max(source.list_space, result.list_space, SPARE)
    return plan, Workload(split.tasks, box_cycles * split.grid.boxes / split.partitions, regions.size, ints)


def _pixel_cycles(geometry: ConvGeometry, real: DType, is_narrow: bool, parts: int = 1) -> float:
    _, _, channels, filters, axes = geometry
    copying = inputs_per_output(axes) * copy_cycles(channels, real) / parts + copy_cycles(filters, real)
    if is_narrow:
        return copying + narrow.cycles(channels, geometry.taps, filters, real)
    return copying + multiply_cycles(channels * geometry.taps, filters, real)


@lru_cache(maxsize=256)
def _forward_plan(
    geometry: ConvGeometry,
    real: DType,
    extents: Shape | None,
    is_narrow: bool,
    interleaving: Interleaving | None = None,
) -> tuple[Plan, Workload]:
    """Given another algorithm's `extents`, the tasks are the same as its own."""
    # Shallow sums are quickly made, so their time goes to the stores, which are faster for whole pixels.
    is_shallow = geometry.channels * geometry.taps <= _SHALLOW and not (extents or interleaving)
    chunk = filter_chunk(geometry, real, _MOST_SHALLOW_FILTERS) if is_shallow else filter_chunk(geometry, real)
    filters = chunk * (len(interleaving.taps) * math.prod(interleaving.sets) if interleaving else 1)
    tiling = Tiling(box_axes(geometry), extents) if extents else _tiling(geometry, real, geometry.channels, filters)
    split = forward_split(geometry, real, tiling.grid, chunk)
    pitch = block_pitch(split.filters if is_narrow else split.filter_chunk, real)
    return _plan(geometry, real, tiling, split, pitch, is_narrow, interleaving)


@lru_cache(maxsize=256)
def _gradient_plan(geometry: ConvGeometry, real: DType) -> tuple[Plan, Workload]:
    channels = even_chunk(geometry.channels, _GRADIENT_CHANNELS * (2 if geometry.taps == 1 else 1), lanes_of(real))
    filters = filter_chunk(geometry, real, _GRADIENT_CHANNELS)
    tiling = _tiling(geometry, real, channels, filters)
    return _plan(
        geometry,
        real,
        tiling,
        gradient_split(geometry, real, tiling.grid, channels, filters, geometry.taps),
        panel_of(real),
    )


def cycles(geometry: ConvGeometry, real: DType, is_narrow: bool, parts: int) -> float:
    """The estimated time of one group, for one of so many interleaved `parts`."""
    pixels = geometry.batch * math.prod(axis.size for axis in geometry.axes)
    weights = WEIGHT_ROWS * multiply_cycles(geometry.channels * geometry.taps, geometry.filters, real)
    return pixels * _pixel_cycles(geometry, real, is_narrow, parts) + weights


def _packed(steps: Steps, w: Filter, is_narrow: bool) -> Place:
    return place(panels.pack(steps, narrow.swapped(w) if is_narrow else w))


def forward(
    steps: Steps,
    geometry: ConvGeometry,
    x: View,
    w: Filter,
    out: View,
    epilogue: Epilogue,
    redo: tuple[Shape, View] | None = None,
    is_narrow: bool = False,
) -> None:
    """`redo` is the extents of another algorithm's boxes, and flags for those of its tasks that are to be done."""
    plan, load = _forward_plan(geometry, steps.real, redo[0] if redo else None, is_narrow)
    packed, only = (_packed(steps, w, is_narrow),), (place(redo[1]),) if redo else ()
    steps.launch(
        _forward, ForwardJob(plan, operand(x, steps.real), packed, output(out, epilogue, steps.real), only), load
    )


def interleaved(
    steps: Steps,
    geometry: ConvGeometry,
    x: View,
    filters: Sequence[Filter],
    out: View,
    epilogue: Epilogue,
    interleaving: Interleaving,
    is_narrow: bool,
) -> None:
    """The input is gathered once for all filters, and the result is stored in whole rows."""
    plan, load = _forward_plan(geometry, steps.real, None, is_narrow, interleaving)
    packed = tuple(_packed(steps, w, is_narrow) for w in filters)
    steps.launch(
        _forward, ForwardJob(plan, operand(x, steps.real), packed, output(out, epilogue, steps.real), ()), load
    )


def weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
    plan, load = _gradient_plan(geometry, steps.real)
    partials = partial_sums(steps, plan.split, geometry.channels * geometry.taps)
    operands = operand(x, steps.real), operand(dy, steps.real), place(partials)
    for boxes, share in rounds(load, plan.split.grid.boxes, plan.split.partitions):
        steps.launch(_weight_gradient, GradientJob(plan, *operands, boxes), share)
    panels.sum_and_unpack(steps, partials, panels.describe(out, steps.real))
