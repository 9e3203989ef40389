"""Convolution and its two gradients, as contractions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from nbconv.core import tables
from nbconv.core.lowering import phase_filter
from nbconv.core.phases import Phases, positions
from nbconv.core.program import Addend, ConvWeights, Epilogue
from nbconv.core.shapes import Axis, ConvGeometry, narrowed
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.cuda.activation import Activating
from nbconv.cuda.contraction import depthwise
from nbconv.cuda.contraction.dimensions import PADDING_BITS, Contraction, Finish, dimension
from nbconv.cuda.contraction.products import contract
from nbconv.cuda.elementwise import combine
from nbconv.cuda.resample.separable import narrowed_to, resample
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.staging import is_native, offsets, readable, slabs, stretches, temporary_like, writable

_ALL = slice(None)
_MOST_PHASES = 4096


def _check(steps: Steps, algorithm: str) -> None:
    if algorithm in ("winograd", "fft"):
        raise ValueError(f"algorithm {algorithm!r} runs only on the CPU; for CUDA arrays use 'auto'")
    steps.note("cuda: convolution by direct, the only algorithm on a GPU")


def _channels(view: View | None, groups: int, axis: int = 1) -> tuple[Any, Any]:
    """The offsets of the groups, and of the real channels within one."""
    if view is None:
        return 0, 0
    channels = np.add.outer(offsets(view, axis), np.arange(1 + view.is_complex)).reshape(groups, -1)
    return channels[:, 0], channels[0]


def _overhanging(axis: Axis) -> np.ndarray:
    """The taps that some window puts outside the input."""
    firsts = np.arange(axis.kernel) * axis.dilation - axis.before
    return np.flatnonzero((firsts < 0) | (firsts + (axis.output_size - 1) * axis.stride >= axis.input_size))


def _needs_padded_copy(axes: Sequence[Axis]) -> bool:
    return any(axis.reads_border for axis in axes) or sum(len(_overhanging(axis)) for axis in axes) > PADDING_BITS


def _padded_size(geometry: ConvGeometry) -> int:
    """The reals in one sample's padded copy, if it needs one."""
    size = geometry.groups * geometry.channels * math.prod(axis.span for axis in geometry.axes)
    return size if _needs_padded_copy(geometry.axes) else 0


def _resampled(steps: Steps, view: View, taps: Sequence[Taps]) -> View:
    target = temporary_like(steps, view, (*view.shape[:2], *(axis.output_size for axis in taps)))
    resample(steps, view, taps, target)
    return target


def _windows(steps: Steps, axes: Sequence[Axis], x: View) -> tuple[View, list[dict[str, Any]], list[dict[str, Any]]]:
    """The view to read; and for each axis, what the pixels' and the taps' dimensions hold for it."""
    if _needs_padded_copy(axes):
        x, axes = _resampled(steps, x, [tables.padding(axis) for axis in axes]), [axis.unpadded for axis in axes]
    pixels, taps, bits = [], [], (1 << bit for bit in itertools.count())
    for axis, stride in zip(axes, x.strides[2:], strict=True):
        origins, reaches = (
            np.arange(axis.output_size) * axis.stride - axis.before,
            np.arange(axis.kernel) * axis.dilation,
        )
        outside, tap_bits = np.zeros_like(origins), np.zeros_like(reaches)
        for tap, bit in zip(_overhanging(axis), bits, strict=False):
            tap_bits[tap] = bit
            outside[(origins + reaches[tap] < 0) | (origins + reaches[tap] >= axis.input_size)] |= bit
        pixels.append({"size": axis.output_size, "a": origins * (stride // steps.real.itemsize), "outside": outside})
        taps.append({"size": axis.kernel, "a": reaches * (stride // steps.real.itemsize), "tap": tap_bits})
    return x, pixels, taps


def _fusable(steps: Steps, epilogue: Epilogue) -> tuple[View | None, list[Any], float]:
    """The addend and residual as one view, the positions read along each axis, and a factor."""
    residual = epilogue.residual
    if not epilogue.addend:
        return (residual, [_ALL] * (residual.ndim - 2), 1) if residual else (None, [], 0)
    view, taps = epilogue.addend
    if residual:
        both = _resampled(steps, view, taps)
        combine(steps, both, [(1, both), (1, residual)])
        return both, [_ALL] * len(taps), 1
    # Most upsamplings only repeat their values.
    if all((np.diff(axis.starts) == 1).all() and np.ptp(axis.weights) == 0 for axis in taps):
        return view, [axis.sources for axis in taps], math.prod(float(axis.weights[0]) for axis in taps)
    return _resampled(steps, view, taps), [_ALL] * len(taps), 1


def _boxes(axes: Sequence[Axis], x: View, y: View) -> Iterator[tuple[Sequence[slice], tuple[Axis, ...], View, View]]:
    """Each box of the outputs, with its own axes and its parts of both arrays."""
    for box in stretches(y.shape[2:]):
        local, read = zip(*map(narrowed, axes, box), strict=True)
        yield box, local, x[(_ALL, _ALL, *read)], y[(_ALL, _ALL, *box)]


def _correlate(steps: Steps, geometry: ConvGeometry, x: View, w: View, out: View, epilogue: Epilogue) -> None:
    """On native views, with weights `(groups, filters, channels, *kernel)`."""
    if depthwise.applies(geometry, x, out, epilogue):
        depthwise.correlate(steps, geometry, x, w, out, epilogue)
        return
    for box, axes, source, target in _boxes(geometry.axes, x, out):
        addend = epilogue.addend and Addend(*narrowed_to(box, *epilogue.addend))
        finish = epilogue.viewed(itemgetter((_ALL, _ALL, *box)))._replace(addend=addend)
        local = geometry._replace(axes=axes)
        contract(steps, _correlation(steps, local, source, w, target, finish))


def _correlation(steps: Steps, geometry: ConvGeometry, x: View, w: View, out: View, epilogue: Epilogue) -> Contraction:
    _, groups, channels, filters, axes, _ = geometry
    x, pixels, taps = _windows(steps, axes, x)
    addend, read, beta = _fusable(steps, epilogue)
    by_group, within = zip(
        *(_channels(view, groups) for view in (x, out, addend)), _channels(epilogue.bias, groups, 0), strict=True
    )
    layers = [dimension(groups, by_group[0], offsets(w, 0), 0, 0, *by_group[1:])]
    columns = dimension(filters, 0, offsets(w, 1), 0, 0, *within[1:])
    rows = [dimension(x.shape[0], offsets(x, 0), out=offsets(out, 0), addend=offsets(addend, 0))]
    depth = [dimension(channels, within[0], offsets(w, 2))]
    for number in range(len(axes)):
        added = offsets(addend, 2 + number)[read[number]] if addend else 0
        rows.append(dimension(**pixels[number], out=offsets(out, 2 + number), addend=added))
        depth.append(dimension(**taps[number], b=offsets(w, 3 + number)))
    finish = Finish(1, beta, epilogue.bias is not None, Activating(*epilogue.activation))
    return Contraction(layers, rows, columns, depth, x, w, out, addend, epilogue.bias, finish)


def _of_slab(steps: Steps, epilogue: Epilogue, residual: View | None, added: View | None = None) -> Epilogue:
    return epilogue._replace(
        addend=Addend(added, epilogue.addend.taps) if epilogue.addend and added else None,
        residual=residual and readable(steps, residual),
        bias=epilogue.bias and readable(steps, epilogue.bias),
    )


def conv(
    steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    _check(steps, algorithm)
    weights = readable(steps, w.weights)
    views = x, out, epilogue.residual, epilogue.addend and epilogue.addend.view
    for source, target, residual, added in slabs(steps, *views, extra=_padded_size(geometry)):
        with writable(steps, target) as y:
            _correlate(steps, geometry, readable(steps, source), weights, y, _of_slab(steps, epilogue, residual, added))


def conv_phases(
    steps: Steps, phases: Phases, dy: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
) -> bool:
    """All phases are one batch of contractions, unless some need copies or stretches of their own."""
    if not 1 < math.prod(map(len, phases.by_axis)) <= _MOST_PHASES or epilogue.addend:
        return False
    combinations = phases.combinations()
    geometries = list(map(phases.dense, combinations))
    if any(_needs_padded_copy(each.axes) or len(stretches(each.output_shape[2:])) > 1 for each in geometries):
        return False
    # Converting only some phases' positions would take a launch for each.
    is_whole = not phases.leave_gaps
    if not (is_whole or is_native(out, steps.real)):
        return False
    _check(steps, algorithm)
    w = ConvWeights(readable(steps, w.weights))
    for shares, target, residual in slabs(steps, dy, out, epilogue.residual):
        with writable(steps, target) as dx:
            source, finish = readable(steps, shares), _of_slab(steps, epilogue, residual)
            batch = []
            for geometry, each in zip(geometries, combinations, strict=True):
                made, taps = partial(positions, combination=each), phase_filter(w, each).weights
                batch.append(_correlation(steps, geometry, source, taps, made(dx), finish.viewed(made)))
            contract(steps, *batch)
    return True


def conv_weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View, algorithm: str) -> None:
    """The taps are the rows, and the pixels the depth. Each box of each slab adds to those before it."""
    _check(steps, algorithm)
    _, groups, channels, filters, axes, _ = geometry
    with writable(steps, out) as dw:

        def into(axis: int) -> dict[str, Any]:
            return {"out": offsets(dw, axis), "addend": offsets(dw, axis)}

        every_slab = slabs(steps, x, dy, extra=_padded_size(geometry))
        pieces = (piece for slab in every_slab for piece in _boxes(axes, *slab))
        for number, (_, local, inputs, gradients) in enumerate(pieces):
            (a, pixels, taps), b = _windows(steps, local, readable(steps, inputs)), readable(steps, gradients)
            (a_groups, a_channels), (b_groups, b_channels) = _channels(a, groups), _channels(b, groups)
            layers = [dimension(groups, a_groups, b_groups, **into(0))]
            columns = dimension(filters, b=b_channels, **into(1))
            rows = [dimension(channels, a_channels, **into(2))]
            rows += [dimension(**along, **into(axis)) for axis, along in enumerate(taps, 3)]
            depth = [dimension(a.shape[0], offsets(a, 0), offsets(b, 0))]
            depth += [dimension(**along, b=offsets(b, axis)) for axis, along in enumerate(pixels, 2)]
            contract(steps, Contraction(layers, rows, columns, depth, a, b, dw, dw, None, Finish(beta=int(number > 0))))
