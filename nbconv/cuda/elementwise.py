"""Weighted sums of views of any type, element by element: copies, conversions and the glue of rare paths."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.activation import NO_ACTIVATION, Activation
from nbconv.core.views import View
from nbconv.cuda.activation import Activating, activator
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import device_function, load4, typed
from nbconv.cuda.runtime.kernels import Bytes, Element, Index, Indices, Kernel, Unsigned, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

_TYPES = ("b1", "u1", "i1", "u2", "i2", "f2", "f4", "u4", "i4", "u8", "i8", "f8")
_B1, _U1, _I1, _U2, _I2, _F2, _F4, _U4, _I4, _U8, _I8, _F8 = range(len(_TYPES))

Term = tuple[Any, View]


class Job(NamedTuple):
    out: Bytes
    first: Bytes
    second: Bytes
    axes: Indices  # innermost first: the size, then the three strides in bytes
    rank: Index
    count: Index
    terms: Unsigned
    out_type: Unsigned
    first_type: Unsigned
    second_type: Unsigned
    first_factor: Element
    second_factor: Element
    activation: Activating


def _build(variant: Variant) -> Callable[[Job], None]:
    carrier, index, _ = variant
    activated = activator(carrier)
    unsigned = np.uint32 if index is np.int32 else np.uint64
    has_floats, has_wide, has_doubles = carrier is not np.int64, carrier is not np.float32, carrier is np.float64

    @device_function
    def read(array: Any, offset: int, code: int) -> Any:
        if has_floats and code == _F4:
            return carrier(typed(array, offset, np.float32)[0])
        if has_floats and code == _F2:
            return carrier(np.float32(typed(array, offset, np.float16)[0]))
        if has_doubles and code == _F8:
            return carrier(typed(array, offset, np.float64)[0])
        if has_wide and code == _I8:
            return carrier(typed(array, offset, np.int64)[0])
        if has_wide and code == _U8:
            return carrier(typed(array, offset, np.uint64)[0])
        if has_wide and code == _I4:
            return carrier(typed(array, offset, np.int32)[0])
        if has_wide and code == _U4:
            return carrier(typed(array, offset, np.uint32)[0])
        if code == _I2:
            return carrier(typed(array, offset, np.int16)[0])
        if code == _U2:
            return carrier(typed(array, offset, np.uint16)[0])
        return carrier(typed(array, offset, np.int8)[0]) if code == _I1 else carrier(array[offset])

    @device_function
    def write(array: Any, offset: int, code: int, value: Any) -> None:
        if has_floats and code == _F4:
            typed(array, offset, np.float32)[0] = value
        elif has_floats and code == _F2:
            typed(array, offset, np.float16)[0] = np.float16(value)
        elif has_doubles and code == _F8:
            typed(array, offset, np.float64)[0] = value
        elif has_wide and code >= _U8:
            typed(array, offset, np.int64)[0] = np.int64(value)
        elif has_wide and code >= _U4:
            typed(array, offset, np.int32)[0] = np.int32(np.int64(value))
        elif code >= _U2:
            typed(array, offset, np.int16)[0] = np.int16(np.int64(value))
        else:
            array[offset] = np.uint8(value != carrier(0)) if code == _B1 else np.uint8(np.int64(value))

    def combine(job: Job) -> None:
        rest = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if rest >= job.count:
            return
        out = first = second = axis = index(0)
        while axis < job.rank:
            size, out_stride, first_stride, second_stride = load4(job.axes, index(4 * axis))
            outer = index(0) if rest < size else index(unsigned(rest) // unsigned(size))
            position, rest, axis = index(rest - outer * size), outer, index(axis + 1)
            out = index(out + position * out_stride)
            first = index(first + position * first_stride)
            second = index(second + position * second_stride)
        total = carrier(0)
        if job.terms > 0:
            total = job.first_factor * read(job.first, first, job.first_type)
        if job.terms > 1:
            total += job.second_factor * read(job.second, second, job.second_type)
        write(job.out, out, job.out_type, activated(job.activation, total))

    return combine


KERNEL = Kernel(_build, variants([np.float32, np.float64, np.int64]))


def _code(view: View) -> int:
    return _TYPES.index(view.dtype.str[1:])


def _is_plain(view: View) -> bool:
    return view.aligned and view.dtype.isnative


def _as_bytes(view: View) -> View:
    """With one more axis: each element's bytes, in the machine's order."""
    size = view.dtype.itemsize
    octets = replace(view, shape=(*view.shape, size), strides=(*view.strides, 1), dtype=np.dtype("u1"), aligned=True)
    return octets if view.dtype.isnative else octets[(*[slice(None)] * view.ndim, slice(None, None, -1))]


def _axes(views: Sequence[View]) -> np.ndarray:
    """In the order of the first view's memory, and merged where all allow it."""
    axes: list[list[int]] = []
    for size, *strides in sorted(
        zip(views[0].shape, *(v.strides for v in views), strict=True), key=lambda a: abs(a[1])
    ):
        if axes and strides == [stride * axes[-1][0] for stride in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, *strides])
    return np.array(axes or [[1, 0, 0, 0]])


def _add_two(steps: Steps, out: View, terms: Sequence[Term], activation: Activation = NO_ACTIVATION) -> None:
    """Of at most two real terms."""
    if not _is_plain(out):
        plain = steps.temporary(out.shape, dtype=out.dtype.newbyteorder("="))
        _add_two(steps, plain, terms, activation)
        _add_two(steps, _as_bytes(out), [(1, _as_bytes(plain))])
        return
    views = [out]
    for _, view in terms:
        plain = view if _is_plain(view) else steps.temporary(view.shape, dtype=view.dtype.newbyteorder("="))
        if plain is not view:
            _add_two(steps, _as_bytes(plain), [(1, _as_bytes(view))])
        views.append(plain.broadcast(out.shape))
    carrier: Any = np.float32 if steps.real == np.float32 and max(map(_code, views)) <= _F4 else np.float64
    if all(view.dtype.kind != "f" for view in views):
        carrier = np.int64
    out, first, second = [*views, out, out][:3]
    factors = [*(factor for factor, _ in terms), 0, 0][:2]
    axes = _axes([out, first, second])
    job = Job(
        out=out,
        first=first,
        second=second,
        axes=axes,
        rank=len(axes),
        count=out.size,
        terms=len(terms),
        out_type=_code(out),
        first_type=_code(first),
        second_type=_code(second),
        first_factor=factors[0],
        second_factor=factors[1],
        activation=Activating(*activation),
    )
    steps.launch_threads(KERNEL, carrier, job, out.size)


def _real_terms(terms: Sequence[Term], imaginary: bool) -> list[Term]:
    """Those that make up one part of a complex sum."""
    parts = []
    for factor, view in terms:
        for view_part in (False, True)[: 1 + view.is_complex]:
            turned = factor * 1j if view_part else factor
            if weight := turned.imag if imaginary else turned.real:
                parts.append((weight, view.part(view_part)))
    return parts


def combine(
    steps: Steps, out: View, terms: Sequence[tuple[complex, View]], activation: Activation = NO_ACTIVATION
) -> None:
    parts = [_real_terms(terms, imaginary) for imaginary in (False, True)[: 1 + out.is_complex]]
    with steps.scope():
        # `out` may be a term, so it is written last if one of its parts could be read later.
        if max(map(len, parts)) > 2 or any(factor.imag for factor, _ in terms):
            sums = steps.temporary(out.shape, out.is_complex)
            for imaginary, part in enumerate(parts):
                total = sums.part(bool(imaginary))
                _add_two(steps, total, part[:2])
                for term in part[2:]:
                    _add_two(steps, total, [(1, total), term])
                parts[imaginary] = [(1, total)]
        for imaginary, part in enumerate(parts):
            _add_two(steps, out.part(bool(imaginary)), part, activation)
