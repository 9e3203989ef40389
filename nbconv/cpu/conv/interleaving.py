"""Several phases of an input gradient in one direct pass, which gathers `dy` once and stores whole rows."""

from collections.abc import Callable, Sequence
from functools import partial

from nbconv.core.lowering import phase_filter
from nbconv.core.phases import Phase, Phases, positions
from nbconv.core.program import ConvWeights
from nbconv.core.shapes import Axis, ConvGeometry
from nbconv.core.views import View
from nbconv.cpu.conv.direct.plan import Interleaving

_MOST_INTERLEAVED = 4


def suits(phases: Phases) -> bool:
    """The last axis must have all of a few phases. The others must have one each, or a few that are alike."""
    (*outer_axes, line), (*outer, along_line), lines = phases.geometry.axes, phases.by_axis, len(phases.lines())
    if not (1 < len(along_line) == line.stride <= _MOST_INTERLEAVED and line.dilation == 1):
        return False
    return lines == 1 or (lines <= _MOST_INTERLEAVED and all(map(_are_alike, outer_axes, outer)))


def shared_pass(
    phases: Phases, w: ConvWeights
) -> tuple[ConvGeometry, list[ConvWeights], Callable[[View], View], Interleaving]:
    """A window that holds those of the last axis' phases; the filters; which rows of a result they make, and how."""
    (*outer_axes, line), (*outer, along_line) = phases.geometry.axes, phases.by_axis
    before = max(phase.axis.before for phase in along_line)
    taps = tuple(range(before - axis.before, before - axis.before + axis.kernel) for _, _, axis in along_line)
    window = along_line[0].axis._replace(kernel=max(used.stop for used in taps), before=before)
    firsts = [along[0] for along in outer]
    geometry = phases.dense([*firsts, along_line[0]._replace(axis=window)])
    sets = tuple(axis.stride for axis in outer_axes) if len(phases.lines()) > 1 else ()
    rows = partial(_phases_first, axes=outer_axes) if sets else partial(positions, combination=firsts)
    return (
        geometry,
        [phase_filter(w, each) for each in phases.combinations()],
        rows,
        Interleaving(line.input_size, taps, sets),
    )


def _are_alike(axis: Axis, phases: Sequence[Phase]) -> bool:
    """Whether every position has a phase, and all read the same windows, as when the kernel is the stride."""
    return len(phases) == axis.stride and len({phase.axis for phase in phases}) == 1


def _phases_first(out: View, axes: Sequence[Axis]) -> View:
    """Split each of the first spatial axes by phase, and put the phases before the batch. Axis 1 stays the channels."""
    out = out.moveaxis(1, -1)
    for number, axis in enumerate(axes):
        place = 2 * number + 1
        out = out.split(place, (axis.input_size // axis.stride, axis.stride)).moveaxis(place + 1, number)
    return out.moveaxis(-1, 1)
