"""Depthwise convolution with channels last, and so with vectors across the channels.

It is bound by memory, so it works on the caller's arrays where it can, through a table of each pixel's address.
"""

import math

import numpy as np

from nbconv.backend import Epilogue, Filter
from nbconv.cpu.boxes import (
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
from nbconv.cpu.compiler import Thread, Worker, kernel
from nbconv.cpu.convert import IN
from nbconv.cpu.epilogue import Output, output
from nbconv.cpu.microkernel import block_pitch, lanes_of
from nbconv.cpu.operands import Operand, address_in, operand
from nbconv.cpu.records import Ints, Reals, Record, address_value, is_set, item_size, pointer_at
from nbconv.cpu.runtime import Regions, Workload
from nbconv.cpu.simd import lane_count, load, prefetch, relu, store
from nbconv.cpu.sliding import MOST_TAPS, OUTPUTS, lanewise_tile, tap_runs
from nbconv.cpu.split import WANTED_TASKS
from nbconv.cpu.steps import Steps
from nbconv.cpu.target import CACHE_LINE
from nbconv.cpu.transfer import clear, transfer
from nbconv.shapes import ConvGeometry, Shape, round_up
from nbconv.views import DType, View

_BLOCK_BYTES = 256 << 10
_MOST_PIXELS = 2048
_TILES_AHEAD = 2


class Box(Record):
    """A footprint of pitch 1 is used where it lies. Any other is copied through a block."""

    source: Footprint
    result: Footprint
    starts: Ints  # where each tile's inputs begin, in the table of addresses
    step: int
    last_tap: int
    run_count: int
    runs: Ints


class Job(Record):
    grid: Grid
    boxes: tuple[Box, ...]
    x: Operand
    w: Operand
    out: Output
    channels: int
    pitch: int
    taps: int
    tap_offsets: Ints
    tap_slots: Ints
    source_at: int
    result_at: int
    table_at: int


def applies(geometry: ConvGeometry, real: DType, out: View) -> bool:
    innermost = min((abs(step) for step, size in zip(out.strides, out.shape, strict=True) if size > 1), default=0)
    is_depthwise = geometry.channels == geometry.filters == 1 and geometry.groups >= lanes_of(real)
    return is_depthwise and geometry.taps <= MOST_TAPS and abs(out.strides[1]) == innermost


@kernel
def _list_addresses(
    array: Operand, footprint: Footprint, box: int, block: Reals, outside: Reals, table: Ints, thread: Thread
) -> None:
    is_copied = footprint.pitch > 1
    for p in range(footprint.pixels):
        table[p] = address_value(block + p * footprint.pitch if is_copied else outside)
    for p in range(0 if is_copied else list_pixels(array, footprint, box, thread.ints)):
        table[thread.ints[footprint.pixels + p]] = address_in(thread, array.place) + thread.ints[p]


@Worker
def _forward(job: Job, thread: Thread, task: int) -> None:
    box, out, channels, pitch = job.boxes[shape_number(job.grid, task)], job.out, job.channels, job.pitch
    nothing, discarded, bias, weights = (
        thread.reals,
        thread.reals + pitch,
        thread.reals + 2 * pitch,
        thread.reals + 3 * pitch,
    )
    source, result, lanes = thread.reals + job.source_at, thread.reals + job.result_at, lane_count(bias)
    if thread.staged[0] < 0:
        thread.staged[0], address = 0, address_in(thread, job.w.place)
        clear(nothing, 3 * pitch)
        transfer(IN, job.w, address, 0, channels, weights, job.tap_offsets, job.tap_slots, job.taps, thread.ints)
        if is_set(out.bias):
            address = address_in(thread, out.bias[0].place)
            transfer(IN, out.bias[0], address, 0, channels, bias, job.tap_slots, job.tap_slots, 1, thread.ints)

    inputs, outputs = thread.ints + job.table_at, thread.ints + (job.table_at + box.source.pixels)
    _list_addresses(job.x, box.source, task, source, nothing, inputs, thread)
    _list_addresses(out.array, box.result, task, result, discarded, outputs, thread)
    if box.source.pitch > 1:
        gather(job.x, box.source, task, 0, channels, source, thread)
    tiles = box.result.pixels // OUTPUTS
    for tile in range(tiles):
        later = min(tile + _TILES_AHEAD, tiles - 1)
        for first in range(0, channels, lanes):
            c = min(first, channels - lanes)
            # The processor does not foresee this order. All but a tile's last taps were read for earlier tiles.
            for j in range(OUTPUTS if first * item_size(bias) % CACHE_LINE == 0 else 0):
                prefetch(inputs[box.starts[later] + box.last_tap + j * box.step] + c * item_size(bias))
                prefetch(outputs[later * OUTPUTS + j] + c * item_size(bias))
            sums = lanewise_tile(inputs + box.starts[tile], box.step, c, box.runs, box.run_count, weights + c, pitch)
            shift = load(bias + c)
            for j in range(OUTPUTS):
                total = sums[j] + shift
                store(pointer_at(outputs[tile * OUTPUTS + j], bias) + c, relu(total) if out.relu else total)
    if box.result.pitch > 1:
        scatter(out.array, box.result, task, 0, channels, result, thread)


def forward(steps: Steps, geometry: ConvGeometry, x: View, w: Filter, out: View, epilogue: Epilogue) -> None:
    """For real arrays, and with no addend."""
    real, axes, channels = steps.real, box_axes(geometry), geometry.groups
    source, target, pitch = operand(x, real), output(out, epilogue, real), block_pitch(channels, real)
    pitches = [
        1 if array.native and array.channel_stride == real.itemsize else pitch for array in (source, target.array)
    ]
    for_balance = math.prod(axis.size for axis in axes) // WANTED_TASKS
    most_pixels = min(max(for_balance, 64), _MOST_PIXELS, _BLOCK_BYTES // (max(pitches) * real.itemsize))

    def fits(extents: Shape) -> bool:
        return math.prod(extents) <= most_pixels and math.prod(map(reach_length, axes, extents)) <= 8 * most_pixels

    tiling = Tiling(axes, choose_extents(axes, [1] * (len(axes) - 1) + [OUTPUTS], fits))

    def box(shape: Shape) -> Box:
        shape = (*shape[:-1], round_up(shape[-1], OUTPUTS))
        reaches = list(map(reach, axes, shape))
        along = list(zip(axes, shape, reaches, tiling.input_footprint(reaches, 1).steps, strict=True))
        starts = outer_sum(np.arange(extent) * part.output_step * step for _, extent, part, step in along)
        columns = outer_sum(np.arange(axis.kernel) * part.tap_step * step for axis, _, part, step in along)
        runs = tap_runs(columns, axes[-1].kernel, reaches[-1].output_step == reaches[-1].tap_step)
        footprints = tiling.input_footprint(reaches, pitches[0]), tiling.output_footprint(shape, pitches[1])
        return Box(*footprints, starts[::OUTPUTS].copy(), reaches[-1].output_step, int(columns[-1]), len(runs), runs)

    boxes, regions = tuple(map(box, tiling.shapes)), Regions()
    largest = boxes[0].source, boxes[0].result
    regions.reserve((3 + geometry.taps) * pitch)
    source_at, result_at = (regions.reserve(block.pixels * block.pitch) for block in largest)
    kernels = w.weights[None, :, 0, 0]
    offsets = outer_sum(
        np.arange(size) * step for size, step in zip(kernels.shape[2:], kernels.strides[2:], strict=True)
    )
    taps = geometry.taps, offsets, np.arange(geometry.taps, dtype=np.int64) * pitch
    table_at = max(block.list_space for block in largest)
    places = source_at, result_at, table_at
    job = Job(tiling.grid, boxes, source, operand(kernels, real), target, channels, pitch, *taps, *places)
    cycles = largest[1].pixels * channels / lanes_of(real) * (geometry.taps / 2 + 4)
    steps.launch(_forward, job, Workload(tiling.grid.boxes, cycles, regions.size, 2 * table_at))
