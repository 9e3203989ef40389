"""The kernels, and their launches."""

import math
from typing import Any

from nbconv.core.activation import IDENTITY
from nbconv.core.program import ConvWeights, Epilogue
from nbconv.core.shapes import ZEROS, ConvGeometry
from nbconv.core.views import View
from nbconv.cpu.conv import packing
from nbconv.cpu.conv.epilogue import Output, add_residual, bias_of, output
from nbconv.cpu.conv.spatial.plan import Box, Plan, Planned, Slide, make_plan
from nbconv.cpu.conv.split import Round, partition_count, rounds
from nbconv.cpu.jit.compiler import Thread, Worker, kernel
from nbconv.cpu.jit.records import Place, Reals, Record, is_set, item_size
from nbconv.cpu.jit.simd import lane_count, load, load_first, store, sum_of_lanes, zeros
from nbconv.cpu.microkernels.activation import activated
from nbconv.cpu.microkernels.dense import panel_of, panel_width
from nbconv.cpu.microkernels.few_filters import MOST_FILTERS, TILE_WIDTHS, dot_tile, filter_tile
from nbconv.cpu.microkernels.sliding import MOST_TAPS, OUTPUTS, row_tile
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.staging.boxes import (
    border_position,
    corner_offset,
    gather,
    list_and_pad,
    scatter,
    shape_number,
    span_start,
)
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, element_strides, operand, place, reals_in
from nbconv.cpu.staging.prefetch import expect, expect_nothing, fetch
from nbconv.cpu.staging.transfer import clear, transfer
from nbconv.cpu.tuning import VECTOR_BYTES

_LINES_PER_TILE = 10 * VECTOR_BYTES // 32  # a tile reads and writes about so many


class Source(Record):
    array: Operand  # its channels are a stride apart along the last axis
    pixel_stride: int


class ForwardJob(Record):
    plan: Plan
    x: Source
    packed: Place
    out: Output


class GradientJob(Record):
    plan: Plan
    x: Source
    dy: Operand
    partials: Place
    partitions: int
    partition_size: int
    round: Round


@kernel
def _gather_rows(plan: Plan, x: Source, box: Box, number: int, thread: Thread) -> None:
    footprint, block, offsets, lanes = box.source, thread.reals, thread.ints, lane_count(thread.reals)
    slots, spare, address = (
        offsets + footprint.pixels,
        offsets + 2 * footprint.pixels,
        address_in(thread, x.array.place),
    )
    count = list_and_pad(x.array, footprint, number, block, offsets)
    for phase in range(plan.phase_count):
        start, row = (
            span_start(box.line, number) * plan.stride - plan.before + plan.phases[phase],
            block + phase * box.stretch,
        )
        first = min(max(-(start // plan.stride), 0), box.stretch)
        stop = max(min(-((start - plan.length) // plan.stride), box.stretch), first)
        for p in range(count):
            clear(row + slots[p], first)
            clear(row + (slots[p] + stop // lanes * lanes), box.stretch - stop // lanes * lanes)
        inside = address + (start + first * plan.stride) * x.pixel_stride
        transfer(IN, x.array, inside, 0, stop - first, row + first, offsets, slots, count, spare)
        if plan.mode == ZEROS:
            continue
        for border in range(box.stretch - (stop - first)):
            i = border if border < first else border + stop - first
            copied = address + border_position(start + i * plan.stride, plan.length, plan.mode) * x.pixel_stride
            transfer(IN, x.array, copied, 0, 1, row + i, offsets, slots, count, spare)


@kernel
def _slide(slide: Slide, weights: Reals, source: Reals, result: Reals, thread: Thread) -> None:
    for tile in range(slide.count):
        fetch(thread, _LINES_PER_TILE)
        start, target = source + slide.sources[tile], result + slide.results[tile]
        sums = row_tile(start, slide.source_step, 0, slide.runs, slide.run_count, weights, panel_width(weights))
        for j in range(OUTPUTS):
            store(target + j * slide.result_step, sums[j])


@Worker
def _forward(job: ForwardJob, thread: Thread, task: int) -> None:
    plan, out, panel = job.plan, job.out, panel_width(thread.reals)
    box = plan.boxes[shape_number(plan.grid, task)]
    first_group, step = span_start(box.groups, task), box.result_filter_step
    _gather_rows(plan, job.x, box, task, thread)
    expect_nothing(thread)
    expect(out.array, box.result, task, span_start(box.line, task), box.line.count, thread.reals, thread)
    if task + 1 < plan.grid.boxes:
        full = plan.boxes[0]
        expect(
            job.x.array, full.source, task + 1, span_start(full.line, task + 1), full.line.count, thread.reals, thread
        )
    block, first = thread.reals + plan.result_at, span_start(box.line, task)
    if box.in_place:
        block = reals_in(thread, out.array.place) + (
            corner_offset(out.array, box.result, task) // item_size(block) + first
        )
    for group in range(box.groups.count):
        source, result = thread.reals + group * box.source_group_step, block + group * plan.filters * step
        for m in range(0, plan.filters, MOST_FILTERS):
            filters = min(MOST_FILTERS, plan.filters - m)
            weights = reals_in(thread, job.packed) + (
                ((first_group + group) * plan.panels + m // panel) * plan.depth * panel + m % panel
            )
            if is_set(box.slide):
                _slide(box.slide[0], weights, source, result, thread)
                continue
            for k in range(0, plan.depth, MOST_TAPS):
                piece, columns, depth = weights + k * panel, box.columns + k, min(MOST_TAPS, plan.depth - k)
                for p in range(0, box.count, TILE_WIDTHS[filters - 1]):
                    fetch(thread, _LINES_PER_TILE)
                    filter_tile(
                        filters,
                        piece,
                        panel,
                        source,
                        box.sources + p,
                        columns,
                        depth,
                        result + m * step,
                        step,
                        box.results + p,
                        k > 0,
                    )
    if is_set(out.residual):
        add_residual(out.add_residual, out.residual[0], box.result, task, first, box.line.count, block, thread)
    if is_set(out.bias) or out.activation != IDENTITY:
        for m in range(box.groups.count * plan.filters):
            bias = bias_of(out, first_group * plan.filters + m, thread)
            for p in range(box.count):
                vector = block + (m * step + box.results[p])
                store(vector, activated(out.activation, out.slope, load(vector) + bias))
    if not box.in_place:
        scatter(out.array, box.result, task, first, box.line.count, block, thread)


@kernel
def _sum_inside(box: Box, dy: Reals, source: Reals) -> Any:
    """One tap's sum, less the spare lanes: their zeros would pass on a neighbouring input's NaN."""
    total, left = zeros(dy), box.line.count
    for p in range(box.count):
        total += load(dy + box.results[p]) * load_first(source + box.sources[p], left)
        left = left - lane_count(dy) if left > lane_count(dy) else box.line.count
    return sum_of_lanes(total)


@kernel
def _add_box_gradient(job: GradientJob, box: Box, first_group: int, partial: Reals, thread: Thread) -> None:
    plan, panel, lanes = job.plan, panel_width(partial), lane_count(partial)
    totals, step = thread.reals + plan.spare_at, box.result_filter_step
    for group in range(box.groups.count):
        source, dy = (
            thread.reals + group * box.source_group_step,
            thread.reals + (plan.result_at + group * plan.filters * step),
        )
        for m in range(0, plan.filters, MOST_FILTERS):
            filters = min(MOST_FILTERS, plan.filters - m)
            weights = partial + (((first_group + group) * plan.panels + m // panel) * plan.depth * panel + m % panel)
            width = TILE_WIDTHS[filters - 1]
            for k in range(0, plan.depth, width):
                dot_tile(
                    filters, dy + m * step, step, box.results, source, box.sources, box.count, box.columns + k, totals
                )
                for j in range(min(width, plan.depth - k)):
                    for i in range(filters):
                        total = sum_of_lanes(load(totals + (j * filters + i) * lanes))
                        if not math.isfinite(total):
                            total = _sum_inside(box, dy + (m + i) * step, source + box.columns[k + j])
                        weights[(k + j) * panel + i] += total


@Worker
def _weight_gradient(job: GradientJob, thread: Thread, task: int) -> None:
    """A task takes one run of groups, through one partition of the other axes' boxes."""
    plan, cut = job.plan, job.plan.boxes[0].groups.cut
    partition, others = task // cut.boxes, plan.grid.boxes // cut.boxes
    partial, group_size = (
        reals_in(thread, job.partials) + partition * job.partition_size,
        plan.panels * plan.depth * panel_width(thread.reals),
    )
    first, stop = others * partition // job.partitions, others * (partition + 1) // job.partitions
    for other in range(first + job.round.start, min(first + job.round.stop, stop)):
        number = (other // cut.period * cut.boxes + task % cut.boxes) * cut.period + other % cut.period
        box = plan.boxes[shape_number(plan.grid, number)]
        first_group = span_start(box.groups, number)
        if other == first:
            clear(partial + first_group * group_size, box.groups.count * group_size)
        _gather_rows(plan, job.x, box, number, thread)
        gather(
            job.dy,
            box.result,
            number,
            span_start(box.line, number),
            box.line.count,
            thread.reals + plan.result_at,
            thread,
        )
        _add_box_gradient(job, box, first_group, partial, thread)


def _planned(steps: Steps, geometry: ConvGeometry, x: View, y: View, may_write: bool) -> tuple[Planned, Source]:
    strides = element_strides(y, steps.real) if may_write and y.strides[-1] == steps.real.itemsize else None
    planned = make_plan(geometry, steps.real, x.has_channels_innermost or y.has_channels_innermost, strides)
    rows = x.transpose(*planned.order)
    return planned, Source(
        array=operand(rows[:, :: geometry.axes[-1].stride], steps.real), pixel_stride=rows.strides[1]
    )


def _in_tap_order(weights: View) -> View:
    return weights.moveaxis(-1, -2) if weights.ndim > 4 else weights


def forward(steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue) -> None:
    """For real arrays, and with no addend."""
    (plan, load, order), source = _planned(steps, geometry, x, out, epilogue.residual is None)
    target = output(out.transpose(*order), epilogue.viewed(lambda view: view.transpose(*order)), steps.real)
    packed = packing.pack(steps, ConvWeights(_in_tap_order(w.weights), w.key))
    steps.launch(_forward, ForwardJob(plan=plan, x=source, packed=place(packed), out=target), load)
    steps.add_to_note({"writing in place": plan.boxes[0].in_place})


def weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
    (plan, load, order), source = _planned(steps, geometry, x, dy, False)
    group_runs = plan.boxes[0].groups.cut.boxes
    partitions = partition_count(geometry, steps.real, load.tasks // group_runs, group_runs)
    partials = steps.temporary((partitions, geometry.groups * plan.panels, plan.depth * panel_of(steps.real)))
    gradients = operand(dy.transpose(*order), steps.real)
    tasks = partitions * group_runs
    whole = load._replace(tasks=tasks, cycles=load.cycles * load.tasks / tasks)
    for boxes, share in rounds(whole, load.tasks // group_runs, partitions):
        job = GradientJob(
            plan=plan,
            x=source,
            dy=gradients,
            partials=place(partials),
            partitions=partitions,
            partition_size=partials.size // partitions,
            round=boxes,
        )
        steps.launch(_weight_gradient, job, share)
    packing.sum_and_unpack(steps, partials, packing.describe(_in_tap_order(out), steps.real))
