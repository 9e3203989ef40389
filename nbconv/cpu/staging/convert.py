"""Converts elements of any type and byte order to or from reals. Neighbours go a vector at a time."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.cpu.jit.compiler import inlined, on_demand
from nbconv.cpu.jit.records import WORD, Reals, item_size
from nbconv.cpu.jit.simd import VectorType, emit_load, emit_store, lane_count
from nbconv.cpu.staging.elements import BOOL, FLOAT, SIGNED, UNSIGNED, Operand, read_element, write_element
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
def _convert_vector(_: Any, direction: Any, kind: Any, size: Any, swapped: Any, address: Any, reals: Any) -> Any:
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
        direction, kinds, sizes, swapped, address, reals = args
        pointer = builder.inttoptr(address, cgutils.voidptr_t)
        for kind, size in _each_type(builder, kinds, sizes, real_size):
            with builder.if_else(builder.icmp_signed("==", direction, WORD(IN))) as (reading, writing):
                with reading:
                    bits = _in_order(builder, emit_load(builder, pointer, integers(size)), swapped)
                    emit_store(builder, reals, to_reals(builder, bits, kind, size))
                with writing:
                    bits = to_bits(builder, emit_load(builder, reals, floats(real_size)), kind, size)
                    emit_store(builder, pointer, _in_order(builder, bits, swapped))

    word = types.int64
    return types.void(word, word, word, types.boolean, word, reals), emit


@on_demand
def convert(direction: int, array: Operand, address: int, stride: int, count: int, reals: Reals) -> None:
    lanes, has_vectors = lane_count(reals), array.size < 8 or (array.kind == SIGNED and direction == IN)
    if array.kind == FLOAT:
        has_vectors = array.size > 2 or (CONVERTS_HALVES and item_size(reals) == 4)
    if count >= lanes and stride == array.size and has_vectors:
        for start in range(0, count, lanes):
            i = min(start, count - lanes)
            _convert_vector(direction, array.kind, array.size, array.swapped, address + i * stride, reals + i)
        return
    for i in range(count):
        if direction == IN:
            reals[i] = read_element(array, address + i * stride)
        else:
            write_element(array, address + i * stride, reals[i])


@inlined
def convert_run(direction: int, array: Operand, address: int, stride: int, count: int, reals: Reals) -> None:
    """Between `count` elements of an array that is not native, `stride` bytes apart, and as many reals."""
    convert(array.converter, direction, array, address, stride, count, reals)
