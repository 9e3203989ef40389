"""Converts elements of any type and byte order to or from reals. Neighbours go a vector at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.cpu.jit.compiler import inlined, on_demand
from nbconv.cpu.jit.records import WORD, Reals, item_size
from nbconv.cpu.jit.simd import WIDE, VectorType, emit_load, emit_store, lane_count
from nbconv.cpu.staging.elements import BOOL, FLOAT, SIGNED, UNSIGNED, Operand, read_bits, read_element, write_element
from nbconv.cpu.tuning import CONVERTS_HALVES

IN, OUT = 0, 1

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_TYPES = [(BOOL, 1), *((kind, size) for kind in (SIGNED, UNSIGNED) for size in (1, 2, 4)), (FLOAT, 4), (FLOAT, 8)]
_TYPES += [(SIGNED, 8)]


def _each_type(builder: Any, kind: Any, size: Any, real_size: int) -> Iterator[tuple[int, int]]:
    """Emit a case for each type that is converted in vectors."""
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(size, WORD(4)), kind), done)
    for case in _TYPES + [(FLOAT, 2)] * (CONVERTS_HALVES and real_size == 4):
        switch.add_case(4 * case[1] + case[0], block := builder.append_basic_block())
        builder.position_at_end(block)
        yield case
        builder.branch(done)
    builder.position_at_end(done)


def _in_order(builder: Any, bits: Any, swapped: Any) -> Any:
    size, count = bits.type.element.width // 8, bits.type.count
    raw = builder.bitcast(bits, ir.VectorType(ir.IntType(8), count * size))
    picks = ir.VectorType(ir.IntType(32), count * size)([byte ^ size - 1 for byte in range(count * size)])
    return builder.select(swapped, builder.bitcast(builder.shuffle_vector(raw, raw, picks), bits.type), bits)


@intrinsic
def _convert_vectors(
    _: Any, direction: Any, kind: Any, size: Any, swapped: Any, address: Any, count: Any, reals: Any
) -> Any:
    """Each type has a loop of its own. The last vector overlaps the one before it."""
    lanes, real_size = VectorType(reals.dtype).lanes, reals.dtype.bitwidth // 8

    def integers(size: int) -> Any:
        return ir.VectorType(ir.IntType(8 * size), lanes)

    def floats(size: int) -> Any:
        return ir.VectorType(_FLOATS[size], lanes)

    def resized(builder: Any, values: Any, old: int, new: int) -> Any:
        return (builder.fpext if old < new else builder.fptrunc)(values, floats(new))

    def to_reals(builder: Any, bits: Any, kind: int, size: int) -> Any:
        if kind == FLOAT:
            return resized(builder, builder.bitcast(bits, floats(size)), size, real_size)
        bits = builder.icmp_unsigned("!=", bits, bits.type(None)) if kind == BOOL else bits
        return (builder.sitofp if kind == SIGNED else builder.uitofp)(bits, floats(real_size))

    def to_bits(builder: Any, values: Any, kind: int, size: int) -> Any:
        if kind == FLOAT:
            return builder.bitcast(resized(builder, values, real_size, size), integers(size))
        return builder.trunc(builder.fptosi(values, integers(4 if size < 4 else 8)), integers(size))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        direction, kinds, sizes, swapped, address, count, reals = args
        last = builder.sub(count, WORD(lanes))

        @contextmanager
        def each_vector(size: int) -> Iterator[tuple[Any, Any]]:
            with cgutils.for_range_slice(builder, WORD(0), count, WORD(lanes)) as (start, _):
                first = builder.select(builder.icmp_signed("<", start, last), start, last)
                element = builder.add(address, builder.mul(first, WORD(size)))
                yield builder.inttoptr(element, cgutils.voidptr_t), builder.gep(reals, [first])

        for kind, size in _each_type(builder, kinds, sizes, real_size):
            with builder.if_else(builder.icmp_signed("==", direction, WORD(IN))) as (reading, writing):
                with reading, each_vector(size) as (elements, values):
                    bits = _in_order(builder, emit_load(builder, elements, integers(size)), swapped)
                    emit_store(builder, values, to_reals(builder, bits, kind, size))
                with writing, each_vector(size) as (elements, values):
                    bits = to_bits(builder, emit_load(builder, values, floats(real_size)), kind, size)
                    emit_store(builder, elements, _in_order(builder, bits, swapped))

    word = types.int64
    return types.void(word, word, word, types.boolean, word, word, reals), emit


@on_demand
def convert(direction: int, array: Operand, address: int, stride: int, count: int, reals: Reals) -> None:
    lanes, has_vectors = lane_count(reals), array.size < 8 or (array.kind == SIGNED and direction == IN)
    if array.kind == FLOAT:
        has_vectors = array.size > 2 or (CONVERTS_HALVES and item_size(reals) == 4)
    if count >= lanes and stride == array.size and has_vectors:
        _convert_vectors(direction, array.kind, array.size, array.swapped, address, count, reals)
    elif direction == OUT:
        for i in range(count):
            write_element(array, address + i * stride, reals[i])
    elif array.kind == UNSIGNED and array.size == 1:  # A camera's types have loops of their own.
        for i in range(count):
            reals[i] = read_bits(array, address + i * stride, 1)
    elif array.kind == UNSIGNED and array.size == 2:
        for i in range(count):
            reals[i] = read_bits(array, address + i * stride, 2)
    else:
        for i in range(count):
            reals[i] = read_element(array, address + i * stride)


@inlined
def convert_run(direction: int, array: Operand, address: int, stride: int, count: int, reals: Reals) -> None:
    """Between `count` elements of an array that is not native, `stride` bytes apart, and as many reals."""
    convert(array.converter, direction, array, address, stride, count, reals)


@intrinsic(prefer_literal=True)
def load_unsigned(_: Any, address: Any, size: Any, like: Any) -> Any:
    """A wide vector of `like`'s type, from unsigned integers of a constant size, in the machine's byte order."""
    vector = VectorType(like.dtype, WIDE)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        integers = ir.VectorType(ir.IntType(8 * size.literal_value), vector.lanes)
        bits = emit_load(builder, builder.inttoptr(args[0], cgutils.voidptr_t), integers)
        return builder.uitofp(bits, context.get_value_type(vector))

    return vector(types.int64, size, like), emit
