"""The weight gradient: the forward product with its tables swapped, summed over a partition's boxes."""

from nbconv.core.shapes import ConvGeometry
from nbconv.core.views import View
from nbconv.cpu.conv import packing
from nbconv.cpu.conv.direct.plan import (
    Plan,
    Variant,
    gradient_plan,
    strides_in_place,
)
from nbconv.cpu.conv.split import (
    Round,
    expect_gradient,
    partial_sums,
    partition_boxes,
    rounds,
    task_channels,
    task_filters,
    task_partition,
)
from nbconv.cpu.jit.compiler import Thread, Worker
from nbconv.cpu.jit.records import Place, Record
from nbconv.cpu.microkernels.dense import multiply, panel_width
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.staging.boxes import corner_in_place, gather, shape_number
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand, place, reals_in


class GradientJob(Record):
    plan: Plan
    x: Operand
    dy: Operand
    partials: Place
    round: Round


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
    first_dy = group * split.filters + first_filter

    for number in range(first_box + job.round.start, min(first_box + job.round.stop, last_box)):
        box = plan.boxes[shape_number(split.grid, number)]
        if plan.in_place:
            source = corner_in_place(job.x, box.source, number, group * split.channels + first_channel, thread)
        else:
            gather(job.x, box.source, number, group * split.channels + first_channel, channels, source, thread)
        first, pixels = plan.boxes[0], box.result.pixels
        expect_gradient(split, task, number + 1, job.x, first.source, job.dy, first.result, thread)
        for m in range(0, filters, panel):
            gather(job.dy, box.result, number, first_dy + m, min(panel, filters - m), dy, thread)
            sums, add = partial + m * depth, number > first_box
            multiply(
                source, box.columns, channels * taps, box.rows, pixels, dy, filters - m, sums, panel, add, thread.ahead
            )


def weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
    strides = strides_in_place(geometry, x, steps.real, Variant(is_gradient=True))
    plan, load, _ = gradient_plan(geometry, steps.real, strides)
    partials = partial_sums(steps, plan.split, geometry.channels * geometry.taps)
    inputs, gradients = operand(x, steps.real), operand(dy, steps.real)
    for boxes, share in rounds(load, plan.split.grid.boxes, plan.split.partitions):
        job = GradientJob(plan=plan, x=inputs, dy=gradients, partials=place(partials), round=boxes)
        steps.launch(_weight_gradient, job, share)
    packing.sum_and_unpack(steps, partials, packing.describe(out, steps.real))
