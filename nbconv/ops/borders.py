"""Maps along an axis whose padding copies its elements: pools and resizing under a `padding_mode`."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from nbconv.core import tables
from nbconv.core.program import Program
from nbconv.core.shapes import ceil_div
from nbconv.core.tables import EXACT_TAPS, Pooling, Rule, Taps
from nbconv.core.views import View

_MOST_TABLED_TAPS = 12  # along an axis; wider windows are faster by their arithmetic
# A kernel holds all that lies between the taps of an output, in all its channels or in a bundle of rows.
_MOST_HELD, _BUNDLE = 1 << 18, 64


class Border(NamedTuple):
    """An axis with its padding. *Places* count from the start of that padding."""

    length: int
    before: int
    after: int
    mode: int

    @property
    def padded_length(self) -> int:
        return self.before + self.length + self.after

    @property
    def inside(self) -> slice:
        """The places of the axis' own elements."""
        return slice(self.before, self.before + self.length)

    def sources(self, places: np.ndarray) -> np.ndarray:
        """The element that each place holds."""
        sources = places - self.before
        is_copy = (sources < 0) | (sources >= self.length)
        copies, numbers = np.unique(sources[is_copy], return_inverse=True)
        originals = [tables.border_source(position, self.length, self.mode) for position in copies.tolist()]
        sources[is_copy] = np.array(originals, np.int64)[numbers]
        return sources


class Bordered(NamedTuple):
    """Pads an axis, and then applies `inner`."""

    border: Border
    inner: Taps

    @property
    def output_size(self) -> int:
        return self.inner.output_size

    def table(self, outputs: slice) -> Taps:
        """Both steps as one, for some outputs. The taps keep their order, which settles a tie between maxima."""
        part = self.inner.section(outputs)
        return Taps(self.border.length, part.starts, self.border.sources(part.sources), part.weights, part.divisors)

    def middle(self) -> slice:
        """The outputs that read no padding. There may be none."""
        outputs, inside = range(self.output_size), self.border.inside
        start = bisect_left(outputs, True, key=lambda o: stretch(self.inner, slice(o, o + 1)).start >= inside.start)
        stop = bisect_left(outputs, True, key=lambda o: stretch(self.inner, slice(o, o + 1)).stop > inside.stop)
        return slice(start, max(start, stop))

    def is_long(self, channels: int) -> bool:
        """Whether its two ends are too far apart for one table to join them."""
        return max(self.border.length, self.output_size) * max(channels, _BUNDLE) > _MOST_HELD


Map = Taps | Bordered


def stretch(taps: Taps, outputs: slice) -> slice:
    """Holds all the inputs that some outputs of a `Rule` read."""
    if taps.windows:
        return taps.windows.stretch(outputs)
    length, size, reach = taps.input_size, taps.output_size, cast(Rule, taps).reach
    first, stop = outputs.start * length // size - reach, ceil_div((outputs.stop - 1) * length, size) + reach + 1
    return slice(max(first, 0), min(stop, length))


def cut_at(whole: slice, middle: slice) -> list[slice]:
    """What lies before, in and after the middle."""
    edges = [whole.start, *(min(max(edge, whole.start), whole.stop) for edge in (middle.start, middle.stop))]
    return [slice(start, stop) for start, stop in itertools.pairwise([*edges, whole.stop]) if start < stop]


def any_bordered(maps: Sequence[Map]) -> bool:
    return any(isinstance(along, Bordered) for along in maps)


def inner_of(along: Map) -> Taps:
    return along.inner if isinstance(along, Bordered) else along


def as_taps(maps: Sequence[Map], channels: int) -> list[Taps] | None:
    """The same maps as a program takes them, unless their tables would be long or wide."""
    if any_bordered(maps):
        widths = [taps.windows.longest for taps in map(inner_of, maps) if taps.windows]
        if max(widths, default=0) > _MOST_TABLED_TAPS or math.prod(widths) > EXACT_TAPS:
            return None
        if any(isinstance(along, Bordered) and along.is_long(channels) for along in maps):
            return None
    return [along.table(slice(0, along.output_size)) if isinstance(along, Bordered) else along for along in maps]


def _by_parts(along: Map) -> list[tuple[slice, Taps]]:
    """Windows over the whole axis, a few outputs at a time. Only those that read padding are tabled."""
    if not isinstance(along, Bordered):
        return [(slice(None), along)]
    middle, windows = along.middle(), cast(Pooling, along.inner).windows
    return [
        (part, Pooling(windows.between(along.border.inside, part)) if part == middle else along.table(part))
        for part in cut_at(slice(0, along.output_size), middle)
    ]


def argmax(program: Program, x: View, maps: Sequence[Map], indices: View) -> None:
    """As `Program.argmax`. The index of a copy is that of its original."""
    if (taps := as_taps(maps, x.shape[1])) is not None:
        program.argmax(x, taps, indices)
        return
    for parts in itertools.product(*map(_by_parts, maps)):
        box, windows = zip(*parts, strict=True)
        program.argmax(x, windows, indices[(slice(None), slice(None), *box)])
