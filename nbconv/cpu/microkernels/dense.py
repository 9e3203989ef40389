"""The one matrix product behind every dense convolution and gradient.

    result[i, j] (+)= sum over k of left[rows[i] + columns[k]] * right[k, j]

`j` spans one panel: TILE_VECTORS vectors. Because `left` is read through two offset tables, the
product knows nothing of rank, stride or dilation, and swapping the tables transposes `left`.
Any number of rows is exact, but `result` must have whole vectors, and `right` is one panel wide.
"""

import itertools
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.core.shapes import ceil_div, round_up
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import inlined, routine
from nbconv.cpu.jit.records import WORD, Ints, Reals, address_value
from nbconv.cpu.jit.simd import FUSED, VectorType, emit_load, emit_prefetch, emit_splat, emit_store, lane_count
from nbconv.cpu.microkernels.sink import Sink, emit_delivery, emit_expectation
from nbconv.cpu.runtime.driver import FETCHED, HAS_WEIGHTS, LISTED, PANEL_ROWS
from nbconv.cpu.tuning import (
    CACHE_LINE,
    COSTS,
    TILE_ROWS,
    TILE_VECTORS,
    TUNING,
    VECTOR_BYTES,
)

PIECE_DEPTH = TUNING.piece_depth
_UNROLL = 4


def lanes_of(real: DType) -> int:
    return VECTOR_BYTES // real.itemsize


def panel_of(real: DType) -> int:
    return TILE_VECTORS * lanes_of(real)


def block_pitch(channels: int, real: DType) -> int:
    """Whole vectors, and never so round a number that pixels compete for the same cache sets."""
    pitch = round_up(channels, lanes_of(real))
    return pitch + (CACHE_LINE // real.itemsize if pitch * real.itemsize % 512 == 0 else 0)


def multiply_cycles(depth: float, width: int, real: DType) -> float:
    """The time for one row of a product, at two vector multiply-adds a cycle."""
    panels, rest = divmod(ceil_div(width, lanes_of(real)), TILE_VECTORS)
    return depth * (panels * TILE_VECTORS + rest * COSTS.part_of_panel) / 2


@inlined
def panel_width(pointer: Reals) -> int:
    return int(TILE_VECTORS * lane_count(pointer))


@intrinsic
def _multiply_tile(
    _: Any,
    left: Any,
    rows: Any,
    height: Any,
    vectors: Any,
    columns: Any,
    depth: Any,
    right: Any,
    result: Any,
    result_pitch: Any,
    accumulate: Any,
    upcoming: Any,
    lines: Any,
    sink: Any,
    first_row: Any,
) -> Any:
    """Up to TILE_ROWS rows of the product, held in registers, while prefetching `upcoming + lines[:]`."""
    vector, has_sink = VectorType(left.dtype), sink != types.none

    def emit_height(builder: Any, value_type: Any, height: int, vectors: int, args: Any) -> None:
        left, rows, _, _, columns, depth, right, result, result_pitch, accumulate, upcoming, lines = args[:-2]
        sink, first_row = args[-2:]

        def panel(base: Any, pitch: Any, row: Any) -> list[Any]:
            start = builder.gep(base, [builder.mul(pitch, row)])
            return [builder.gep(start, [WORD(j * vector.lanes)]) for j in range(vectors)]

        def add_term(k: Any) -> None:
            column = builder.load(builder.gep(columns_end, [k]))
            factors = [emit_load(builder, place, value_type) for place in panel(right_end, width, k)]
            for start, row_sums in zip(starts, sums, strict=True):
                value = emit_splat(builder, builder.load(builder.gep(start, [column])), vector.lanes)
                for factor, total in zip(factors, row_sums, strict=True):
                    product = builder.fmul(value, factor, flags=FUSED)
                    builder.store(builder.fadd(product, builder.load(total), flags=FUSED), total)

        if has_sink:
            emit_expectation(builder, sink, first_row, height, vectors)
        starts = [builder.gep(left, [builder.load(builder.gep(rows, [WORD(i)]))]) for i in range(height)]
        sums = [[cgutils.alloca_once_value(builder, value_type(None)) for _ in range(vectors)] for _ in starts]
        # Counting up to zero saves registers and instructions, which matter when two threads share a core.
        width, done = WORD(TILE_VECTORS * vector.lanes), builder.append_basic_block()
        columns_end, right_end = builder.gep(columns, [depth]), panel(right, width, depth)[0]
        with cgutils.for_range_slice(builder, builder.neg(depth), WORD(0), WORD(_UNROLL)) as (first, number):
            line = builder.load(builder.gep(lines, [number]))
            emit_prefetch(builder, builder.inttoptr(builder.add(upcoming, line), cgutils.voidptr_t))
            add_term(first)
            for step in range(1, _UNROLL):
                # A branch before each term also keeps LLVM from mixing them, which for some processors spills sums.
                more = builder.append_basic_block()
                builder.cbranch(builder.icmp_signed("<", first, WORD(-step)), more, done)
                builder.position_at_end(more)
                add_term(builder.add(first, WORD(step)))
        builder.branch(done)
        builder.position_at_end(done)

        targets = [
            pair for i in range(height) for pair in zip(panel(result, result_pitch, WORD(i)), sums[i], strict=True)
        ]
        with builder.if_then(accumulate):
            for place, total in targets:
                builder.store(builder.fadd(builder.load(total), emit_load(builder, place, value_type)), total)
        if has_sink:
            emit_delivery(builder, sink, first_row, sums)
            return
        for place, total in targets:
            emit_store(builder, place, builder.load(total))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(args[3], WORD(TILE_ROWS)), args[2]), done)
        for height, vectors in itertools.product(range(1, TILE_ROWS + 1), range(1, TILE_VECTORS + 1)):
            switch.add_case(vectors * TILE_ROWS + height, block := builder.append_basic_block())
            builder.position_at_end(block)
            emit_height(builder, context.get_value_type(vector), height, vectors, args)
            builder.branch(done)
        builder.position_at_end(done)

    size = types.int64
    product = left, rows, size, size, columns, size, right, result, size, types.boolean
    return types.void(*product, size, lines, sink, size), emit


@inlined
def _multiply_piece(
    left: Reals,
    rows: Ints,
    row_count: int,
    columns: Ints,
    depth: int,
    right: Reals,
    width: int,
    result: Reals,
    result_pitch: int,
    accumulate: bool,
    ahead: Ints,
    sink: Sink | None,
) -> None:
    panel, vectors = panel_width(left), min((width + lane_count(left) - 1) // lane_count(left), TILE_VECTORS)
    # Tiles of nearly equal height: a last one of a row or two would wait on its own sums.
    tiles = (row_count + TILE_ROWS - 1) // TILE_ROWS
    short = row_count // tiles
    tall_tiles, row = row_count - short * tiles, 0
    for tile in range(tiles):
        height = short + (tile < tall_tiles)
        # The first tiles share the fetching of the piece that follows in memory. The others fetch what is expected.
        share = depth * panel + min(tile, _UNROLL - 1) * depth * (panel // _UNROLL)
        upcoming, lines, count = address_value(right + share), ahead + PANEL_ROWS, (depth - 1) // _UNROLL + 1
        if (tile >= _UNROLL or ahead[HAS_WEIGHTS]) and ahead[FETCHED] + count <= ahead[LISTED]:
            upcoming, lines = 0, ahead + ahead[FETCHED]
            ahead[FETCHED] += count
        _multiply_tile(
            left,
            rows + row,
            height,
            vectors,
            columns,
            depth,
            right,
            result + row * result_pitch,
            result_pitch,
            accumulate,
            upcoming,
            lines,
            sink,
            row,
        )
        row += height


@routine
def multiply(
    left: Reals,
    rows: Ints,
    row_count: int,
    columns: Ints,
    depth: int,
    right: Reals,
    width: int,
    result: Reals,
    result_pitch: int,
    accumulate: bool,
    ahead: Ints,
) -> None:
    """The first `width` columns of one panel of the product, rounded up to vectors. All counts are positive."""
    # Summing in pieces also keeps rounding error from growing with the depth.
    for start in range(0, depth, PIECE_DEPTH):
        terms, piece, factors = columns + start, min(PIECE_DEPTH, depth - start), right + start * panel_width(left)
        adds = bool(accumulate) or start > 0
        _multiply_piece(left, rows, row_count, terms, piece, factors, width, result, result_pitch, adds, ahead, None)


@routine
def multiply_into(
    left: Reals,
    rows: Ints,
    row_count: int,
    columns: Ints,
    depth: int,
    right: Reals,
    width: int,
    spare: Reals,
    spare_pitch: int,
    ahead: Ints,
    sink: Sink,
) -> None:
    """As `multiply`, but the last piece's sums go from the registers to `sink`. `width` is in whole vectors."""
    start = (depth - 1) // PIECE_DEPTH * PIECE_DEPTH
    if start:
        multiply(left, rows, row_count, columns, start, right, width, spare, spare_pitch, False, ahead)
    terms, piece, factors = columns + start, depth - start, right + start * panel_width(left)
    _multiply_piece(left, rows, row_count, terms, piece, factors, width, spare, spare_pitch, start > 0, ahead, sink)
