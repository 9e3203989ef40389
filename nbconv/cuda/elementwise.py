"""Weighted sums of views of any type, element by element: copies, conversions and the glue of rare paths."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.activation import NO_ACTIVATION, Activation
from nbconv.core.formulas import real_terms
from nbconv.core.views import View, stride_table
from nbconv.cuda.activation import Activating, activator
from nbconv.cuda.conversions import converters, floating_carrier, type_code
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import load4
from nbconv.cuda.runtime.kernels import Bytes, Element, Index, Indices, Kernel, Unsigned, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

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
    read, write = converters(carrier)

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


def _is_plain(view: View) -> bool:
    return view.aligned and view.dtype.isnative


def _as_bytes(view: View) -> View:
    """With one more axis: each element's bytes, in the machine's order."""
    size = view.dtype.itemsize
    octets = replace(view, shape=(*view.shape, size), strides=(*view.strides, 1), dtype=np.dtype("u1"), aligned=True)
    return octets if view.dtype.isnative else octets[(*[slice(None)] * view.ndim, slice(None, None, -1))]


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
    carrier: Any = floating_carrier(steps.real, *views)
    if all(view.dtype.kind != "f" for view in views):
        carrier = np.int64
    out, first, second = [*views, out, out][:3]
    factors = [*(factor for factor, _ in terms), 0, 0][:2]
    axes = stride_table(out, first, second)
    job = Job(
        out=out,
        first=first,
        second=second,
        axes=axes,
        rank=len(axes),
        count=out.size,
        terms=len(terms),
        out_type=type_code(out),
        first_type=type_code(first),
        second_type=type_code(second),
        first_factor=factors[0],
        second_factor=factors[1],
        activation=Activating(*activation),
    )
    steps.launch_threads(KERNEL, carrier, job, out.size)


def combine(
    steps: Steps, out: View, terms: Sequence[tuple[complex, View]], activation: Activation = NO_ACTIVATION
) -> None:
    parts = [real_terms(terms, imaginary) for imaginary in (False, True)[: 1 + out.is_complex]]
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
