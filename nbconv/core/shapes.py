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


def even_chunk(count: int, most: int, unit: int) -> int:
    """The multiple of `unit` that cuts `count` into the fewest, most even pieces of about `most` or less."""
    return round_up(ceil_div(count, ceil_div(count, max(most, unit))), unit)


class Axis(NamedTuple):
    """A window sliding along one axis: output `o` reads positions `o * stride + tap * dilation - before`.

    `mode` says what lies outside `range(input_size)`. A negative `before` skips the start of the input.
    """

    input_size: int
    output_size: int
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
        return (self.output_size - 1) * self.stride + self.window

    @property
    def unpadded(self) -> "Axis":
        """The same windows, over an input to which the padding has been added."""
        return Axis(self.span, self.output_size, self.kernel, self.stride, self.dilation)

    @property
    def reads_border(self) -> bool:
        """Whether any window reads padding that stands for input elements."""
        return self.mode != ZEROS and (self.before > 0 or self.span - self.before > self.input_size)


def narrowed(axis: Axis, outputs: slice) -> tuple[Axis, slice]:
    """Some of an axis' outputs, as an axis over only the stretch of the input that they read; and that stretch."""
    part = axis._replace(output_size=outputs.stop - outputs.start, before=axis.before - outputs.start * axis.stride)
    first, stop = -part.before, part.span - part.before
    if part.reads_border:
        # A mirror reaches as far into the input as the window does out of it.
        mirrored = min(first, 2 * axis.input_size - stop - 1), max(stop, 1 - first)
        first, stop = (0, axis.input_size) if axis.mode == CIRCULAR else mirrored
    first = min(max(first, 0), axis.input_size - 1)
    stop = max(min(stop, axis.input_size), first + 1)
    return part._replace(input_size=stop - first, before=part.before + first), slice(first, stop)


def has_empty_window(axis: Axis) -> bool:
    """Whether some window lies wholly in the padding, or steps over the input."""
    if axis.window <= axis.before or (axis.output_size - 1) * axis.stride - axis.before >= axis.input_size:
        return True
    if axis.dilation <= axis.input_size:
        return False
    origins = range(-axis.before, min(0, axis.output_size * axis.stride - axis.before), axis.stride)
    return any(origin % axis.dilation >= axis.input_size for origin in origins)


class ConvGeometry(NamedTuple):
    """A checked convolution. It serves the forward pass and both gradients."""

    batch: int
    groups: int
    channels: int  # read by each group
    filters: int  # made by each group
    axes: tuple[Axis, ...]
    channels_last: bool = False  # the layout that was asked for, whatever the strides; only estimates of time use it

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.groups * self.channels, *(axis.input_size for axis in self.axes))

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.groups * self.filters, *(axis.output_size for axis in self.axes))

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)


def is_winograd(kernel: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether `algorithm="winograd"` may be asked for."""
    return tuple(kernel[-2:]) == (3, 3) and tuple(stride[-2:]) == (1, 1)
