"""Geometry records and size rules. All arithmetic is in Python integers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]

MAX_RANK = 5
ZEROS, REFLECT, SYMMETRIC, REPLICATE, CIRCULAR = range(5)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Axis(NamedTuple):
    """A window sliding along one axis: output `o` reads positions `o * stride + tap * dilation - before`.

    `mode` says what lies outside `range(length)`. A negative `before` skips the start of the input.
    """

    length: int
    size: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    mode: int = ZEROS

    @property
    def window(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def span(self) -> int:
        """How many positions lie from the first that is read to the last."""
        return (self.size - 1) * self.stride + self.window

    @property
    def reads_border(self) -> bool:
        """Whether any window reads padding that stands for input elements."""
        return self.mode != ZEROS and (self.before > 0 or self.span - self.before > self.length)


def narrowed(axis: Axis, outputs: slice) -> tuple[Axis, slice]:
    """Some of an axis' outputs, as an axis over only the stretch of the input that they read; and that stretch."""
    part = axis._replace(size=outputs.stop - outputs.start, before=axis.before - outputs.start * axis.stride)
    first, stop = -part.before, part.span - part.before
    if part.reads_border:
        # A mirror reaches as far into the input as the window does out of it.
        mirrored = min(first, 2 * axis.length - stop - 1), max(stop, 1 - first)
        first, stop = (0, axis.length) if axis.mode == CIRCULAR else mirrored
    first = min(max(first, 0), axis.length - 1)
    stop = max(min(stop, axis.length), first + 1)
    return part._replace(length=stop - first, before=part.before + first), slice(first, stop)


def has_empty_window(axis: Axis) -> bool:
    """Whether some window lies wholly in the padding, or steps over the input."""
    if axis.window <= axis.before or (axis.size - 1) * axis.stride - axis.before >= axis.length:
        return True
    if axis.dilation <= axis.length:
        return False
    origins = range(-axis.before, min(0, axis.size * axis.stride - axis.before), axis.stride)
    return any(origin % axis.dilation >= axis.length for origin in origins)


class ConvGeometry(NamedTuple):
    """A checked convolution. It serves the forward pass and both gradients."""

    batch: int
    groups: int
    channels: int  # read by each group
    filters: int  # made by each group
    axes: tuple[Axis, ...]

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.groups * self.channels, *(axis.length for axis in self.axes))

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.groups * self.filters, *(axis.size for axis in self.axes))

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)


def is_winograd(kernel: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether `algorithm="winograd"` may be asked for."""
    return tuple(kernel[-2:]) == (3, 3) and tuple(stride[-2:]) == (1, 1)


class Phase(NamedTuple):
    """The input positions along an axis whose gradients use the same taps, as a dense convolution of `dy`."""

    positions: slice
    taps: range
    axis: Axis


def stride_phases(axis: Axis) -> list[Phase]:
    """Split the transpose of a zero-padded window. Positions that no tap reaches are in no phase."""
    tap_step = axis.stride // math.gcd(axis.stride, axis.dilation)
    phases = []
    for last_tap in range(max(0, axis.kernel - tap_step), axis.kernel):
        before, first = divmod(last_tap * axis.dilation - axis.before, axis.stride)
        if first < axis.length:
            taps = range(last_tap, -1, -tap_step)
            size = ceil_div(axis.length - first, axis.stride)
            dense = Axis(axis.size, size, len(taps), 1, tap_step * axis.dilation // axis.stride, before)
            phases.append(Phase(slice(first, None, axis.stride), taps, dense))
    return phases
