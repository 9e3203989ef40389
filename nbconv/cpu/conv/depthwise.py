"""Depthwise convolution with channels last, and so with vectors across the channels.

It is bound by memory, so it works on the caller's arrays where it can, through a table of each pixel's address.
"""

import math

import numpy as np

from nbconv.core.activation import IDENTITY, RELU6
from nbconv.core.program import ConvWeights, Epilogue
from nbconv.core.shapes import ConvGeometry, Shape, round_up
from nbconv.core.views import DType, View
from nbconv.cpu.conv.algorithm import Problem
from nbconv.cpu.conv.epilogue import Output, finish, output
from nbconv.cpu.conv.split import Round, partition_count, rounds
from nbconv.cpu.elementwise import combine
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.jit.records import (
    Ints,
    Place,
    Reals,
    Record,
    address_value,
    is_set,
    item_size,
    on_the_stack,
    pointer_at,
)
from nbconv.cpu.jit.simd import Vector, lane_count, larger, load, prefetch, smaller, store, zeros
from nbconv.cpu.microkernels.activation import activated
from nbconv.cpu.microkernels.dense import block_pitch, lanes_of
from nbconv.cpu.microkernels.sliding import MOST_TAPS, OUTPUTS, lanewise_tile, tap_runs
from nbconv.cpu.reductions import reduce
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.boxes import (
    Footprint,
    Grid,
    Tiling,
    box_axes,
    choose_extents,
    gather,
    list_pixels,
    outer_sum,
    reach,
    reach_length,
    scatter,
    shape_number,
)
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, operand, place, reals_in
from nbconv.cpu.staging.transfer import clear, transfer
from nbconv.cpu.tuning import CACHE_LINE, COSTS, TUNING, VECTOR_BYTES, WANTED_TASKS

_MOST_PIXELS = 2048
_LEAST_ELEMENTS = 16384  # in a box
_TILES_AHEAD = 2
_TILE_REALS = OUTPUTS * VECTOR_BYTES // 4


class Box(Record):
    """A footprint of pitch 1 is used where it lies. Any other is copied through a block."""

    source: Footprint
    result: Footprint
    starts: Ints  # where each tile's inputs begin, in the table of addresses
    counts: Ints  # of each tile's outputs, since a row's last may hang over its end
    step: int
    columns: Ints  # where each tap lies from there
    fresh_count: int
    fresh: Ints  # where each run of OUTPUTS pixels that earlier tiles have not read begins, likewise
    run_count: int
    runs: Ints


class Plan(Record):
    """Scratch starts with rows of `pitch` reals: two for pixels outside the arrays, the bias, and one for each tap."""

    grid: Grid
    boxes: tuple[Box, ...]
    channels: int
    pitch: int
    taps: int
    source_at: int
    result_at: int
    table_at: int


class ForwardJob(Record):
    plan: Plan
    x: Operand
    w: Operand
    out: Output
    tap_offsets: Ints
    tap_slots: Ints
    prefetches: bool  # It costs a sixth of the time, so it is done only for arrays that no cache holds.


class GradientJob(Record):
    plan: Plan
    x: Operand
    dy: Operand
    partials: Place  # `[partition, tap, channel]`, where the last vector of channels overlaps the one before it
    partitions: int
    round: Round


def cycles(geometry: ConvGeometry, real: DType) -> float:
    """The estimated time of one group, if both arrays are transposed."""
    *outer, line = geometry.output_shape[2:]
    pixels = geometry.batch * math.prod(outer) * round_up(line, OUTPUTS)
    return (
        pixels * (geometry.taps / 2 + 4) / lanes_of(real)
        + 2 * COSTS.copied_element * math.prod(geometry.input_shape) / geometry.groups
    )


def applies(problem: Problem) -> bool:
    geometry = problem.geometry
    is_depthwise = geometry.channels == geometry.filters == 1 and geometry.groups >= lanes_of(problem.real)
    return is_depthwise and geometry.taps <= MOST_TAPS and (problem.channels_last or has_short_rows(problem))


def has_short_rows(problem: Problem) -> bool:
    """Too short for vectors along them, so that transposing is worth its while."""
    return 2 * problem.geometry.axes[-1].output_size <= lanes_of(problem.real)


@kernel
def _list_addresses(
    array: Operand, footprint: Footprint, box: int, block: Reals, outside: Reals, table: Ints, thread: Thread
) -> None:
    is_copied = footprint.pitch > 1
    for p in range(footprint.pixels):
        table[p] = address_value(block + p * footprint.pitch if is_copied else outside)
    if not is_copied:
        for p in range(list_pixels(array, footprint, box, thread.ints)):
            table[thread.ints[footprint.pixels + p]] = address_in(thread, array.place) + thread.ints[p]


@kernel
def _list_inputs(
    array: Operand, footprint: Footprint, box: int, channels: int, block: Reals, table: Ints, thread: Thread
) -> None:
    _list_addresses(array, footprint, box, block, thread.reals, table, thread)
    if footprint.pitch > 1:
        gather(array, footprint, box, 0, channels, block, thread)


@inlined
def _fetch_share(start: int, share: int) -> None:
    for line in range(0, OUTPUTS * VECTOR_BYTES, CACHE_LINE):
        prefetch(start + share * OUTPUTS + line)


@inlined
def _fetch_ahead(box: Box, tile: int, offset: int, inputs: Ints, outputs: Ints) -> None:
    """The processor does not foresee a tile's order. Each vector of channels fetches its share of a later tile."""
    later = min(tile + _TILES_AHEAD, box.result.pixels // OUTPUTS - 1)
    _fetch_share(outputs[later * OUTPUTS], offset)
    _fetch_share(inputs[box.starts[later] + box.fresh[0]], offset)
    if box.fresh_count > 1:
        for run in range(1, box.fresh_count):
            _fetch_share(inputs[box.starts[later] + box.fresh[run]], offset)


@Worker
def _forward(job: ForwardJob, thread: Thread, task: int) -> None:
    plan, out, nothing, lanes = job.plan, job.out, thread.reals, lane_count(thread.reals)
    box, channels, pitch = plan.boxes[shape_number(plan.grid, task)], plan.channels, plan.pitch
    discarded, bias, weights, result = (
        nothing + pitch,
        nothing + 2 * pitch,
        nothing + 3 * pitch,
        nothing + plan.result_at,
    )
    if thread.staged[0] < 0:
        thread.staged[0], address = 0, address_in(thread, job.w.place)
        clear(nothing, 3 * pitch)
        transfer(IN, job.w, address, 0, channels, weights, job.tap_offsets, job.tap_slots, plan.taps, thread.ints)
        if is_set(out.bias) and not is_set(out.residual):
            address = address_in(thread, out.bias[0].place)
            transfer(IN, out.bias[0], address, 0, channels, bias, job.tap_slots, job.tap_slots, 1, thread.ints)

    activation = IDENTITY if is_set(out.residual) else out.activation
    only_clamps, low, high = activation <= RELU6, zeros(bias) - math.inf, zeros(bias) + math.inf
    if only_clamps and activation != IDENTITY:
        low, high = zeros(bias) + out.limits[0], zeros(bias) + out.limits[1]
    inputs, outputs = thread.ints + plan.table_at, thread.ints + (plan.table_at + box.source.pixels)
    _list_inputs(job.x, box.source, task, channels, nothing + plan.source_at, inputs, thread)
    _list_addresses(out.array, box.result, task, result, discarded, outputs, thread)
    for tile in range(box.result.pixels // OUTPUTS):
        for first in range(0, channels, lanes):
            if job.prefetches:
                _fetch_ahead(box, tile, first * item_size(bias), inputs, outputs)
            c = min(first, channels - lanes)
            sums = lanewise_tile(inputs + box.starts[tile], box.step, c, box.runs, box.run_count, weights + c, pitch)
            shift, targets = load(bias + c), outputs + tile * OUTPUTS
            if only_clamps:  # A choice for each sum would take as long as its taps.
                for j in range(OUTPUTS):
                    store(pointer_at(targets[j], bias) + c, smaller(larger(sums[j] + shift, low), high))
            else:
                for j in range(OUTPUTS):
                    store(pointer_at(targets[j], bias) + c, activated(activation, out.slope, sums[j] + shift))
    if is_set(out.residual):
        finish(out, box.result, task, 0, channels, result, thread)
    elif box.result.pitch > 1:
        scatter(out.array, box.result, task, 0, channels, result, thread)


@inlined
def _add_products(total: Vector, count: int, dy: Reals, window: Ints, step: int, channel: int) -> Vector:
    for j in range(count):
        total += load(dy + j * lane_count(dy)) * load(pointer_at(window[j * step], dy) + channel)
    return total


@kernel
def _add_box_gradient(plan: Plan, box: Box, inputs: Ints, outputs: Ints, sums: Reals) -> None:
    lanes, dy = lane_count(sums), on_the_stack(_TILE_REALS, sums)
    for tile in range(box.result.pixels // OUTPUTS):
        for first in range(0, plan.channels, lanes):
            _fetch_ahead(box, tile, first * item_size(sums), inputs, outputs)
            c = min(first, plan.channels - lanes)
            for j in range(OUTPUTS):
                store(dy + j * lanes, load(pointer_at(outputs[tile * OUTPUTS + j], sums) + c))
            for tap in range(plan.taps):
                window, target = inputs + (box.starts[tile] + box.columns[tap]), sums + (tap * plan.pitch + first)
                total = load(target)
                if box.counts[tile] == OUTPUTS:  # A constant count is unrolled.
                    total = _add_products(total, OUTPUTS, dy, window, box.step, c)
                else:
                    total = _add_products(total, box.counts[tile], dy, window, box.step, c)
                store(target, total)


@Worker
def _weight_gradient(job: GradientJob, thread: Thread, task: int) -> None:
    plan, nothing, size = job.plan, thread.reals, job.plan.taps * job.plan.pitch
    sums, partial = nothing + 3 * plan.pitch, reals_in(thread, job.partials) + task * size
    first, stop = plan.grid.boxes * task // job.partitions, plan.grid.boxes * (task + 1) // job.partitions
    for number in range(first + job.round.start, min(first + job.round.stop, stop)):
        box = plan.boxes[shape_number(plan.grid, number)]
        inputs, outputs = thread.ints + plan.table_at, thread.ints + (plan.table_at + box.source.pixels)
        clear(nothing, 3 * plan.pitch + size)
        _list_inputs(job.x, box.source, number, plan.channels, nothing + plan.source_at, inputs, thread)
        _list_inputs(job.dy, box.result, number, plan.channels, nothing + plan.result_at, outputs, thread)
        _add_box_gradient(plan, box, inputs, outputs, sums)
        for i in range(0, size, lane_count(sums)):
            store(partial + i, load(sums + i) + load(partial + i) if number > first else load(sums + i))


def _plan(
    geometry: ConvGeometry, real: DType, x: Operand, y: Operand, has_residual: bool = False
) -> tuple[Plan, Workload]:
    axes, channels, pitch = box_axes(geometry), geometry.groups, block_pitch(geometry.groups, real)
    pitches = [1 if array.native and array.channel_stride == real.itemsize else pitch for array in (x, y)]
    pitches[1] = pitch if has_residual else pitches[1]
    for_balance = math.prod(axis.output_size for axis in axes) // WANTED_TASKS
    most_pixels = min(max(for_balance, min(_LEAST_ELEMENTS // channels, 64), OUTPUTS), _MOST_PIXELS)

    def fits(extents: Shape) -> bool:
        """Even if both arrays are copied, so that their form has no say in how sums are rounded."""
        inputs = math.prod(map(reach_length, axes, extents))
        return math.prod(extents) <= most_pixels and inputs * pitch * real.itemsize <= TUNING.depthwise_bytes

    tiling = Tiling(axes, choose_extents(axes, [1] * (len(axes) - 1) + [OUTPUTS], fits))

    def box(shape: Shape) -> Box:
        counts = np.tile(np.minimum(np.arange(shape[-1], 0, -OUTPUTS), OUTPUTS), math.prod(shape[:-1]))
        shape = (*shape[:-1], round_up(shape[-1], OUTPUTS))
        reaches = list(map(reach, axes, shape))
        along = list(zip(axes, shape, reaches, tiling.input_footprint(reaches, 1).steps, strict=True))
        starts = outer_sum(np.arange(extent) * part.output_step * step for _, extent, part, step in along)
        taps = [np.arange(axis.kernel) * part.tap_step * step for axis, _, part, step in along]
        *rows, line = (each[-axis.stride :] for each, axis in zip(taps, axes, strict=True))
        columns, fresh = outer_sum(taps), outer_sum([*rows, line[0] + OUTPUTS * np.arange(reaches[-1].output_step)])
        runs = tap_runs(columns, axes[-1].kernel, reaches[-1].output_step == reaches[-1].tap_step)
        source, result = tiling.input_footprint(reaches, pitches[0]), tiling.output_footprint(shape, pitches[1])
        return Box(
            source=source,
            result=result,
            starts=starts[::OUTPUTS].copy(),
            counts=counts,
            step=reaches[-1].output_step,
            columns=columns,
            fresh_count=len(fresh),
            fresh=fresh,
            run_count=len(runs),
            runs=runs,
        )

    boxes, regions = tuple(map(box, tiling.shapes)), Regions()
    largest = boxes[0].source, boxes[0].result
    regions.reserve((3 + geometry.taps) * pitch)
    source_at, result_at = (regions.reserve(block.pixels * block.pitch) for block in largest)
    table_at = max(block.list_space for block in largest)
    cycles = largest[1].pixels * channels / lanes_of(real) * (geometry.taps / 2 + 4)
    plan = Plan(
        grid=tiling.grid,
        boxes=boxes,
        channels=channels,
        pitch=pitch,
        taps=geometry.taps,
        source_at=source_at,
        result_at=result_at,
        table_at=table_at,
    )
    return plan, Workload(tiling.grid.boxes, cycles, regions.size, 2 * table_at)


def forward(steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue) -> None:
    """For real arrays, and with no addend."""
    source, target, kernels = operand(x, steps.real), output(out, epilogue, steps.real), w.weights[None, :, 0, 0]
    if w.key:  # Every thread copies the weights, which is quick if their channels are last.
        last = kernels.moveaxis(1, -1)
        key = w.key, "depthwise", last.shape
        kernels = steps.computed_once(key, last.shape, lambda packed: combine(steps, packed, [(1, last)])).moveaxis(
            -1, 1
        )
    plan, load = _plan(geometry, steps.real, source, target.array, epilogue.residual is not None)
    offsets = outer_sum(np.arange(n) * step for n, step in zip(kernels.shape[2:], kernels.strides[2:], strict=True))
    slots = np.arange(geometry.taps, dtype=np.int64) * plan.pitch
    steps.launch(
        _forward,
        ForwardJob(
            plan=plan,
            x=source,
            w=operand(kernels, steps.real),
            out=target,
            tap_offsets=offsets,
            tap_slots=slots,
            prefetches=(x.size + out.size) * steps.real.itemsize > TUNING.streamed_bytes,
        ),
        load,
    )


def weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
    inputs, gradients, lanes = operand(x, steps.real), operand(dy, steps.real), lanes_of(steps.real)
    plan, load = _plan(geometry, steps.real, inputs, gradients)
    partitions = partition_count(geometry, steps.real, load.tasks, 1)
    partials = steps.temporary((partitions, plan.taps, plan.pitch))
    whole = load._replace(tasks=partitions, cycles=load.cycles * load.tasks / partitions)
    for boxes, share in rounds(whole, load.tasks, partitions):
        job = GradientJob(
            plan=plan, x=inputs, dy=gradients, partials=place(partials), partitions=partitions, round=boxes
        )
        steps.launch(_weight_gradient, job, share)
    # The last vector of channels overlaps the one before it, so the channels that fill none lie at the end.
    whole_vectors = plan.channels // lanes * lanes
    sums = partials.split(1, [axis.kernel for axis in geometry.axes]).moveaxis(-1, 1)
    kernels = out[:, 0, 0] if out.shape[1] == 1 else out[0, :, 0]
    for first, stop, shift in ((0, whole_vectors, 0), (whole_vectors, plan.channels, -plan.channels % lanes)):
        reduce(steps, kernels[first:stop], sums[:, first + shift : stop + shift], 1)
