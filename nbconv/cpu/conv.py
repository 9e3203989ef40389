"""Chooses a convolution algorithm, and reduces the input gradient to forward convolutions."""

import itertools
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from nbconv import tables
from nbconv.backend import NO_EPILOGUE, Epilogue, Filter
from nbconv.cpu import depthwise, direct, direct_plan, fft, narrow, thin, thin_plan, unrolled, winograd, winograd_plan
from nbconv.cpu.combine import combine
from nbconv.cpu.phases import Phases, positions
from nbconv.cpu.resample import resample
from nbconv.cpu.steps import Steps
from nbconv.shapes import Axis, ConvGeometry, Phase, ceil_div
from nbconv.tables import Taps
from nbconv.views import DType, View, any_complex

_SLAB_BYTES = 8 << 20
_LEAST_FFT_TAPS = 32
_ALL = slice(None)


def choose_algorithm(
    geometry: ConvGeometry,
    real: DType,
    asked: str,
    is_complex: bool,
    has_addend: bool,
    is_forward: bool,
    phases: int = 1,
) -> str:
    """Of what `asked` allows, the one estimated to be fastest. Direct kernels do `phases` such layers in one pass."""
    if asked == "fft" or (asked == "im2col" and geometry.taps > 1):
        return asked
    cycles = {"direct": direct_plan.cycles(geometry, real, False, phases)}
    if is_forward and narrow.applies(geometry, real):
        cycles["narrow"] = direct_plan.cycles(geometry, real, True, phases)
    if not (is_complex or has_addend):
        cycles["thin"] = thin_plan.cycles(geometry, real)

    if asked in ("auto", "winograd"):
        # It is less exact, so must win clearly.
        cycles["winograd"] = 1.1 * winograd_plan.best_scheme(geometry, real)[1]
        if asked == "winograd" and math.isfinite(cycles["winograd"]):
            return asked
    if asked == "auto" and geometry.taps > _LEAST_FFT_TAPS and not has_addend:
        cycles["fft"] = fft.cycles(geometry, real)
    return min(cycles, key=cycles.__getitem__)


_ALGORITHMS = {"direct": direct, "thin": thin, "im2col": unrolled, "winograd": winograd, "fft": fft}


def _choose(
    steps: Steps, geometry: ConvGeometry, x: View, y: View, epilogue: Epilogue, asked: str, phases: int = 1
) -> str:
    return choose_algorithm(geometry, steps.real, asked, any_complex(x, y), epilogue.addend is not None, True, phases)


def _module(chosen: str, steps: Steps, geometry: ConvGeometry, y: View) -> ModuleType:
    return depthwise if chosen == "thin" and depthwise.applies(geometry, steps.real, y) else _ALGORITHMS[chosen]


def _grouped(weights: View, groups: int) -> View:
    """As the algorithms take weights: `(groups, filters, channels, *kernel)`."""
    return weights.split(0, (groups, weights.shape[0] // groups))


def _grouped_filter(w: Filter, geometry: ConvGeometry) -> Filter:
    return Filter(_grouped(w.weights, geometry.groups), w.key)


def _as_one_row(geometry: ConvGeometry) -> ConvGeometry:
    """A pointwise layer's pixels need no rows, and one long row is cheaper to copy than many short ones."""
    if any(axis._replace(dilation=1) != Axis(axis.size, axis.size, mode=axis.mode) for axis in geometry.axes):
        return geometry
    pixels = math.prod(axis.size for axis in geometry.axes)
    return geometry._replace(axes=(Axis(pixels, pixels),))


def _correlate(
    steps: Steps, geometry: ConvGeometry, x: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    # Chosen for one row even if the views cannot be, so that they get the same bits as their copies.
    flat = geometry if epilogue.addend or algorithm == "fft" else _as_one_row(geometry)
    chosen = _choose(steps, flat, x, out, epilogue, algorithm)
    if chosen == "thin" and geometry.taps == 1 and direct_plan.bundle_size(geometry, out, steps.real) > 1:
        chosen = "direct"  # It needs no transposition here, and adds the terms in the same order.
    if flat != geometry and (x_row := x.flattened(2)) and (out_row := out.flattened(2)):
        w = w._replace(weights=w.weights[(_ALL, _ALL, _ALL, *[0] * (x.ndim - 3))])
        geometry, x, out = flat, x_row, out_row
    with steps.scope():
        if chosen == "fft" and epilogue.addend:
            sums, addend = (steps.temporary(out.shape, out.is_complex, True) for _ in range(2))
            _correlate(steps, geometry, x, w, sums, NO_EPILOGUE, chosen)
            resample(steps, *epilogue.addend, addend)
            _finish(steps, [sums, addend], epilogue, out)
            return
        if chosen == "narrow":
            direct.forward(steps, geometry, x, w, out, epilogue, is_narrow=True)
            return
        _module(chosen, steps, geometry, out).forward(steps, geometry, x, w, out, epilogue)
        if chosen == "fft":
            steps.on_alarm(lambda redo: _correlate(redo, geometry, x, w, out, epilogue, "direct"))


def conv(
    steps: Steps, geometry: ConvGeometry, x: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    _correlate(steps, geometry, x, _grouped_filter(w, geometry), out, epilogue, algorithm)


def conv_and_halve(
    steps: Steps, geometry: ConvGeometry, x: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> View | None:
    chosen = _choose(steps, geometry, x, out, epilogue, algorithm)
    if chosen != "winograd" or not winograd.can_halve(steps, geometry, w):
        return None
    halved = steps.temporary((*x.shape[:2], *(ceil_div(length, 2) for length in x.shape[2:])), channels_last=True)
    with steps.scope():
        winograd.forward(steps, geometry, x, _grouped_filter(w, geometry), out, epilogue, halved)
    return halved


def conv_weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View, algorithm: str) -> None:
    chosen = choose_algorithm(geometry, steps.real, algorithm, any_complex(x, dy), False, False)
    with steps.scope():
        module = _module(chosen, steps, geometry, dy)
        module.weight_gradient(steps, geometry, x, dy, _grouped(out, geometry.groups))
        if module in (fft, depthwise):
            steps.on_alarm(lambda redo: direct.weight_gradient(redo, geometry, x, dy, _grouped(out, geometry.groups)))


def conv_input_gradient(
    steps: Steps, geometry: ConvGeometry, dy: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    """One dense convolution for each phase of the stride. An addend is supported only at stride 1."""
    if any(axis.reads_border for axis in geometry.axes):
        _fold_border(steps, geometry, dy, w, out, epilogue, algorithm)
        return
    phases = Phases(geometry, _grouped_filter(w, geometry))
    if phases.leave_gaps:
        _finish(steps, [], epilogue, out)

    def interleave(outers: Sequence[Sequence[Phase]]) -> bool:
        """Do all phases of the last axis in one pass, if they would be done directly."""
        if not phases.can_interleave or algorithm == "im2col":
            return False
        chosen = _choose(
            steps, phases.dense([*outers[0], phases.line[0]]), dy, out, epilogue, algorithm, len(phases.line)
        )
        if chosen in ("direct", "narrow"):
            shared, filters, rows, interleaving = phases.interleaved(outers, out)
            with steps.scope():
                direct.interleaved(steps, shared, dy, filters, rows, epilogue, interleaving, chosen == "narrow")
        return chosen in ("direct", "narrow")

    if phases.outers_are_alike and interleave(phases.outers):
        return
    for outer in phases.outers:
        if not interleave([outer]):
            for phase in ([*outer, last] for last in phases.line):
                _correlate(
                    steps, phases.dense(phase), dy, phases.weights(phase), positions(out, phase), epilogue, algorithm
                )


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
                slab_geometry = geometry._replace(batch=target.shape[0], axes=(window, *others))
                conv_input_gradient(steps, slab_geometry, dy[batch], w, padded[_ALL, _ALL, run], NO_EPILOGUE, algorithm)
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
