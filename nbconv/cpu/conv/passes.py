"""The program's convolution steps: state the problem, run the algorithm that is chosen, and redo what it spoils."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from nbconv.core import lowering
from nbconv.core.phases import Phases
from nbconv.core.program import NO_EPILOGUE, ConvWeights, Epilogue, Program
from nbconv.core.shapes import Axis, ConvGeometry
from nbconv.core.views import View, any_complex
from nbconv.cpu.conv import interleaving
from nbconv.cpu.conv.algorithm import Problem
from nbconv.cpu.conv.direct import PANELS
from nbconv.cpu.conv.fft import FFT
from nbconv.cpu.conv.fft import forward as fft_forward
from nbconv.cpu.conv.fft import gradient as fft_gradient
from nbconv.cpu.conv.select import select
from nbconv.cpu.runtime.steps import Steps

_ALL = slice(None)


def _problem(
    steps: Steps, geometry: ConvGeometry, x: View, factor: View, y: View, epilogue: Epilogue = NO_EPILOGUE
) -> Problem:
    """`x` is multiplied by `factor`, and `y` is the convolution's result or that result's gradient."""
    return Problem(
        geometry,
        steps.real,
        is_complex=any_complex(x, y),
        is_counting=x.is_whole and factor.is_whole,
        has_addend=epilogue.addend is not None,
        channels_last=y.has_channels_innermost,
        is_native=steps.is_native,
    )


def _parts_as_channels(view: View) -> View:
    """One complex channel is two real ones, which every algorithm takes."""
    if not view.is_complex or view.shape[1] > 1:
        return view
    real = view.part(False)
    return replace(
        real,
        shape=(real.shape[0], 2, *real.shape[2:]),
        strides=(real.strides[0], real.dtype.itemsize, *real.strides[2:]),
    )


def _one_row(view: View) -> View:
    return cast(View, view.flattened(2))


def _as_one_row(geometry: ConvGeometry) -> ConvGeometry:
    """A pointwise layer's pixels need no rows, and one long row is cheaper to copy than many short ones."""
    if any(
        axis._replace(dilation=1) != Axis(axis.output_size, axis.output_size, mode=axis.mode) for axis in geometry.axes
    ):
        return geometry
    pixels = math.prod(axis.output_size for axis in geometry.axes)
    return geometry._replace(axes=(Axis(pixels, pixels),))


def conv(
    steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    x, out, epilogue = _parts_as_channels(x), _parts_as_channels(out), epilogue.viewed(_parts_as_channels)
    # Chosen for one row even if the views cannot be, so that they get the same bits as their copies.
    flat = geometry if epilogue.addend or algorithm == "fft" else _as_one_row(geometry)
    choice = select(_problem(steps, flat, x, w.weights, out, epilogue), algorithm)
    if flat != geometry and all(view.flattened(2) for view in (x, out, epilogue.residual or out)):
        w = w._replace(weights=w.weights[(_ALL, _ALL, _ALL, *[0] * (x.ndim - 3))])
        geometry, x, out, epilogue = flat, _one_row(x), _one_row(out), epilogue.viewed(_one_row)
    if epilogue.addend and not choice.algorithm.fuses_addend:
        sums = steps.temporary(out.shape, out.is_complex, channels_last=True)
        conv(steps, geometry, x, w, sums, NO_EPILOGUE, algorithm)
        lowering.finish(cast(Program, steps), [sums], epilogue, out)
        return
    steps.note(str(choice))
    if choice.algorithm.family == "fft":
        fft_forward.forward(steps, geometry, x, w, out, epilogue, choice.direct_cycles)
    else:
        choice.algorithm.forward(steps, geometry, x, w, out, epilogue)


def conv_and_halve(
    steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
) -> View | None:
    choice = select(_problem(steps, geometry, x, w.weights, out, epilogue), algorithm)
    both = choice.algorithm.forward_and_halve
    halved = both(steps, geometry, x, w, out, epilogue) if both else None
    if halved:
        steps.note(f"{choice}; that pass also halves its input")
    return halved


def conv_phases(
    steps: Steps, phases: Phases, dy: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
) -> bool:
    if algorithm == "im2col" or not interleaving.suits(phases):
        return False
    problem = _problem(steps, phases.dense([along[0] for along in phases.by_axis]), dy, w.weights, out, epilogue)
    choice = select(problem._replace(phases=len(phases.by_axis[-1])), algorithm)
    if choice.algorithm.interleaved is None:
        return False
    steps.note(f"{choice}; {len(phases.combinations())} such phases share one pass")
    geometry, filters, rows, order = interleaving.shared_pass(phases, w)
    choice.algorithm.interleaved(steps, geometry, dy, filters, rows(out), epilogue.viewed(rows), order)
    return True


def conv_weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View, algorithm: str) -> None:
    x, dy = _parts_as_channels(x), _parts_as_channels(dy)
    choice = select(_problem(steps, geometry, x, dy, dy)._replace(is_forward=False), algorithm)
    steps.note(str(choice))
    if choice.algorithm.family == "fft":
        fft_gradient.weight_gradient(steps, geometry, x, dy, out, choice.direct_cycles)
        if choice.direct_cycles < math.inf:
            steps.on_alarm(lambda again: conv_weight_gradient(again, geometry, x, dy, out, "direct"), [x, dy, out])
        return
    choice.algorithm.weight_gradient(steps, geometry, x, dy, out)
    if choice.algorithm.family != "direct":
        steps.on_alarm(lambda again: PANELS.weight_gradient(again, geometry, x, dy, out), [x, dy, out])


def filter_by_fft(steps: Steps, geometry: ConvGeometry, x: View, weights: np.ndarray, out: View) -> bool:
    problem, share = Problem(geometry, steps.real), np.count_nonzero(weights) / weights.size
    direct_cycles = select(problem, "direct").direct_cycles
    if FFT.cost(problem) >= share * direct_cycles:
        return False
    are_whole = x.is_whole and bool((weights % 1 == 0).all() and np.abs(weights).max() < 2**31)
    w = ConvWeights(steps.constant(weights.astype(np.int32) if are_whole else weights), weights.tobytes())
    steps.note("cpu: filter, by fft")
    fft_forward.forward(steps, geometry, x, w, out, NO_EPILOGUE, direct_cycles, skips_zeros=not weights.all())
    return True
