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


def nearest_doubling(size: int) -> Taps:
    outputs = np.arange(size)
    return Taps.from_entries(ceil_div(size, 2), size, outputs, outputs // 2, 1)


def linear_doubling(size: int) -> Taps:
    return interpolating(ceil_div(size, 2), size, cubic=False, align_corners=True)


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
    return _copying(np.arange(axis.span) - axis.before, axis)


def _copying(positions: np.ndarray, axis: Axis) -> Taps:
    sources, outside = positions.copy(), (positions < 0) | (positions >= axis.length)
    sources[outside] = [border_source(position, axis.length, axis.mode) for position in positions[outside].tolist()]
    return Taps.from_entries(axis.length, len(sources), np.arange(len(sources)), sources, sources >= 0)


def _spread(length: int, firsts: np.ndarray, counts: np.ndarray, step: int, weights: Any) -> Taps:
    """Output `o` has `counts[o]` taps of one weight, `step` apart from `firsts[o]` on."""
    starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    sources = np.repeat(firsts - starts[:-1] * step, counts) + np.arange(starts[-1]) * step
    return Taps(
        length, starts, sources.astype(np.int64), np.repeat(np.broadcast_to(np.float64(weights), counts.shape), counts)
    )


def _clipped(axis: Axis, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's first position in `range(low, high)`, and how many of its taps lie there."""
    origins = np.arange(axis.size) * axis.stride - axis.before
    first_tap = np.maximum(-((origins - low) // axis.dilation), 0)
    stop_tap = np.minimum(-((origins - high) // axis.dilation), axis.kernel)
    return origins + first_tap * axis.dilation, np.maximum(stop_tap - first_tap, 0)


def window_sums(axis: Axis) -> Taps:
    return _spread(axis.length, *_clipped(axis, 0, axis.length), axis.dilation, 1)


def window_means(axis: Axis, counted: tuple[int, int]) -> Taps:
    """`counted` is how much padding, before and after, counts in the divisor. No window may be empty."""
    divisors = _clipped(axis, -counted[0], axis.length + counted[1])[1]
    return _spread(axis.length, *_clipped(axis, 0, axis.length), axis.dilation, 1 / divisors)


def adaptive_means(length: int, size: int) -> Taps:
    outputs = np.arange(size)
    firsts = outputs * length // size
    counts = -(-(outputs + 1) * length // size) - firsts
    return _spread(length, firsts, counts, 1, 1 / counts)


def unrolling(axis: Axis) -> Taps:
    """Copies the element under each tap of each window to output `tap * axis.size + window`."""
    positions = np.add.outer(np.arange(axis.kernel) * axis.dilation, np.arange(axis.size) * axis.stride)
    return _copying(positions.ravel() - axis.before, axis)


def nearest(length: int, size: int, centred: bool) -> Taps:
    outputs = np.arange(size)
    return Taps.from_entries(length, size, outputs, (2 * outputs + centred) * length // (2 * size), 1)


def _triangle(distance: np.ndarray) -> Any:
    return np.maximum(1 - distance, 0)


def _keys(distance: np.ndarray, slope: float) -> Any:
    """The cubic of R. Keys (1981), whose derivative at distance 1 is `slope`."""
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, slope * (distance - 1) * np.maximum(2 - distance, 0) ** 2)


def interpolating(length: int, size: int, cubic: bool, align_corners: bool) -> Taps:
    """Coordinates are exact fractions, so a tap that should weigh nothing does."""
    outputs = np.arange(size)
    if align_corners:
        numerators, denominator = outputs * (length - 1), max(size - 1, 1)
    else:
        numerators, denominator = (2 * outputs + 1) * length - size, 2 * size
    if not cubic:
        numerators = numerators.clip(0, (length - 1) * denominator)
    sources = numerators // denominator + np.arange(-int(cubic), 2 + cubic)[:, None]
    distances = np.abs(sources * denominator - numerators) / denominator
    weights = _keys(distances, -0.75) if cubic else _triangle(distances)
    return Taps.from_entries(length, size, outputs, sources.clip(0, length - 1), weights)


def antialiasing(length: int, size: int, cubic: bool) -> Taps:
    """The filter widens with the reduction, and is cut off and rescaled at the borders."""
    outputs, radius = np.arange(size), ceil_div(length, size) * (1 + cubic)
    centres = (2 * outputs + 1) * length
    sources = centres // (2 * size) + np.arange(-radius, radius + 1)[:, None]
    distances = np.abs((2 * sources + 1) * size - centres) / (2 * max(length, size))
    weights = (_keys(distances, -0.5) if cubic else _triangle(distances)) * ((sources >= 0) & (sources < length))
    return Taps.from_entries(length, size, outputs, sources, weights / weights.sum(axis=0))
