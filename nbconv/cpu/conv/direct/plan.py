"""The cost of direct convolution, and its boxes and tables."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbconv.core.shapes import ConvGeometry, Shape, ceil_div, even_chunk, round_up
from nbconv.core.views import DType, View
from nbconv.cpu.conv.algorithm import Problem
from nbconv.cpu.conv.direct import dot_products
from nbconv.cpu.conv.direct.dot_products import Terms
from nbconv.cpu.conv.epilogue import SPARE
from nbconv.cpu.conv.split import Split, filter_chunk, forward_split, gradient_split
from nbconv.cpu.jit.records import Ints, Record
from nbconv.cpu.microkernels.dense import block_pitch, lanes_of, multiply_cycles, panel_of
from nbconv.cpu.microkernels.few_filters import TILE_WIDTHS
from nbconv.cpu.microkernels.sparse import Skipping, can_skip, plan_skipping, sparse_width
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.boxes import (
    Footprint,
    Tiling,
    box_axes,
    choose_extents,
    copy_cycles,
    inputs_per_output,
    make_footprint,
    outer_sum,
    reach,
    reach_length,
    whole_span,
    widened,
)
from nbconv.cpu.staging.operands import element_strides
from nbconv.cpu.tuning import CORES, COSTS, TILE_ROWS, TUNING, WANTED_TASKS

_LEAST_PIXELS = 96  # or the weights are read too often
_MOST_PIXELS = 1024
_TASK_ROWS = 6  # Reading a task's weights takes as long as multiplying so many pixels by them.
_GRADIENT_CHANNELS = 128
_SHALLOW = 128
_MOST_SHALLOW_FILTERS = 256


class Interleaving(NamedTuple):
    """Several filters whose results alternate along the last axis, which has `length` elements in all.

    Each uses its own `taps` of the last axis' window. The output may have more axes before its batch,
    of sizes `sets`: then there is such a set of filters for each place along them.
    """

    length: int
    taps: tuple[range, ...]
    sets: Shape = ()


class Variant(NamedTuple):
    """How a forward pass departs from the plain one."""

    has_dots: bool = False  # whether dot products do the filters that fill no panel
    interleaving: Interleaving | None = None
    strides: Shape | None = None  # of the input, in elements, if it is read where it lies
    in_strips: bool = False  # whether a few pixels at a time are made and stored
    has_sink: bool = False  # whether the microkernel stores them
    bundle: int = 1  # groups that a task takes together; its `Split` counts them as one
    halves: bool = False  # whether the input is also averaged over pairs
    is_gradient: bool = False


class Box(Record):
    source: Footprint
    result: Footprint  # with a sink, of the first interleaved filter's outputs alone
    pixels: int  # that each filter makes
    rows: Ints  # where each output's window starts in the source
    columns: Ints  # where each term lies in a window: `[group, part, tap, channel]`; for a gradient `[channel, tap]`
    terms: tuple[Terms, ...]  # the same for each part's dot products, if there are any


class Plan(Record):
    split: Split
    boxes: tuple[Box, ...]
    parts: int  # interleaved filters
    taps: Ints  # of each
    sets: int
    bundle: int
    channels: int  # in each group of a bundle
    filters: int
    wide_filters: int
    strip: int  # pixels to finish at a time, or 0 for all
    has_sink: bool
    in_place: bool
    skipping: tuple[Skipping, ...]  # one if zeros may be skipped
    marks_at: int  # among the ints: whether the staged box's zeros are skipped, and then where it has none
    running_at: int
    result_at: int
    biases_at: int


class Planned(NamedTuple):
    plan: Plan
    load: Workload
    tiling: Tiling


def wide_filters(filters: int, real: DType, has_dots: bool) -> int:
    """How many filters the microkernel takes, counting a last panel's empty places."""
    return filters // panel_of(real) * panel_of(real) if has_dots else round_up(filters, panel_of(real))


def _pixel_cycles(geometry: ConvGeometry, real: DType, has_dots: bool, parts: int, bundle: int) -> float:
    _, _, channels, filters, axes, channels_last = geometry
    wide = wide_filters(filters, real, has_dots)
    products = multiply_cycles(channels * geometry.taps, min(wide, filters), real)
    if filters > wide:
        products += dot_products.cycles(channels, geometry.taps, filters - wide, real)
    # A pointwise layer is mostly read where it lies.
    gathers = inputs_per_output(axes) * (COSTS.gather_in_place if geometry.taps == 1 and not has_dots else 1) / parts
    stores = COSTS.sink_store if channels_last and not has_dots and parts == 1 and filters % lanes_of(real) == 0 else 1
    reading, writing = (copy_cycles(count * bundle, real, channels_last) / bundle for count in (channels, filters))
    return products + gathers * reading + stores * writing


def cycles(problem: Problem, has_dots: bool) -> float:
    """The estimated time of one group, for one of the problem's interleaved phases."""
    geometry, real = problem.geometry, problem.real
    # Groups that fill no vector lose in the microkernel what a bundle saves them in copying.
    is_bundled = problem.is_forward and problem.phases == 1 and not has_dots and geometry.filters >= lanes_of(real)
    bundle = bundle_size(geometry, geometry.channels_last, real) if is_bundled else 1
    pixels = geometry.batch * math.prod(axis.output_size for axis in geometry.axes)
    weights = COSTS.weight_rows * multiply_cycles(geometry.channels * geometry.taps, geometry.filters, real)
    return pixels * _pixel_cycles(geometry, real, has_dots, problem.phases, bundle) + weights


def strides_in_place(geometry: ConvGeometry, x: View, real: DType, variant: Variant) -> Shape | None:
    """`Variant.strides`. A pointwise layer reads each input too few times to repay a copy."""
    is_inside = all(axis.before <= 0 and axis.span - axis.before <= axis.input_size for axis in geometry.axes)
    if not (geometry.taps == 1 and is_inside):
        return None
    if variant.is_gradient:  # Its sums run along the pixels.
        suits = x.strides[-1] == real.itemsize
    elif x.strides[1] == real.itemsize:
        suits = not variant.has_dots or geometry.channels % lanes_of(real) == 0  # Dot products read whole vectors.
    else:
        # Far-apart channels are slow to read, most of all if they compete for the same cache sets.
        is_dense = x.strides[-1] * geometry.axes[-1].stride == real.itemsize
        is_narrow = geometry.filters <= 2 * panel_of(real) and not (variant.has_dots or variant.halves)
        suits = is_dense and is_narrow and x.strides[1] % 1024 > 0
    return element_strides(x, real) if suits else None


def bundle_size(geometry: ConvGeometry, channels_last: bool, real: DType) -> int:
    """`Variant.bundle`. With channels last, one small group would store only a sliver of each pixel."""
    if geometry.channels * geometry.taps > _SHALLOW or 2 * geometry.filters <= lanes_of(real) or not channels_last:
        return 1
    sizes = range(1, _MOST_SHALLOW_FILTERS // geometry.filters + 1)
    return max((size for size in sizes if geometry.groups % size == 0), default=1)


def _source_pitch(channels: int, real: DType) -> int:
    """The microkernel reads inputs one by one, so a few channels can lie close."""
    return channels if channels < lanes_of(real) else block_pitch(channels, real)


def _tiling(
    geometry: ConvGeometry, real: DType, channels: int, filters: int, unit: int = 1, most_pixels: int = 0
) -> Tiling:
    axes = box_axes(geometry)
    all_pixels = math.prod(axis.output_size for axis in axes)
    for_balance = all_pixels * geometry.groups * ceil_div(geometry.filters, filters) // WANTED_TASKS
    most_pixels = most_pixels or min(_MOST_PIXELS, max(2 * _LEAST_PIXELS, for_balance))

    def fits(extents: Shape) -> bool:
        pixels = math.prod(extents)
        inputs = math.prod(reach_length(axis, extent) for axis, extent in zip(axes, extents, strict=True))
        size = (inputs * _source_pitch(channels, real) + pixels * filters) * real.itemsize
        return pixels <= most_pixels and size <= TUNING.block_bytes * (16 if pixels < 2 * _LEAST_PIXELS else 1)

    return Tiling(axes, choose_extents(axes, [1] + [unit] * len(geometry.axes), fits))


def _balanced_tiling(geometry: ConvGeometry, real: DType, filters: int, held: int, unit: int) -> Tiling:
    """A small map makes too few tasks for the cores. Smaller boxes make more, but each reads the weights again."""
    chunks = geometry.groups * ceil_div(geometry.filters, filters)

    def time(tiling: Tiling) -> float:
        """On all cores and on two, multiplied."""
        tasks, each = tiling.grid.boxes * chunks, math.prod(tiling.shapes[0]) + _TASK_ROWS
        return ceil_div(tasks, CORES) * each * ceil_div(tasks, min(CORES, 2)) * each

    found = [_tiling(geometry, real, geometry.channels, held, unit)]
    row = multiply_cycles(geometry.channels * geometry.taps, min(filters, geometry.filters), real)
    while found[-1].grid.boxes * chunks < WANTED_TASKS:
        pixels = math.prod(found[-1].shapes[0])
        if pixels < 4 * _TASK_ROWS or pixels * row < TUNING.parallel_cycles:
            break
        found.append(_tiling(geometry, real, geometry.channels, held, unit, pixels - 1))
        if math.prod(found[-1].shapes[0]) == pixels:
            break
    return min(found, key=time)


def _source(tiling: Tiling, shape: Shape, channels: int, real: DType) -> tuple[Footprint, np.ndarray, list[np.ndarray]]:
    """A box's block, where its windows start there, and where each axis' taps lie in a window."""
    reaches = [reach(axis, extent) for axis, extent in zip(tiling.axes, shape, strict=True)]
    source = tiling.input_footprint(reaches, _source_pitch(channels, real))
    along = list(zip(tiling.axes, shape, reaches, source.steps, strict=True))
    rows = outer_sum(np.arange(extent) * part.output_step * step for _, extent, part, step in along)
    return source, rows, [np.arange(axis.kernel) * part.tap_step * step for axis, _, part, step in along]


def _rows_in_place(tiling: Tiling, shape: Shape, strides: Shape) -> np.ndarray:
    along = zip(tiling.axes, shape, strides[:1] + strides[2:], strict=True)
    return outer_sum(np.arange(extent) * axis.stride * step for axis, extent, step in along)


def _may_skip_zeros(geometry: ConvGeometry, real: DType, variant: Variant) -> bool:
    has_contiguous_channels = not variant.strides or variant.strides[1] == 1
    is_plain = not (variant.has_dots or variant.is_gradient) and variant.bundle == 1
    has_one_window = not variant.interleaving or (variant.has_sink and len(set(variant.interleaving.taps)) == 1)
    return is_plain and has_one_window and has_contiguous_channels and can_skip(geometry, real)


def _plan(
    geometry: ConvGeometry, real: DType, tiling: Tiling, split: Split, boxes: tuple[Box, ...], variant: Variant
) -> Planned:
    source, result, regions = boxes[0].source, boxes[0].result, Regions()
    _, line_taps, sets = _interleaving(geometry, variant)
    regions.reserve(0 if variant.strides else source.pixels * source.pitch + lanes_of(real))
    taps = tuple(geometry.taps // geometry.axes[-1].kernel * len(used) for used in line_taps)
    result_at = regions.reserve(result.pixels * result.pitch + SPARE)
    wide = wide_filters(geometry.filters, real, variant.has_dots)
    tiles = max(TUNING.strip_bytes // (result.pitch * real.itemsize * TILE_ROWS), 2)
    strip = tiles * TILE_ROWS if variant.in_strips else 0
    skipping = (plan_skipping(geometry, split.filter_chunk, real),) if _may_skip_zeros(geometry, real, variant) else ()
    marks_at = max(source.list_space, result.list_space, SPARE)
    plan = Plan(
        split=split,
        boxes=boxes,
        parts=len(taps),
        taps=taps,
        sets=math.prod(sets),
        bundle=variant.bundle,
        channels=geometry.channels,
        filters=geometry.filters,
        wide_filters=wide,
        strip=strip,
        has_sink=variant.has_sink,
        in_place=bool(variant.strides),
        skipping=skipping,
        marks_at=marks_at,
        running_at=regions.reserve(result.pixels * skipping[0].width if skipping else 0),
        result_at=result_at,
        biases_at=regions.reserve(result.pitch),
    )
    chunk = geometry._replace(
        channels=split.channel_chunk // variant.bundle, filters=min(split.filter_chunk, geometry.filters)
    )
    results = boxes[0].pixels * variant.bundle * len(taps) * math.prod(sets)
    box_cycles = results * _pixel_cycles(chunk, real, variant.has_dots, len(taps), variant.bundle)
    ints = marks_at + 1 + (result.pixels * skipping[0].stretches if skipping else 0)
    load = Workload(split.tasks, box_cycles * split.grid.boxes / split.partitions, regions.size, ints)
    return Planned(plan, load, tiling)


def _interleaving(geometry: ConvGeometry, variant: Variant) -> Interleaving:
    return variant.interleaving or Interleaving(geometry.axes[-1].output_size, (range(geometry.axes[-1].kernel),))


@lru_cache(maxsize=8)
def forward_plan(geometry: ConvGeometry, real: DType, variant: Variant) -> Planned:
    (length, line_taps, sets), channels = _interleaving(geometry, variant), geometry.channels
    # Shallow sums are quickly made, so their time goes to the stores, which are faster for whole pixels.
    is_shallow = channels * geometry.taps <= _SHALLOW and not variant.interleaving
    bundle = variant.bundle
    bundled = geometry._replace(
        groups=geometry.groups // bundle, channels=channels * bundle, filters=geometry.filters * bundle
    )
    chunk = filter_chunk(bundled, real, _MOST_SHALLOW_FILTERS) if is_shallow else filter_chunk(bundled, real)
    if not is_shallow and _may_skip_zeros(geometry, real, variant):
        chunk = max(chunk, sparse_width(geometry.filters, real))
    held = chunk if variant.has_sink else chunk * len(line_taps) * math.prod(sets)
    tiling = _balanced_tiling(bundled, real, chunk, held, 1 + variant.halves)
    # A bundled group's last vector runs into the next group's place, which is written after it.
    overrun = -geometry.filters % lanes_of(real) if bundle > 1 else 0
    pitch = block_pitch(min(geometry.filters, chunk) if variant.has_dots else chunk + overrun, real)

    def box(shape: Shape) -> Box:
        (source, rows, (*outer_taps, taps)), channel_step = _source(tiling, shape, bundled.channels, real), 1
        if variant.strides:
            rows, channel_step = _rows_in_place(tiling, shape, variant.strides), variant.strides[1]
        windows = [outer_sum([*outer_taps, taps[used]]) for used in line_taps]
        columns = outer_sum(
            [np.arange(bundle) * channels * channel_step, np.concatenate(windows), np.arange(channels) * channel_step]
        )
        terms: tuple[Terms, ...] = ()
        if variant.has_dots:
            terms = tuple(
                dot_products.list_terms(channels, window, geometry.filters % panel_of(real), real) for window in windows
            )
            rows = np.pad(rows, (0, max(TILE_WIDTHS)))
        *spans, last = *map(whole_span, sets), *tiling.output_footprint(shape, 1).spans
        result = make_footprint([*spans, widened(last, len(line_taps), length)], pitch)
        result = tiling.output_footprint(shape, pitch) if variant.has_sink else result
        return Box(source=source, result=result, pixels=math.prod(shape), rows=rows, columns=columns, terms=terms)

    split = forward_split(bundled, real, tiling.grid, chunk)
    return _plan(geometry, real, tiling, split, tuple(map(box, tiling.shapes)), variant)


@lru_cache(maxsize=8)
def gradient_plan(geometry: ConvGeometry, real: DType, strides: Shape | None) -> Planned:
    """A block of `dy` is one panel wide. `strides` are a `Variant`'s."""
    channels = even_chunk(geometry.channels, _GRADIENT_CHANNELS * (2 if geometry.taps == 1 else 1), lanes_of(real))
    filters = filter_chunk(geometry, real, _GRADIENT_CHANNELS)
    tiling = _tiling(geometry, real, channels, filters)

    def box(shape: Shape) -> Box:
        source, rows, taps = _source(tiling, shape, channels, real)
        rows = _rows_in_place(tiling, shape, strides) if strides else rows
        return Box(
            source=source,
            result=tiling.output_footprint(shape, panel_of(real)),
            pixels=math.prod(shape),
            rows=rows,
            columns=outer_sum([np.arange(channels) * (strides[1] if strides else 1), *taps]),
            terms=(),
        )

    split = gradient_split(geometry, real, tiling.grid, channels, filters, geometry.taps)
    variant = Variant(strides=strides, is_gradient=True)
    return _plan(geometry, real, tiling, split, tuple(map(box, tiling.shapes)), variant)
