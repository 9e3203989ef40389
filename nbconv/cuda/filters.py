"""Filters, a tile at a time: one launch for each pass, in which a thread loops over the taps of one output."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from nbconv.core import tables, tiling
from nbconv.core.filters import (
    AS_IT_IS,
    MAXIMUM,
    MEAN,
    MINIMUM,
    ORDERED_SUM,
    SLOPE,
    SUM,
    VALUES,
    Filter,
    Pass,
    Term,
    held_counts,
    held_start,
    weighing,
)
from nbconv.core.formulas import integer_range
from nbconv.core.program import Program
from nbconv.core.shapes import Shape
from nbconv.core.views import View
from nbconv.cuda.conversions import converters, type_code
from nbconv.cuda.formulas import evaluate, wrapper
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import (
    FLOATS,
    Bytes,
    Element,
    Elements,
    Index,
    Kernel,
    Longs,
    Unsigned,
    Variant,
    variants,
)
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda
from nbconv.cuda.staging import readable

_TILE_BYTES = 16 << 20  # of what the first passes make
_MOST_GROWTH = 1.8  # of the work, when a tile is halved
_PIECE_TAPS = 64  # A longer sum is added up in pieces, which keeps its rounding error small.
# The columns of `Job.axes`. `_FIRST` is where the first output's window starts, and `_ORIGIN` where the source does.
_SIZE, _FIRST, _WIDTH, _LENGTH, _MODE, _ORIGIN, _STRIDE, _TAP_COLUMN, _AXIS_COLUMNS = range(9)

_border_source = device_function(tables.border_source)


class Job(NamedTuple):
    source: Bytes
    source_type: Unsigned
    twin: Index  # bytes to the other part of a complex number, if a NaN there makes this part missing
    reading: Unsigned
    out: Elements  # C-ordered
    count: Index
    axes: Longs  # innermost first
    rank: Index
    # A row for each tap, and then for each one's mirror image: its offset from the window's start where the window
    # holds no padding, and then its position along each of the window's axes.
    taps: Longs
    tap_columns: Index
    tap_count: Index
    weights: Elements
    method: Unsigned
    omits: Unsigned
    heaviest: Index
    total: Element
    sign: Element
    fill: Element
    divisor: Element
    truncates: Unsigned
    least: Element  # Results wrap into the `modulus` whole numbers from this one on, unless those are none.
    modulus: Element


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, _ = variant
    read, wrapped, library, is_single = converters(real)[0], wrapper(real), cuda.libdevice, real is np.float32
    # This product is never fused with the addition that follows.
    rounded_product, truncated = (library.fmul_rn, library.truncf) if is_single else (library.dmul_rn, library.trunc)

    @device_function
    def locate(job: Job, output: Any, tap: int) -> tuple[Any, bool, bool]:
        """A tap's offset, or with -1, the window's; whether it is the fill; and whether the window is all inside."""
        offset, is_fill, is_inside = np.int64(0), False, True
        for row in range(0, job.rank * _AXIS_COLUMNS, _AXIS_COLUMNS):
            size, length, width = index(job.axes[row + _SIZE]), job.axes[row + _LENGTH], job.axes[row + _WIDTH]
            outer = index(0) if output < size else index(output // size)
            position, output = job.axes[row + _FIRST] + (output - outer * size), outer
            if width > 1:
                is_inside = is_inside and 0 <= position <= length - width
                position += job.taps[tap * job.tap_columns + job.axes[row + _TAP_COLUMN]] if tap >= 0 else 0
            source = _border_source(position, length, job.axes[row + _MODE])
            is_fill, source = is_fill or source < 0, source - job.axes[row + _ORIGIN]
            offset += (source + (length if source < 0 else -length if source >= length else 0)) * job.axes[
                row + _STRIDE
            ]
        return offset, is_fill, is_inside

    @device_function
    def value_at(job: Job, output: Any, start: Any, is_inside: bool, tap: int) -> Any:
        offset, is_fill = start + job.taps[tap * job.tap_columns], False
        if not is_inside:
            offset, is_fill, _ = locate(job, output, tap)
        value = job.fill if is_fill else read(job.source, offset, job.source_type)
        if job.twin != 0 and not is_fill and math.isnan(read(job.source, offset + job.twin, job.source_type)):
            value = real(math.nan)
        if job.reading == AS_IT_IS:
            return value
        return real(0) if value != value else value if job.reading == VALUES else real(1)

    def filter_pass(job: Job) -> None:
        output = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if output >= job.count:
            return
        start, _, is_inside = locate(job, output, -1)
        result = earlier = base = real(0)
        low, high, has_nan, has_number = real(math.inf), real(-math.inf), False, False
        if job.method == SLOPE:
            base = value_at(job, output, start, is_inside, job.heaviest)
            base = base if math.isfinite(base) else real(0)
        for tap in range(job.tap_count):
            value = value_at(job, output, start, is_inside, tap)
            low, high = value if value < low else low, value if value > high else high
            has_nan, has_number = has_nan or value != value, has_number or value == value
            if job.sign != real(0) and tap > 0:
                value += job.sign * value_at(job, output, start, is_inside, job.tap_count + tap)
            result += rounded_product(value - base, job.weights[tap])
            if job.method != ORDERED_SUM and tap % _PIECE_TAPS == _PIECE_TAPS - 1:
                earlier, result = earlier + result, real(0)
        result += earlier + base * job.total
        if job.method == MEAN:
            result = low if result < low else high if result > high else result
        elif job.method >= MAXIMUM:
            is_nan = not has_number if job.omits else has_nan
            result = real(math.nan) if is_nan else low if job.method == MINIMUM else high
        if job.truncates:
            result = truncated(result / job.divisor)
            result = wrapped(result, job.least, job.modulus) if job.modulus != real(0) else result
        job.out[output] = result

    return filter_pass


KERNEL = Kernel(_build, variants(FLOATS))


class _Part(NamedTuple):
    """Holds the positions of an array from `start` on, which may wrap round."""

    view: View
    start: Sequence[int]


def _add_pass(steps: Steps, rule: Filter, term: Term, one: Pass, x: View, source: _Part, made: _Part) -> None:
    is_first, modes = one is term.passes[0], term.borders(x.ndim)[1]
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
        rows[axis][_FIRST] -= before
        rows[axis][_WIDTH], rows[axis][_TAP_COLUMN] = before + after + 1, column
    least, modulus = integer_range(rule.whole) if rule.whole and one is not term.passes[-1] else (0, 0)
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
        sign=taps.sign,
        fill=one.fill.real,
        divisor=divisor,
        truncates=rule.whole is not None,
        least=least,
        modulus=modulus,
    )
    steps.launch_threads(KERNEL, steps.real.type, job, made.view.size)


def _add_term(steps: Steps, rule: Filter, term: Term, x: View, tile: _Part) -> None:
    source, (reaches, modes) = _Part(x.part(term.imaginary), [0] * x.ndim), term.borders(x.ndim)
    shape = held_counts(term, tile.view.shape, x.shape)
    start = list(map(held_start, tile.start, reaches, shape, x.shape, modes))
    for one in term.passes:
        for axis in one.axes:
            shape[axis], start[axis] = tile.view.shape[axis], tile.start[axis]
        made = tile if one is term.passes[-1] else _Part(steps.temporary(tuple(shape)), list(start))
        _add_pass(steps, rule, term, one, x, source, made)
        source = made


def apply_filter(steps: Steps, rule: Filter, x: View, mask: View | None, out: View, corner: Shape) -> None:
    """No library has masked arrays on a GPU."""
    x = readable(steps, x, x.part(False).dtype.newbyteorder("="))

    def held(extents: Shape) -> int:
        return sum(math.prod(held_counts(term, extents, x.shape)) for term in rule.terms)

    extents = tiling.halved(
        out.shape,
        lambda extents: held(extents) / math.prod(extents),
        lambda extents: held(extents) * steps.real.itemsize <= _TILE_BYTES,
        most_growth=_MOST_GROWTH,
    )
    reaches = map(max, zip(*(term.borders(x.ndim)[0] for term in rule.terms), strict=True))
    patterns = [
        tiling.Pattern(reach - first, length - reach - first)
        for reach, first, length in zip(reaches, corner, x.shape, strict=True)
    ]
    tiles = tiling.tiles(cast(Program, steps), tiling.whole(out.shape), extents, patterns, [x], [out])
    for box, (source,), (target,) in tiles:
        results = steps.temporary((len(rule.terms), *tiling.lengths(box)))
        start = [first + part.start for first, part in zip(corner, box, strict=True)]
        for number, term in enumerate(rule.terms):
            _add_term(steps, rule, term, source, _Part(results[number], start))
        evaluate(steps, target[box], rule.formula, [results[number] for number in range(len(rule.terms))])
