"""Linear maps along one axis, as sparse tables: pooling, upsampling, padding and their transposes."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from nbconv.shapes import CIRCULAR, REFLECT, REPLICATE, SYMMETRIC, Axis, ceil_div


@dataclass(frozen=True, eq=False)
class Taps:
    """Output `o` is the sum of `weights[t] * input[sources[t]]` for `t` in `range(starts[o], starts[o + 1])`.

    No weight is zero, so a NaN reaches only the outputs that use it.
    """

    length: int
    starts: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_entries(cls, length: int, size: int, outputs: Any, sources: Any, weights: Any) -> "Taps":
        """Build from three arrays that broadcast together, in any order."""
        outputs, sources, weights = np.broadcast_arrays(outputs, sources, weights)
        kept = weights != 0
        outputs, sources, weights = outputs[kept], sources[kept], weights[kept]
        order = np.argsort(outputs, kind="stable")
        starts = np.searchsorted(outputs[order], np.arange(size + 1))
        return cls(length, starts.astype(np.int64), sources[order].astype(np.int64), weights[order].astype(np.float64))

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def most(self) -> int:
        """The largest number of taps that one output has."""
        return int(np.diff(self.starts).max())

    @cached_property
    def transposed(self) -> "Taps":
        outputs = np.repeat(np.arange(self.size), np.diff(self.starts))
        return Taps.from_entries(self.size, self.length, self.sources, outputs, self.weights)

    def section(self, outputs: slice) -> "Taps":
        starts = self.starts[outputs.start : outputs.stop + 1]
        entries = slice(starts[0], starts[-1])
        return Taps(self.length, starts - starts[0], self.sources[entries], self.weights[entries])

    def compacted(self) -> tuple["Taps", np.ndarray]:
        """The same map from only the inputs that it uses, and those inputs' positions."""
        used, sources = np.unique(self.sources, return_inverse=True)
        return Taps(len(used), self.starts, sources.astype(np.int64), self.weights), used


_remembered = lru_cache(maxsize=64)


@_remembered
def identity(length: int) -> Taps:
    return Taps.from_entries(length, length, np.arange(length), np.arange(length), 1)


@_remembered
def halving(length: int) -> Taps:
    """Averages of pairs; the last of an odd length stands alone."""
    sources = np.arange(length)
    return Taps.from_entries(
        length, ceil_div(length, 2), sources // 2, sources, np.where(sources < length & -2, 0.5, 1)
    )


@_remembered
def nearest_doubling(size: int) -> Taps:
    outputs = np.arange(size)
    return Taps.from_entries(ceil_div(size, 2), size, outputs, outputs // 2, 1)


@_remembered
def linear_doubling(size: int) -> Taps:
    """Linear interpolation from half the size, rounded up, with the corners aligned."""
    length, intervals = ceil_div(size, 2), max(size - 1, 1)
    outputs = np.arange(size)
    below, remainder = np.divmod(outputs * (length - 1), intervals)
    weights = np.array([intervals - remainder, remainder]) / intervals
    return Taps.from_entries(length, size, outputs, np.array([below, below + 1]), weights)


def border_source(position: int, length: int, mode: int) -> int:
    """The element that a padded position stands for, or -1 for a zero. Kernels compile this too."""
    if 0 <= position < length:
        return position
    if mode == CIRCULAR:
        return position % length
    if mode == REPLICATE:
        return 0 if position < 0 else length - 1
    if mode == SYMMETRIC:
        position %= 2 * length
        return min(position, 2 * length - 1 - position)
    if mode == REFLECT:
        position %= max(2 * length - 2, 1)
        return min(position, 2 * length - 2 - position)
    return -1


@_remembered
def padding(axis: Axis) -> Taps:
    """From the input to the `axis.span` positions that the windows pass over."""
    sources = np.arange(axis.span) - axis.before
    outside = (sources < 0) | (sources >= axis.length)
    sources[outside] = [border_source(position, axis.length, axis.mode) for position in sources[outside].tolist()]
    return Taps.from_entries(axis.length, axis.span, np.arange(axis.span), sources, sources >= 0)
