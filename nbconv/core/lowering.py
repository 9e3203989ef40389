"""Steps that are made of a `Program`'s other steps, and so are the same on every back end."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import cast

import numpy as np

from nbconv.core import formulas, long_windows, tables, tiling, upsampling
from nbconv.core.filters import MAXIMUM, Filter, Pass, Term
from nbconv.core.formulas import Formula
from nbconv.core.phases import Phase, Phases, phase_count, positions
from nbconv.core.program import NO_EPILOGUE, Addend, ConvWeights, Epilogue, Move, Program
from nbconv.core.shapes import ZEROS, Axis, ConvGeometry, Shape, ceil_div
from nbconv.core.tables import Taps
from nbconv.core.tiling import ALIKE
from nbconv.core.views import DType, View
from nbconv.core.windows import Windows

_SLAB_BYTES = 8 << 20
_MOST_PHASES = 32
_LONGEST_FOLD = 1 << 19  # elements of an axis whose border is folded by one table
_ALL = slice(None)


def resampled(program: Program, x: View, taps: Sequence[Taps], channels_last: bool) -> View:
    """Into a temporary."""
    out = program.temporary((*x.shape[:2], *(axis.output_size for axis in taps)), x.is_complex, channels_last)
    program.resample(x, taps, out)
    return out


def finish(program: Program, terms: Sequence[View], epilogue: Epilogue, out: View) -> None:
    """Add up the terms and apply an epilogue, where no kernel does so in passing."""
    if epilogue.addend:
        terms = [*terms, resampled(program, *epilogue.addend, out.has_channels_innermost)]
    if epilogue.residual:
        terms = [*terms, epilogue.residual]
    if epilogue.bias:
        terms = [*terms, epilogue.bias[(_ALL, *[None] * (out.ndim - 2))]]
    program.combine(out, [(1, term) for term in terms], epilogue.activation)


def phase_filter(w: ConvWeights, combination: Sequence[Phase]) -> ConvWeights:
    taps = (slice(phase.taps.start, None, phase.taps.step) for phase in combination)
    key = w.key and (w.key, *(phase.taps for phase in combination))
    return ConvWeights(w.weights.moveaxis(1, 2)[(_ALL, _ALL, _ALL, *taps)], key)


def input_gradient(
    program: Program, geometry: ConvGeometry, dy: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    """One dense convolution for each phase of the stride. An addend is supported only at stride 1."""
    number = long_windows.long_axis([axis if axis.reads_border else Axis(1, 1) for axis in geometry.axes])
    if number is not None and not (epilogue.addend or epilogue.residual):
        ends = (dy.shape[1] + out.shape[1]) * long_windows.ends_length(geometry.axes[number]) * program.real.itemsize
        ends *= math.prod(out.shape[2:]) // out.shape[2 + number]
        # If even the ends are large, it is better to table the axis, unless that is longer still.
        if ends <= _SLAB_BYTES or out.shape[2 + number] > _LONGEST_FOLD:
            _fold_ends(program, geometry, number, dy, w, out, epilogue, algorithm, max(_SLAB_BYTES // ends, 1))
            return
    if any(axis.reads_border for axis in geometry.axes):
        _fold_border(program, geometry, dy, w, out, epilogue, algorithm)
        return
    if algorithm in ("auto", "direct") and _has_too_many_phases(geometry):
        is_upsampling = upsampling.suits(geometry, dy, out)
        (upsampling.upsample if is_upsampling else _add_up_columns)(program, geometry, dy, w, out, epilogue)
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


def _fold_ends(
    program: Program,
    geometry: ConvGeometry,
    number: int,
    dy: View,
    w: ConvWeights,
    out: View,
    epilogue: Epilogue,
    algorithm: str,
    samples: int,
) -> None:
    """For a long axis with a border: its two ends, so many samples at a time, and then its middle."""

    def transpose(axes: tuple[Axis, ...], dy: View, out: View) -> None:
        input_gradient(program, geometry._replace(batch=dy.shape[0], axes=axes), dy, w, out, epilogue, algorithm)

    for shares, target in tiling.slabs(program, (samples,), dy, out):
        axes, middle = long_windows.transpose_ends(program, geometry.axes, number, shares, target, transpose)
    transpose(axes, dy, out.along(2 + number, middle))


def _has_too_many_phases(geometry: ConvGeometry) -> bool:
    """Each phase reads all of `dy`. That is repaid only if it makes enough channels."""
    phases = phase_count(geometry)
    return phases > _MOST_PHASES or phases > 4 * geometry.channels


def _add_up_columns(
    program: Program, geometry: ConvGeometry, dy: View, w: ConvWeights, out: View, epilogue: Epilogue
) -> None:
    """The input gradient as one product, which makes every window's share, and a col2im, a slab at a time."""
    _, groups, channels, filters, (first, *others), _ = geometry
    weights, height, parts = w.weights.flattened(2), channels * geometry.taps, 1 + out.is_complex
    if weights is None:
        copy = program.temporary(w.weights.shape)
        program.combine(copy, [(1, w.weights)])
        weights = cast(View, copy.flattened(2))
    w = ConvWeights(
        weights.moveaxis(1, 2)[(_ALL, _ALL, _ALL, *[None] * len(geometry.axes))], w.key and (w.key, "columns")
    )
    row = groups * height * math.prod(axis.output_size for axis in others) * program.real.itemsize
    windows = max(_SLAB_BYTES // row, 2 * ceil_div(first.window, first.stride))
    extents = (max(1, windows // first.output_size), out.shape[1], windows * first.stride)
    last_window = (first.output_size - 1) * first.stride - first.before
    inner = tiling.Pattern(first.window - first.before, last_window, first.stride, 1)
    for box, (shares,), (target, residual) in tiling.tiles(
        program, tiling.whole(out.shape[:3]), extents, [ALIKE, ALIKE, inner], [dy], [out, epilogue.residual]
    ):
        read, start = Windows.sliding(first)._replace(is_transposed=True).stretch(box[2]), box[2].start
        source, target = shares[box[0], _ALL, read], target[box]
        shift = start - read.start * first.stride
        axes = (
            first._replace(input_size=target.shape[2], output_size=source.shape[2], before=first.before + shift),
            *others,
        )
        pixels = tuple(Axis(size, size) for size in source.shape[2:])
        product = ConvGeometry(source.shape[0], groups, filters, height, pixels, channels_last=True)
        columns = program.temporary(product.output_shape, channels_last=True)
        program.conv(product, source, w, columns, NO_EPILOGUE, "direct")
        sums = target
        if epilogue != NO_EPILOGUE:
            sums = program.temporary(target.shape, out.is_complex, out.has_channels_innermost)
        shares = columns.split(1, (out.shape[1], parts, *(axis.kernel for axis in axes)))
        for imaginary in range(parts):
            long_windows.col2im(program, axes, shares[:, None, :, imaginary], sums.part(bool(imaginary))[:, None])
        if sums is not target:
            finish(program, [sums], epilogue._replace(residual=residual and residual[box]), target)


def _fold_border(
    program: Program, geometry: ConvGeometry, dy: View, w: ConvWeights, out: View, epilogue: Epilogue, algorithm: str
) -> None:
    """Find the gradient of the padded input, a slab at a time, and add its border to the elements it copies."""
    (first, first_fold), *others = map(_unfolded, geometry.axes)
    channels_last, padded_sizes = out.has_channels_innermost, [axis.input_size for axis, _ in others]
    # The padding can be many times as long as the axis, and then each row has that many copies.
    row = out.shape[1] * math.prod(padded_sizes) * ceil_div(first.input_size, out.shape[2]) * program.real.itemsize
    rows, margin = max(1, _SLAB_BYTES // row), geometry.axes[0].window + abs(geometry.axes[0].before) + first.stride
    inner = tiling.Pattern(margin, min(out.shape[2], geometry.axes[0].span) - 2 * margin, first.stride, 1)
    patterns = [ALIKE, ALIKE, tiling.NO_PATTERN if epilogue.addend else inner]
    extents, addend = (max(1, rows // out.shape[2]), out.shape[1], rows), epilogue.addend
    for box, (shares, added), (target, residual) in tiling.tiles(
        program, tiling.whole(out.shape[:3]), extents, patterns, [dy, addend and addend.view], [out, epilogue.residual]
    ):
        (batch, _, slab), target = box, target[box]
        fold, runs = _runs_read(first_fold, slab)
        padded = program.temporary((*target.shape[:2], fold.input_size, *padded_sizes), out.is_complex, channels_last)
        for run, position in runs:
            count = run.stop - run.start
            read = Windows.sliding(first)._replace(is_transposed=True).stretch(slice(position, position + count))
            before = first.before + position - read.start * first.stride
            window = first._replace(input_size=count, output_size=read.stop - read.start, before=before)
            part = geometry._replace(batch=target.shape[0], axes=(window, *(axis for axis, _ in others)))
            input_gradient(program, part, shares[batch, _ALL, read], w, padded[_ALL, _ALL, run], NO_EPILOGUE, algorithm)
        folds = [fold, *(each for _, each in others)]
        if epilogue == NO_EPILOGUE:
            program.resample(padded, folds, target)
            continue
        own = addend and Addend(added[batch], [addend.taps[0].section(slab), *addend.taps[1:]])
        folded = resampled(program, padded, folds, channels_last)
        finish(program, [folded], epilogue._replace(addend=own, residual=residual and residual[box]), target)


def _unfolded(axis: Axis) -> tuple[Axis, Taps]:
    """The same windows on an input that holds its padding, and the map from that input's gradient to the axis'."""
    if not axis.reads_border:
        return axis, tables.identity(axis.input_size)
    # Where the taps of a dilated kernel read stretches that do not touch, the gaps are left out.
    closed = axis._replace(dilation=min(axis.dilation, (axis.output_size - 1) * axis.stride + 1)).unpadded
    taps, steps = np.divmod(np.arange(closed.input_size), closed.dilation)
    return closed, tables.copying(taps * axis.dilation + steps - axis.before, axis).transposed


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


def _as_passes(maps: Sequence[Taps], dtype: DType) -> tuple[Pass, ...]:
    """Windows that slide one element at a time are a filter's, which works on integers as they are stored."""
    least, passes = 0 if dtype.kind == "b" else int(np.iinfo(dtype).min), []
    for axis, windows in enumerate((each.windows for each in maps), 2):
        if not windows or windows.is_transposed or windows.dilation > 1 or windows.window_count > windows.length:
            return ()
        step, start, stop, scale = windows.ranges
        if not (step == scale == 1 and start <= 0 < stop):
            return ()
        if stop - start > 1:
            passes.append(Pass(MAXIMUM, (axis,), ((-start, stop - 1),), ZEROS, least))
    return tuple(passes)


def maxima(program: Program, x: View, windows: Sequence[Taps], out: View) -> None:
    """Exact even for 64-bit integers, which no floating type holds."""
    is_kept = x.is_whole and x.dtype.newbyteorder("=") == out.dtype.newbyteorder("=")
    if is_kept and out.size and (passes := _as_passes(windows, x.dtype)):
        program.filter(Filter((Term(passes),), keeps_integers=True), x, None, out, (0,) * x.ndim)
        return
    if len(x.exact_parts()) == 1:
        program.resample(x, windows, out, take_max=True)
        return
    for made, read in tiling.planes(program, out, x):
        indices = found_maxima(program, read, windows)
        for source, target in zip(read.exact_parts(), made.exact_parts(), strict=True):
            program.move_indexed(Move.TAKE, target, indices, source)


def folded(program: Program, operation: int, formula: Formula, arrays: Sequence[View], axes: Collection[int]) -> View:
    """`Program.fold` over any axes, which stay with a length of one. The arrays must broadcast together."""
    shape = np.broadcast_shapes(*(view.shape for view in arrays))
    order = max(arrays, key=lambda view: view.size).broadcast(shape).order
    # The arrays are read in the order of their memory. The longest run of folded axes in that order goes first.
    runs = itertools.groupby((axis for axis in order if shape[axis] > 1), axes.__contains__)
    run = max((list(run) for is_folded, run in runs if is_folded), key=lambda run: _count(shape, run), default=[])
    inner = _count(shape, order[order.index(run[-1]) + 1 :] if run else order)
    walked = [view.broadcast(shape).transpose(*order) for view in arrays]
    totals = program.fold(operation, formula, walked, _count(shape, run), inner)
    left = tuple(1 if axis in run else shape[axis] for axis in order)
    totals = View.contiguous(totals.slot, 0, left, totals.dtype).transpose(*map(order.index, range(len(shape))))
    if _count(totals.shape, axes) == 1:
        return totals
    with program.computing_in(totals.dtype):
        return folded(program, operation, formulas.read(0), [totals], axes)


def _count(shape: Shape, axes: Iterable[int]) -> int:
    return math.prod(shape[axis] for axis in axes)
