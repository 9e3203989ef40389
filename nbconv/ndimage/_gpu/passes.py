"""The steps that slide one window over one tile."""

import math

import numpy as np

from nbconv.core import tables
from nbconv.core.program import NO_EPILOGUE, Filter
from nbconv.core.shapes import Axis, ConvGeometry, Shape
from nbconv.core.views import View
from nbconv.cuda.ordered_sums import Term, ordered_sums
from nbconv.cuda.program import CudaProgram
from nbconv.ndimage._gpu.copies import padded, parts, store
from nbconv.ndimage._numbers import mirror_sign
from nbconv.ndimage._passes import Pass
from nbconv.ndimage._stencil import Stencil
from nbconv.ndimage._tiles import Pads

_SPATIAL_AXES = 3  # that the fastest kernels take
_LONGEST_TABLED_AXIS = 1 << 14  # A convolution has tables as long as its axes, which are slow to make for each tile.


def add_pass(program: CudaProgram, one: Pass, x: View, lacking: Pads, out: View) -> None:
    """Along one axis. `lacking` is the part of the padding that `x` does not hold."""
    if out.is_complex and not x.is_complex:
        program.combine(out.part(True), [])
    sign, axis = -1 if one.is_minimum else 1, int(np.argmax(one.window))
    for source, fill, target in zip(parts(x), (one.fill.real, one.fill.imag), parts(out), strict=False):
        with program.scope():
            block, sums = padded(program, source, lacking, one.modes, fill, sign), program.temporary(out.shape)
            if isinstance(one.action, np.ndarray) and out.is_whole:
                ordered_sums(program, block, _line_terms(one.action.ravel(), axis, x.ndim), sums)
            elif isinstance(one.action, np.ndarray):
                _correlate(program, block, one.action, sums)
            elif out.is_whole and not one.is_extremum:
                ordered_sums(program, block, _nonzero_terms(np.ones(one.window)), sums, math.prod(one.window))
            else:
                _pool(program, block, one.window, sums, one.is_extremum)
            if one.is_minimum:
                program.combine(sums, [(-1, sums)])
            store(program, sums, target)


def add_stencil(program: CudaProgram, stencil: Stencil, x: View, lacking: Pads, out: View) -> None:
    """Complex numbers go by parts, as in SciPy, so that a zero part of a weight is skipped too."""
    w, fills = stencil.weights, (stencil.fill.real, stencil.fill.imag)
    with program.scope():
        terms: list[tuple[complex, View]] = []
        for source, fill, x_unit in zip(parts(x), fills, (1, 1j), strict=False):
            block = padded(program, source, lacking, stencil.modes, fill)
            for weights, w_unit in [(w.real, 1), (w.imag, 1j)] if w.dtype.kind == "c" else [(w, 1)]:
                sums = program.temporary(out.shape)
                if out.is_whole or not weights.all():
                    ordered_sums(program, block, _nonzero_terms(weights), sums)
                else:
                    _correlate(program, block, weights, sums)
                terms.append((x_unit * w_unit, sums))
        if out.is_complex:
            program.combine(out, terms)
        else:
            store(program, sums, out)


def _nonzero_terms(w: np.ndarray) -> list[Term]:
    """In the order of SciPy's `correlate`."""
    return [Term(float(w[tap]), tap) for tap in np.ndindex(w.shape) if w[tap]]


def _line_terms(w: np.ndarray, axis: int, rank: int) -> list[Term]:
    """In the order of SciPy's `correlate1d`, which adds mirrored taps before it weighs them."""
    taps = [tuple(i * (each == axis) for each in range(rank)) for i in range(len(w))]
    middle = len(w) // 2
    if sign := mirror_sign(w):
        return [Term(w[middle], taps[middle]), *(Term(w[i], taps[i], sign, taps[-1 - i]) for i in range(middle))]
    return [Term(w[i], taps[i]) for i in range(-1, len(w) - 1)]


def _axes(x: View, out: View) -> tuple[Axis, ...]:
    return tuple(Axis(length, size, length - size + 1) for length, size in zip(x.shape[2:], out.shape[2:], strict=True))


def _correlate(program: CudaProgram, block: View, w: np.ndarray, sums: View) -> None:
    if max(sums.shape) > _LONGEST_TABLED_AXIS:
        ordered_sums(program, block, [Term(float(w[tap]), tap) for tap in np.ndindex(w.shape)], sums)
        return
    x, out = block[None, None], sums[None, None]
    weights = program.constant(w.astype(program.real))[None, None, None]
    program.conv(ConvGeometry(1, 1, 1, 1, _axes(x, out)), x, Filter(weights), out, NO_EPILOGUE, "direct")


def _pool(program: CudaProgram, block: View, window: Shape, results: View, take_max: bool) -> None:
    """Along one axis. The pools are at their best in up to three, so two others are samples and channels."""
    x, out = block[None, None], results[None, None]
    if block.ndim > _SPATIAL_AXES:
        planes = [axis for axis, size in enumerate(window) if size == 1][:2]
        order = planes + [axis for axis in range(block.ndim) if axis not in planes]
        x, out = block.transpose(*order), results.transpose(*order)
    taps = [tables.window_sums(axis) if take_max else tables.window_means(axis, (0, 0)) for axis in _axes(x, out)]
    program.resample(x, taps, out, take_max)
