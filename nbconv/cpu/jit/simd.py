"""A SIMD vector for Numba, with loads, stores, arithmetic and a square transpose."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from nbconv.cpu.jit.compiler import inlined
from nbconv.cpu.jit.records import WORD
from nbconv.cpu.tuning import PERMUTATION, VECTOR_BYTES

Vector: TypeAlias = Any

_INT32 = ir.IntType(32)
# The only fast-math flag in the project: the others would delete tests for NaN.
FUSED = ("contract",)
WIDE = 4


class VectorType(types.Type):
    def __init__(self, dtype: types.Number, registers: int = 1) -> None:
        self.dtype = dtype
        self.lanes = registers * VECTOR_BYTES * 8 // dtype.bitwidth
        self.suffix = f"v{self.lanes}{'f' if isinstance(dtype, types.Float) else 'i'}{dtype.bitwidth}"
        super().__init__(f"{dtype}x{self.lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def emit_load(builder: Any, pointer: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, _INT32(0))
    return _shuffle(builder, single, single, [0] * lanes)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    hint = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, hint, "llvm.prefetch.p0")
    for_reading, into_level_2, data_cache = _INT32(0), _INT32(2), _INT32(1)
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), for_reading, into_level_2, data_cache])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda context, builder, _, args: emit_prefetch(
        builder, builder.inttoptr(args[0], cgutils.voidptr_t)
    )


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(picks))(picks))


@intrinsic
def lane_count(_: Any, pointer: Any) -> Any:
    """How many of `pointer`'s elements fill a vector."""
    return types.int64(pointer), lambda *_: WORD(VectorType(pointer.dtype).lanes)


@intrinsic
def zeros(_: Any, pointer: Any) -> Any:
    vector = VectorType(pointer.dtype)
    return vector(pointer), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    vector = VectorType(pointer.dtype)
    return vector(pointer), lambda context, builder, _, args: emit_load(
        builder, args[0], context.get_value_type(vector)
    )


@intrinsic
def load_wide(_: Any, pointer: Any) -> Any:
    """A vector that fills `WIDE` registers, so that work on one need not wait for the instruction before it."""
    vector = VectorType(pointer.dtype, WIDE)
    return vector(pointer), lambda context, builder, _, args: emit_load(
        builder, args[0], context.get_value_type(vector)
    )


@intrinsic
def fill_wide(_: Any, value: Any, pointer: Any) -> Any:
    """A wide vector of `pointer`'s type, with this value in every lane."""
    vector = VectorType(pointer.dtype, WIDE)
    return vector(pointer.dtype, pointer), lambda context, builder, _, args: emit_splat(builder, args[0], vector.lanes)


@intrinsic
def load_as_doubles(_: Any, pointer: Any) -> Any:
    """As many reals as a vector of float32 holds, in float64."""
    vector = VectorType(types.float64, 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_value_type(pointer.dtype), vector.lanes)
        return builder.fpext(emit_load(builder, args[0], stored), context.get_value_type(vector))

    return vector(pointer), emit


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.VectorType(_INT32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, emit_splat(builder, builder.trunc(count, _INT32), lanes))


@intrinsic
def store_first(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Store `count` lanes, which are fewer than all."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        operands = [args[1], args[0], _INT32(1), _first_lanes(builder, args[2], vector.lanes)]
        prototype = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        name = f"llvm.masked.store.{vector.suffix}.p0"
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)

    return types.void(pointer, vector, types.int64), emit


@intrinsic
def load_first(_: Any, pointer: Any, count: Any) -> Any:
    """Load at most `count` elements, touching no memory past them; the other lanes are zero."""
    vector = VectorType(pointer.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        source, count = args
        value_type = context.get_value_type(vector)
        result = cgutils.alloca_once(builder, value_type)
        with builder.if_else(builder.icmp_signed(">=", count, WORD(vector.lanes)), likely=True) as (whole, part):
            with whole:
                builder.store(emit_load(builder, source, value_type), result)
            with part:
                operands = [source, _INT32(1), _first_lanes(builder, count, vector.lanes), value_type(None)]
                masked_load = cgutils.get_or_insert_function(
                    builder.module,
                    ir.FunctionType(value_type, [operand.type for operand in operands]),
                    f"llvm.masked.load.{vector.suffix}.p0",
                )
                builder.store(builder.call(masked_load, operands), result)
        return builder.load(result)

    return vector(pointer, types.int64), emit


@intrinsic
def load_strided(_: Any, pointer: Any, step: Any) -> Any:
    vector = VectorType(pointer.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        result = context.get_value_type(vector)(ir.Undefined)
        for lane in range(vector.lanes):
            element = builder.load(builder.gep(args[0], [builder.mul(args[1], WORD(lane))]))
            result = builder.insert_element(result, element, _INT32(lane))
        return result

    return vector(pointer, types.int64), emit


@intrinsic
def load_alternate(_: Any, pointer: Any) -> Any:
    """Every other element, touching no memory past the last."""
    vector = VectorType(pointer.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes, value_type = vector.lanes, context.get_value_type(vector)
        halves = (emit_load(builder, builder.gep(args[0], [WORD(start)]), value_type) for start in (0, lanes - 1))
        return _shuffle(builder, next(halves), next(halves), [2 * lane + (2 * lane >= lanes) for lane in range(lanes)])

    return vector(pointer), emit


@intrinsic
def permuted(_: Any, vector: Any, picks: Any) -> Any:
    """The 32-bit pieces of `vector` that those of `picks` number. Call it only if the target has a `PERMUTATION`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if PERMUTATION is None:
            return args[0]
        pieces, numbers = (ir.VectorType(kind, VECTOR_BYTES // 4) for kind in (ir.FloatType(), _INT32))
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(pieces, [pieces, numbers]), PERMUTATION
        )
        result = builder.call(function, [builder.bitcast(args[0], pieces), builder.bitcast(args[1], numbers)])
        return builder.bitcast(result, args[0].type)

    return vector(vector, picks), emit


@intrinsic
def where_nonzero(_: Any, mask: Any, vector: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", args[0], args[0].type(None)), args[2], args[1])

    return vector(mask, vector, otherwise), emit


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, vector), lambda context, builder, _, args: emit_store(builder, *args)


@intrinsic
def stream(_: Any, pointer: Any, vector: Any) -> Any:
    """An aligned store that bypasses the cache. The atomic addition that ends each step completes it."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        stored = builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=VECTOR_BYTES)
        stored.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(pointer, vector), emit


@intrinsic
def relu(_: Any, vector: Any) -> Any:
    """Negative lanes become zero; NaN stays."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        zero = args[0].type(None)
        return builder.select(builder.fcmp_ordered("<", args[0], zero), zero, args[0])

    return vector(vector), emit


@intrinsic
def rounded_product(_: Any, first: Any, second: Any) -> Any:
    """Unlike `*`, it is never fused with a sum."""
    return first(first, second), lambda context, builder, _, args: builder.fmul(*args)


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """NaN wins, and of equals, `first`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        old, new = args
        larger = builder.select(builder.fcmp_ordered(">", new, old), new, old)
        return builder.select(builder.fcmp_unordered("uno", new, new), new, larger)

    return first(first, second), emit


@intrinsic
def where_nan(_: Any, tested: Any, if_so: Any, otherwise: Any) -> Any:
    return tested(tested, if_so, otherwise), lambda context, builder, _, args: builder.select(
        builder.fcmp_unordered("uno", args[0], args[0]), *args[1:]
    )


@intrinsic
def where_larger(_: Any, new: Any, old: Any, if_so: Any, otherwise: Any) -> Any:
    """Choose lane by lane on `new > old`, where NaN is larger than any number."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        larger = builder.and_(builder.fcmp_unordered(">", *args[:2]), builder.fcmp_ordered("ord", args[1], args[1]))
        return builder.select(larger, *args[2:])

    return new(new, old, if_so, otherwise), emit


def _comparison(sign: str) -> Any:
    """One in the lanes where it holds, and zero in the others."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = args[0].type
        return builder.select(builder.fcmp_ordered(sign, *args), vector([1.0] * vector.count), vector(None))

    def function(_: Any, first: Any, second: Any) -> Any:
        return first(first, second), emit

    return intrinsic(function)


is_less, is_at_most, is_equal = map(_comparison, ("<", "<=", "=="))


def _emit_math(builder: Any, name: str, vector: VectorType, *operands: Any) -> Any:
    prototype = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
    full_name = f"llvm.{name}.{vector.suffix}"
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, full_name), operands)


def _of_one_vector(name: str) -> Any:
    def function(_: Any, vector: Any) -> Any:
        return vector(vector), lambda context, builder, _, args: _emit_math(builder, name, vector, *args)

    return intrinsic(function)


sqrt, magnitude, floor, truncated, nearest = map(_of_one_vector, ("sqrt", "fabs", "floor", "trunc", "rint"))


@inlined
def wrapped(vector: Vector, least: float, count: float) -> Vector:
    """Whole numbers, each plus the multiple of `count` that brings it into `[least, least + count)`."""
    return vector - floor((vector - least) / count) * count


@intrinsic
def power(_: Any, vector: Any, exponent: Any) -> Any:
    """The exponent is a number or a vector."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        exponents = args[1] if exponent == vector else emit_splat(builder, args[1], vector.lanes)
        return _emit_math(builder, "pow", vector, args[0], exponents)

    return vector(vector, vector if exponent == vector else vector.dtype), emit


@intrinsic
def remainder(_: Any, first: Any, second: Any) -> Any:
    return first(first, second), lambda context, builder, _, args: builder.frem(*args)


@intrinsic
def power_of_two(_: Any, shifted: Any) -> Any:
    """Two to the whole number in the last bits of each lane's mantissa."""
    width = shifted.dtype.bitwidth
    mantissa, bias = (23, 127) if width == 32 else (52, 1023)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        integers = ir.VectorType(ir.IntType(width), shifted.lanes)
        exponents = builder.add(builder.bitcast(args[0], integers), integers([bias] * shifted.lanes))
        return builder.bitcast(builder.shl(exponents, integers([mantissa] * shifted.lanes)), args[0].type)

    return shifted(shifted), emit


@intrinsic
def exponent_of(_: Any, vector: Any) -> Any:
    """The base-2 logarithm of positive, normal numbers, rounded down."""
    width = vector.dtype.bitwidth
    mantissa, bias = (23, 127) if width == 32 else (52, 1023)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        integers, narrow = (ir.VectorType(ir.IntType(bits), vector.lanes) for bits in (width, 32))
        fields = builder.lshr(builder.bitcast(args[0], integers), integers([mantissa] * vector.lanes))
        return builder.sitofp(builder.sub(builder.trunc(fields, narrow), narrow([bias] * vector.lanes)), args[0].type)

    return vector(vector), emit


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        total = args[0]
        while (half := total.type.count // 2) > 0:
            halves = (_shuffle(builder, total, total, list(range(start, start + half))) for start in (0, half))
            total = builder.fadd(*halves)
        return builder.extract_element(total, _INT32(0))

    return vector.dtype(vector), emit


def _emit_larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", second, first), second, first)


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Any:
    """One instruction, unlike `maximum`: a NaN in `second` is passed over."""
    return first(first, second), lambda context, builder, _, args: _emit_larger(builder, *args)


@intrinsic
def smaller(_: Any, first: Any, second: Any) -> Any:
    """As `larger`."""
    return first(first, second), lambda context, builder, _, args: builder.select(
        builder.fcmp_ordered("<", args[1], args[0]), args[1], args[0]
    )


@intrinsic
def largest_lanes(_: Any, pointer: Any) -> Any:
    """The largest lane of each of as many vectors as there are lanes."""
    vector = VectorType(pointer.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes, value_type = vector.lanes, context.get_value_type(vector)
        level = [emit_load(builder, builder.gep(args[0], [WORD(i * lanes)]), value_type) for i in range(lanes)]
        while len(level) > 1:
            level = [
                _emit_larger(builder, *(_shuffle(builder, *pair, list(range(odd, 2 * lanes, 2))) for odd in (0, 1)))
                for pair in zip(level[::2], level[1::2], strict=True)
            ]
        return level[0]

    return vector(pointer), emit


@intrinsic
def any_below(_: Any, vector: Any, limit: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(vector.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector, limit), emit


@intrinsic
def nonzero_lanes(_: Any, vector: Any) -> Any:
    """A bit for each lane. NaN is not zero."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("!=", args[0], args[0].type(None)), ir.IntType(vector.lanes))
        return builder.zext(bits, WORD)

    return types.int64(vector), emit


@intrinsic
def lanes_above(_: Any, vector: Any, limit: Any) -> Any:
    """A bit for each lane. NaN is above any limit."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_unordered(">", *args), ir.IntType(vector.lanes)), WORD)

    return types.int64(vector, limit), emit


@intrinsic
def exchanged(_: Any, level: Any, first: Any, second: Any) -> Any:
    """Of lanes that lie `2**level` apart in either vector, all the lower ones; and all the upper ones.

    Doing it twice restores the vectors. The level should be a constant, once the caller is inlined.
    """
    lanes = first.lanes

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        results = args[1:]
        for number in range(lanes.bit_length() - 1):
            apart, is_meant = 1 << number, builder.icmp_signed("==", args[0], WORD(number))
            lower = [i + lanes - apart if i & apart else i for i in range(lanes)]
            pair = (_shuffle(builder, args[1], args[2], [i + shift for i in lower]) for shift in (0, apart))
            results = [builder.select(is_meant, new, old) for new, old in zip(pair, results, strict=True)]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(first, 2)(types.int64, first, second), emit


@intrinsic
def any_nan(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("uno", args[0], args[0]), ir.IntType(vector.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector), emit


@intrinsic
def transpose(_: Any, source: Any, source_rows: Any, target: Any, target_rows: Any) -> Any:
    """Copy a square of lanes by lanes, transposed. Rows are given by a step, or by a table of offsets."""
    lanes = VectorType(source.dtype).lanes
    # Shuffles are cheap only inside 16 bytes, so the loads do the moves between such pieces.
    piece = 128 // source.dtype.bitwidth

    def row(builder: Any, base: Any, rows: Any, number: int) -> Any:
        if rows.type == WORD:
            return builder.gep(base, [builder.mul(rows, WORD(number))])
        return builder.gep(base, [builder.load(builder.gep(rows, [WORD(number)]))])

    def join(builder: Any, parts: list[Any]) -> Any:
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            parts = [_shuffle(builder, low, high, both) for low, high in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def interleave(builder: Any, first: Any, second: Any, half: int) -> Any:
        picks = [i // piece * piece + half * piece // 2 + i % piece // 2 + i % 2 * lanes for i in range(lanes)]
        return _shuffle(builder, first, second, picks)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        piece_type = ir.VectorType(context.get_value_type(source.dtype), piece)
        sources = [row(builder, args[0], args[1], number) for number in range(lanes)]
        for column in range(0, lanes, piece):
            pieces = [emit_load(builder, builder.gep(start, [WORD(column)]), piece_type) for start in sources]
            vectors = [join(builder, pieces[i::piece]) for i in range(piece)]
            for _ in range(piece.bit_length() - 1):
                pairs = zip(vectors[: piece // 2], vectors[piece // 2 :], strict=True)
                vectors = [interleave(builder, *pair, half) for pair in pairs for half in (0, 1)]
            for i, vector in enumerate(vectors):
                emit_store(builder, row(builder, args[2], args[3], column + i), vector)

    return types.void(source, types.unliteral(source_rows), target, types.unliteral(target_rows)), emit


def _define_arithmetic(instruction: str, *operators: Callable[[Any, Any], Any]) -> None:
    def result_type(left: Any, right: Any) -> Any:
        return next((side for side in (left, right) if isinstance(side, VectorType)), None)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        operands = [
            value
            if kind == vector
            else emit_splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
            for value, kind in zip(args, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*operands, flags=FUSED)

    for function in operators:
        type_callable(function)(lambda _: result_type)
        for sides in ((VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType)):
            lower_builtin(function, *sides)(emit)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub)
_define_arithmetic("fmul", operator.mul)
_define_arithmetic("fdiv", operator.truediv)
