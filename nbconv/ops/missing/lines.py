"""An operator along one axis, in a form that can be cut anywhere; and the choice of where to cut."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbconv.core.reaches import Reach
from nbconv.core.shapes import CIRCULAR, Axis, ceil_div
from nbconv.core.tables import Pooling, Taps
from nbconv.core.windows import Windows

_LONG_ROW = 256  # the innermost axis is cut as reluctantly as one with a halo this wide
# How much more may be read once an axis is halved: for the cache's sake, and for memory's.
_SLIGHT_GROWTH, _MOST_GROWTH = 1.15, 1.5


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
    def unchanged(cls, length: int) -> "Line":
        return cls(Reach.whole(length), Axis(length, length))

    @property
    def size(self) -> int:
        return self.rule.window_count if isinstance(self.rule, Windows) else self.rule.output_size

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
        return _shortest_arc(rule.section(outputs))

    def share(self, inputs: slice) -> "Line":
        """The part that some inputs have in the outputs."""
        taps = self.taps
        if taps.windows:
            return Line(self.reach.part(inputs), taps.windows.between(inputs, slice(0, self.size)))
        weights = taps.divided_weights * ((inputs.start <= taps.sources) & (taps.sources < inputs.stop))
        entries = taps.owners, taps.sources - inputs.start, weights
        return Line(self.reach.part(inputs), Taps.from_entries(inputs.stop - inputs.start, self.size, *entries))

    @property
    def taps(self) -> Taps:
        if isinstance(self.rule, Taps):
            return self.rule
        return Pooling(self.rule if isinstance(self.rule, Windows) else scaled_sums(Windows.sliding(self.rule)))


def scaled_sums(windows: Windows) -> Windows:
    """Any divisor cancels. A power of two rounds nothing, and keeps sums from overflowing."""
    return windows._replace(counted=None, divisor=1 << (windows.longest - 1).bit_length())


def _shortest_arc(taps: Taps) -> Line:
    """From only the stretch that the taps read. Across a seam, it runs over the end of the axis into its start."""
    length, used = taps.input_size, np.unique(taps.sources)
    gaps = np.diff(used, prepend=used[-1] - length)
    first, size = int(used[gaps.argmax()]), length + 1 - int(gaps.max())
    reach = Reach.whole(length).part(slice(first, first + size))
    if first + size > length:
        reach = reach._replace(mode=CIRCULAR, high=first + size)
    return Line(reach, Taps(size, taps.starts, (taps.sources - first) % length, taps.weights, taps.divisors))


def _reader(line: Line) -> Callable[[int], int]:
    """About how many positions so many outputs read."""
    window = line.cut(slice(line.size // 2, line.size // 2 + 1)).reach.size
    spare = line.reach.size - window
    return lambda extent: window + ceil_div((extent - 1) * spare, max(line.size - 1, 1))


def tile_extents(lines: Sequence[Line], depths: tuple[int, int], innermost: int, best: int, most: int) -> list[int]:
    """Tiles of `best` elements; or, where windows are wide, of up to `most`; or of a few windows, if that is more.

    `depths` are the elements that a tile has for each position that it reads, and for each that it makes.
    """
    readers, extents = list(map(_reader, lines)), [line.size for line in lines]

    def elements() -> int:
        reads = (read(extent) for read, extent in zip(readers, extents, strict=True))
        return max(depths[0] * math.prod(reads), depths[1] * math.prod(extents))

    def growth(axis: int, minds_rows: bool) -> float:
        read, extent, halo = readers[axis], extents[axis], _LONG_ROW * (minds_rows and axis == innermost)
        return (read(ceil_div(extent, 2)) + read(extent // 2) + 2 * halo) / (read(extent) + halo)

    for room, allowed, minds_rows in ((best, _SLIGHT_GROWTH, True), (most, _MOST_GROWTH, False)):
        while elements() > room:
            axes = [axis for axis, extent in enumerate(extents) if extent > 1 and growth(axis, minds_rows) <= allowed]
            if not axes:
                break
            axis = min(axes, key=lambda axis: growth(axis, True))
            extents[axis] = ceil_div(extents[axis], 2)
    return extents


def cuts(size: int, extent: int) -> list[slice]:
    return [slice(start, min(start + extent, size)) for start in range(0, size, extent)]


def pieces(lines: Sequence[Line], most: int) -> list[tuple[Line, ...]]:
    """Shares of a lone window, each of which reads at most so many elements. Dilated and padded axes stay whole."""
    extents = [line.reach.size for line in lines]
    dense = [
        axis
        for axis, line in enumerate(lines)
        if not (isinstance(line.rule, Axis) and line.rule.dilation > 1) and line.reach.size <= 2 * line.reach.length
    ]
    while math.prod(extents) > most and any(extents[axis] > 1 for axis in dense):
        axis = next(axis for axis in dense if extents[axis] > 1)
        extents[axis] = ceil_div(extents[axis], 2)
    shares = (map(line.share, cuts(line.reach.size, extent)) for line, extent in zip(lines, extents, strict=True))
    return list(itertools.product(*shares))
