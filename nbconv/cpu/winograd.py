"""Winograd convolution and its weight gradient, fused box by box so that transformed data stay in cache."""

import numpy as np

from nbconv.cpu.boxes import gather, shape_number
from nbconv.cpu.compiler import Worker, kernel
from nbconv.cpu.epilogue import Output, finish
from nbconv.cpu.microkernel import multiply, panel_of, panel_width
from nbconv.cpu.operands import Operand
from nbconv.cpu.panels import Weights, describe, move_panel
from nbconv.cpu.records import Ints, Reals, Record
from nbconv.cpu.runtime import Workload, aligned_empty, run
from nbconv.cpu.simd import any_nan, lane_count, load, store, zeros
from nbconv.cpu.split import empty_partials, needs_staging, partition_boxes, task_channels, task_filters, task_partition
from nbconv.cpu.transfer import IN
from nbconv.cpu.winograd_plan import Box, Plan, forward_plan, gradient_plan
from nbconv.cpu.winograd_transforms import (
    POINTS,
    restore_output,
    restore_weight_gradient,
    transform_input,
    transform_output_gradient,
    transform_weights,
)
from nbconv.primitives import DType
from nbconv.shapes import ConvGeometry, Shape

# The way back from transformed sums magnifies their rounding error, so they are not left to grow long.
_BOXES_PER_SUM = 32


class PackJob(Record):
    weights: Weights
    packed: Reals


class ForwardJob(Record):
    plan: Plan
    x: Operand
    packed: Reals
    out: Output
    spoiled: Ints


class GradientJob(Record):
    plan: Plan
    x: Operand
    dy: Operand
    partials: Reals
    spoiled: Ints


@Worker
def _pack(job: PackJob, spare: Reals, ints: Ints, task: int) -> None:
    """One panel, as `[point, channel, *outer tap, filter in panel]`."""
    lanes, panel, depth = lane_count(spare), panel_width(spare), job.weights.depth // 9
    plain, packed = spare + POINTS * lanes, job.packed + task * POINTS * depth * panel
    move_panel(IN, job.weights, task, plain, ints + 1)
    for k in range(depth):
        for m in range(0, panel, lanes):
            transform_weights(
                plain + (9 * k * panel + m), 3 * panel, panel, packed + (k * panel + m), depth * panel, spare
            )


@kernel
def _stage_inputs(
    plan: Plan, x: Operand, box: Box, number: int, first: int, channels: int, spare: Reals, lists: Ints
) -> None:
    block, tiles = spare + plan.block_at, box.source_tiles
    gather(x, box.source, number, first, channels, block, lists)
    for tile in range(tiles.count):
        source, target = block + tiles.corners[tile], spare + (plan.inputs_at + tile * plan.input_pitch)
        for c in range(0, channels, lane_count(spare)):
            transform_input(source + c, tiles.row_step, tiles.column_step, target + c, plan.input_point_step, spare)


@Worker
def _forward(job: ForwardJob, spare: Reals, ints: Ints, task: int) -> None:
    plan, split, panel, lists = job.plan, job.plan.split, panel_width(spare), ints + 1
    number, group = task_partition(split, task)
    first_filter, filters = task_filters(split, task)
    box = plan.boxes[shape_number(split.grid, number)]
    result, inputs, products = spare + plan.block_at, spare + plan.inputs_at, spare + plan.products_at
    tiles, depth = box.result_tiles, split.channels * plan.outer_taps

    if needs_staging(split, task, ints):
        _stage_inputs(plan, job.x, box, number, group * split.channels, split.channels, spare, lists)
    check = zeros(spare)
    for m in range(0, filters, panel):
        weights = job.packed + (group * split.panels * panel + first_filter + m) * POINTS * depth
        for point in range(POINTS):
            multiply(
                inputs + point * plan.input_point_step,
                box.rows,
                tiles.count,
                box.columns,
                depth,
                weights + point * depth * panel,
                panel,
                products + point * plan.product_point_step,
                panel,
                False,
            )
        for tile in range(tiles.count):
            target, source = result + (tiles.corners[tile] + m), products + tile * panel
            for j in range(0, min(panel, filters - m), lane_count(spare)):
                check += restore_output(
                    target + j, tiles.row_step, tiles.column_step, source + j, plan.product_point_step, spare
                )
    if any_nan(check):
        job.spoiled[task] = 1
    else:
        finish(job.out, box.result, number, group * split.filters + first_filter, filters, result, lists)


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
def _weight_gradient(job: GradientJob, spare: Reals, ints: Ints, task: int) -> None:
    plan, split, panel, lists = job.plan, job.plan.split, panel_width(spare), ints + 1
    partition, group = task_partition(split, task)
    first_channel, channels = task_channels(split, task)
    first_filter, filters = task_filters(split, task)
    first_box, last_box = partition_boxes(split, partition)
    dy, inputs, products = spare + plan.block_at, spare + plan.inputs_at, spare + plan.products_at
    rows, depth = channels * plan.outer_taps, split.channels * plan.outer_taps * 9
    point_step = (rows | 1) * panel
    partial = job.partials + ((partition * split.groups + group) * split.panels * panel + first_filter) * depth
    partial += first_channel * plan.outer_taps * 9 * panel

    for number in range(first_box, last_box):
        box = plan.boxes[shape_number(split.grid, number)]
        tiles, summed = box.result_tiles, (number - first_box) % _BOXES_PER_SUM
        _stage_inputs(plan, job.x, box, number, group * split.channels + first_channel, channels, spare, lists)
        gather(job.dy, box.result, number, group * split.filters + first_filter, filters, dy, lists)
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
                    panel,
                    sums + point * point_step,
                    panel,
                    summed > 0,
                )
            if summed == _BOXES_PER_SUM - 1 or number == last_box - 1:
                add = number - first_box >= _BOXES_PER_SUM
                job.spoiled[task] |= _add_restored(sums, point_step, rows, width, partial + m * depth, add, spare)


def pack(grouped: np.ndarray, real: DType) -> np.ndarray:
    weights, panel = describe(grouped, real), panel_of(real)
    packed = aligned_empty((len(grouped) * weights.panels, POINTS * weights.depth // 9 * panel), real)
    load = Workload(len(packed), packed.shape[1], (POINTS + weights.depth) * panel, weights.depth, real)
    run(_pack, PackJob(weights, packed), load)
    return packed


def forward(geometry: ConvGeometry, x: Operand, packed: np.ndarray, out: Output) -> tuple[Shape, np.ndarray]:
    """Returns the boxes' extents, and a flag for each task that stored nothing because it was not finite."""
    plan, load, extents = forward_plan(geometry, packed.dtype)
    spoiled = np.zeros(load.tasks, np.int64)
    run(_forward, ForwardJob(plan, x, packed, out, spoiled), load)
    return extents, spoiled


def weight_gradient(geometry: ConvGeometry, x: Operand, dy: Operand, real: DType) -> np.ndarray | None:
    """Partial sums, as `panels.sum_and_unpack` takes them; None if they are not all finite."""
    plan, load, _ = gradient_plan(geometry, real)
    partials, spoiled = empty_partials(geometry, plan.split, real), np.zeros(load.tasks, np.int64)
    run(_weight_gradient, GradientJob(plan, x, dy, partials, spoiled), load)
    return None if np.count_nonzero(spoiled) else partials
