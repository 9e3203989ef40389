"""Cuts an array into tiles, each with the input around it that a filter reads."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nbconv.core.shapes import Shape, ceil_div

Pads: TypeAlias = Sequence[tuple[int, int]]  # how far windows reach before and after their output, along each axis

SHORT_ROW = 16  # rows shorter than this waste the kernels' vectors
_LONG_ROW = 256  # rows are cut as reluctantly as an axis with a halo this wide
_MOST_INPUTS = 3  # of a tile, as a multiple of the outputs that it should have


class Stretch(NamedTuple):
    """A tile along one axis."""

    outputs: slice
    inputs: slice | np.ndarray  # listed where they wrap round
    halo: tuple[int, int]  # how many inputs lie before and after the outputs


class Tile(NamedTuple):
    stretches: Sequence[Stretch]

    @property
    def outputs(self) -> tuple[slice, ...]:
        return tuple(stretch.outputs for stretch in self.stretches)

    @property
    def halos(self) -> Pads:
        return [stretch.halo for stretch in self.stretches]

    def inputs_in(self, x: np.ndarray) -> np.ndarray:
        """A view, unless they wrap round. Wherever a halo is cut short, this ends where `x` does."""
        inputs = [stretch.inputs for stretch in self.stretches]
        block = x[tuple(each if isinstance(each, slice) else slice(None) for each in inputs)]
        for axis, each in enumerate(inputs):
            if not isinstance(each, slice):
                block = block[(slice(None),) * axis + (each,)]
        return block


def inside(block: np.ndarray, margins: Pads) -> np.ndarray:
    return block[tuple(slice(before, n - after) for n, (before, after) in zip(block.shape, margins, strict=True))]


def tiles(shape: Shape, pads: Pads, modes: Sequence[str], most_elements: int, widest: Pads = ()) -> Iterator[Tile]:
    """Filters that give the same `widest` pads get the same outputs."""
    extents = _extents(shape, widest or pads, most_elements)
    return map(Tile, itertools.product(*map(_stretches, shape, extents, pads, modes)))


def _extents(shape: Shape, pads: Pads, most_elements: int) -> list[int]:
    """Halve the axis that is longest beside its halo, but favour long rows."""
    extents, halos = list(shape), [sum(pad) + 1 for pad in pads]
    halos[-1] = max(halos[-1], _LONG_ROW)

    def halve(axes: list[int]) -> bool:
        if axes:
            axis = max(axes, key=lambda axis: extents[axis] / halos[axis])
            extents[axis] = ceil_div(extents[axis], 2)
        return bool(axes)

    def inputs() -> int:
        return math.prod(min(n, extent + sum(pad)) for n, extent, pad in zip(shape, extents, pads, strict=True))

    # For the cache's sake, tiles shrink only while they are longer than their halos.
    while math.prod(extents) > most_elements:
        if not halve([axis for axis, extent in enumerate(extents) if extent // 2 > sum(pads[axis])]):
            break
    # For memory's sake they go on, but a tile must hold all that a reflection copies.
    while inputs() > _MOST_INPUTS * most_elements:
        if not halve([axis for axis, extent in enumerate(extents) if extent // 2 > max(pads[axis])]):
            break
    return extents


def _stretches(length: int, extent: int, pad: tuple[int, int], mode: str) -> Iterator[Stretch]:
    # The last tile overlaps its neighbour, so that few plans serve them all.
    for start in (*range(0, length - extent, extent), length - extent):
        outputs, first, stop = slice(start, start + extent), start - pad[0], start + extent + pad[1]
        if mode == "circular" and extent < length and (first < 0 or stop > length):
            yield Stretch(outputs, np.arange(first, stop) % length, pad)
        else:
            first, stop = max(first, 0), min(stop, length)
            yield Stretch(outputs, slice(first, stop), (start - first, stop - outputs.stop))
