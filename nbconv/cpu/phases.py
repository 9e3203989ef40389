"""The input gradient of a strided convolution, as dense convolutions of `dy`: one for each phase of the stride."""

import itertools
from collections.abc import Sequence

from nbconv.backend import Filter
from nbconv.cpu.direct_plan import Interleaving
from nbconv.shapes import Axis, ConvGeometry, Phase, Shape, stride_phases
from nbconv.views import View

_MOST_INTERLEAVED = 4
_ALL = slice(None)


class Phases:
    """`line` lists the last axis' phases, and `outers` each combination of the others'. `w` is grouped."""

    def __init__(self, geometry: ConvGeometry, w: Filter) -> None:
        self._geometry, self._w = geometry, w
        axes = geometry.axes
        phases = [sorted(stride_phases(axis), key=lambda phase: phase.positions.start) for axis in axes]
        self.outers, self.line = list(itertools.product(*phases[:-1])), phases[-1]
        self.leave_gaps = any(
            sum(phase.axis.size for phase in along) < axis.length for along, axis in zip(phases, axes, strict=True)
        )
        self.can_interleave = 1 < len(self.line) == axes[-1].stride <= _MOST_INTERLEAVED and axes[-1].dilation == 1
        self.outers_are_alike = 1 < len(self.outers) <= _MOST_INTERLEAVED and all(map(_are_alike, axes[:-1], phases))

    def dense(self, phase: Sequence[Phase]) -> ConvGeometry:
        batch, groups, channels, filters, _ = self._geometry
        return ConvGeometry(batch, groups, filters, channels, tuple(along.axis for along in phase))

    def weights(self, phase: Sequence[Phase]) -> Filter:
        (weights, key), taps = self._w, (slice(along.taps.start, None, along.taps.step) for along in phase)
        return Filter(
            weights.moveaxis(1, 2)[(_ALL, _ALL, _ALL, *taps)], key and (key, *(along.taps for along in phase))
        )

    def interleaved(
        self, outers: Sequence[Sequence[Phase]], out: View
    ) -> tuple[ConvGeometry, list[Filter], View, Interleaving]:
        """One outer phase, or all if they are alike, with every phase of the line, in one window that holds theirs."""
        *outer_axes, line = self._geometry.axes
        before = max(phase.axis.before for phase in self.line)
        taps = tuple(range(before - axis.before, before - axis.before + axis.kernel) for _, _, axis in self.line)
        window = self.line[0].axis._replace(kernel=max(used.stop for used in taps), before=before)
        shared = self.dense([*outers[0], self.line[0]._replace(axis=window)])
        filters = [self.weights([*outer, phase]) for outer in outers for phase in self.line]
        sets: Shape = tuple(axis.stride for axis in outer_axes) if len(outers) > 1 else ()
        rows = _phases_first(out, outer_axes) if sets else positions(out, outers[0])
        return shared, filters, rows, Interleaving(line.length, taps, sets)


def positions(out: View, phase: Sequence[Phase]) -> View:
    """What a phase of the first spatial axes makes."""
    return out[(_ALL, _ALL, *(along.positions for along in phase))]


def _are_alike(axis: Axis, phases: Sequence[Phase]) -> bool:
    """Whether every position has a phase, and all read the same windows, as when the kernel is the stride."""
    return len(phases) == axis.stride and len({phase.axis for phase in phases}) == 1


def _phases_first(out: View, axes: Sequence[Axis]) -> View:
    """Split each of the first spatial axes by phase, and put the phases before the batch. Axis 1 stays the channels."""
    out = out.moveaxis(1, -1)
    for number, axis in enumerate(axes):
        place = 2 * number + 1
        out = out.split(place, (axis.length // axis.stride, axis.stride)).moveaxis(place + 1, number)
    return out.moveaxis(-1, 1)
