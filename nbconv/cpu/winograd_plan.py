"""Boxes and tables for Winograd convolution.

The last two axes are cut into tiles and transformed. The taps of any axes before them join the
channels in the product's reduction. Under a dilation `d`, a tile's elements are `d` apart, and `d`
tiles interleave.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbconv.cpu.boxes import Footprint, Reach, Tiling, box_axes, choose_extents, outer_sum, reach, reach_length
from nbconv.cpu.epilogue import SPARE
from nbconv.cpu.microkernel import block_pitch, lanes_of, multiply_cycles, panel_of
from nbconv.cpu.records import Ints, Record
from nbconv.cpu.runtime import Regions, Workload
from nbconv.cpu.split import WANTED_TASKS, Split, even_chunk, filter_chunk, forward_split, gradient_split
from nbconv.cpu.target import CACHE_LINE
from nbconv.cpu.winograd_transforms import POINTS, TILE
from nbconv.shapes import Axis, ConvGeometry, Shape, ceil_div
from nbconv.views import DType

_TRANSFORM_CYCLES = 100  # for one tile of one vector of channels, copying included
_INPUT_BYTES = 768 << 10  # a box's transformed inputs, read again for every panel
_LEAST_TILES = 16  # or the weights are read too often
_MOST_TILES = 64
_GRADIENT_TILES = 96
_GRADIENT_CHANNELS = 64


class Tiles(Record):
    """Where the tiles lie in a block."""

    count: int
    corners: Ints
    row_step: int
    column_step: int


class Box(Record):
    source: Footprint
    source_tiles: Tiles
    result: Footprint
    result_tiles: Tiles
    rows: Ints  # where each result tile's inputs start, among one point's transformed inputs
    columns: Ints  # where each channel and outer tap lies from there


class Plan(Record):
    """Transformed inputs are `[point, source tile, channel]`, and products `[point, result tile, filter in panel]`."""

    split: Split
    boxes: tuple[Box, ...]
    outer_taps: int
    input_pitch: int
    input_point_step: int
    product_point_step: int
    block_at: int
    inputs_at: int
    products_at: int
    sums_at: int


class Planned(NamedTuple):
    plan: Plan
    load: Workload
    extents: Shape


def _corners(axis: Axis, extent: int) -> np.ndarray:
    positions = np.arange(extent)
    return positions[positions % (TILE * axis.dilation) < axis.dilation]


def _tile_count(axes: tuple[Axis, ...], extents: Shape) -> int:
    count = math.prod(extents[:-2])
    for axis, extent in zip(axes[-2:], extents[-2:], strict=True):
        whole, rest = divmod(extent, TILE * axis.dilation)
        count *= whole * axis.dilation + min(rest, axis.dilation)
    return count


def _all_tiles(geometry: ConvGeometry) -> int:
    axes = box_axes(geometry)
    return _tile_count(axes, tuple(axis.size for axis in axes))


def _tile_cycles(channels: int, outer_taps: int, filters: int, real: DType) -> float:
    # Channels that fill no vector are copied one by one.
    vectors = sum(
        ceil_div(count, lanes_of(real)) if count >= lanes_of(real) else 2 + count / 3 for count in (channels, filters)
    )
    return POINTS * multiply_cycles(channels * outer_taps, filters, real) + _TRANSFORM_CYCLES * vectors


def cycles(geometry: ConvGeometry, real: DType) -> float:
    """The estimated time of one group; infinite if a dilation makes even the smallest box too large."""
    axes = box_axes(geometry)
    least_pixels = math.prod((TILE + 2) * axis.dilation for axis in axes[-2:]) * geometry.taps // 9
    if least_pixels * block_pitch(geometry.channels, real) * real.itemsize > 4 << 20:
        return math.inf
    # Reading the transformed weights takes as long as multiplying a few tiles by them.
    return max(_all_tiles(geometry), 6) * _tile_cycles(geometry.channels, geometry.taps // 9, geometry.filters, real)


def _tiling(geometry: ConvGeometry, most_tiles: int) -> Tiling:
    axes = box_axes(geometry)
    units = [1] * (len(axes) - 2) + [TILE * axis.dilation for axis in axes[-2:]]

    def fits(extents: Shape) -> bool:
        planes = [reach_length(axis, extent) for axis, extent in zip(axes[:-2], extents, strict=False)]
        return (
            _tile_count(axes, extents) <= most_tiles and _tile_count(axes, (*planes, *extents[-2:])) <= 4 * most_tiles
        )

    return Tiling(axes, choose_extents(axes, units, fits))


def _box(tiling: Tiling, shape: Shape, split: Split, real: DType) -> Box:
    outer_axes, tiled_axes = tiling.axes[:-2], tiling.axes[-2:]
    corners = [_corners(axis, extent) for axis, extent in zip(tiled_axes, shape[-2:], strict=True)]
    whole = [int(c[-1]) + (TILE - 1) * axis.dilation + 1 for axis, c in zip(tiled_axes, corners, strict=True)]
    reaches = [reach(axis, extent) for axis, extent in zip(outer_axes, shape, strict=False)]
    halos = [Reach(np.arange(size + 2 * axis.dilation), 1, 1) for axis, size in zip(tiled_axes, whole, strict=True)]
    source = tiling.input_footprint(reaches + halos, block_pitch(split.channel_chunk, real))
    result = tiling.output_footprint((*shape[:-2], *whole), block_pitch(split.filter_chunk, real))

    def tiles(block: Footprint) -> Tiles:
        positions = [np.arange(span.count) for span in block.spans[:-2]] + corners
        places = outer_sum(p * step for p, step in zip(positions, block.steps, strict=True))
        steps = (axis.dilation * step for axis, step in zip(tiled_axes, block.steps[-2:], strict=True))
        return Tiles(len(places), places, *steps)

    plane = np.arange(len(corners[0]) * len(corners[1])) * source.pitch
    counts = [len(part.positions) for part in reaches]
    steps = [len(plane) * source.pitch * math.prod(counts[i + 1 :]) for i in range(len(counts))]
    along = list(zip(outer_axes, shape, reaches, steps, strict=False))
    rows = outer_sum([*(np.arange(extent) * part.output_step * step for _, extent, part, step in along), plane])
    taps = outer_sum(np.arange(axis.kernel) * part.tap_step * step for axis, _, part, step in along)
    return Box(source, tiles(source), result, tiles(result), rows, outer_sum([np.arange(split.channel_chunk), taps]))


def _plan(geometry: ConvGeometry, real: DType, tiling: Tiling, split: Split, sums: int) -> Planned:
    def odd_lines(count: int) -> int:
        """So that the 36 points of a tile fall into different cache sets."""
        line = CACHE_LINE // real.itemsize
        return (ceil_div(count, line) | 1) * line

    boxes = tuple(_box(tiling, shape, split, real) for shape in tiling.shapes)
    source, result, tiles = boxes[0].source, boxes[0].result, boxes[0].result_tiles.count
    input_step, product_step = odd_lines(boxes[0].source_tiles.count * source.pitch), odd_lines(tiles * panel_of(real))
    regions = Regions()
    regions.reserve(POINTS * lanes_of(real))
    # The source block is spent once it is transformed, so the result block takes its place.
    block_at = regions.reserve(max(source.pixels * source.pitch, result.pixels * result.pitch + SPARE))
    places = [regions.reserve(size) for size in (POINTS * input_step, POINTS * product_step, sums)]
    outer_taps = geometry.taps // 9
    plan = Plan(split, boxes, outer_taps, source.pitch, input_step, product_step, block_at, *places)
    box_cycles = tiles * _tile_cycles(split.channel_chunk, outer_taps, split.filter_chunk, real)
    ints = max(source.list_space, result.list_space, SPARE)
    load = Workload(split.tasks, box_cycles * split.grid.boxes / split.partitions, regions.size, ints)
    return Planned(plan, load, tiling.extents)


@lru_cache(maxsize=256)
def forward_plan(geometry: ConvGeometry, real: DType) -> Planned:
    filters = filter_chunk(geometry, real)
    in_cache = _INPUT_BYTES // (POINTS * geometry.channels * real.itemsize)
    for_balance = _all_tiles(geometry) * geometry.groups * ceil_div(geometry.filters, filters) // WANTED_TASKS
    tiling = _tiling(geometry, max(_LEAST_TILES, min(_MOST_TILES, in_cache, for_balance)))
    split = forward_split(geometry, real, tiling.grid)
    return _plan(geometry, real, tiling, split, 0)


@lru_cache(maxsize=256)
def gradient_plan(geometry: ConvGeometry, real: DType) -> Planned:
    # With few tiles the sums are never carried from box to box, and larger chunks repeat fewer transforms.
    tiles = _all_tiles(geometry)
    most = _GRADIENT_CHANNELS * (2 if tiles <= _GRADIENT_TILES and geometry.filters > 4 * _GRADIENT_CHANNELS else 1)
    channels, filters = even_chunk(geometry.channels, most, lanes_of(real)), filter_chunk(geometry, real, most)
    tiling = _tiling(geometry, min(_GRADIENT_TILES, max(_MOST_TILES, tiles // WANTED_TASKS)))
    split = gradient_split(geometry, real, tiling.grid, channels, filters)
    return _plan(geometry, real, tiling, split, POINTS * (channels * geometry.taps // 9 + 1) * filters)
