"""Per-axis maps, maxima's indices, im2col and col2im, as gathers."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from nbconv.core import tables
from nbconv.core.shapes import Axis
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.cuda.resample import periodic, windows
from nbconv.cuda.resample.gather import TabledAxis, gather
from nbconv.cuda.resample.sums import ARGMAX, LONG_SUM, MAX, SUM
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.staging import offsets, readable, slabs, stretches, temporary_like, writable

_LONG_WINDOW = 256
_LONG = np.dtype(np.int64)


def _planes(x: View, out: View, leading: int) -> np.ndarray:
    """Each plane's source and target, in `out`'s order, parted into those outside and inside its pixels."""
    pixel = min(
        (abs(stride) for size, stride in zip(out.shape[leading:], out.strides[leading:], strict=True) if size > 1),
        default=math.inf,
    )
    order = sorted(range(leading), key=lambda axis: -abs(out.strides[axis]))
    inner = math.prod(out.shape[axis] for axis in order if abs(out.strides[axis]) < pixel)
    parts = np.arange(1 + x.is_complex)
    pairs = [reduce(np.add.outer, [*(offsets(view, axis) for axis in order), parts]) for view in (x, out)]
    return np.stack(pairs, -1).reshape(-1, inner * len(parts), 2)


def _line(taps: Taps, sources: Any, targets: Any, label_step: int = 0) -> TabledAxis:
    divisors = np.ones(taps.output_size) if taps.divisors is None else taps.divisors
    return TabledAxis(taps.starts, targets, sources[taps.sources], taps.weights, taps.sources * label_step, divisors)


def _apply(steps: Steps, mode: str, x: View, taps: Sequence[Taps], out: View, is_long: bool = False) -> None:
    lines = [
        _line(along, offsets(x, axis), offsets(out, axis), math.prod(x.shape[axis + 1 :]))
        for axis, along in enumerate(taps, 2)
    ]
    gather(steps, LONG_SUM if is_long and mode == SUM else mode, x, out, _planes(x, out, 2), lines)


def _in_two_passes(taps: Taps) -> tuple[Taps, Taps]:
    """The first deals each window's taps out among several outputs, and the second joins those.

    A share is divided by its weights' sizes, and weighed by them again. So that of a mean is a mean, and as exact.
    """
    shares, owners = math.isqrt(taps.most), taps.owners
    outputs = owners * shares + (np.arange(len(owners)) - taps.starts[owners]) % shares
    sizes = np.bincount(outputs, np.abs(taps.weights), taps.output_size * shares)
    used = np.flatnonzero(sizes)
    dealing = Taps.from_entries(taps.input_size, len(sizes), outputs, taps.sources, taps.weights)
    joining = Taps.from_entries(len(sizes), taps.output_size, used // shares, used, sizes[used])
    dealing.divisors, joining.divisors = np.where(sizes, sizes, 1), taps.divisors
    return dealing, joining


def _resample(steps: Steps, mode: str, x: View, taps: Sequence[Taps], out: View) -> None:
    if periodic.resample(steps, x, taps, out, mode == MAX):
        return
    if described := windows.described(taps, mode):
        for imaginary in (False, True)[: 1 + x.is_complex]:
            windows.pool(steps, mode, x.part(imaginary), described, out.part(imaginary))
        return
    # A few long windows would leave a few threads all the work.
    shares = math.prod(math.isqrt(axis.most) for axis in taps)
    if math.prod(axis.most for axis in taps) > _LONG_WINDOW and 1 < shares <= x.size // (4 * out.size):
        dealing, joining = zip(*map(_in_two_passes, taps), strict=True)
        dealt = temporary_like(steps, x, (*x.shape[:2], *(axis.output_size for axis in dealing)))
        _apply(steps, mode, x, dealing, dealt, is_long=True)
        _apply(steps, mode, dealt, joining, out, is_long=True)
    else:
        _apply(steps, mode, x, taps, out)


def narrowed_to(box: Sequence[slice], x: View, taps: Sequence[Taps]) -> tuple[View, Sequence[Taps]]:
    """The part of `x` that a box of outputs reads, and the maps from there."""
    pairs = [
        (axis, slice(None)) if part == slice(0, axis.output_size) else axis.narrowed(part)
        for axis, part in zip(taps, box, strict=True)
    ]
    local, read = zip(*pairs, strict=True)
    return x[(slice(None), slice(None), *read)], local


def resample(steps: Steps, x: View, taps: Sequence[Taps], out: View, take_max: bool = False) -> None:
    for box in stretches(out.shape[2:]):
        (source, local), target = narrowed_to(box, x, taps), out[(slice(None), slice(None), *box)]
        for read, made in slabs(steps, source, target):
            with writable(steps, made) as y:
                _resample(steps, MAX if take_max else SUM, readable(steps, read), local, y)


def argmax(steps: Steps, x: View, taps: Sequence[Taps], indices: View) -> None:
    # Only 64-bit integers could tie in working precision when they differ.
    exact = x.dtype.newbyteorder("=") if len(x.exact_parts()) > 1 else steps.real
    for read, made in slabs(steps, x, indices):
        with writable(steps, made, _LONG) as found:
            source = readable(steps, read, exact)
            if described := windows.described(taps, ARGMAX):
                windows.pool(steps, ARGMAX, source, described, found)
            else:
                _apply(steps, ARGMAX, source, taps, found)


def maxima_gradient(steps: Steps, x: View, taps: Sequence[Taps], dy: View, dx: View) -> bool:
    """One launch finds the maxima, and in another each input asks the windows that hold it. Or decline."""
    described = windows.described(taps, ARGMAX)
    if not described:
        return False
    for read, shares, made in slabs(steps, x, dy, dx):
        with writable(steps, made) as out:
            indices = steps.temporary(shares.shape, channels_last=x.has_channels_innermost, dtype=_LONG)
            argmax(steps, read, taps, indices)
            windows.route(steps, readable(steps, shares), described, indices, out)
    return True


def _unrolled(axes: Sequence[Axis], x: View, columns: View) -> list[tuple[Taps, Any, Any]]:
    """For each axis: the map from the image to the columns, and the offsets in both."""
    return [
        (
            tables.unrolling(along),
            offsets(x, axis),
            np.add.outer(offsets(columns, axis), offsets(columns, axis + len(axes))).ravel(),
        )
        for axis, along in enumerate(axes, 3)
    ]


def im2col(steps: Steps, axes: Sequence[Axis], x: View, columns: View) -> None:
    for read, made in slabs(steps, x, columns):
        with writable(steps, made) as out:
            image = readable(steps, read)
            lines = [_line(*along) for along in _unrolled(axes, image, out)]
            gather(steps, SUM, image, out, _planes(image, out, 3), lines)


def col2im(steps: Steps, axes: Sequence[Axis], columns: View, x: View) -> None:
    for made, read in slabs(steps, x, columns):
        with writable(steps, made) as out:
            source = readable(steps, read)
            lines = [_line(taps.transposed, there, here) for taps, here, there in _unrolled(axes, out, source)]
            gather(steps, SUM, source, out, _planes(source, out, 3), lines)
