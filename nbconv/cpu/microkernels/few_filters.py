"""The register tiles for a few filters.

Both are sums of outer products. In `filter_tile` the lanes are separate results, and in `dot_tile` parts of one sum.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.cpu.jit.records import WORD
from nbconv.cpu.jit.simd import FUSED, VectorType, emit_load, emit_splat, emit_store

# A tile's other side, by its number of filters less one: as much as 16 registers hold.
TILE_WIDTHS = (8, 5, 4, 3)
MOST_FILTERS = len(TILE_WIDTHS)
MOST_SUMS = max(height * width for height, width in enumerate(TILE_WIDTHS, 1))


def _emit_tiles(builder: Any, filters: Any, emit_tile: Callable[[range, range], None]) -> None:
    for height, width in enumerate(TILE_WIDTHS, 1):
        with builder.if_then(builder.icmp_signed("==", filters, WORD(height))):
            emit_tile(range(height), range(width))


def _emit_sums(builder: Any, vector: Any, rows: range, columns: range, count: Any, terms: Callable[[Any], Any]) -> Any:
    """`terms(k)` gives two functions that emit a row's and a column's factor."""
    sums = {(i, j): cgutils.alloca_once_value(builder, vector(None)) for i in rows for j in columns}
    with cgutils.for_range(builder, count) as loop:
        row_factor, column_factor = terms(loop.index)
        # Hold the shorter side in registers, and stream the other.
        held = [column_factor(j) for j in columns] if len(columns) < len(rows) else [row_factor(i) for i in rows]
        for outer in rows if len(columns) < len(rows) else columns:
            streamed = row_factor(outer) if len(columns) < len(rows) else column_factor(outer)
            for inner, factor in enumerate(held):
                total = sums[(outer, inner) if len(columns) < len(rows) else (inner, outer)]
                product = builder.fmul(streamed, factor, flags=FUSED)
                builder.store(builder.fadd(product, builder.load(total), flags=FUSED), total)
    return {place: builder.load(total) for place, total in sums.items()}


def _entry(builder: Any, table: Any, index: Any) -> Any:
    return builder.load(builder.gep(table, [WORD(index) if isinstance(index, int) else index]))


@intrinsic
def filter_tile(
    _: Any,
    filters: Any,
    weights: Any,
    pitch: Any,
    source: Any,
    sources: Any,
    columns: Any,
    depth: Any,
    result: Any,
    filter_step: Any,
    results: Any,
    accumulate: Any,
) -> Any:
    """`result[i * filter_step + results[j]] (+)= sum of weights[k * pitch + i] * source[sources[j] + columns[k]]`."""
    vector = VectorType(source.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        filters, weights, pitch, source, sources, columns, depth, result, filter_step, results, accumulate = args
        value_type = context.get_value_type(vector)

        def emit_tile(rows: range, tile_columns: range) -> None:
            starts = [builder.gep(source, [_entry(builder, sources, j)]) for j in tile_columns]

            def terms(k: Any) -> Any:
                row, column = builder.gep(weights, [builder.mul(k, pitch)]), _entry(builder, columns, k)
                return (
                    lambda i: emit_splat(builder, _entry(builder, row, i), vector.lanes),
                    lambda j: emit_load(builder, builder.gep(starts[j], [column]), value_type),
                )

            sums = _emit_sums(builder, value_type, rows, tile_columns, depth, terms)
            offsets = [_entry(builder, results, j) for j in tile_columns]
            places = {
                (i, j): builder.gep(result, [builder.add(builder.mul(filter_step, WORD(i)), offsets[j])])
                for i, j in sums
            }
            with builder.if_else(accumulate) as (adding, replacing):
                with adding:
                    # All loads come first, because a short last tile repeats a position.
                    added = [
                        builder.fadd(sums[key], emit_load(builder, place, value_type)) for key, place in places.items()
                    ]
                    for place, total in zip(places.values(), added, strict=True):
                        emit_store(builder, place, total)
                with replacing:
                    for key, place in places.items():
                        emit_store(builder, place, sums[key])

        _emit_tiles(builder, filters, emit_tile)

    size = types.int64
    return types.void(size, weights, size, source, sources, columns, size, result, size, results, types.boolean), emit


@intrinsic
def dot_tile(
    _: Any,
    filters: Any,
    dy: Any,
    filter_step: Any,
    results: Any,
    source: Any,
    sources: Any,
    count: Any,
    columns: Any,
    totals: Any,
) -> Any:
    """Sums `dy[i * filter_step + results[p]] * source[sources[p] + columns[j]]` into vector `j * filters + i`."""
    vector = VectorType(source.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        filters, dy, filter_step, results, source, sources, count, columns, totals = args
        value_type = context.get_value_type(vector)

        def emit_tile(rows: range, tile_columns: range) -> None:
            planes = [builder.gep(dy, [builder.mul(filter_step, WORD(i))]) for i in rows]
            starts = [builder.gep(source, [_entry(builder, columns, j)]) for j in tile_columns]

            def terms(p: Any) -> Any:
                in_result, in_source = _entry(builder, results, p), _entry(builder, sources, p)
                return (
                    lambda i: emit_load(builder, builder.gep(planes[i], [in_result]), value_type),
                    lambda j: emit_load(builder, builder.gep(starts[j], [in_source]), value_type),
                )

            for (i, j), total in _emit_sums(builder, value_type, rows, tile_columns, count, terms).items():
                emit_store(builder, builder.gep(totals, [WORD((j * len(rows) + i) * vector.lanes)]), total)

        _emit_tiles(builder, filters, emit_tile)

    size = types.int64
    return types.void(size, dy, size, results, source, sources, size, columns, totals), emit
