"""Direct convolution and its weight gradient: gather a box, and multiply through offset tables."""

import math
from functools import lru_cache

import numpy as np

from nbconv.cpu.boxes import (
    Footprint,
    Tiling,
    box_axes,
    choose_extents,
    gather,
    outer_sum,
    reach,
    reach_length,
    shape_number,
)
from nbconv.cpu.compiler import Worker
from nbconv.cpu.epilogue import ADDEND_TAPS, Output, finish
from nbconv.cpu.microkernel import lanes_of, multiply, multiply_cycles, panel_width
from nbconv.cpu.operands import Operand
from nbconv.cpu.records import Ints, Reals, Record, is_set
from nbconv.cpu.runtime import Regions, Workload, run
from nbconv.cpu.split import (
    WANTED_TASKS,
    Split,
    block_pitch,
    empty_partials,
    even_chunk,
    filter_chunk,
    make_split,
    needs_staging,
    partition_boxes,
    partition_count,
    task_channels,
    task_filters,
    task_partition,
)
from nbconv.primitives import DType
from nbconv.shapes import ConvGeometry, Shape, ceil_div

_BLOCK_BYTES = 256 << 10  # a box's input and output, to stay in the L2 cache
_LEAST_PIXELS = 96  # or the weights are read too often
_MOST_PIXELS = 1024
_GRADIENT_CHANNELS = 128
_PARTITION_PIXELS = 1024


class Box(Record):
    source: Footprint
    result: Footprint
    rows: Ints  # where each output's window starts in the source block
    columns: Ints  # where each channel and tap lies within a window


class Plan(Record):
    split: Split
    boxes: tuple[Box, ...]
    taps: int
    result_at: int


class ForwardJob(Record):
    plan: Plan
    x: Operand
    packed: Reals
    out: Output
    only: Ints  # if set, which tasks to do


class GradientJob(Record):
    plan: Plan
    x: Operand
    dy: Operand
    partials: Reals


@Worker
def _forward(job: ForwardJob, source: Reals, ints: Ints, task: int) -> None:
    if is_set(job.only) and not job.only[task]:
        return
    plan, split, panel, lists = job.plan, job.plan.split, panel_width(source), ints + 1
    number, group = task_partition(split, task)
    first_filter, filters = task_filters(split, task)
    box = plan.boxes[shape_number(split.grid, number)]
    result, depth = source + plan.result_at, split.channels * plan.taps

    if needs_staging(split, task, ints):
        gather(job.x, box.source, number, group * split.channels, split.channels, source, lists)
    for m in range(0, filters, panel):
        weights = job.packed + (group * split.panels * panel + first_filter + m) * depth
        multiply(
            source, box.rows, box.result.pixels, box.columns, depth, weights, panel, result + m, box.result.pitch, False
        )
    finish(job.out, box.result, number, group * split.filters + first_filter, filters, result, lists)


@Worker
def _weight_gradient(job: GradientJob, source: Reals, ints: Ints, task: int) -> None:
    plan, split, panel, lists = job.plan, job.plan.split, panel_width(source), ints + 1
    partition, group = task_partition(split, task)
    first_channel, channels = task_channels(split, task)
    first_filter, filters = task_filters(split, task)
    first_box, last_box = partition_boxes(split, partition)
    dy, depth = source + plan.result_at, split.channels * plan.taps
    partial = job.partials + ((partition * split.groups + group) * split.panels * panel + first_filter) * depth
    partial += first_channel * plan.taps * panel

    for number in range(first_box, last_box):
        box = plan.boxes[shape_number(split.grid, number)]
        gather(job.x, box.source, number, group * split.channels + first_channel, channels, source, lists)
        gather(job.dy, box.result, number, group * split.filters + first_filter, filters, dy, lists)
        for m in range(0, filters, panel):
            multiply(
                source,
                box.columns,
                channels * plan.taps,
                box.rows,
                box.result.pixels,
                dy + m,
                box.result.pitch,
                partial + m * depth,
                panel,
                number > first_box,
            )


def _tiling(geometry: ConvGeometry, real: DType, channels: int, filters: int) -> Tiling:
    axes = box_axes(geometry)
    all_pixels = math.prod(axis.size for axis in axes)
    for_balance = all_pixels * geometry.groups * ceil_div(geometry.filters, filters) // WANTED_TASKS
    most_pixels = min(_MOST_PIXELS, max(2 * _LEAST_PIXELS, for_balance))

    def fits(extents: Shape) -> bool:
        pixels = math.prod(extents)
        inputs = math.prod(reach_length(axis, extent) for axis, extent in zip(axes, extents, strict=True))
        size = (inputs * block_pitch(channels, real) + pixels * filters) * real.itemsize
        return pixels <= most_pixels and size <= _BLOCK_BYTES * (16 if pixels < 2 * _LEAST_PIXELS else 1)

    return Tiling(axes, choose_extents(axes, [1] * len(axes), fits))


def _plan(geometry: ConvGeometry, real: DType, tiling: Tiling, split: Split) -> tuple[Plan, Workload]:
    def box(shape: Shape) -> Box:
        reaches = [reach(axis, extent) for axis, extent in zip(tiling.axes, shape, strict=True)]
        source = tiling.input_footprint(reaches, block_pitch(split.channel_chunk, real))
        along = list(zip(tiling.axes, shape, reaches, source.steps, strict=True))
        rows = outer_sum(np.arange(extent) * part.output_step * step for _, extent, part, step in along)
        taps = outer_sum(np.arange(axis.kernel) * part.tap_step * step for axis, _, part, step in along)
        result = tiling.output_footprint(shape, block_pitch(split.filter_chunk, real))
        return Box(source, result, rows, outer_sum([np.arange(split.channel_chunk), taps]))

    boxes = tuple(map(box, tiling.shapes))
    source, result = boxes[0].source, boxes[0].result
    regions = Regions()
    regions.reserve(source.pixels * source.pitch)
    plan = Plan(split, boxes, geometry.taps, regions.reserve(result.pixels * result.pitch + ADDEND_TAPS))
    box_cycles = result.pixels * pixel_cycles(split.channel_chunk * geometry.taps, split.filter_chunk, real)
    ints = max(source.list_space, result.list_space, ADDEND_TAPS)
    return plan, Workload(split.tasks, box_cycles * split.grid.boxes / split.partitions, regions.size, ints, real)


def pixel_cycles(depth: int, filters: int, real: DType) -> float:
    return multiply_cycles(depth, filters, real) + 10


@lru_cache(maxsize=256)
def _forward_plan(geometry: ConvGeometry, real: DType, extents: Shape | None) -> tuple[Plan, Workload]:
    filters = filter_chunk(geometry, real)
    tiling = Tiling(box_axes(geometry), extents) if extents else _tiling(geometry, real, geometry.channels, filters)
    split = make_split(geometry, real, tiling.grid, geometry.channels, filters, tiling.grid.boxes)
    return _plan(geometry, real, tiling, split)


@lru_cache(maxsize=256)
def _gradient_plan(geometry: ConvGeometry, real: DType) -> tuple[Plan, Workload]:
    channels = even_chunk(geometry.channels, _GRADIENT_CHANNELS, lanes_of(real))
    filters = filter_chunk(geometry, real, _GRADIENT_CHANNELS)
    tiling = _tiling(geometry, real, channels, filters)
    partitions = partition_count(geometry, real, tiling.grid.boxes, _PARTITION_PIXELS)
    return _plan(geometry, real, tiling, make_split(geometry, real, tiling.grid, channels, filters, partitions))


def forward(
    geometry: ConvGeometry,
    x: Operand,
    packed: np.ndarray,
    out: Output,
    extents: Shape | None = None,
    only: np.ndarray | None = None,
) -> None:
    """With `extents` and `only`, do just the flagged tasks of another algorithm's boxes."""
    plan, load = _forward_plan(geometry, packed.dtype, extents)
    run(_forward, ForwardJob(plan, x, packed, out, only), load)


def weight_gradient(geometry: ConvGeometry, x: Operand, dy: Operand, real: DType) -> np.ndarray:
    """Partial sums, as `panels.sum_and_unpack` takes them."""
    plan, load = _gradient_plan(geometry, real)
    partials = empty_partials(geometry, plan.split, real)
    run(_weight_gradient, GradientJob(plan, x, dy, partials), load)
    return partials
