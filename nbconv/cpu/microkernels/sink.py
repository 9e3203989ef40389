"""Takes a tile's sums from the registers, through the epilogue, to the output.

The stores then overlap the next tile's arithmetic. Made in a pass of their own, they take longer than shallow sums do.
"""

from typing import Any, NamedTuple

from numba.core import cgutils

from nbconv.cpu.jit.records import WORD, Ints, Reals
from nbconv.cpu.jit.simd import emit_load, emit_prefetch, emit_splat, emit_store
from nbconv.cpu.tuning import CACHE_LINE, VECTOR_BYTES


class Sink(NamedTuple):
    """For one panel of some pixels. Addresses and offsets are in bytes."""

    target: int
    residual: int  # laid out as the target is; 0 for none
    offsets: Ints  # of each pixel, from both
    has_addend: bool
    addend_shift: int
    addends: Ints  # each pixel's address, less that shift
    biases: Reals
    bias_pitch: int  # from row to row, in reals; 0 if all have the same
    limits: Reals  # the activation: the lowest and the highest result


def _places(builder: Any, base: Any, table: Any, first_row: Any, height: int, steps: range) -> list[Any]:
    entries = builder.gep(table, [first_row])
    starts = [builder.add(base, builder.load(builder.gep(entries, [WORD(i)]))) for i in range(height)]
    return [builder.inttoptr(builder.add(start, WORD(step)), cgutils.voidptr_t) for start in starts for step in steps]


def emit_expectation(builder: Any, value: Any, first_row: Any, height: int, vectors: int) -> None:
    """Fetch what the tile will touch while it is summed."""
    sink, lines = Sink(*cgutils.unpack_tuple(builder, value)), range(0, vectors * VECTOR_BYTES, CACHE_LINE)

    def fetch(base: Any) -> None:
        for place in _places(builder, base, sink.offsets, first_row, height, lines):
            emit_prefetch(builder, place)

    fetch(sink.target)
    is_apart = builder.icmp_signed("!=", sink.residual, sink.target)
    with builder.if_then(builder.and_(cgutils.is_true(builder, sink.residual), is_apart)):
        fetch(sink.residual)


def emit_delivery(builder: Any, value: Any, first_row: Any, sums: list[list[Any]]) -> None:
    """`sums` holds a variable for each vector of each row."""
    sink, totals = Sink(*cgutils.unpack_tuple(builder, value)), [total for row in sums for total in row]
    vector, steps = totals[0].allocated_type, range(0, len(sums[0]) * VECTOR_BYTES, VECTOR_BYTES)

    def places(base: Any, table: Any) -> Any:
        return zip(_places(builder, base, table, first_row, len(sums), steps), totals, strict=True)

    for is_there, base, table in (
        (sink.has_addend, sink.addend_shift, sink.addends),
        (cgutils.is_true(builder, sink.residual), sink.residual, sink.offsets),
    ):
        with builder.if_then(is_there):
            for place, total in places(base, table):
                builder.store(builder.fadd(builder.load(total), emit_load(builder, place, vector)), total)
    rows = [
        builder.gep(sink.biases, [builder.mul(builder.add(first_row, WORD(i)), sink.bias_pitch)])
        for i in range(len(sums))
    ]
    biases = [builder.gep(row, [WORD(j * vector.count)]) for row in rows for j in range(len(steps))]
    low, high = (emit_splat(builder, builder.load(builder.gep(sink.limits, [WORD(i)])), vector.count) for i in (0, 1))
    for (place, total), bias in zip(places(sink.target, sink.offsets), biases, strict=True):
        result = builder.fadd(builder.load(total), emit_load(builder, bias, vector))
        result = builder.select(builder.fcmp_ordered("<", result, low), low, result)
        emit_store(builder, place, builder.select(builder.fcmp_ordered(">", result, high), high, result))
