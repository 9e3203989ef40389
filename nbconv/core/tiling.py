"""Cuts work into tiles: chooses their size, and plans one tile for each run of tiles that are alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nbconv.core.program import Program
from nbconv.core.shapes import Shape, ceil_div, round_up
from nbconv.core.tables import Rule, Taps
from nbconv.core.views import View

Box = tuple[slice, ...]  # a part of an array: a slice along each axis
Views = Sequence[View | None]

_PLANE_ELEMENTS = 1 << 20


def halved(
    extents: Sequence[int],
    cost: Callable[[Shape], float],
    fits: Callable[[Shape], bool],
    units: Sequence[int] = (),
    most_growth: float = math.inf,
) -> Shape:
    """Halve a tile until it fits, each time along the axis that leaves the least `cost` for the whole array.

    Extents stay multiples of `units`. Of equal choices, the first axis is taken. Halving stops early if it would
    multiply the cost by more than `most_growth`, as it does once a tile is shorter than its windows.
    """
    tile, units = tuple(extents), units or [1] * len(extents)
    while not fits(tile):
        choices = [
            (*tile[:axis], round_up(ceil_div(extent, 2), unit), *tile[axis + 1 :])
            for axis, (extent, unit) in enumerate(zip(tile, units, strict=True))
            if extent > unit
        ]
        best = min(choices, key=cost, default=None)
        if best is None or (most_growth < math.inf and cost(best) > most_growth * cost(tile)):
            break
        tile = best
    return tile


class Pattern(NamedTuple):
    """Along one axis: moving a tile on by so many `outputs` moves what it reads by so many `inputs`.

    Nothing else about the tile changes, as long as it lies within the outputs from `start` to `stop`.
    """

    start: int = 0
    stop: int = 1 << 62
    outputs: int = 1
    inputs: int = 1

    @classmethod
    def of(cls, taps: Taps) -> "Pattern":
        if not isinstance(taps, Rule):
            return NO_PATTERN
        return cls(taps.margin, taps.output_size - taps.margin, *taps.period)

    def within(self, start: int, stop: int) -> "Pattern":
        return self._replace(start=max(self.start, start), stop=min(self.stop, stop))


ALIKE, NO_PATTERN = Pattern(), Pattern(0, 0)


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def lengths(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def _runs(part: slice, extent: int, pattern: Pattern) -> Iterator[tuple[slice, int]]:
    """Each run's first tile, and how many tiles it has."""
    if pattern.outputs <= extent < part.stop - part.start:
        extent -= extent % pattern.outputs
    start = part.start
    while start < part.stop:
        is_regular = start >= pattern.start and extent % pattern.outputs == 0
        count = max((min(part.stop, pattern.stop) - start) // extent, 1) if is_regular else 1
        yield slice(start, min(start + extent, part.stop)), count
        start += count * extent


def tiles(
    program: Program, box: Box, extents: Shape, patterns: Sequence[Pattern], inputs: Views, outputs: Views
) -> Iterator[tuple[Box, list[View], list[View]]]:
    """Cover a box of the outputs. Yields the first tile of each run, and the arrays to use in place of the given ones.

    Steps that the caller adds for that tile, on those arrays, are repeated for the whole run. So a plan grows only with
    the tiles that touch an array's ends. An array that is None stays None.
    """

    def along(axis: int, tile: Box, views: list[View | None]) -> Iterator[tuple[Box, list[View], list[View]]]:
        if axis == len(box):
            yield tile, views[: len(inputs)], views[len(inputs) :]  # type: ignore[misc]
            return
        for part, count in _runs(box[axis], extents[axis], patterns[axis]):
            made = part.stop - part.start
            advances = [made // patterns[axis].outputs * patterns[axis].inputs] * len(inputs) + [made] * len(outputs)
            strides = [view.strides[axis] * step if view else 0 for view, step in zip(views, advances, strict=True)]
            with program.repeated(count, views, strides) as moving:
                yield from along(axis + 1, (*tile, part), moving)

    return along(0, (), [*inputs, *outputs])


def slabs(program: Program, extents: Shape, *views: View | None) -> Iterator[list[View]]:
    """Cut arrays alike along their first axes, which they share. Steps are repeated as they are in `tiles`."""
    shape = next(view for view in views if view).shape[: len(extents)]
    for box, _, parts in tiles(program, whole(shape), extents, [ALIKE] * len(extents), [], views):
        yield [part and part[box] for part in parts]


def planes(program: Program, model: View, *others: View | None) -> Iterator[list[View]]:
    """Whole channels of arrays `(N, C, *spatial)`, few enough at a time that a temporary like `model` stays small."""
    count = max(1, _PLANE_ELEMENTS // math.prod(model.shape[2:]))
    return slabs(program, (max(1, count // model.shape[1]), count), model, *others)
