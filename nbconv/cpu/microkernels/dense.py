"""The one matrix product behind every dense convolution and gradient.

    result[i, j] (+)= sum over k of left[rows[i] + columns[k]] * right[k, j]

`j` spans one panel: TILE_VECTORS vectors. Because `left` is read through two offset tables, the
product knows nothing of rank, stride or dilation, and swapping the tables transposes `left`.
Any number of rows is exact, but `result` must have whole panels, and `right` is one panel wide.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.core.shapes import round_up
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import inlined, routine
from nbconv.cpu.jit.records import WORD, Ints, Reals, address_value
from nbconv.cpu.jit.simd import FUSED, VectorType, emit_load, emit_prefetch, emit_splat, emit_store, lane_count
from nbconv.cpu.runtime.tasks import FETCHED, LISTED, PANEL_ROWS
from nbconv.cpu.tuning import (
    CACHE_LINE,
    PIECE_DEPTH,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BYTES,
)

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
    return depth * round_up(width, panel_of(real)) / lanes_of(real) / 2


@inlined
def panel_width(pointer: Reals) -> int:
    return int(TILE_VECTORS * lane_count(pointer))


@intrinsic
def _multiply_tile(
    _: Any,
    left: Any,
    rows: Any,
    height: Any,
    columns: Any,
    depth: Any,
    right: Any,
    result: Any,
    result_pitch: Any,
    accumulate: Any,
    upcoming: Any,
    lines: Any,
) -> Any:
    """Up to TILE_ROWS rows of the product, held in registers, while prefetching `upcoming + lines[:]`."""
    vector = VectorType(left.dtype)

    def emit_height(builder: Any, value_type: Any, height: int, args: Any) -> None:
        left, rows, _, columns, depth, right, result, result_pitch, accumulate, upcoming, lines = args

        def panel(base: Any, pitch: Any, row: Any) -> list[Any]:
            start = builder.gep(base, [builder.mul(pitch, row)])
            return [builder.gep(start, [WORD(j * vector.lanes)]) for j in range(TILE_VECTORS)]

        def add_term(k: Any) -> None:
            column = builder.load(builder.gep(columns_end, [k]))
            factors = [emit_load(builder, place, value_type) for place in panel(right_end, width, k)]
            for start, row_sums in zip(starts, sums, strict=True):
                value = emit_splat(builder, builder.load(builder.gep(start, [column])), vector.lanes)
                for factor, total in zip(factors, row_sums, strict=True):
                    product = builder.fmul(value, factor, flags=FUSED)
                    builder.store(builder.fadd(product, builder.load(total), flags=FUSED), total)

        starts = [builder.gep(left, [builder.load(builder.gep(rows, [WORD(i)]))]) for i in range(height)]
        sums = [[cgutils.alloca_once_value(builder, value_type(None)) for _ in range(TILE_VECTORS)] for _ in starts]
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
        for place, total in targets:
            emit_store(builder, place, builder.load(total))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[2], WORD(height))):
                emit_height(builder, context.get_value_type(vector), height, args)

    size = types.int64
    return types.void(left, rows, size, columns, size, right, result, size, types.boolean, size, lines), emit


@routine
def multiply(
    left: Reals,
    rows: Ints,
    row_count: int,
    columns: Ints,
    depth: int,
    right: Reals,
    result: Reals,
    result_pitch: int,
    accumulate: bool,
    ahead: Ints,
) -> None:
    """One panel of the product. `row_count` and `depth` are positive."""
    panel = panel_width(left)
    # Tiles of nearly equal height: a last one of a row or two would wait on its own sums.
    tiles = (row_count + TILE_ROWS - 1) // TILE_ROWS
    short = row_count // tiles
    tall_tiles = row_count - short * tiles
    # Summing in pieces also keeps rounding error from growing with the depth.
    for start in range(0, depth, PIECE_DEPTH):
        piece = min(PIECE_DEPTH, depth - start)
        row = 0
        for tile in range(tiles):
            height = short + (tile < tall_tiles)
            # The first tiles share the fetching of the piece that follows in memory. The others fetch what is expected.
            share = (start + piece) * panel + min(tile, _UNROLL - 1) * piece * (panel // _UNROLL)
            upcoming, lines, count = address_value(right + share), ahead + PANEL_ROWS, (piece - 1) // _UNROLL + 1
            if tile >= _UNROLL and ahead[FETCHED] + count <= ahead[LISTED]:
                upcoming, lines = 0, ahead + ahead[FETCHED]
                ahead[FETCHED] += count
            _multiply_tile(
                left,
                rows + row,
                height,
                columns + start,
                piece,
                right + start * panel,
                result + row * result_pitch,
                result_pitch,
                bool(accumulate) or start > 0,
                upcoming,
                lines,
            )
            row += height
