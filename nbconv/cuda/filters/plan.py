"""Cuts a filter into tiles, and adds a launch for each pass over each."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from nbconv.core import tiling
from nbconv.core.filters import (
    AS_IT_IS,
    MEAN,
    RANK,
    SLOPE,
    SUM,
    Filter,
    Term,
    held_counts,
    held_start,
    weighing,
)
from nbconv.core.formulas import integer_range
from nbconv.core.program import Program
from nbconv.core.shapes import Shape
from nbconv.core.views import View
from nbconv.cuda.conversions import type_code
from nbconv.cuda.elementwise import combine
from nbconv.cuda.filters import selection, sums
from nbconv.cuda.filters.taps import FIRST, TAP_COLUMN, WIDTH, Job
from nbconv.cuda.formulas import evaluate
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.staging import readable

_TILE_BYTES = 16 << 20  # of what the first passes make
_MOST_GROWTH = 1.8  # of the work, when a tile is halved
_LONG = np.dtype(np.int64)


class _Part(NamedTuple):
    """Holds the positions of an array from `start` on, which may wrap round."""

    view: View
    start: Sequence[int]


def _add_pass(steps: Steps, rule: Filter, term: Term, number: int, x: View, source: _Part, made: _Part) -> None:
    one, is_first, modes = term.passes[number], number == 0, term.borders(x.ndim)[1]
    taps, method, divisor = weighing(one), one.method, 1
    if method == MEAN and not one.weights:  # Whole numbers are summed exactly, and then divided once.
        method, divisor = (SUM, len(taps.weights)) if rule.whole else (MEAN, 1)
        taps = taps._replace(weights=taps.weights * divisor / len(taps.weights))
    positions = np.concatenate([taps.positions, np.array(one.window) - 1 - taps.positions])
    rows = [
        [size, first, 1, length, mode, origin, stride, 0]
        for size, first, length, mode, origin, stride in zip(
            made.view.shape, made.start, x.shape, modes, source.start, source.view.strides, strict=True
        )
    ]
    for column, (axis, (before, after)) in enumerate(zip(one.axes, one.pads, strict=True), 1):
        rows[axis][FIRST] -= before
        rows[axis][WIDTH], rows[axis][TAP_COLUMN] = before + after + 1, column
    least, modulus = integer_range(rule.whole) if rule.whole and number < len(term.passes) - 1 else (0, 0)
    table = np.column_stack([positions @ [source.view.strides[axis] for axis in one.axes], positions])
    job = Job(
        source=source.view,
        source_type=type_code(source.view),
        twin=x.part(not term.imaginary).offset - source.view.offset if is_first and rule.omits else 0,
        reading=term.reading if is_first else AS_IT_IS,
        out=made.view,
        count=made.view.size,
        axes=np.array(rows[::-1]),
        rank=x.ndim,
        taps=table if table.size else None,
        tap_columns=table.shape[1],
        tap_count=len(taps.weights),
        weights=taps.weights if table.size else None,
        method=method,
        omits=rule.omits,
        heaviest=taps.heaviest,
        total=math.fsum(taps.weights) if method == SLOPE else 0,
        sign=taps.sign if one.is_sum else int(bool(one.weights)),
        fill=np.array(one.fill, x.dtype).astype(_LONG).item() if rule.keeps_integers else one.fill.real,
        divisor=divisor,
        truncates=rule.whole is not None,
        least=least,
        modulus=modulus,
        ranks=one.ranks(rule.omits) if one.method == RANK else None,
        flipped=-(1 << 63) if rule.keeps_integers and x.dtype.kind == "u" else 0,
    )
    steps.launch_threads(sums.KERNEL if one.is_sum else selection.KERNEL, made.view.dtype.type, job, made.view.size)


def _add_term(steps: Steps, rule: Filter, term: Term, x: View, tile: _Part) -> None:
    source, modes = _Part(x.part(term.imaginary), [0] * x.ndim), term.borders(x.ndim)[1]
    for number in range(len(term.passes)):
        made, reaches = tile, term.reaches_after(number, x.ndim)
        if number < len(term.passes) - 1:
            shape = held_counts(reaches, tile.view.shape, x.shape)
            start = list(map(held_start, tile.start, reaches, shape, x.shape, modes))
            made = _Part(steps.temporary(tuple(shape), dtype=tile.view.dtype), start)
        _add_pass(steps, rule, term, number, x, source, made)
        source = made


def apply_filter(steps: Steps, rule: Filter, x: View, mask: View | None, out: View, corner: Shape) -> None:
    """No library has masked arrays on a GPU."""
    x = readable(steps, x, x.part(False).dtype.newbyteorder("="))
    carrier = _LONG if rule.keeps_integers else steps.real

    def held(extents: Shape) -> int:
        return sum(math.prod(held_counts(term.reaches_after(0, x.ndim), extents, x.shape)) for term in rule.terms)

    extents = tiling.halved(
        out.shape,
        lambda extents: held(extents) / math.prod(extents),
        lambda extents: held(extents) * carrier.itemsize <= _TILE_BYTES,
        most_growth=_MOST_GROWTH,
    )
    reaches = map(max, zip(*(term.borders(x.ndim)[0] for term in rule.terms), strict=True))
    patterns = [
        tiling.Pattern(reach - first, length - reach - first)
        for reach, first, length in zip(reaches, corner, x.shape, strict=True)
    ]
    tiles = tiling.tiles(cast(Program, steps), tiling.whole(out.shape), extents, patterns, [x], [out])
    for box, (source,), (target,) in tiles:
        results = steps.temporary((len(rule.terms), *tiling.lengths(box)), dtype=carrier)
        start = [first + part.start for first, part in zip(corner, box, strict=True)]
        for number, term in enumerate(rule.terms):
            _add_term(steps, rule, term, source, _Part(results[number], start))
        terms = [results[number] for number in range(len(rule.terms))]
        if rule.keeps_integers:
            combine(steps, target[box], list(zip((1, -1), terms, strict=False)))
        else:
            evaluate(steps, target[box], rule.formula, terms)
