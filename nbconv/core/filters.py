"""A filter as the back ends take it: windows that slide over an array in turn, and a formula for their results."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nbconv.core.formulas import Formula, read
from nbconv.core.shapes import CIRCULAR, ZEROS, Shape
from nbconv.core.views import DType

# What a pass makes of its window:
#   SUM          the weighted sum, in any order
#   MEAN         the same for weights that add up to one. The result never leaves the range of the window's values.
#   SLOPE        the same for weights that nearly cancel. The value under the largest weight is taken off all others
#                first, so that an offset does not swamp them.
#   ORDERED_SUM  the same with SciPy's order and roundings, which subtract or add mirrored taps before weighing them
#   MAXIMUM, MINIMUM  of the values; if there are weights, each is added to its value first
#   RANK         the value at some place in the sorted window
SUM, MEAN, SLOPE, ORDERED_SUM, MAXIMUM, MINIMUM, RANK = range(7)
# What a term reads: the array; the array with zeros for its missing values; or ones where values are present.
AS_IT_IS, VALUES, PRESENCE = range(3)
_LIGHT_BYTES = 1 << 15


class Pass(NamedTuple):
    """One window, which is either a line along one axis or an array with several."""

    method: int
    axes: Shape
    pads: tuple[tuple[int, int], ...]  # how far it reaches before and after its output, along each of those
    mode: int
    fill: complex = 0.0  # in place of the zeros of mode ZEROS; a back end is given only real ones
    weights: bytes = b""  # float64, as bytes so that passes can be keys. With none, all weigh the same.
    skips_zeros: bool = False  # If so, a weight of zero passes on no NaN.
    footprint: bytes = b""  # bools, which say what a maximum, minimum or rank looks at. With none, it is all.
    rank: int = 0
    percentile: float = 50  # gives the rank where values are left out

    @property
    def window(self) -> Shape:
        return tuple(before + after + 1 for before, after in self.pads)

    @property
    def weight_array(self) -> np.ndarray:
        return np.frombuffer(self.weights).reshape(self.window)

    @property
    def is_extremum(self) -> bool:
        return self.method in (MAXIMUM, MINIMUM)

    @property
    def is_sum(self) -> bool:
        return self.method < MAXIMUM

    @property
    def is_box(self) -> bool:
        """Whether it is the mean, maximum or minimum of a plain line."""
        return not (self.weights or self.footprint or self.method == RANK)

    @property
    def marked(self) -> np.ndarray:
        """The footprint."""
        return (
            np.frombuffer(self.footprint, bool).reshape(self.window) if self.footprint else np.ones(self.window, bool)
        )

    def ranks(self, omits: bool) -> np.ndarray:
        """For each number of values that may be present, the rank to take among them; or -1 for NaN."""
        counts = np.arange(np.count_nonzero(self.marked) + 1)
        return rank_at(self.percentile, counts) if omits else np.where(counts == counts[-1], self.rank, -1)


def rank_at(percentile: float, counts: np.ndarray | int) -> np.ndarray:
    """By SciPy's rule."""
    return np.asarray(np.minimum(np.int64(counts * percentile / 100), counts - 1))


def are_light(passes: Iterable[Pass]) -> bool:
    """Whether so little memory goes with them that caches need not count it."""
    return sum([len(each.weights) + len(each.footprint) for each in passes]) <= _LIGHT_BYTES


class Term(NamedTuple):
    """Passes, each applied to the result of the one before. Those along one axis have the same mode."""

    passes: tuple[Pass, ...]
    imaginary: bool = False  # which part of a complex array it reads
    reading: int = AS_IT_IS

    def borders(self, rank: int) -> tuple[list[int], list[int]]:
        """For each axis: how far from an output its inputs can lie, reflected ones too; and the padding's mode."""
        reaches, modes = [0] * rank, [ZEROS] * rank
        for each in self.passes:
            for axis, pad in zip(each.axes, each.pads, strict=True):
                reaches[axis], modes[axis] = reaches[axis] + max(pad), each.mode
        return reaches, modes

    def reaches_after(self, number: int, rank: int) -> list[int]:
        """Those of the passes that follow this one."""
        return Term(self.passes[number + 1 :]).borders(rank)[0]


class Filter(NamedTuple):
    """The result is `formula`, which reads the terms by their numbers."""

    terms: tuple[Term, ...]
    formula: Formula = read(0)
    # If given, every pass truncates its results, and all but a term's last also wrap them into this integer type.
    whole: DType | None = None
    # Whether NaN counts as missing. So then does what is masked, and a complex number's part if the other part is NaN.
    # A maximum or minimum passes over what is missing.
    omits: bool = False
    faint: float = 0  # Reading VALUES raises the alarm at a smaller one, other than zero.
    # Whether the passes only pick among the input's integers, which have the result's type. They are then never
    # converted. The formula is either the one term, or the first less the second, which wraps round.
    keeps_integers: bool = False


def held_start(start: int, reach: int, count: int, length: int, mode: int) -> int:
    """Where the `count` positions begin that a tile at `start` needs along an axis that is yet to be filtered.

    They hold no padding, but they may wrap round. Kernels compile this too.
    """
    if mode == CIRCULAR and count < length:
        return start - reach
    return min(max(start - reach, 0), length - count)


def held_counts(reaches: Sequence[int], extents: Shape, lengths: Sequence[int]) -> list[int]:
    """The shape of what a pass makes for a tile: all that the later passes, which reach so far, need."""
    along = zip(reaches, extents, lengths, strict=True)
    return [min(extent + 2 * reach, length) if reach else extent for reach, extent, length in along]


class Weighing(NamedTuple):
    """A pass's taps, in the order in which they are added up."""

    positions: np.ndarray  # a row for each tap: where it lies in the window
    weights: np.ndarray
    sign: int = 0  # If not 0, every tap but the first is added to its mirror image times this, and then weighed.

    @property
    def heaviest(self) -> int:
        return int(np.argmax(np.abs(self.weights))) if len(self.weights) else 0


def mirror_sign(weights: np.ndarray, tolerance: float = np.finfo(float).eps.item()) -> int:
    """1 or -1 if the weights after the middle one are those before it, reversed and times that; otherwise 0.

    The tolerance is by default SciPy's.
    """
    middle = len(weights) // 2
    with np.errstate(invalid="ignore"):
        for sign in (1, -1) if len(weights) % 2 else ():
            if np.all(np.abs(weights[:middle] - sign * weights[:middle:-1]) <= tolerance):
                return sign
    return 0


def weighing(one: Pass) -> Weighing:
    """In SciPy's order. Every tap of a box has a weight of 1."""
    count = math.prod(one.window)
    weights = np.frombuffer(one.weights) if one.weights else np.ones(count)
    taps, sign = np.flatnonzero(weights if one.skips_zeros else one.marked), 0
    if one.method == ORDERED_SUM and not one.skips_zeros:
        sign = mirror_sign(weights)
        taps = np.roll(taps[: count // 2 + 1] if sign else taps, 1)
    return Weighing(np.stack(np.unravel_index(taps, one.window), axis=1), weights[taps], sign)
