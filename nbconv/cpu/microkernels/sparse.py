"""The product of `dense.multiply`, less the terms whose input is zero. After a ReLU, about half of them are.

A tile is one row of several panels. Its terms come in *stretches* of neighbouring channels, with a bit for each that
counts. The sums are cut and ordered as the dense ones are, so which of the two is used has no say in the result.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.core.shapes import ConvGeometry, ceil_div, even_chunk
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import inlined, kernel
from nbconv.cpu.jit.records import WORD, Ints, Reals, Record
from nbconv.cpu.jit.simd import (
    FUSED,
    VectorType,
    any_nan,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    lane_count,
    load,
    load_first,
    nonzero_lanes,
    zeros,
)
from nbconv.cpu.microkernels.dense import PIECE_DEPTH, lanes_of, panel_of, panel_width
from nbconv.cpu.microkernels.sink import Sink, emit_delivery, emit_expectation
from nbconv.cpu.runtime.driver import FETCHED, LISTED
from nbconv.cpu.tuning import CACHE_LINE, TILE_VECTORS, TUNING, VECTOR_BYTES

STRETCH_DEPTH = TUNING.stretch_depth
# With fewer than eight vectors, a sum waits for its own last term.
_FEWEST_VECTORS, _BEST_VECTORS, _MOST_VECTORS = 5, 8, 12
_STRETCH_TERMS = 6  # Starting and ending a stretch takes as long as so many.
_SAMPLED_ROWS, _SAMPLED_STRETCHES = 7, 8
_SAMPLING_ERROR = 30  # per mille
_ROWS_AHEAD = 3
_LINES_FOR_A_ROW = 4


class Skipping(Record):
    width: int  # filters in a tile
    stretches: int
    cuts: Ints  # the term that each starts at, and then the depth
    most_per_mille: int  # of nonzero inputs, for skipping to pay


class Rows(NamedTuple):
    """The left operand, as `dense.multiply` takes it."""

    values: Reals
    starts: Ints
    number: int
    columns: Ints


class Sums(NamedTuple):
    running: Reals  # scratch, for each row's tile
    result: Reals
    pitch: int
    has_sink: bool  # If so, `result` is only scratch too.
    sink: Sink


def sparse_width(filters: int, real: DType) -> int:
    """The filters in a tile, for whole panels of nearly equal tiles."""
    vectors, panel = ceil_div(filters, lanes_of(real)), panel_of(real)
    tiles = max(vectors // _BEST_VECTORS, ceil_div(vectors, _MOST_VECTORS))
    return even_chunk(filters, ceil_div(ceil_div(filters, tiles), panel) * panel, panel)


def can_skip(geometry: ConvGeometry, real: DType) -> bool:
    """Whether the layer is wide enough to gain."""
    return ceil_div(geometry.filters, lanes_of(real)) >= _FEWEST_VECTORS and geometry.channels >= STRETCH_DEPTH // 2


def handicap(geometry: ConvGeometry, real: DType) -> float:
    """For the cost of a way that skips nothing. Costs are for dense inputs, but many a wide layer follows a ReLU."""
    return 1.1 if can_skip(geometry, real) else 1


def plan_skipping(geometry: ConvGeometry, filters: int, real: DType) -> Skipping:
    """For tasks of so many filters."""
    width, channels = sparse_width(filters, real), geometry.channels
    vectors, depth = ceil_div(min(width, geometry.filters), lanes_of(real)), channels * geometry.taps
    starts = np.add.outer(np.arange(0, depth, channels), np.arange(0, channels, STRETCH_DEPTH))
    cuts = np.union1d(starts, [*range(0, depth, PIECE_DEPTH), depth]).astype(np.int64)
    overhead = _STRETCH_TERMS * ((len(cuts) - 1) / depth - 1 / 64)  # beyond that of the longest stretches
    share = TUNING.sparse_share * min(vectors / _BEST_VECTORS, 1) ** 2 - overhead
    return Skipping(width=width, stretches=len(cuts) - 1, cuts=cuts, most_per_mille=int(1000 * share))


@intrinsic
def _bit_count(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@inlined
def _nonzero_bits(values: Reals, count: int) -> int:
    bits, lanes = 0, lane_count(values)
    if count == STRETCH_DEPTH:  # A constant count is unrolled.
        for k in range(0, STRETCH_DEPTH, lanes):
            bits |= nonzero_lanes(load(values + k)) << k
    else:
        for k in range(0, count, lanes):
            bits |= nonzero_lanes(load_first(values + k, count - k)) << k
    return bits


@kernel
def mark_nonzero(skipping: Skipping, rows: Rows, bits: Ints) -> bool:
    """Fill `bits[stretch, row]`, and say whether to skip zeros. A sample spares dense inputs the whole pass."""
    nonzero = sampled = 0
    step, cuts = skipping.stretches // _SAMPLED_STRETCHES + 1, skipping.cuts
    for sample in range(_SAMPLED_ROWS):
        values = rows.values + rows.starts[(2 * sample + 1) * rows.number // (2 * _SAMPLED_ROWS)]
        for number in range(sample % step, skipping.stretches, step):
            count = cuts[number + 1] - cuts[number]
            nonzero += _bit_count(_nonzero_bits(values + rows.columns[cuts[number]], count))
            sampled += count
    if 1000 * nonzero >= (skipping.most_per_mille + _SAMPLING_ERROR) * sampled:
        return False
    nonzero = 0
    for row in range(rows.number):
        for number in range(skipping.stretches):
            values = rows.values + (rows.starts[row] + rows.columns[cuts[number]])
            bits[number * rows.number + row] = marks = _nonzero_bits(values, cuts[number + 1] - cuts[number])
            nonzero += _bit_count(marks)
    return bool(1000 * nonzero < skipping.most_per_mille * rows.number * cuts[skipping.stretches])


@inlined
def _are_finite(weights: Reals, count: int, panels: int, panel_step: int) -> bool:
    """Zero times any other weight is NaN, which must not be skipped. This also brings them into the first cache."""
    lanes = lane_count(weights)
    first = second = third = fourth = zero = zeros(weights)
    for panel in range(panels):
        start, size = weights + panel * panel_step, count * panel_width(weights)
        for i in range(0, size - 3 * lanes, 4 * lanes):
            first, second = first + zero * load(start + i), second + zero * load(start + (i + lanes))
            third, fourth = third + zero * load(start + (i + 2 * lanes)), fourth + zero * load(start + (i + 3 * lanes))
        for i in range(size - size % (4 * lanes), size, lanes):
            first += zero * load(start + i)
    return not any_nan(first + second + third + fourth)


def _emit_terms(builder: Any, values: Any, bits: Any, starts: list[Any], sums: list[Any]) -> None:
    """For each bit, add that value times that row of the weights, whose vectors begin at `starts`."""
    vector, left = sums[0].allocated_type, cgutils.alloca_once_value(builder, bits)
    term, done = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(cgutils.is_true(builder, bits), term, done)
    builder.position_at_end(term)
    k = builder.cttz(builder.load(left), cgutils.true_bit)
    value = emit_splat(builder, builder.load(builder.gep(values, [k])), vector.count)
    offset = builder.mul(k, WORD(TILE_VECTORS * vector.count))
    for start, total in zip(starts, sums, strict=True):
        product = builder.fmul(value, emit_load(builder, builder.gep(start, [offset]), vector), flags=FUSED)
        builder.store(builder.fadd(product, builder.load(total), flags=FUSED), total)
    builder.store(builder.and_(builder.load(left), builder.sub(builder.load(left), WORD(1))), left)
    builder.cbranch(cgutils.is_true(builder, builder.load(left)), term, done)
    builder.position_at_end(done)


class _Stretch(NamedTuple):
    """One stretch of every row's tile."""

    values: Reals
    starts: Ints  # of each row among those
    rows: int
    bits: Ints
    forced: int  # bits that count in every row
    weights: Reals
    panel_step: int
    upcoming: int  # from the weights to the next stretch's
    lines: Ints  # to fetch, `_LINES_FOR_A_ROW` at a time
    fetching_rows: int
    resumes: bool  # the running sums
    running: Reals
    adds: bool  # what the target holds, before storing there
    target: Reals
    pitch: int
    delivers: bool  # to the sink instead


def _emit_row(builder: Any, stretch: _Stretch, sink: Any, row: Any, starts: list[Any], sums: list[Any]) -> None:
    vector, later = sums[0].allocated_type, builder.add(row, WORD(_ROWS_AHEAD))
    line_items = CACHE_LINE * vector.count // VECTOR_BYTES

    def entry(table: Any, index: Any) -> Any:
        return builder.load(builder.gep(table, [index]))

    def places(base: Any, pitch: Any) -> Any:
        start = builder.gep(base, [builder.mul(row, pitch)])
        return [(builder.gep(start, [WORD(j * vector.count)]), total) for j, total in enumerate(sums)]

    with builder.if_then(
        builder.icmp_signed("<", row, WORD(STRETCH_DEPTH * TILE_VECTORS * vector.count // line_items))
    ):
        upcoming = builder.add(stretch.upcoming, builder.mul(row, WORD(line_items)))
        for start in starts[::TILE_VECTORS]:
            emit_prefetch(builder, builder.gep(start, [upcoming]))
    with builder.if_then(builder.icmp_signed("<", row, stretch.fetching_rows)):
        for i in range(_LINES_FOR_A_ROW):
            line = entry(stretch.lines, builder.add(builder.mul(row, WORD(_LINES_FOR_A_ROW)), WORD(i)))
            emit_prefetch(builder, builder.inttoptr(line, cgutils.voidptr_t))
    with builder.if_then(stretch.delivers):
        emit_expectation(builder, sink, later, 1, len(sums))

    for total in sums:
        builder.store(vector(None), total)
    with builder.if_then(stretch.resumes):
        for place, total in places(stretch.running, WORD(len(sums) * vector.count)):
            builder.store(emit_load(builder, place, vector), total)
    values = builder.gep(stretch.values, [entry(stretch.starts, row)])
    _emit_terms(builder, values, builder.or_(entry(stretch.bits, row), stretch.forced), starts, sums)
    with builder.if_then(stretch.adds):
        for place, total in places(stretch.target, stretch.pitch):
            builder.store(builder.fadd(builder.load(total), emit_load(builder, place, vector)), total)
    with builder.if_else(stretch.delivers) as (to_sink, to_target):
        with to_sink:
            emit_delivery(builder, sink, row, [sums])
        with to_target:
            for place, total in places(stretch.target, stretch.pitch):
                emit_store(builder, place, builder.load(total))


@intrinsic
def _multiply_stretch(_: Any, stretch: Any, vectors: Any, sink: Any) -> Any:
    vector = VectorType(stretch[0].dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        stretch, done = _Stretch(*cgutils.unpack_tuple(builder, args[0])), builder.append_basic_block()
        switch = builder.switch(args[1], done)
        for count in range(1, _MOST_VECTORS + 1):
            switch.add_case(count, block := builder.append_basic_block())
            builder.position_at_end(block)
            sums = [cgutils.alloca_once(builder, context.get_value_type(vector)) for _ in range(count)]
            panels = [builder.gep(stretch.weights, [builder.mul(stretch.panel_step, WORD(p))]) for p in range(count)]
            starts = [builder.gep(panel, [WORD(j * vector.lanes)]) for panel in panels for j in range(TILE_VECTORS)]
            with cgutils.for_range(builder, stretch.rows) as loop:
                _emit_row(builder, stretch, args[2], loop.index, starts[:count], sums)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(stretch, types.int64, sink), emit


@kernel
def multiply_nonzero(
    skipping: Skipping, rows: Rows, bits: Ints, right: Reals, width: int, sums: Sums, ahead: Ints
) -> None:
    """`bits` are from `mark_nonzero`. `right` holds the panels of `width` filters, at most a tile's."""
    depth, panel, lanes = skipping.cuts[skipping.stretches], panel_width(right), lane_count(right)
    vectors, panels, panel_step = (width + lanes - 1) // lanes, (width + panel - 1) // panel, depth * panel
    for number in range(skipping.stretches):
        first, stop = skipping.cuts[number], skipping.cuts[number + 1]
        weights, ends_piece = right + first * panel, stop % PIECE_DEPTH == 0 or stop == depth
        fetching_rows = min((ahead[LISTED] - ahead[FETCHED]) // _LINES_FOR_A_ROW, rows.number)
        forced = 0 if _are_finite(weights, stop - first, panels, panel_step) else ~(-2 << stop - first - 1)
        upcoming = (stop * panel if stop < depth else panels * panel_step) - first * panel
        target, pitch = (sums.result, sums.pitch) if ends_piece else (sums.running, vectors * lanes)
        stretch = _Stretch(
            values=rows.values + rows.columns[first],
            starts=rows.starts,
            rows=rows.number,
            bits=bits + number * rows.number,
            forced=forced,
            weights=weights,
            panel_step=panel_step,
            upcoming=upcoming,
            lines=ahead + ahead[FETCHED],
            fetching_rows=fetching_rows,
            resumes=first % PIECE_DEPTH > 0,
            running=sums.running,
            adds=ends_piece & (first >= PIECE_DEPTH),
            target=target,
            pitch=pitch,
            delivers=(stop == depth) & (sums.has_sink != 0),
        )
        _multiply_stretch(stretch, vectors, sums.sink)
        ahead[FETCHED] += fetching_rows * _LINES_FOR_A_ROW
