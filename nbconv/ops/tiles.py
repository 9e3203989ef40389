"""Applies maps that need a temporary, for a padded input, sums yet to be rounded or indices, a tile at a time.

A *box* is a slice along each of the axes `(N, C, *spatial)` of the array that is written.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np

from nbconv.core import lowering, tables, tiling
from nbconv.core.program import Move, Program
from nbconv.core.shapes import Shape
from nbconv.core.tables import Pooling, Rule, Taps
from nbconv.core.tiling import ALIKE, Box, Pattern
from nbconv.core.views import View
from nbconv.core.windows import Windows
from nbconv.ops.borders import Border, Bordered, Map, as_taps, cut_at, inner_of, stretch
from nbconv.ops.rounding import rounded_into

_TILE_BYTES = 8 << 20
_INDEX_BYTES = 8
_MOST_GROWTH = 1.5  # of the work, when a tile is halved
_ALL = slice(None)


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _within(part: slice, whole: slice) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _index_room(program: Program) -> int:
    """How many reals would fit in the place of one index."""
    return _INDEX_BYTES // program.real.itemsize


def has_large_planes(pooled: View) -> bool:
    """Whether the indices of a single channel would fill more than a tile."""
    return math.prod(pooled.shape[2:]) * _INDEX_BYTES > _TILE_BYTES


def _tiles(
    program: Program,
    inputs: Sequence[View],
    outputs: Sequence[View | None],
    patterns: Sequence[Pattern],
    middles: Sequence[slice | None],
    needs: Callable[[Box], int],
) -> Iterator[tuple[Box, list[View], list[View]]]:
    """As `tiling.tiles`, with boxes that each need few elements of temporaries.

    An axis that has a middle is first cut at both ends of it.
    """
    out = cast(View, outputs[0])
    room = _TILE_BYTES // (program.real.itemsize * (1 + out.is_complex))
    innermost = min(range(out.ndim), key=lambda axis: (out.shape[axis] == 1, abs(out.strides[axis])))

    def tile_extents(box: Box) -> Shape:
        def needed(extents: Shape) -> int:
            """The tiles at the ends hold the padding."""
            first = tuple(slice(part.start, part.start + n) for part, n in zip(box, extents, strict=True))
            last = tuple(slice(part.stop - n, part.stop) for part, n in zip(box, extents, strict=True))
            return max(needs(first), needs(last))

        def cost(extents: Shape) -> float:
            return needed(extents) / math.prod(extents) * (1 + 1 / extents[innermost])

        return tiling.halved(tiling.lengths(box), cost, lambda extents: needed(extents) <= room, (), _MOST_GROWTH)

    cuts = (
        cut_at(slice(0, size), middle or slice(0, size))
        for size, middle in zip(out.shape, (None, None, *middles), strict=True)
    )
    for box in itertools.product(*cuts) if out.size else ():
        yield from tiling.tiles(program, box, tile_extents(box), [ALIKE, ALIKE, *patterns], inputs, outputs)


def _excerpt(taps: Taps, outputs: slice) -> Taps:
    """Some outputs of a `Rule`, from their `stretch`. Unlike `narrowed`, it never builds a table."""
    rule, read = cast(Rule, taps), stretch(taps, outputs)
    if _length(outputs) == rule.output_size and _length(read) == rule.input_size:
        return rule
    if rule.windows:
        return rule.narrowed(outputs)[0]

    def table(numbers: np.ndarray) -> Taps:
        part = rule.table(numbers + outputs.start)
        return Taps(_length(read), part.starts, part.sources - read.start, part.weights, part.divisors)

    return Rule(_length(read), _length(outputs), table, 3 * rule.reach + 2, rule.period)


def _own_elements(along: Map, places: slice) -> slice | None:
    """Where these places lie in the input; or None, if some are padding."""
    if not isinstance(along, Bordered):
        return places
    start, stop = places.start - along.border.before, places.stop - along.border.before
    return slice(start, stop) if start >= 0 and stop <= along.border.length else None


def _copies(along: Map, places: slice, channels: int) -> Iterator[tuple[slice, Taps, slice]]:
    """What fills these places: stretches of the input, each with a map that picks from it, and where the picks go."""
    is_long = isinstance(along, Bordered) and along.is_long(channels)
    for part in cut_at(places, cast(Bordered, along).border.inside) if is_long else [places]:
        target = _within(part, places)
        if read := _own_elements(along, part):
            yield read, tables.identity(_length(part)), target
        else:
            border, outputs = cast(Bordered, along).border, np.arange(_length(part))
            table = Taps.from_entries(border.length, len(outputs), outputs, border.sources(outputs + part.start), 1)
            picks, read = table.tabled(slice(0, len(outputs)))
            yield read, picks, target


def _padded(program: Program, x: View, maps: Sequence[Map], places: Sequence[slice], take_max: bool) -> View:
    """These places of the padded input: where they lie if that can be, and otherwise in a temporary."""
    own = list(map(_own_elements, maps, places))
    if None not in own:
        return x[(_ALL, _ALL, *own)]
    # No floating type holds every 64-bit integer.
    dtype = x.dtype.newbyteorder("=") if take_max and len(x.exact_parts()) > 1 else None
    padded = program.temporary((*x.shape[:2], *map(_length, places)), x.is_complex, x.has_channels_innermost, dtype)
    for copies in itertools.product(*map(partial(_copies, channels=x.shape[1]), maps, places)):
        reads, picks, targets = zip(*copies, strict=True)
        source, target = x[(_ALL, _ALL, *reads)], padded[(_ALL, _ALL, *targets)]
        if take_max:
            lowering.copy_picked(program, source, picks, target)
        else:
            program.resample(source, picks, target)
    return padded


def _apply(program: Program, x: View, taps: Sequence[Taps], out: View, take_max: bool) -> None:
    if take_max:
        lowering.maxima(program, x, taps, out)
    elif not (out.is_whole and program.resample_rounded(x, taps, out)):
        with rounded_into(program, out) as sums:
            program.resample(x, taps, sums)


def resample(program: Program, x: View, maps: Sequence[Map], out: View, take_max: bool = False) -> None:
    """As `Program.resample`. Sums that go into integers are rounded, and saturate."""
    # How many reals each output needs on its way. Maxima of 64-bit integers are fetched by their indices.
    channels, passing = x.shape[1], int(out.is_whole and not take_max)
    if take_max and len(x.exact_parts()) > 1 and has_large_planes(out):
        passing = _index_room(program)
    if not passing and (taps := as_taps(maps, channels)) is not None:
        _apply(program, x, taps, out, take_max)
        return
    if out.is_whole and not take_max and (taps := as_taps(maps, channels)) and program.resample_rounded(x, taps, out):
        return
    inners = list(map(inner_of, maps))

    def needs(box: Box) -> int:
        places = list(map(stretch, inners, box[2:]))
        is_padded = None in map(_own_elements, maps, places)
        return is_padded * math.prod(map(_length, (*box[:2], *places))) + passing * math.prod(map(_length, box))

    middles = [along.middle() if isinstance(along, Bordered) and along.is_long(channels) else None for along in maps]
    patterns = [Pattern.of(inner_of(along)) for along in maps]
    for number, along in enumerate(maps):
        if isinstance(along, Bordered):
            patterns[number] = patterns[number].within(along.middle().start, along.middle().stop)
    for box, (whole,), (target,) in _tiles(program, [x], [out], patterns, middles, needs):
        source = _padded(program, whole[box[:2]], maps, list(map(stretch, inners, box[2:])), take_max)
        _apply(program, source, list(map(_excerpt, inners, box[2:])), target[box], take_max)


class _Folding:
    """Along one axis, the places whose gradients add up to those of the elements."""

    def __init__(self, along: Map) -> None:
        self.border = along.border if isinstance(along, Bordered) else Border(along.input_size, 0, 0, 0)
        self._padding = np.r_[: self.border.before, self.border.inside.stop : self.border.padded_length]
        self._originals = self.border.sources(self._padding)

    def middle(self) -> slice:
        """Elements of which no copy is made."""
        width = max(self.border.before, self.border.after) + 1
        return slice(width, max(self.border.length - width, width))

    def pattern(self, inner: Taps) -> Pattern:
        """Of the elements that are far from both ends. `inner` leads from the places to the windows."""
        start, stop, outputs, inputs = Pattern.of(inner.transposed)
        # A maximum's search reads a window's length beyond a tile.
        margin = self.middle().start + cast(Rule, inner).reach
        return Pattern(start + margin, stop - self.border.before - self.border.after - margin, outputs, inputs)

    def places(self, elements: slice) -> slice:
        return slice(elements.start + self.border.before, elements.stop + self.border.before)

    def copies(self, elements: slice) -> np.ndarray:
        return np.extract((elements.start <= self._originals) & (self._originals < elements.stop), self._padding)

    def fold(self, elements: slice) -> tuple[Taps, list[tuple[slice, slice]]]:
        """The map to some elements from runs of places, laid end to end; and each run, with where it is laid."""
        own = self.places(elements)
        if not len(copies := self.copies(elements)):
            return tables.identity(_length(own)), [(own, slice(0, _length(own)))]
        places = np.union1d(copies, np.arange(own.start, own.stop))
        owners = self.border.sources(places) - elements.start
        edges = [*np.flatnonzero(np.diff(places, prepend=-2) > 1).tolist(), len(places)]
        runs = [(slice(int(places[i]), int(places[j - 1]) + 1), slice(i, j)) for i, j in itertools.pairwise(edges)]
        return Taps.from_entries(len(places), _length(own), owners, np.arange(len(places)), 1), runs


def _folded(
    program: Program,
    maps: Sequence[Map],
    dy: View,
    x: View | None,
    dx: View,
    fill: Callable[[Box, View, View, View], None],
    fill_needs: Callable[[Box], int] = lambda _: 0,
) -> None:
    """A gradient, from `fill(box, dy, x, target)`, which writes that of a box of the padded input."""
    foldings = list(map(_Folding, maps))

    def padded_size(box: Box) -> int:
        """Zero if no element has a copy."""
        copies = [0, 0, *map(len, map(_Folding.copies, foldings, box[2:]))]
        return any(copies) * math.prod(_length(part) + count for part, count in zip(box, copies, strict=True))

    def needs(box: Box) -> int:
        return padded_size(box) + fill_needs((*box[:2], *map(_Folding.places, foldings, box[2:])))

    is_long = [isinstance(along, Bordered) and along.is_long(dx.shape[1]) for along in maps]
    middles = [folding.middle() if cut else None for folding, cut in zip(foldings, is_long, strict=True)]
    patterns = [folding.pattern(inner_of(along)) for folding, along in zip(foldings, maps, strict=True)]
    for box, (shares,), (whole, source) in _tiles(program, [dy], [dx, x], patterns, middles, needs):
        folds, runs = zip(*map(_Folding.fold, foldings, box[2:]), strict=True)
        padded = target = whole[box]
        if padded_size(box):
            shape = (*target.shape[:2], *(fold.input_size for fold in folds))
            padded = program.temporary(shape, channels_last=dx.has_channels_innermost)
        for crossing in itertools.product(*runs):
            places, laid = zip(*crossing, strict=True)
            fill((*box[:2], *places), shares, source, padded[(_ALL, _ALL, *laid)])
        if padded is not target:
            program.resample(padded, folds, target)


def transpose(program: Program, dy: View, maps: Sequence[Map], dx: View) -> None:
    """The transpose of `resample`, on real views."""
    if (taps := as_taps(maps, dx.shape[1])) is not None:
        program.resample(dy, [axis.transposed for axis in taps], dx)
        return
    spreadings = [inner_of(along).transposed for along in maps]

    def spread(box: Box, dy: View, _: View, target: View) -> None:
        source = dy[(*box[:2], *map(stretch, spreadings, box[2:]))]
        program.resample(source, list(map(_excerpt, spreadings, box[2:])), target)

    _folded(program, maps, dy, None, dx, spread)


def _around(windows: Windows, places: slice) -> tuple[slice, slice]:
    """The windows that may hold these places; and a stretch that covers both them and the places."""
    numbers = windows._replace(is_transposed=True).stretch(places)
    read = windows.stretch(numbers)
    return numbers, slice(min(read.start, places.start), max(read.stop, places.stop))


def maxima_gradient(program: Program, x: View, maps: Sequence[Map], dy: View, dx: View) -> None:
    """Give each window's gradient to its first maximum. A window that lies across tiles is searched for each."""
    windows = [cast(Pooling, inner_of(along)).windows for along in maps]

    def needs(box: Box) -> int:
        numbers, reads = zip(*map(_around, windows, box[2:]), strict=True)
        # The padded input and its gradient; and the indices.
        plane = 2 * math.prod(map(_length, reads)) + _index_room(program) * math.prod(map(_length, numbers))
        return math.prod(map(_length, box[:2])) * plane

    def route(box: Box, dy: View, x: View, target: View) -> None:
        numbers, reads = zip(*map(_around, windows, box[2:]), strict=True)
        source, shares = _padded(program, x[box[:2]], maps, reads, take_max=True), dy[(*box[:2], *numbers)]
        found = lowering.found_maxima(
            program, source, list(map(Pooling, map(Windows.between, windows, reads, numbers)))
        )
        if source.shape == target.shape and target.dtype == program.real:
            program.move_indexed(Move.ADD, shares, found, target)
            return
        sums = program.temporary(source.shape, channels_last=target.has_channels_innermost)
        program.move_indexed(Move.ADD, shares, found, sums)
        own = map(_within, box[2:], reads)
        program.resample(sums[(_ALL, _ALL, *own)], list(map(tables.identity, target.shape[2:])), target)

    _folded(program, maps, dy, x, dx, route, needs)
