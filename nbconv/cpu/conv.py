"""Chooses a convolution algorithm, and reduces the input gradient to forward convolutions."""

import itertools
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from nbconv import tables
from nbconv.backend import NO_EPILOGUE, Epilogue, Filter
from nbconv.cpu import depthwise, direct, fft, thin, thin_plan, unrolled, winograd, winograd_plan
from nbconv.cpu.combine import combine
from nbconv.cpu.resample import resample
from nbconv.cpu.steps import Steps
from nbconv.shapes import Axis, ConvGeometry, Phase, Shape, stride_phases
from nbconv.tables import Taps
from nbconv.views import DType, View, any_complex

_SLAB_BYTES = 8 << 20
_LEAST_FFT_TAPS = 32
_MOST_INTERLEAVED = 4
_ALL = slice(None)


def choose_algorithm(geometry: ConvGeometry, real: DType, asked: str, is_complex: bool, has_addend: bool) -> str:
    """Of what `asked` allows, the one estimated to be fastest."""
    if asked == "fft" or (asked == "im2col" and geometry.taps > 1):
        return asked
    cycles = {"direct": direct.cycles(geometry, real)}
    if not (is_complex or has_addend):
        cycles["thin"] = thin_plan.cycles(geometry, real)

    if asked in ("auto", "winograd"):
        cycles["winograd"] = 1.2 * winograd_plan.best_axes(geometry, real)[1]  # It is less exact, so must win clearly.
        if asked == "winograd" and math.isfinite(cycles["winograd"]):
            return asked
    if asked == "auto" and geometry.taps > _LEAST_FFT_TAPS and not has_addend:
        cycles["fft"] = fft.cycles(geometry, real)
    return min(cycles, key=cycles.__getitem__)


_ALGORITHMS = {"direct": direct, "thin": thin, "im2col": unrolled, "winograd": winograd, "fft": fft}


def _choose(steps: Steps, geometry: ConvGeometry, x: View, y: View, epilogue: Epilogue, asked: str) -> str:
    return choose_algorithm(geometry, steps.real, asked, any_complex(x, y), epilogue.addend is not None)


def _module(chosen: str, steps: Steps, geometry: ConvGeometry, y: View) -> ModuleType:
    return depthwise if chosen == "thin" and depthwise.applies(geometry, steps.real, y) else _ALGORITHMS[chosen]


def _grouped(weights: View, groups: int) -> View:
    """As the algorithms take weights: `(groups, filters, channels, *kernel)`."""
    return weights.split(0, (groups, weights.shape[0] // groups))


def _correlate(
    steps: Steps, geometry: ConvGeometry, x: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    chosen = _choose(steps, geometry, x, out, epilogue, algorithm)
    with steps.scope():
        if chosen == "fft" and epilogue.addend:
            sums, addend = (steps.temporary(out.shape, out.is_complex, True) for _ in range(2))
            _correlate(steps, geometry, x, w, sums, NO_EPILOGUE, chosen)
            resample(steps, *epilogue.addend, addend)
            _finish(steps, [sums, addend], epilogue, out)
            return
        _module(chosen, steps, geometry, out).forward(steps, geometry, x, w, out, epilogue)
        if chosen == "fft":
            steps.on_alarm(lambda redo: _correlate(redo, geometry, x, w, out, epilogue, "direct"))


def conv(
    steps: Steps, geometry: ConvGeometry, x: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    _correlate(steps, geometry, x, Filter(_grouped(w.weights, geometry.groups), w.key), out, epilogue, algorithm)


def conv_weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View, algorithm: str) -> None:
    chosen = _choose(steps, geometry, x, dy, NO_EPILOGUE, algorithm)
    with steps.scope():
        module = _module(chosen, steps, geometry, dy)
        module.weight_gradient(steps, geometry, x, dy, _grouped(out, geometry.groups))
        if module in (fft, depthwise):
            steps.on_alarm(lambda redo: direct.weight_gradient(redo, geometry, x, dy, _grouped(out, geometry.groups)))


def conv_input_gradient(
    steps: Steps, geometry: ConvGeometry, dy: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    """One dense convolution for each phase of the stride. An addend is supported only at stride 1."""
    batch, groups, channels, filters, axes = geometry
    if any(axis.reads_border for axis in axes):
        _fold_border(steps, geometry, dy, w, out, epilogue, algorithm)
        return
    phases = [stride_phases(axis) for axis in axes]
    if any(sum(phase.axis.size for phase in along) < axis.length for along, axis in zip(phases, axes, strict=True)):
        _finish(steps, [], epilogue, out)
    transposed = _grouped(w.weights, groups).moveaxis(1, 2)

    def dense(phase: Sequence[Phase]) -> ConvGeometry:
        return ConvGeometry(batch, groups, filters, channels, tuple(along.axis for along in phase))

    def weights(phase: Sequence[Phase]) -> Filter:
        taps = tuple(slice(along.taps.start, None, along.taps.step) for along in phase)
        return Filter(transposed[(_ALL, _ALL, _ALL, *taps)], w.key and (w.key, *(along.taps for along in phase)))

    line, line_phases = axes[-1], sorted(phases[-1], key=_first_position)
    can_interleave = 1 < len(line_phases) == line.stride <= _MOST_INTERLEAVED and line.dilation == 1
    outers = list(itertools.product(*(sorted(along, key=_first_position) for along in phases[:-1])))
    sets: Shape = ()
    for outer in outers:
        rows = out[(_ALL, _ALL, *(along.positions for along in outer))]
        if (
            not can_interleave
            or _choose(steps, dense([*outer, line_phases[0]]), dy, out, epilogue, algorithm) != "direct"
        ):
            for phase in line_phases:
                part = rows[(*[_ALL] * (rows.ndim - 1), phase.positions)]
                _correlate(steps, dense([*outer, phase]), dy, weights([*outer, phase]), part, epilogue, algorithm)
            continue
        if 1 < len(outers) <= _MOST_INTERLEAVED and all(map(_has_equal_phases, axes[:-1], phases)):
            sets, rows = tuple(axis.stride for axis in axes[:-1]), _phases_first(out, axes[:-1])
        before = max(phase.axis.before for phase in line_phases)
        taps = tuple(range(before - axis.before, before - axis.before + axis.kernel) for _, _, axis in line_phases)
        window = line_phases[0].axis._replace(kernel=max(used.stop for used in taps), before=before)
        shared = dense([*outer, line_phases[0]._replace(axis=window)])
        parts = [weights([*each, phase]) for each in (outers if sets else [outer]) for phase in line_phases]
        with steps.scope():
            direct.interleaved(steps, shared, dy, parts, rows, epilogue, direct.Interleaving(line.length, taps, sets))
        if sets:
            return


def _first_position(phase: Phase) -> int:
    return int(phase.positions.start)


def _has_equal_phases(axis: Axis, phases: Sequence[Phase]) -> bool:
    """Whether every position has a phase, and all read the same windows, as when the kernel is the stride."""
    return len(phases) == axis.stride and len({phase.axis for phase in phases}) == 1


def _phases_first(out: View, axes: Sequence[Axis]) -> View:
    """Split each of the first spatial axes by phase, and put the phases before the batch. Axis 1 stays the channels."""
    out = out.moveaxis(1, -1)
    for number, axis in enumerate(axes):
        place = 2 * number + 1
        out = out.split(place, (axis.length // axis.stride, axis.stride)).moveaxis(place + 1, number)
    return out.moveaxis(-1, 1)


def _fold_border(
    steps: Steps, geometry: ConvGeometry, dy: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    """Find the gradient of the padded input, a slab at a time, and add its border to the elements it copies."""
    first, *others = (Axis(axis.span, axis.size, axis.kernel, axis.stride, axis.dilation) for axis in geometry.axes)
    first_fold, *other_folds = (tables.padding(axis).transposed for axis in geometry.axes)
    channels_last, padded_sizes = abs(out.strides[1]) < abs(out.strides[-1]), [axis.length for axis in others]
    rows = max(1, _SLAB_BYTES // (out.shape[1] * math.prod(padded_sizes) * steps.real.itemsize))
    samples = max(1, rows // first.length)

    def resampled(source: View, taps: Sequence[Taps]) -> View:
        shape = (*source.shape[:2], *(axis.size for axis in taps))
        target = steps.temporary(shape, out.is_complex, channels_last)
        resample(steps, source, taps, target)
        return target

    for sample, start in itertools.product(range(0, geometry.batch, samples), range(0, out.shape[2], rows)):
        batch, slab = slice(sample, sample + samples), slice(start, min(start + rows, out.shape[2]))
        target = out[batch, _ALL, slab]
        fold, used = first_fold.section(slab).compacted()
        with steps.scope():
            padded = steps.temporary((*target.shape[:2], len(used), *padded_sizes), out.is_complex, channels_last)
            for run in _runs(used):
                window = first._replace(length=run.stop - run.start, before=int(used[run.start]))
                part = geometry._replace(batch=target.shape[0], axes=(window, *others))
                conv_input_gradient(steps, part, dy[batch], w, padded[_ALL, _ALL, run], NO_EPILOGUE, algorithm)
            if epilogue == NO_EPILOGUE:
                resample(steps, padded, [fold, *other_folds], target)
                continue
            terms = [resampled(padded, [fold, *other_folds])]
            if epilogue.addend:
                addend, (first_taps, *other_taps) = epilogue.addend
                terms.append(resampled(addend[batch], [first_taps.section(slab), *other_taps]))
            _finish(steps, terms, epilogue, target)


def _runs(positions: np.ndarray) -> list[slice]:
    """Cut ascending positions into consecutive runs."""
    starts = np.flatnonzero(np.diff(positions, prepend=-2) > 1).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, len(positions)])]


def _finish(steps: Steps, terms: list[View], epilogue: Epilogue, out: View) -> None:
    if epilogue.bias is not None:
        terms = [*terms, epilogue.bias[(_ALL, *[None] * (out.ndim - 2))]]
    combine(steps, out, [(1, term) for term in terms], epilogue.relu)
