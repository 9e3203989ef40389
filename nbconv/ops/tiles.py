"""Applies maps that need a temporary, for a padded input or for sums yet to be rounded, a tile at a time.

A *box* is a slice along each of the axes `(N, C, *spatial)` of the array that is written.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np

from nbconv.core import lowering, tables
from nbconv.core.program import Program
from nbconv.core.tables import Rule, Taps
from nbconv.core.views import View
from nbconv.ops.borders import Border, Bordered, Map, as_taps, cut_at, inner_of, stretch
from nbconv.ops.rounding import rounded_into

Box = tuple[slice, ...]

_TILE_BYTES = 8 << 20
# What may be left of a tile's temporaries when it is halved: first if that is cheap, and then if it is worth while.
_SHARES_LEFT = (0.55, 0.75)
_ALL = slice(None)


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _halved(box: Box, axis: int) -> list[Box]:
    start, stop = box[axis].start, box[axis].stop
    halves = slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)
    return [(*box[:axis], half, *box[axis + 1 :]) for half in halves]


def _split(box: Box, order: Sequence[int], needs: Callable[[Box], int], room: int) -> Iterator[Box]:
    """A tile that is no longer than its windows stays whole, as its halves would read nearly all of it again."""
    if (needed := needs(box)) > room:
        for share, axis in itertools.product(_SHARES_LEFT, order):
            if _length(box[axis]) > 1 and needs((halves := _halved(box, axis))[0]) <= share * needed:
                for half in halves:
                    yield from _split(half, order, needs, room)
                return
    yield box


def _tiles(program: Program, out: View, middles: Sequence[slice | None], needs: Callable[[Box], int]) -> Iterator[Box]:
    """Boxes that each need few elements of temporaries. An axis that has a middle is cut at both ends of it."""
    order = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))
    room = _TILE_BYTES // (program.real.itemsize * (1 + out.is_complex))
    cuts = (
        cut_at(slice(0, size), middle or slice(0, size))
        for size, middle in zip(out.shape, (None, None, *middles), strict=True)
    )
    for box in itertools.product(*cuts) if out.size else ():
        yield from _split(box, order, needs, room)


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
        target = slice(part.start - places.start, part.stop - places.start)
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
        return
    with rounded_into(program, out) as sums:
        program.resample(x, taps, sums)


def resample(program: Program, x: View, maps: Sequence[Map], out: View, take_max: bool = False) -> None:
    """As `Program.resample`. Sums that go into integers are rounded, and saturate."""
    rounds, channels = out.is_whole and not take_max, x.shape[1]
    if not rounds and (taps := as_taps(maps, channels)) is not None:
        _apply(program, x, taps, out, take_max)
        return
    inners = list(map(inner_of, maps))

    def needs(box: Box) -> int:
        places = list(map(stretch, inners, box[2:]))
        is_padded = None in map(_own_elements, maps, places)
        return is_padded * math.prod(map(_length, (*box[:2], *places))) + rounds * math.prod(map(_length, box))

    middles = [along.middle() if isinstance(along, Bordered) and along.is_long(channels) else None for along in maps]
    for box in _tiles(program, out, middles, needs):
        with program.scope():
            source = _padded(program, x[box[:2]], maps, list(map(stretch, inners, box[2:])), take_max)
            _apply(program, source, list(map(_excerpt, inners, box[2:])), out[box], take_max)


class _Folding:
    """Along one axis, the places whose gradients add up to those of the elements."""

    def __init__(self, along: Map) -> None:
        self.spreading = inner_of(along).transposed
        self.border = along.border if isinstance(along, Bordered) else Border(along.input_size, 0, 0, 0)
        self._padding = np.r_[: self.border.before, self.border.inside.stop : self.border.padded_length]
        self._originals = self.border.sources(self._padding)

    def middle(self) -> slice:
        """Elements of which no copy is made."""
        width = max(self.border.before, self.border.after) + 1
        return slice(width, max(self.border.length - width, width))

    def copies(self, elements: slice) -> np.ndarray:
        return self._padding[(elements.start <= self._originals) & (self._originals < elements.stop)]

    def fold(self, elements: slice) -> tuple[Taps, list[tuple[slice, slice]]]:
        """The map to some elements from runs of places, laid end to end; and each run, with where it is laid."""
        own = slice(elements.start + self.border.before, elements.stop + self.border.before)
        if not len(copies := self.copies(elements)):
            return tables.identity(_length(own)), [(own, slice(0, _length(own)))]
        places = np.union1d(copies, np.arange(own.start, own.stop))
        owners = self.border.sources(places) - elements.start
        edges = [*np.flatnonzero(np.diff(places, prepend=-2) > 1).tolist(), len(places)]
        runs = [(slice(int(places[i]), int(places[j - 1]) + 1), slice(i, j)) for i, j in itertools.pairwise(edges)]
        return Taps.from_entries(len(places), _length(own), owners, np.arange(len(places)), 1), runs


def transpose(program: Program, dy: View, maps: Sequence[Map], dx: View) -> None:
    """The transpose of `resample`, on real views."""
    if (taps := as_taps(maps, dx.shape[1])) is not None:
        program.resample(dy, [axis.transposed for axis in taps], dx)
        return
    foldings = list(map(_Folding, maps))
    spreadings = [folding.spreading for folding in foldings]

    def needs(box: Box) -> int:
        copies = [0, 0, *map(len, map(_Folding.copies, foldings, box[2:]))]
        return any(copies) * math.prod(_length(part) + count for part, count in zip(box, copies, strict=True))

    is_long = [isinstance(along, Bordered) and along.is_long(dx.shape[1]) for along in maps]
    middles = [folding.middle() if cut else None for folding, cut in zip(foldings, is_long, strict=True)]
    for box in _tiles(program, dx, middles, needs):
        folds, runs = zip(*map(_Folding.fold, foldings, box[2:]), strict=True)
        with program.scope():
            padded = target = dx[box]
            if needs(box):
                shape = (*target.shape[:2], *(fold.input_size for fold in folds))
                padded = program.temporary(shape, channels_last=dx.has_channels_innermost)
            for crossing in itertools.product(*runs):
                places, laid = zip(*crossing, strict=True)
                source = dy[(*box[:2], *map(stretch, spreadings, places))]
                program.resample(source, list(map(_excerpt, spreadings, places)), padded[(_ALL, _ALL, *laid)])
            if padded is not target:
                program.resample(padded, folds, target)
