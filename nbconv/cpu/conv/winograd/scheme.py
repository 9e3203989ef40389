"""Cuts a kernel of any size, stride or dilation into pieces that Winograd's transforms take.

One or two axes are transformed. Along those, a piece has up to five taps of one phase of the stride. A longer
kernel takes several pieces, one tile apart, so that they share transformed inputs. Along any other axis, each tap
is a piece. All pieces join the channels in the product's reduction.

Under a dilation `d`, a tile's elements are `d` apart, and `d` tiles interleave.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbconv.core.shapes import Axis, ConvGeometry, Shape, ceil_div
from nbconv.cpu.conv.winograd.transforms import SIDE
from nbconv.cpu.staging.boxes import box_axes, outer_sum, reach, reach_length

_REPEATED_TAPS = 4  # With tiles of three outputs, such pieces leave no gaps.


class BoxAxis(NamedTuple):
    """What a box holds along an axis. Offsets count input tiles."""

    positions: np.ndarray  # of the input
    input_corners: np.ndarray
    outputs: int
    output_corners: np.ndarray
    output_offsets: np.ndarray
    piece_offsets: np.ndarray


class Spread(NamedTuple):
    """For each output along an axis, `length` positions of the block, `step` apart from its entry in `starts`."""

    starts: np.ndarray
    length: int
    step: int


class Plain(NamedTuple):
    """An axis that is not transformed, and so has tiles of one element."""

    axis: Axis

    @property
    def unit(self) -> int:
        return 1

    @property
    def pieces(self) -> int:
        return self.axis.kernel

    def output_tiles(self, extent: int) -> int:
        return extent

    def input_tiles(self, extent: int) -> int:
        return reach_length(self.axis, extent)

    def stretch(self, extent: int) -> BoxAxis:
        positions, output_step, tap_step = reach(self.axis, extent)
        outputs, taps = np.arange(extent), np.arange(self.axis.kernel)
        return BoxAxis(positions, np.arange(len(positions)), extent, outputs, outputs * output_step, taps * tap_step)

    def windows(self, extent: int) -> Spread:
        _, output_step, tap_step = reach(self.axis, extent)
        return Spread(np.arange(extent) * output_step, self.axis.kernel, tap_step)

    def tile_inputs(self, extent: int) -> Spread:
        return self.windows(extent)


class Transformed(NamedTuple):
    """An axis with a stride or a dilation, but not both, and a kernel longer than the stride."""

    axis: Axis

    @property
    def taps(self) -> int:
        in_a_phase = ceil_div(self.axis.kernel, self.axis.stride)
        return in_a_phase if in_a_phase < SIDE else _REPEATED_TAPS

    @property
    def outputs(self) -> int:
        return SIDE + 1 - self.taps

    @property
    def unit(self) -> int:
        return self.outputs * self.axis.dilation

    def _last_repeat(self, phase: int) -> int:
        return ceil_div(max(ceil_div(self.axis.kernel - phase, self.axis.stride) - self.taps, 0), self.outputs)

    @property
    def pieces(self) -> int:
        longer = self.axis.kernel % self.axis.stride
        return longer * (self._last_repeat(0) + 1) + (self.axis.stride - longer) * (self._last_repeat(longer) + 1)

    def cut(self) -> tuple[np.ndarray, np.ndarray]:
        """Each tap's piece, numbered by repeat and then by phase, and its place in that piece."""
        along, phases = np.divmod(np.arange(self.axis.kernel), self.axis.stride)
        repeats = np.minimum(along // self.outputs, (self.pieces - 1 - phases) // self.axis.stride)
        return repeats * self.axis.stride + phases, along - repeats * self.outputs

    def output_tiles(self, extent: int) -> int:
        return extent // self.unit * self.axis.dilation + min(extent % self.unit, self.axis.dilation)

    def input_tiles(self, extent: int) -> int:
        return (self.output_tiles(extent) + self._last_repeat(0) * self.axis.dilation) * self.axis.stride

    def stretch(self, extent: int) -> BoxAxis:
        stride, dilation, count = self.axis.stride, self.axis.dilation, self.output_tiles(extent)
        numbers = np.arange(self.input_tiles(extent) // stride)
        corners = numbers // dilation * self.unit + numbers % dilation
        inputs = outer_sum([corners * stride, np.arange(stride)])
        positions = np.arange(inputs[-1] + (SIDE - 1) * stride * dilation + 1)
        outputs = int(corners[count - 1]) + (self.outputs - 1) * dilation + 1
        offsets = numbers[:count] * stride, np.arange(self.pieces) * dilation
        return BoxAxis(positions, inputs, outputs, corners[:count], *offsets)

    def windows(self, extent: int) -> Spread:
        return Spread(np.arange(extent) * self.axis.stride, self.axis.kernel, self.axis.dilation)

    def tile_inputs(self, extent: int) -> Spread:
        """All that has a share in an output's rounding error."""
        outputs, stride, dilation = np.arange(extent), self.axis.stride, self.axis.dilation
        corners = outputs // self.unit * self.unit + outputs % dilation
        return Spread(corners * stride, (self._last_repeat(0) * self.outputs + SIDE) * stride, dilation)


class Scheme:
    """A convolution, with the box axes numbered `chosen` transformed."""

    def __init__(self, geometry: ConvGeometry, chosen: Shape) -> None:
        self.chosen, self.points = chosen, int(SIDE ** len(chosen))
        self.axes = box_axes(geometry)
        self.lines = [Transformed(axis) if i in chosen else Plain(axis) for i, axis in enumerate(self.axes)]
        self.transformed = [line for line in self.lines if isinstance(line, Transformed)]
        self.units = tuple(line.unit for line in self.lines)
        self.pieces = math.prod(line.pieces for line in self.lines)
        self.piece_taps = math.prod(line.taps for line in self.transformed)
        self.tile_outputs = math.prod(line.outputs for line in self.transformed)
        self.tiles = self.output_tiles(tuple(axis.output_size for axis in self.axes))

    def output_tiles(self, extents: Shape) -> int:
        return math.prod(line.output_tiles(extent) for line, extent in zip(self.lines, extents, strict=True))

    def input_tiles(self, extents: Shape) -> int:
        return math.prod(line.input_tiles(extent) for line, extent in zip(self.lines, extents, strict=True))

    @cached_property
    def _full(self) -> np.ndarray:
        """Whether each piece has a last row, and a last column. If not, it is zero at that axis' infinite point."""
        full = np.ones((2, *(line.pieces for line in self.lines)), bool)
        for side, number, line in zip((1, 0), self.chosen[::-1], self.transformed[::-1], strict=False):
            pieces, places = line.cut()
            has_last = np.bincount(pieces[places == line.taps - 1], minlength=line.pieces) > 0
            has_last[0] |= not has_last.any()  # No product may be empty.
            np.moveaxis(full[side], number, -1)[...] = has_last
        return full.reshape(2, -1)

    @cached_property
    def order(self) -> np.ndarray:
        """The pieces in the reduction's order, in which those that count at any one point are neighbours."""
        row, column = self._full
        return np.argsort(np.where(row, column, 3 - column), kind="stable")

    @cached_property
    def piece_ranges(self) -> np.ndarray:
        """For each point, the first piece that counts there, and how many do."""
        row, column = self._full[:, self.order]
        finite = np.arange(SIDE) < SIDE - 1
        counted = ((row | finite[:, None, None]) & (column | finite[:, None])).reshape(SIDE * SIDE, -1)[: self.points]
        return np.stack([counted.argmax(axis=1), counted.sum(axis=1)], axis=1)

    def tap_places(self, channels: int) -> np.ndarray:
        """Where `w[channel, *tap]` lies in `[piece, channel, *tap in piece]`."""
        pieces = places = np.zeros(1, np.int64)
        for line in self.lines:
            if isinstance(line, Transformed):
                numbers, within = line.cut()
                places = outer_sum([places * line.taps, within])
            else:
                numbers, places = np.arange(line.pieces), places.repeat(line.pieces)
            pieces = outer_sum([pieces * line.pieces, numbers])
        first = np.argsort(self.order)[pieces] * channels * self.piece_taps + places
        return outer_sum([np.arange(channels) * self.piece_taps, first])


def choices(geometry: ConvGeometry) -> Iterator[Shape]:
    """The sets of box axes that can be transformed."""
    able = [
        number
        for number, axis in enumerate(geometry.axes, 1)
        if axis.kernel > axis.stride and 1 in (axis.stride, axis.dilation)
    ]
    # Of equally good sets, that with the last axes comes first.
    for count in (2, 1):
        yield from reversed(list(itertools.combinations(able[-3:], count)))
