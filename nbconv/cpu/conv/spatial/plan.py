"""Boxes and tables for thin convolution.

Blocks here are rows: the last spatial axis takes the place that channels have in dense blocks, and
the channels are one more axis of the box, along which each group is a window. Under a stride, a
row is stored as one stretch for each phase, so that every tap reads consecutive elements.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbconv.core.shapes import Axis, ConvGeometry, Shape, ceil_div, even_chunk, round_up
from nbconv.core.views import DType
from nbconv.cpu.jit.records import Ints, Record
from nbconv.cpu.microkernels.dense import lanes_of, multiply_cycles, panel_of
from nbconv.cpu.microkernels.few_filters import MOST_FILTERS, MOST_SUMS, TILE_WIDTHS
from nbconv.cpu.microkernels.sliding import MOST_TAPS, OUTPUTS, tap_runs
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.boxes import (
    Footprint,
    Grid,
    Span,
    Tiling,
    choose_extents,
    inputs_per_output,
    make_footprint,
    outer_sum,
    reach,
    reach_length,
    widened,
)
from nbconv.cpu.tuning import COSTS, TUNING, WANTED_TASKS

_INTERLEAVED_CHANNELS = 64  # taken together when channels are last, so that whole cache lines are used
_LARGEST_WINDOW = 1 << 20
_HANDICAP = 1.15  # Where channels fill a vector, the panels apply an epilogue as they store, which the costs leave out.


class Slide(Record):
    """Tiles for one filter that run down the rows, along the last axis but one."""

    count: int
    sources: Ints
    results: Ints
    source_step: int
    result_step: int
    run_count: int
    runs: Ints


class Box(Record):
    source: Footprint
    result: Footprint
    line: Span  # of the result
    groups: Span
    in_place: bool  # whether results go straight into the output, which then takes their block's place
    stretch: int  # the room for each phase of a source row
    source_group_step: int
    result_filter_step: int
    count: int
    sources: Ints  # where each vector of outputs lies in the two blocks, for the first group and filter
    results: Ints
    columns: Ints  # where each channel and tap lies from there, with the last two axes swapped
    slide: tuple[Slide, ...]  # one, or none


class Plan(Record):
    grid: Grid
    boxes: tuple[Box, ...]
    filters: int
    panels: int
    depth: int
    length: int  # the last axis
    stride: int
    before: int
    mode: int
    phase_count: int
    phases: Ints
    result_at: int
    spare_at: int


class Planned(NamedTuple):
    plan: Plan
    load: Workload
    order: Shape  # the arrays' axes as the plan takes them


def cycles(geometry: ConvGeometry, real: DType) -> float:
    """The estimated time of one group."""
    *outer, line = geometry.axes
    if geometry.channels * math.prod(axis.kernel for axis in outer) * line.window > _LARGEST_WINDOW:
        return math.inf
    vectors = ceil_div(line.output_size, lanes_of(real))
    # A tile of one filter loads a vector, mostly unaligned, for each multiplication.
    loads = ceil_div(geometry.filters, MOST_FILTERS)
    products = geometry.channels * geometry.taps * (COSTS.spatial_term * geometry.filters + COSTS.spatial_load * loads)
    inputs = geometry.channels * inputs_per_output(geometry.axes)
    gathering = COSTS.spatial_strided_input if line.stride > 1 else COSTS.spatial_input
    copying = vectors * (inputs * gathering + COSTS.spatial_output * geometry.filters)
    if geometry.channels_last:
        transposed = inputs * (geometry.channels > 1) + geometry.filters * (geometry.filters > 1)
        copying += vectors * transposed * COSTS.spatial_transposition
        if geometry.filters >= lanes_of(real):
            products, copying = products * _HANDICAP, copying * _HANDICAP
    row = vectors * products + copying + COSTS.spatial_input * inputs + COSTS.spatial_output_row * geometry.filters
    weights = COSTS.weight_rows * multiply_cycles(geometry.channels * geometry.taps, geometry.filters, real)
    return geometry.batch * math.prod(axis.output_size for axis in outer) * row + weights


def _box(
    geometry: ConvGeometry,
    tiling: Tiling,
    shape: Shape,
    group_axis: int,
    phases: list[int],
    real: DType,
    out_steps: Shape | None,
) -> Box:
    lanes, line = lanes_of(real), tiling.axes[-1]
    width = round_up(shape[-1], lanes)
    stretch = width + round_up((line.window - 1) // line.stride, lanes)
    reaches = [reach(axis, extent) for axis, extent in zip(tiling.axes, shape, strict=True)]
    source = make_footprint(tiling.input_footprint(reaches, 1).spans[:-1], len(phases) * stretch)
    *spans, line_span = tiling.output_footprint(shape, 1).spans
    groups = spans[group_axis]
    spans[group_axis] = widened(groups, geometry.filters, groups.length * geometry.filters)
    result = make_footprint(spans, width)
    in_place = out_steps is not None and width == shape[-1]
    result_steps = out_steps if out_steps and in_place else result.steps

    pixel_axes, vectors = [i for i in range(len(shape) - 1) if i != group_axis], np.arange(0, width, lanes)

    def places(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        along = list(zip(rows, pixel_axes, strict=True))
        return (
            outer_sum([*(row * reaches[i].output_step * source.steps[i] for row, i in along), vectors]),
            outer_sum([*(row * result_steps[i] for row, i in along), vectors]),
        )

    rows = [np.arange(shape[i]) for i in pixel_axes]
    sources, results = places(rows)
    shifts, tap_phases = np.divmod(np.arange(line.kernel) * line.dilation, line.stride)
    *taps, down = (
        np.arange(tiling.axes[i].kernel) * reaches[i].tap_step * source.steps[i] for i in (group_axis, *pixel_axes)
    )
    columns = outer_sum([*taps, np.searchsorted(phases, tap_phases) * stretch + shifts, down])
    last, slide = pixel_axes[-1], []
    has_room = geometry.filters == 1 and len(columns) <= MOST_TAPS and shape[last] >= OUTPUTS
    if has_room and len(down) > 1 and reaches[last].output_step == reaches[last].tap_step:
        # The last tile overlaps the one before it.
        tile_sources, tile_results = places([*rows[:-1], rows[-1][::OUTPUTS].clip(0, shape[last] - OUTPUTS)])
        runs = tap_runs(columns, len(down))
        slide = [
            Slide(
                count=len(tile_sources),
                sources=tile_sources,
                results=tile_results,
                source_step=int(down[1]),
                result_step=result_steps[last],
                run_count=len(runs),
                runs=runs,
            )
        ]
    # A short last tile repeats its last entry.
    count = len(sources)
    sources, results, columns = (np.pad(table, (0, max(TILE_WIDTHS)), "edge") for table in (sources, results, columns))
    return Box(
        source=source,
        result=result,
        line=line_span,
        groups=groups,
        in_place=in_place,
        stretch=stretch,
        source_group_step=geometry.channels * source.steps[group_axis],
        result_filter_step=result_steps[group_axis],
        count=count,
        sources=sources,
        results=results,
        columns=columns,
        slide=tuple(slide),
    )


@lru_cache(maxsize=8)
def make_plan(geometry: ConvGeometry, real: DType, channels_last: bool, out_strides: Shape | None = None) -> Planned:
    """The workload has one task for each box. `out_strides`, in reals, are of an output with contiguous rows."""
    batch, groups, channels, filters, spatial, _ = geometry
    rank, line, lanes = len(spatial), spatial[-1], lanes_of(real)
    axes, units, order = [Axis(batch, batch), *spatial], [1] * rank + [lanes], [0, rank + 1, *range(2, rank + 1)]
    if rank > 1 and filters == 1:
        units[-2] = OUTPUTS
    group_axis = rank if channels_last else 1
    axes.insert(group_axis, Axis(groups * channels, groups, channels, channels))
    units.insert(
        group_axis,
        even_chunk(groups, ceil_div(_INTERLEAVED_CHANNELS, channels), min(lanes, groups)) if channels_last else 1,
    )
    order.insert(group_axis + 1, 1)
    total_cycles = groups * cycles(geometry, real)
    outputs = math.prod(axis.output_size for axis in axes)
    most_outputs = max(outputs // WANTED_TASKS, outputs * 50_000 / total_cycles)
    phases = sorted({tap * line.dilation % line.stride for tap in range(line.kernel)})

    def fits(extents: Shape) -> bool:
        inputs = math.prod(reach_length(axis, extent) for axis, extent in zip(axes[:-1], extents, strict=False))
        size = inputs * (extents[-1] * len(phases) + line.window) + math.prod(extents) * filters
        box_outputs = math.prod(extents[:-1]) * min(extents[-1], line.output_size)
        # Outgrowing the cache costs less than gathering a halo many times the box's own size.
        is_mostly_halo = size > 2 * box_outputs * (channels * inputs_per_output(spatial) + filters)
        return box_outputs <= most_outputs and size * real.itemsize <= TUNING.block_bytes * (8 if is_mostly_halo else 1)

    tiling = Tiling(axes, choose_extents(axes, units, fits))
    out_steps = out_strides and tuple(out_strides[axis] for axis in (order[0], *order[2:]))
    boxes = tuple(_box(geometry, tiling, shape, group_axis, phases, real, out_steps) for shape in tiling.shapes)
    source, result = boxes[0].source, boxes[0].result
    result_at = source.pixels * source.pitch
    spare_at = result_at + result.pixels * result.pitch
    plan = Plan(
        grid=tiling.grid,
        boxes=boxes,
        filters=filters,
        panels=ceil_div(filters, panel_of(real)),
        depth=channels * geometry.taps,
        length=line.input_size,
        stride=line.stride,
        before=line.before,
        mode=line.mode,
        phase_count=len(phases),
        phases=tuple(phases),
        result_at=result_at,
        spare_at=spare_at,
    )
    ints = max(source.list_space, result.list_space)
    load = Workload(tiling.grid.boxes, total_cycles / tiling.grid.boxes, spare_at + MOST_SUMS * lanes, ints)
    return Planned(plan, load, tuple(order))
