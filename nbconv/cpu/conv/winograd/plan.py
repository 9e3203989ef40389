"""The cost of Winograd convolution, and its boxes and tables."""

import math
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from nbconv.core.shapes import ConvGeometry, Shape, ceil_div, even_chunk, round_up
from nbconv.core.views import DType
from nbconv.cpu.conv.epilogue import SPARE
from nbconv.cpu.conv.split import Split, filter_chunk, forward_split, gradient_split
from nbconv.cpu.conv.winograd.guard import Guard, plan_guard
from nbconv.cpu.conv.winograd.scheme import Plain, Scheme, choices
from nbconv.cpu.conv.winograd.transforms import MOST_POINTS, SIDE, Tile
from nbconv.cpu.jit.records import Ints, Record
from nbconv.cpu.microkernels.dense import block_pitch, lanes_of, multiply_cycles, panel_of
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.boxes import (
    Footprint,
    Reading,
    Tiling,
    choose_extents,
    copy_cycles,
    inputs_per_output,
    outer_sum,
)
from nbconv.cpu.tuning import CACHE_LINE, CORES, COSTS, TILE_ROWS, TUNING, WANTED_TASKS

_LARGEST_INPUT_BYTES = 8 << 20
_MOST_PIECES = 64  # or a gradient's transformed sums grow large
_LARGEST_BLOATED_BYTES = 16 << 20  # of packed weights that are over four times the plain ones
_LEAST_TILES = 16  # or the weights are read too often
_MOST_TILES = 64  # of two axes
_GRADIENT_TILES = 96
_GRADIENT_CHANNELS = 64
_GRADIENT_DEPTH = 256
MENDED_ROWS = 96  # at a time


class Tiles(Record):
    """Where the tiles lie in a block."""

    count: int
    corners: Ints
    shape: Tile


class Box(Record):
    source: Footprint
    source_tiles: Tiles
    result: Footprint
    result_tiles: Tiles
    rows: Ints  # where each result tile's inputs start, among one point's transformed inputs
    columns: Ints  # where each piece and channel lies from there
    guard: Guard


class Plan(Record):
    """Transformed inputs are `[point, source tile, channel]`, and products `[point, result tile, filter in panel]`."""

    split: Split
    boxes: tuple[Box, ...]
    points: int
    pieces: int
    starts: Ints  # for each point, the stretch of `columns` that counts there
    depths: Ints
    input_pitch: int
    input_point_step: int
    product_point_step: int
    block_at: int
    inputs_at: int
    products_at: int
    panels_at: int  # a gradient's transformed sums, or weights that a task packs for itself
    findings_at: int
    mending_at: int  # the forward pass' copies for summing directly, or a gradient's margins
    listed_at: int  # among the ints


class Planned(NamedTuple):
    plan: Plan
    load: Workload
    tiling: Tiling


def _tile_cycles(scheme: Scheme, channels: int, filters: int, real: DType, channels_last: bool = False) -> float:
    def moving(count: int, cycles_per_point: float) -> float:
        transforming = cycles_per_point * scheme.points * ceil_div(count, lanes_of(real))
        return transforming + COSTS.winograd_copy * scheme.tile_outputs * copy_cycles(count, real, channels_last)

    terms = channels * int(scheme.piece_ranges[:, 1].sum()) + COSTS.winograd_sum_terms * scheme.points
    inputs = inputs_per_output(scheme.axes)
    return (
        multiply_cycles(terms, filters, real)
        + inputs * moving(channels, COSTS.winograd_input_point)
        + moving(filters, COSTS.winograd_output_point)
    )


def _input_bytes(scheme: Scheme, extents: Shape, channels: int, real: DType) -> int:
    return scheme.input_tiles(extents) * scheme.points * block_pitch(channels, real) * real.itemsize


def _cycles(geometry: ConvGeometry, real: DType, scheme: Scheme) -> float:
    is_huge = _input_bytes(scheme, scheme.units, geometry.channels, real) > _LARGEST_INPUT_BYTES // 2
    packed = scheme.points * scheme.pieces
    filters = geometry.groups * round_up(geometry.filters, panel_of(real))
    packed_bytes = packed * geometry.channels * filters * real.itemsize
    is_bloated = packed > 4 * geometry.taps and packed_bytes > _LARGEST_BLOATED_BYTES
    if is_huge or is_bloated or scheme.pieces > _MOST_PIECES:
        return math.inf
    # Each box reads the weights again, from a nearer cache than the first did.
    readings = 1 + scheme.tiles / _box_tiles(scheme, geometry.channels, real) / 4
    weights = readings * COSTS.weight_rows * multiply_cycles(packed * geometry.channels, geometry.filters, real)
    tile = _tile_cycles(scheme, geometry.channels, geometry.filters, real, geometry.channels_last)
    return scheme.tiles * tile + weights


@lru_cache(maxsize=8)
def best_scheme(geometry: ConvGeometry, real: DType) -> tuple[Scheme | None, float]:
    """With the estimated time of one group, which is infinite if no scheme fits in memory."""
    schemes = (Scheme(geometry, chosen) for chosen in choices(geometry))
    estimates = ((scheme, _cycles(geometry, real, scheme)) for scheme in schemes)
    return min(estimates, key=lambda estimate: estimate[1], default=(None, math.inf))


def scheme_for(geometry: ConvGeometry, real: DType) -> Scheme:
    return cast(Scheme, best_scheme(geometry, real)[0])


def _tile(sizes: list[int], steps: list[int]) -> Tile:
    return Tile(rows=sizes[0] if len(sizes) > 1 else 1, row_step=steps[0], columns=sizes[-1], column_step=steps[-1])


def piece_tile(scheme: Scheme, real: DType) -> Tile:
    """The taps of one piece and channel, in a panel."""
    taps = [line.taps for line in scheme.transformed]
    return _tile(taps, [taps[-1] * panel_of(real), panel_of(real)])


def _phases(scheme: Scheme) -> int:
    return math.prod(line.axis.stride for line in scheme.transformed)


def _tiling(scheme: Scheme, most_tiles: int, channels: int, real: DType) -> Tiling:
    def fits(extents: Shape) -> bool:
        return (
            scheme.output_tiles(extents) <= most_tiles
            and scheme.input_tiles(extents) <= 4 * most_tiles * _phases(scheme)
            and _input_bytes(scheme, extents, channels, real) <= _LARGEST_INPUT_BYTES
        )

    return Tiling(scheme.axes, choose_extents(scheme.axes, scheme.units, fits))


def _box(scheme: Scheme, tiling: Tiling, shape: Shape, split: Split, real: DType) -> Box:
    along = [line.stretch(extent) for line, extent in zip(scheme.lines, shape, strict=True)]
    reaches = [Reading(each.positions, 1, 1) for each in along]
    source = tiling.input_footprint(reaches, block_pitch(split.channel_chunk, real))
    result = tiling.output_footprint(tuple(each.outputs for each in along), block_pitch(split.filter_chunk, real))

    def placed(numbers: list[np.ndarray], steps: list[int]) -> np.ndarray:
        return outer_sum(each * step for each, step in zip(numbers, steps, strict=True))

    def tiles(block: Footprint, corners: list[np.ndarray], sizes: list[int], is_strided: bool) -> Tiles:
        steps = [block.steps[i] * scheme.axes[i].dilation * scheme.axes[i].stride ** is_strided for i in scheme.chosen]
        return Tiles(
            count=math.prod(map(len, corners)), corners=placed(corners, block.steps), shape=_tile(sizes, steps)
        )

    inputs = tiles(source, [each.input_corners for each in along], [SIDE] * len(scheme.chosen), True)
    outputs = tiles(result, [each.output_corners for each in along], [t.outputs for t in scheme.transformed], False)
    steps = [source.pitch * math.prod(len(each.input_corners) for each in along[i + 1 :]) for i in range(len(along))]
    pieces = placed([each.piece_offsets for each in along], steps)[scheme.order]
    rows = placed([each.output_offsets for each in along], steps)
    return Box(
        source=source,
        source_tiles=inputs,
        result=result,
        result_tiles=outputs,
        rows=rows,
        columns=outer_sum([pieces, np.arange(split.channel_chunk)]),
        guard=plan_guard(scheme, shape, source, result, split.channel_chunk, real),
    )


def _plan(scheme: Scheme, real: DType, tiling: Tiling, split: Split, panel_space: int, is_forward: bool) -> Planned:
    def odd_lines(count: int) -> int:
        """So that the points of a tile fall into different cache sets."""
        line = CACHE_LINE // real.itemsize
        return (ceil_div(count, line) | 1) * line

    boxes = tuple(_box(scheme, tiling, shape, split, real) for shape in tiling.shapes)
    source, result, tiles = boxes[0].source, boxes[0].result, boxes[0].result_tiles.count
    input_step, product_step = odd_lines(boxes[0].source_tiles.count * source.pitch), odd_lines(tiles * panel_of(real))
    regions = Regions()
    regions.reserve(2 * MOST_POINTS * panel_of(real))
    # The source block is spent once it is transformed, so the result block takes its place.
    block_at = regions.reserve(max(source.pixels * source.pitch, result.pixels * result.pitch + SPARE))
    guard, panel = boxes[0].guard, panel_of(real)
    mending = (
        source.pixels * source.pitch + (len(guard.terms) + MENDED_ROWS) * panel if is_forward else split.filter_chunk
    )
    ints = max(source.list_space, result.list_space, SPARE, len(guard.terms))
    starts, depths = (scheme.piece_ranges.T * split.channel_chunk).copy()
    plan = Plan(
        split=split,
        boxes=boxes,
        points=scheme.points,
        pieces=scheme.pieces,
        starts=starts,
        depths=depths,
        input_pitch=source.pitch,
        input_point_step=input_step,
        product_point_step=product_step,
        block_at=block_at,
        inputs_at=regions.reserve(scheme.points * input_step),
        products_at=regions.reserve(scheme.points * product_step),
        panels_at=regions.reserve(panel_space),
        findings_at=regions.reserve(guard.survey_size),
        mending_at=regions.reserve(mending),
        listed_at=ints,
    )
    box_cycles = tiles * _tile_cycles(scheme, split.channel_chunk, split.filter_chunk, real)
    load = Workload(
        split.tasks, box_cycles * split.grid.boxes / split.partitions, regions.size, ints + guard.outputs + MENDED_ROWS
    )
    return Planned(plan, load, tiling)


def _size_factor(scheme: Scheme) -> int:
    """Tiles of one axis are smaller, so a box takes more of them. In a volume, more of them share its outer planes."""
    has_halo = any(isinstance(line, Plain) and line.pieces > 1 for line in scheme.lines)
    return 3 if scheme.points < MOST_POINTS else 2 if has_halo else 1


def _box_tiles(scheme: Scheme, channels: int, real: DType) -> int:
    in_cache = TUNING.transformed_bytes // (scheme.points * _phases(scheme) * channels * real.itemsize)
    return max(_LEAST_TILES, min(_MOST_TILES * _size_factor(scheme), in_cache))


@lru_cache(maxsize=8)
def forward_plan(geometry: ConvGeometry, real: DType, packs: bool) -> Planned:
    """If tasks are to pack their own weights, all tiles are in one box, so that each panel is packed once."""
    scheme, filters = scheme_for(geometry, real), filter_chunk(geometry, real)
    least_tiles = _LEAST_TILES
    if ceil_div(scheme.tiles, least_tiles) * geometry.groups * ceil_div(geometry.filters, filters) < CORES:
        filters, least_tiles = panel_of(real), TILE_ROWS  # An idle core costs more than small tasks do.
    for_balance = scheme.tiles * geometry.groups * ceil_div(geometry.filters, filters) // WANTED_TASKS
    most_tiles = max(least_tiles, min(_box_tiles(scheme, geometry.channels, real), for_balance))
    tiling = _tiling(scheme, _MOST_TILES if packs else most_tiles, geometry.channels, real)
    panel_space = packs * (scheme.points + scheme.piece_taps) * (scheme.pieces * geometry.channels + 1) * panel_of(real)
    return _plan(scheme, real, tiling, forward_split(geometry, real, tiling.grid, filters), panel_space, True)


def packs_in_tasks(geometry: ConvGeometry, real: DType) -> bool:
    """Whether weights that are used once are too many for the cache, and serve few tiles."""
    scheme = scheme_for(geometry, real)
    packed_bytes = scheme.points * scheme.pieces * geometry.channels * geometry.filters * real.itemsize
    whole = tuple(axis.output_size for axis in scheme.axes)
    is_one_box = (
        scheme.tiles <= _MOST_TILES and _input_bytes(scheme, whole, geometry.channels, real) <= _LARGEST_INPUT_BYTES
    )
    return is_one_box and packed_bytes > TUNING.cached_weight_bytes and geometry.filters > filter_chunk(geometry, real)


@lru_cache(maxsize=8)
def gradient_plan(geometry: ConvGeometry, real: DType) -> Planned:
    scheme = scheme_for(geometry, real)
    # With few tiles the sums are never carried from box to box, and larger chunks repeat fewer transforms.
    is_lone = scheme.tiles <= _GRADIENT_TILES and geometry.filters > 4 * _GRADIENT_CHANNELS
    most = _GRADIENT_CHANNELS * (2 if is_lone or scheme.points < MOST_POINTS else 1)
    channels = even_chunk(geometry.channels, min(most, _GRADIENT_DEPTH // scheme.pieces), lanes_of(real))
    channels, filters = min(channels, geometry.channels), filter_chunk(geometry, real, most)
    most_tiles = min(
        _GRADIENT_TILES * (1 if scheme.points == MOST_POINTS else 3), max(_MOST_TILES, scheme.tiles // WANTED_TASKS)
    )
    tiling = _tiling(scheme, most_tiles, channels, real)
    split = gradient_split(geometry, real, tiling.grid, channels, filters, scheme.pieces * scheme.piece_taps)
    return _plan(scheme, real, tiling, split, scheme.points * (channels * scheme.pieces + 1) * filters, False)
