"""Pooling by windows too wide for tables: one axis at a time, through temporaries, a box of outputs at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from nbconv.core import tiling
from nbconv.core.program import Program
from nbconv.core.shapes import Axis, Shape, ceil_div
from nbconv.core.tables import EXACT_TAPS, Pooling, Taps, identity
from nbconv.core.views import View
from nbconv.core.windows import Windows
from nbconv.cpu.elementwise import combine
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.resample import argmax as walked
from nbconv.cpu.resample import argmax_scans, separable
from nbconv.cpu.resample.scans import scan
from nbconv.cpu.runtime.steps import Steps

_MOST_READS = 12  # of each input along an axis, beyond which a scan is faster
_LONGEST_SEARCH = 1 << 16  # taps in a table for a maximum's index
_TEMPORARY_BYTES = 8 << 20
_LARGEST_FLAT_PLANE = 1 << 16
_SHORTEST_ROW, _MOST_ROW_VECTORS = 64, 4


def _overlaps_a_lot(windows: Windows) -> bool:
    return windows.longest * windows.sizes[1] > _MOST_READS * max(windows.sizes)


def _is_wide(windows: Windows) -> bool:
    return windows.longest > EXACT_TAPS or _overlaps_a_lot(windows)


def _tiles(
    steps: Steps, inputs: Sequence[View], out: View, maps: Sequence[Windows], order: Sequence[int], room: int
) -> Iterator[tuple[list[View], View, list[Windows]]]:
    """Parts of the inputs and the output, and the maps between them, such that no pass makes over `room` elements.

    The passes take the axes in this `order`. A second input gives positions by its offsets, so its tiles all differ.
    """
    maps = [*(Windows.sliding(Axis(size, size)) for size in out.shape[:2]), *maps]

    def reads(extents: Shape) -> list[int]:
        return [
            min(each.reads.end(extent - 1) - each.reads.first(0) + (each.reads.scale > 1), each.sizes[0])
            for each, extent in zip(maps, extents, strict=True)
        ]

    def fits(extents: Shape) -> bool:
        sizes, most = reads(extents), 0
        for axis in order[:-1] or order:
            sizes[axis] = extents[axis]
            most = max(most, math.prod(sizes))
        return most <= room

    extents = tiling.halved(out.shape, lambda extents: math.prod(reads(extents)) / math.prod(extents), fits)
    spatial = (tiling.Pattern.of(Pooling(each)) if len(inputs) == 1 else tiling.NO_PATTERN for each in maps[2:])
    patterns, whole = [tiling.ALIKE, tiling.ALIKE, *spatial], tiling.whole(out.shape)
    for box, sources, (target,) in tiling.tiles(cast(Program, steps), whole, extents, patterns, inputs, [out]):
        read = tuple(map(Windows.stretch, maps, box))
        yield [source[read] for source in sources], target[box], list(map(Windows.between, maps, read, box))[2:]


def _resized(steps: Steps, view: View, axis: int, size: int, dtype: np.dtype[np.int64] | None = None) -> View:
    shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
    return steps.temporary(shape, channels_last=view.has_channels_innermost, dtype=dtype)


def _along(steps: Steps, x: View, axis: int, windows: Windows, out: View, take_max: bool) -> None:
    if not _is_wide(windows):
        taps = [Pooling(windows) if number == axis else identity(size) for number, size in enumerate(x.shape)]
        separable.resample(steps, x, taps[2:], out, take_max)
        return
    if windows.is_transposed and windows.dilation > 1:
        combine(steps, out, [])  # Some positions may be in no window.
    for part, inputs, outputs in windows.undilated():
        _scan_in_rows(steps, x.along(axis, inputs), axis, part, out.along(axis, outputs), take_max)


def _unclipped(windows: Windows) -> range:
    """The outputs that neither end of the axis affects."""
    holding = windows.ranges.inverse
    first, stop = max(holding.end(-1), 0), min(holding.first(windows.length), windows.window_count)
    if windows.is_transposed:
        return range(max(windows.ranges.end(first - 1), 0), min(windows.ranges.first(stop), windows.length))
    return range(first, stop)


def _scan_in_rows(steps: Steps, x: View, axis: int, windows: Windows, out: View, take_max: bool) -> None:
    """A scan's vectors run across lines. Where those are too few, the middle of each is folded into more."""
    middle, (step, _, _, period), lanes = _unclipped(windows), windows.reads, lanes_of(steps.real)
    sharing = ceil_div(windows.longest * period, step)
    rows = min(max(len(middle) // sharing // lanes, 1), _MOST_ROW_VECTORS) * lanes
    row = len(middle) // (rows * period) * period
    if 2 * x.size > lanes * x.shape[axis] or row < _SHORTEST_ROW or not _overlaps_a_lot(windows):
        scan(steps, x, axis, windows, out, take_max)
        return
    for end in (slice(0, middle.start), slice(middle.start + rows * row, out.shape[axis])):
        if end.start < end.stop:
            read = windows.stretch(end)
            scan(steps, x.along(axis, read), axis, windows.between(read, end), out.along(axis, end), take_max)
    made = slice(middle.start, middle.start + row)
    read = windows.stretch(made)
    x = x.along(axis, read).windows(axis, rows, row // period * step, read.stop - read.start)
    out = out.along(axis, made).windows(axis, rows, row, row)
    scan(steps, x, axis + 1, windows.between(read, made), out, take_max)


def _is_global_mean(windows: Windows) -> bool:
    is_whole = windows.ranges.first(0) == 0 and windows.ranges.end(0) == windows.length and windows.dilation == 1
    return (
        windows.window_count == 1 and is_whole and windows.counted == (0, windows.length) and not windows.is_transposed
    )


def _pool_planes(steps: Steps, x: View, out: View, take_max: bool) -> None:
    """Each plane as one window along one axis."""
    plane, out = math.prod(x.shape[2:]), cast(View, out.flattened(2))
    for planes, target in [(x, out)] if x.flattened(2) else tiling.planes(cast(Program, steps), x, out):
        if not x.flattened(2):
            source, planes = planes, steps.temporary(planes.shape, channels_last=x.has_channels_innermost)
            separable.resample(steps, source, list(map(identity, x.shape[2:])), planes, take_max=True)
        scan(steps, cast(View, planes.flattened(2)), 2, Windows.adaptive(plane, 1), target, take_max)


def resample(steps: Steps, x: View, taps: Sequence[Taps], out: View, take_max: bool = False) -> None:
    maps = [axis.windows for axis in taps if axis.windows]
    if not out.size:
        return
    if x.is_complex:
        for imaginary in (False, True):
            resample(steps, x.part(imaginary), taps, out.part(imaginary))
        return
    if len(maps) < len(taps):
        separable.resample(steps, x, taps, out, take_max)
    elif all(map(_is_global_mean, maps)) and (plane := math.prod(x.shape[2:])) <= _LARGEST_FLAT_PLANE:
        if x.has_channels_innermost and x.shape[1] >= lanes_of(steps.real) and (take_max or plane <= EXACT_TAPS):
            separable.resample(steps, x, taps, out, take_max)  # which reads whole pixels where they lie
        else:
            _pool_planes(steps, x, out, take_max)
    elif any(map(_is_wide, maps)) or math.prod(windows.longest for windows in maps) > EXACT_TAPS:
        _axis_by_axis(steps, x, maps, out, take_max)
    else:
        separable.resample(steps, x, taps, out, take_max)


def resample_rounded(steps: Steps, x: View, taps: Sequence[Taps], out: View) -> bool:
    maps = [axis.windows for axis in taps if axis.windows]
    needs_scans = any(map(_is_wide, maps)) or math.prod(windows.longest for windows in maps) > EXACT_TAPS
    if (len(maps) == len(taps) and needs_scans) or not out.size:
        return False
    separable.resample(steps, x, taps, out)
    return True


def _axis_by_axis(steps: Steps, x: View, maps: Sequence[Windows], out: View, take_max: bool) -> None:
    """The axis that shrinks most goes first."""
    changed = (axis for axis, windows in enumerate(maps, 2) if not windows.is_identity)
    order = sorted(changed, key=lambda axis: out.shape[axis] / x.shape[axis]) or [2]
    room = _TEMPORARY_BYTES // steps.real.itemsize if len(order) > 1 else out.size
    for (source,), made, local in _tiles(steps, [x], out, maps, order, room):
        for axis in order:
            target = made if axis == order[-1] else _resized(steps, source, axis, local[axis - 2].sizes[1])
            _along(steps, source, axis, local[axis - 2], target, take_max)
            source = target


def argmax(steps: Steps, x: View, windows: Sequence[Taps], indices: View) -> None:
    """The last axis goes first, so that a tie goes to the first in C order."""
    maps = [axis.windows for axis in windows if axis.windows]
    if (
        not indices.size
        or len(maps) < len(windows)
        or not any(_overlaps_a_lot(each) or each.longest > _LONGEST_SEARCH for each in maps)
    ):
        walked.argmax(steps, x, windows, indices)
        return
    flat = View.contiguous(x.slot, 0, x.shape[2:], np.dtype(np.uint8)).broadcast(x.shape)
    order = range(x.ndim - 1, 1, -1)
    room = _TEMPORARY_BYTES // (2 * indices.dtype.itemsize) if len(order) > 1 else indices.size
    for (values, labels), found, local in _tiles(steps, [x, flat], indices, maps, order, room):
        for axis in order:
            winners = [found]
            if axis != order[-1]:
                winners = [_resized(steps, values, axis, local[axis - 2].window_count, indices.dtype) for _ in range(2)]
            for part, read, made in local[axis - 2].undilated():
                sources = [view.along(axis, read) for view in (values, labels)]
                argmax_scans.search(steps, sources, axis, part, [view.along(axis, made) for view in winners])
            labels, values = winners[0], winners[-1]
