"""Winograd convolution and its weight gradient, fused box by box so that transformed data stay in cache."""

import numpy as np

from nbconv.backend import Epilogue, Filter
from nbconv.cpu import direct
from nbconv.cpu.boxes import gather, shape_number
from nbconv.cpu.compiler import Thread, Worker, kernel
from nbconv.cpu.convert import IN
from nbconv.cpu.epilogue import Output, finish, output
from nbconv.cpu.microkernel import multiply, panel_of, panel_width
from nbconv.cpu.operands import Operand, Place, ints_in, operand, place, reals_in
from nbconv.cpu.panels import Weights, describe, move_panel, sum_and_unpack
from nbconv.cpu.records import Reals, Record
from nbconv.cpu.runtime import Workload, raise_alarm
from nbconv.cpu.simd import any_nan, lane_count, load, store, zeros
from nbconv.cpu.split import (
    Round,
    expect_forward,
    expect_gradient,
    needs_staging,
    partial_sums,
    partition_boxes,
    rounds,
    task_channels,
    task_filters,
    task_partition,
)
from nbconv.cpu.steps import Steps
from nbconv.cpu.winograd_plan import Box, Plan, forward_plan, gradient_plan
from nbconv.cpu.winograd_transforms import (
    POINTS,
    restore_output,
    restore_weight_gradient,
    transform_input,
    transform_output_gradient,
    transform_weights,
)
from nbconv.shapes import ConvGeometry
from nbconv.views import View

# The way back from transformed sums magnifies their rounding error, so they are not left to grow long.
_BOXES_PER_SUM = 32


class PackJob(Record):
    weights: Weights
    packed: Place


class ForwardJob(Record):
    plan: Plan
    x: Operand
    packed: Place
    out: Output
    spoiled: Place  # a flag for each task


class GradientJob(Record):
    plan: Plan
    x: Operand
    dy: Operand
    partials: Place
    round: Round


@Worker
def _pack(job: PackJob, thread: Thread, task: int) -> None:
    """One panel, as `[point, channel, *outer tap, filter in panel]`."""
    spare = thread.reals
    lanes, panel, depth = lane_count(spare), panel_width(spare), job.weights.depth // 9
    plain, packed = spare + POINTS * lanes, reals_in(thread, job.packed) + task * POINTS * depth * panel
    move_panel(IN, job.weights, task, plain, thread)
    for k in range(depth):
        for m in range(0, panel, lanes):
            transform_weights(
                plain + (9 * k * panel + m), 3 * panel, panel, packed + (k * panel + m), depth * panel, spare
            )


@kernel
def _stage_inputs(plan: Plan, x: Operand, box: Box, number: int, first: int, channels: int, thread: Thread) -> None:
    spare = thread.reals
    block, tiles = spare + plan.block_at, box.source_tiles
    gather(x, box.source, number, first, channels, block, thread)
    for tile in range(tiles.count):
        source, target = block + tiles.corners[tile], spare + (plan.inputs_at + tile * plan.input_pitch)
        for c in range(0, channels, lane_count(spare)):
            transform_input(source + c, tiles.row_step, tiles.column_step, target + c, plan.input_point_step, spare)


@Worker
def _forward(job: ForwardJob, thread: Thread, task: int) -> None:
    plan, split, spare, panel = job.plan, job.plan.split, thread.reals, panel_width(thread.reals)
    number, group = task_partition(split, task)
    first_filter, filters = task_filters(split, task)
    box = plan.boxes[shape_number(split.grid, number)]
    result, inputs, products = spare + plan.block_at, spare + plan.inputs_at, spare + plan.products_at
    tiles, depth = box.result_tiles, split.channels * plan.outer_taps

    if needs_staging(split, task, thread):
        _stage_inputs(plan, job.x, box, number, group * split.channels, split.channels, thread)
    if plan.outer_taps == 1:  # Boxes of more axes are too large for the cache as it is.
        expect_forward(split, task, job.x, plan.boxes[0].source, job.out.array, box.result, thread)
    check = zeros(spare)
    for m in range(0, filters, panel):
        weights = reals_in(thread, job.packed) + (group * split.panels * panel + first_filter + m) * POINTS * depth
        for point in range(POINTS):
            multiply(
                inputs + point * plan.input_point_step,
                box.rows,
                tiles.count,
                box.columns,
                depth,
                weights + point * depth * panel,
                products + point * plan.product_point_step,
                panel,
                False,
                thread.ahead,
            )
        for tile in range(tiles.count):
            target, source = result + (tiles.corners[tile] + m), products + tile * panel
            for j in range(0, min(panel, filters - m), lane_count(spare)):
                check += restore_output(
                    target + j, tiles.row_step, tiles.column_step, source + j, plan.product_point_step, spare
                )
    ints_in(thread, job.spoiled)[task] = any_nan(check)
    if any_nan(check):
        raise_alarm(thread)
    else:
        finish(job.out, box.result, number, group * split.filters + first_filter, filters, result, thread)


@kernel
def _add_restored(sums: Reals, point_step: int, rows: int, width: int, partial: Reals, add: bool, spare: Reals) -> bool:
    """Turn one panel's transformed sums into 3x3 gradients. Returns whether any is not finite."""
    lanes, panel = lane_count(spare), panel_width(spare)
    restored, check = spare + (POINTS - 9) * lanes, zeros(spare)
    for row in range(rows):
        for j in range(0, width, lanes):
            restore_weight_gradient(restored, 3 * lanes, lanes, sums + (row * panel + j), point_step, spare)
            for tap in range(9):
                value, target = load(restored + tap * lanes), partial + ((9 * row + tap) * panel + j)
                check += value - value
                store(target, value + load(target) if add else value)
    return bool(any_nan(check))


@Worker
def _weight_gradient(job: GradientJob, thread: Thread, task: int) -> None:
    plan, split, spare, panel = job.plan, job.plan.split, thread.reals, panel_width(thread.reals)
    partition, group = task_partition(split, task)
    first_channel, channels = task_channels(split, task)
    first_filter, filters = task_filters(split, task)
    first_box, last_box = partition_boxes(split, partition)
    dy, inputs, products = spare + plan.block_at, spare + plan.inputs_at, spare + plan.products_at
    rows, depth = channels * plan.outer_taps, split.channels * plan.outer_taps * 9
    point_step = (rows | 1) * panel
    partial = (
        reals_in(thread, job.partials)
        + ((partition * split.groups + group) * split.panels * panel + first_filter) * depth
    )
    partial += first_channel * plan.outer_taps * 9 * panel

    for number in range(first_box + job.round.start, min(first_box + job.round.stop, last_box)):
        box = plan.boxes[shape_number(split.grid, number)]
        tiles, summed = box.result_tiles, (number - first_box) % _BOXES_PER_SUM
        _stage_inputs(plan, job.x, box, number, group * split.channels + first_channel, channels, thread)
        gather(job.dy, box.result, number, group * split.filters + first_filter, filters, dy, thread)
        first = plan.boxes[0]
        expect_gradient(split, task, number + 1, job.x, first.source, job.dy, first.result, thread)
        for m in range(0, filters, panel):
            width = min(panel, filters - m)
            # After a lone box nothing is carried over, so all panels can share one place in the cache.
            sums = spare + plan.sums_at + (m // panel * POINTS * point_step if last_box - first_box > 1 else 0)
            for tile in range(tiles.count):
                source, target = dy + (tiles.corners[tile] + m), products + tile * panel
                for j in range(0, width, lane_count(spare)):
                    transform_output_gradient(
                        source + j, tiles.row_step, tiles.column_step, target + j, plan.product_point_step, spare
                    )
            for point in range(POINTS):
                multiply(
                    inputs + point * plan.input_point_step,
                    box.columns,
                    rows,
                    box.rows,
                    tiles.count,
                    products + point * plan.product_point_step,
                    sums + point * point_step,
                    panel,
                    summed > 0,
                    thread.ahead,
                )
            if summed == _BOXES_PER_SUM - 1 or number == last_box - 1:
                add = number - first_box >= _BOXES_PER_SUM
                if _add_restored(sums, point_step, rows, width, partial + m * depth, add, spare):
                    raise_alarm(thread)


def _packed(steps: Steps, w: Filter) -> View:
    weights, panel = describe(w.weights, steps.real), panel_of(steps.real)
    count, size = w.weights.shape[0] * weights.panels, POINTS * weights.depth // 9 * panel

    def fill(packed: View) -> None:
        load = Workload(count, size, (POINTS + weights.depth) * panel, weights.depth)
        steps.launch(_pack, PackJob(weights, place(packed)), load)

    return steps.computed_once(w.key and (w.key, "winograd"), (count, size), fill)


def forward(steps: Steps, geometry: ConvGeometry, x: View, w: Filter, out: View, epilogue: Epilogue) -> None:
    plan, load, extents = forward_plan(geometry, steps.real)
    packed, spoiled = _packed(steps, w), steps.temporary((load.tasks,), dtype=np.dtype(np.int64))
    target = output(out, epilogue, steps.real)
    steps.launch(_forward, ForwardJob(plan, operand(x, steps.real), place(packed), target, place(spoiled)), load)
    # The transforms spread a NaN or inf over its tile; done again directly, it stays in its windows.
    steps.on_alarm(lambda redo: direct.forward(redo, geometry, x, w, out, epilogue, (extents, spoiled)))


def weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
    plan, load, _ = gradient_plan(geometry, steps.real)
    partials = partial_sums(steps, geometry, plan.split)
    operands = operand(x, steps.real), operand(dy, steps.real), place(partials)
    for boxes, share in rounds(load, plan.split.grid.boxes, plan.split.partitions, _BOXES_PER_SUM):
        steps.launch(_weight_gradient, GradientJob(plan, *operands, boxes), share)
    sum_and_unpack(steps, partials, out)
    steps.on_alarm(lambda redo: direct.weight_gradient(redo, geometry, x, dy, out))
