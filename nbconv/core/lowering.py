"""Steps that are made of a `Program`'s other steps, and so are the same on every back end."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import cast

import numpy as np

from nbconv.core import long_windows, tables
from nbconv.core.phases import Phase, Phases, phase_count, positions
from nbconv.core.program import NO_EPILOGUE, Addend, Epilogue, Filter, Move, Program
from nbconv.core.shapes import Axis, ConvGeometry, ceil_div
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.core.windows import Windows

_SLAB_BYTES = 8 << 20
_MOST_PHASES = 32
_CHUNK_ELEMENTS = 1 << 20
_ALL = slice(None)


def resampled(program: Program, x: View, taps: Sequence[Taps], channels_last: bool) -> View:
    """Into a temporary."""
    out = program.temporary((*x.shape[:2], *(axis.output_size for axis in taps)), x.is_complex, channels_last)
    program.resample(x, taps, out)
    return out


def finish(program: Program, terms: Sequence[View], epilogue: Epilogue, out: View) -> None:
    """Add up the terms and apply an epilogue, where no kernel does so in passing."""
    with program.scope():
        if epilogue.addend:
            terms = [*terms, resampled(program, *epilogue.addend, out.has_channels_innermost)]
        if epilogue.residual:
            terms = [*terms, epilogue.residual]
        if epilogue.bias:
            terms = [*terms, epilogue.bias[(_ALL, *[None] * (out.ndim - 2))]]
        program.combine(out, [(1, term) for term in terms], epilogue.activation)


def phase_filter(w: Filter, combination: Sequence[Phase]) -> Filter:
    taps = (slice(phase.taps.start, None, phase.taps.step) for phase in combination)
    key = w.key and (w.key, *(phase.taps for phase in combination))
    return Filter(w.weights.moveaxis(1, 2)[(_ALL, _ALL, _ALL, *taps)], key)


def input_gradient(
    program: Program, geometry: ConvGeometry, dy: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    """One dense convolution for each phase of the stride. An addend is supported only at stride 1."""
    number = long_windows.long_axis([axis if axis.reads_border else Axis(1, 1) for axis in geometry.axes])
    if number is not None and not (epilogue.addend or epilogue.residual):

        def transpose(axes: tuple[Axis, ...], dy: View, out: View) -> None:
            input_gradient(program, geometry._replace(axes=axes), dy, w, out, epilogue, algorithm)

        axes, middle = long_windows.transpose_ends(program, geometry.axes, number, dy, out, transpose)
        transpose(axes, dy, out.along(2 + number, middle))
        return
    if any(axis.reads_border for axis in geometry.axes):
        _fold_border(program, geometry, dy, w, out, epilogue, algorithm)
        return
    if algorithm in ("auto", "direct") and _has_too_many_phases(geometry):
        _add_up_columns(program, geometry, dy, w, out, epilogue)
        return
    phases = Phases.of(geometry)
    if phases.leave_gaps and epilogue.residual:  # Filling all of `out` first could overwrite it.
        _add_up_columns(program, geometry, dy, w, out, epilogue)
        return
    if phases.leave_gaps:
        finish(program, [], epilogue, out)
    lines = phases.lines()
    if len(lines) > 1 and program.conv_phases(phases, dy, w, out, epilogue, algorithm):
        return
    for line in lines:
        if not program.conv_phases(line, dy, w, out, epilogue, algorithm):
            for each in line.combinations():
                made = partial(positions, combination=each)
                program.conv(line.dense(each), dy, phase_filter(w, each), made(out), epilogue.viewed(made), algorithm)


def _has_too_many_phases(geometry: ConvGeometry) -> bool:
    """Each phase reads all of `dy`. That is repaid only if it makes enough channels."""
    phases = phase_count(geometry)
    return phases > _MOST_PHASES or phases > 4 * geometry.channels


def _add_up_columns(
    program: Program, geometry: ConvGeometry, dy: View, w: Filter, out: View, epilogue: Epilogue
) -> None:
    """The input gradient as one product, which makes every window's share, and a col2im, a slab at a time."""
    _, groups, channels, filters, (first, *others), _ = geometry
    weights, height, parts = w.weights.flattened(2), channels * geometry.taps, 1 + out.is_complex
    if weights is None:
        copy = program.temporary(w.weights.shape)
        program.combine(copy, [(1, w.weights)])
        weights = cast(View, copy.flattened(2))
    w = Filter(weights.moveaxis(1, 2)[(_ALL, _ALL, _ALL, *[None] * len(geometry.axes))], w.key and (w.key, "columns"))
    row = groups * height * math.prod(axis.output_size for axis in others) * program.real.itemsize
    windows = max(_SLAB_BYTES // row, 2 * ceil_div(first.window, first.stride))
    samples, rows = max(1, windows // first.output_size), windows * first.stride
    for sample, start in itertools.product(range(0, geometry.batch, samples), range(0, out.shape[2], rows)):
        batch, slab = slice(sample, sample + samples), slice(start, min(start + rows, out.shape[2]))
        read = Windows.sliding(first)._replace(is_transposed=True).stretch(slab)
        source, target = dy[batch, _ALL, read], out[batch, _ALL, slab]
        shift = start - read.start * first.stride
        axes = (
            first._replace(input_size=target.shape[2], output_size=source.shape[2], before=first.before + shift),
            *others,
        )
        pixels = tuple(Axis(size, size) for size in source.shape[2:])
        product = ConvGeometry(source.shape[0], groups, filters, height, pixels, channels_last=True)
        with program.scope():
            columns = program.temporary(product.output_shape, channels_last=True)
            program.conv(product, source, w, columns, NO_EPILOGUE, "direct")
            sums = target
            if epilogue != NO_EPILOGUE:
                sums = program.temporary(target.shape, out.is_complex, out.has_channels_innermost)
            shares = columns.split(1, (out.shape[1], parts, *(axis.kernel for axis in axes)))
            for imaginary in range(parts):
                long_windows.col2im(program, axes, shares[:, None, :, imaginary], sums.part(bool(imaginary))[:, None])
            if sums is not target:
                finish(program, [sums], epilogue.viewed(itemgetter((batch, _ALL, slab))), target)


def _fold_border(
    program: Program, geometry: ConvGeometry, dy: View, w: Filter, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    """Find the gradient of the padded input, a slab at a time, and add its border to the elements it copies."""
    first, *others = (axis.unpadded if axis.reads_border else axis for axis in geometry.axes)
    first_fold, *other_folds = map(_folding, geometry.axes)
    channels_last, padded_sizes = out.has_channels_innermost, [axis.input_size for axis in others]
    rows = max(1, _SLAB_BYTES // (out.shape[1] * math.prod(padded_sizes) * program.real.itemsize))
    samples = max(1, rows // first.input_size)
    for sample, start in itertools.product(range(0, geometry.batch, samples), range(0, out.shape[2], rows)):
        batch, slab = slice(sample, sample + samples), slice(start, min(start + rows, out.shape[2]))
        target = out[batch, _ALL, slab]
        fold, runs = _runs_read(first_fold, slab)
        with program.scope():
            padded = program.temporary(
                (*target.shape[:2], fold.input_size, *padded_sizes), out.is_complex, channels_last
            )
            for run, position in runs:
                window = first._replace(input_size=run.stop - run.start, before=first.before + position)
                part = geometry._replace(batch=target.shape[0], axes=(window, *others))
                input_gradient(program, part, dy[batch], w, padded[_ALL, _ALL, run], NO_EPILOGUE, algorithm)
            if epilogue == NO_EPILOGUE:
                program.resample(padded, [fold, *other_folds], target)
                continue
            addend = epilogue.addend
            if addend:
                addend = Addend(addend.view[batch], [addend.taps[0].section(slab), *addend.taps[1:]])
            folded = resampled(program, padded, [fold, *other_folds], channels_last)
            finish(program, [folded], epilogue.viewed(itemgetter((batch, _ALL, slab)))._replace(addend=addend), target)


def _folding(axis: Axis) -> Taps:
    return tables.padding(axis).transposed if axis.reads_border else tables.identity(axis.input_size)


def _runs_read(fold: Taps, slab: slice) -> tuple[Taps, list[tuple[slice, int]]]:
    """A slab's fold from only the runs of positions that it reads; and each run's place there, and first position."""
    if isinstance(fold, tables.Rule):  # The identity, which needs no table.
        return tables.identity(slab.stop - slab.start), [(slice(0, slab.stop - slab.start), slab.start)]
    fold, used = fold.section(slab).compacted()
    starts = np.flatnonzero(np.diff(used, prepend=-2) > 1).tolist()
    return fold, [(slice(start, stop), int(used[start])) for start, stop in itertools.pairwise([*starts, len(used)])]


def bias_gradient(program: Program, dy: View, out: View) -> None:
    """`out` is `(M,)`, or a scalar."""
    out = out if out.ndim else out[None]
    for imaginary in (False, True)[: 1 + out.is_complex]:
        if dy.size and (dy.is_complex or not imaginary):
            program.channel_sums(dy.part(imaginary), out.part(imaginary))
        else:
            program.combine(out.part(imaginary), [])


def plane_chunks(view: View) -> list[tuple[slice, slice]]:
    """Whole channels, few enough at a time that their temporaries stay small."""
    batch, channels = view.shape[:2]
    planes = max(1, _CHUNK_ELEMENTS // math.prod(view.shape[2:]))
    samples = max(1, planes // channels)
    starts = itertools.product(range(0, batch, samples), range(0, channels, planes))
    return [(slice(sample, sample + samples), slice(channel, channel + planes)) for sample, channel in starts]


def found_maxima(program: Program, x: View, windows: Sequence[Taps]) -> View:
    """Their indices, in a temporary."""
    shape = (*x.shape[:2], *(axis.output_size for axis in windows))
    indices = program.temporary(shape, channels_last=x.has_channels_innermost, dtype=np.dtype(np.int64))
    program.argmax(x, windows, indices)
    return indices


def copy_picked(program: Program, x: View, picks: Sequence[Taps], out: View) -> None:
    """For maps with one tap for each output. The maximum of one tap is an exact copy, even of -0.0."""
    for source, target in zip(x.exact_parts(), out.exact_parts(), strict=True):
        program.resample(source, picks, target, take_max=True)


def maxima(program: Program, x: View, windows: Sequence[Taps], out: View) -> None:
    """Exact even for 64-bit integers, which no floating type holds."""
    if len(x.exact_parts()) == 1:
        program.resample(x, windows, out, take_max=True)
        return
    for part in plane_chunks(out):
        with program.scope():
            indices = found_maxima(program, x[part], windows)
            for source, target in zip(x[part].exact_parts(), out[part].exact_parts(), strict=True):
                program.move_indexed(Move.TAKE, target, indices, source)
