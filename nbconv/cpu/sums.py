"""The sum of each channel: the gradient of a bias."""

import math
from functools import lru_cache

import numpy as np

from nbconv.cpu.boxes import Footprint, Grid, Tiling, choose_extents, gather, shape_number
from nbconv.cpu.compiler import Worker
from nbconv.cpu.operands import Operand, operand
from nbconv.cpu.records import Ints, Reals, Record
from nbconv.cpu.runtime import Workload, run
from nbconv.cpu.simd import lane_count, load, store, zeros
from nbconv.cpu.split import block_pitch
from nbconv.primitives import DType
from nbconv.shapes import Axis, Shape, ceil_div

_BLOCK_ELEMENTS = 16384
_SUMMED_PIXELS = 64
_MOST_TASKS = 4096


class Plan(Record):
    grid: Grid
    footprints: tuple[Footprint, ...]
    channels: int
    task_boxes: int


class Job(Record):
    plan: Plan
    array: Operand
    partials: Reals


@Worker
def _sum_boxes(job: Job, block: Reals, ints: Ints, task: int) -> None:
    plan = job.plan
    for number in range(task * plan.task_boxes, min((task + 1) * plan.task_boxes, plan.grid.boxes)):
        footprint = plan.footprints[shape_number(plan.grid, number)]
        gather(job.array, footprint, number, 0, plan.channels, block, ints + 1)
        for c in range(0, plan.channels, lane_count(block)):
            total = zeros(block)
            for first in range(0, footprint.pixels, _SUMMED_PIXELS):
                piece = zeros(block)
                for pixel in range(first, min(first + _SUMMED_PIXELS, footprint.pixels)):
                    piece += load(block + (pixel * footprint.pitch + c))
                total += piece
            partial = job.partials + (task * footprint.pitch + c)
            store(partial, load(partial) + total)


@lru_cache(maxsize=64)
def _plan(sizes: Shape, channels: int, real: DType) -> tuple[Plan, Workload]:
    axes, pitch = [Axis(size, size) for size in sizes], block_pitch(channels, real)
    most_pixels = max(_BLOCK_ELEMENTS // pitch, _SUMMED_PIXELS)
    tiling = Tiling(axes, choose_extents(axes, [1] * len(axes), lambda extents: math.prod(extents) <= most_pixels))
    footprints = tuple(tiling.output_footprint(shape, pitch) for shape in tiling.shapes)
    task_boxes, size = ceil_div(tiling.grid.boxes, _MOST_TASKS), footprints[0].pixels * pitch
    load = Workload(ceil_div(tiling.grid.boxes, task_boxes), task_boxes * size, size, footprints[0].list_space, real)
    return Plan(tiling.grid, footprints, channels, task_boxes), load


def channel_sums(array: np.ndarray, real: DType) -> np.ndarray:
    is_complex = array.dtype.kind == "c"
    channels = array.shape[1] * (2 if is_complex else 1)
    plan, load = _plan(array.shape[:1] + array.shape[2:], channels, real)
    partials = np.zeros((load.tasks, plan.footprints[0].pitch), real)
    run(_sum_boxes, Job(plan, operand(array, real), partials), load)
    with np.errstate(invalid="ignore"):
        sums = partials[:, :channels].sum(axis=0, dtype=np.float64)
    return sums.view(np.complex128) if is_complex else sums
