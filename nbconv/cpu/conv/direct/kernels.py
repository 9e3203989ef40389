"""The forward kernel and its launches: gather a box, and multiply through offset tables."""

from collections.abc import Sequence

import numpy as np

from nbconv.core.program import ConvWeights, Epilogue
from nbconv.core.shapes import ConvGeometry, Shape
from nbconv.core.views import DType, View
from nbconv.cpu.conv import halving, packing
from nbconv.cpu.conv.direct.dot_products import multiply_by_dots
from nbconv.cpu.conv.direct.plan import (
    Box,
    Interleaving,
    Plan,
    Variant,
    bundle_size,
    forward_plan,
    strides_in_place,
)
from nbconv.cpu.conv.epilogue import (
    Output,
    copy_biases,
    finish,
    list_results,
    output,
    sink_for,
    store_pixels,
    suits_one_pass,
    suits_sink,
)
from nbconv.cpu.conv.halving import Halving, halve
from nbconv.cpu.conv.split import (
    expect_forward,
    expect_input,
    needs_staging,
    task_filters,
    task_partition,
)
from nbconv.cpu.jit.compiler import Thread, Worker, kernel, on_demand
from nbconv.cpu.jit.records import Ints, Link, Place, Reals, Record, is_set
from nbconv.cpu.microkernels.dense import multiply, multiply_into, panel_width
from nbconv.cpu.microkernels.sparse import Rows, Sums, mark_nonzero, multiply_nonzero
from nbconv.cpu.runtime.driver import FETCHED, HAS_WEIGHTS, LISTED
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.staging.boxes import corner_in_place, gather, outer_sum, shape_number
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand, place, reals_in
from nbconv.cpu.staging.prefetch import expect_nothing, fetch


class ForwardJob(Record):
    plan: Plan
    x: Operand
    packed: tuple[Place, ...]  # for each set and part
    packed_for_dots: tuple[Place, ...]
    shifts: Ints  # from the first one's outputs to each one's, in bytes, if there is a sink
    out: Output
    halvings: tuple[Halving, ...]  # one for each shape of box, or none
    multiply: Link  # one of the three routines that multiply a box and store it
    multiply_sparsely: Link
    multiply_by_dots: Link


@kernel
def _multiply_parts(
    job: ForwardJob, box: Box, task: int, source: Reals, rows: Ints, pixels: int, result: Reals, thread: Thread
) -> None:
    plan, split, panel, pitch = job.plan, job.plan.split, panel_width(source), box.result.pitch
    (_, group), (first_filter, filters) = task_partition(split, task), task_filters(split, task)
    wide, step = min(filters, plan.wide_filters - first_filter), plan.parts * pitch
    for filter_set in range(plan.sets):
        columns = box.columns
        for member in range(plan.bundle):
            first = (group * plan.bundle + member) * plan.wide_filters + first_filter
            for part in range(plan.parts):
                depth, which = plan.channels * plan.taps[part], filter_set * plan.parts + part
                target = result + ((filter_set * pixels * plan.parts + part) * pitch + member * plan.filters)
                for m in range(0, wide, panel):
                    right = reals_in(thread, job.packed[which]) + (first + m) * depth
                    multiply(
                        source,
                        rows,
                        pixels,
                        columns,
                        depth,
                        right,
                        min(wide, plan.filters - first_filter) - m,
                        target + m,
                        step,
                        False,
                        thread.ahead,
                    )
                if is_set(box.terms) and wide < filters:
                    terms, rest = box.terms[part], filters - wide
                    weights = reals_in(thread, job.packed_for_dots[which]) + group * terms.group_step
                    dots = job.multiply_by_dots
                    multiply_by_dots(dots, source, rows, pixels, terms, weights, rest, target + wide, step, thread)
                columns += depth


@on_demand
def _multiply_whole(job: ForwardJob, box: Box, task: int, source: Reals, thread: Thread) -> None:
    split, result = job.plan.split, thread.reals + job.plan.result_at
    (number, group), (first_filter, filters) = task_partition(split, task), task_filters(split, task)
    _multiply_parts(job, box, task, source, box.rows, box.pixels, result, thread)
    finish(job.out, box.result, number, group * split.filters + first_filter, filters, result, thread)


@on_demand
def _multiply_in_strips(job: ForwardJob, box: Box, task: int, source: Reals, thread: Thread) -> None:
    plan, split, out, ahead, pixels = job.plan, job.plan.split, job.out, thread.ahead, box.pixels
    (number, group), (first_filter, filters) = task_partition(split, task), task_filters(split, task)
    result, first_channel = thread.reals + plan.result_at, group * split.filters + first_filter
    list_results(out.list_results, out, box.result, number, result, thread)
    for first in range(0, pixels, plan.strip):
        count = min(plan.strip, pixels - first)
        _multiply_parts(job, box, task, source, box.rows + first, count, result, thread)
        # Shallow sums leave the microkernel too little time to fetch its share.
        fetch(thread, max(ahead[LISTED] * (first + count) // pixels - ahead[FETCHED], 0))
        store_pixels(out.store_pixels, out, pixels, first, count, first_channel, filters, result, thread)
        ahead[HAS_WEIGHTS] = True
    ahead[HAS_WEIGHTS] = False


@on_demand
def _multiply_into_sink(job: ForwardJob, box: Box, task: int, source: Reals, thread: Thread) -> None:
    plan, split, panel, pixels = job.plan, job.plan.split, panel_width(source), box.result.pixels
    (_, group), (first_filter, filters) = task_partition(split, task), task_filters(split, task)
    spare, biases, ahead = thread.reals + plan.result_at, thread.reals + plan.biases_at, thread.ahead
    first_channel, width = group * split.filters + first_filter, min(filters, plan.filters - first_filter)
    copy_biases(job.out, first_channel, filters, biases, thread)
    for first in range(0, pixels, plan.strip):
        rows, count = box.rows + first, min(plan.strip, pixels - first)
        for filter_set in range(plan.sets):
            columns = box.columns
            for member in range(plan.bundle):
                start = (group * plan.bundle + member) * plan.wide_filters + first_filter
                for part in range(plan.parts):
                    depth, which = plan.channels * plan.taps[part], filter_set * plan.parts + part
                    weights, moved = reals_in(thread, job.packed[which]) + start * depth, job.shifts[which]
                    for m in range(0, width, panel):
                        right, own = weights + m * depth, member * plan.filters + m
                        sink = sink_for(job.out, pixels, first, first_channel + own, moved, biases + own, thread)
                        multiply_into(source, rows, count, columns, depth, right, width - m, spare, panel, ahead, sink)
                    columns += depth
        ahead[HAS_WEIGHTS] = True
    ahead[HAS_WEIGHTS] = False


@on_demand
def _multiply_sparsely(job: ForwardJob, box: Box, task: int, source: Reals, thread: Thread) -> None:
    plan, split, skipping, pixels = job.plan, job.plan.split, job.plan.skipping[0], box.result.pixels
    (number, group), (first_filter, filters) = task_partition(split, task), task_filters(split, task)
    result, biases = thread.reals + plan.result_at, thread.reals + plan.biases_at
    rows, running = Rows(source, box.rows, pixels, box.columns), thread.reals + plan.running_at
    first_channel, depth = group * split.filters + first_filter, plan.channels * plan.taps[0]
    bits = thread.ints + (plan.marks_at + 1)
    copy_biases(job.out, first_channel, filters, biases, thread)
    for which in range(plan.sets * plan.parts):
        weights = reals_in(thread, job.packed[which]) + (group * plan.wide_filters + first_filter) * depth
        for m in range(0, filters, skipping.width):
            sink = sink_for(job.out, pixels, 0, first_channel + m, job.shifts[which], biases + m, thread)
            sums = Sums(running, result + m, box.result.pitch, plan.has_sink, sink)
            width = min(skipping.width, filters - m)
            multiply_nonzero(skipping, rows, bits, weights + m * depth, width, sums, thread.ahead)
    if not plan.has_sink:
        finish(job.out, box.result, number, first_channel, filters, result, thread)


@Worker
def _forward(job: ForwardJob, thread: Thread, task: int) -> None:
    plan, split, source = job.plan, job.plan.split, thread.reals
    number, group = task_partition(split, task)
    first_filter, _ = task_filters(split, task)
    shape = shape_number(split.grid, number)
    box = plan.boxes[shape]
    result, pixels = source + plan.result_at, box.pixels

    is_new, marks = needs_staging(split, task, thread), thread.ints + plan.marks_at
    if plan.in_place:
        source = corner_in_place(job.x, box.source, number, group * split.channels, thread)
    elif is_new:
        gather(job.x, box.source, number, group * split.channels, split.channels, source, thread)
    if is_set(job.halvings) and first_filter == 0:
        halve(job.halvings[shape], number, group * split.channels, split.channels, source, thread)
    if is_new:
        rows = Rows(source, box.rows, pixels, box.columns)
        marks[0] = is_set(plan.skipping) and mark_nonzero(plan.skipping[0], rows, marks + 1)
    if plan.has_sink:
        expect_nothing(thread)
        expect_input(split, task, job.x, plan.boxes[0].source, thread)
        list_results(job.out.list_results, job.out, box.result, number, result, thread)
    else:
        expect_forward(split, task, job.x, plan.boxes[0].source, job.out.array, box.result, thread)
    if marks[0]:
        _multiply_sparsely(job.multiply_sparsely, job, box, task, source, thread)
    else:
        _multiply_whole(job.multiply, job, box, task, source, thread)


def _launch(
    steps: Steps,
    geometry: ConvGeometry,
    x: View,
    filters: Sequence[ConvWeights],
    out: View,
    epilogue: Epilogue,
    variant: Variant,
    halved: View | None = None,
    shifts: Shape = (0,),
) -> None:
    strides = strides_in_place(geometry, x, steps.real, variant)
    plan, load, tiling = forward_plan(geometry, steps.real, variant._replace(strides=strides))
    wide = min(plan.wide_filters, geometry.filters)

    def packed(w: ConvWeights, taken: slice, channel_axis: int) -> Place:
        weights = w.weights[:, taken].moveaxis(2, channel_axis)
        return place(packing.pack(steps, ConvWeights(weights, w.key and (w.key, taken.start))))

    # `im2col_gemm` has one tap, and counts those of its weights as channels.
    panelled = tuple(packed(w, slice(0, wide), -1 if geometry.taps > 1 else 2) for w in filters if wide)
    rest = tuple(packed(w, slice(wide, None), 1) for w in filters if variant.has_dots)
    target = output(out, epilogue, steps.real)
    steps_in_place = strides and strides[:1] + strides[2:]
    halvings = tuple(
        halving.plan_halving(tiling, shape, steps_in_place or box.source.steps, halved, steps.real)
        for shape, box in zip(tiling.shapes, plan.boxes, strict=True)
        if halved
    )
    job = ForwardJob(
        plan=plan,
        x=operand(x, steps.real),
        packed=panelled,
        packed_for_dots=rest,
        shifts=shifts,
        out=target,
        halvings=halvings,
        multiply=_multiply_into_sink if plan.has_sink else _multiply_in_strips if plan.strip else _multiply_whole,
        multiply_sparsely=_multiply_sparsely if plan.skipping else None,
        multiply_by_dots=multiply_by_dots if variant.has_dots else None,
    )
    steps.launch(_forward, job, load)
    steps.add_to_note(
        {
            "reading in place": bool(strides),
            "writing in place": variant.in_strips,
            "storing from registers": variant.has_sink,
            "skipping zeros where they are many": bool(plan.skipping),
            f"{variant.bundle} groups at a time": variant.bundle > 1,
        }
    )


def _variant(geometry: ConvGeometry, real: DType, out: View, epilogue: Epilogue, has_dots: bool) -> Variant:
    bundle = 1 if has_dots else bundle_size(geometry, out.has_channels_innermost, real)
    has_sink = not has_dots and suits_sink(out, epilogue, geometry.filters, real)
    return Variant(has_dots, in_strips=suits_one_pass(out, epilogue, real), has_sink=has_sink, bundle=bundle)


def forward(
    steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue, has_dots: bool = False
) -> None:
    _launch(steps, geometry, x, [w], out, epilogue, _variant(geometry, steps.real, out, epilogue, has_dots))


def forward_and_halve(
    steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue, has_dots: bool = False
) -> View | None:
    if not all(map(halving.covers, geometry.axes)):
        return None
    halved, variant = halving.temporary_for(steps, x), _variant(geometry, steps.real, out, epilogue, has_dots)
    _launch(steps, geometry, x, [w], out, epilogue, variant._replace(halves=True), halved)
    return halved


def interleaved(
    steps: Steps,
    geometry: ConvGeometry,
    x: View,
    filters: Sequence[ConvWeights],
    out: View,
    epilogue: Epilogue,
    interleaving: Interleaving,
    has_dots: bool = False,
) -> None:
    """The input is gathered once for all filters, and their results are stored side by side."""
    (length, line_taps, sets), variant = interleaving, Variant(has_dots, interleaving)
    is_even = length == len(line_taps) * geometry.axes[-1].output_size
    if has_dots or epilogue.addend or not (is_even and suits_sink(out, epilogue, geometry.filters, steps.real)):
        _launch(steps, geometry, x, filters, out, epilogue, variant)
        return

    def first_filters(view: View) -> View:
        return view.moveaxis(1, -1)[(0,) * len(sets)].moveaxis(-1, 1).along(-1, slice(None, None, len(line_taps)))

    strides = *out.moveaxis(1, -1).strides[: len(sets)], out.strides[-1]
    shifts = outer_sum(np.arange(count) * step for count, step in zip((*sets, len(line_taps)), strides, strict=True))
    variant, epilogue = variant._replace(in_strips=True, has_sink=True), epilogue.viewed(first_filters)
    _launch(steps, geometry, x, filters, first_filters(out), epilogue, variant, shifts=tuple(shifts.tolist()))
