"""The input gradient of a strided convolution, as dense convolutions of `dy`: one for each phase of the stride."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nbconv.core.shapes import Axis, ConvGeometry, ceil_div
from nbconv.core.views import View


class Phase(NamedTuple):
    """The input positions along an axis whose gradients use the same taps, as a dense convolution of `dy`."""

    positions: slice
    taps: range
    axis: Axis


def _stride_phases(axis: Axis) -> list[Phase]:
    """Split the transpose of a zero-padded window. Positions that no tap reaches are in no phase."""
    tap_step = axis.stride // math.gcd(axis.stride, axis.dilation)
    phases = []
    for last_tap in range(max(0, axis.kernel - tap_step), axis.kernel):
        before, first = divmod(last_tap * axis.dilation - axis.before, axis.stride)
        if first < axis.input_size:
            taps = range(last_tap, -1, -tap_step)
            size = ceil_div(axis.input_size - first, axis.stride)
            dense = Axis(axis.output_size, size, len(taps), 1, tap_step * axis.dilation // axis.stride, before)
            phases.append(Phase(slice(first, None, axis.stride), taps, dense))
    return sorted(phases, key=lambda phase: phase.positions.start)


def phase_count(geometry: ConvGeometry) -> int:
    """At most, without listing them."""
    return math.prod(min(axis.stride // math.gcd(axis.stride, axis.dilation), axis.kernel) for axis in geometry.axes)


class Phases(NamedTuple):
    """Every combination of one phase from each axis' list."""

    geometry: ConvGeometry
    by_axis: Sequence[Sequence[Phase]]

    @classmethod
    def of(cls, geometry: ConvGeometry) -> "Phases":
        return cls(geometry, [_stride_phases(axis) for axis in geometry.axes])

    @property
    def leave_gaps(self) -> bool:
        along = zip(self.by_axis, self.geometry.axes, strict=True)
        return any(sum(phase.axis.output_size for phase in phases) < axis.input_size for phases, axis in along)

    def combinations(self) -> list[tuple[Phase, ...]]:
        return list(itertools.product(*self.by_axis))

    def lines(self) -> list["Phases"]:
        """Parts that each have one phase of every axis but the last."""
        *outer, last = self.by_axis
        return [self._replace(by_axis=[*([phase] for phase in each), last]) for each in itertools.product(*outer)]

    def dense(self, combination: Sequence[Phase]) -> ConvGeometry:
        geometry, axes = self.geometry, tuple(phase.axis for phase in combination)
        return geometry._replace(channels=geometry.filters, filters=geometry.channels, axes=axes)


def positions(out: View, combination: Sequence[Phase]) -> View:
    """What these phases of the first spatial axes make."""
    return out[(slice(None), slice(None), *(phase.positions for phase in combination))]
