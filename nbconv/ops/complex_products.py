"""Matrix products with complex operands, as real products.

A real or an imaginary part is strided, and so slow to read and to write. Where it can, a product takes whole rows
of alternating parts, and rearranges only an operand that is small.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from nbconv.core.program import Program
from nbconv.core.views import View

_MOST_REARRANGED = 1 << 19  # elements
_SMALL_SHARE = 1 / 4


def _alternating(view: View) -> View | None:
    """Real rows of twice the length, if the view is complex and its rows are contiguous."""
    if not view.is_complex or (view.shape[-1] > 1 and view.strides[-1] != view.dtype.itemsize):
        return None
    part = view.part(False)
    return replace(
        part, shape=(*view.shape[:-1], 2 * view.shape[-1]), strides=(*view.strides[:-1], part.dtype.itemsize)
    )


def _is_small(view: View, *others: View) -> bool:
    return view.size <= min(_MOST_REARRANGED, _SMALL_SHARE * sum(other.size for other in others))


def _parts(view: View) -> Sequence[bool]:
    return (False, True)[: 1 + view.is_complex]


def _weights(
    a: View, b: View, alpha: Any, conjugate: Sequence[bool], out_part: bool
) -> Iterator[tuple[bool, bool, float]]:
    """Each part of `a` and of `b` whose product counts in one part of the result, and its weight there."""
    for parts in product(_parts(a), _parts(b)):
        units = ((-1j if conjugated else 1j) if part else 1 for part, conjugated in zip(parts, conjugate, strict=True))
        factor = complex(alpha) * math.prod(units)
        if weight := factor.imag if out_part else factor.real:
            yield parts[0], parts[1], weight


def _spread(program: Program, a: View, b: View, conjugate: Sequence[bool]) -> View:
    """A real matrix with a row for each part of each column of `a`, and a column for each part of the result."""
    *stack, depth, columns = b.shape
    spread = program.temporary((*stack, depth * len(_parts(a)), 2 * columns))
    blocks = spread.split(b.ndim - 1, (columns, 2)).split(b.ndim - 2, (depth, len(_parts(a))))
    blocks = blocks.moveaxis(-1, 0).moveaxis(-2, 0)
    for a_part, out_part in product(_parts(a), (False, True)):
        weights = _weights(a, b, 1, conjugate, out_part)
        terms = [(weight, b.part(b_part)) for part, b_part, weight in weights if part == a_part]
        program.combine(blocks[int(a_part), int(out_part)], terms)
    return spread


def _with_small_result(
    program: Program, a: View, b: View, b_rows: View, out: View, alpha: Any, conjugate: Sequence[bool], adds: bool
) -> None:
    products = [program.temporary(out.shape, is_complex=True) for _ in _parts(a)]
    for a_part, each in zip(_parts(a), products, strict=True):
        rows = _alternating(each)
        assert rows
        program.gemm(a.part(a_part), b_rows, rows, rows, 1, 0)
    for out_part in _parts(out):
        weights = _weights(a, b, alpha, conjugate, out_part)
        terms = [(weight, products[a_part].part(b_part)) for a_part, b_part, weight in weights]
        program.combine(out.part(out_part), terms + [(1, out.part(out_part))] * adds)


def multiply(program: Program, a: View, b: View, out: View, alpha: Any, conjugate: Sequence[bool], adds: bool) -> None:
    """Store `alpha * a @ b` in `out`, or add it. A real `out` gets the real part."""
    a_rows, b_rows, out_rows = _alternating(a) if a.is_complex else a, _alternating(b), _alternating(out)
    if a_rows and out_rows and b.is_complex and not alpha.imag:
        if b_rows and not a.is_complex and not conjugate[1]:
            program.gemm(a, b_rows, out_rows, out_rows, alpha.real, int(adds))
            return
        if _is_small(b, a, out):
            program.gemm(a_rows, _spread(program, a, b, conjugate), out_rows, out_rows, alpha.real, int(adds))
            return
    if b_rows and _is_small(out, a, b):
        _with_small_result(program, a, b, b_rows, out, alpha, conjugate, adds)
        return
    for out_part in _parts(out):
        target, weights = out.part(out_part), list(_weights(a, b, alpha, conjugate, out_part))
        if not (weights or adds):
            program.combine(target, [])
        for number, (a_part, b_part, weight) in enumerate(weights):
            program.gemm(a.part(a_part), b.part(b_part), target, target, weight, int(adds or number > 0))
