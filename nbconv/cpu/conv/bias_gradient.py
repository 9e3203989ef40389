"""The sum of each channel: the gradient of a bias."""

from nbconv.core.shapes import Shape, ceil_div
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, Worker
from nbconv.cpu.jit.records import Place, Record
from nbconv.cpu.jit.simd import lane_count, load, store, zeros
from nbconv.cpu.reductions import reduce
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.boxes import Footprint, Grid, gather, pixel_boxes, shape_number
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand, place, reals_in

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
    partials: Place


@Worker
def _sum_boxes(job: Job, thread: Thread, task: int) -> None:
    plan, block = job.plan, thread.reals
    for number in range(task * plan.task_boxes, min((task + 1) * plan.task_boxes, plan.grid.boxes)):
        footprint = plan.footprints[shape_number(plan.grid, number)]
        gather(job.array, footprint, number, 0, plan.channels, block, thread)
        for c in range(0, plan.channels, lane_count(block)):
            total = zeros(block)
            for first in range(0, footprint.pixels, _SUMMED_PIXELS):
                piece = zeros(block)
                for pixel in range(first, min(first + _SUMMED_PIXELS, footprint.pixels)):
                    piece += load(block + (pixel * footprint.pitch + c))
                total += piece
            partial = reals_in(thread, job.partials) + (task * footprint.pitch + c)
            store(partial, load(partial) + total if number > task * plan.task_boxes else total)


def _plan(shape: Shape, real: DType) -> tuple[Plan, Workload]:
    grid, footprints = pixel_boxes(shape, real)
    task_boxes, size = ceil_div(grid.boxes, _MOST_TASKS), footprints[0].pixels * footprints[0].pitch
    load = Workload(ceil_div(grid.boxes, task_boxes), task_boxes * size, size, footprints[0].list_space)
    return Plan(grid=grid, footprints=footprints, channels=shape[1], task_boxes=task_boxes), load


def channel_sums(steps: Steps, x: View, out: View) -> None:
    plan, load = _plan(x.shape, steps.real)
    partials = steps.temporary((load.tasks, plan.footprints[0].pitch))
    steps.launch(_sum_boxes, Job(plan=plan, array=operand(x, steps.real), partials=place(partials)), load)
    reduce(steps, out, partials[:, : x.shape[1]], 1)
