"""Runs a contraction on the kernel that suits it; and GEMM and sums as contractions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbconv.core.views import DType, View
from nbconv.cuda.contraction.dimensions import ADDEND, BIAS, OUT, Contraction, Dimension, Finish, count, dimension, step
from nbconv.cuda.contraction.thin import Threading
from nbconv.cuda.contraction.tiled import Tiling, tile_for
from nbconv.cuda.elementwise import combine
from nbconv.cuda.runtime.kernels import FLOATS
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.staging import offsets, readable, slabs, stretches, writable

_LEAST_TILED_ROWS, _LEAST_TILED_COLUMNS = 24, 9
_LONG = np.dtype(np.int64)


def is_dense(whole: Contraction) -> bool:
    wide_enough = count(whole.rows) >= _LEAST_TILED_ROWS and len(whole.columns) >= _LEAST_TILED_COLUMNS
    return wide_enough and whole.element in FLOATS


def _split(whole: Contraction, parts: View) -> tuple[Contraction, Contraction, int]:
    """One contraction that writes partial sums, one that finishes them, and the distance between the parts."""
    outputs = [*whole.layers, *whole.rows, whole.columns]
    writing, reading, size = list(outputs), [], 1
    for number in sorted(range(len(outputs)), key=lambda number: step(outputs[number], OUT)):
        table = outputs[number]
        writing[number], packed = table.copy(), np.arange(len(table)) * size
        writing[number][:, OUT] = packed
        reading.append(dimension(len(table), packed, out=table[:, OUT], addend=table[:, ADDEND], bias=table[:, BIAS]))
        size *= len(table)
    layers, depth = len(whole.layers), [dimension(parts.shape[0], offsets(parts, 0))]
    return (
        Contraction(writing[:layers], writing[layers:-1], writing[-1], whole.depth, whole.a, whole.b, parts),
        whole._replace(layers=[], rows=reading, columns=dimension(1), depth=depth, a=parts, b=np.ones(1)),
        size,
    )


def contract(steps: Steps, *batch: Contraction) -> None:
    """A long sum is split into parts, which a second contraction adds in a fixed order and finishes.

    A batch shares its launches. Its members have the same columns and finish, and are parts of the same arrays.
    """
    largest = max(batch, key=lambda whole: count(whole.rows) * count(whole.depth))
    tile = tile_for(largest, len(batch)) if is_dense(largest) else None
    plans: list[Tiling | Threading] = [
        Tiling(whole, tile, len(batch)) if tile else Threading(whole, len(batch)) for whole in batch
    ]
    if all(plan.parts == 1 for plan in plans):
        plans[0].launch(steps, largest.element, [plan.work(whole, 0) for plan, whole in zip(plans, batch, strict=True)])
        return
    shapes = [
        (plan.parts, count([*whole.layers, *whole.rows, whole.columns]))
        for plan, whole in zip(plans, batch, strict=True)
    ]
    *starts, total = itertools.accumulate(map(math.prod, shapes), initial=0)
    room = steps.temporary((total,), dtype=np.dtype(largest.element))
    splits = [
        _split(whole, room[start:].split(0, shape)) for whole, start, shape in zip(batch, starts, shapes, strict=True)
    ]
    work = [plan.work(partial, size) for plan, (partial, _, size) in zip(plans, splits, strict=True)]
    plans[0].launch(steps, largest.element, work)
    contract(steps, *(finishing for _, finishing, _ in splits))


def _multiply(steps: Steps, dtype: DType, a: View, b: View, c: View, out: View, alpha: Any, beta: Any) -> None:
    if out.shape[-2] < out.shape[-1]:  # Both kernels are longer in rows than in columns.
        a, b, c, out = (view.moveaxis(-1, -2) for view in (b, a, c, out))
    a, b, addend = readable(steps, a, dtype), readable(steps, b, dtype), readable(steps, c, dtype) if beta else None
    with writable(steps, out, dtype) as y:

        def kept(axis: int, a: View | None, b: View | None) -> Dimension:
            along = (offsets(view, axis) for view in (a, b, None, None, y, addend))
            return dimension(y.shape[axis], *along)

        layers = [kept(axis, a, b) for axis in range(y.ndim - 2)]
        summed = [(axis, axis) for axis in range(y.ndim - 2, a.ndim - 2)] + [(-1, -2)]
        depth = [dimension(a.shape[left], offsets(a, left), offsets(b, right)) for left, right in summed]
        rows, columns = [kept(-2, a, None)], kept(-1, None, b)
        contract(steps, Contraction(layers, rows, columns, depth, a, b, y, addend, None, Finish(alpha, beta)))


def gemm(steps: Steps, a: View, b: View, c: View, out: View, alpha: float, beta: float) -> None:
    _multiply(steps, steps.real, a, b, c, out, alpha, beta)


def integer_gemm(steps: Steps, a: View, b: View, c: View, out: View, alpha: int, beta: int) -> None:
    """Sums wrap around in 64 bits, and so in every narrower type."""
    alpha, beta = ((int(factor) + 2**63) % 2**64 - 2**63 for factor in (alpha, beta))
    if a.size and out.size:
        _multiply(steps, _LONG, a, b, c, out, alpha, beta)
    else:
        combine(steps, out, [(beta, c)] if beta else [])


def _sum(steps: Steps, x: View, out: View) -> None:
    """Over the axes along which `out`, which is real and in working precision, broadcasts to `x`."""
    is_kept = [kept == size for kept, size in zip(out.shape, x.shape, strict=True)]
    boxes = stretches([1 if kept else size for kept, size in zip(is_kept[1:], x.shape[1:], strict=True)])
    pieces = ((slab, box) for (slab,) in ([[x]] if is_kept[0] else slabs(steps, x)) for box in boxes)
    for number, (slab, box) in enumerate(pieces):
        summed = (slice(None) if kept else part for kept, part in zip(is_kept[1:], box, strict=True))
        terms = readable(steps, slab[(slice(None), *summed)])
        rows: Sequence[Dimension] = [
            dimension(size, offsets(terms, axis), out=offsets(out, axis), addend=offsets(out, axis))
            for axis, size in enumerate(terms.shape)
            if is_kept[axis]
        ]
        depth = [dimension(size, offsets(terms, axis)) for axis, size in enumerate(terms.shape) if not is_kept[axis]]
        finish = Finish(beta=int(number > 0))
        contract(steps, Contraction([], rows, dimension(1), depth, terms, np.ones(1), out, out, None, finish))


def channel_sums(steps: Steps, x: View, out: View) -> None:
    with writable(steps, out) as sums:
        _sum(steps, x, sums[(None, slice(None), *[None] * (x.ndim - 2))])


def reduce(steps: Steps, out: View, x: View, factor: complex) -> None:
    if not (factor and x.size):
        combine(steps, out, [])
        return
    sums = steps.temporary(out.shape, x.is_complex)
    for imaginary in (False, True)[: 1 + x.is_complex]:
        _sum(steps, x.part(imaginary), sums.part(imaginary)[(None,) * (x.ndim - out.ndim)])
    combine(steps, out, [(factor, sums)])
