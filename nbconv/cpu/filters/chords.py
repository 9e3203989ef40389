"""Cuts a footprint into *chords*, which are runs of taps along one axis.

A chord's maximum is that of a few boxes that cover it. The maxima of all boxes of one or two widths are made first, and
all chords share them. So the cost of a disk grows with its radius, and not with its area.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbconv.core.filters import Pass

_SWEEP_TAPS = 2  # Besides its taps, a sweep takes as long as so many more.
_MOST_PARTS = 4  # narrower boxes that one sweep makes a wider one of


class Cover(NamedTuple):
    """The boxes that cover a footprint."""

    axis: int
    widths: tuple[int, ...]  # ascending from 1
    positions: np.ndarray  # a row for each box: where it starts in the window
    kinds: np.ndarray  # for each box, its width's place in `widths`


def widenings(width: int, wanted: int) -> Iterator[tuple[int, list[int]]]:
    """For each sweep on the way: the width that it makes, and where its parts start."""
    while width < wanted:
        wider = min(_MOST_PARTS * width, wanted)
        yield wider, [*range(0, wider - width, width), wider - width]
        width = wider


def widening_taps(widths: Sequence[int]) -> int:
    return sum(len(starts) + _SWEEP_TAPS for pair in itertools.pairwise(widths) for _, starts in widenings(*pair))


def _chords(marked: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each starts, and how long it is."""
    edges = np.argwhere(np.diff(np.moveaxis(marked, axis, -1), prepend=False, append=False))
    return np.insert(edges[::2, :-1], axis, edges[::2, -1], axis=1), edges[1::2, -1] - edges[::2, -1]


def fewest_chords(marked: np.ndarray) -> tuple[int, int]:
    """Their number and their axis, which of equals is the last."""
    counts = [
        np.count_nonzero(np.diff(marked, axis=axis, prepend=False, append=False)) // 2 for axis in range(marked.ndim)
    ]
    return int(min(counts)), marked.ndim - 1 - counts[::-1].index(min(counts))


@lru_cache(maxsize=8)
def cover_of(one: Pass) -> Cover:
    """With the widths that take the fewest taps. Each width needs a block of scratch, so there are at most three."""
    axis = fewest_chords(one.marked)[1]
    starts, lengths = _chords(one.marked, axis)

    def boxes(widths: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each chord, the kind of its boxes and their number."""
        kinds = np.searchsorted(widths, lengths, "right") - 1
        return kinds, -(-lengths // np.array(widths)[kinds])

    useful = np.unique(np.quantile(lengths, [0, 0.03, 0.1, 0.25, 0.5, 0.75], method="lower"))
    candidates = [int(width) for width in useful if width > 1]
    choices = [(1, *chosen) for count in range(3) for chosen in itertools.combinations(candidates, count)]
    widths = min(choices, key=lambda widths: boxes(widths)[1].sum() + widening_taps(widths))
    kinds, counts = boxes(widths)
    chords = np.arange(len(lengths)).repeat(counts)
    numbers, width = np.arange(len(chords)) - (counts.cumsum() - counts)[chords], np.array(widths)[kinds[chords]]
    positions = starts[chords]
    positions[:, axis] += np.minimum(numbers * width, lengths[chords] - width)
    return Cover(axis, widths, positions, kinds[chords])
