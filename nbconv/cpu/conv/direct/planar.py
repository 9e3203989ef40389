"""A pointwise layer with channels first, with vectors along the pixels, so that nothing is transposed.

The microkernel's operands change places: its rows are filters, and its panel is a few pixels of every channel.
The sums are the same as they are the other way round.
"""

import numpy as np

from nbconv.core.program import ConvWeights, Epilogue
from nbconv.core.shapes import Axis, ConvGeometry, ceil_div, even_chunk, round_up
from nbconv.core.views import DType, View
from nbconv.cpu.conv import packing
from nbconv.cpu.conv.algorithm import Problem
from nbconv.cpu.conv.direct import kernels
from nbconv.cpu.conv.epilogue import Output, bias_of, is_clamp, output
from nbconv.cpu.conv.split import Split, expect_input, forward_split, task_partition
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Ints, Place, Reals, Record, address_value, is_set, item_size, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, load_first, store, store_first, zeros
from nbconv.cpu.microkernels import sparse
from nbconv.cpu.microkernels.dense import multiply_cycles, multiply_into, panel_of, panel_width
from nbconv.cpu.microkernels.sink import Sink
from nbconv.cpu.runtime.driver import FETCHED, HAS_WEIGHTS, LISTED
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.boxes import Footprint, Tiling, box_axes, corner_offset, span_start
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, operand, place, reals_in
from nbconv.cpu.staging.prefetch import expect_nothing, fetch
from nbconv.cpu.tuning import COSTS, TILE_ROWS, TUNING, WANTED_TASKS

_LEAST_PANELS, _MOST_PIXELS = 16, 2048  # in a box


class Job(Record):
    split: Split
    footprint: Footprint
    x: Operand
    out: Output
    packed: Place  # in panels of channels, so that a tile reads whole cache lines
    rows: Ints  # where each filter starts in its group's packed weights
    columns: Ints
    planes: Ints  # each filter's offset in the result, in bytes
    spare_planes: Ints  # and in the tail's copy
    biases_at: int
    sums_at: int
    tail_at: int


def applies(problem: Problem) -> bool:
    """The weights are read for every panel, so must stay in the cache."""
    geometry, real = problem.geometry, problem.real
    line = geometry.axes[0]
    is_one_row = geometry.axes == (Axis(line.output_size, line.output_size),) and line.output_size >= panel_of(real)
    is_plain = problem.is_forward and not (problem.channels_last or problem.has_addend or problem.is_complex)
    weights = round_up(geometry.channels, panel_of(real)) * round_up(geometry.filters, panel_of(real))
    return is_one_row and is_plain and problem.phases == 1 and weights * real.itemsize <= TUNING.block_bytes


def _cycles(geometry: ConvGeometry, real: DType) -> float:
    """The estimated time of one group. A tile of few rows waits for its own sums."""
    _, _, channels, filters, (line,), _ = geometry
    products = max(filters, TILE_ROWS - 2) * multiply_cycles(channels, line.output_size, real)
    copies = (channels + filters) * line.output_size * real.itemsize * COSTS.planar_byte
    starts = ceil_div(line.output_size, panel_of(real)) * COSTS.planar_panel
    return geometry.batch * (products + copies + starts) + COSTS.weight_rows * multiply_cycles(channels, filters, real)


def cost(problem: Problem) -> float:
    return _cycles(problem.geometry, problem.real) * sparse.handicap(problem.geometry, problem.real)


@inlined
def _read_rows(address: int, step: int, count: int, width: int, block: Reals) -> None:
    lanes, panel = lane_count(block), panel_width(block)
    for row in range(count):
        source, target = pointer_at(address + row * step, block), block + row * panel
        if width == panel:
            for i in range(0, panel, lanes):
                store(target + i, load(source + i))
        else:
            for i in range(0, width, lanes):
                store(target + i, load_first(source + i, width - i))


@inlined
def _write_rows(address: int, step: int, count: int, width: int, block: Reals) -> None:
    lanes = lane_count(block)
    whole = width - width % lanes
    for row in range(count):
        target, source = pointer_at(address + row * step, block), block + row * panel_width(block)
        for i in range(0, whole, lanes):
            store(target + i, load(source + i))
        store_first(target + whole, load(source + whole), width - whole)


@Worker
def _forward(job: Job, thread: Thread, task: int) -> None:
    split, out, ahead, right = job.split, job.out, thread.ahead, thread.reals
    (number, group), panel, lanes = task_partition(split, task), panel_width(right), lane_count(right)
    channels, filters, line, step = split.channels, split.filters, job.footprint.spans[1], out.array.channel_stride
    biases, sums, tail = right + job.biases_at, right + job.sums_at, right + job.tail_at
    if thread.staged[0] != group:
        thread.staged[0] = group
        for row in range(filters):
            for i in range(0, panel, lanes):
                store(biases + (row * panel + i), zeros(right) + bias_of(out, group * filters + row, thread))
    source = address_in(thread, job.x.place) + corner_offset(job.x, job.footprint, number)
    source += group * channels * job.x.channel_stride
    corner = corner_offset(out.array, job.footprint, number) + group * filters * step
    weights = reals_in(thread, job.packed) + group * ((channels + panel - 1) // panel * panel) * filters
    pixels = min(line.count, line.length - span_start(line, number))
    expect_nothing(thread)
    expect_input(split, task, job.x, job.footprint, thread)
    ahead[HAS_WEIGHTS] = True
    for first in range(0, pixels, panel):
        width, shift = min(panel, pixels - first), first * item_size(right)
        _read_rows(source + shift, job.x.channel_stride, channels, width, right)
        target = address_in(thread, out.array.place) + corner + shift
        residual = address_in(thread, out.residual[0].place) + corner + shift if is_set(out.residual) else 0
        offsets, stored, added = job.planes, target, residual
        if width % lanes:  # A sink takes whole vectors, so a ragged end goes through a copy.
            offsets, stored = job.spare_planes, address_value(tail)
            if residual:
                _read_rows(residual, step, filters, width, tail)
                added = stored
        sink = Sink(stored, added, offsets, False, 0, offsets, biases, panel, out.limits)
        multiply_into(weights, job.rows, filters, job.columns, channels, right, width, sums, panel, ahead, sink)
        if width % lanes:
            _write_rows(target, step, filters, width, tail)
        fetch(thread, max(ahead[LISTED] * (first + width) // pixels - ahead[FETCHED], 0))
    ahead[HAS_WEIGHTS] = False


def _suits(x: View, out: View, epilogue: Epilogue, real: DType) -> bool:
    residual = epilogue.residual or out
    are_dense = all(
        view.ndim == 3 and view.dtype == real and view.aligned and view.strides[-1] == real.itemsize
        for view in (x, out, residual)
    )
    return are_dense and residual.strides == out.strides and is_clamp(epilogue)


def forward(steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue) -> None:
    real, panel, (batch, groups, channels, filters, (line, *_), _) = steps.real, panel_of(steps.real), geometry
    if not _suits(x, out, epilogue, real):
        kernels.forward(steps, geometry, x, w, out, epilogue)
        return
    in_cache = TUNING.block_bytes // 2 // (channels * real.itemsize)
    for_balance = batch * groups * line.output_size // WANTED_TASKS
    pixels = even_chunk(line.output_size, max(min(in_cache, for_balance, _MOST_PIXELS), _LEAST_PANELS * panel), panel)
    tiling, numbers, regions = Tiling(box_axes(geometry), (1, pixels)), np.arange(filters), Regions()
    split, terms = forward_split(geometry, real, tiling.grid, filters), np.arange(channels)
    regions.reserve(channels * panel)
    job = Job(
        split=split,
        footprint=tiling.output_footprint(tiling.shapes[0], 1),
        x=operand(x, real),
        out=output(out, epilogue, real),
        packed=place(packing.pack(steps, w._replace(weights=w.weights.moveaxis(1, 2)))),
        rows=numbers * panel,
        columns=terms // panel * panel * filters + terms % panel,
        planes=numbers * out.strides[1],
        spare_planes=numbers * panel * real.itemsize,
        biases_at=regions.reserve(filters * panel),
        sums_at=regions.reserve(filters * panel),
        tail_at=regions.reserve(filters * panel),
    )
    steps.launch(_forward, job, Workload(split.tasks, _cycles(geometry, real) / tiling.grid.boxes, regions.size, 0))
