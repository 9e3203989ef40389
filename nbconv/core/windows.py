"""Pooling windows along one axis, described by arithmetic, so that no table need grow with their width."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from nbconv.core.shapes import Axis, ceil_div


class Ranges(NamedTuple):
    """Number `o` runs from `(o * step + start) // scale` up to `(o * step + stop) // scale`."""

    step: int
    start: int
    stop: int
    scale: int = 1

    def first(self, number: int) -> int:
        return (number * self.step + self.start) // self.scale

    def end(self, number: int) -> int:
        return (number * self.step + self.stop) // self.scale

    @property
    def inverse(self) -> "Ranges":
        """For each position, the numbers of the ranges that hold it."""
        shift = self.scale + self.step - 1
        return Ranges(self.scale, shift - self.stop, shift - self.start, self.step)


class Windows(NamedTuple):
    """Windows over `length` positions. Each holds every `dilation`th position of its range that lies inside.

    The map sums each window; its transpose adds each window's value to the window's positions. Either way, a window's
    value is divided by how many of its positions, inside or not, lie within `counted`; or, with none, by `divisor`.
    """

    length: int
    window_count: int
    ranges: Ranges
    dilation: int = 1
    counted: tuple[int, int] | None = None
    divisor: float = 1
    is_transposed: bool = False

    @classmethod
    def sliding(cls, axis: Axis, counted: tuple[int, int] | None = None) -> "Windows":
        ranges = Ranges(axis.stride, -axis.before, axis.window - axis.before)
        return cls(axis.input_size, axis.output_size, ranges, axis.dilation if axis.kernel > 1 else 1, counted)

    @classmethod
    def adaptive(cls, length: int, count: int) -> "Windows":
        step, scale = Fraction(length, count).as_integer_ratio()
        return cls(length, count, Ranges(step, 0, step + scale - 1, scale), counted=(0, length))

    @property
    def sizes(self) -> tuple[int, int]:
        """Of the map's input and output."""
        return (self.window_count, self.length) if self.is_transposed else (self.length, self.window_count)

    @property
    def reads(self) -> Ranges:
        """For each output of the map, the inputs from its first to its last."""
        return self.ranges.inverse if self.is_transposed else self.ranges

    @property
    def is_identity(self) -> bool:
        return self.ranges == Ranges(1, 0, 1) and self.length == self.window_count and self.divisor == 1

    @property
    def longest(self) -> int:
        """No output has more taps."""
        reads, spacing = self.reads, self.dilation
        if self.is_transposed:
            spacing //= math.gcd(self.ranges.step, self.dilation)
        span = ceil_div(reads.stop - reads.start, reads.scale)
        if reads.step % reads.scale == 0:
            span = reads.end(0) - reads.first(0)
        return max(ceil_div(min(span, self.sizes[0]), spacing), 1)

    def stretch(self, outputs: slice) -> slice:
        """The inputs that some outputs read; at least one."""
        first = min(max(self.reads.first(outputs.start), 0), self.sizes[0] - 1)
        return slice(first, max(min(self.reads.end(outputs.stop - 1), self.sizes[0]), first + 1))

    def between(self, inputs: slice, outputs: slice) -> "Windows":
        """The share that these inputs have in these outputs."""
        positions, windows = (outputs, inputs) if self.is_transposed else (inputs, outputs)
        step, start, stop, scale = self.ranges
        shift = windows.start * step - positions.start * scale
        return self._replace(
            length=positions.stop - positions.start,
            window_count=windows.stop - windows.start,
            ranges=Ranges(step, start + shift, stop + shift, scale),
            counted=self.counted and (self.counted[0] - positions.start, self.counted[1] - positions.start),
        )

    def undilated(self) -> Iterator[tuple["Windows", slice, slice]]:
        """Cut dilated windows into sets that share their positions. Yields each, with its inputs and outputs."""
        (step, start, stop, _), dilation = self.ranges, self.dilation
        if dilation == 1:
            yield self, slice(None), slice(None)
            return
        period = dilation // math.gcd(step, dilation)
        for number in range(min(period, self.window_count)):
            first, offset = divmod(number * step + start, dilation)
            if offset < self.length:
                low, high = (ceil_div(edge - offset, dilation) for edge in self.counted or (0, 0))
                windows = self._replace(
                    length=ceil_div(self.length - offset, dilation),
                    window_count=ceil_div(self.window_count - number, period),
                    ranges=Ranges(step * period // dilation, first, first + ceil_div(stop - start, dilation)),
                    dilation=1,
                    counted=self.counted and (low, high),
                )
                positions, numbers = slice(offset, None, dilation), slice(number, None, period)
                yield (windows, numbers, positions) if self.is_transposed else (windows, positions, numbers)
