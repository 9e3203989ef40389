"""An operator along one axis, in a form that can be cut anywhere."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from nbconv.core import tiling
from nbconv.core.reaches import Reach
from nbconv.core.shapes import ZEROS, Axis, Shape, ceil_div
from nbconv.core.tables import Pooling, Rule, Taps, window_divisors
from nbconv.core.windows import Windows
from nbconv.ops.borders import Bordered, Map
from nbconv.ops.windows import Window


class Line(NamedTuple):
    """`rule` leads from the positions of `reach` to the outputs. The padding is in the reach, so the rule has none."""

    reach: Reach
    rule: Axis | Windows | Taps

    @classmethod
    def sliding(cls, axis: Axis, counted: tuple[int, int]) -> "Line":
        """`counted` is how much padding, before and after, is present."""
        length = axis.input_size
        return cls(Reach(axis.span, -axis.before, length, axis.mode, -counted[0], length + counted[1]), axis.unpadded)

    @classmethod
    def of(cls, along: Map) -> "Line":
        """For a map whose weights add up to one."""
        if isinstance(along, Bordered):
            (length, before, after, mode), size = along.border, along.border.padded_length
            return cls(Reach(size, -before, length, mode, -before, length + after), along.inner)
        return cls(Reach.whole(along.input_size), scaled_sums(along.windows) if along.windows else along)

    @classmethod
    def unchanged(cls, length: int) -> "Line":
        return cls(Reach.whole(length), Axis(length, length))

    @property
    def size(self) -> int:
        return self.rule.window_count if isinstance(self.rule, Windows) else self.rule.output_size

    @property
    def pattern(self) -> tiling.Pattern:
        """Of the outputs that read no padding."""
        if not isinstance(rule := self.rule, Axis):
            return tiling.Pattern.of(self.taps)
        last = (self.reach.length - self.reach.first - rule.window) // rule.stride
        return tiling.Pattern(ceil_div(-self.reach.first, rule.stride), last + 1, 1, rule.stride)

    def reader(self) -> Callable[[int], int]:
        """A function that says about how many positions so many outputs read."""
        window = self.cut(slice(self.size // 2, self.size // 2 + 1)).reach.size
        return lambda extent: window + ceil_div((extent - 1) * (self.reach.size - window), max(self.size - 1, 1))

    def counts(self) -> np.ndarray:
        """How many positions in each of a pool's windows lie in the array, or in padding that counts."""
        counted = self.reach.low - self.reach.first, self.reach.high - self.reach.first
        return window_divisors(Windows.sliding(cast(Axis, self.rule), counted), np.arange(self.size))

    def cut(self, outputs: slice) -> "Line":
        reach, rule = self
        if outputs == slice(0, self.size):
            return self
        if isinstance(rule, Axis):
            part, first = rule._replace(output_size=outputs.stop - outputs.start).unpadded, outputs.start * rule.stride
            return Line(reach.part(slice(first, first + part.span)), part)
        if isinstance(rule, Windows):
            inputs = rule.stretch(outputs)
            return Line(reach.part(inputs), rule.between(inputs, outputs))
        taps, inputs = rule.narrowed(outputs)
        return Line(reach.part(inputs), taps)

    def share(self, inputs: slice) -> "Line":
        """The part that some inputs have in the outputs."""
        taps = self.taps
        if taps.windows:
            return Line(self.reach.part(inputs), taps.windows.between(inputs, slice(0, self.size)))
        rule = taps if isinstance(taps, Rule) else Rule(taps.input_size, self.size, lambda _: taps, 0, (1, 1))
        return Line(self.reach.part(inputs), rule.share(slice(0, self.size), inputs))

    @property
    def taps(self) -> Taps:
        if isinstance(self.rule, Taps):
            return self.rule
        return Pooling(self.rule if isinstance(self.rule, Windows) else scaled_sums(Windows.sliding(self.rule)))


def scaled_sums(windows: Windows) -> Windows:
    """Any divisor cancels. A power of two rounds nothing, and keeps sums from overflowing."""
    return windows._replace(counted=None, divisor=1 << (windows.longest - 1).bit_length())


def sliding_lines(window: Window, lengths: Shape, ceil_mode: bool, counts_zeros: bool) -> tuple[Line, ...]:
    axes = [window.axis("x", number, length, ceil_mode) for number, length in enumerate(lengths)]
    return tuple(
        Line.sliding(axis, window.pads(number, axis.input_size) if counts_zeros or axis.mode != ZEROS else (0, 0))
        for number, axis in enumerate(axes)
    )


def pieces(lines: Sequence[Line], most: int) -> list[tuple[Line, ...]]:
    """Shares of a lone window, each of which reads at most so many elements. Dilated and padded axes stay whole."""
    sizes = [line.reach.size for line in lines]
    units = [
        size if (isinstance(line.rule, Axis) and line.rule.dilation > 1) or size > 2 * line.reach.length else 1
        for line, size in zip(lines, sizes, strict=True)
    ]
    extents = tiling.halved(sizes, lambda _: 1, lambda extents: math.prod(extents) <= most, units)
    shares = (
        [line.share(slice(start, min(start + extent, size))) for start in range(0, size, extent)]
        for line, size, extent in zip(lines, sizes, extents, strict=True)
    )
    return list(itertools.product(*shares))
